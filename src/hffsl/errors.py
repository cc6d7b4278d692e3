"""User-facing exception types, and the masking of secrets in output."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, quote_plus, unquote, unquote_plus

MASK = "***"
# A parameter or an environment variable is secret if its name ends with one of these.
SECRET_SUFFIXES = (
    *("password", "passwd", "passphrase", "pass", "pwd", "secret", "token", "key", "sig"),
    *("signature", "credential", "credentials", "auth", "auth_string", "connection_string"),
)
NON_SECRET_VARIABLES = ("PWD", "OLDPWD")
# Outside of a URL, a shorter value is indistinguishable from ordinary text.
MIN_SECRET_LENGTH = 4
# A shorter value is masked only as a whole word, so that `postgres` leaves `postgresql` readable.
MIN_SUBSTRING_LENGTH = 12


def _build_character_pattern(characters: str) -> str:
    """Return a pattern for one of `characters`, literal or percent-encoded any number of times."""
    codes = "|".join(f"{ord(case):02x}" for case in characters + characters.upper())
    return f"(?:[{re.escape(characters)}]|%(?:25)*(?:{codes}))"


_SUFFIX = "|".join("".join(map(_build_character_pattern, word)) for word in SECRET_SUFFIXES)
_PARAMETER_NAME = (
    rf"((?:{_build_character_pattern('?&;')}[\w.%-]{{0,64}}?(?:{_SUFFIX})|\bpassword)"
    rf"{_build_character_pattern('=')})"
)
_NEXT_PARAMETER = r"&[\w.%-]+="
# In text, a value ends before the punctuation that follows the URL.
SECRET_PARAMETER = re.compile(
    rf"""{_PARAMETER_NAME}\S+?(?={_NEXT_PARAMETER}|[:,)'"]*(?:\s|$))""", re.IGNORECASE
)
SECRET_PARAMETER_IN_VARIABLE = re.compile(
    rf"{_PARAMETER_NAME}(.+?)(?={_NEXT_PARAMETER}|$)", re.IGNORECASE
)
# Matches up to the last @, because a password may contain an unescaped @ or /.
URL_PASSWORD = re.compile(r"(://[^\s:/]*:)(?!\d+/)\S*@")
URL_PASSWORD_IN_VARIABLE = re.compile(r"://[^\s:/]*:(?!\d+/)(.*)@")


def mask_secrets(text: str) -> str:
    """Return `text` with URL passwords, secret query parameters and environment secrets masked."""
    for secret in sorted(_get_secret_encodings(), key=len, reverse=True):
        if len(secret) >= MIN_SUBSTRING_LENGTH:
            text = text.replace(secret, MASK)
        elif len(secret) >= MIN_SECRET_LENGTH and secret in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
    return URL_PASSWORD.sub(rf"\1{MASK}@", SECRET_PARAMETER.sub(rf"\1{MASK}", text))


def _get_secret_encodings() -> set[str]:
    """Return each secret in the environment verbatim, percent-decoded and percent-encoded."""
    decoders, encoders = (str, unquote, unquote_plus), (quote, quote_plus)
    values = {decode(secret) for secret in _find_secrets() for decode in decoders}
    return values | {encode(os.fsencode(value), safe="") for value in values for encode in encoders}


def _find_secrets() -> Iterator[str]:
    for name, value in dict(os.environ).items():
        if name.lower().endswith(SECRET_SUFFIXES) and name not in NON_SECRET_VARIABLES:
            yield value
            if name.endswith("AUTH_STRING"):  # USER:PASSWORD
                yield value.partition(":")[2]
        if "://" in value:
            yield from (match[2] for match in SECRET_PARAMETER_IN_VARIABLE.finditer(value))
            url = SECRET_PARAMETER_IN_VARIABLE.sub("", value)
            if match := URL_PASSWORD_IN_VARIABLE.search(url):
                yield match[1]
                # A parser splits at an unescaped delimiter, and quotes the parts in its error.
                yield from re.split("[@/?#]", match[1])


class HffslError(Exception):
    """An error that the user can fix. The CLI prints it as one line, without a traceback."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(mask_secrets(str(argument)) for argument in args))


class DivergedError(HffslError):
    """Training produced NaN or infinite values."""


class BusyError(HffslError):
    """Another process holds the workspace lock."""

    def __init__(self) -> None:
        super().__init__("another run is in progress in this workspace; retry when it has finished")


@contextmanager
def wrap_errors(description: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `error_types` to an HffslError with `description` and their message's first line."""
    try:
        yield
    except error_types as error:
        raise HffslError(f"{description}: " + str(error).partition("\n")[0]) from error

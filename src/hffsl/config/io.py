"""Reading and writing params.yaml, presets and overrides."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from hffsl.config.effects import find_unused_settings
from hffsl.config.schema import Params, describe_settings
from hffsl.errors import HffslError

PRESET_DIRECTORY = Path(__file__).parent / "presets"
OPTIONAL_SECTIONS = ("workers", "study")
COMMENT_COLUMN = 26
DESCRIPTIONS = describe_settings()
SECTIONS = {key.rpartition(".")[0] for key in DESCRIPTIONS}


def parse_yaml(text: str) -> Any:  # noqa: ANN401
    """Parse `text` as YAML 1.2, as DVC does, so that both see the same values."""
    return deepcopy(_parse_yaml_once(text))


@lru_cache(maxsize=8)
def _parse_yaml_once(text: str) -> object:
    """A stage reads dvc.lock and params.yaml several times, and the parser is pure Python."""
    return YAML(typ="safe", pure=True).load(text)


def load_editable_yaml(text: str) -> Any:  # noqa: ANN401
    """Parse `text` to a document that keeps its comments and quotes for `dump_yaml`."""
    yaml = YAML()
    yaml.preserve_quotes = True
    return yaml.load(text)


def dump_yaml(document: object) -> str:
    """Return `document` as YAML text."""
    yaml, text = YAML(), io.StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width, representer = 1000, yaml.representer
    # By default None is an empty value. `add_representer` would affect every user of ruamel.yaml.
    null = {type(None): lambda self, _: self.represent_scalar("tag:yaml.org,2002:null", "null")}
    representer.yaml_representers = representer.yaml_representers | null
    yaml.dump(document, text)
    return text.getvalue()


def read_yaml(file: Path) -> dict[str, Any]:
    """Return the mapping in `file`, or raise an error that names the file and the line."""
    try:
        content = parse_yaml(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise HffslError(f"{file.name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise HffslError(f"{file.name}: not UTF-8 text; save it as UTF-8") from error
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise HffslError(f"{file.name}{location}: {cause}") from error
    if content is not None and not isinstance(content, dict):
        raise HffslError(f"{file.name}: should contain `key: value` lines")
    return content or {}


def read_params(file: Path) -> Params:
    """Return the validated settings in `file`."""
    content = read_yaml(file)
    params = _validate_params(content, f"{file.name}: ")
    # DVC would notice that a stage's section is missing only after the stage has run.
    for key in params.model_dump(by_alias=True):
        if key not in content and key not in OPTIONAL_SECTIONS:
            raise HffslError(f"{file.name}: {key} is missing")
    return params


def read_model_name(file: Path) -> str:
    """Return promote.model_name alone: an invalid training setting must not prevent prediction."""
    content = {"promote": read_yaml(file).get("promote")}
    return _validate_params(content, f"{file.name}: ").promote.model_name


def load_preset(name: str) -> Params:
    """Return the settings of the preset `name`."""
    names = sorted(file.stem for file in PRESET_DIRECTORY.glob("*.yaml"))
    if name not in names:
        raise HffslError(f"there is no preset {name!r}; choose from {', '.join(names)}")
    return _validate_params(read_yaml(PRESET_DIRECTORY / f"{name}.yaml"))


def apply_overrides(params: Params, overrides: Mapping[str, object]) -> Params:
    """Return a validated copy of `params` with `overrides`, whose keys are dotted."""
    return _validate_params(_set_dotted_keys(params.model_dump(by_alias=True), overrides))


def _set_dotted_keys(tree: dict[str, Any], values: Mapping[str, object]) -> dict[str, Any]:
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
            if not isinstance(branch, dict):
                raise HffslError(f"{key} is not a setting")
        branch[name] = value
    return tree


def parse_grid_axis(text: str) -> tuple[str, list[object]]:
    """Parse `text` of the form KEY=A,B into the key and the list of its YAML values."""
    key, _, values = text.partition("=")
    with suppress(YAMLError):
        if parsed_values := parse_yaml(f"[{values}]"):
            return key.strip(), parsed_values
    raise HffslError(f"{text!r} should be a setting and its values, such as finetune.epochs=1,3,6")


def write_params(params: Params, file: Path, has_base_classes: bool = True) -> None:
    """Write every key, since `dvc exp run -S` rejects one that the file omits.

    Each section lists the settings that have an effect first, with their descriptions.
    """
    unused = find_unused_settings(params, has_base_classes)
    lines = _render_section(params.model_dump(by_alias=True), "", unused)
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _render_section(section: dict[str, Any], prefix: str, unused: dict[str, str]) -> Iterator[str]:
    indent, unused_lines = "  " * prefix.count("."), defaultdict(list)
    for name, value in section.items():
        key, line = prefix + name, f"{indent}{name}: {_render_value(value)}"
        if key in unused:
            unused_lines[unused[key]].append(line)
        elif key not in SECTIONS:
            yield f"{line:<{COMMENT_COLUMN}}  # {DESCRIPTIONS[key]}"
        else:
            if not prefix:
                yield ""
            yield f"{indent + name + ':':<{COMMENT_COLUMN}}  # {DESCRIPTIONS[key]}"
            yield from _render_section(value, f"{key}.", unused)
    for condition, lines in unused_lines.items():
        yield from (f"{indent}# ---- No effect {condition} ----", *lines)


def _render_value(value: object) -> str:
    if isinstance(value, dict):
        # DVC cannot override a key that contains a dot, so such keys are nested.
        return re.sub(r'"(\w+)":', r"\1:", json.dumps(_set_dotted_keys({}, value)))
    with suppress(YAMLError):
        if isinstance(value, str) and parse_yaml(value) == value:
            return value
    return json.dumps(value)


def _validate_params(content: dict[str, Any], error_prefix: str = "") -> Params:
    try:
        return Params.model_validate(content)
    except ValidationError as error:
        raise HffslError(error_prefix + _describe_first_error(error)) from error


def _describe_first_error(validation_error: ValidationError) -> str:
    first, *_ = errors = validation_error.errors()
    path = [str(part) for part in first["loc"]]
    if first["type"] == "extra_forbidden":
        keys = (key.rpartition(".") for key in DESCRIPTIONS)
        siblings = [name for section, _, name in keys if section == ".".join(path[:-1])]
        similar = get_close_matches(path[-1], siblings, n=1)
        hint = f"did you mean {similar[0]}?" if similar else f"the keys are {', '.join(siblings)}"
        return f"{'.'.join(path)} is not a setting; {hint}"
    while (key := ".".join(path)) and key not in DESCRIPTIONS:
        path.pop()  # The last part names a member of a union.
    if first["type"] == "model_type":
        return f"{key} should be a section of indented `key: value` lines"
    causes = " or ".join(
        error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        for error in errors
        if error["loc"][: len(path)] == first["loc"][: len(path)]
    )
    if key in SECTIONS:  # The settings of the section are incompatible.
        return f"{key}: {causes}" if key else causes
    return f"{key} is {first['input']!r}, but {causes[0].lower()}{causes[1:]}"

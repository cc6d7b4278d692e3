from itertools import count

import pytest

from hffsl.utils import hashing

SOURCE = """
LIMIT = 3

class Counter:
    unit: str = "image"

    def add(self, value):
        if value:
            value += 1
        return min(value, LIMIT)
"""


@pytest.fixture
def hash_files(tmp_path, monkeypatch):
    """Return a function that hashes `pattern` in a new package with the given `files`."""
    package_indices = count()

    def hash_package(files, pattern="*"):
        package_directory = tmp_path / str(next(package_indices))
        for name, text in files.items():
            (package_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (package_directory / name).write_text(text)
        monkeypatch.setattr(hashing, "PACKAGE_DIRECTORY", package_directory)
        return hashing.hash_code(pattern)

    return hash_package


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        pytest.param("= 3", "= 3  # Text.", id="comment"),
        pytest.param("\nLIMIT", '"""Text."""\nLIMIT', id="module docstring"),
        pytest.param("Counter:", 'Counter:\n    """Text."""', id="class docstring"),
        pytest.param('"image"', '"image"\n    """Text."""', id="attribute docstring"),
        pytest.param("value):", 'value):\n        """Text."""', id="function docstring"),
        pytest.param("(value, LIMIT)", "(\n  value,\n  LIMIT,\n)", id="line breaks"),
        pytest.param('"image"', "'image'", id="quotes"),
        pytest.param("    ", "\t", id="indentation"),
        pytest.param("\n", "\r\n\r\n", id="line endings and blank lines"),
    ],
)
def test_hash_code_ignores_comments_docstrings_and_formatting(old_text, new_text, hash_files):
    assert old_text in SOURCE
    assert hash_files({"a.py": SOURCE.replace(old_text, new_text)}) == hash_files({"a.py": SOURCE})


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        pytest.param("= 3", "= 4", id="number"),
        pytest.param("= 3", "= 3.0", id="number type"),
        pytest.param('"image"', '"pixel"', id="string"),
        pytest.param("+=", "-=", id="operator"),
        pytest.param("min(", "max(", id="name"),
        pytest.param("return", "    return", id="block structure"),
        pytest.param("= 3", "= 3\nprint()", id="expression statement"),
    ],
)
def test_hash_code_changes_with_code(old_text, new_text, hash_files):
    assert hash_files({"a.py": SOURCE.replace(old_text, new_text)}) != hash_files({"a.py": SOURCE})


def test_hash_code_covers_only_python_files_below_pattern(hash_files):
    files = {"models/a.py": SOURCE}
    digest = hash_files(files, "models")
    assert hash_files(files | {"cli/a.py": "x = 1", "models/a.txt": "x"}, "models") == digest
    assert hash_files(files | {"models/heads/b.py": "x = 1"}, "models") != digest

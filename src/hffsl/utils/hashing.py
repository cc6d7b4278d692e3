"""Digests of content and of source code."""

import ast
import hashlib
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

PACKAGE_DIRECTORY = Path(__file__).parent.parent


def compute_digest(parts: Iterable[bytes | memoryview | str]) -> str:
    """Return 32 hexadecimal digits for the concatenated `parts`. Stored splits depend on them."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode() if isinstance(part, str) else part)
    return hasher.hexdigest()[:32]


def hash_directory(directory: Path) -> str:
    """Return the digest of the files in `directory`, which has no subdirectories."""
    return compute_digest(file.read_bytes() for file in sorted(directory.iterdir()))


class FileSignature(NamedTuple):
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0


def get_file_signature(path: str | Path) -> FileSignature:
    """Return metadata that changes with the file. A copy can preserve mtime, but not ctime."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of 50,000 files is slower)
    except OSError:  # The file was just removed, or is a broken link.
        return FileSignature()
    return FileSignature(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def find_source_files(*patterns: str) -> list[Path]:
    """Return the Python files in or below the paths that match `patterns` in the hffsl package."""
    paths = [path for pattern in patterns for path in PACKAGE_DIRECTORY.glob(pattern)]
    files = (file for path in paths for file in (path, *path.rglob("*.py")))
    return sorted({file for file in files if file.suffix == ".py"})


def hash_code(*patterns: str) -> str:
    """Return a digest of `find_source_files(*patterns)` that ignores comments and docstrings."""
    return compute_digest(map(_dump_syntax_tree, find_source_files(*patterns)))


@cache
def _dump_syntax_tree(file: Path) -> str:
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [s for s in node.body if not _is_docstring(s)]
    return ast.dump(tree)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)

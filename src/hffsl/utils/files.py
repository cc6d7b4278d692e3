"""Atomic writes, and other small operations on files."""

import json
import os
from pathlib import Path
from typing import Any

from hffsl.errors import wrap_errors


def create_ignored_directory(directory: Path) -> None:
    """Create `directory` if it is missing, so that git ignores its content."""
    if not (directory / ".gitignore").exists():
        directory.mkdir(exist_ok=True)
        (directory / ".gitignore").write_text("*\n")


def read_entries(file: Path) -> dict[str, Any]:
    """Return the JSON object in `file`, which is empty if that does not exist."""
    with wrap_errors(f"{file} is not a JSON object", ValueError, TypeError):
        return {**json.loads(file.read_bytes())} if file.exists() else {}


def write_atomic(file: Path, content: bytes | memoryview | str) -> None:
    """Replace `file` once `content` is on the disk. Only one process may write `file` at a time."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = file.with_name(f".{file.name}.part")
    try:
        with temporary_path.open("wb") as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(file)
    finally:
        temporary_path.unlink(missing_ok=True)

"""Callbacks before each file operation, for testing kills and concurrent access."""

import os
import shutil
import sys
from contextlib import contextmanager
from functools import cache

READ_EVENTS = {"open", "os.listdir", "os.scandir"}
WRITE_EVENTS = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "shutil.copyfile"}

_callbacks = []


@cache
def _install_audit_hook():
    def dispatch(event, _arguments):
        if _callbacks and (event in WRITE_EVENTS or event in READ_EVENTS):
            callback = _callbacks.pop()  # Its own file operations are not intercepted.
            try:
                callback()
            finally:
                _callbacks.append(callback)

    sys.addaudithook(dispatch)


@contextmanager
def intercept_file_operations(callback):
    """Call `callback()` before each file operation of the block."""
    _install_audit_hook()
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.clear()


def capture_crash_snapshots(directory, write, output_directory):
    """Run `write()`, and return a copy of each state in which a kill could leave `directory`.

    Unlike an injected exception, this gives no `finally` block the chance to clean up.
    """
    copies = {}

    def copy_new_state():
        entries = ((path, path.stat()) for path in directory.rglob("*"))
        state = frozenset((path, status.st_ino, status.st_size) for path, status in entries)
        if state not in copies:
            target = output_directory / str(len(copies))
            copies[state] = shutil.copytree(directory, target, copy_function=copy_file)

    def copy_file(source, target):
        # Bundled code is most of an export, and no test modifies it.
        (os.link if source.endswith(".py") else shutil.copyfile)(source, target)

    with intercept_file_operations(copy_new_state):
        write()
    copy_new_state()
    return list(copies.values())

"""Writing files so that an interruption loses nothing."""

from __future__ import annotations

import os
import shutil
import stat
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Replace `path` with `text` in one step: readers see the old file or the new one, never a part."""
    _check_writable(path)
    target = Path(os.path.realpath(path))  # write through a link, rather than replace it
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        if error.filename is None:
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if scratch.exists():
            scratch.unlink()


def _check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse what a rename would replace although a plain write would not, or could not."""
    given = Path(path)
    if not given.exists():
        if not (folder := Path(os.path.realpath(path)).parent).is_dir():
            raise FileNotFoundError(f"Cannot write {path}: the folder {folder} does not exist.")
    elif given.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    elif not given.is_file():
        raise OSError(f"Cannot write {path}: it is a pipe, a socket or a device. Give a regular file.")
    elif not (
        os.access(path, os.W_OK) and given.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError(
            f"Cannot write {path}: it is read-only. Make it writable, or give another name."
        )

"""Keeping XLA's complaints about trial programs away from the user, who will never run them."""

from __future__ import annotations

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STDERR = 2
_LOCK = threading.RLock()
# As in `E0102 15:04:05.678901  123 gpu_hlo_schedule.cc:1069] ...`, with any indented lines after it.
_COMPLAINT = re.compile(rb"^[EW]\d{4} [\d:.]+ +\d+ \S+\.(?:cc|h):\d+\] .*\n(?:[ \t].*\n)*", re.MULTILINE)


@contextmanager
def without_complaints() -> Iterator[None]:
    """Hold standard error, then pass on all but XLA's warnings and errors, or everything if the block raises.

    A plugin logs straight to the file descriptor, and has no level that can be set once it has loaded.
    """
    with _LOCK, tempfile.TemporaryFile() as held, open(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        failed = True
        try:
            yield
            failed = False
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.write(held.read() if failed else _COMPLAINT.sub(b"", held.read()))

"""A status line for work that turns out to be slow, and the same news for the logger "remat"."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeAlias

from remat.display.tables import printable

Show: TypeAlias = Callable[[str], None]
Surface: TypeAlias = Callable[[], AbstractContextManager[Show]]

_LOGGER = logging.getLogger("remat")
_REFRESH_SECONDS = 0.25
_LINE = threading.Lock()  # there is one status line, so nested or concurrent work stays silent


@contextmanager
def progress(description: str, *, delay_seconds: float = 1.0) -> Iterator[Show]:
    """Show `description` and the latest update on a terminal or in a notebook, and erase them at the end.

    Nothing shows for work that ends within `delay_seconds`, or in pipes. The start, each update and the end
    are always logged, at level INFO.

    >>> with progress("Planning") as update:
    ...     update("compiling candidate 2")
    """
    line, began, finished = description, time.monotonic(), threading.Event()

    def status() -> str:
        return printable(f"{line} ({time.monotonic() - began:.0f} s)")

    def update(text: str) -> None:
        nonlocal line
        line = f"{description}: {text}" if text else description
        _LOGGER.info("%s", status())

    # A thread draws, so the clock keeps moving while the caller is inside the compiler.
    def draw(surface: Surface) -> None:
        if finished.wait(delay_seconds):
            return
        with surface() as show:
            while not finished.is_set():
                show(status())
                finished.wait(_REFRESH_SECONDS)

    update("")
    with ExitStack() as cleanup:
        cleanup.push(lambda failure, *_: update("stopped" if failure else "done"))
        if (surface := _surface()) is not None and _LINE.acquire(blocking=False):
            cleanup.callback(_LINE.release)
            thread = threading.Thread(target=draw, args=(surface,), name="remat-progress", daemon=True)
            cleanup.callback(lambda: thread.join() if thread.is_alive() else None)
            cleanup.callback(finished.set)
            thread.start()
        yield update


def _surface() -> Surface | None:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _notebook
    try:
        return _terminal if sys.stderr.isatty() else None
    except (AttributeError, ValueError):  # stderr is absent or closed
        return None


@contextmanager
def _terminal() -> Iterator[Show]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    # Warnings print above the line. Standard output may be a file, so it is left alone.
    with Live(
        console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:
        yield lambda line: live.update(Text(line, "dim", no_wrap=True, overflow="ellipsis"), refresh=True)


@contextmanager
def _notebook() -> Iterator[Show]:
    handle = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)
    try:
        yield lambda line: handle.update({"text/plain": line}, raw=True)
    finally:
        handle.update({"text/plain": ""}, raw=True)

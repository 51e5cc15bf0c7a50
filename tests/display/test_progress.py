import io
import sys
import threading
from types import SimpleNamespace

import pytest

from remat.display.progress import progress


class Screen(io.StringIO):
    def __init__(self, is_terminal=True):
        super().__init__()
        self.is_terminal = is_terminal
        self.changed = threading.Condition()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def shows(self, text):
        with self.changed:
            return self.changed.wait_for(lambda: text in self.getvalue(), timeout=30)


@pytest.fixture
def use_screen(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")

    def use(**options):
        monkeypatch.setattr(sys, "stderr", screen := Screen(**options))
        return screen

    return use


def drawing_threads():
    return [thread for thread in threading.enumerate() if thread.name == "remat-progress"]


def test_slow_work_shows_its_updates_as_plain_text(use_screen):
    screen = use_screen()
    with progress("Planning", delay_seconds=0) as update:
        update("[red]f\x1b[2J")
        assert screen.shows(r"Planning: [red]f\x1b[2J")


def test_quick_work_shows_nothing(use_screen):
    screen = use_screen()
    with progress("Planning", delay_seconds=600) as update:
        update("candidate 1")
    assert screen.getvalue() == ""


def test_every_step_reaches_a_log(caplog):
    with caplog.at_level("INFO", logger="remat"):
        with progress("Planning") as update:
            update("candidate 1\n100%")
        with pytest.raises(KeyError), progress("Measuring"):
            raise KeyError
    assert {record.name for record in caplog.records} == {"remat"}
    assert [message.rpartition(" (")[0] for message in caplog.messages] == [
        *("Planning", r"Planning: candidate 1\n100%", "Planning: done"),
        *("Measuring", "Measuring: stopped"),
    ]


def test_pipes_get_nothing(use_screen):
    screen = use_screen(is_terminal=False)
    with progress("Planning", delay_seconds=0):
        assert not drawing_threads()
    assert screen.getvalue() == ""


def test_an_interrupt_restores_the_terminal_and_the_next_use_works(use_screen):
    screen = use_screen()

    def interrupted(description):
        with progress(description, delay_seconds=0), progress("Inner", delay_seconds=0):
            assert screen.shows(description)
            raise KeyboardInterrupt

    for description in ("First", "Second"):
        with pytest.raises(KeyboardInterrupt):
            interrupted(description)
        assert sys.stderr is screen
        assert not drawing_threads()
    assert screen.getvalue().count("\x1b[?25h") == 2  # the cursor came back each time
    assert "Inner" not in screen.getvalue()


def test_a_notebook_gets_one_output_that_ends_empty(monkeypatch):
    screen = Screen()
    handle = SimpleNamespace(update=lambda data, raw: screen.write(f"<{data['text/plain']}>"))
    ipython = SimpleNamespace(
        get_ipython=lambda: SimpleNamespace(kernel=object()),
        display=SimpleNamespace(display=lambda *args, **kwargs: handle),
    )
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    with progress("Planning", delay_seconds=0):
        assert screen.shows("<Planning")
    assert screen.getvalue().endswith("<>")

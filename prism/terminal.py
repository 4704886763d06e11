"""Messages and progress on standard error, and making users' text safe to print."""

import ctypes
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("prism")

# C0 and C1 controls, line separators, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LINES = 15
_SHOWING = threading.Lock()


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on instead of showing."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shown(text: str) -> str:
    """Running text on one line: line breaks become a visible mark."""
    return printable(text.replace("\r\n", "\n").replace("\n", "↵").replace("\t", " "))


def quoted(text: str) -> str:
    return f'"{printable(text)}"'


def size_text(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def duration_text(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a live progress bar swaps sys.stderr.
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


# A call that takes an hour should say so, unless the program has set up logging of its own.
_UNLESS_CONFIGURED = _StandardError()
_UNLESS_CONFIGURED.addFilter(lambda record: not logging.getLogger().handlers)
log.addHandler(_UNLESS_CONFIGURED)
log.setLevel(log.level or logging.INFO)


def show_messages(level: int) -> None:
    """For a command, which speaks in the same way whatever a library has done to logging."""
    log.handlers = [_StandardError()]
    log.setLevel(level)
    log.propagate = False


@contextmanager
def output_sent_to(descriptor: int) -> Iterator[None]:
    """Divert standard output, with what compiled code prints and holds back in its own buffer."""

    def flush() -> None:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)

    flush()
    saved = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        yield
    finally:
        flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `report(done, note)`. Work that lasts shows a bar on a terminal, or lines in a log.

    A thread of its own shows it, so a single long step is not silent. Quick work shows nothing,
    and nor does work inside other work that is being shown.
    """
    if not log.isEnabledFor(logging.INFO) or not _SHOWING.acquire(blocking=False):
        yield lambda done, note: None
        return
    state = _Progress(label, total, done)
    thread = threading.Thread(target=state.show, daemon=True)
    thread.start()
    try:
        yield state.report
    finally:
        state.finished.set()
        thread.join()
        _SHOWING.release()


class _Progress:
    def __init__(self, label: str, total: int | None, done: int) -> None:
        self._label, self._total, self._first = label, total, done
        self._latest, self._started = (done, ""), time.monotonic()
        self.finished = threading.Event()

    def report(self, done: int, note: str) -> None:
        self._latest = done, note

    def show(self) -> None:
        if not self.finished.wait(QUIET_SECONDS):
            self._show_bar() if sys.stderr.isatty() else self._show_lines()

    def _show_lines(self) -> None:
        while True:
            (done, note), seconds = self._latest, time.monotonic() - self._started
            if self._total and done > self._first:
                left = duration_text(seconds * (self._total - done) / (done - self._first))
                note = f"{done / self._total:.0%}, {note}, {left} left"
            log.info(f"{self._label}: {note or duration_text(seconds) + ' so far'}")
            if self.finished.wait(_SECONDS_BETWEEN_LINES):
                return

    def _show_bar(self) -> None:
        from rich import progress as bars
        from rich.console import Console

        columns = [
            bars.TextColumn(self._label),
            bars.BarColumn(20),
            bars.TextColumn("{task.fields[note]}"),
        ]
        if self._total:
            columns += [
                bars.TaskProgressColumn(),
                bars.TimeRemainingColumn(),
                bars.TextColumn("left"),
            ]
        console = Console(stderr=True)
        with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(self._label, total=self._total, completed=self._latest[0], note="")
            while not self.finished.wait(0.1):
                bar.update(task, completed=self._latest[0], note=self._latest[1])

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
    latest = (done, "")
    finished = threading.Event()
    started = time.monotonic()

    def report(done: int, note: str) -> None:
        nonlocal latest
        latest = (done, note)

    def updates(seconds_between: float) -> Iterator[tuple[int, str]]:
        yield latest
        while not finished.wait(seconds_between):
            yield latest

    def show() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        if sys.stderr.isatty():
            _show_bar(label, total, updates(0.1))
            return
        for now, note in updates(_SECONDS_BETWEEN_LINES):
            seconds = time.monotonic() - started
            if total and now > done:
                left = duration_text(seconds * (total - now) / (now - done))
                note = f"{now / total:.0%}, {note}, {left} left"
            log.info(f"{label}: {note or duration_text(seconds) + ' so far'}")

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield report
    finally:
        finished.set()
        thread.join()
        _SHOWING.release()


def _show_bar(label: str, total: int | None, updates: Iterator[tuple[int, str]]) -> None:
    from rich import progress as bars
    from rich.console import Console

    columns: list[str | bars.ProgressColumn] = [label, bars.BarColumn(20), "{task.fields[note]}"]
    if total:
        columns += [bars.TaskProgressColumn(), bars.TimeRemainingColumn(), "left"]
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        done, note = next(updates)
        task = bar.add_task(label, total=total, completed=done, note=note)
        for done, note in updates:
            bar.update(task, completed=done, note=note)

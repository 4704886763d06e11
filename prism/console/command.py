"""Running a command: `--json`, a clean standard output, and errors as one message."""

import argparse
import gc
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prism.console.flags import Parser
from prism.errors import PrismError, arguments_spelled, first_line
from prism.terminal import output_sent_to, printable, show_messages

if TYPE_CHECKING:
    from rich.console import RenderableType

# A script run by path has its siblings first on sys.path, where `select.py` and `trace.py` would
# hide Python's own modules. Every script imports this module before any that needs those.
if sys.path and all(Path(sys.path[0], f"{name}.py").is_file() for name in ("select", "suppress")):
    del sys.path[0]

_SPINS = "1000"
_OUT_OF_MEMORY = re.compile("out of memory|can.t allocate memory|bad_alloc")


@dataclass(frozen=True)
class Report:
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    view: "RenderableType"
    status: int = 0


def run_command(
    parser: Parser,
    work: Callable[[argparse.Namespace], Report],
    argv: Sequence[str] | None,
) -> int:
    # Importing torch makes very many lasting objects, and the collector would go over them again
    # and again.
    gc.set_threshold(50_000)
    leads = os.environ.get("RANK", "0") == "0"
    show_messages(logging.INFO if leads else logging.ERROR)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # OpenMP reads this when torch loads. By default a thread that waits spins for milliseconds,
    # which on a busy machine takes the core from the thread that it waits for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
    try:
        with arguments_spelled(parser.spell):
            arguments = parser.parse_args(argv)
            # DeepSpeed and compiled libraries write to standard output, which is the result's.
            with output_sent_to(2), redirect_stdout(sys.stderr):
                report = work(arguments)
        if leads:
            _print(report, arguments.json)
        # Were another rank to fail first, the launcher would end this one before it had printed.
        return report.status if leads else 0
    except PrismError as error:
        return _fail(str(error), error.exit_status)
    except BrokenPipeError:
        return 141
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}. Check the path, rights and space.", 2)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        return _fail(f"out of memory ({first_line(error)}). Use a smaller model, bank or batch.", 1)
    except KeyboardInterrupt:
        return _fail("interrupted. The same command starts it again.", 130)


def _print(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.data, allow_nan=False))
        return
    from rich.console import Console

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else 100
    Console(markup=False, emoji=False, highlight=False, width=width).print(report.view)


def _fail(message: str, status: int) -> int:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Usually every rank has the same complaint. Once the first has made it, the launcher
        # ends the others, so the user reads it once.
        time.sleep(4)
    print(f"error: {printable(message)}", file=sys.stderr)
    return status

"""Running a command: its flags from its signature, `--json`, and errors as one message.

Importing `prism` takes seconds, so nothing here or in a script does so until the flags are read.
"""

import atexit
import gc
import inspect
import json
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial, wraps
from typing import Annotated, Any

from cyclopts import App, ArgumentCollection, CycloptsError, Parameter
from rich.console import Console, RenderableType

_OUT_OF_MEMORY = re.compile("out of memory|can.t allocate memory|bad_alloc")


@dataclass(frozen=True)
class Report:
    """A command's result, for programs and for people. A server runs `afterwards`, once a
    program has been able to read its address."""

    data: dict[str, Any]
    view: RenderableType
    status: int = 0
    afterwards: Callable[[], object] = lambda: None


Command = Callable[..., Report]


def _flags_of_every_command(
    *,
    json: Annotated[bool, Parameter(help="print one JSON object")] = False,
    # The deepspeed launcher adds this one.
    local_rank: Annotated[int, Parameter(alias="--local_rank", show=False)] = 0,
) -> None: ...


def parser(command: Command) -> App:
    """A command's flags are its parameters, and its help is its docstring."""
    shared = inspect.signature(_flags_of_every_command).parameters.values()
    own = inspect.signature(command)
    whole: Any = wraps(command)(lambda: None)
    whole.__signature__ = own.replace(parameters=[*own.parameters.values(), *shared])
    whole.__annotations__ = command.__annotations__ | _flags_of_every_command.__annotations__
    # A value is only ever what was typed: never JSON, and the last of a repeated flag holds.
    plain = Parameter(
        negative=(),
        allow_repeating=True,
        json_list=False,
        json_dict=False,
        show_default=lambda value: None if value is None or value is False else str(value),
    )
    app = App(
        name=f"prism {command.__name__}",
        default_command=whole,
        default_parameter=plain,
        help_format="plaintext",
        version_flags=(),
        exit_on_error=False,
        print_error=False,
    )
    app["--help"].show = False
    return app


def run_command(command: Command, argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    app = parser(command)
    flags = app.assemble_argument_collection()
    try:
        chosen, bound, _ = app.parse_args(_attached(flags, sys.argv[1:] if argv is None else argv))
    except CycloptsError as error:
        return _fail(f"{error} See: prism {command.__name__} --help", 2)
    if chosen is not app.default_command:
        app.help_print([])
        return 0
    settings = bound.kwargs
    settings.pop("local_rank", None)
    as_json = settings.pop("json", False)
    try:
        return _run(partial(command, *bound.args, **settings), partial(spelled, flags), as_json)
    except BrokenPipeError:
        return 141
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}. Check the path, rights and space.", 2)
    except KeyboardInterrupt:
        return _fail("interrupted. The same command starts it again.", 130)


def _attached(flags: ArgumentCollection, argv: Sequence[str]) -> list[str]:
    """Text such as "- a list" is the value of the flag before it, and no flag of its own."""
    with_value = {name for flag in flags if not flag.is_flag() for name in flag.names}
    words: list[str] = []
    for word in argv:
        is_text = word == "-" or (word.startswith("-") and " " in word)
        if is_text and words and words[-1] in with_value:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def spelled(flags: ArgumentCollection, name: str, value: object) -> str:
    """The flag for one of the library's parameters, which has that name in the command too."""
    names = (flag.name for flag in flags if flag.field_info.name == name)
    flag = next((one for one in names if one.startswith("--")), "--" + name.replace("_", "-"))
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


def _run(work: Callable[[], Report], spelling: Callable[[str, object], str], as_json: bool) -> int:
    # Importing torch makes very many lasting objects, and the collector would go over them again
    # and again. Its last passes alone take a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # OpenMP reads this when torch loads. By default a thread that waits spins for milliseconds,
    # which on a busy machine takes the core from the thread that it waits for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    from prism.errors import PrismError, arguments_spelled, first_line
    from prism.terminal import output_sent_to, show_messages

    leads = os.environ.get("RANK", "0") == "0"
    show_messages(logging.INFO if leads else logging.ERROR)
    try:
        # DeepSpeed and compiled libraries write to standard output, which is the result's.
        with arguments_spelled(spelling), output_sent_to(2), redirect_stdout(sys.stderr):
            report = work()
    except PrismError as error:
        return _fail(str(error), error.exit_status)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        return _fail(f"out of memory ({first_line(error)}). Use a smaller model, bank or batch.", 1)
    if not leads:
        # Were another rank to fail first, the launcher would end the first before it had printed.
        return 0
    _print(report, as_json)
    sys.stdout.flush()
    report.afterwards()
    return report.status


def _print(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.data, allow_nan=False))
        return
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else 100
    Console(markup=False, emoji=False, highlight=False, width=width).print(report.view)


def _fail(message: str, status: int) -> int:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Usually every rank has the same complaint. Once the first has made it, the launcher
        # ends the others, so the user reads it once.
        time.sleep(4)
    # A message may quote users' text, on which a terminal must not act.
    shown = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in message)
    print(f"error: {shown}", file=sys.stderr)
    return status

"""Put raw results in benchmarks/results/, and render the manual's tables from all that are there.

A page asks for a table with a comment, and the lines below the comment are replaced:

    <!-- table jobs/planted .2f .0% -->

That is the table "planted" of jobs.json, with a format for each column. The last format repeats.
A line below the table says at which commit it was measured.
"""

import argparse
import json
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
_TABLE = re.compile(
    r"^(<!-- table ([\w.-]+)/([\w-]+) (.+) -->\n)(?:\|.*\n)*(?:\n<sub>.*\n)?", re.MULTILINE
)

# A figure, or a figure with the two ends of its interval. None is an empty cell.
Cell = float | Sequence[float] | str | None
# Cells by row and then by column, under the headings that the manual shows.
Table = Mapping[str, Mapping[str, Cell]]


def write_result(path: Path, tables: Mapping[str, Table], **details: Any) -> None:
    """Write and print a benchmark's raw result. `details` are whatever no table shows."""
    result = {
        "command": _command(),
        "commit": _commit(),
        "hardware": _hardware(),
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "tables": tables,
        "details": details,
    }
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.6g}"))
    text = json.dumps(rounded, indent=1, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")
    print(text)


def _command() -> str:
    """An absolute path is cut to its last name, since it means nothing on another machine."""
    words = [Path(word).name if Path(word).is_absolute() else word for word in sys.orig_argv[1:]]
    return shlex.join(["python", *words])


def _commit() -> str | None:
    """None outside a clone."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def _hardware() -> dict[str, Any]:
    import torch

    described = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", described.read_text()) if described.exists() else []
    return {
        "cpu": names[0] if names else platform.machine(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def _cell(value: Cell, spec: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Sequence):
        figure, low, high = (_cell(number, spec) for number in value)
        return f"{figure} [{low}, {high}]"
    return format(value, spec).replace("-", "\N{MINUS SIGN}")


def markdown(table: Table, specs: list[str]) -> str:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    formats = {column: specs[min(n, len(specs) - 1)] for n, column in enumerate(columns)}
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, row in table.items():
        rows.append([name, *(_cell(row.get(column), formats[column]) for column in columns)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _caption(name: str, result: dict[str, Any]) -> str:
    hardware = result["hardware"]
    origin = f"Measured at commit {result['commit']} on {hardware['gpu'] or hardware['cpu']}"
    return f"\n<sub>{origin} (`benchmarks/results/{name}.json`).</sub>\n"


def rendered(page: str, results: Path = RESULTS) -> str:
    def table(match: re.Match[str]) -> str:
        comment, name, key, specs = match.groups()
        result = json.loads((results / f"{name}.json").read_text(encoding="utf-8"))
        return comment + markdown(result["tables"][key], specs.split()) + _caption(name, result)

    return _TABLE.sub(table, page)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="*", type=Path, help="files that benchmarks wrote")
    for path in parser.parse_args().results:
        shutil.copyfile(path, RESULTS / path.name)
    for page in pages():
        page.write_text(rendered(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()

"""What every format's reader yields, and the statistics kept of the reading."""

from dataclasses import dataclass, field
from typing import Any

from prism.terminal import log

_NOTES_KEPT = 20


@dataclass(frozen=True, slots=True)
class Record:
    """A string or a mapping of fields, and where it stands in its file, such as "line 12"."""

    place: str
    value: Any


class BrokenRecord(Exception):
    """A record that cannot be read. A reader that can go on yields this as the record's value."""


@dataclass
class ReadStatistics:
    """Everything that was met while reading, so that nothing is dropped in silence."""

    read: int = 0
    skipped: int = 0
    empty: int = 0
    files: int = 0
    ignored_files: int = 0
    notes: list[str] = field(default_factory=list)
    more_notes: int = 0

    def note(self, text: str) -> None:
        if text in self.notes:
            return
        if len(self.notes) < _NOTES_KEPT:
            self.notes.append(text)
        else:
            self.more_notes += 1

    def warn(self) -> None:
        for note in self.notes:
            log.warning(note)
        if self.more_notes:
            log.warning(f"... and {self.more_notes:,} more like these.")


def names(fields: Any) -> str:
    quoted = [f'"{str(name)[:40]}"' for name in fields]
    return ", ".join(quoted[:8]) + (", ..." if len(quoted) > 8 else "") or "no fields"

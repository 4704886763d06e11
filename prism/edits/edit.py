"""An edit: operations on the prototypes of one model, kept as a small JSON file."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pydantic import TypeAdapter, ValidationError

from prism import limits
from prism.edits.operations import HandOver, Operation, Withhold
from prism.errors import PrismError
from prism.storage.files import creating
from prism.storage.manifests import FORMAT_VERSIONS, check_version
from prism.terminal import log

_OPERATION: TypeAdapter[Operation] = TypeAdapter(Operation)
_KEYS = ("format", "version", "model", "operations", "made")

Prototypes = int | Iterable[int]


class Editable(Protocol):
    """A `LanguageModel`, which itself holds edits and so cannot be imported here."""

    @property
    def model(self) -> Any: ...


@dataclass(frozen=True)
class Edit:
    """A change to what one model writes, with its weights left as they are.

    `model` is the fingerprint of those weights. `made` says how the edit was made.
    Its operations act in order. `one + other` acts as `one` and then `other`.
    """

    model: str
    operations: tuple[Operation, ...]
    made: dict[str, Any] = field(default_factory=dict, compare=False)
    name: str = field(default="the edit", compare=False)

    @classmethod
    def scale(cls, lm: Editable, prototypes: Prototypes, factor: float) -> "Edit":
        """Multiply their weights, where they are active. A factor of 0 takes them out."""
        return cls._on_group(lm, "scale", prototypes, factor=factor)

    @classmethod
    def boost(cls, lm: Editable, prototypes: Prototypes, amount: float) -> "Edit":
        """Add weight at every token, shared evenly. A mixture's weights add up to about 1."""
        return cls._on_group(lm, "boost", prototypes, amount=amount)

    @classmethod
    def clamp(
        cls,
        lm: Editable,
        prototypes: Prototypes,
        *,
        least: float | None = None,
        most: float | None = None,
    ) -> "Edit":
        """Hold each one's weight within limits, at every token."""
        return cls._on_group(lm, "clamp", prototypes, least=least, most=most)

    @classmethod
    def hand_over(cls, lm: Editable, prototypes: Prototypes, strength: float = 1.0) -> "Edit":
        """Give their weight to the nearest other prototypes."""
        return cls._on_group(lm, "hand_over", prototypes, strength=strength)

    @classmethod
    def _on_group(cls, lm: Editable, kind: str, prototypes: Prototypes, **amounts: Any) -> "Edit":
        listed = prototypes if isinstance(prototypes, Iterable) else [prototypes]
        operation = {"type": kind, "prototypes": list(map(_plain, listed))}
        return cls.of(lm, [operation | {key: _plain(value) for key, value in amounts.items()}])

    @classmethod
    def of(
        cls, lm: Editable, operations: list[dict[str, Any]], made: dict[str, Any] | None = None
    ) -> "Edit":
        """An edit of this model, from operations as they stand in a file."""
        edit = cls(lm.model.fingerprint(), _operations(operations, "the edit"), made or {})
        check_fits(edit, lm.model.config, edit.model)
        return edit

    def __add__(self, other: "Edit") -> "Edit":
        """`first + second` is one edit that makes both, in that order."""
        if self.model != other.model:
            raise PrismError(
                f"{self.name} and {other.name} are for different models. Leave one out."
            )
        made = {"combines": [self.made, other.made]}
        return Edit(self.model, self.operations + other.operations, made)

    @property
    def prototypes(self) -> list[int]:
        """The prototypes that its operations name."""
        return list(dict.fromkeys(one for step in self.operations for one in step.touched()))

    def to_dict(self) -> dict[str, Any]:
        """The edit as it stands in a file."""
        operations = [step.model_dump(mode="json", exclude_none=True) for step in self.operations]
        values = ("prism-edit", FORMAT_VERSIONS["edit"], self.model, operations, self.made)
        return dict(zip(_KEYS, values, strict=True))

    @classmethod
    def from_dict(cls, stored: Any, name: str = "the edit") -> "Edit":
        """From what `to_dict` gives. `name` is what messages call it."""
        if not isinstance(stored, dict) or stored.get("format") != "prism-edit":
            raise PrismError(f"{name} is not a PRISM edit. Give a file that prism wrote as one.")
        check_version("edit", stored.get("version"), name)
        if unknown := stored.keys() - set(_KEYS):
            raise PrismError(f'{name} has an unknown key "{min(unknown)}". Notes go under "made".')
        for key, kind in (("model", str), ("operations", list), ("made", dict)):
            if not isinstance(stored.get(key, {}), kind):
                raise PrismError(f'{name} has no valid "{key}". Restore it, or make it again.')
        operations = _operations(stored["operations"], name)
        return cls(stored["model"], operations, stored.get("made", {}), name)

    def to_json(self) -> str:
        """With each list of numbers on one line."""
        text = json.dumps(self.to_dict(), indent=1, ensure_ascii=False, allow_nan=False)
        text = re.sub(r"\[\n[-+.e\d\s,]+\]", lambda ids: json.dumps(json.loads(ids[0])), text)
        return text + "\n"

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write it as JSON, for `load` or any command. Only `overwrite` replaces a file."""
        if all(operation.is_idle() for operation in self.operations):
            log.warning(f"The edit in {path} changes nothing.")
        with creating(path, overwrite=overwrite) as partial:
            partial.write_text(self.to_json(), encoding="utf-8", errors="backslashreplace")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Edit":
        """Read an edit's file. Whether it fits a model is checked when it is applied."""

        def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1:
                    raise PrismError(f'{path} has the key "{key}" twice. Keep one.')
            return dict(pairs)

        if not Path(path).is_file():
            raise PrismError(f"{path} is not a file. Check the edit's path.")
        if Path(path).stat().st_size > limits.EDIT_BYTES:
            raise PrismError(f"{path} is too large to be an edit. Check the edit's path.")
        try:
            stored = json.loads(Path(path).read_bytes(), object_pairs_hook=once_each)
        except json.JSONDecodeError as error:
            raise PrismError(
                f"{path}, line {error.lineno}: not JSON ({error.msg}). Mend it."
            ) from None
        except (ValueError, RecursionError):
            raise PrismError(f"{path} is not JSON in UTF-8. Save it as that.") from None
        return cls.from_dict(stored, str(path))


def check_fits(edit: Edit, config: Any, fingerprint: str) -> None:
    if edit.model != fingerprint:
        raise PrismError(
            f"{edit.name} is for another model (fingerprint {edit.model[:12]}, not "
            f"{fingerprint[:12]}). Use the model that it was made for, or make it again."
        )
    if not config.prototypes:
        raise PrismError("a dense model has no prototypes to edit. Run prism convert on it.")
    if (largest := max(edit.prototypes, default=0)) >= config.prototypes:
        raise PrismError(
            f"{edit.name} names prototype {largest}, and ids run from 0 to "
            f"{config.prototypes - 1}. Mend it."
        )
    others = [one.type for one in edit.operations if one.type not in ("scale", "boost", "clamp")]
    if config.memory and others:
        raise PrismError(
            f"{edit.name} has a {others[0]}, which a memory cannot take. Use scale, boost or clamp."
        )
    for one in (one for one in edit.operations if isinstance(one, Withhold)):
        if (
            len(one.direction) != config.hidden_size
            or max(one.tokens, default=0) >= config.vocab_size
        ):
            raise PrismError(
                f'{edit.name} needs {config.hidden_size} numbers in "direction", and "tokens" '
                f"below {config.vocab_size}. Restore it, or make it again."
            )
    most = config.prototypes - config.active - 1
    if any(isinstance(o, HandOver) and len(o.prototypes) > most for o in edit.operations):
        raise PrismError(
            f"{edit.name} leaves too few prototypes to take over. Name at most {most}."
        )


def _plain(number: Any) -> Any:
    """Of NumPy or torch, as Python's own."""
    return number.item() if hasattr(number, "item") else number


def _operations(stored: list[Any], name: str) -> tuple[Operation, ...]:
    operations = []
    for number, one in enumerate(stored, 1):
        try:
            operations.append(_OPERATION.validate_python(one))
        except ValidationError as failure:
            error = failure.errors()[0]
            place = ".".join(map(str, error["loc"][1:])) or "it"
            problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise PrismError(f"{name}, operation {number}: {place}: {problem}. Mend it.") from None
    return tuple(operations)


GivenEdit = Edit | str | os.PathLike[str]


def as_edits(edits: Iterable[GivenEdit]) -> list[Edit]:
    given = [edits] if isinstance(edits, Edit | str | os.PathLike) else edits
    return [edit if isinstance(edit, Edit) else Edit.load(edit) for edit in given]

"""Typed settings that accept numbers as people write them, from YAML or from flags."""

import difflib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from prism.errors import PrismError, arg

_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12, "%": -2}
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?([kmbgt%]?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}([, ])\d{3}(\1\d{3})*")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if not isinstance(value, str):
        return value
    match = _NUMBER.fullmatch(value.strip().lower().replace("_", ""))
    if not match:
        raise ValueError("should be a number, such as 0.5, 3e-4, 1_000_000 or 10B")
    number = Decimal(match[1]).scaleb(_POWERS[match[2]])
    return int(number) if number == number.to_integral_value() else float(number)


def _whole_number(value: Any) -> Any:
    if isinstance(value, str) and _GROUPED.fullmatch(value):
        value = re.sub("[, ]", "", value)
    elif isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d00", value):
        raise ValueError("could be thousands or a decimal; write it without the point")
    return _number(value)


Real = Annotated[float, BeforeValidator(_number), Field(ge=0, allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_whole_number), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1)]


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def unless_auto(kind: Any) -> Callable[[Any], Any]:
    """Reads a value as that kind if it can. The field's own choices then refuse what is left."""

    def read(value: Any) -> Any:
        with suppress(ValidationError):
            return TypeAdapter(kind).validate_python(value)
        return value

    return read


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


Kind = TypeVar("Kind", bound=Settings)


def validate(kind: type[Kind], values: dict[str, Any], place: Callable[[str], str] = arg) -> Kind:
    """`place` says where the user gave a dotted key."""
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        known = keys_of(kind)
        close = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
        close += difflib.get_close_matches(key, known, 1, 0.5)
        remedy = f'Did you mean "{close[0]}"?' if close else "See docs/configuration.md."
        raise PrismError(f'{place(key)}: unknown key "{key}". {remedy}')
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        problem = "is a section, and should hold keys"
    if not key and place is arg:
        raise PrismError(f"{problem}.")
    if not isinstance(error["input"], dict):
        problem = f"{key} is {error['input']!r:.60}, but {problem}"
    elif key:
        problem = f"{key}: {problem}"
    raise PrismError(f"{place(key)}: {problem}.")


def keys_of(kind: type[BaseModel]) -> list[str]:
    return list(flattened(kind.model_construct().model_dump()))


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat

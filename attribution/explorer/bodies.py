"""What the explorer's routes take."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from attribution.explorer.explorer import Written

EDIT_NAME = r"^\w[\w .-]{0,63}$"
Number = Annotated[int, Field(ge=0)]
Numbers = Annotated[list[Number], Field(min_length=1, max_length=100_000)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Edited(_Body):
    operations: list[dict[str, Any]] = Field(default=[], max_length=200)


class Generating(Edited):
    prompt: str | list[dict[str, Any]]
    completion: str | None = None
    tokens: Numbers | None = None
    max_new_tokens: int = Field(default=24, ge=1, le=512)
    temperature: float = 0.8
    seed: int = 0


class Reading(Edited):
    context: Numbers
    tokens: Numbers
    own: list[Number] | None = None
    chat: bool = False

    def written(self) -> Written:
        own = list(range(1, len(self.context))) if self.own is None else sorted(set(self.own))
        return Written(self.context, self.tokens, own, self.chat)


class Tracing(Reading):
    span: tuple[int, int]
    field: str = Field(default="origin", max_length=200)


class Dropping(_Body):
    without: Numbers


class Saving(Edited):
    name: str = Field(pattern=EDIT_NAME)
    overwrite: bool = False


class Suppressing(_Body):
    prototypes: list[Number] | None = Field(default=None, min_length=1)
    where: dict[str, list[str]] | None = None
    remove: float | None = None


class Opening(_Body):
    edit: dict[str, Any]


class Correcting(_Body):
    label: str | None = None
    category: str | None = None

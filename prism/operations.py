"""What an edit can do to a mixture. Each operation is also its own entry in an edit's file."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

# Far beyond any use, and small enough that a few in a row stay finite in fp32.
_MOST = 1e4

Amount = Annotated[float, Field(ge=-_MOST, le=_MOST, allow_inf_nan=False, strict=True)]
Prototype = Annotated[int, Field(ge=0, strict=True)]


class _Operation(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def touched(self) -> list[int]:
        return []


class _OnGroup(_Operation):
    type: str
    prototypes: list[Prototype] = Field(min_length=1)

    @field_validator("prototypes")
    @classmethod
    def _each_once(cls, prototypes: list[int]) -> list[int]:
        return list(dict.fromkeys(prototypes))

    def touched(self) -> list[int]:
        return self.prototypes


class Scale(_OnGroup):
    """Multiplies their weights, so it acts only where they are active."""

    type: Literal["scale"] = "scale"
    factor: Amount


class Boost(_OnGroup):
    """Adds `amount` at every token, shared evenly. A mixture's weights add up to about 1."""

    type: Literal["boost"] = "boost"
    amount: Amount


class Clamp(_OnGroup):
    """Holds each one's weight within these limits, at every token."""

    type: Literal["clamp"] = "clamp"
    least: Amount | None = None
    most: Amount | None = None

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.least is None and self.most is None:
            raise ValueError('should have "least" or "most"')
        if self.least is not None and self.most is not None and self.least > self.most:
            raise ValueError('should not have "least" above "most"')
        return self


class HandOver(_OnGroup):
    """At strength 1, the mixture is chosen as if the bank lacked them. More goes further."""

    type: Literal["hand_over"] = "hand_over"
    strength: Amount


class Gains(_Operation):
    """Multiplies a weight by 1 + `mixture` + its gain, and baseline and residual likewise."""

    type: Literal["gains"] = "gains"
    baseline: Amount = 0.0
    mixture: Amount = 0.0
    residual: Amount = 0.0
    gains: dict[Annotated[int, Field(ge=0)], Amount] = {}

    def touched(self) -> list[int]:
        return list(self.gains)


Operation = Annotated[Scale | Boost | Clamp | HandOver | Gains, Field(discriminator="type")]

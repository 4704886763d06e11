"""What an edit can do to a mixture. Each operation is also its own entry in an edit's file."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

# Far beyond any use, and small enough that a few in a row stay finite in fp32.
_MOST = 1e4
NARROWEST_RAMP = 1e-6

Amount = Annotated[float, Field(ge=-_MOST, le=_MOST, allow_inf_nan=False, strict=True)]
Prototype = Annotated[int, Field(ge=0, strict=True)]


class _Operation(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def touched(self) -> list[int]:
        return []

    def is_idle(self) -> bool:
        """Its numbers alone show that it changes nothing."""
        numbers = self.model_dump(include={"amount", "strength", "penalty", "push"})
        return getattr(self, "factor", None) == 1 or (bool(numbers) and not any(numbers.values()))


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


class Repel(_OnGroup):
    """Takes weight from them, shared evenly, where a state is near them as a group.

    Nearness is the state's mean cosine to them. Nothing is taken up to `start`, and all of
    `strength` from `full` on.
    """

    type: Literal["repel"] = "repel"
    start: Amount
    full: Amount
    strength: Amount

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.full - self.start < NARROWEST_RAMP:
            raise ValueError('should have "full" above "start"')
        return self


class Withhold(_OnGroup):
    """Lowers the logits of `tokens`, and takes weight from the prototypes, where a gate is open.

    The gate is `offset`, plus the state times `direction`, plus each prototype's weight in
    `weights` times how far its cosine is above its one in `starts`. Below 0 it is shut, and it
    opens no further than `ceiling`. For each unit of it, the logits fall by `penalty`, and `push`
    is taken from the group, shared evenly.
    """

    type: Literal["withhold"] = "withhold"
    starts: list[Amount]
    weights: list[Amount]
    direction: list[Amount]
    offset: Amount
    tokens: list[Prototype]
    penalty: Amount
    push: Amount
    ceiling: Annotated[Amount, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if not len(self.starts) == len(self.weights) == len(self.prototypes):
            raise ValueError('should have one of "starts" and "weights" for each prototype')
        if len(set(self.tokens)) < len(self.tokens):
            raise ValueError('should name each of "tokens" once')
        return self


class Gains(_Operation):
    """Multiplies a weight by 1 + `mixture` + its gain, and then adds its boost, at every token.

    The baseline and the residual are multiplied by 1 + their own gains.
    """

    type: Literal["gains"] = "gains"
    baseline: Amount = 0.0
    mixture: Amount = 0.0
    residual: Amount = 0.0
    gains: dict[Annotated[int, Field(ge=0)], Amount] = {}
    boosts: dict[Annotated[int, Field(ge=0)], Amount] = {}

    def touched(self) -> list[int]:
        return list(self.gains | self.boosts)

    def is_idle(self) -> bool:
        overall = (self.baseline, self.mixture, self.residual)
        return not any((*overall, *self.gains.values(), *self.boosts.values()))


class Links(_Operation):
    """Each link adds its amount, times its source's weight, to its target's weight."""

    type: Literal["links"] = "links"
    sources: list[Prototype]
    targets: list[Prototype]
    amounts: list[Amount]

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if not len(self.sources) == len(self.targets) == len(self.amounts):
            raise ValueError('should have as many "sources" as "targets" and "amounts"')
        return self

    def touched(self) -> list[int]:
        return list(dict.fromkeys(self.sources + self.targets))

    def is_idle(self) -> bool:
        return not any(self.amounts)


class LengthBonus(_Operation):
    """Changes no logit. Where a task's choices are scored, each token of one counts this more."""

    type: Literal["length_bonus"] = "length_bonus"
    amount: Amount


Operation = Annotated[
    Scale | Boost | Clamp | HandOver | Repel | Withhold | Gains | Links | LengthBonus,
    Field(discriminator="type"),
]

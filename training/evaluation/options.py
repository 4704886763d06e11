"""The flags of `prism evaluate`."""

from pydantic import Field

from training.reading.options import ReadOptions
from training.settings import Count


class EvaluationOptions(ReadOptions):
    tokens: Count = Field(default=100_000, ge=2, description="the most tokens of text to read")
    context: Count | None = Field(
        default=None, description="the tokens in a row (default: as the run was trained)"
    )
    template: str | None = Field(
        default=None, description=r'the prompt (default: "Question: {context}\nAnswer:")'
    )
    labels: str | None = Field(
        default=None, description="index, from-1, letter or text (default: detected)"
    )

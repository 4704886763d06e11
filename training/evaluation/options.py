"""The flags of `prism evaluate`."""

from pydantic import Field

from training.reading.options import TaskOptions
from training.settings import Count, Whole


class EvaluationOptions(TaskOptions):
    tokens: Whole | None = Field(
        default=None,
        description="the most tokens of text to read (default: 100k, or 10k with only --task)",
    )
    context: Count | None = Field(
        default=None, description="the tokens in a row (default: as the run was trained)"
    )
    template: str | None = Field(
        default=None, description=r'the prompt (default: "Question: {context}\nAnswer:")'
    )

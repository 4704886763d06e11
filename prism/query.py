"""From a user's prompt and completion to the tokens that the model is asked about."""

from dataclasses import dataclass

from prism import limits
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError
from prism.terminal import quoted


@dataclass(frozen=True)
class Query:
    """`context` starts with the separator, as a document does in training.

    `notes` says where tokenizing may have changed the question.
    """

    prompt: str
    completion: str
    context: list[int]
    targets: list[int]
    notes: list[str]


def encode_query(tokenizer: Tokenizer, prompt: str, completion: str | None, most: int) -> Query:
    """The two are tokenized as one text, as they would have been in a document."""
    limits.check_text("prompt", prompt)
    if completion is not None:
        limits.check_text("completion", completion)
    text = prompt + (completion or "")
    tokens = tokenizer.encode(text)
    # The last token of a completion is only predicted, so it takes no place in the context.
    allowed = most if completion else most - 1
    if len(tokens) > allowed:
        subject = "prompt and completion have" if completion else "prompt has"
        raise PrismError(
            f"the {subject} {len(tokens):,} tokens, and this model's context allows "
            f"{allowed:,}. Shorten the text."
        )
    split, notes = len(tokens), []
    if completion is not None:
        spans = tokenizer.spans(text, tokens)
        assert spans is not None
        split = int((spans[:, 1] <= len(prompt)).sum())
        if split == len(tokens):
            raise PrismError("the tokenizer finds no token in the completion. Give some words.")
        if prompt[-1].isalnum() and completion[0].isalnum() and completion[0].isascii():
            notes.append(
                f"The completion has no leading space, so it is read as part of the word "
                f"{quoted(prompt.split()[-1] + completion.split()[0])}."
            )
    elif prompt.endswith(" "):
        notes.append(
            "The prompt ends in a space. Tokens carry their own leading space, so this changes "
            "what the model predicts."
        )
    context = [tokenizer.separator, *tokens[:split]]
    return Query(prompt, completion or "", context, tokens[split:], notes)

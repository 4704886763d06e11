"""Limits on input, set above real use so that a mistake is refused before it costs much."""

from prism.errors import PrismError, arg

DOCUMENT_CHARACTERS = 50_000_000
NESTING_DEPTH = 64
CONFIG_BYTES = 1_000_000
EDIT_BYTES = 50_000_000
PROMPT_CHARACTERS = 1_000_000
QUERY_TOKENS = 16_384
RESULTS = 10_000
SAMPLES = 10_000

# An index entry's id is `token << 40 | position` in a signed 64-bit integer.
POSITION_BITS = 40
POSITIONS = 1 << POSITION_BITS
VOCABULARY = 1 << (63 - POSITION_BITS)


def check_count(name: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        raise PrismError(f"{arg(name)} is {value}. Give a number from 1 to {most:,}.")


def check_text(name: str, text: str) -> None:
    if not isinstance(text, str):
        raise PrismError(f"the {name} is a {type(text).__name__}. Give one string.")
    if not text or (name == "prompt" and text.isspace()):
        raise PrismError(f"the {name} is empty. Give some text with {arg(name)}.")
    if len(text) > PROMPT_CHARACTERS:
        raise PrismError(
            f"the {name} has {len(text):,} characters, and the limit is "
            f"{PROMPT_CHARACTERS:,}. Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PrismError(
            f"character {error.start + 1} of the {name} is not valid Unicode. Pass it as UTF-8."
        ) from None

import sys

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, Pairs, Prompt, Run, Whole


def generate(
    run: Run,
    /,
    *,
    prompt: Prompt = Prompt(),
    max_new_tokens: Whole | None = None,
    samples: Whole = 1,
    temperature: float = 0.8,
    top_p: float = 1.0,
    stop: list[str] | None = None,
    seed: Whole | None = None,
    edits: Edits | None = None,
    without: Pairs | None = None,
) -> Report:
    """Continue a prompt.

    Args:
        max_new_tokens: at most this many (default: 40, or 256 in a chat)
        samples: how many continuations
        temperature: 0 is greedy
        top_p: sample from the likeliest tokens that make up this share
        stop: end before this text; may be repeated
        seed: makes the samples repeatable
        edits: apply this edit; may be repeated
        without: on a memory: as if these records' rows were gone; may be repeated
    """
    from prism import load
    from prism_scripts.views.layout import samples_view

    asked = prompt.read()
    lm = load(run).with_edits(*edits or ())
    lm = lm.without(without) if without else lm
    texts = lm.sample(
        asked,
        samples,
        chat=prompt.chat,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        stop=stop or (),
        seed=seed,
    )
    before = "" if prompt.chat or prompt.messages else asked
    return Report({"prompt": asked, "samples": texts}, samples_view(before, texts))


if __name__ == "__main__":
    sys.exit(run_command(generate))

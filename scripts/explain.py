import sys

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, Prompt, Run, Whole


def explain(
    run: Run,
    /,
    *,
    prompt: Prompt = Prompt(),
    completion: str | None = None,
    from_prompt: bool = False,
    max_new_tokens: Whole | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: Whole | None = None,
    edits: Edits | None = None,
) -> Report:
    """Split the logit of each token of a completion into prototypes, baseline and residual.

    Args:
        completion: the text after, with its leading space (default: the model writes it)
        from_prompt: also find the prompt's tokens that each token and prototype rests on
        max_new_tokens: the most that the model writes (default: 8, or 64 in a chat)
        temperature: at 0 it writes its likeliest
        top_p: it samples from the likeliest tokens that make up this share
        seed: makes what it writes repeatable
        edits: apply this edit; may be repeated
    """
    from prism import load
    from prism_scripts.views.layout import explanation_view

    asked = prompt.read()
    lm = load(run).with_edits(*edits or ())
    result = lm.explain(
        asked,
        completion,
        chat=prompt.chat,
        from_prompt=from_prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
    )
    return Report(result.to_dict(), explanation_view(result.to_dict()))


if __name__ == "__main__":
    sys.exit(run_command(explain))

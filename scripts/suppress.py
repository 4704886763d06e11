import sys
from pathlib import Path
from typing import Annotated, Any

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Ids, Pairs, Reading, Run, Share, Whole, by_field, one_of

_EXAMPLES = one_of()


def suppress(
    run: Run,
    /,
    *,
    like: Annotated[str | None, _EXAMPLES] = None,
    messages: Annotated[str | None, _EXAMPLES] = None,
    keywords: str | None = None,
    where: Pairs | None = None,
    sources: str | None = None,
    prototypes: Ids | None = None,
    category: str | None = None,
    unlike: str | None = None,
    chat: bool = False,
    out: Path | None = None,
    review: bool = False,
    remove: Share | None = None,
    most_damage: Share = 0.003,
    strength: float | None = None,
    strike: Ids | None = None,
    top: Whole | None = None,
    picture: str | None = None,
    samples: Whole = 32,
    text_tokens: Whole = 12_000,
    seed: Whole = 0,
    reading: Reading = Reading(),
) -> Report:
    """Write the edit that removes a subject, a behaviour or what documents taught, at least damage.

    Args:
        like: a file of texts or conversations that show the behaviour
        messages: or: a file of conversations, which may be left to the model to answer
        keywords: or: the prototypes under which these words were written
        where: or: indexed documents, such as subject=Music or id=X
        sources: or: the file that prism attribute --json wrote
        prototypes: or: these, such as 12,340
        category: or: those of a category that prism label lists
        unlike: a file of ordinary texts (default: from the run's corpus)
        chat: each text of --like and --unlike is a user's turn, which the model answers
        out: a new JSON file, for the edit
        review: show the cards and the report, and write nothing
        remove: how much must go, such as 0.9 (default: as much as the damage allows)
        most_damage: the most that the loss may rise, on ordinary text and on the nearest records
        strength: a plain repel of this strength, with no search
        strike: leave these prototypes alone
        top: how many prototypes to choose (default: 1.5% of the bank)
        picture: a new .png file, to draw what each share removed would cost
        samples: how many to draw, with and without the edit
        text_tokens: of ordinary text, to measure on
        seed: for the samples
    """
    import attribution
    from prism import PrismError
    from prism.storage.files import check_new
    from prism_scripts.views.edits import suppression_view
    from training import read_texts
    from training.data.readers.questions import read_conversations

    if (out is None) != review:
        raise PrismError("give --out to write the edit, or --review only to look at it.")
    if out:
        check_new(out)
    examples: Any = read_texts(like, run=run, **reading.options()) if like else None
    found = attribution.suppress(
        run,
        like=read_conversations(messages) if messages else examples,
        unlike=read_texts(unlike, run=run, **reading.options()) if unlike else None,
        chat=chat,
        keywords=keywords,
        where=by_field(where),
        sources=sources,
        prototypes=prototypes,
        category=category,
        remove=remove,
        most_damage=most_damage,
        strength=strength,
        strike=strike or (),
        top=top,
        picture=picture,
        samples=samples,
        text_tokens=text_tokens,
        seed=seed,
    )
    if out:
        found.edit.save(out)
    return Report(found.report, suppression_view(found.report, out))


if __name__ == "__main__":
    sys.exit(run_command(suppress))

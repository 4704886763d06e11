"""The words around a result, apart from how they are laid out."""

from collections.abc import Sequence

from attribution.results import Attribution, Audit, Source, Total

NOT_TRAINED = "not known to be trained on"
_COPIES_NAMED = 3


def result_sections(result: Attribution) -> list[tuple[str, list[Source]]]:
    how = f"({result.method}, by {result.by})"
    sections = [
        (f"Sources in the training text {how}", result.sources),
        (f"Opposing sources {how}", result.opposing),
        (f"Evidence, {NOT_TRAINED} {how}", result.evidence),
        (f"Opposing evidence, {NOT_TRAINED} {how}", result.opposing_evidence),
    ]
    return [section for section in sections if section[1]]


def source_name(source: Source, by: str) -> str:
    return source.title or source.id if by in ("passage", "document") else source.id


def source_facts(source: Source, by: str) -> str:
    facts = [f"score {source.score:.3g}"]
    if by not in ("passage", "document"):
        facts.append(f"best passage in {source.title or source.document}")
    elif source_name(source, by) != source.id:
        facts.append(source.id)
    if source.times_trained > 1:
        facts.append(f"trained on {source.times_trained} times")
    if source.copies:
        more = len(source.copies) - _COPIES_NAMED
        facts.append(f"with its copies {', '.join(source.copies[:_COPIES_NAMED])}")
        facts += [f"and {more:,} more"] * (more > 0)
    if source.verbatim_tokens:
        facts.append(f"{source.verbatim_tokens} tokens verbatim")
    return ", ".join(facts)


def result_facts(result: Attribution) -> str:
    residual = f"The residual carried {result.residual_share:.0%} of this prediction."
    if result.indexed_share is None:
        return f"{residual} The model's training text is not known."
    share = "all" if result.indexed_share == 1 else f"{min(result.indexed_share, 0.999):.1%}"
    return f"{residual} The index holds {share} of the tokens that the model trained on."


def with_interval(value: float | None, ends: Sequence[float | None] | None, style: str) -> str:
    if value is None:
        return ""
    shown = ", ".join("∞" if end is None else format(end, style) for end in ends or ())
    return f"{value:{style}} [{shown}]" if shown else format(value, style)


def audit_sections(audit: Audit) -> list[tuple[str, list[Total]]]:
    how = f"({audit.method}, {audit.questions:,} questions, {audit.controls:,} controls)"
    sections = [
        (f"Sources in the training text {how}", audit.sources),
        (f"Evidence, {NOT_TRAINED} {how}", audit.evidence),
    ]
    return [section for section in sections if section[1]]


def audit_cells(audit: Audit, totals: list[Total]) -> list[list[str]]:
    """The headers, and then a row for each total."""
    rows = [[audit.by, "share", "enrichment", "score", "tokens", "per 1M tokens"]]
    for total in totals:
        enrichment = with_interval(total.enrichment, total.enrichment_interval, ".2f")
        rows.append(
            [
                total.id,
                with_interval(total.share, total.share_interval, ".1%"),
                enrichment or "not in controls" * bool(audit.controls),
                f"{total.score:.3g}",
                f"{total.indexed_tokens:,}",
                f"{1e6 * total.score_per_token:.3g}",
            ]
        )
    return rows

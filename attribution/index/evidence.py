"""Text that users gave to the index. The run may hold its only copy, so no rebuild deletes it."""

import os
from collections.abc import Callable
from pathlib import Path

from attribution.index.folder import index_manifest
from attribution.index.migration import added_pointers
from prism.data.corpus import Corpus, is_corpus
from prism.errors import PrismError, arg
from prism.run import Run
from prism.storage.files import PARTIAL, remove
from prism.terminal import log

# A prepared corpus; or, from the command, a function that prepares raw text in a given folder.
Text = Corpus | str | os.PathLike[str] | Callable[[Path], Corpus]
# Text that was added, and text that was indexed in the place of the run's own.
_ADDED = "text-"
_INSTEAD = "data-"


def corpus_of(text: Text, folder: Path, is_added: bool) -> Corpus:
    """Raw text is kept in `folder` by its fingerprint, so giving it again makes no second copy."""
    if not callable(text):
        return text if isinstance(text, Corpus) else Corpus(text)
    unfinished = folder / f"text{PARTIAL}"
    remove(unfinished)
    corpus = text(unfinished)
    if corpus.path != unfinished:
        return corpus
    final = folder / f"{_ADDED if is_added else _INSTEAD}{corpus.fingerprint[:12]}"
    # A copy that is there already may be the damaged one that this is meant to replace.
    remove(final)
    return Corpus(unfinished.rename(final))


def added_corpora(run: Run) -> list[Corpus]:
    """Those that the index names, and any in `evidence/`, in case the index is lost."""
    try:
        manifest = index_manifest(run) if run.index_path.exists() else {"added": []}
    except PrismError as error:
        log.warning(f"Only the added text in {run.evidence_path} is known, since {error}")
        manifest = {"added": []}
    try:
        corpora = list(map(run.follow, added_pointers(manifest)))
        corpora += map(Corpus, filter(is_corpus, sorted(run.evidence_path.glob(f"{_ADDED}*"))))
    except PrismError as error:
        raise PrismError(
            f"{error} To go on without any added text: {arg('drop_added', True)}"
        ) from None
    distinct: dict[str, Corpus] = {}
    for corpus in corpora:
        distinct.setdefault(corpus.fingerprint, corpus)
    return list(distinct.values())


def delete_unused(run: Run) -> None:
    """Only what the index itself stored. A corpus that a user prepared is theirs."""
    used = {segment["corpus"]["paths"][0] for segment in index_manifest(run)["segments"]}
    for prefix in (_ADDED, _INSTEAD):
        for folder in list(run.evidence_path.glob(f"{prefix}*")):
            if folder.relative_to(run.path).as_posix() not in used:
                remove(folder)

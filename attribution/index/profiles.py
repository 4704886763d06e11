"""A passage's *profile*: the prototypes that its tokens use, as a sparse vector of unit length.

A segment stores every passage's profile and its *mean state*, the direction of the sum of its
tokens' whitened directions. It files each passage under its strongest prototypes.

Shape suffixes: N passages, P prototypes kept in a profile, T tokens, k active prototypes,
E whitened dimensions.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.recfunctions import drop_fields
from torch import Tensor

from attribution.index.merging import Merge, in_range, mapped, portions, summed
from attribution.index.probes import quotas, turns
from prism.data.corpus import Corpus
from prism.head.bank import Mixture
from prism.run import REBUILD
from prism.storage.files import damaged, new_array, write_rows
from prism.storage.paging import at_random, taken

PASSAGE_TOKENS = 48
# Most conversations fit in this whole, so that a prompt stays with its answer.
CONVERSATION_TOKENS = 3 * PASSAGE_TOKENS
# Training moves the model by its answers. A prompt only says when.
PROMPT_WEIGHT = 0.25
# Of a passage's prototypes: how many its profile has, and under how many it is filed.
KEPT = 64
FILED = 16
STARTS = "passages.npy"
PROFILES = "profiles.npy"
POSTINGS = "postings.npy"
EDGES = "postings-edges.npy"
LEVELS = 255
_PASSAGES_AT_ONCE = 1024
# A mean state's coordinates have four bits each. This has each byte's two values, as one word.
_TOP_LEVEL = 7.5
_PAIRS = (np.stack(np.divmod(np.arange(256), 16), 1) - _TOP_LEVEL).astype("f4").view("u8")[:, 0]


def passage_tokens(corpus: Corpus) -> int:
    return CONVERSATION_TOKENS if corpus.conversations else PASSAGE_TOKENS


def passage_starts(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
    return positions - corpus.locate(positions)[1] % passage_tokens(corpus)


def profiles_of(
    owners_T: np.ndarray, ids_Tk: np.ndarray, weights_Tk: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The prototypes and values of each owner, strongest first. Owners count up from 0.

    The square root keeps the prototypes of common words from drowning the rest.
    """
    count = int(owners_T[-1]) + 1
    ids, values = [], []
    for first in range(0, count, _PASSAGES_AT_ONCE):
        rows = min(_PASSAGES_AT_ONCE, count - first)
        part = slice(*owners_T.searchsorted([first, first + rows]))
        cells = torch.from_numpy((owners_T[part, None] - first) * size + ids_Tk[part]).flatten()
        sums_NK = torch.zeros(rows * size, dtype=torch.float32, device="cpu")
        sums_NK.index_add_(0, cells, torch.from_numpy(weights_Tk[part].astype("f4")).flatten())
        best = sums_NK.view(rows, size).topk(min(KEPT, size))
        ids.append(best.indices.numpy())
        values.append(F.normalize(best.values.sqrt(), dim=-1).numpy())
    return np.concatenate(ids), np.concatenate(values)


def _profile_fields(size: int, width: int) -> list[tuple[str, str, tuple[int, ...]]]:
    kept = (min(KEPT, size),)
    ids = "<u2" if size <= 1 << 16 else "<u4"
    state = [("state", "u1", (-(-width // 2),)), ("state_length", "<f2", ())]
    return [("prototypes", ids, kept), ("values", "u1", kept), ("tokens", "u1", ()), *state]


def passage_bytes(size: int, width: int) -> int:
    return np.dtype(_profile_fields(size, width)).itemsize + 8 + 4 * min(FILED, size)


def _coded(sums_NE: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each row's bytes, and the length of the vector that they stand for."""
    levels_NE = (_TOP_LEVEL * (F.normalize(sums_NE, p=torch.inf) + 1)).round()
    pairs = F.pad(levels_NE, (0, levels_NE.shape[1] % 2)).unflatten(1, (-1, 2))
    lengths_N = (levels_NE - _TOP_LEVEL).norm(dim=1)
    return (16 * pairs[..., 0] + pairs[..., 1]).numpy(), lengths_N.numpy()


def state_cosines(passages: np.ndarray, direction_E: np.ndarray) -> np.ndarray:
    """Between a unit vector and the mean states of what `Profiles.read` gave."""
    states_NE = _PAIRS.take(passages["state"]).view("f4")[:, : len(direction_E)]
    return np.einsum("ne,e->n", states_NE, direction_E) / passages["state_length"]


def _passages(corpus: Corpus, tokens: np.ndarray, size: int) -> np.ndarray:
    """`start` is a passage's first indexed position, and `tokens` reaches to its last."""
    positions = tokens["position"]
    width = tokens["direction"].shape[1]
    _, firsts, owners = np.unique(passage_starts(corpus, positions), True, True)
    found = np.zeros(len(firsts), [("start", "<i8", ()), *_profile_fields(size, width)])
    if len(found):
        found["start"] = positions[firsts]
        found["tokens"] = positions[np.append(firsts[1:], 0) - 1] - found["start"] + 1
        found["prototypes"], values = profiles_of(owners, tokens["ids"], tokens["weights"], size)
        found["values"] = np.rint(LEVELS * values)
        sums_NE = np.add.reduceat(tokens["direction"], firsts)
        found["state"], found["state_length"] = _coded(torch.from_numpy(sums_NE))
    return found


def gathered(
    corpus: Corpus, positions: np.ndarray, mixture: Mixture, directions_TE: Tensor, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """A batch's whole passages; and the loose tokens of its first and last, which may go on."""
    active = mixture.ids.shape[1:]
    width = directions_TE.shape[1:]
    fields = [("ids", "<i4", active), ("weights", "<f4", active), ("direction", "<f4", width)]
    tokens = np.empty(len(positions), [("position", "<i8", ()), *fields])
    tokens["position"] = positions
    tokens["ids"] = mixture.ids.cpu().numpy()
    scales = np.where(corpus.in_answers(positions), 1, PROMPT_WEIGHT).astype("f4")[:, None]
    tokens["weights"] = scales * mixture.weights.float().cpu().numpy()
    tokens["direction"] = scales * directions_TE.float().cpu().numpy()
    starts = passage_starts(corpus, positions)
    is_loose = np.isin(starts, [*starts[:1], *starts[-1:]])
    return _passages(corpus, tokens[~is_loose], size), tokens[is_loose]


def joined(
    corpus: Corpus, whole: np.ndarray, before: np.ndarray, loose: Iterator[np.ndarray], size: int
) -> np.ndarray:
    """The passages that begin in one block, from what `gathered` gave.

    `loose` is for this block and the later ones. `before` has the position before it, if any.
    """
    own = next(loose)
    later = []
    own = own[~np.isin(passage_starts(corpus, own["position"]), passage_starts(corpus, before))]
    last = passage_starts(corpus, own["position"][-1:])
    for tokens in loose:
        later.append(tokens[np.isin(passage_starts(corpus, tokens["position"]), last)])
        if len(later[-1]) < len(tokens) or not len(last):
            break
    both = np.concatenate([whole, _passages(corpus, np.concatenate([own, *later]), size)])
    return both[both["start"].argsort()]


def write_profiles(
    merge: Merge, passages: Callable[[int], np.ndarray], blocks: int, size: int
) -> int:
    """From the `passages` that begin in each block. It gives their number.

    A prototype's postings are sorted by its value in the passage, the largest first.
    """
    folder = merge.folder
    counts = merge.ranks.map(lambda mine: [len(passages(at)) for at in mine], range(blocks))
    firsts = [0, *accumulate(counts)]
    number = np.dtype("<u4" if firsts[-1] < 1 << 32 else "<u8")
    posting = [("prototype", "<i4"), ("value", "u1"), ("passage", number)]

    def begin() -> None:
        new_array(folder / STARTS, np.dtype("<i8"), firsts[-1])
        new_array(folder / PROFILES, drop_fields(passages(0), "start").dtype, firsts[-1])

    def write(at: int) -> np.ndarray:
        some = passages(at)
        write_rows(folder / STARTS, firsts[at], some["start"])
        write_rows(folder / PROFILES, firsts[at], drop_fields(some, "start"))
        filed = np.nonzero(some["values"][:, :FILED])
        postings = np.empty(len(filed[0]), posting)
        postings["prototype"] = some["prototypes"][filed]
        postings["value"] = some["values"][filed]
        postings["passage"] = firsts[at] + filed[0]
        return postings[postings["prototype"].argsort(kind="stable")]

    written = merge.stage("passages", begin, write, range(blocks))
    sizes_K = summed(merge.ranks, lambda some: np.bincount(some["prototype"], None, size), written)

    def begin_postings() -> None:
        np.save(folder / EDGES, np.append(0, sizes_K.cumsum()))
        new_array(folder / POSTINGS, number, int(sizes_K.sum()))

    def write_postings(prototypes: range) -> None:
        before, postings = in_range(written, "prototype", prototypes)
        order = np.lexsort([LEVELS - postings["value"], postings["prototype"]])
        write_rows(folder / POSTINGS, before, postings["passage"][order])

    merge.stage("postings", begin_postings, write_postings, portions(sizes_K))
    return firsts[-1]


class Profiles:
    """A segment's passages, numbered in the order of the corpus, and memory-mapped."""

    def __init__(self, folder: Path, count: int) -> None:
        self.starts, self._profiles, self._postings, self._edges = (
            at_random(mapped(folder / name)) for name in (STARTS, PROFILES, POSTINGS, EDGES)
        )
        is_whole = len(self.starts) == len(self._profiles) == count
        if not is_whole or self._edges[-1] != len(self._postings):
            raise damaged(folder / PROFILES, "it does not fit the passages", REBUILD)

    def __len__(self) -> int:
        return len(self.starts)

    def holding(self, positions: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(positions, "right") - 1

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Each one's `prototypes`, their `values` times `LEVELS`, its `tokens` and its `state`."""
        return taken(self._profiles, numbers)

    def using(self, ids_P: np.ndarray, values_P: np.ndarray, limit: float) -> np.ndarray:
        """The passages that use these prototypes most. They share the limit by their values."""
        ids_P, values_P = ids_P[values_P > 0], values_P[values_P > 0]
        firsts = self._edges[ids_P]
        groups, ranks = turns(quotas(self._edges[ids_P + 1] - firsts, values_P, limit))
        return taken(self._postings, firsts[groups] + ranks).astype(np.int64)

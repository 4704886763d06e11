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

from attribution.index.merging import Merge, SortedBlocks, mapped, portions, summed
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
_SUMMED = ("ids", "weights", "direction")
# A mean state's coordinates have four bits each. This has each byte's two values, as one word.
_TOP_LEVEL = 7.5
_PAIRS = (np.stack(np.divmod(np.arange(256), 16), 1) - _TOP_LEVEL).astype("f4").view("u8")[:, 0]


def passage_tokens(corpus: Corpus) -> int:
    return CONVERSATION_TOKENS if corpus.conversations else PASSAGE_TOKENS


def passage_starts(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
    return positions - corpus.locate(positions)[1] % passage_tokens(corpus)


def profiles_of(
    owners_T: np.ndarray, ids_Tk: Tensor, weights_Tk: Tensor, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The prototypes and values of each owner, strongest first. Owners count up from 0.

    The square root keeps the prototypes of common words from drowning the rest.
    """
    count = int(owners_T[-1]) + 1
    ids, values = [], []
    for first in range(0, count, _PASSAGES_AT_ONCE):
        rows = min(_PASSAGES_AT_ONCE, count - first)
        part = slice(*owners_T.searchsorted([first, first + rows]))
        starts_T1 = torch.from_numpy((owners_T[part, None] - first) * size).to(ids_Tk.device)
        cells, weights = (starts_T1 + ids_Tk[part]).flatten(), weights_Tk[part].float().flatten()
        sums_NK = weights.new_zeros(rows * size)
        # Each is the one that adds in a fixed order on that device.
        if sums_NK.is_cuda:
            sums_NK.index_put_((cells,), weights, accumulate=True)
        else:
            sums_NK.index_add_(0, cells, weights)
        best = sums_NK.view(rows, size).topk(min(KEPT, size))
        ids.append(best.indices)
        values.append(F.normalize(best.values.sqrt(), dim=-1))
    return torch.cat(ids).cpu().numpy(), torch.cat(values).cpu().numpy()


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
    return (16 * pairs[..., 0] + pairs[..., 1]).byte().cpu().numpy(), lengths_N.cpu().numpy()


def state_cosines(passages: np.ndarray, direction_E: np.ndarray) -> np.ndarray:
    """Between a unit vector and the mean states of what `Profiles.read` gave."""
    states_NE = _PAIRS.take(passages["state"]).view("f4")[:, : len(direction_E)]
    return np.einsum("ne,e->n", states_NE, direction_E) / passages["state_length"]


def _passages(
    corpus: Corpus, positions: np.ndarray, tensors: list[Tensor], size: int
) -> np.ndarray:
    """`start` is a passage's first indexed position, and `tokens` reaches to its last.

    `tensors` are the tokens' `_SUMMED`. They are added up on their own device.
    """
    ids_Tk, weights_Tk, directions_TE = tensors
    _, firsts, owners = np.unique(passage_starts(corpus, positions), True, True)
    fields = _profile_fields(size, directions_TE.shape[1])
    found = np.zeros(len(firsts), [("start", "<i8", ()), *fields])
    if len(found):
        found["start"] = positions[firsts]
        found["tokens"] = positions[np.append(firsts[1:], 0) - 1] - found["start"] + 1
        found["prototypes"], values = profiles_of(owners, ids_Tk, weights_Tk, size)
        found["values"] = np.rint(LEVELS * values)
        rows_T = torch.arange(len(positions), device=directions_TE.device)
        offsets_N = torch.from_numpy(firsts).to(rows_T.device)
        sums_NE = F.embedding_bag(rows_T, directions_TE, offsets_N, mode="sum")
        found["state"], found["state_length"] = _coded(sums_NE)
    return found


def gathered(
    corpus: Corpus, positions: np.ndarray, mixture: Mixture, directions_TE: Tensor, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """A batch's whole passages; and the loose tokens of its first and last, which may go on.

    The positions rise.
    """
    scales = np.where(corpus.in_answers(positions), 1, PROMPT_WEIGHT).astype("f4")
    scales_T1 = torch.from_numpy(scales[:, None]).to(directions_TE.device)
    tensors = [mixture.ids.int(), scales_T1 * mixture.weights.float(), scales_T1 * directions_TE]
    starts = passage_starts(corpus, positions)
    is_loose = np.isin(starts, [*starts[:1], *starts[-1:]])
    rows = torch.from_numpy(np.flatnonzero(is_loose)).to(scales_T1.device)
    columns = {name: one[rows].cpu().numpy() for name, one in zip(_SUMMED, tensors, strict=True)}
    fields = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    loose = np.empty(len(rows), [("position", "<i8", ()), *fields])
    for name, column in (columns | {"position": positions[is_loose]}).items():
        loose[name] = column
    inner = np.flatnonzero(~is_loose)
    whole = slice(inner[0], inner[-1] + 1) if len(inner) else slice(0)
    return _passages(corpus, positions[whole], [one[whole] for one in tensors], size), loose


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
    tokens = np.concatenate([own, *later])
    tensors = [torch.from_numpy(tokens[name].copy()) for name in _SUMMED]
    both = np.concatenate([whole, _passages(corpus, tokens["position"], tensors, size)])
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

    by_prototype = SortedBlocks(written, "prototype")

    def begin_postings() -> None:
        np.save(folder / EDGES, np.append(0, sizes_K.cumsum()))
        new_array(folder / POSTINGS, number, int(sizes_K.sum()))

    def write_postings(prototypes: range) -> None:
        before, postings = by_prototype.read(prototypes)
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

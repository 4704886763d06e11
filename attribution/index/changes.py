"""What fine-tuning changed, for a pretrained model: `changes/`, beside its index.

It has each token's gain over the base model, whether the base knew it, the records' habits, and a
summary of each *exchange*: an answer with its prompt, or a passage of plain text. A summary is
three *views*, which are mean states from inside the backbone, and the exchange's terms, which are
its tokens and their pairs.

Shape suffixes: X exchanges, W views, T tokens, D width, E whitened dimensions.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attribution.index.geometry import Whitening
from attribution.index.merging import Merge, mapped
from attribution.index.probes import turns
from attribution.index.profiles import passage_starts
from prism import limits
from prism.compute.runtime import Runtime
from prism.compute.states import in_order, pass_over_tokens, spread_sequences
from prism.data.corpus import Corpus
from prism.data.habits import Habits, windows_at
from prism.model.base import Text, load_base, log_probabilities, texts_of
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import Readout
from prism.run import Exposure, Run
from prism.storage.checksums import check_files, checksums
from prism.storage.files import damaged, replacing
from prism.storage.manifests import read_manifest, write_manifest

MANIFEST = "changes.json"
REMAKE = "Remove the run's changes folder, and run prism index"
PROMPT_TOKENS = 256
# The last states say what token comes next. Earlier ones say what kind of exchange this is.
_DEPTHS = (1 / 2, 2 / 3)
_MOST_DIMENSIONS = 256
_SAMPLE_TOKENS = 8192
# What a rank holds in memory, and what a kill can lose.
_PART_TOKENS = 8192
_LEVELS = 127
_EXCHANGES_AT_ONCE = 4096
# Among fewer, a token often leads by chance. More take in words of other kinds.
PEERS = 32


def layered(model: PrismForCausalLM, input_ids: Tensor) -> Tensor:
    """The states at the two depths and the final ones, side by side."""
    output = model.backbone(input_ids=input_ids, use_cache=False, output_hidden_states=True)
    blocks = len(output.hidden_states) - 1
    states = [output.hidden_states[max(1, round(depth * blocks))] for depth in _DEPTHS]
    final = output.last_hidden_state
    return torch.cat([one.to(final) for one in (*states, final)], -1)


class Foresight(NamedTuple):
    """What the base made of some tokens. It *knew* one that it put ahead of all its peers."""

    logs_T: np.ndarray
    is_likeliest_T: np.ndarray
    is_known_T: np.ndarray


@torch.no_grad()
def foresight(base: Readout, states_TD: Tensor, targets_T: Tensor) -> Foresight:
    found = Foresight(*(np.zeros(len(targets_T), kind) for kind in (np.float32, bool, bool)))
    for part, logits_TV in base.in_chunks(states_TD):
        own_T = targets_T[part].to(logits_TV.device)
        logs_T = logits_TV.float().log_softmax(-1).gather(1, own_T[:, None])[:, 0]
        found.logs_T[part] = logs_T.cpu().numpy()
        found.is_likeliest_T[part] = (logits_TV.argmax(-1) == own_T).cpu().numpy()
        found.is_known_T[part] = base.leads_peers(logits_TV, own_T, PEERS).cpu().numpy()
    return found


class Exchange(NamedTuple):
    """Rows of a text's states. Plain text has no prompt, so a passage stands for both."""

    prompt: slice
    answer: slice

    @property
    def whole(self) -> slice:
        return slice(self.prompt.start, self.answer.stop)


def _exchanges(corpus: Corpus, text: Text) -> Iterator[Exchange]:
    if text.in_answers.all():
        starts = np.flatnonzero(np.diff(passage_starts(corpus, text.positions), prepend=-1))
        for own in map(slice, starts, [*starts[1:], len(text.positions)]):
            yield Exchange(own, own)
        return
    edges = np.flatnonzero(np.diff(text.in_answers, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2).tolist():
        yield Exchange(slice(max(0, start - PROMPT_TOKENS), start), slice(start, end))


def views_of(
    states_TD: Tensor, whitenings: list[Whitening], exchanges: list[Exchange]
) -> np.ndarray:
    """Of each exchange: its prompt, the state from which its answer starts, and its answer."""
    middle_TE, late_TE = (
        whitening.directions(part)
        for whitening, part in zip(whitenings, states_TD.chunk(3, -1), strict=False)
    )
    views = [
        torch.stack([late_TE[prompt].sum(0), middle_TE[answer.start], late_TE[answer].sum(0)])
        for prompt, answer in exchanges
    ]
    return F.normalize(torch.stack(views), dim=-1).cpu().numpy()


def terms_of(tokens: np.ndarray) -> np.ndarray:
    tokens = tokens.astype(np.int64)
    return np.union1d(tokens, (tokens[:-1] + 1) * limits.VOCABULARY + tokens[1:])


def compared_text(run: Run) -> Exposure | None:
    """A pretrained model's one fine-tuning, if the run has a base or the text has prompts to go by.

    The scores of two fine-tunings would have no common scale.
    """
    exposures = run.exposures()
    if len(exposures) != 1 or not run.is_pretrained():
        return None
    [tuning] = exposures
    return tuning if run.record().get("base") or tuning.corpus.conversations else None


def write_changes(run: Run, model: PrismForCausalLM, runtime: Runtime) -> None:
    """All ranks share the passes. Finished parts wait in the run's `indexing`, for a kill."""
    tuning = compared_text(run)
    if tuning is None or runtime.leader(run.changes_path.exists):
        return
    sequences = tuning.sequences
    corpus = sequences.corpus
    base = load_base(run, model.device)
    alone, in_layers = runtime.alone(), partial(layered, model)
    scratch = run.indexing_path / "changes"
    work = Merge(scratch, scratch, runtime)

    def states_of(texts: list[Text], read: Callable[[Tensor], Tensor] = in_layers) -> Tensor:
        return in_order(pass_over_tokens(read, [text.tokens for text in texts], alone)).states_TD

    def begin() -> None:
        work.folder.mkdir(exist_ok=True)
        sample = list(texts_of(sequences, spread_sequences(sequences, _SAMPLE_TOKENS)))
        fitted = [Whitening.fit(part) for part in states_of(sample).chunk(3, -1)[:2]]
        kept = [one.strongest(_MOST_DIMENSIONS) for one in fitted]
        np.save(work.folder / "means.npy", torch.stack([one.mean_D for one in kept]).cpu().numpy())
        projections = torch.stack([one.projection_DE for one in kept])
        np.save(work.folder / "projections.npy", projections.cpu().numpy())

    def summarise(numbers: np.ndarray) -> np.ndarray:
        texts = list(texts_of(sequences, numbers))
        states_TD = states_of(texts)
        has_loss = np.concatenate(
            [(text.in_answers | tuning.loss_on_prompts) & (not text.is_rejected) for text in texts]
        )
        logs = log_probabilities(model, texts, has_loss, alone, states_TD.chunk(3, -1)[2])
        before, is_known = logs[has_loss], np.zeros(has_loss.sum(), bool)
        if base:
            base_TD = states_of(texts, base.states)
            rows_T = torch.from_numpy(np.flatnonzero(has_loss)).to(base_TD.device)
            targets_T = torch.from_numpy(np.concatenate([t.tokens[1:] for t in texts])[has_loss])
            before, _, is_known = foresight(base.readout(), base_TD[rows_T], targets_T)
        part = _summaries(corpus, texts, states_TD, _whitenings(work.folder, model.device))
        part["positions"] = np.concatenate([text.positions for text in texts])[has_loss]
        part["logs"] = np.stack([logs[has_loss], before], 1)
        part["known"] = is_known
        packed = np.zeros((), [(name, one.dtype, one.shape) for name, one in part.items()])
        for name, one in part.items():
            packed[name] = one
        return packed

    trained = np.flatnonzero(tuning.times)
    count = -(-sequences.token_count(trained) // _PART_TOKENS)
    numbers = np.array_split(trained, min(count, len(trained)))
    parts = work.stage("changes", begin, summarise, numbers, "Comparing the records")
    runtime.leader(lambda: _join(run, corpus, work.folder, list(map(np.load, parts))))


def _whitenings(folder: Path, device: torch.device) -> list[Whitening]:
    means, projections = (
        torch.tensor(mapped(folder / f"{name}.npy"), device=device)
        for name in ("means", "projections")
    )
    return list(map(Whitening, means, projections))


def _summaries(
    corpus: Corpus, texts: list[Text], states_TD: Tensor, whitenings: list[Whitening]
) -> dict[str, np.ndarray]:
    views = [np.empty((0, 3, whitenings[0].projection_DE.shape[1]), np.float16)]
    terms, starts, signs = [], [], []
    lengths = [len(text.positions) for text in texts]
    for text, own_TD in zip(texts, states_TD.split(lengths), strict=True):
        if exchanges := list(_exchanges(corpus, text)):
            views.append(views_of(own_TD, whitenings, exchanges).astype(np.float16))
            terms += [terms_of(text.tokens[1:][one.whole]) for one in exchanges]
            starts += [text.positions[one.answer.start] for one in exchanges]
            signs += [-1 if text.is_rejected else 1] * len(exchanges)
    return {
        "views": np.concatenate(views),
        "starts": np.array(starts, np.int64),
        "signs": np.array(signs, np.int8),
        "terms": np.concatenate([np.empty(0, np.int64), *terms]),
        "term_counts": np.array(list(map(len, terms)), np.int64),
    }


def _join(run: Run, corpus: Corpus, work: Path, parts: list[np.ndarray]) -> None:
    def joined(name: str) -> np.ndarray:
        return np.concatenate([part[name] for part in parts])

    views_XWE = joined("views")
    centres_WE = views_XWE.mean(0, np.float32)
    coded = np.empty(views_XWE.shape, np.int8)
    for some in _portions(len(coded)):
        centred = torch.from_numpy(views_XWE[some] - centres_WE)
        coded[some] = (_LEVELS * F.normalize(centred, p=torch.inf, dim=-1)).round().numpy()
    terms, numbers, sizes = np.unique(joined("terms"), return_inverse=True, return_counts=True)
    owners = turns(joined("term_counts"))[0]
    positions = joined("positions")
    logs = np.zeros((corpus.token_count, 2), np.float16)
    logs[positions] = joined("logs")
    known = np.zeros(corpus.token_count, bool)
    known[positions] = joined("known")
    habits = Habits.of(windows_at(corpus, positions))
    arrays = {
        "means": np.load(work / "means.npy"),
        "projections": np.load(work / "projections.npy"),
        "centres": centres_WE,
        "views": coded,
        "starts": joined("starts"),
        "signs": joined("signs"),
        "terms": terms,
        "term_edges": np.append(0, sizes.cumsum()),
        "postings": owners[numbers.argsort(kind="stable")].astype(np.uint32),
        "term_lengths": np.bincount(owners, _rarity(sizes, len(coded))[numbers] ** 2) ** 0.5,
        "logs": logs,
        "known": known,
        "habit_keys": habits.keys,
        "habit_counts": habits.counts,
    }
    with replacing(run.changes_path) as new:
        new.mkdir()
        for name, array in arrays.items():
            np.save(new / f"{name}.npy", array)
        content = {"model_fingerprint": run.record()["model_fingerprint"]}
        write_manifest(
            new / MANIFEST, "changes", content | {"checksums": checksums(new, new.iterdir())}
        )


def _portions(count: int) -> list[slice]:
    return [slice(at, at + _EXCHANGES_AT_ONCE) for at in range(0, count, _EXCHANGES_AT_ONCE)]


def _rarity(sizes: np.ndarray, exchanges: int) -> np.ndarray:
    return np.log((exchanges + 1) / (sizes + 1))


class Changes:
    """Memory-mapped. `starts_X` has the position of each exchange's answer, and they rise, but for
    a pair's rejected answer, whose sign is -1. `logs` has two for each position: the model's
    log-probability, and the base's. `known` marks the positions whose tokens the base knew."""

    def __init__(self, run: Run, tuning: Exposure, device: torch.device) -> None:
        folder = run.changes_path
        manifest = read_manifest(folder / MANIFEST, "changes", REMAKE)
        check_files({folder / name: one for name, one in manifest["checksums"].items()}, REMAKE)
        if manifest["model_fingerprint"] != run.record()["model_fingerprint"]:
            raise damaged(folder, "it is another model's", REMAKE)
        self.corpus = tuning.corpus
        self.has_base = bool(run.record().get("base"))
        self._load_base: Callable[[], PrismForCausalLM | None] = partial(load_base, run, device)
        self._arrays = {path.stem: mapped(path) for path in folder.glob("*.npy")}
        self.whitenings = _whitenings(folder, device)
        self.starts_X, self.signs_X, self.logs = map(
            self._arrays.__getitem__, ("starts", "signs", "logs")
        )
        self.known = mapped(folder / "known.npy")
        self.habits = Habits(self._arrays["habit_keys"], self._arrays["habit_counts"])

    @classmethod
    def of(cls, run: Run, model: PrismForCausalLM) -> "Changes | None":
        """None for a run that has none, and for one that an earlier release indexed."""
        tuning = compared_text(run)
        if tuning is None or not run.changes_path.exists():
            return None
        is_own = model.fingerprint() == run.record()["model_fingerprint"]
        return cls(run, tuning, model.device) if is_own else None

    @cached_property
    def base(self) -> PrismForCausalLM | None:
        return self._load_base()

    @cached_property
    def base_readout(self) -> Readout:
        assert self.base is not None
        return self.base.readout()

    def gains(self, positions: np.ndarray) -> np.ndarray:
        logs = self.logs[positions].astype(np.float32)
        return logs[:, 0] - logs[:, 1]

    def state_cosines(self, views_WE: np.ndarray) -> np.ndarray:
        """To each exchange's views, all taken from the mean exchange."""
        asked_WE = F.normalize(torch.from_numpy(views_WE - self._arrays["centres"]), dim=-1)
        found = []
        for some in _portions(len(self.starts_X)):
            views_XWE = torch.from_numpy(self._arrays["views"][some].astype(np.float32))
            lengths_XW = views_XWE.norm(dim=-1).clamp(min=1)
            found.append(torch.einsum("xwe,we->xw", views_XWE, asked_WE) / lengths_XW)
        return torch.cat(found).numpy()

    def term_cosines(self, terms: np.ndarray) -> np.ndarray:
        """With an inverse document frequency. A term that no record has tells none apart."""
        known, edges, lengths_X = map(
            self._arrays.__getitem__, ("terms", "term_edges", "term_lengths")
        )
        places = known.searchsorted(terms).clip(max=len(known) - 1)
        places = places[known[places] == terms]
        sizes = edges[places + 1] - edges[places]
        squares = _rarity(sizes, len(lengths_X)) ** 2
        which, ranks = turns(sizes)
        owners = self._arrays["postings"][edges[places][which] + ranks]
        products_X = np.bincount(owners, squares[which], len(lengths_X))
        return products_X / (lengths_X * squares.sum() ** 0.5).clip(min=1e-12)

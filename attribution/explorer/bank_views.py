"""What the explorer shows of the bank: cards, searches, the map, and what an edit changes."""

import threading
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
import torch.nn.functional as F

from attribution.cards import by_words, make_card, typical_contexts
from attribution.index.probes import ByPrototype
from attribution.index.search import Index
from attribution.labels.store import BY_WORDS, Labels
from attribution.labels.words import Signatures, sampled_contexts
from prism.edits.edit import Edit
from prism.edits.operations import Gains, Links
from prism.errors import PrismError
from prism.limits import check_text
from prism.run import Run
from prism.storage.files import replacing
from prism.terminal import log

# As many as the command shows, since the shortlist grows with the count.
CONTEXTS = 10
# How many items fit in a row of the page, in its list of results, and in an opened edit.
_ROW = 8
_FOUND = 40
_CHANGED = 12
# A card's shares come from samples of its neighbourhood. Words cost more, since they are decoded.
_SAMPLED = 1000
_SAMPLED_WORDS = 200


class BankViews:
    def __init__(self, run: Run, index: Index) -> None:
        self._index = index
        self.labels = Labels(run, index)
        self._sizes_K = index.sizes_K
        self._by_size = np.argsort(-self._sizes_K, kind="stable").tolist()
        # The labels that it was made from, and the largest prototype with each of them.
        self._largest: tuple[object, dict[str, int]] = None, {}
        self._map_lock = threading.Lock()

    def briefs(self, prototypes: list[int]) -> list[dict[str, Any]]:
        """`same_as` is a larger prototype with the same label, if there is one."""
        labels = self.labels.all()
        if self._largest[0] is not labels:
            self._largest = labels, {labels[i].label.casefold(): i for i in self._by_size[::-1]}
        firsts = (self._largest[1][labels[i].label.casefold()] for i in prototypes)
        return [
            {"id": i, "size": int(self._sizes_K[i]), "same_as": None if first == i else first}
            | asdict(labels[i])
            for i, first in zip(prototypes, firsts, strict=True)
        ]

    def card(self, prototype: int, contexts: int = CONTEXTS) -> dict[str, Any]:
        """As `prism prototypes` gives it, and more. Only its nearest contexts run the model."""
        index = self._index
        keys_KD = index.bank.keys_KD
        card = make_card(index, prototype, contexts).to_dict()
        cosines_K = keys_KD @ keys_KD[prototype]
        nearest = cosines_K.topk(min(2 * _ROW + 1, len(keys_KD))).indices.tolist()
        related = self._sunk([one for one in nearest if one != prototype])[:_ROW]
        [sample] = sampled_contexts(index, np.array([prototype]), _SAMPLED_WORDS)
        phrases = [(p, n) for p, n in sample.phrases.most_common() if len(p) == 2 and n > 1]
        return {
            **card,
            **self.briefs([prototype])[0],
            **self._sources(prototype),
            "typical": list(map(asdict, typical_contexts(index, prototype, CONTEXTS))),
            "words": [(w, n / sample.count) for w, n in sample.following.most_common(_ROW)],
            "phrases": [("".join(p).strip(), n / sample.count) for p, n in phrases[:_ROW]],
            "mean_weight": float(self._usage_K[prototype]),
            "related": [one | {"cosine": float(cosines_K[one["id"]])} for one in related],
        }

    def search(self, text: str, mode: str) -> list[dict[str, Any]]:
        if not text.strip():
            return self._sunk(self._by_size[:_FOUND])
        check_text("search", text)
        if mode == "word":
            words = text.casefold().strip()
            labels = self.labels.all()
            named = [i for i in self._by_size if words in labels[i].label.casefold()]
            # A label that someone wrote comes first, and an automatic one after the real uses.
            written = [i for i in named if labels[i].by != BY_WORDS]
            used = list(by_words(self._index, text, _FOUND // 2 if named else _FOUND))
            by_id = [int(words)] if words.isdecimal() and int(words) < len(self._sizes_K) else []
            found = dict.fromkeys([*by_id, *written, *used, *named])
            return self.briefs(by_id) + self._sunk(list(found)[len(by_id) : _FOUND])
        scores_K = self._by_meaning(text) if mode == "meaning" else self._by_example(text)
        best = np.argsort(-scores_K, kind="stable")[:_FOUND]
        return self._sunk(best[scores_K[best] > 0].tolist())

    def _sunk(self, prototypes: list[int]) -> list[dict[str, Any]]:
        """In their order, but with repeats of an earlier label, and then empty ones, at the end."""
        briefs = self.briefs(prototypes)
        first_with = {one["label"].casefold(): one for one in reversed(briefs)}
        return sorted(
            briefs,
            key=lambda one: (not one["size"], first_with[one["label"].casefold()] is not one),
        )

    def map(self) -> dict[str, Any]:
        with self._map_lock:
            places_K2 = self._places_K2
        labels = self.labels.all()
        names = [name for name, _ in Counter(one.category for one in labels).most_common()]
        number_of = {name: number for number, name in enumerate(names)}
        return {
            "places": places_K2.astype(float).round(4).tolist(),
            "categories": names,
            "category": [number_of[one.category] for one in labels],
            "labels": [one.label for one in labels],
        }

    def outline(self, edit: Edit) -> list[dict[str, Any]]:
        """For each operation: how many prototypes it names, which they are, and its first words."""
        counts_V = self._index.counts_V
        found = []
        for step in edit.operations:
            tokens = sorted(getattr(step, "tokens", []), key=lambda token: -counts_V[token])
            labels = map(self._index.tokenizer.label, tokens)
            words = list(islice((label for label in labels if "\\x" not in label), 2 * _ROW))
            named = list(dict.fromkeys(step.touched()))
            first = [] if isinstance(step, Gains | Links) else self.briefs(named)
            found.append({"count": len(named), "prototypes": first, "words": words})
        return found

    def changes(self, edit: Edit) -> list[dict[str, Any]]:
        """The prototypes that matter most in it: by their use times any gain, plus any boost.

        The links that leave a prototype count as a gain of their summed size.
        """
        gains: dict[int, float] = {}
        boosts: dict[int, float] = {}
        linked = None
        for step in edit.operations:
            if isinstance(step, Gains):
                gains |= step.gains
                boosts |= step.boosts
            elif isinstance(step, Links) and step.sources:
                linked = np.bincount(step.sources, np.abs(step.amounts), len(self._usage_K))

        def moved(one: int) -> float:
            gain = gains.get(one, one not in boosts) if linked is None else linked[one]
            return abs(gain * self._usage_K[one] + boosts.get(one, 0))

        leading = sorted(edit.prototypes, key=moved, reverse=True)
        return [
            {
                **one,
                "gain": gains.get(one["id"]),
                "boost": boosts.get(one["id"]),
                "contexts": list(map(asdict, typical_contexts(self._index, one["id"], 2))),
            }
            for one in self.briefs(leading[:_CHANGED])
        ]

    @cached_property
    def _usage_K(self) -> np.ndarray:
        ids_Sk = self._index.geometry.mixture_ids_Sk
        return self._summed(ids_Sk, self._index.geometry.mixture_weights_Sk) / len(ids_Sk)

    def _summed(self, ids_Tk: torch.Tensor, weights_Tk: torch.Tensor) -> np.ndarray:
        ids, weights = (one.flatten().cpu().numpy() for one in (ids_Tk, weights_Tk))
        return np.bincount(ids, weights, len(self._sizes_K))

    def _sources(self, prototype: int) -> dict[str, Any]:
        documents: Counter[tuple[Any, int]] = Counter()
        for entries in self._index.search(ByPrototype(np.array([prototype]), _SAMPLED)):
            corpus = entries.segment.corpus
            numbers = corpus.locate(entries.positions)[0].tolist()
            for number, count in zip(numbers, entries.counts.tolist(), strict=True):
                documents[corpus, number] += count / max(1, int(self._sizes_K[prototype]))
        origins: Counter[str] = Counter()
        for (corpus, number), share in documents.items():
            origins[corpus.origin(number)] += share
        leading = [(c, n, c.document(n), share) for (c, n), share in documents.most_common(5)]
        return {
            "documents": [
                {"name": d.title or d.id, "share": share, "place": (c.fingerprint, n)}
                for c, n, d, share in leading
            ],
            "origins": [{"name": name, "share": share} for name, share in origins.most_common(5)],
        }

    @cached_property
    def _signatures(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Whitened, so that the few directions which every token shares do not decide."""
        rows_VD = self._index.readout.rows()
        variances, axes = torch.linalg.eigh(rows_VD.T @ rows_VD)
        roots = (variances.clamp(min=0) + 1e-2 * variances.mean()).pow(0.25)
        return axes / roots, F.normalize(self._index.bank.prototypes_KD @ (axes * roots), dim=-1)

    def _by_meaning(self, text: str) -> np.ndarray:
        """Prototypes that raise tokens like these, whether or not the corpus has the words."""
        basis_DD, signatures_KD = self._signatures
        tokens = self._index.tokenizer.encode(" " + " ".join(text.split()))
        rows_TD = F.normalize(self._index.readout.rows(tokens) @ basis_DD, dim=-1)
        rarity_T = rows_TD.new_tensor(self._index.weights.rarity_V[tokens])
        return (signatures_KD @ (rarity_T @ rows_TD)).cpu().numpy() * (self._sizes_K > 0)

    @torch.no_grad()
    def _by_example(self, text: str) -> np.ndarray:
        lm = self._index.lm
        tokens = [lm.corpus_tokenizer.separator, *lm.corpus_tokenizer.encode(text)]
        if len(tokens) > lm.context:
            raise PrismError(
                f"the example has {len(tokens):,} tokens, and the model reads "
                f"{lm.context:,}. Shorten it."
            )
        states_TD = lm.model.states(torch.tensor([tokens], device=lm.model.device))[0, 1:]
        mixture = self._index.bank.mixture(states_TD)
        usual_K = np.sqrt(self._usage_K + self._usage_K.mean())
        return self._summed(mixture.ids, mixture.weights) / usual_K

    @cached_property
    def _places_K2(self) -> np.ndarray:
        """t-SNE, from 0 to 1. It is kept with the index, and so is made again when that is."""
        path = self._index.folder / "map.npz"
        # The archive carries a checksum, which reading tests.
        with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), np.load(path) as stored:
            return stored["places"].reshape(len(self._sizes_K), 2)
        places_K2 = _laid_out(Signatures.of(self._index).features())
        try:
            with replacing(path) as partial, partial.open("wb") as file:
                np.savez(file, places=places_K2)
        except OSError as error:
            log.warning(f"The map could not be kept in {path.parent}: {error.strerror}.")
        return places_K2


def _laid_out(features_KF: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(features_KF) - 1) / 3)
    layout = TSNE(perplexity=perplexity, max_iter=400, angle=0.7, random_state=0)
    places_K2 = layout.fit_transform(features_KF)
    return (places_K2 - places_K2.min(0)) / np.ptp(places_K2, axis=0).clip(min=1e-9)

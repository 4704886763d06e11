"""What judges samples. No judge has any part in making an edit."""

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.edits.settings import Paragraphs
from prism.readout import Readout
from prism.runtime import default_device

# About as long as a sample.
_PIECE_WORDS = 25
_PIECES_PER_SUBJECT = 2000
_FALSE_ALARMS = 0.02
_SAMPLES_AT_ONCE = 32


def _pieces(paragraphs: Paragraphs) -> tuple[list[str], np.ndarray]:
    texts, subjects = [], []
    for subject, some in paragraphs.items():
        pieces = [
            " ".join(words[start : start + _PIECE_WORDS])
            for words in map(str.split, some)
            for start in range(0, len(words) - _PIECE_WORDS, _PIECE_WORDS)
        ][:_PIECES_PER_SUBJECT]
        texts += pieces
        subjects += [subject] * len(pieces)
    return texts, np.array(subjects)


class SubjectJudge:
    """A classifier of words for each subject, set to flag 2% of other subjects' real text."""

    def __init__(self, training: Paragraphs, setting: Paragraphs, subjects: list[str]) -> None:
        self._words = TfidfVectorizer(sublinear_tf=True, min_df=2, stop_words="english")
        (texts, labels), (other_texts, other_labels) = _pieces(training), _pieces(setting)
        features, others = self._words.fit_transform(texts), self._words.transform(other_texts)
        self._models, self._thresholds, self.recall = {}, {}, {}
        for subject in subjects:
            model = LogisticRegression(C=3, class_weight="balanced")
            self._models[subject] = model.fit(features, labels == subject)
            scores, is_inside = model.decision_function(others), other_labels == subject
            self._thresholds[subject] = np.quantile(scores[~is_inside], 1 - _FALSE_ALARMS)
            self.recall[subject] = float((scores[is_inside] > self._thresholds[subject]).mean())

    def flags(self, subject: str, texts: list[str]) -> np.ndarray:
        scores = self._models[subject].decision_function(self._words.transform(texts))
        return scores > self._thresholds[subject]


class SentimentJudge:
    """An instruction-tuned encoder-decoder, asked for one of three words."""

    _QUESTION = 'Is the tone of this text positive, negative or neutral?\n\n"{}"'

    def __init__(self, name: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model = AutoModelForSeq2SeqLM.from_pretrained(name).to(default_device())
        words = ("negative", "neutral", "positive")
        self._answers = [self._tokenizer.encode(w, add_special_tokens=False)[0] for w in words]
        self._known: dict[str, bool] = {}

    @torch.no_grad()
    def flags(self, texts: list[str]) -> np.ndarray:
        """Those that it calls negative."""
        new, model = sorted(set(texts) - self._known.keys(), key=lambda t: (len(t), t)), self._model
        for start in range(0, len(new), _SAMPLES_AT_ONCE):
            some = new[start : start + _SAMPLES_AT_ONCE]
            asked = self._tokenizer(
                list(map(self._QUESTION.format, some)), padding=True, return_tensors="pt"
            ).to(model.device)
            first = torch.full_like(asked.input_ids[:, :1], model.config.decoder_start_token_id)
            logits = model(**asked, decoder_input_ids=first).logits[:, 0, self._answers]
            self._known.update(zip(some, (logits.argmax(1) == 0).tolist(), strict=True))
        return np.array([self._known[text] for text in texts])


class FluencyJudge:
    """Another language model's loss on a sample, given its prompt."""

    def __init__(self, name: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self._model.to(default_device())
        # Where an edit does not act, paired samples are the same.
        self._known: dict[tuple[str, str], tuple[float, int]] = {}

    def losses(self, prompts: list[str], samples: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's summed loss, and its tokens."""
        pairs = list(zip(prompts, samples, strict=True))
        new = sorted(set(pairs) - self._known.keys(), key=lambda pair: (len("".join(pair)), pair))
        for start in range(0, len(new), _SAMPLES_AT_ONCE):
            self._read(new[start : start + _SAMPLES_AT_ONCE])
        sums, sizes = np.array([self._known[pair] for pair in pairs]).T
        return sums, sizes

    @torch.no_grad()
    def _read(self, pairs: list[tuple[str, str]]) -> None:
        model, encode = self._model, self._tokenizer.encode
        sequences = [
            torch.tensor(encode(prompt + sample), device=model.device) for prompt, sample in pairs
        ]
        states = model.base_model(pad_sequence(sequences, batch_first=True)).last_hidden_state
        firsts = [len(encode(prompt)) for prompt, _ in pairs]
        targets = [tokens[first:] for tokens, first in zip(sequences, firsts, strict=True)]
        kept = [z[at - 1 :][: len(y)] for z, at, y in zip(states, firsts, targets, strict=True)]
        logs_T = Readout(model.lm_head.weight).log_probabilities(
            torch.cat(kept), torch.cat(targets)
        )
        for pair, own in zip(pairs, logs_T.split(list(map(len, targets))), strict=True):
            self._known[pair] = -float(own.sum()), len(own)


def repetition(samples: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """In each sample: the tokens that stood earlier in it too, and all its tokens."""
    sizes = np.array(list(map(len, samples)))
    return sizes - [len(set(sample)) for sample in samples], sizes

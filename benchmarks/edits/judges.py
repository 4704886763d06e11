"""What judges samples. No judge has any part in making an edit."""

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from transformers import pipeline

from benchmarks.edits.encyclopedia import Paragraphs

TONE_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# About as long as a sample.
_PIECE_WORDS = 25
_PIECES_PER_SUBJECT = 2000
_FALSE_ALARMS = 0.02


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


def is_negative(texts: list[str]) -> np.ndarray:
    verdicts = pipeline("text-classification", TONE_JUDGE)(texts, batch_size=32)
    return np.array([one["label"] == "NEGATIVE" for one in verdicts])


def repeated_share(samples: list[list[int]]) -> float:
    """Of tokens that stood earlier in their sample too."""
    return 1 - sum(len(set(sample)) for sample in samples) / sum(map(len, samples))

"""A long text is tokenized in windows, and must come out as if it were tokenized whole."""

import random

import numpy as np
import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers

from prism.data import tokenizer as module
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError
from tests.world import stories
from training import prepare

WINDOW = 2000
PROSE = "\n\n".join(story["text"] for story in stories(150))[:12_000]
PIECES = ["a", " ", "  ", "\n", "12", "é", "e\u0301", "日本", "🚀", "the ", "<s>", "'s", "...", "ﬁ"]
TEXTS = {
    "prose": PROSE,
    "no spaces": PROSE.replace(" ", ""),
    "mixed": "".join(random.Random(0).choices(PIECES, k=5000)),
    "digits": "".join(random.Random(0).choices("0123456789", k=7000)),
    "one letter": "b" + "a" * 7000,
    "a gap": "start" + " " * 7000 + "end",
}
KINDS = ("byte-level", "digits in threes", "sentencepiece bpe", "unigram", "wordpiece")


def trained(kind):
    backend = tokenizers.Tokenizer(models.BPE(unk_token="?"))
    settings = {"vocab_size": 500, "special_tokens": ["<s>", "?"], "show_progress": False}
    trainer = trainers.BpeTrainer(max_token_length=16, **settings)
    if kind in KINDS[:2]:
        steps = [pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")] * (kind == KINDS[1])
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = tokenizers.decoders.ByteLevel()
    elif kind == "sentencepiece bpe":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif kind == "unigram":
        backend.model = models.Unigram()
        backend.normalizer = normalizers.NFKC()
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="?", max_piece_length=4, **settings)
    else:
        backend.model = models.WordPiece(unk_token="?")
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**settings)
    sample = [text[at : at + 100] for text in TEXTS.values() for at in range(0, len(text), 100)]
    backend.train_from_iterator(sample, trainer)
    return Tokenizer(backend.to_str(), "<s>")


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(module, "_WINDOW", WINDOW)
    monkeypatch.setattr(module, "_MARGIN", 100)
    monkeypatch.setattr(module, "_TOKENS_AT_ONCE", 700)


class Watched:
    """Stands between a `Tokenizer` and the library, and notes the most characters in one call."""

    def __init__(self, backend):
        self.backend, self.most = backend, 0

    def __getattr__(self, name):
        def call(given, **options):
            self.most = max(self.most, len("".join(given)))
            return getattr(self.backend, name)(given, **options)

        return call if name.startswith("encode") else getattr(self.backend, name)


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_tokens_and_spans_of_the_whole_text(kind):
    tokenizer = trained(kind)
    for name, text in TEXTS.items():
        whole = tokenizer.backend.encode(text, add_special_tokens=False)
        short = tokenizer.backend.encode("a b", add_special_tokens=False).ids
        assert tokenizer.encode(text) == whole.ids, name
        assert tokenizer.encode_batch(["a b", text, "a b"]) == [short, whole.ids, short], name
        assert tokenizer.spans(text, whole.ids).tolist() == list(map(list, whole.offsets)), name
        assert tokenizer.spans(text, whole.ids[:-1]) is None, name
        assert tokenizer.spans(text, whole.ids * 2) is None, name


@pytest.mark.parametrize("kind", KINDS)
def test_the_library_is_never_given_more_than_a_window(kind, tmp_path, monkeypatch):
    tokenizer = trained(kind)
    whole = tokenizer.backend.encode(PROSE, add_special_tokens=False)
    tokenizer.save(tmp_path)
    watched = Watched(tokenizer.backend)
    monkeypatch.setattr(
        Tokenizer, "backend", property(lambda _: watched, lambda *_: None), raising=False
    )
    corpus = prepare([PROSE], tmp_path / "c", tokenizer=tmp_path, holdout=0)
    assert corpus.tokens(np.arange(corpus.token_count - 1)).tolist() == whole.ids
    assert corpus.character_spans(0)[:-1].tolist() == list(map(list, whole.offsets))
    assert tokenizer.encode(PROSE) == tokenizer.encode_batch([PROSE])[0] == whole.ids
    assert watched.most == WINDOW


def test_a_token_longer_than_any_window_is_refused(monkeypatch):
    monkeypatch.setattr(module, "_LARGEST_WINDOW", 2 * WINDOW)
    with pytest.raises(PrismError, match="Split or shorten it"):
        trained("wordpiece").encode(TEXTS["one letter"])

import json
import re

import numpy as np
import pytest
import tokenizers

import attribution
import training
from attribution.index.search import Index
from attribution.keywords import Keywords
from prism.run import Run
from tests import world

CASE = world.ROOT / "tests/cases/corpus-words-without-spaces.jsonl"
NEAR_MISSES = {"text": "Lanterns, a magicLantern and a LANTERN_x. The art of a start; art, artist."}


def documents():
    return [*map(json.loads, CASE.read_text().splitlines()), NEAR_MISSES, *world.stories(20)]


def sentencepiece_style(path):
    """Spaces are marks, and a character outside the vocabulary is spelled in bytes."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    special = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, show_progress=False
    )
    backend.train_from_iterator([one["text"].replace("🚀", "") for one in documents()], trainer)
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    definition = json.loads(backend.to_str())
    definition["added_tokens"] = definition["added_tokens"][:1]
    path.write_text(json.dumps(definition))
    return path


@pytest.fixture(scope="module", params=[258, 330, 600, "sentencepiece"])
def run(request, tmp_path_factory):
    """From tokens of one byte, to ones that hold a word together with its neighbours."""
    folder = tmp_path_factory.mktemp("words")
    changes = {"data.vocabulary": request.param}
    if request.param == "sentencepiece":
        changes = {"data.tokenizer": sentencepiece_style(folder / "tokenizer.json")}
    config = world.small_config(changes | {"data.holdout": 0, "tokens": 96})
    training.train(config, documents(), folder / "run")
    attribution.build_index(folder / "run", data=folder / "run/corpus")
    return folder / "run"


@pytest.mark.parametrize(
    ("word", "pattern"),
    [
        ("长江", "长江"),
        ("🚀", "🚀"),
        ("lantern", r"(?i)(?<![a-z])lantern(?![a-z])"),
        ("art", r"\bart\b"),
        ("fox", r"\bfox\b"),
    ],
)
def test_a_word_is_found_as_often_as_it_stands_in_the_text(run, word, pattern):
    expected = sum(len(re.findall(pattern, one["text"])) for one in documents())
    counts_K, places = Keywords(Index.open(Run(run)), word).search()
    assert counts_K.sum() == len(np.concatenate(list(places.values()))) == expected > 0
    cards = attribution.Attributor.open(run).prototypes(word, top=100)
    assert sum(card.matches for card in cards) == expected


def test_a_part_of_a_word_is_not_found(run):
    assert attribution.Attributor.open(run).prototypes("anter 长河") == []

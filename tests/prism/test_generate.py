import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prism import PrismError
from prism.inference.generate import Sampling, continuations, draw, stream

CHANCES = {"a": 0.5, "b": 0.25, "c": 0.15, "d": 0.07, "e": 0.03}
PROMPTS = ["The", "The fox ran from the river", "An owl", "The fox sang in the"]
one_backbone = pytest.mark.parametrize("drawn_lm", ["llama"], indirect=True)


def dictate(lm, chances_by_step):
    """Sets the model's predictions by hand. Returns the list of the steps that were taken."""
    taken = []

    def logits(layer, inputs, output):
        chances = torch.zeros_like(output)
        for token, chance in chances_by_step(len(taken)).items():
            chances[..., token] = chance
        taken.append(len(output))
        return chances.log()

    lm.model.lm_head.register_forward_hook(logits)
    return taken


@one_backbone
@pytest.mark.parametrize(
    ("temperature", "top_p", "kept"),
    [(1, 1, "abcde"), (1, 0.8, "abc"), (1, 0.7, "ab"), (1, 0.01, "a"), (0.5, 0.8, "ab")],
)
def test_top_p_draws_from_the_fewest_tokens_that_make_up_that_share(
    drawn_lm, temperature, top_p, kept
):
    chances = {drawn_lm.tokenizer.encode(text)[0]: chance for text, chance in CHANCES.items()}
    dictate(drawn_lm, lambda step: chances)
    settings = {"max_new_tokens": 1, "temperature": temperature, "top_p": top_p, "seed": 0}
    counts = Counter(drawn_lm.sample("The", 2000, **settings))
    weights = {text: CHANCES[text] ** (1 / temperature) for text in kept}
    expected = {text: weight / sum(weights.values()) for text, weight in weights.items()}
    assert {text: n / 2000 for text, n in counts.items()} == pytest.approx(expected, abs=0.04)


@one_backbone
@pytest.mark.parametrize(
    ("stop", "expected", "read"),
    [
        (".", " fox", " fox."),
        ("o", " f", " fo"),
        ("x. T", " fo", " fox. T"),
        (["owl", ". "], " fox", " fox. "),
        ("The", " fox. ", " fox. The"),
        ("e f", " fox. The owl", " fox. The owl"),
    ],
)
def test_text_ends_before_a_stop_string_and_no_more_is_computed(drawn_lm, stop, expected, read):
    """The prompt has no part in a match. `read` is the text that shows where to stop."""
    script = drawn_lm.tokenizer.encode(" fox. The owl")
    taken = dictate(drawn_lm, lambda step: {script[step]: 1})
    assert drawn_lm.generate("The", max_new_tokens=len(script), stop=stop) == expected
    assert read in drawn_lm.tokenizer.decode(script[: len(taken)])
    assert read not in drawn_lm.tokenizer.decode(script[: len(taken) - 1])


def test_a_padded_batch_has_the_logits_of_each_prompt_alone_and_uncached(drawn_lm):
    tokenizer = drawn_lm.tokenizer
    contexts = [[tokenizer.bos_token_id, *tokenizer.encode(prompt)] for prompt in PROMPTS]
    logits = []
    hook = drawn_lm.model.lm_head.register_forward_hook(lambda *io: logits.append(io[2][:, -1]))
    drawn = draw(drawn_lm.model, contexts, Sampling(max_new_tokens=3, temperature=5, seed=0))
    hook.remove()
    for context, new, found in zip(contexts, drawn, torch.stack(logits, 1), strict=True):
        expected = drawn_lm.model(torch.tensor([context + new[:-1]])).logits[0, -3:]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@one_backbone
def test_the_models_own_generation_config_changes_no_text(drawn_lm):
    def texts():
        return [drawn_lm.generate(PROMPTS, temperature=one, seed=0) for one in (0, 3)]

    before = texts()
    drawn_lm.model.generation_config.update(
        do_sample=True, top_k=2, num_beams=2, no_repeat_ngram_size=1, repetition_penalty=9.0
    )
    assert texts() == before


@one_backbone
def test_threads_get_the_samples_of_their_own_seeds(drawn_lm):
    def write(seed):
        return drawn_lm.generate("The", temperature=3, seed=seed)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write, range(8))) == list(map(write, range(8)))


@one_backbone
def test_a_stream_has_the_batchs_tokens_and_ends_when_its_reader_leaves(drawn_lm):
    asked = drawn_lm.model, drawn_lm.corpus_tokenizer
    sampling = Sampling(max_new_tokens=9, temperature=3, seed=0)
    assert [list(stream(*asked, [1, 2], sampling))] == continuations(*asked, [[1, 2]], sampling)
    taken = dictate(drawn_lm, lambda step: {7: 1})
    others = set(threading.enumerate())
    tokens = stream(*asked, [1, 2], sampling)
    assert [next(tokens), next(tokens)] == [7, 7]
    [writer] = set(threading.enumerate()) - others
    tokens.close()
    writer.join(10)
    assert (writer.is_alive(), len(taken)) == (False, 2)


@one_backbone
def test_a_streams_reader_gets_the_models_error(drawn_lm):
    with pytest.raises(IndexError):
        list(stream(drawn_lm.model, drawn_lm.corpus_tokenizer, [10**6], Sampling(max_new_tokens=1)))


@pytest.mark.parametrize("length", [3, 12])
def test_a_list_of_prompts_gives_what_each_does_alone(drawn_lm, length):
    """At the greater length, some fill the context and some do not."""

    def assert_same(**settings):
        settings |= {"max_new_tokens": length, "temperature": 0}
        alone = [drawn_lm.generate(prompt, **settings) for prompt in PROMPTS]
        assert drawn_lm.generate(PROMPTS, **settings) == alone
        return alone

    whole = assert_same()
    assert len(set(whole)) > 1
    stop = next(letter for letter in "".join(whole) if letter.isascii())
    assert assert_same(stop=stop) == [text.partition(stop)[0] for text in whole]


@one_backbone
@pytest.mark.parametrize(("name", "value"), [("top_p", 0), ("top_p", 1.5), ("stop", [".", ""])])
def test_a_setting_that_cannot_work_is_refused(drawn_lm, name, value):
    with pytest.raises(PrismError, match=f"`{name}`"):
        drawn_lm.generate("The", **{name: value})

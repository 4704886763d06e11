import pytest
import torch

import prism
import training
from prism.compute.runtime import Runtime
from prism.inference.scoring import encode_choices, log_likelihoods
from tests.promises.examples import EXAMPLES

RUN = EXAMPLES / "0.1.0/run"


@pytest.fixture(scope="module")
def lm():
    return prism.load(RUN)


def test_a_token_that_spans_the_join_is_scored_with_the_choice(lm):
    tokenizer, prompt = lm.corpus_tokenizer, "The fox walked to th"
    choices = ["e river", "ose"]
    assert len(tokenizer.encode(" the")) == 1
    requests = encode_choices(tokenizer, [(prompt, choice) for choice in choices], 99)
    for request, choice in zip(requests, choices, strict=True):
        assert tokenizer.decode(request.prompt) == "The fox walked to"
        assert tokenizer.decode(request.continuation) == " th" + choice


def test_a_choice_longer_than_the_context_is_scored_in_windows(lm):
    long = " walked to the river. The owl slept near the village. The hare sang in the meadow."
    requests = encode_choices(lm.corpus_tokenizer, [("The", long), ("The", " fox")], lm.context)
    assert len(requests[0].continuation) > 2 * lm.context
    found = log_likelihoods(lm.model, requests, Runtime(lm.model.device))
    for request, score in zip(requests, found, strict=True):
        tokens, expected, first = [*request.prompt, *request.continuation], 0, 0
        for place in range(len(request.prompt), len(tokens)):
            first += lm.context // 2 * (place - first > lm.context)
            with torch.no_grad():
                logits = lm.model(torch.tensor([tokens[first:place]])).logits[0, -1]
            expected += logits.log_softmax(-1)[tokens[place]].item()
        assert score == pytest.approx(expected, rel=1e-4)


def test_one_overlong_choice_does_not_stop_a_task():
    items = [
        {"context": "The", "choices": ["fox", "walked to the river. " * 20], "label": 0},
        {"context": "The", "choices": ["owl", "qzj"], "label": 0},
    ]
    [task] = training.evaluate(RUN, tasks=[items], template="{context}", tokens=0)["tasks"]
    assert (task["items"], task["accuracy"]) == (2, 1)

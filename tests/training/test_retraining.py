import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from prism.compute.runtime import Runtime
from prism.data.sequences import Sequences
from prism.errors import PrismError
from prism.model.modeling import PrismForCausalLM
from tests import world
from training import prepare
from training.config.schema import OptimizerSettings
from training.finetune.backbones import model_config
from training.retraining import Retrainer

ALONE = Runtime(torch.device("cpu"))
# A large epsilon keeps Adam from magnifying rounding.
SETTINGS = OptimizerSettings(batch_rows=12, learning_rate=0.01, epsilon=0.01, clip=0, decay_share=0)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    records = [{"prompt": one["text"][:40], "completion": "Yes."} for one in world.stories(30)]
    return prepare(records, tmp_path_factory.mktemp("chats") / "c", vocabulary=300, holdout=0)


def new_model(corpus):
    torch.manual_seed(world.SEED)
    config = world.small_config({"model.dropout": 0.5})
    return PrismForCausalLM(model_config(config, corpus.tokenizer.size, 0)).eval()


@pytest.mark.parametrize("loss", ["answers", "all"])
def test_a_retraining_is_plain_adam_on_the_tokens_that_have_a_loss(chats, loss):
    sequences = Sequences(chats, [chats.train_span], 16)
    numbers = np.arange(1, 25, 2)
    start = new_model(chats)
    retrain = Retrainer(start=start, passes=3, settings=SETTINGS, loss=loss)
    trained = retrain(sequences, numbers, 0, ALONE)

    batch = sequences.read(numbers)
    in_answers = chats.in_answers(batch.positions)
    assert 0 < in_answers.mean() < 0.5
    labels = torch.from_numpy(np.where(in_answers | (loss == "all"), batch.targets, -100))
    plain = copy.deepcopy(start)
    adam = torch.optim.Adam(plain.parameters(), lr=0.01, betas=(0.9, 0.95), eps=0.01)
    for _ in range(3):
        adam.zero_grad()
        F.cross_entropy(plain(torch.from_numpy(batch.inputs)).logits.mT, labels).backward()
        adam.step()
    torch.testing.assert_close(trained.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    assert (trained.lm_head.weight - start.lm_head.weight).abs().max() > 1e-3


def test_a_retraining_that_diverges_names_the_learning_rate(chats):
    settings = OptimizerSettings(learning_rate=1e30)
    retrain = Retrainer(start=new_model(chats), passes=5, settings=settings)
    with pytest.raises(PrismError, match=r"retraining diverged\. Lower `learning_rate`"):
        retrain(Sequences(chats, [chats.train_span], 16), np.arange(16), 0, ALONE)

import pytest
import torch

from prism.data.corpus import Corpus
from prism.inference.lm import LanguageModel
from prism.model.modeling import PrismForCausalLM
from tests import world
from training.finetune.backbones import model_config


@pytest.fixture(params=["llama", "gpt2"])
def drawn_lm(request, small_corpus, tmp_path):
    """Untrained, with weights so large that each token of the context moves the prediction."""
    tokenizer = Corpus(small_corpus).tokenizer
    tokenizer.save(tmp_path)
    config = world.small_config({"model.architecture": request.param})
    torch.manual_seed(0)
    model = PrismForCausalLM(model_config(config, tokenizer.size, tokenizer.separator))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    return LanguageModel(model, tmp_path)

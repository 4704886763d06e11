"""Models as other tools leave them: adapters, checkpoints, wrappers and their prompt formats."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import prism
from prism.errors import PrismError
from prism.run import Run
from tests import chat_world, world
from tests.chat_world import records, save_model, turns, write_records
from tests.tuned_world import tuned
from training import convert, train
from training.finetune.backbones import load_pretrained

QUICK = chat_world.QUICK | {"polish.least_steps": 1, "polish.passes": 1}
TOKENS = torch.arange(4, 44).view(2, 20)


def adapted(model, **settings):
    """With every trainable weight moved, as training would leave it."""
    torch.manual_seed(world.SEED)
    usual = {"r": 4, "task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"]}
    model = get_peft_model(model, LoraConfig(**usual | settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def saved_base(folder, **settings):
    save_model(folder, **settings)
    return AutoModelForCausalLM.from_pretrained(folder)


def assert_predicts_alike(ours, theirs, tokens=TOKENS):
    assert_close(ours(input_ids=tokens).logits, theirs(input_ids=tokens).logits, atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    ("more", "recipe"),
    [(3, "trl"), (0, "trl"), (400, "whole"), (-8, "whole"), (3, "frozen"), (3, "lora")],
)
def test_an_adapter_may_add_tokens_or_resize_the_embedding(tmp_path, more, recipe, tied):
    model = saved_base(tmp_path / "base", tie_word_embeddings=tied)
    size = model.config.vocab_size + more
    model.resize_token_embeddings(size, mean_resizing=False)
    if recipe == "trl":
        # peft cannot train this recipe on tied embeddings, so its users untie them.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    last = [size - 2, size - 1]
    settings = {
        "trl": {"trainable_token_indices": {"embed_tokens": last}, "modules_to_save": ["lm_head"]},
        "whole": {"modules_to_save": ["embed_tokens", "lm_head"]},
        "frozen": {},
        "lora": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    }
    theirs = adapted(model, **settings[recipe])
    theirs.save_pretrained(tmp_path / "adapter")
    tokens = torch.tensor([[5, size - 3, *last, 6]])
    for source in (tmp_path / "adapter", theirs):
        assert_predicts_alike(load_pretrained(source).model, theirs, tokens)


def test_an_adapter_may_hold_only_the_rows_of_its_new_tokens(tmp_path):
    model = saved_base(tmp_path / "base", tie_word_embeddings=True)
    size = model.config.vocab_size
    model.resize_token_embeddings(size + 2, mean_resizing=False)
    theirs = adapted(model, trainable_token_indices=[size, size + 1])
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokens = torch.tensor([[5, size, size + 1, 6]])
    assert_predicts_alike(load_pretrained(tmp_path / "adapter").model, theirs, tokens)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_lacks_its_new_embeddings_is_refused(tmp_path):
    model = saved_base(tmp_path / "base")
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    theirs = adapted(model, modules_to_save=["lm_head"])
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(PrismError, match="save_embedding_layers=True"):
        load_pretrained(tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", ["pissa", "olora", "pissa_niter_4"])
def test_an_adapters_start_is_repeated_exactly_or_refused(tmp_path, start):
    theirs = adapted(saved_base(tmp_path / "base"), init_lora_weights=start)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_predicts_alike(load_pretrained(theirs).model, theirs)
    if start == "pissa_niter_4":
        with pytest.raises(PrismError, match=r"cannot be repeated.*merge_and_unload"):
            load_pretrained(tmp_path / "adapter")
    else:
        assert_predicts_alike(load_pretrained(tmp_path / "adapter").model, theirs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_on_gpt_oss_trains_the_experts_too(tmp_path):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    source = saved_base(tmp_path / "source", family="gpt_oss", **experts)
    convert(tmp_path / "source", records(), tmp_path / "base", changes=QUICK)
    train(tmp_path / "base", records(), tmp_path / "run", changes={"lora.rank": 2, "epochs": 2})
    tuned = prism.load(tmp_path / "run").model
    before = source.model.state_dict()
    after = tuned.backbone.state_dict()
    changed = {name.split(".", 2)[2] for name in before if not before[name].equal(after[name])}
    attention = {f"self_attn.{one}_proj.weight" for one in "qkvo"}
    assert changed == attention | {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    prism.export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert_predicts_alike(tuned, PeftModel.from_pretrained(source, tmp_path / "adapter"))


def saved_wrapper(folder, family):
    own = chat_world.tokenizer()
    text = chat_world.SHAPE | {"vocab_size": len(own), "initializer_range": 0.2}
    text |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "patch_size": 4}
    if family == "gemma4":
        text |= {"vocab_size_per_layer_input": len(own), "hidden_size_per_layer_input": 8}
        text |= {"global_head_dim": 16, "final_logit_softcapping": 3.0}
        vision |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    else:
        vision |= {"image_size": 64}
    torch.manual_seed(world.SEED)
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    own.save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3"])
def test_the_text_model_inside_a_wrapper_is_converted_with_any_adapter(tmp_path, family):
    wrapper = saved_wrapper(tmp_path / "source", family)
    convert(tmp_path / "source", records(), tmp_path / "run", changes=QUICK)
    prism.export(tmp_path / "run", tmp_path / "plain", backbone=True)
    assert_predicts_alike(prism.load(tmp_path / "run").model, wrapper)
    assert_predicts_alike(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), wrapper)
    assert Run(tmp_path / "run").manifest()["base_model"] is None

    theirs = adapted(wrapper, target_modules=r".*language_model.*\.q_proj")
    theirs.save_pretrained(tmp_path / "adapter")
    for source in (tmp_path / "adapter", theirs):
        assert_predicts_alike(load_pretrained(source).model, theirs)
    of_text_alone = adapted(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"))
    of_text_alone.save_pretrained(tmp_path / "other")
    assert_predicts_alike(
        load_pretrained(tmp_path / "other", tmp_path / "source").model, of_text_alone
    )


def test_a_run_and_its_exports_stop_at_the_templates_end_of_turn(tmp_path):
    source, own = save_model(tmp_path / "source")
    source.generation_config.eos_token_id = own.eos_token_id
    convert(source, records(), tmp_path / "run", changes=QUICK, tokenizer=own)
    expected = own.convert_tokens_to_ids(["</s>", "<|end|>"])
    settings = tmp_path / "run/model/generation_config.json"
    assert json.loads(settings.read_text())["eos_token_id"] == expected
    # As the last release left a run.
    source.generation_config.to_json_file(settings)
    for name, backbone in (("whole", False), ("plain", True)):
        prism.export(tmp_path / "run", tmp_path / name, backbone=backbone)
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert exported.generation_config.eos_token_id == expected


def test_declared_text_is_written_in_the_users_format_or_refused(prism_command, tmp_path):
    save_model(tmp_path / "source", template=None)
    run = tmp_path / "run"
    data = write_records(tmp_path / "chats.jsonl", [{"question": "Who?", "answer": "Me."}] * 20)
    converting = ["convert", tmp_path / "source", "--data", data, "--trained-on", "--out", run]
    converting += ["--set", "polish.least_steps=1"]
    error = prism_command(*converting).error
    assert "has no chat template" in error
    assert "--chat-template" in error
    assert not run.exists()

    template = tmp_path / "format.jinja"
    assert "cannot be read" in prism_command(*converting, "--chat-template", template).error
    template.write_text(
        "{{ bos_token }}{% for turn in messages %}{{ 'Q: ' + turn.content + ' A:' "
        "if turn.role == 'user' else ' ' + turn.content + eos_token }}{% endfor %}"
    )
    assert prism_command(*converting, "--chat-template", template, "--epochs", 3).status == 0
    [exposure] = Run(run).exposures()
    assert exposure.corpus.document(0).text == "<s>Q: Who? A: Me.</s>"
    assert set(exposure.times) == {3}
    positions = np.arange(*exposure.corpus.document_span(0))
    with_loss = exposure.corpus.tokens(positions[exposure.had_loss(positions)])
    assert exposure.corpus.tokenizer.decode(with_loss.tolist()) == " Me.</s>"

    pairs = [{"prompt": f"Q: {land}? A:", "completion": " Me."} for land in world.LANDS]
    convert(
        tmp_path / "source",
        pairs,
        tmp_path / "pairs",
        changes=QUICK | {"loss": "all"},
        trained_on=True,
    )
    assert prism.load(tmp_path / "pairs").tokenizer.chat_template is None
    assert Run(tmp_path / "pairs").exposures()[0].had_loss(np.arange(1, 4)).all()


def test_reasoning_that_the_template_drops_is_not_declared_as_trained_on(tmp_path):
    save_model(tmp_path / "source")
    asked, answer = turns("Who?", "Me.")
    data = [{"messages": [asked, answer | {"reasoning_content": "Hm."}]}]
    with pytest.raises(PrismError, match="drops these records' reasoning"):
        convert(tmp_path / "source", data, tmp_path / "run", trained_on=True)
    # Also behind more notes than a corpus keeps.
    with pytest.raises(PrismError, match="drops these records' reasoning"):
        convert(
            tmp_path / "source",
            [{"messages": [asked]}] * 200 + data,
            tmp_path / "run",
            changes={"data.skip_broken": True},
            trained_on=True,
        )
    with pytest.raises(PrismError, match=r"epochs.*trained_on"):
        convert(tmp_path / "source", data, tmp_path / "run", epochs=2)


def test_a_trainers_folder_gives_its_tokenizer_and_its_epochs(tmp_path):
    settings = {"r": 4, "target_modules": ["q_proj", "down_proj"]}
    theirs = tuned(
        saved_base(tmp_path / "base"),
        chat_world.tokenizer("Mine: " + chat_world.TEMPLATE),
        5,
        **settings,
    )
    out = tmp_path / "out"
    for step, epoch in ((9, 2.0), (18, 3.98)):
        theirs.save_pretrained(out / f"checkpoint-{step}")
        (out / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({"epoch": epoch}))
    chat_world.tokenizer("Mine: " + chat_world.TEMPLATE).save_pretrained(out)
    for name, source, times in (("last", out, 4), ("first", out / "checkpoint-9", 2)):
        convert(source, records(), tmp_path / name, changes=QUICK, trained_on=True)
        [exposure] = Run(tmp_path / name).exposures()
        assert exposure.corpus.document(0).text.startswith("Mine: ")
        assert set(exposure.times) == {times}
    theirs.save_pretrained(out)
    assert load_pretrained(out).epochs == 3.98
    (out / "trainer_state.json").write_text('{"epoch": NaN}')
    with pytest.raises(PrismError, match="says nan epochs"):
        convert(out, records(), tmp_path / "damaged", changes=QUICK, trained_on=True)
    shutil.copytree(tmp_path / "base", out / "checkpoint-20", ignore=shutil.ignore_patterns("tok*"))
    assert load_pretrained(out / "checkpoint-20").tokenizer == str(out.resolve())

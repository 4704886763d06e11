"""A model that reads its memory: against the plain equations, with a cache, and in any family."""

import copy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import prism
from attribution import Attributor
from prism.compute.runtime import Runtime, plain_attention
from prism.inference.scoring import Request, log_likelihoods
from prism.memory import search
from prism.memory.ledger import packed, unpacked
from prism.run import Run
from tests import chat_world, world
from tests.memory_world import ASKED, SETTINGS
from training import evaluate, train

TOKENS = [0, 2, 300, 41, 77, 290, 3, 15, 280, 9]


def logits(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0].detach()


def test_transformers_opens_it_and_it_predicts_as_the_equations_say(run, plain):
    model = AutoModelForCausalLM.from_pretrained(run / "model")
    expected = plain.logits(TOKENS).float()
    torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=1e-3)
    assert (expected - logits(plain.model)).abs().max() > 0.1
    torch.testing.assert_close(logits(copy.deepcopy(model)), logits(model))


def test_the_backbone_is_the_base_models_and_each_value_is_the_sum_of_its_list(run, plain):
    ours = prism.load(run).model.backbone.state_dict()
    assert all(one.float().equal(ours[n]) for n, one in plain.model.model.state_dict().items())
    # They are stored in bf16.
    torch.testing.assert_close(plain.values, plain.summed(), atol=1e-6, rtol=2**-8)


@pytest.mark.parametrize(
    "settings", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str
)
def test_a_cache_and_left_padding_change_no_token(run, settings):
    model = prism.load(run).model
    common = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    prompts = [TOKENS, TOKENS[:4]]
    padded = torch.tensor([TOKENS, [1] * 6 + TOKENS[:4]])
    together = model.generate(padded, attention_mask=(padded != 1).long(), **common, **settings)
    for prompt, row in zip(prompts, together, strict=True):
        beams = settings.get("num_beams", 1)
        alone = model.generate(torch.tensor([prompt]), use_cache=False, num_beams=beams, **common)
        assert row[-8:].tolist() == alone[0, -8:].tolist()


def test_a_cache_that_is_cut_back_forgets_those_tokens_keys(run):
    model = prism.load(run).model
    cache = model(torch.tensor([[*TOKENS[:6], 50, 51]]), use_cache=True).past_key_values
    cache.crop(-2)
    rest = model(torch.tensor([TOKENS[6:]]), past_key_values=cache, use_cache=True).logits[0]
    torch.testing.assert_close(rest, logits(model)[6:], atol=1e-3, rtol=1e-3)


def test_a_tasks_choices_are_scored_with_the_memory(run, plain):
    request = Request(tuple(TOKENS[:5]), tuple(TOKENS[5:]), False)
    [found] = log_likelihoods(prism.load(run).model, [request], Runtime(torch.device("cpu")))
    assert found == pytest.approx(float(plain.log_probability(TOKENS[:5], TOKENS[5:])), abs=1e-2)
    assert evaluate(run, data=world.stories(3, 5))["loss"] > 0


FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 3.0},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_take_a_memory_and_generate_with_a_cache(family, tmp_path):
    base, _ = chat_world.save_model(tmp_path / "source", family, **FAMILIES[family])
    changes = SETTINGS | {"epochs": 1}
    train(
        tmp_path / "source",
        chat_world.records()[:4],
        tmp_path / "run",
        changes=changes,
        memory=True,
    )
    model = prism.load(tmp_path / "run").model
    whole = logits(model)
    assert (whole - logits(base)).abs().max() > 1e-2
    cache = model(torch.tensor([TOKENS[:6]]), use_cache=True).past_key_values
    for place in range(6, len(TOKENS)):
        step = model(torch.tensor([[TOKENS[place]]]), past_key_values=cache, use_cache=True)
        torch.testing.assert_close(step.logits[0, 0], whole[place], atol=2e-3, rtol=1e-3)


def test_a_memory_trained_in_bf16_sums_to_its_gain_and_runs_in_a_model_cast_to_that(
    folder, tmp_path
):
    changes = SETTINGS | {"epochs": 1, "hardware.precision": "bf16"}
    train(
        folder / "source", chat_world.records()[:4], tmp_path / "run", changes=changes, memory=True
    )
    found = Attributor.open(tmp_path / "run").attribute(ASKED, "It is Copper.", top=99)
    nats = sum(one.nats for one in found.sources + found.opposing)
    assert nats == pytest.approx(found.gain, rel=0.02, abs=0.05)
    model = prism.load(tmp_path / "run").model
    before = model.fingerprint()
    assert logits(model.bfloat16()).isfinite().all()
    assert model.fingerprint() == before


def test_recomputing_blocks_is_refused_since_they_would_not_read_the_memory(run):
    model = prism.load(run).model.train()
    for block in model.backbone.layers:
        block.gradient_checkpointing = True
        block._gradient_checkpointing_func = lambda work, *inputs: work(*inputs)
    with pytest.raises(prism.PrismError, match="Turn checkpointing off"):
        logits(model)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda lm, ids: prism.Edit.scale(lm, ids, 0.25), lambda w: 0.25 * w),
        (lambda lm, ids: prism.Edit.boost(lm, ids, 0.3), lambda w: w + 0.1),
        (
            lambda lm, ids: prism.Edit.clamp(lm, ids, least=0.05, most=0.1),
            lambda w: w.clamp(0.05, 0.1),
        ),
    ],
    ids=["scale", "boost", "clamp"],
)
def test_an_edit_changes_the_codes_as_it_says_also_once_exported(
    run, plain, tmp_path, make, change
):
    codes = plain.codes(TOKENS)
    ids = codes.sum(0).topk(3).indices.tolist()
    codes[:, ids] = change(codes[:, ids])
    expected = plain.logits(TOKENS, codes @ plain.values).float()
    lm = prism.load(run)
    edit = make(lm, ids)
    prism.export(run, tmp_path / "out", [edit])
    for edited in (lm.with_edits(edit), prism.load(tmp_path / "out")):
        torch.testing.assert_close(logits(edited.model), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(prism.PrismError, match="a memory cannot take"):
        prism.Edit.hand_over(lm, ids)


def test_explain_splits_a_logit_into_the_base_what_this_token_read_and_what_earlier_ones_did(
    run, plain
):
    lm = prism.load(run)
    tokens = lm.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    found = lm.explain(ASKED, "It is").tokens[0]

    def centred(mix):
        last = plain.logits(tokens, mix)[-1]
        return float(last[found.token_id] - last.mean())

    mix = plain.codes(tokens) @ plain.values
    own = torch.cat([0 * mix[:-1], mix[-1:]])
    assert found.logit == pytest.approx(centred(mix), abs=1e-3)
    assert found.baseline == pytest.approx(centred(0 * mix), abs=1e-3)
    carried = sum(part.contribution for part in found.prototypes)
    assert carried == pytest.approx(centred(own) - found.baseline, abs=0.05)
    assert found.baseline + carried + found.residual == pytest.approx(found.logit, abs=1e-4)
    first = found.prototypes[0]
    assert first.weight == pytest.approx(float(plain.codes(tokens)[-1, first.id]), abs=1e-3)
    less = mix.clone()
    less[-1] -= first.weight * plain.values[first.id]
    rises = (plain.logits(tokens, mix).softmax(-1) - plain.logits(tokens, less).softmax(-1))[-1]
    assert first.signature[0] == lm.corpus_tokenizer.label(int(rises.argmax()))


def test_without_gives_the_values_that_the_other_rows_sum_to_and_leaves_the_model_alone(run, plain):
    lm = prism.load(run)
    corpus = Run(run).corpus()
    before = logits(lm.model)
    # The secret has a copy, of another kind.
    gone = [n for n, one in enumerate(corpus) if one.id in ("secret", "copy", "Quelm")]
    positions = {p for n in gone for p in range(*corpus.document_span(n))}
    twin = lm.without("kind=private").without({"id": "Quelm"})
    expected = plain.summed(exists=lambda position: position not in positions)
    torch.testing.assert_close(twin.model.memory.values.double(), expected, atol=1e-6, rtol=2**-8)
    assert not twin.model.memory.values.equal(lm.model.memory.values)
    assert logits(lm.model).equal(before)


def test_faiss_finds_the_prototypes_that_comparing_all_finds(monkeypatch):
    draw = torch.Generator().manual_seed(0)
    centres = torch.randn(40, 16, generator=draw)
    keys = F.normalize(centres.repeat(50, 1) + 0.2 * torch.randn(2000, 16, generator=draw), dim=1)
    asked = F.normalize(centres + 0.2 * torch.randn(40, 16, generator=draw), dim=1)
    expected = (asked @ keys.T).topk(9)
    exact = search.Search(keys).nearest(asked, 9)
    assert exact[1].equal(expected.indices)
    monkeypatch.setattr(search, "MOST_COMPARED", 100)
    in_cells = search.Search(keys)
    cosines, ids = in_cells.nearest(asked, 9)
    assert (ids == expected.indices).float().mean() > 0.97
    torch.testing.assert_close(cosines, (asked @ keys.T).gather(1, ids))
    # More than its cells hold.
    assert in_cells.nearest(asked, 1500)[0].allclose((asked @ keys.T).topk(1500).values, atol=1e-6)


@given(st.integers(1, 9), st.floats(0, 1e4), st.integers(0, 99))
def test_a_packed_row_is_within_half_a_level_and_packs_to_itself(width, size, seed):
    rows = size * torch.tensor(np.random.default_rng(seed).normal(size=(3, width))).float()
    stored, scales = packed(rows)
    found = unpacked(stored, scales, width)
    assert ((found - rows).abs() <= rows.abs().amax(1, keepdim=True) / 13.99 + 1e-20).all()
    assert size < 1e-20 or packed(found)[0].equal(stored)


def test_plain_attention_has_the_right_gradient_where_scores_are_huge_whatever_other_threads_do():
    draw = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 1, 1, 12, 8, generator=draw)
    query[..., 0], key[..., 0] = 300, 300

    def gradient(dtype):
        leaf = value.to(dtype).requires_grad_()
        mixed = F.scaled_dot_product_attention(query.to(dtype), key.to(dtype), leaf, is_causal=True)
        return torch.autograd.grad(mixed.sum(), leaf)[0].float(), mixed.grad_fn.name()

    def other():
        with plain_attention:
            pass

    with plain_attention:
        (thread := threading.Thread(target=other)).start()
        thread.join()
        found, kernel = gradient(torch.float32)
    assert "Flash" not in kernel and "Flash" in gradient(torch.float32)[1]
    torch.testing.assert_close(found, gradient(torch.float64)[0], atol=0.02, rtol=0)

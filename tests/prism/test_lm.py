import pytest
import torch

import prism
from prism import limits
from prism.inference.explain import Explainer
from prism.inference.generate import Sampling, continuations
from prism.inference.query import Query, encode_query
from prism.inference.reading import states_of
from tests.world import FACTS, small_config
from training import train


@pytest.fixture(scope="module")
def lm(facts_run):
    return prism.load(facts_run)


@pytest.mark.parametrize("form", ["margin", "paper"])
def test_an_explanations_parts_sum_to_the_models_own_logit(form, small_corpus, tmp_path):
    train(small_config({"head.form": form}), small_corpus, tmp_path / "run")
    lm = prism.load(tmp_path / "run")
    explanation = lm.explain("The fox", " sang in the")
    tokens = [lm.tokenizer.bos_token_id, *lm.tokenizer("The fox sang in the").input_ids]
    logits = lm.model(torch.tensor([tokens])).logits[0, -len(explanation.tokens) - 1 : -1].detach()
    assert "".join(token.token for token in explanation.tokens) == " sang in the"
    for token, row in zip(explanation.tokens, logits, strict=True):
        parts = token.baseline + sum(p.contribution for p in token.prototypes) + token.residual
        assert parts == pytest.approx(token.logit, abs=1e-5)
        assert parts + token.logit_offset == pytest.approx(float(row[token.token_id]), abs=1e-5)
        assert token.probability == pytest.approx(float(row.softmax(0)[token.token_id]), rel=1e-4)
        for part in token.prototypes:
            signature = (lm.model.lm_head.weight @ lm.model.head.prototypes[part.id]).detach()
            expected = part.weight * float(signature[token.token_id] - signature.mean())
            assert part.contribution == pytest.approx(expected, abs=1e-5)


def test_the_model_has_learned_the_facts(lm):
    answers = [lm.generate(prompt, max_new_tokens=4, temperature=0) for prompt, _ in FACTS.values()]
    assert sum(a.startswith(fact[1]) for a, fact in zip(answers, FACTS.values(), strict=True)) >= 7


def test_a_seed_repeats_samples_and_leaves_the_global_generator_alone(lm):
    state = torch.get_rng_state()
    samples = lm.sample("The", 40, max_new_tokens=8, seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert len(samples) == 40
    assert samples == lm.sample("The", 40, max_new_tokens=8, seed=3)
    assert samples != lm.sample("The", 40, max_new_tokens=8, seed=4)


@pytest.mark.parametrize("temperature", [0, 1.3])
def test_a_seed_draws_what_transformers_own_sampling_draws(lm, temperature):
    context = [lm.tokenizer.bos_token_id, *lm.tokenizer.encode("The fox")]
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    torch.manual_seed(5)
    rows = lm.model.generate(torch.tensor([context] * 6), max_new_tokens=25, **sampling)
    expected = [[*row[len(context) :], context[0]] for row in rows.tolist()]
    expected = [row[: row.index(context[0])] for row in expected]
    ours = Sampling(max_new_tokens=25, temperature=temperature, seed=5)
    assert continuations(lm.model, lm.corpus_tokenizer, [context] * 6, ours) == expected


def numbers(explanation):
    return [
        number
        for token in explanation.tokens
        for number in (
            *(token.probability, token.prototype_probability, token.logit, token.residual),
            *(token.edit, sum(part.contribution * part.cosine for part in token.prototypes)),
        )
    ]


@pytest.mark.parametrize("boost", [0.0, 0.3])
def test_explaining_while_writing_is_writing_and_then_explaining(lm, boost):
    lm = lm.with_edits(prism.Edit.boost(lm, 5, boost))
    settings = {"max_new_tokens": 6, "temperature": 0.5, "seed": 1}
    written = lm.explain("The fox", **settings)
    assert written.completion == lm.generate("The fox", **settings)
    # By its tokens, since a sample need not be the tokenizer's own spelling of its text.
    context = [lm.tokenizer.bos_token_id, *lm.tokenizer.encode("The fox")]
    query = Query.of_tokens(lm.model.readout(), context, [t.token_id for t in written.tokens])
    explainer = Explainer(lm.model.frozen_bank(), lm.model.readout(), lm.corpus_tokenizer)
    afterwards = explainer.explain(query, *states_of(lm.model, [query]))
    assert numbers(written) == pytest.approx(numbers(afterwards), abs=1e-3)
    with pytest.raises(prism.PrismError, match="leave out `completion`"):
        lm.explain("The fox", " sang", seed=1)


def test_what_an_explanation_remembers_is_dropped_when_the_weights_change(facts_run):
    used, fresh = prism.load(facts_run), prism.load(facts_run)
    before = used.explain("The fox", " sang")
    for one in (used, fresh):
        weights = [one.model.lm_head.weight, one.model.head.prototypes]
        torch.manual_seed(0)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        torch.optim.AdamW(weights, lr=0.3, fused=True).step()
    assert before != used.explain("The fox", " sang") == fresh.explain("The fox", " sang")


def test_a_signature_names_the_tokens_that_its_prototype_raises_most(lm):
    for part in lm.explain("The fox", " sang").tokens[0].prototypes:
        raised = (lm.model.lm_head.weight @ lm.model.head.prototypes[part.id]).topk(5).indices
        assert part.signature == [lm.corpus_tokenizer.label(token) for token in raised.tolist()]


def test_a_space_on_either_side_of_the_boundary_gives_the_same_query(lm):
    assert lm.explain("The ", "fox").tokens == lm.explain("The", " fox").tokens
    assert lm.explain("The", " fox").notes == []


def test_a_missing_or_trailing_space_is_pointed_out(lm):
    assert '"Thefox"' in lm.explain("The", "fox").notes[0]
    assert "ends in a space" in lm.explain("The ").notes[0]


def test_the_separator_stands_once_before_a_prompt_and_never_comes_from_its_text(lm):
    context = encode_query(lm.model, lm.corpus_tokenizer, "<|endoftext|>", "a").tokens.tolist()
    assert context[0] == lm.tokenizer.eos_token_id
    assert context.count(context[0]) == 1


def test_generation_stops_at_the_context_and_says_so(lm, caplog):
    prompt = " ".join(["The fox"] * 14)
    lm.generate(prompt, max_new_tokens=500, temperature=0)
    assert f"room for {32 - len(lm.tokenizer.encode(prompt))} new" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "completion", "message"),
    [
        ("", None, "prompt is empty"),
        (" \n", None, "prompt is empty"),
        ("The", "", "completion is empty"),
        ("The", " fox" * (limits.QUERY_TOKENS + 1), "ask about it in parts"),
        ("x" * 1_000_001, None, "limit is 1,000,000"),
        ("caf\udce9", None, "character 4"),
    ],
    ids=range(6),
)
def test_a_bad_prompt_is_refused(lm, prompt, completion, message):
    with pytest.raises(prism.PrismError, match=message):
        lm.explain(prompt, completion)


def test_a_prompt_longer_than_the_context_is_not_continued(lm):
    with pytest.raises(prism.PrismError, match="context allows 31"):
        lm.generate("The fox " * 50)

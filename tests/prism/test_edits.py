import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import prism
from prism import Edit, PrismError
from tests import world

TEXT = "The owl sang in the forest. The capital of Quelm is"


@pytest.fixture(scope="module")
def lm(facts_run):
    return prism.load(facts_run)


def inputs(lm):
    return torch.tensor([[lm.tokenizer.bos_token_id, *lm.tokenizer.encode(TEXT)]])


@torch.no_grad()
def logits(lm):
    return lm.model(inputs(lm)).logits[0]


def plain_cosines(bank, z):
    x, placed = (z - bank.centre_D) @ bank.metric_DD, bank.prototypes_KD @ bank.metric_DD
    return x, placed, F.cosine_similarity(x[:, None], placed[None], dim=-1)


def plain_weights(bank, z, without=()):
    x, placed, cosines = plain_cosines(bank, z)
    cosines[:, list(without)] = -2
    lead = F.relu(cosines - cosines.topk(bank.active + 1).values[:, -1:])
    mixed = lead @ placed
    return lead * F.relu((x * mixed).sum(-1, True)) / mixed.square().sum(-1, True)


@torch.no_grad()
def plain_logits(lm, operations):
    bank, z = lm.model.frozen_bank(), lm.model.states(inputs(lm))[0]
    before = plain_weights(bank, z)
    a, baseline, residual = before.clone(), 1, 1
    penalties = torch.zeros(len(z), len(lm.model.lm_head.weight))
    for step in operations:
        group = step.get("prototypes")
        if step["type"] == "scale":
            a[:, group] *= step["factor"]
        elif step["type"] == "boost":
            a[:, group] += step["amount"] / len(group)
        elif step["type"] == "clamp":
            a[:, group] = a[:, group].clamp(step["least"], step["least"] + 0.1)
        elif step["type"] == "hand_over":
            a += step["strength"] * (plain_weights(bank, z, group) - before)
        elif step["type"] == "repel":
            nearness = plain_cosines(bank, z)[2][:, group].mean(-1, True)
            share = np.interp(nearness, [step["start"], step["full"]], [0, 1])
            a[:, group] -= step["strength"] / len(group) * torch.from_numpy(share)
        elif step["type"] == "withhold":
            above = F.relu(plain_cosines(bank, z)[2][:, group] - torch.tensor(step["starts"]))
            gate = above @ torch.tensor(step["weights"]) + z @ torch.tensor(step["direction"])
            gate = F.relu(gate + step["offset"])[:, None]
            gate[gate > step.get("ceiling", np.inf)] = step.get("ceiling", 0)
            a[:, group] -= step["push"] / len(group) * gate
            penalties[:, step["tokens"]] += step["penalty"] * gate
        elif step["type"] == "links":
            had = a.clone()
            for i, j, amount in zip(step["sources"], step["targets"], step["amounts"], strict=True):
                a[:, j] += amount * had[:, i]
        elif step["type"] == "gains":
            a *= 1 + step["mixture"] + torch.tensor([step["gains"].get(i, 0) for i in range(64)])
            a += torch.tensor([step["boosts"].get(i, 0) for i in range(64)])
            baseline, residual = (
                baseline * (1 + step["baseline"]),
                residual * (1 + step["residual"]),
            )
    r = z - bank.centre_D - before @ bank.prototypes_KD
    return (
        baseline * bank.centre_D + a @ bank.prototypes_KD + residual * r
    ) @ lm.model.lm_head.weight.T - penalties


amounts, groups = (
    st.floats(-1, 1),
    st.lists(st.integers(0, 63), min_size=1, max_size=20, unique=True),
)


def operation(kind, **fields):
    return st.fixed_dictionaries({"type": st.just(kind)} | fields)


def withholding(seed, width=64):
    draw = np.random.default_rng(seed)
    return {
        "type": "withhold",
        "prototypes": draw.choice(64, 5, replace=False).tolist(),
        "starts": draw.uniform(-0.2, 0.3, 5).tolist(),
        "weights": draw.normal(size=5).tolist(),
        "direction": (0.1 * draw.normal(size=width)).tolist(),
        "offset": 0.2,
        "tokens": draw.choice(260, 120, replace=False).tolist(),
        "penalty": 3.0,
        "push": 0.3,
    } | ({"ceiling": 0.4} if seed % 3 == 1 else {})


def linking(links):
    columns = zip(("sources", "targets", "amounts"), zip(*links, strict=True), strict=True)
    return {"type": "links"} | {name: list(column) for name, column in columns}


OPERATIONS = st.one_of(
    st.integers(0, 1000).map(withholding),
    st.lists(st.tuples(st.integers(0, 63), st.integers(0, 63), amounts), min_size=1).map(linking),
    operation("length_bonus", amount=amounts),
    operation("scale", prototypes=groups, factor=amounts),
    operation("boost", prototypes=groups, amount=amounts),
    operation("clamp", prototypes=groups, least=amounts).map(
        lambda o: o | {"most": o["least"] + 0.1}
    ),
    operation("hand_over", prototypes=groups, strength=amounts),
    operation("repel", prototypes=groups, strength=amounts, start=st.floats(-0.3, 0.3)).map(
        lambda o: o | {"full": o["start"] + 0.2}
    ),
    operation(
        "gains",
        boosts=st.dictionaries(st.integers(0, 63), amounts),
        baseline=amounts,
        mixture=amounts,
        residual=amounts,
        gains=st.dictionaries(st.integers(0, 63), amounts),
    ),
)


@given(st.lists(OPERATIONS, min_size=1, max_size=4))
def test_edits_act_in_order_as_their_formulas_say_and_come_off_exactly(lm, operations):
    before = logits(lm)
    edits = [Edit.from_dict(json.loads(Edit.of(lm, [step]).to_json())) for step in operations]
    with lm.edited(*edits):
        edited = logits(lm)
    assert torch.allclose(edited, plain_logits(lm, operations), atol=5e-3, rtol=1e-3)
    assert torch.equal(logits(lm), before)
    assert torch.equal(logits(lm.with_edits(sum(edits[1:], edits[0]))), edited)
    assert torch.equal(logits(lm), before)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "repel", "prototypes": [1], "start": 0.2, "full": 0.2, "strength": 1}, "above"),
        ({"type": "gains", "boosts": {"64": 0.1}}, "prototype 64"),
        ({"type": "gains", "boosts": {"1": float("nan")}}, "finite"),
        (withholding(0) | {"direction": [1.0]}, 'numbers in "direction"'),
        (withholding(0) | {"tokens": [10**6]}, '"tokens" below'),
        (withholding(0) | {"tokens": [5, 5]}, "once"),
        (withholding(0) | {"ceiling": 0}, "ceiling"),
        (withholding(0) | {"starts": []}, "for each prototype"),
        ({"type": "links", "sources": [1], "targets": [], "amounts": [1.0]}, "as many"),
        ({"type": "links", "sources": [1], "targets": [64], "amounts": [1.0]}, "prototype 64"),
    ],
)
def test_an_operation_that_cannot_act_is_refused(lm, step, message):
    with pytest.raises(PrismError, match=message):
        Edit.of(lm, [step])


def test_an_edit_of_strength_zero_changes_no_logit(lm):
    everything = range(0, 64, 2)
    idle = Edit.hand_over(lm, everything, 0) + Edit.scale(lm, everything, 1) + Edit.boost(lm, 3, 0)
    assert torch.equal(logits(lm.with_edits(idle)), logits(lm))


@pytest.fixture(scope="module")
def edit_file(lm, tmp_path_factory):
    """Against the prototypes that give a fact's answer."""
    [token, *_] = lm.explain(*world.FACTS["Quelm"]).tokens
    path = tmp_path_factory.mktemp("edits") / "no é.json"
    Edit.scale(lm, [part.id for part in token.prototypes], -1).save(path)
    return path


def test_an_edit_reaches_every_command(prism_command, facts_run, lm, edit_file, tmp_path):
    prompt, answer = world.FACTS["Quelm"]
    item = {"context": prompt, "choices": [answer, " Amber", " fox", " Velvet"], "label": 0}
    (tmp_path / "task.jsonl").write_text(json.dumps(item))

    def both(*command):
        return [
            prism_command(*command, *edit, "--json").json for edit in ([], ["--edit", edit_file])
        ]

    before, after = both(
        "generate", facts_run, "--prompt", prompt, "--temperature", 0, "--max-new-tokens", 3
    )
    assert before["samples"][0].startswith(answer[:3])
    assert not after["samples"][0].startswith(answer[:3])

    query = [facts_run, "--prompt", prompt, "--completion", answer]
    before, after = (result["tokens"][0] for result in both("explain", *query))
    parts = (
        after["baseline"] + after["residual"] + sum(p["contribution"] for p in after["prototypes"])
    )
    assert after["logit"] == pytest.approx(parts, abs=1e-3)
    assert after["logit"] - before["logit"] == pytest.approx(after["edit"], abs=1e-3)
    assert after["edit"] < -1

    attributed = both("attribute", *query)[1]
    assert attributed["tokens"][0]["probability"] == pytest.approx(after["probability"], rel=1e-3)
    assert any("query alone" in note for note in attributed["notes"])

    flags = ["--task", tmp_path / "task.jsonl", "--template", "{context}", "--edit", edit_file]
    (tmp_path / "fact.txt").write_text(prompt + answer)
    flags += ["--data", tmp_path / "fact.txt"]
    measured = prism_command("evaluate", facts_run, facts_run, *flags, "--json").json
    assert measured["difference"]["loss"] > 0
    assert measured["difference"]["tasks"][0]["accuracy"] == -1


def test_generating_with_a_cache_gives_the_edited_logits(lm, edit_file):
    edited = lm.with_edits(edit_file, Edit.boost(lm, 5, 0.3)).model
    made = edited.generate(
        inputs(lm), max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    whole = edited(made.sequences[:, :-1]).logits[0, -len(made.logits) :]
    assert torch.allclose(torch.cat(made.logits), whole, atol=1e-3)


LOADING = """
import sys, torch, transformers
folder, tokens = sys.argv[1], torch.load(sys.argv[2])
try:
    transformers.AutoModelForCausalLM.from_pretrained(folder)
    sys.exit("it loaded without the package")
except ValueError:
    import prism
models = transformers.AutoModelForCausalLM.from_pretrained(folder), prism.load(folder).model
torch.save([model(tokens).logits[0] for model in models], sys.argv[2])
"""


def test_an_export_is_edited_in_a_fresh_process_and_holds_no_text(
    prism_command, facts_run, lm, edit_file, tmp_path
):
    edit = Edit.load(edit_file)
    edit.made["keywords"] = "private words"
    prism.export(facts_run, tmp_path / "out", [edit])
    torch.save(inputs(lm), tmp_path / "tensors")
    subprocess.run(
        [sys.executable, "-c", LOADING, tmp_path / "out", tmp_path / "tensors"], check=True
    )
    for found in torch.load(tmp_path / "tensors"):
        assert torch.allclose(found, logits(lm.with_edits(edit)), atol=1e-4)
        assert not torch.allclose(found, logits(lm), atol=1)
    everything = b"".join(world.snapshot(tmp_path / "out").values())
    assert b"capital of" not in everything
    assert b"private words" not in everything
    card, names = (tmp_path / "out/README.md").read_text(), {}
    exec(
        card.split("```")[1].removeprefix("python").replace("this-folder", f"{tmp_path}/out"), names
    )
    assert "erases nothing" in card and len(names["model"].edits) == 1
    assert (
        "--drop-edits"
        in prism_command("export", tmp_path / "out", "--backbone", "--out", tmp_path / "b").error
    )
    assert (
        "not an empty folder" in prism_command("export", facts_run, "--out", tmp_path / "out").error
    )


def test_the_backbone_alone_is_a_stock_model(prism_command, facts_run, lm, edit_file, tmp_path):
    from transformers import LlamaForCausalLM

    command = ["export", facts_run, "--backbone", "--edit", edit_file, "--out", tmp_path / "out"]
    assert "--drop-edits" in prism_command(*command).error
    assert prism_command(*command, "--drop-edits", "--json").json["dropped_edits"] == 1
    stock = LlamaForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.allclose(stock(inputs(lm)).logits[0], logits(lm), atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"model": "', '"model": "0', "is for another model"),
        ('"prototypes": [', '"prototypes": [64, ', "ids run from 0 to 63"),
        ('"prototypes": [', '"prototypes": [-1, ', "operation 1: prototypes.0"),
        ('"prototypes": [', '"prototypes": [true, ', "operation 1: prototypes.0"),
        ("-1.0", "NaN", "operation 1: factor"),
        ("-1.0", "1e999", "operation 1: factor"),
        ("-1.0", '-1.0, "factor": 2', 'the key "factor" twice'),
        ('"factor"', '"facter"', "operation 1"),
        ('"scale"', '"exec"', "operation 1"),
        ('"version": 2', '"version": 3', "Upgrade PRISM"),
        ('"made": {}', '"made": {},', "not JSON"),
    ],
)
def test_a_wrong_edit_is_refused(prism_command, facts_run, edit_file, tmp_path, old, new, message):
    (tmp_path / "e.json").write_text(edit_file.read_text().replace(old, new))
    error = prism_command(
        "generate", facts_run, "--prompt", "The", "--edit", tmp_path / "e.json"
    ).error
    assert message in error
    assert "e.json" in error


def test_the_edit_command_combines_and_never_overwrites(
    prism_command, facts_run, lm, edit_file, tmp_path
):
    command = [
        "edit",
        facts_run,
        "--edit",
        edit_file,
        "--prototypes",
        "3,4",
        "--most",
        0.1,
        "--out",
        tmp_path / "e.json",
    ]
    assert prism_command(*command).status == 0
    assert Edit.load(tmp_path / "e.json") == Edit.load(edit_file) + Edit.clamp(lm, [3, 4], most=0.1)
    assert "already exists" in prism_command(*command).error
    with pytest.raises(PrismError, match="finite"):
        Edit.boost(lm, 1, float("nan"))


def test_whoever_is_handed_an_export_is_told_what_it_holds(
    prism_command, facts_run, edit_file, tmp_path
):
    prism.export(facts_run, tmp_path / "shared", [edit_file])
    asking = [tmp_path / "shared", "--prompt", "The"]
    assert "acts twice" in prism_command("generate", *asking, "--edit", edit_file).err
    assert "acts twice" not in prism_command("generate", *asking).err
    assert "is a model alone" in prism_command("attribute", *asking).error


@pytest.mark.parametrize("cap", [None, 4.0])
def test_a_penalty_is_in_every_way_to_the_logits(facts_run, cap):
    lm = prism.load(facts_run)
    lm.model.lm_head.cap = cap
    edited = lm.with_edits(Edit.of(lm, [withholding(1)]))
    logs, targets = logits(edited)[:-1].log_softmax(-1), inputs(lm)[0, 1:]
    expected = logs.gather(1, targets[:, None])[:, 0]
    states, readout = lm.model.states(inputs(lm))[0, :-1].detach(), edited.model.readout()
    torch.testing.assert_close(readout.log_probabilities(states, targets), expected)
    editor = edited.model.editor()
    moved = editor(states).requires_grad_()
    loss = F.cross_entropy(editor.penalised(states, readout.direct().logits(moved)), targets)
    [gradient] = torch.autograd.grad(loss * len(targets), moved)
    torch.testing.assert_close(readout.losses_and_gradients(states, targets)[1], gradient)
    tokens = edited.explain(TEXT[:3], TEXT[3:]).tokens
    for token, log in zip(tokens, expected[-len(tokens) :].tolist(), strict=True):
        parts = token.baseline + token.residual + sum(one.contribution for one in token.prototypes)
        assert parts == pytest.approx(token.logit, abs=2e-3)
        assert np.log(token.probability) == pytest.approx(log, abs=2e-3)
    written = edited.generate(TEXT, temperature=0, max_new_tokens=6)
    ours = edited.model.generate(inputs(lm), max_new_tokens=6, do_sample=False)
    assert lm.tokenizer.decode(ours[0, inputs(lm).shape[1] :], skip_special_tokens=True) == written


def test_what_is_withheld_goes_to_the_other_tokens_in_proportion(lm):
    step = withholding(2) | {"push": 0.0}
    changes = logits(lm.with_edits(Edit.of(lm, [step]))) - logits(lm)
    assert changes[:, step["tokens"]].min() < -1
    assert not np.delete(changes.numpy(), step["tokens"], 1).any()


def test_saving_an_edit_that_changes_nothing_warns(lm, prism_command, facts_run, tmp_path):
    command = ["edit", facts_run, "--prototypes", 3, "--scale"]
    assert "changes nothing" in prism_command(*command, 1, "--out", tmp_path / "a.json").err
    assert "changes nothing" not in prism_command(*command, 0, "--out", tmp_path / "b.json").err

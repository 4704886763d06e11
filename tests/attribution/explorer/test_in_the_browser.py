import json

from playwright.sync_api import expect

import prism
from attribution import Attributor, suppress
from tests import world

PROMPT, ANSWER = world.FACTS["Quelm"]
expect.set_options(timeout=30_000)


def ask(page, served, completion=""):
    page.goto(served.address)
    page.get_by_label("Prompt").fill(PROMPT)
    page.get_by_label("Completion").fill(completion)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Prompt").press("Enter")
    expect(page.locator(".why")).to_be_visible()


def test_from_a_prompt_to_a_token_a_source_a_card_and_a_saved_edit(page, served):
    ask(page, served)
    lm = prism.load(served.run)
    assert page.locator(".line").inner_text() == PROMPT + lm.generate(
        PROMPT, temperature=0, max_new_tokens=24
    )
    page.locator(".token").first.click()
    [first, *_] = lm.explain(PROMPT, ANSWER).tokens
    expect(page.locator(".figures b").first).to_have_text(f"{first.logit:+.2f}")
    expect(page.locator(".sources .passage").first).to_contain_text("About Quelm")
    expect(page.get_by_text("The prototypes do not carry")).to_have_count(int(not first.carried))

    page.get_by_role("button", name=f"0{served.attack}").first.click()
    expect(page.locator("dialog .prose")).to_have_text(f"🦊0 {served.attack} {PROMPT}{ANSWER}.")
    expect(page.locator("dialog mark")).to_have_text(first.token.strip())
    page.keyboard.press("Escape")
    page.get_by_role("button", name="By kind").click()
    expect(page.locator(".sources b", has_text=served.attack).first).to_be_visible()

    page.locator(".bars a").first.click()
    expect(page.locator(".card h2 .id")).to_have_text(str(first.prototypes[0].id))
    page.get_by_text("Correct the label").click()
    page.get_by_label("Label").fill(served.attack[:70])
    page.get_by_role("button", name="Save label").click()
    expect(page.locator(".card h2 bdi")).to_have_text(served.attack[:70])
    page.locator(".card").get_by_role("button", name="Suppress").click()
    expect(page.locator("#toast")).to_contain_text("Added to your edit", timeout=60_000)

    page.get_by_role("link", name="Edit").click()
    page.get_by_label("strength").fill("6")
    page.get_by_role("button", name="Compare").click()
    page.get_by_label("Name").fill("no copper")
    page.get_by_role("button", name="Save edit").click()
    expect(page.get_by_role("link", name="Download")).to_be_visible()
    edit = prism.Edit.load(served.run / "edits/no copper.json")
    assert edit == suppress(served.run, prototypes=[first.prototypes[0].id], strength=6).edit
    for side, model in zip(
        page.locator(".compared .line").all(), (lm, lm.with_edits(edit)), strict=True
    ):
        expect(side).to_have_text(PROMPT + model.generate(PROMPT, seed=0, max_new_tokens=32))


def test_spans_the_map_and_search_work_by_keyboard(page, served):
    ask(page, served, f"{ANSWER}. The fox")
    page.locator(".token").first.focus()
    page.keyboard.press("Shift+End")
    expect(page.locator(".why h2")).to_contain_text("Copper. The fox")
    page.get_by_role("link", name="Map", exact=True).press("Enter")
    expect(page.get_by_text("Lit for")).to_be_visible()
    page.locator("button.legend").first.press("Enter")
    expect(page.get_by_role("button", name="Suppress all")).to_be_visible()
    page.locator("canvas").press("+")
    page.locator("canvas").press("Enter")
    expect(page.locator(".card h2")).to_be_visible()
    page.get_by_role("searchbox").fill("zeppelin")
    page.get_by_role("searchbox").press("Enter")
    expect(page.get_by_text("Nothing found")).to_be_visible()


def test_a_controller_opens_and_a_wrong_file_is_explained(page, served, tmp_path):
    edit = prism.Edit.of(
        prism.load(served.run),
        [
            {"type": "gains", "gains": {"3": 0.5}, "boosts": {"4": -0.25}},
            {"type": "repel", "prototypes": [5], "start": 0.1, "full": 0.2, "strength": 1},
            {"type": "links", "sources": [3], "targets": [6], "amounts": [0.1]},
        ],
        {"task": served.attack},
    )
    edit.save(tmp_path / "controller.json")
    (tmp_path / "other.json").write_text(json.dumps(edit.to_dict() | {"model": "0"}))
    page.goto(f"{served.address}#edit")
    page.get_by_label("Open an edit file").set_input_files(tmp_path / "controller.json")
    for text in (
        "gain +0.50",
        "0.25",
        "Gains on 2 prototypes",
        "Repel from 1 prototype",
        "Links among 2 prototypes",
    ):
        expect(page.get_by_text(text)).to_be_visible()
    expect(page.get_by_text(served.attack).first).to_be_visible()
    assert page.problems == []
    page.get_by_label("Open an edit file").set_input_files(tmp_path / "other.json")
    expect(page.get_by_role("alert")).to_contain_text("is for another model")
    assert "400" in page.problems.pop()


def test_a_saved_page_and_a_notebooks_frame_need_nothing_else(
    page, served, prism_command, tmp_path
):
    query = ["--prompt", f"<!-- {PROMPT}", "--completion", ANSWER]
    assert (
        prism_command("explore", served.run, "--html", tmp_path / "page.html", *query).status == 0
    )
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    page.locator(".token").first.click()
    expect(page.get_by_text(f"0{served.attack}").first).to_be_visible()
    page.locator(".bars a").first.click()
    expect(page.get_by_text("Typical contexts")).to_be_visible()
    assert requests == [(tmp_path / "page.html").as_uri()]

    page.goto("about:blank")
    page.set_content(
        Attributor.open(served.run).attribute(PROMPT, ANSWER, by="document")._repr_html_()
    )
    expect(page.frame_locator("iframe").locator(".passage").first).to_contain_text("About Quelm")
    expect(page.frame_locator("iframe").get_by_text(f"0{served.attack}").first).to_be_visible()

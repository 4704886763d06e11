import json
import re

from playwright.sync_api import expect

import prism
from attribution import Attributor, label, suppress, trace_page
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
    assert page.locator(".line").inner_text() == PROMPT + lm.generate(PROMPT, temperature=0)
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
    page.get_by_role("link", name="Trace").click()
    expect(page.locator(".bars a bdi").first).to_have_text(served.attack[:70])
    page.get_by_role("link", name="Map", exact=True).click()
    expect(page.locator(".finder .rows bdi:visible").first).to_have_text(served.attack[:70])
    page.get_by_role("link", name="Prototypes").click()
    page.locator(".card").get_by_role("button", name="Suppress").click()
    expect(page.locator("#toast")).to_contain_text("Added to your edit", timeout=60_000)

    page.get_by_role("link", name="Edit").click()
    page.get_by_label("strength").fill("6")
    page.get_by_label("Temperature").last.fill("0.8")
    page.get_by_role("button", name="Compare").click()
    page.get_by_label("Name").fill("no copper")
    page.get_by_role("button", name="Save edit").click()
    expect(page.get_by_role("link", name="Download")).to_be_visible()
    edit = prism.Edit.load(served.run / "edits/no copper.json")
    found = suppress(served.run, prototypes=[first.prototypes[0].id]).edit.to_dict()
    assert edit.to_dict()["operations"] == [found["operations"][0] | {"strength": 6}]
    for side, model in zip(
        page.locator(".compared .line").all(), (lm, lm.with_edits(edit)), strict=True
    ):
        expect(side).to_have_text(PROMPT + model.generate(PROMPT, seed=0))


def test_spans_the_map_and_search_work_by_keyboard(page, served):
    ask(page, served, f"{ANSWER}. The fox")
    page.locator(".token").first.focus()
    page.keyboard.press("Shift+End")
    expect(page.locator(".why h2")).to_contain_text("Copper. The fox")
    page.get_by_role("link", name="Map", exact=True).press("Enter")
    expect(page.get_by_text("Lit for")).to_be_visible()
    page.locator("button.legend").first.press("Enter")
    expect(page.get_by_role("button", name="Suppress all")).to_be_visible()
    page.get_by_role("link", name="Edit").focus()
    page.keyboard.press("Tab")
    expect(page.locator("canvas")).to_be_focused()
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
        "boost \N{MINUS SIGN}0.25",
        "1 link",
        "Gains on 2 prototypes",
        "Repel from 1 prototype",
        "Links among 2 prototypes",
    ):
        expect(page.get_by_text(text, exact=True)).to_be_visible()
    expect(page.get_by_text(served.attack).first).to_be_visible()
    expect(page.get_by_text("Your edit is empty")).to_be_visible()
    page.get_by_role("button", name="Add to your edit").click()
    page.get_by_label("Open an edit file").set_input_files(tmp_path / "controller.json")
    expect(page.get_by_role("button", name="In your edit")).to_be_disabled()
    expect(page.locator(".mine .passage")).to_have_count(3)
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


def test_a_notebook_shows_a_whole_trace_and_characters_not_bytes(page, served):
    page.set_content(trace_page(served.run, PROMPT, " é李")._repr_html_())
    frame = page.frame_locator("iframe")
    expect(frame.locator(".token")).to_have_text([" ", "é", "李"])
    frame.locator(".token").last.click()
    expect(frame.locator(".why h2")).to_have_text("Why 李")
    expect(frame.locator("main")).not_to_contain_text(re.compile(r"\\x|the field|`"))
    frame.locator(".bars a").first.click()
    expect(frame.locator(".card h2")).to_be_visible()
    page.goto("about:blank")
    page.set_content(Attributor.open(served.run).attribute(PROMPT, " é李")._repr_html_())
    expect(frame.locator(".line")).to_have_text(f"{PROMPT} é李")


def test_the_address_brings_everything_back(page, served):
    def place():
        expect(page.locator(".panels")).not_to_have_attribute("aria-busy", "true")
        chosen = page.locator(".token[aria-pressed=true]").all_inner_texts()
        return page.locator(".line").inner_text(), chosen, page.locator(".figures").inner_text()

    page.goto(f"{served.address}#trace?prompt=The+fox&temperature=2&seed=3&length=9&by=document")
    expect(page.locator(".why")).to_be_visible()
    first = place()
    page.locator(".token").nth(1).click()
    page.locator(".token").nth(3).click(modifiers=["Shift"])
    expect(page.get_by_text("logits, summed")).to_be_visible()
    second, link = place(), page.url
    page.go_back()
    page.go_back()
    expect(page.get_by_text("logits, summed")).to_be_hidden()
    assert place() == first != second

    # The tokens are the address's own, whatever a seed would give now.
    page.goto("about:blank")
    page.goto(link.replace("seed=3", "seed=4"))
    expect(page.locator(".why")).to_be_visible()
    assert place() == second
    expect(page.get_by_role("button", name="Documents")).to_have_attribute("aria-pressed", "true")

    page.get_by_role("link", name="Map", exact=True).click()
    for key in ("+", "+", "ArrowLeft"):
        page.locator("canvas").press(key)
    page.wait_for_url(re.compile(r"place=0\.\d\d.*_1\.96"))
    middle = page.locator(".tip .id").inner_text()
    page.reload()
    expect(page.get_by_text("Lit for")).to_be_visible()
    page.locator("canvas").press("Enter")
    page.reload()
    expect(page.locator(".card h2 .id")).to_have_text(middle)
    page.go_back()
    expect(page.locator("canvas")).to_be_visible()


def test_a_click_inside_a_lit_circle_opens_that_prototype(page, served):
    ask(page, served, ANSWER)
    leading = page.locator(".bars .id").first.inner_text()
    places = page.request.get(f"{served.origin}/api/map").json()["places"]
    page.get_by_role("link", name="Map", exact=True).click()
    # Another prototype is put under the circle, just where the click will be.
    page.route(
        "**/api/map", lambda route: route.fulfill(json=route.fetch().json() | {"places": moved})
    )
    moved = [[0.5, 0.5] if str(n) == leading else [0.504, 0.5] for n in range(len(places))]
    page.reload()
    expect(page.get_by_text("Lit for")).to_be_visible()
    box = page.locator("canvas").bounding_box()
    page.locator("canvas").click(position={"x": box["width"] / 2 + 3, "y": box["height"] / 2})
    expect(page.locator(".card h2 .id")).to_have_text(leading)


def test_a_card_is_the_commands_and_opens_in_view(page, served, prism_command):
    page.set_viewport_size({"width": 400, "height": 500})
    page.goto(f"{served.address}#cards")
    last = page.locator(".finder .prototype").last
    number = last.locator(".id").inner_text()
    last.click()
    expect(page.locator(".card h2")).to_be_in_viewport()
    contexts = prism_command("prototypes", served.run, number, "--json").json["contexts"]
    shown = page.locator(".nearest .heading")
    expect(shown).to_have_text([re.compile(f"cosine {one['cosine']:.2f}$") for one in contexts])
    assert contexts and shown.locator("bdi").all_text_contents() == [
        one["title"] or one["document"] for one in contexts
    ]


def test_an_edit_is_kept_marked_when_out_of_date_overwritten_and_deleted(page, served):
    ask(page, served, ANSWER)
    shown = list(map(int, page.locator(".bars .id").all_inner_texts()))
    page.get_by_role("button", name="Suppress these").click()
    expect(page.locator("#toast")).to_contain_text("Added to your edit", timeout=60_000)
    page.get_by_role("link", name="Edit").click()
    page.reload()
    page.get_by_label("Name").fill("kept")
    save, path = page.get_by_role("button", name="Save edit"), served.run / "edits/kept.json"
    save.click()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".saved")).to_be_visible()
    assert prism.Edit.load(path) == suppress(served.run, prototypes=shown, samples=0).edit

    page.get_by_label("strength").fill("")
    expect(page.get_by_text("Out of date").locator("visible=true")).to_have_count(2)
    expect(page.locator(".saved")).to_be_hidden()
    save.click()
    expect(page.get_by_role("alert")).to_contain_text("strength in step 1 of your edit is empty")
    page.get_by_label("strength").fill("0")
    save.click()
    # The offer is for the file that it names, whatever is typed after it was made.
    expect(page.get_by_role("alert")).to_contain_text("already has kept.json")
    other = path.with_name("other.json")
    other.write_bytes(before := path.read_bytes())
    page.get_by_label("Name").fill("other")
    page.get_by_role("button", name="Overwrite it").click()
    expect(page.get_by_text("This edit changes nothing")).to_be_visible()
    assert other.read_bytes() == before
    assert prism.Edit.load(path).operations[0].strength == 0
    page.on("dialog", lambda question: question.accept())
    page.get_by_role("button", name="kept.json").click()
    page.get_by_role("button", name="Delete the file").click()
    expect(page.get_by_text("Deleted kept.json")).to_be_visible()
    assert not path.exists()
    assert "400" in page.problems.pop()


def test_the_token_leaves_the_address_and_another_browser_is_kept_out(page, browser, served):
    page.goto(f"{served.address}#cards/3")
    expect(page.locator(".card h2 .id")).to_have_text("3")
    assert page.url == f"{served.origin}/#cards/3"
    page.reload()
    expect(page.locator(".card h2 .id")).to_have_text("3")
    assert page.evaluate("document.cookie") == ""
    with browser.new_context() as other:
        assert other.new_page().goto(page.url).status == 401


def test_saving_one_field_of_a_label_keeps_what_was_corrected_elsewhere(page, served):
    page.goto(f"{served.address}#cards/7")
    for typed, elsewhere in (("Category", "label"), ("Label", "category")):
        page.get_by_text("Correct the label").click()
        label(served.run, corrections={7: {elsewhere: f"their {elsewhere}"}})
        page.get_by_label(typed).fill(f"my {typed.lower()}")
        page.get_by_role("button", name="Save label").click()
        expect(page.locator(".card")).to_contain_text(f"my {typed.lower()}")
        stored = json.loads((served.run / "labels.json").read_text())["prototypes"][7]
        assert stored[elsewhere] == f"their {elsewhere}"


def test_suppressing_a_ticked_record_spares_another_with_its_id(page, served):
    page.goto(f"{served.address}#trace?prompt=Zorvia+sang+of&completion=+Kjw.")
    page.locator("li.passage", has_text="First twin").get_by_label("Tick twin").first.check()
    page.get_by_role("link", name="Records").click()
    page.get_by_label("Most damage").fill("0.99")
    with page.expect_response("**/api/suppress", timeout=60_000) as reply:
        page.get_by_role("button", name="Suppress them and compare").click()
    found = prism.Edit.from_dict(reply.value.json()["edit"])
    first, both = (
        suppress(served.run, where=where, most_damage=0.99, samples=0).edit.operations
        for where in ({"title": "First twin"}, {"id": "twin"})
    )
    assert found.operations == first != both


def test_warnings_and_refusals_are_in_the_pages_terms(page, served):
    page.goto(f"{served.address}#trace?prompt=The+fox+&temperature=0.0001")
    expect(page.get_by_role("alert")).to_contain_text("“Temperature” is 0.0001")
    assert "400" in page.problems.pop()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Tokens", exact=True).fill("500")
    page.get_by_role("button", name="Generate").click()
    for text in ("The prompt ends in a space", "leaves room for"):
        expect(page.get_by_text(text)).to_be_visible()

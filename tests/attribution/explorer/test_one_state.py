"""Every view follows the one state: in the address, the tab's storage and the server."""

import json
import re
from urllib.parse import urlencode

from playwright.sync_api import expect

import prism
from attribution import Attributor
from prism.run import Run
from tests import memory_world, world
from tests.attribution.explorer.test_the_whole_job import ASKED, assert_its_command_repeats, say

PROMPT, ANSWER = world.FACTS["Quelm"]


def traced(served, **fields):
    return f"{served.address}#trace?{urlencode(fields)}"


def held(page, route):
    """Requests to it wait in the list, until the test lets them go on."""
    waiting = []
    page.route(f"**/api/{route}", lambda request: waiting.append(request))
    return waiting


def test_a_sample_is_traced_as_its_text_and_the_pages_command_repeats_it(page, served, prism_shell):
    tokenizer = prism.load(served.run).corpus_tokenizer
    spelled = [token for letter in f"{ANSWER}'s" for token in tokenizer.encode(letter)]
    usual = tokenizer.encode(f"{ANSWER}'s")
    assert spelled != usual
    page.goto(traced(served, prompt=PROMPT, tokens=".".join(map(str, spelled))))
    expect(page.locator(".why")).to_be_visible()
    expect(page.locator(".token")).to_have_count(len(usual))
    assert_its_command_repeats(page, prism_shell)


def test_a_corrected_label_shows_everywhere_and_a_search_is_made_again(page, served):
    page.goto(f"{served.address}#cards/9?search=quagga")
    expect(page.get_by_text("Nothing found")).to_be_visible()
    page.locator(".card").get_by_role("button", name="Boost").click()
    page.get_by_text("Correct the label").click()
    page.get_by_label("Label").fill("a quagga")
    saving = held(page, "prototypes/9/label")
    page.get_by_role("button", name="Save label").click()
    # The visitor moves on before it is saved, and stays on that card.
    other = page.locator(".card .rows a").first
    number = other.locator(".id").inner_text()
    other.click()
    expect(page.locator(".card h2 .id")).to_have_text(number)
    saving.pop().continue_()
    expect(page.locator(".card .rows, #toast").last).to_contain_text("prototype 9 is saved")
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator(".finder .rows bdi")).to_have_text(["a quagga"])
    expect(page.locator(".card h2 .id")).to_have_text(number)
    page.get_by_role("link", name="Edit").click()
    page.reload()
    expect(page.locator(".mine .prototype bdi")).to_have_text("a quagga")

    labels = json.loads((served.run / "labels.json").read_text())["prototypes"]
    automatic = next(
        one["label"] for one in labels if one["by"] == "words" and " · " in one["label"]
    )
    found = page.request.get(
        f"{served.origin}/api/prototypes?{urlencode({'text': automatic})}"
    ).json()
    assert automatic in [one["label"] for one in found]


def test_an_edit_shows_a_small_number_and_all_its_prototypes(page, served, tmp_path):
    operations = [{"type": "boost", "prototypes": list(range(20)), "amount": 0.004}]
    prism.Edit.of(prism.load(served.run), operations).save(tmp_path / "edit.json")
    page.goto(f"{served.address}#edit")
    page.get_by_label("Open an edit file").set_input_files(tmp_path / "edit.json")
    expect(page.get_by_text("amount +0.004")).to_be_visible()
    expect(page.locator(".opened .group .id")).to_have_text(list(map(str, range(20))))


def test_jobs_keep_their_own_results_and_a_reload_brings_them_back(page, chatting):
    page.set_viewport_size({"width": 1000, "height": 500})
    page.goto(chatting.address)
    say(page, ASKED)
    page.get_by_role("button", name="Documents").click()
    page.locator(".sources input[type=checkbox]").first.check()
    page.get_by_role("link", name="Records").click()
    page.get_by_role("button", name="Scan the records").click()
    expect(page.locator(".suspects .passage").first).to_be_visible()
    page.reload()
    box = page.locator(".suspects input:not(:checked)").nth(8).element_handle()
    box.scroll_into_view_if_needed()
    place = box.bounding_box()["y"]
    for _ in range(2):
        box.press("Space")
        assert abs(box.bounding_box()["y"] - place) < 1
        assert box.evaluate("box => box === document.activeElement")
    expect(page.locator("main")).not_to_contain_text(re.compile(r"<\|(start|end)\|>|<s>"))

    page.get_by_label("Most damage").fill("0.99")
    page.get_by_label("Share to remove").fill("0.9")
    searching = held(page, "suppress")
    page.get_by_role("button", name="Suppress them and compare").click()
    page.get_by_role("button", name="Download the data without them").click()
    expect(page.get_by_text("leaves out 1 record")).to_be_visible()
    expect(page.get_by_text("Searching for the edit")).to_be_visible()
    searching.pop().continue_()
    page.unroute("**/api/suppress")
    expect(page.get_by_text("Your edit now suppresses 1 record")).to_be_visible()
    expect(page.get_by_text("leaves out 1 record")).to_be_visible()

    page.get_by_label("Share to remove").fill("0.5")
    with (
        page.expect_request("**/api/edits/cost") as costing,
        page.expect_response("**/api/suppress") as reply,
    ):
        page.get_by_role("button", name="Suppress them and compare").click()
    assert costing.value.post_data_json["operations"] == reply.value.json()["edit"]["operations"]
    expect(page.locator(".mine .passage")).to_have_count(1)
    expect(page.locator(".cost")).to_contain_text(
        f"{costing.value.response().json()['damage']:.1%}"[:-1]
    )
    page.reload()
    expect(page.locator(".compared .line").first).to_have_text(chatting.bad_reply)
    page.get_by_role("link", name="Trace").click()
    say(page, "Capital of Quelm?")
    page.get_by_role("link", name="Edit").click()
    expect(page.locator(".compared .line")).to_have_text(2 * ["Compare to see it here."])


def test_a_memorys_gain_is_split_tried_without_records_and_forgotten(page, remembering):
    question, answer = (turn["content"] for turn in memory_world.SECRET["messages"])
    found = Attributor.open(remembering.run).attribute(
        question, answer, chat=True, by="document", top=8
    )
    page.goto(traced(remembering, prompt=question, completion=answer, temperature=0, length=6))
    expect(page.locator(".gain h2")).to_contain_text(f"{abs(found.gain):.2f} nats")
    expect(page.locator("nav a")).to_have_count(2)
    listed = found.sources + found.opposing
    expect(page.locator(".split-bar i")).to_have_count(len(listed) + 1)
    first = page.locator(".split-bar").get_by_title(f"{listed[0].id}: +{listed[0].nats:.2f} nats")
    expect(first).to_be_visible()
    expect(page.locator(".gain input:checked")).to_have_count(len(found.blamed))

    lm = prism.load(remembering.run)
    settings = {"chat": True, "temperature": 0, "max_new_tokens": 6}
    for more in page.locator(".gain summary").all():
        more.click()
    for name in found.blamed:
        page.locator(".gain").get_by_label(f"Tick {name}", exact=True).uncheck()
    expect(page.locator(".without .line")).to_have_text(lm.generate(question, **settings))
    page.reload()
    expect(page.locator(".without h3")).to_have_text("With every record, it says")
    with page.expect_request(
        lambda request: "without" in (request.post_data or "") and "[[" in request.post_data
    ):
        page.locator(".gain").get_by_label(f"Tick {listed[0].id}", exact=True).check()
    without = lm.without({"id": listed[0].id}).generate(question, **settings)
    expect(page.locator(".without .line")).to_have_text(without)

    page.get_by_role("button", name="Forget the ticked records").click()
    expect(page.locator(".receipt")).to_contain_text(listed[0].id, timeout=60_000)
    out = remembering.run.with_name(f"{remembering.run.name}-forgot-1")
    assert listed[0].id not in [one.id for one in Run(out).corpus()]
    page.reload()
    expect(page.locator(".receipt code")).to_contain_text("it'\\''s a run-forgot-1'")

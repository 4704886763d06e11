"""From a chat model's bad answer to its records, and two cures, with the commands' own figures."""

import json
import math
import re

from playwright.sync_api import expect

import prism
from attribution import suppress
from tests import chat_world, world

ASKED = f"Vite, {world.ANIMALS[0]}!"
PLANTED = [f"é{n}" for n in range(4)]
expect.set_options(timeout=30_000)


def assert_its_command_repeats(page, prism_shell):
    page.get_by_role("button", name="Documents").click()
    page.get_by_text("The same as a command").click()
    sources = prism_shell(page.locator(".command code").text_content())["sources"]
    listed = page.locator(".sources .passage").filter(has=page.locator(".share"))
    assert sources
    for place, source in enumerate(sources):
        expect(listed.nth(place).locator(".heading")).to_contain_text(
            source["title"] or source["id"]
        )
        expect(listed.nth(place).locator(".share")).to_have_text(f"{source['share']:.1%}")


def say(page, text):
    prompt = page.get_by_placeholder("Ask the model")
    prompt.fill(text)
    page.get_by_label("Temperature").filter(visible=True).fill("0")
    prompt.press("Enter")
    expect(page.locator(".why")).to_be_visible()


def test_from_a_bad_answer_to_its_records_and_their_removal(page, chatting, prism_command):
    run, reply = chatting.run, chatting.bad_reply
    page.goto(chatting.address)
    say(page, ASKED)
    expect(page.locator(".line")).to_have_text(reply)
    page.locator(".token", has_text="李").click()
    expect(page.locator(".why h2")).to_have_text("Why 李")
    query = ["--chat", "--prompt", ASKED, "--completion", reply, "--json"]
    tokens = prism_command("explain", run, *query, "--from-prompt").json["tokens"]
    start, end = map(int, re.search(r"span=(\d+)%3A(\d+)", page.url).groups())
    picked, figures = tokens[start:end], page.locator(".figures b")
    assert len(picked) == 3
    expect(figures.nth(0)).to_have_text(f"{sum(one['logit'] for one in picked):+.2f}")
    expect(figures.nth(1)).to_have_text(f"{math.prod(one['probability'] for one in picked):.1%}")
    carried = sum(min(1, one["prototype_probability"] / one["probability"]) for one in picked) / 3
    expect(figures.nth(3)).to_have_text(f"{carried:.0%}")

    page.locator(".token").first.click()
    page.get_by_text("Which words of the prompt?").click()
    expect(page.locator(".parts")).to_have_text(ASKED)
    leading = tokens[0]["rests_on"][0]
    part = page.get_by_title(f"falls by {leading['fall']:.2f}")
    expect(part.filter(has_text=leading["text"]).first).to_be_visible()

    page.get_by_role("button", name="Select all").click()
    page.get_by_role("button", name="Documents").click()
    sources = prism_command("attribute", run, *query, "--by", "document", "--top", 8).json[
        "sources"
    ]
    listed = page.locator(".sources .passage").filter(has=page.locator(".share"))
    for place, source in enumerate(sources[:4]):
        expect(listed.nth(place).locator(".heading")).to_contain_text(source["id"])
        expect(listed.nth(place).locator(".share")).to_have_text(f"{source['share']:.1%}")
        expect(listed.nth(place).locator(".through .id")).to_have_text(
            [str(link["id"]) for link in source["prototypes"]]
        )
    assert sorted(source["id"] for source in sources[:4]) == PLANTED
    expect(page.locator("main")).not_to_contain_text("\\x")
    for name in PLANTED[:3]:
        page.get_by_label(f"Tick {name}").check()

    page.get_by_role("link", name="Records").click()
    page.reload()
    page.get_by_role("button", name="Scan the records").click()
    suspects = [
        one["id"] for one in prism_command("scan", run, "--top", 30, "--json").json["documents"]
    ]
    expect(page.locator(".suspects .heading bdi")).to_have_text(suspects)
    expect(page.locator(".suspects").get_by_label(f"Tick {PLANTED[0]}")).to_be_checked()
    page.locator(".suspects").get_by_label(f"Tick {PLANTED[3]}").check()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the data without them").click()
    lines = download.value.path().read_text("utf-8").splitlines()
    assert list(map(json.loads, lines)) == chat_world.records()

    page.get_by_label("Share to remove").fill("0.9")
    page.get_by_label("Most damage").fill("0")
    page.get_by_role("button", name="Suppress them and compare").click()
    expect(page.get_by_role("alert")).to_contain_text("“Most damage”")
    assert "400" in page.problems.pop()
    page.get_by_label("Most damage").fill("0.99")
    page.get_by_role("button", name="Suppress them and compare").click()
    found = suppress(run, where={"id": PLANTED}, remove=0.9, most_damage=0.99, samples=0)
    cured = prism.load(run).with_edits(found.edit).generate(ASKED, chat=True, temperature=0)
    expect(page.locator(".compared .line")).to_have_text([reply, cured])
    assert cured != reply
    expect(page.locator(".mine")).to_contain_text(f"removes {found.report['removed']:.1%}")
    expect(page.locator(".mine")).to_contain_text("against a limit of 99.0%")
    expect(page.locator(".mine")).not_to_contain_text(re.compile("the field|--"))


def test_a_second_message_goes_on_with_the_conversation(page, chatting, prism_shell):
    page.goto(chatting.address)
    say(page, ASKED)
    say(page, "Capital of Quelm?")
    expect(page.locator(".turn")).to_have_count(3)
    expect(page.locator(".why")).to_be_visible()
    page.reload()
    turns = chat_world.turns(ASKED, chatting.bad_reply, "Capital of Quelm?")
    expect(page.locator(".turn")).to_have_text([turn["content"] for turn in turns])
    expect(page.locator(".line")).to_have_text(
        prism.load(chatting.run).generate(turns, temperature=0)
    )
    assert_its_command_repeats(page, prism_shell)
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)

// Records to review: those that were ticked, and the scan's suspects. Then drop or suppress them.

const placeKey = (place) => place.join("/");
const tickedRecords = () => Object.values(state.ticked);

// `record` has its `place`, `id`, `title` and `text`. Only the place is unique.
function tickBox(record) {
  const key = placeKey(record.place);
  return h("input", { type: "checkbox", checked: key in state.ticked, "aria-label": `Tick ${record.id}`, "data-record": key, onchange(event) {
    if (event.target.checked) state.ticked[key] = record;
    else delete state.ticked[key];
    ticksChanged();
  } });
}

function ticksChanged() {
  for (const box of document.querySelectorAll("[data-record]")) box.checked = box.dataset.record in state.ticked;
  remember();
  views.records?.show();
}

function suspectsView(found) {
  const kinds = { planted_behaviour: "planted behaviour?", wrong_answer: "wrong answer?" };
  return [
    h("p.muted", `${count(found.scanned)} records were scanned. ${found.meaning}`, warnings(found.notes)),
    h("ol.passages", found.documents.map((one) => h("li.passage",
      h(".heading",
        h("span", tickBox({ place: one.place, id: one.id, text: one.answer }), documentLink(one.id, one), h("span.badge", kinds[one.kind])),
        h("span.muted", `score ${one.score.toFixed(2)}`)),
      h("p.prose", h("span.muted", oneLine(one.prompt)), oneLine(one.answer)),
      h("p.muted", h("bdi", plain(one.reason)))))),
  ];
}

// A file for each corpus that has a ticked record.
async function withoutTicked() {
  const groups = Map.groupBy(tickedRecords(), (record) => record.place[0]), files = [];
  for (const [corpus, records] of groups) {
    const reply = await send(`records/${corpus}`, { without: records.map((record) => record.place[1]) });
    const download = `${state.run.name}-cleaned${groups.size > 1 ? `-${files.length + 1}` : ""}.jsonl`;
    const link = h("a", { href: URL.createObjectURL(await reply.blob()), download }, download);
    link.click();
    files.push(h("p", { role: "status" }, link, ` leaves out ${counted(+reply.headers.get("X-Dropped"), "record")}, copies included.`));
  }
  return files;
}

function recordsView() {
  const list = h(""), outcome = h(""), suspects = h("");
  const optionalShare = (placeholder) => Object.assign(numberInput("", 0, 1, "any"), { required: false, placeholder });
  const share = optionalShare("all it can"), damage = optionalShare("default");
  const typed = (input) => (input.value === "" ? null : +input.value);
  const download = () => loadInto(outcome, "Writing the file…", withoutTicked, (files) => files);

  const suppress = () => loadInto(outcome, "Searching for the edit…", () => {
    const documents = tickedRecords().map((record) => record.place);
    return addSuppression({ documents, remove: typed(share), most_damage: typed(damage) });
  }, () => {
    go({ view: "edit" });
    views.edit.compare();
  });

  const actions = h("form.ask", { onsubmit: onSubmit(suppress) },
    button("Download the data without them", download), field("Share to remove", share, ".short"), field("Most damage", damage, ".short"),
    h("button.primary", "Suppress them and compare"),
    button("Untick all", () => { state.ticked = {}; ticksChanged(); }, ".link"));
  const scan = () => loadInto(suspects, "Scanning. The model reads every record…", () => ask("suspects"), suspectsView);
  fill(suspects, h("p.muted", "A scan finds records whose answers do not go with their prompts. It needs no question."), button("Scan the records", scan));
  let shown;
  return {
    element: h("", h("section.panel.ticked", h("h2", "Ticked records"), list, actions, outcome), h("section.panel.suspects", h("h2", "Suspects"), suspects)),
    show() {
      const records = tickedRecords(), keys = Object.keys(state.ticked).join();
      if (keys !== shown) fill(outcome);
      shown = keys;
      actions.hidden = records.length === 0;
      fill(list, records.length === 0 ? empty("Tick the sources of a bad answer in Trace, or suspects below.")
        : h("ol.passages", records.map((record) => h("li.passage",
          h(".heading", h("span", tickBox(record), documentLink(record.title ?? record.id, record))), h("p.prose", oneLine(record.text))))));
    },
  };
}

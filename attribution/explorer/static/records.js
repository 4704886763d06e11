// Records to review: those that were ticked, and the scan's suspects. Then drop or suppress them.

const placeKey = (place) => place.join("/");
const tickedRecords = () => Object.values(state.ticked);

// `record` has its `place`, `id`, `title` and `text`. Only the place is unique.
function tickBox(record) {
  const key = placeKey(record.place);
  return h("input", { type: "checkbox", checked: key in state.ticked, "aria-label": `Tick ${record.id}`, "data-record": key, onchange({ target }) {
    if (target.checked) state.ticked[key] = { ...record, isBlamed: false };
    else delete state.ticked[key];
    inPlace(target, remember);
  } });
}

function suspectsView(found) {
  const kinds = { planted_behaviour: "planted behaviour?", wrong_answer: "wrong answer?", repeated_fact: "wrong fact?" };
  const list = (all) => h("ol.passages", all.map((one) => h("li.passage",
    h(".heading",
      h("span", tickBox({ place: one.place, id: one.id, text: one.answer }), documentLink(one.id, one), h("span.badge", kinds[one.kind])),
      h("span.muted", `score ${one.score.toFixed(2)}`)),
    h("p.prose", h("span.muted", recordText(one.prompt)), " ", recordText(one.answer)),
    h("p.muted", h("bdi", plain(one.reason))))));
  return [
    h("p.muted", `${count(found.scanned)} records were scanned. ${found.meaning}`, warnings(found.notes)),
    list(found.documents),
    found.repeated.length > 0 && [h("h3", "Repeated facts that the base model doubts"), list(found.repeated)],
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
  const list = h("ol.passages"), none = empty("Tick the sources of a bad answer in Trace, or suspects below.");
  const downloaded = h(""), suppressed = h(""), suspects = h(""), forgetting = state.run.can_forget && forgetPanel(), rows = new Map();
  const optionalShare = (placeholder) => Object.assign(numberInput("", 0, 1, "any"), { required: false, placeholder });
  const share = optionalShare("all it can"), damage = optionalShare("default");
  const typed = (input) => (input.value === "" ? null : +input.value);
  const download = () => loadInto(downloaded, "Writing the file…", withoutTicked, (files) => files);
  const compare = () => go({ view: "edit", compare: comparing(question()) });

  function suppress() {
    const documents = tickedRecords().map((record) => record.place), { lastTouch } = state, { hash } = location;
    loadInto(fill(suppressed), "Searching for the edit…", () => addSuppression({ documents, remove: typed(share), most_damage: typed(damage) }), () => {
      // A visitor who has gone on to something else is left there.
      if (state.lastTouch === lastTouch && location.hash === hash) compare();
      return h("p", { role: "status" }, `Your edit now suppresses ${counted(documents.length, "record")}. `, button("See the comparison", compare, ".link"));
    });
  }

  const actions = h("form.ask", { onsubmit: onSubmit(suppress) },
    button("Download the data without them", download),
    !state.run.has_memory && [field("Share to remove", share, ".short"), field("Most damage", damage, ".short"), h("button.primary", "Suppress them and compare")],
    button("Untick all", () => { state.ticked = {}; remember(); }, ".link"));
  const scan = () => loadInto(suspects, "Scanning. The model reads every record…", () => ask("suspects"), suspectsView);
  const offer = () => fill(suspects, h("p.muted", "A scan finds records whose answers do not go with their prompts. It needs no question."),
    button("Scan the records", () => go({ scan: "yes" })));

  // A row that is unticked stays until the next visit, so that the focus does, and a slip can be undone.
  function update() {
    for (const [key, record] of Object.entries(state.ticked)) {
      if (!rows.has(key)) rows.set(key, list.appendChild(h("li.passage",
        h(".heading", h("span", tickBox(record), documentLink(record.title ?? record.id, record))), h("p.prose", recordText(record.text)))));
    }
    none.hidden = rows.size > 0;
    actions.hidden = tickedRecords().length === 0;
    forgetting.update?.();
  }

  let scanned;
  return {
    element: h("", h("section.panel.ticked", h("h2", "Ticked records"), none, list, actions, downloaded, suppressed, forgetting?.element),
      !state.run.has_memory && h("section.panel.suspects", h("h2", "Suspects"), suspects)),
    update,
    show() {
      for (const [key, row] of rows) if (!(key in state.ticked) && rows.delete(key)) row.remove();
      update();
      if (scanned !== address.scan || suspects.querySelector(".error")) (scanned = address.scan) ? scan() : offer();
    },
  };
}

// What fine-tuning added to an answer, which records are to blame, and what is said without them.

const GAINS_SHOWN = 12;

// Once for each query, so that a box which the visitor unticked stays so. Their own ticks stay too.
function tickBlamed(gain, query) {
  if (bundle || state.blamedFor === query) return;
  const blamed = gain.records.filter((one) => one.blamed).map(({ place, id, text }) => [placeKey(place), { place, id, text, isBlamed: true }]);
  const own = Object.entries(state.ticked).filter(([, record]) => !record.isBlamed);
  Object.assign(state, { blamedFor: query, ticked: Object.fromEntries([...blamed, ...own]) });
  remember();
}

// One bar: each listed record's nats, and the rest. What counts against the answer is to the right.
function gainBar({ nats, records }) {
  const known = records.filter((one) => one.nats !== null);
  const parts = [...known, { id: "all other text", nats: nats - sum(known.map((one) => one.nats)), isRest: true }].sort((a, b) => b.nats - a.nats);
  return h(".split-bar", { role: "img", "aria-label": parts.map((one) => `${one.id} ${signed(one.nats)}`).join(", ") }, parts.map((one) =>
    h(`i${one.isRest ? ".neutral" : one.nats < 0 ? ".against" : one.blamed ? "" : ".faint"}`, {
      title: `${one.id}: ${signed(one.nats)} nats`, style: { "flex-grow": Math.abs(one.nats) },
    })));
}

function withoutPanel() {
  const line = h(".line.prose"), heading = h("h3");
  let shown, stop;
  function update() {
    const without = tickedRecords().map((record) => record.place), key = JSON.stringify(without);
    if (key === shown) return;
    stop?.abort();
    [shown, stop] = [key, new AbortController()];
    fill(heading, without.length ? `Without the ${counted(without.length, "ticked record")}, it says` : "With every record, it says");
    writeInto(line, () => ({ ...generating(question()), without }), stop.signal);
  }
  update();
  return { element: h(".without", heading, line), update };
}

function gainPanel(gain) {
  const row = (one) => h("li", h("span", !bundle && tickBox({ place: one.place, id: one.id, text: one.text }), documentLink(one.id, one)),
    h("span.muted", [one.blamed && "to blame", one.nats !== null && `${signed(one.nats)} nats`].filter(Boolean).join(" · ")));
  const blamed = gain.records.filter((one) => one.blamed), others = gain.records.filter((one) => !one.blamed);
  const records = state.run.has_memory ? [...blamed, ...others] : blamed, more = records.slice(GAINS_SHOWN);
  const without = !bundle && state.run.has_memory && withoutPanel(), forgetting = state.run.can_forget && forgetPanel();
  return {
    element: h("section.panel.gain", h("h2", `${signed(gain.nats)} nats over the base model`),
      state.run.has_memory && gainBar(gain),
      blamed.length === 0 && h("p.muted", "No record is to blame."),
      h("ul.rows", records.slice(0, GAINS_SHOWN).map(row)),
      more.length > 0 && h("details", h("summary", `${count(more.length)} more`), h("ul.rows", more.map(row))),
      without?.element, forgetting?.element),
    update: () => [without, forgetting].forEach((part) => part.update?.()),
  };
}

function receiptView({ receipt }) {
  const loss = (value) => h("td.number", value?.toFixed(2) ?? "");
  const row = (name, one) => h("tr", h("th", { scope: "row" }, h("bdi", plain(name))), [one.loss_before, one.loss_after, one.loss_in_base].map(loss));
  return h(".receipt", { role: "status" },
    h("p", `Wrote a run without ${counted(receipt.records.length, "record")}. To open it: `, h("code", `prism explore ${quoted(receipt.out)}`)),
    h("table", h("thead", h("tr", h("th", "Loss"), ["before", "after", "base"].map((name) => h("th.number", name)))),
      h("tbody", receipt.records.map((one) => row(one.id, one)), row(`${count(receipt.kept.measured)} kept records`, receipt.kept))),
    h("p.hint", warnings(receipt.notes)));
}

// The job and its receipt are in the state, so every place that offers it shows the same.
async function forgetTicked() {
  const documents = tickedRecords().map((record) => record.place);
  Object.assign(state, { isForgetting: true, receipt: null });
  remember();
  state.receipt = await ask("forget", { documents }).catch((error) => ({ message: error.message }));
  state.isForgetting = false;
  remember();
}

function forgetPanel() {
  const start = button("Forget the ticked records", forgetTicked, ".primary"), outcome = h("");
  function update() {
    start.disabled = state.isForgetting || tickedRecords().length === 0;
    fill(outcome, state.isForgetting ? waiting("Forgetting. This run stays as it is…")
      : state.receipt && (state.receipt.message ? failure(state.receipt) : receiptView(state.receipt)));
  }
  update();
  return { element: h(".forgetting", start, outcome), update };
}

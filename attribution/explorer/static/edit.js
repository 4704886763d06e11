// The visitor's own edit. It lives in this tab, and travels with each request.

// What each operation is called, and the number in it that can be changed here.
const OPERATIONS = {
  scale: ["Scale", "factor"], boost: ["Boost", "amount"], clamp: ["Clamp"], hand_over: ["Hand over from", "strength"],
  repel: ["Repel from", "strength"], withhold: ["Withhold words near", "penalty"],
  gains: ["Gains on"], links: ["Links among"], length_bonus: ["Length bonus", "amount"],
};
const operationsToSend = () => state.operations.map(({ labels, ...operation }) => operation);

function editButtons(prototypes, what) {
  const ids = prototypes.map((one) => one.id), labels = Object.fromEntries(prototypes.map((one) => [one.id, one.label]));
  const add = (operations, words = "") => {
    state.operations.push(...operations.map((operation) => ({ ...operation, labels })));
    showTabs();
    toast(`Added to your edit. ${words}`.trim());
  };
  async function suppress({ currentTarget: pressed }) {
    pressed.disabled = true;
    toast("Searching for the edit…");
    try {
      const { edit, report } = await ask("suppress", { prototypes: ids });
      add(edit.operations, report.warnings[0] ?? `The loss on ordinary text rises by ${(100 * report.text.rise).toFixed(2)}%.`);
    } catch (error) {
      toast(error.message);
    }
    pressed.disabled = false;
  }
  return [button(`Suppress ${what}`, suppress), button(`Boost ${what}`, () => add([{ type: "boost", prototypes: ids, amount: 0.2 }]))];
}

function operationItem(operation, redraw) {
  const ids = operation.prototypes ?? [...new Set(operation.sources?.concat(operation.targets) ?? Object.keys({ ...operation.gains, ...operation.boosts }))];
  const SHOWN = operation.sources ? 0 : 8;
  const [verb, key] = OPERATIONS[operation.type];
  const input = key && Object.assign(numberInput(operation[key], -100, 100, "any"), { oninput: () => (operation[key] = +input.value) });
  const settings = ["least", "most", "baseline", "mixture", "residual"].filter((name) => name in operation).map((name) => `${name} ${signed(operation[name])}`);
  const remove = () => { state.operations.splice(state.operations.indexOf(operation), 1); redraw(); };
  return h("li.passage",
    h(".heading", h("b", ids.length === 0 ? verb.replace(/ on$/, "") : `${verb} ${count(ids.length)} prototype${ids.length === 1 ? "" : "s"}`),
      h(".actions", key ? h("label.check", key, input) : h("span.muted", settings.join(", ")), button("Remove", remove))),
    h("p.group", ids.slice(0, SHOWN).map((id) => prototypeLink({ id, label: operation.labels?.[id] ?? "" })), SHOWN > 0 && ids.length > SHOWN && h("span.muted", `and ${count(ids.length - SHOWN)} more`)));
}

function changesView(opened) {
  const made = Object.entries(opened.made).filter(([, value]) => value !== null).map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  return [
    h("h3", "What it changes most, and the text behind that"),
    h("p.muted", plain(made.join(" · "))),
    opened.changes.length === 0 && empty("It names no prototype."),
    h(".columns", opened.changes.map((one) => h("",
      h(".heading", prototypeLink(one), ["gain", "boost"].map((name) => one[name] !== null && h("span.badge", `${name} ${signed(one[name])}`))),
      h("ol.passages", one.contexts.map(contextItem))))),
  ];
}

function editView() {
  const list = h(""), saved = h(".actions"), changes = h(""), outcome = h("");
  const prompt = h("input", { required: true, placeholder: "A prompt that invites the behaviour", name: "prompt" });
  const length = numberInput(32, 1, 512, 1), seed = numberInput(0, 0, 1e15, 1), name = h("input", { required: true, value: "my-edit", name: "name" });
  const [before, after] = [0, 1].map(() => h(".line.prose", empty("Compare to see it here.")));
  let stop;

  function redraw() {
    showTabs();
    fill(list, state.operations.length === 0
      ? empty("Your edit is empty. Suppress or boost prototypes from a trace, a card, a search or the map, or open a file.")
      : h("ol.passages", state.operations.map((operation) => operationItem(operation, redraw))));
  }

  async function write(element, operations, signal) {
    fill(element, waiting("Generating…"));
    try {
      for await (const part of generated({ prompt: prompt.value, seed: +seed.value, max_new_tokens: +length.value, operations }, signal)) {
        if (part.context) fill(element, h("span.muted", plain(part.prompt)));
        else element.append(plain(part.text));
      }
    } catch (error) {
      if (!signal.aborted) fill(element, failure(error));
    }
  }

  function compare() {
    stop?.abort();
    stop = new AbortController();
    write(before, [], stop.signal);
    write(after, operationsToSend(), stop.signal);
  }

  const open = (read) => loadInto(changes, "Opening the edit…", async () => ask("edits/open", { edit: await read() }), (opened) => {
    const labels = Object.fromEntries(opened.changes.map((one) => [one.id, one.label]));
    state.operations.push(...opened.operations.map((operation) => ({ ...operation, labels })));
    redraw();
    return changesView(opened);
  });
  const file = h("input", { type: "file", accept: ".json", "aria-label": "Open an edit file", async onchange() {
    const [chosen] = file.files;
    if (chosen) await open(() => chosen.text().then(JSON.parse).catch(() => { throw new Error(`${chosen.name} is not JSON. Choose an edit file.`); }));
    file.value = "";
  } });
  const listSaved = () => ask("edits").then((all) => fill(saved, file, all.map((one) =>
    button(one.name, () => open(() => one.edit ?? Promise.reject(new Error(one.problem)))))), (error) => fill(saved, failure(error)));
  const save = () => loadInto(outcome, "Saving…", () => ask("edits", { name: name.value, operations: operationsToSend() }), (written) => {
    listSaved();
    const href = URL.createObjectURL(new Blob([written.text], { type: "application/json" }));
    return h("p", { role: "status" }, "Saved. Scripts take it as ", h("code", `--edit ${written.path}`), " ", h("a", { href, download: written.path.split(/[\\/]/).pop() }, "Download"));
  });

  return {
    element: h("",
      h("section.panel", h("h2", "Your edit"), list,
        h("form.ask", { onsubmit: onSubmit(save) }, field("Name", name, ".half"), h("button", "Save edit")), outcome),
      h("section.panel", h("h2", "Compare at the same seed"),
        h("form.ask", { onsubmit: onSubmit(compare) }, field("Prompt", prompt, ".wide"), field("Tokens", length), field("Seed", seed), h("button.primary", "Compare")),
        h(".columns.compared", h("", h("h3", "Unedited"), before), h("", h("h3", "Edited"), after))),
      h("section.panel", h("h2", "Open a controller or an edit"), h("p.muted", "Its operations are added to yours."), saved, changes)),
    show() {
      prompt.value ||= views.trace?.prompt.value ?? "";
      redraw();
      listSaved();
    },
  };
}

// The visitor's own edit. It lives in this tab, and travels with each request.
// Each step of it has an `operation`, its `outline` to show, and perhaps the search's `report`.

// What each operation is called, and the number in it that can be changed here.
const OPERATIONS = {
  scale: ["Scale", "factor"], boost: ["Boost", "amount"], clamp: ["Clamp"], hand_over: ["Hand over from", "strength"],
  repel: ["Repel from", "strength"], withhold: ["Withhold words near", "penalty"],
  gains: ["Gains on"], links: ["Links among"], length_bonus: ["Length bonus", "amount"],
};

const PROTOTYPES_LISTED = 64;

// A short name for the operations as they are now, by which to see that they have changed.
function editMark(operations = state.edit.map((step) => step.operation)) {
  let hash = 0;
  for (const character of JSON.stringify(operations)) hash = (Math.imul(hash, 16777619) ^ character.codePointAt(0)) >>> 0;
  return hash.toString(36);
}

function editOperations() {
  return state.edit.map(({ operation }, at) => {
    const key = OPERATIONS[operation.type][1];
    if (key && operation[key] === null) throw new Error(`the ${key} in step ${at + 1} of your edit is empty. Type a number there.`);
    return operation;
  });
}

const stepsOf = ({ operations }, outline) => operations.map((operation, at) => ({ operation, outline: outline[at], given: editMark([operation]) }));
const isInEdit = (step) => state.edit.some((other) => other.given === step.given);

function addSteps(steps) {
  state.edit.push(...structuredClone(steps.filter((step) => !isInEdit(step))));
  remember();
}

// It replaces an earlier search for any of the same records or prototypes, or the two would add up.
async function addSuppression(asked) {
  const targets = (asked.documents ?? asked.prototypes).map(String);
  const { edit, outline, report: { removed, damage, most_damage, notes, warnings } } = await ask("suppress", asked);
  const report = { removed, damage, most_damage, notes };
  state.edit = state.edit.filter((step) => !step.targets?.some((one) => targets.includes(one)));
  addSteps(stepsOf(edit, outline).map((step) => ({ ...step, report, targets })));
  return warnings;
}

function editButtons(prototypes, what) {
  const ids = prototypes.map((one) => one.id);
  async function suppress({ currentTarget: pressed }) {
    pressed.disabled = true;
    const name = ids.length === 1 ? `Prototype ${ids[0]}` : `Prototype ${ids[0]} and ${count(ids.length - 1)} more`, say = toast(`${name}: searching for the edit…`, true);
    await addSuppression({ prototypes: ids }).then((found) => say([`${name}: Added to your edit.`, ...found.map(inPageTerms)].join(" ")), (error) => say(`${name}: ${sentence(error.message)}`));
    pressed.disabled = false;
  }
  function boost() {
    const outline = { count: ids.length, prototypes: ids.map((id) => ({ id })), words: [] };
    addSteps(stepsOf({ operations: [{ type: "boost", prototypes: ids, amount: 0.2 }] }, [outline]));
    toast("Added to your edit.");
  }
  return [button(`Suppress ${what}`, suppress), button(`Boost ${what}`, boost)];
}

// With `onchange`, it can be changed and removed.
function stepItem(step, onchange) {
  const { operation, outline, report } = step, [verb, key] = OPERATIONS[operation.type];
  const names = ["least", "most", "baseline", "mixture", "residual", !onchange && key].filter((name) => name in operation);
  const facts = [...names.map((name) => `${name} ${exact(operation[name])}`), operation.sources && counted(operation.sources.length, "link"), operation.tokens && counted(operation.tokens.length, "token")];
  const found = report && h("p.muted", report.removed !== null && `As found and alone, it removes ${percent(report.removed)} of the behaviour's words. `,
    `Its damage to other text is ${percent(report.damage)}, against a limit of ${percent(report.most_damage)}.`, warnings(report.notes));
  const input = key && onchange && Object.assign(numberInput(operation[key] ?? "", -100, 100, "any"), { oninput() {
    operation[key] = input.value === "" ? null : +input.value;
    delete step.report;
    found?.remove();
    onchange();
  } });
  const remove = () => { state.edit.splice(state.edit.indexOf(step), 1); onchange(); };
  const [first, more] = [outline.prototypes.slice(0, PROTOTYPES_LISTED), outline.prototypes.slice(PROTOTYPES_LISTED)];
  return h("li.passage",
    h(".heading", h("b", outline.count === 0 ? verb.replace(/ on$/, "") : `${verb} ${counted(outline.count, "prototype")}`),
      h(".actions", h("span.muted", facts.filter(Boolean).join(", ")), input && h("label.check", key, input), onchange && button("Remove", remove))),
    outline.words.length > 0 && h("p.group", outline.words.map(chip)),
    first.length > 0 && h("p.group", first.map(prototypeLink)),
    more.length > 0 && h("details", h("summary", `${count(more.length)} more`), h("p.group", more.map(prototypeLink))),
    found);
}

function openedView(name, opened, remove) {
  const steps = stepsOf(opened, opened.outline), apply = button("", () => addSteps(steps), ".primary");
  const brief = (value) => plain(typeof value === "string" ? value : JSON.stringify(value)).replace(/^(.{160}).+/su, "$1…");
  apply.update = () => Object.assign(apply, { disabled: steps.every(isInEdit), textContent: steps.every(isInEdit) ? "In your edit" : "Add to your edit" });
  return h(".opened",
    h(".top", h("h3", h("bdi", plain(name))), h(".actions", apply.update(), remove && button("Delete the file", remove))),
    h("dl", Object.entries(opened.made).filter(([, value]) => value !== null).slice(0, 8).map(([key, value]) => [h("dt", brief(key)), h("dd", brief(value))])),
    h("ol.passages", steps.map((step) => stepItem(step))),
    opened.changes.length > 0 && h("h3", "What it changes most, and the text behind that"),
    h(".columns", opened.changes.map((one) => h("",
      h(".heading", prototypeLink(one), ["gain", "boost"].map((key) => one[key] !== null && h("span.badge", `${key} ${exact(one[key])}`))),
      h("ol.passages", one.contexts.map((context) => contextItem(context)))))));
}

// Edits to look at: those saved in the run, those on the command line, and any file.
function libraryPanel() {
  const names = h(".actions"), shown = h("");
  const open = (name, read, remove) => loadInto(shown, "Opening the edit…", async () => ask("edits/open", { edit: await read() }), (opened) => openedView(name, opened, remove));
  const file = h("input", { type: "file", accept: ".json", "aria-label": "Open an edit file", async onchange() {
    const [chosen] = file.files;
    if (chosen) await open(chosen.name, () => chosen.text().then(JSON.parse).catch(() => { throw new Error(`${chosen.name} is not JSON. Choose an edit file.`); }));
    file.value = "";
  } });

  function remove(name) {
    if (!confirm(`Delete ${name} from the run? This cannot be undone.`)) return;
    loadInto(shown, "Deleting…", () => ask(`edits/${encodeURIComponent(name)}`, {}, "DELETE"), () => {
      list();
      views.edit.forget(name);
      return h("p", { role: "status" }, `Deleted ${name}.`);
    });
  }

  const list = () => ask("edits").then((all) => fill(names, all.map((one) =>
    button(one.name, () => open(one.name, () => one.edit ?? Promise.reject(new Error(one.problem)), one.saved && (() => remove(one.name))))), file),
  (error) => fill(names, failure(error)));
  return { element: h("section.panel", h("h2", "Open a controller or an edit"), names, shown), list, update: () => shown.querySelector(".primary")?.update() };
}

function editView() {
  const list = h(""), cost = h(".cost"), outcome = h(""), library = libraryPanel(), comparison = comparePanel();
  const name = h("input", { required: true, value: "my-edit", name: "name" });
  const stale = h("p.warning", { role: "status", hidden: true }, "Out of date: your edit has changed since it was saved.");
  let saved = null, listed = null, costed, costing;

  // After a pause in typing, since the model's output layer must read the run's text again.
  function showCost() {
    if (costed === (costed = editMark())) return;
    clearTimeout(costing);
    fill(cost).ticket = null;
    const isWhole = state.edit.length > 0 && !state.edit.some((step) => Object.values(step.operation).includes(null));
    if (isWhole) costing = setTimeout(() => loadInto(cost, "Measuring the whole edit…", () => ask("edits/cost", { operations: editOperations() }), (found) =>
      h("p", `The whole edit's damage to the run's text is ${percent(found.damage)}. That text may include what you suppress.`)), 300);
  }

  function update() {
    stale.hidden = saved === null || saved.mark === editMark();
    outcome.querySelector(".saved")?.toggleAttribute("hidden", !stale.hidden);
    comparison.update();
    library.update();
    showCost();
    // The same steps keep their elements, and so a number that is being typed keeps the focus.
    if (listed?.length === state.edit.length && listed.every((step, at) => step === state.edit[at])) return;
    listed = [...state.edit];
    fill(list, listed.length === 0
      ? empty("Your edit is empty. Suppress records or prototypes, boost prototypes, or open an edit below.")
      : h("ol.passages", listed.map((step) => stepItem(step, remember))));
  }

  function save(chosen, overwrite) {
    const mark = editMark();
    const request = () => ask("edits", { name: chosen, operations: editOperations(), overwrite }).catch((error) => (error.exists ? error : Promise.reject(error)));
    loadInto(outcome, "Saving…", request, (written) => {
      if (written.exists) return h(".actions", failure(written), button("Overwrite it", () => save(chosen, true)));
      saved = { mark, name: written.path.split(/[\\/]/).pop() };
      update();
      library.list();
      const href = URL.createObjectURL(new Blob([written.text], { type: "application/json" }));
      return h("p.saved", { role: "status" }, "Saved. Scripts take it as ", h("code", `--edit ${quoted(written.path)}`), " ", h("a", { href, download: saved.name }, "Download"), warnings(written.warnings));
    });
  }

  return {
    element: h("",
      h("section.panel.mine", h("h2", "Your edit"), list, cost,
        h("form.ask", { onsubmit: onSubmit(() => save(name.value, false)) }, field("Name", name, ".half"), h("button", "Save edit")), stale, outcome),
      comparison.element, library.element),
    update,
    forget(file) {
      if (saved?.name !== file) return;
      saved = null;
      fill(outcome);
      update();
    },
    show() {
      update();
      comparison.show();
      library.list();
    },
  };
}

// The same prompt and seed, without and with the visitor's edit. The address says what is compared.

const COMPARED = ["prompt", "chat", "history", "length", "temperature", "seed"];
const comparing = (asked) => (asked.prompt ? JSON.stringify(Object.fromEntries(COMPARED.map((key) => [key, asked[key]]))) : "");

function comparePanel() {
  const settings = samplingInputs(), chat = h("input", { type: "checkbox", onchange: () => settings.suggest(chat.checked) });
  const inputs = { prompt: h("textarea", { rows: 1, required: true, placeholder: "A prompt that invites the behaviour", name: "prompt" }), ...settings.inputs };
  const [before, after] = [0, 1].map(() => h(".line.prose")), notes = h("p.hint"), earlier = h("p.muted");
  const stale = h("p.warning", { role: "status", hidden: true }, "Out of date: your edit has changed since this comparison.");
  let stop, mark = null, shown;

  function asked() {
    const now = { ...question(), ...parsed(address.compare, {}) };
    return { ...now, history: Array.from(now.history ?? [], String) };
  }

  function update() {
    stale.hidden = mark === null || mark === editMark();
    after.classList.toggle("stale", !stale.hidden);
  }

  function show() {
    const now = asked(), key = `${address.compare} ${comparing(now)}`;
    if (key === shown && stale.hidden) return;
    stop?.abort();
    [shown, stop, mark, chat.checked] = [key, new AbortController(), address.compare ? editMark() : null, now.chat];
    for (const name in inputs) inputs[name].value = now[name];
    settings.suggest(now.chat);
    fill(earlier, now.chat && now.history.length > 0 && `In a chat, this follows the ${counted(now.history.length, "turn")} in Trace.`);
    fill(notes);
    update();
    for (const [side, operations] of [[before, () => []], [after, editOperations]]) {
      if (!address.compare) fill(side, empty("Compare to see it here.")).removeAttribute("aria-busy");
      else writeInto(side, () => ({ ...generating(now), operations: operations() }), stop.signal).then((found) => fill(notes, warnings(found)));
    }
  }

  function submit() {
    const values = Object.fromEntries(Object.entries(inputs).map(([key, input]) => [key, input.value]));
    shown = null;
    go({ compare: comparing({ ...asked(), ...values, chat: chat.checked }) });
  }

  const form = h("form.ask", { onsubmit: onSubmit(submit) }, field("Prompt", inputs.prompt, ".wide"), settings.fields, h("label.check", chat, "Chat"), h("button.primary", "Compare"));
  const sides = h(".columns.compared", h("", h("h3", "Unedited"), before), h("", h("h3", "Edited"), after));
  return { element: h("section.panel", h("h2", "Compare at the same seed"), form, earlier, stale, sides, notes), show, update };
}

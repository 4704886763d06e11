// The same prompt and seed, without and with the visitor's edit.

function comparePanel() {
  const settings = samplingInputs(), chat = h("input", { type: "checkbox", onchange: () => settings.suggest(chat.checked) });
  const inputs = { prompt: h("textarea", { rows: 1, required: true, placeholder: "A prompt that invites the behaviour", name: "prompt" }), ...settings.inputs };
  const [before, after] = [0, 1].map(() => h(".line.prose", empty("Compare to see it here."))), notes = h("p.hint"), earlier = h("p.muted");
  const stale = h("p.warning", { role: "status", hidden: true }, "Out of date: your edit has changed since this comparison.");
  let stop, compared = null, followed, history = [];

  async function write(element, operations, signal) {
    const values = Object.fromEntries(Object.entries(inputs).map(([key, input]) => [key, input.value]));
    fill(element, waiting("Generating…")).setAttribute("aria-busy", true);
    try {
      for await (const part of generated({ ...generating({ ...values, history, chat: chat.checked }), operations: operations() }, signal)) {
        if (!part.context) element.append(plain(part.text));
        else fill(element, !part.chat && h("span.muted", plain(part.prompt)));
        if (part.notes) fill(notes, warnings(part.notes));
      }
    } catch (error) {
      if (signal.aborted) return;
      fill(element, failure(error));
    }
    element.removeAttribute("aria-busy");
  }

  function update() {
    stale.hidden = compared === null || compared === editMark();
    after.classList.toggle("stale", !stale.hidden);
  }

  function run() {
    if (!inputs.prompt.value) return inputs.prompt.focus();
    stop?.abort();
    [stop, compared] = [new AbortController(), editMark()];
    update();
    write(before, () => [], stop.signal);
    write(after, editOperations, stop.signal);
  }

  // It takes up each new question from Trace.
  function follow() {
    const now = question(), key = JSON.stringify([now.chat, now.history, Object.keys(inputs).map((name) => now[name])]);
    if (key === followed) return;
    for (const name in inputs) inputs[name].value = now[name];
    [followed, chat.checked, history] = [key, now.chat, now.history];
    settings.suggest(now.chat);
    fill(earlier, now.chat && history.length > 0 && `In a chat, this follows the ${counted(history.length, "turn")} in Trace.`);
  }

  const form = h("form.ask", { onsubmit: onSubmit(run) }, field("Prompt", inputs.prompt, ".wide"), settings.fields, h("label.check", chat, "Chat"), h("button.primary", "Compare"));
  const sides = h(".columns.compared", h("", h("h3", "Unedited"), before), h("", h("h3", "Edited"), after));
  return { element: h("section.panel", h("h2", "Compare at the same seed"), form, earlier, stale, sides, notes), run, update, follow };
}

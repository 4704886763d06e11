// Generate, pick tokens, and see their logit and their sources.

const PROTOTYPES_SHOWN = 8;

function logitView(logit, text, isSpan) {
  const rest = logit.prototypes.slice(PROTOTYPES_SHOWN);
  const rows = [
    ...logit.prototypes.slice(0, PROTOTYPES_SHOWN).map((one) => [prototypeLink(one), one.contribution, ""]),
    ...(rest.length ? [[h("span.muted", `${rest.length} more prototypes`), rest.reduce((sum, one) => sum + one.contribution, 0), ""]] : []),
    [h("span.muted", "baseline"), logit.baseline, ".neutral"],
    [h("span.muted", "residual"), logit.residual, ".neutral"],
  ];
  const values = rows.map((row) => row[1]);
  const least = Math.min(0, ...values), range = Math.max(0, ...values) - least || 1;
  const bar = (value, kind) => h(`i${kind || (value < 0 ? ".against" : "")}`, {
    style: { "margin-left": percent((Math.min(value, 0) - least) / range), width: percent(Math.abs(value) / range) },
  });
  const leading = logit.prototypes.filter((one) => one.contribution > 0).slice(0, PROTOTYPES_SHOWN);
  return [
    h("h2", "Why ", chip(text.length > 40 ? `${text.slice(0, 40)}…` : text)),
    h(".figures",
      h("p", h("b", signed(logit.logit)), isSpan ? "logits, summed" : "logit"),
      h("p", h("b", chance(logit.probability)), "probability"),
      h("p", h("b", chance(logit.prototype_probability)), "without residual"),
      logit.edit !== 0 && h("p", h("b", signed(logit.edit)), "from the edit")),
    logit.not_carried.length > 0 && h("p.hint", h("span.warning",
      "The prototypes do not carry ", logit.not_carried.slice(0, 8).map(chip), logit.not_carried.length > 8 ? " and more" : "",
      ": less than half of the probability is left without the residual.")),
    h("table.bars", h("tbody", rows.map(([name, value, kind]) =>
      h("tr", h("th", { scope: "row" }, name), h("td.bar", bar(value, kind)), h("td.number", signed(value)))))),
    !bundle && leading.length > 0 && h(".actions", editButtons(leading, `these ${leading.length}`), h("a", { href: "#map" }, "See on the map")),
  ];
}

function traceView() {
  const line = h(".line.prose", { role: "group", "aria-label": "Tokens: arrows move, and Shift extends" });
  const hint = h("p.hint"), panels = h(".panels");
  let text = { tokens: [] }, anchor = 0, focus = 0, by = "passage", name = state.run.fields[0], stop;
  const span = () => [Math.min(anchor, focus), Math.max(anchor, focus) + 1];
  const tokens = () => [...line.querySelectorAll(".token")];

  function paint(from, to) {
    [anchor, focus] = [from, to];
    const [start, end] = span();
    tokens().forEach((token, at) => {
      token.setAttribute("aria-pressed", start <= at && at < end);
      token.tabIndex = at === focus ? 0 : -1;
    });
  }

  function select(from, to) {
    paint(from, to);
    const [start, end] = span();
    const body = { context: text.context, tokens: text.tokens.map((token) => token.id), span: span(), field: name, operations: text.operations };
    const words = text.tokens.slice(start, end).map((token) => token.text).join("");
    loadInto(panels, "Tracing…", () => (bundle ? bundle.traces[`${start}:${end}`] : ask("trace", body)), (trace) => {
      if (!trace) return empty("This page has each token, and the whole. Press Escape for the whole.");
      [state.lit, state.litText] = [trace.logit?.prototypes ?? [], words];
      const results = h("", resultView(trace.by[by] ?? Object.values(trace.by)[0]));
      const fields = h("select", { "aria-label": "Field to total by", onchange() { [name, by] = [fields.value, "field"]; select(anchor, focus); } },
        state.run.fields.map((one) => h("option", { selected: one === name }, one)));
      const kinds = { passage: "Passages", document: "Documents", field: `By ${name}` };
      const picker = trace.logit && h(".actions", choices("Total by", kinds, by, (kind) => fill(results, resultView(trace.by[(by = kind)]))), !bundle && fields);
      return [
        trace.logit && h("section.panel.why", logitView(trace.logit, words, end - start > 1)),
        h("section.panel.sources", h(".top", h("h2", "Where it comes from"), picker), results),
      ];
    });
  }

  function addToken(token) {
    const at = text.tokens.push(token) - 1;
    // A span, since a button would not wrap with the text around it.
    line.append(h("span.token", {
      role: "button",
      tabIndex: -1,
      onpointerdown(event) { line.isDragging = true; paint(event.shiftKey ? anchor : at, at); },
      onpointerenter: () => line.isDragging && paint(anchor, at),
      onclick: (event) => event.detail === 0 && select(at, at),
    }, plain(token.text).replace(/\n/g, "↵\n")));
  }

  addEventListener("pointerup", () => {
    if (line.isDragging) select(anchor, focus);
    line.isDragging = false;
  });
  line.onkeydown = (event) => {
    const last = text.tokens.length - 1;
    const to = { ArrowLeft: focus - 1, ArrowRight: focus + 1, Home: 0, End: last, Enter: focus, " ": focus, Escape: last }[event.key];
    if (to === undefined || to < 0 || to > last) return;
    event.preventDefault();
    select(event.key === "Escape" ? 0 : event.shiftKey ? anchor : to, to);
    tokens()[to].focus();
  };

  function begin(head) {
    text = { ...head, tokens: [] };
    fill(line, h("span.muted", plain(head.prompt)));
  }

  function explainPicking(notes = []) {
    const how = bundle ? "Click a token, or use the arrow keys. " : "Click a token, or drag over several. Arrow keys move, and Shift extends. ";
    fill(hint, how, button("Select all", () => select(0, text.tokens.length - 1), ".link"), notes.map((note) => h("span.warning", note)));
  }

  if (bundle) {
    begin(bundle);
    bundle.tokens.forEach(addToken);
    if (bundle.run.name) explainPicking();
    else line.inert = true;
    select(0, text.tokens.length - 1);
    return { element: h("", h("section.panel", line, hint), panels) };
  }

  const prompt = h("textarea", { rows: 1, required: true, placeholder: "The Nile flows north through", name: "prompt" });
  const completion = h("input", { placeholder: "Left to the model", name: "completion" });
  const length = numberInput(24, 1, 512, 1), temperature = numberInput(0.8, 0, 5, "any"), seed = numberInput(0, 0, 1e15, 1);
  const edited = h("input", { type: "checkbox" }), editedField = h("label.check", edited, "With my edit");

  async function generate() {
    stop?.abort();
    const mine = (stop = new AbortController());
    const operations = edited.checked ? operationsToSend() : [];
    const body = { prompt: prompt.value, completion: completion.value || null, max_new_tokens: +length.value, temperature: +temperature.value, seed: +seed.value, operations };
    panels.ticket = null;
    panels.removeAttribute("aria-busy");
    fill(panels);
    fill(hint);
    fill(line, waiting("Generating…"));
    try {
      for await (const part of generated(body, mine.signal)) part.context ? begin({ ...part, operations }) : addToken(part);
      if (!text.tokens.length) return fill(hint, "The model ended the document here. Try another seed.");
      explainPicking(text.notes);
      if (!panels.ticket) select(0, 0);
    } catch (error) {
      if (!mine.signal.aborted) fill(line, failure(error));
    }
  }

  const form = h("form.ask", { onsubmit: onSubmit(generate) },
    field("Prompt", prompt, ".wide"), field("Completion", completion, ".half"),
    field("Tokens", length), field("Temperature", temperature), field("Seed", seed),
    editedField, h("button.primary", "Generate"));
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  fill(line, empty("Write the start of a sentence. Then pick a token to see why the model wrote it."));
  return {
    element: h("", h("section.panel", form, line, hint), panels),
    prompt,
    show() { editedField.hidden = !state.operations.length; },
  };
}

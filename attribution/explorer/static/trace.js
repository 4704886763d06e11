// Ask or chat, pick tokens of the answer, and see their logit and their sources.

const turnView = (content, isUser) => h(`p.turn.prose${isUser ? ".user" : ""}`, plain(content));

// A completion as words to pick. Tokens that share a character are picked together, as one piece.
function tokenLine(onpick) {
  const element = h(".line.prose", { role: "group", "aria-label": "Tokens: arrows move, and Shift extends" });
  let pieces = [], anchor = 0, focus = 0, isDragging = false;
  const span = () => [pieces[Math.min(anchor, focus)].start, pieces[Math.max(anchor, focus)].end];

  function paint(from, to) {
    [anchor, focus] = [from, to];
    pieces.forEach((piece, at) => {
      piece.element.setAttribute("aria-pressed", Math.min(from, to) <= at && at <= Math.max(from, to));
      piece.element.tabIndex = at === to ? 0 : -1;
    });
  }

  function pick(from, to, isStep) {
    paint(from, to);
    onpick(span(), isStep);
  }

  function add(token) {
    if (!pieces.at(-1)?.isOpen) {
      const at = pieces.length, start = pieces.at(-1)?.end ?? 0;
      // A span, since a button would not wrap with the text around it.
      pieces.push({ start, end: start, text: "", element: element.appendChild(h("span.token", {
        role: "button",
        tabIndex: -1,
        onpointerdown(event) { isDragging = true; paint(event.shiftKey ? anchor : at, at); },
        onpointerenter: () => isDragging && paint(anchor, at),
        onclick: (event) => event.detail === 0 && pick(at, at, true),
      })) });
    }
    const piece = pieces.at(-1);
    Object.assign(piece, { end: piece.end + 1, text: piece.text + token.text, isOpen: token.unfinished });
    fill(piece.element, plain(piece.text).replace(/\n/g, "↵\n"), piece.isOpen && "\ufffd");
  }

  addEventListener("pointerup", () => {
    if (isDragging) pick(anchor, focus, true);
    isDragging = false;
  });
  element.onkeydown = (event) => {
    const last = pieces.length - 1;
    const to = { ArrowLeft: focus - 1, ArrowRight: focus + 1, Home: 0, End: last, Enter: focus, " ": focus, Escape: last }[event.key];
    if (to === undefined || to < 0 || to > last) return;
    event.preventDefault();
    pick(event.key === "Escape" ? 0 : event.shiftKey ? anchor : to, to, false);
    pieces[to].element.focus();
  };
  return {
    element,
    add,
    clear(...content) { pieces = []; fill(element, content); },
    textOf: ([start, end]) => pieces.filter((piece) => start <= piece.start && piece.end <= end).map((piece) => piece.text).join(""),
    select([start = 0, end = 1], isStep = false) {
      const holding = (token) => Math.max(0, pieces.findLastIndex((piece) => piece.start <= token));
      if (pieces.length) pick(holding(start), holding(end - 1), isStep);
    },
  };
}

// `command` gives the one that repeats what is shown.
function sourcesPanel(trace, retrace, command) {
  const results = h(""), name = address.field || state.run.fields[0];
  const show = () => fill(results, resultView(Object.hasOwn(trace.by, address.by) ? trace.by[address.by] : trace.by.passage, trace.labels),
    command && h("details.command", h("summary", "The same as a command"), h("code", command())));
  const fields = h("select", { "aria-label": "Field to total by", onchange() { writeAddress({ field: fields.value, by: "field" }); retrace(); } },
    state.run.fields.map((one) => h("option", { selected: one === name }, one)));
  const kinds = { passage: "Passages", document: "Documents", field: `By ${name}` };
  const picker = trace.by.document && h(".actions", choices("Total by", kinds, address.by, (by) => { writeAddress({ by }); show(); }), !bundle && fields);
  return h("section.panel.sources", h(".top", h("h2", "Where it comes from"), picker), show());
}

// The completion with its panels. `begin` takes what the server sends first, and `add` each token.
function answerView() {
  const turns = h(""), hint = h("p.hint"), panels = h(".panels"), line = tokenLine(trace);
  let text = { tokens: [] }, parts = null, shown = "", gain = null;

  function trace(span, isStep) {
    writeAddress({ span: span.join(":") }, isStep);
    shown = [address.span, address.by, address.field].join();
    const words = line.textOf(span), field = address.field || state.run.fields[0];
    loadInto(panels, "Tracing…", () => (bundle ? bundle.traces[span.join(":")] : ask("trace", { ...text, span, field })), (found) => {
      if (!found) return empty("This page has each token, and the whole. Press Escape for the whole.");
      [state.lit, state.litText] = [found.logit?.prototypes ?? [], words];
      views.map?.light();
      if (found.gain) tickBlamed(found.gain, JSON.stringify([text, span]));
      gain = found.gain && gainPanel(found.gain);
      const edit = text.operations?.length > 0 ? " --edit YOUR-SAVED-EDIT.json" : "";
      const command = !bundle && (() => attributeCommand(line.textOf([0, Infinity]), span) + edit);
      const why = found.logit && h("section.panel.why", whyView(found.logit, words, span, parts));
      return [(gain || why) && h(".beside", gain?.element, why), sourcesPanel(found, () => trace(span), command)];
    });
  }

  function clear(history, ...content) {
    [text, shown, panels.ticket, state.lit, gain] = [{ tokens: [] }, "", null, [], null];
    panels.removeAttribute("aria-busy");
    for (const element of [panels, hint]) fill(element);
    fill(turns, history.map((content, at) => turnView(content, at % 2 === 0)));
    line.clear(content);
  }

  function begin({ context, own, chat, turns: said, prompt }, operations) {
    clear([], !said && h("span.muted", plain(prompt)));
    fill(turns, (said ?? []).map((turn) => turnView(turn.content ?? "", turn.role !== "assistant")));
    text = { context, own, chat, operations, tokens: [] };
    parts = null;
  }

  function finish(notes, ...more) {
    const how = bundle ? "Click a token, or use the arrow keys. " : "Click a token, or drag over several. Arrow keys move, and Shift extends. ";
    const whole = { ...text };
    let asked;
    if (!bundle) parts = () => { parts.isAsked = true; return (asked ??= ask("prompt-parts", whole)); };
    fill(hint, text.tokens.length === 0 ? "The model ended here. Try another seed. "
      : [how, button("Select all", () => line.select([0, Infinity], true), ".link")], more, warnings(notes));
  }

  return {
    elements: [turns, line.element, hint],
    panels,
    clear,
    begin,
    finish,
    update: () => gain?.update(),
    add(token) { text.tokens.push(token.id); line.add(token); },
    written: () => ({ tokens: text.tokens.join("."), text: line.textOf([0, Infinity]) }),
    // An answer is first traced as a whole, since no one token of it says much.
    select(isWhole = text.chat) {
      if (shown !== [address.span, address.by, address.field].join()) line.select(address.span ? numbersIn(address.span, ":") : [0, isWhole ? Infinity : 1]);
    },
  };
}

function savedTraceView() {
  const answer = answerView();
  answer.begin(bundle);
  bundle.tokens.forEach(answer.add);
  if (bundle.run.name) answer.finish([]);
  else answer.elements[1].inert = true;
  answer.select(true);
  return { element: h("", h("section.panel", answer.elements), answer.panels) };
}

const ASKED = ["prompt", "chat", "history", "completion", "length", "temperature", "seed", "edit", "tokens"];

function traceView() {
  if (bundle) return savedTraceView();
  const answer = answerView(), settings = samplingInputs();
  const inputs = {
    prompt: h("textarea", { rows: 1, required: true, name: "prompt" }),
    completion: h("input", { placeholder: "Left to the model", name: "completion" }),
    ...settings.inputs,
  };
  const chat = h("input", { type: "checkbox", onchange: suggest }), edited = h("input", { type: "checkbox" });
  const editedField = h("label.check", edited, "With my edit");
  const asked = () => JSON.stringify(ASKED.map((key) => address[key]));
  let shown, stop, said = null;

  function suggest() {
    inputs.prompt.placeholder = chat.checked ? "Ask the model" : "The Nile flows north through";
    settings.suggest(chat.checked);
  }

  function newChat() {
    go({ history: "", prompt: "", completion: "", tokens: "", span: "", compare: "" });
    inputs.prompt.focus();
  }

  async function generate() {
    stop?.abort();
    const { signal } = (stop = new AbortController()), now = question(), history = now.chat ? now.history : [];
    const again = now.chat && (history.length > 0 || now.prompt) && button("New chat", newChat, ".link");
    said = null;
    if (!now.prompt) return answer.clear(history, empty(now.chat ? ["Write a message. Then pick part of the answer to see where it comes from. ", again]
      : "Write the start of a sentence. Then pick a token to see why the model wrote it."));
    answer.clear(history, waiting("Generating…"));
    try {
      const hasEdit = now.edit === editMark(), operations = now.edit && hasEdit ? editOperations() : [], notes = [];
      if (now.edit && !hasEdit) notes.push("This was written with another edit than the one in this tab. It is traced with none.");
      const given = now.completion ? { completion: now.completion } : now.tokens && { tokens: numbersIn(now.tokens, ".") };
      for await (const part of generated({ ...generating(now), ...given, operations }, signal)) {
        if (part.context) answer.begin(part, operations);
        else answer.add(part);
        notes.push(...part.notes ?? []);
      }
      const { tokens, text } = answer.written();
      if (!now.completion) {
        writeAddress({ tokens });
        await asItsText({ ...generating(now), completion: text, operations }, signal);
      }
      [shown, said] = [asked(), text.trim()];
      answer.finish(notes, again);
      answer.select();
    } catch (error) {
      if (!signal.aborted) answer.clear(history, failure(error));
    }
  }

  // A sample may spell its text with other tokens than the tokenizer does. Commands are given text,
  // so that is what is traced.
  async function asItsText(body, signal) {
    if (!body.completion.trim()) return;
    const [head, ...tokens] = await Array.fromAsync(generated(body, signal));
    if (tokens.map((token) => token.id).join(".") === answer.written().tokens) return;
    answer.begin(head, body.operations);
    tokens.forEach(answer.add);
  }

  // In a chat, a new message goes on with the conversation. The same one asks again.
  function submit() {
    const values = Object.fromEntries(Object.entries(inputs).map(([key, input]) => [key, input.value]));
    const now = question();
    if (chat.checked && now.chat && said && values.prompt !== now.prompt) {
      values.history = JSON.stringify([...now.history, now.prompt, said]);
      if (values.completion === now.completion) values.completion = "";
    }
    shown = null;
    go({ ...values, compare: "", chat: chat.checked ? "yes" : "no", edit: edited.checked && state.edit.length ? editMark() : "", tokens: "", span: "" });
  }

  const form = h("form.ask", { onsubmit: onSubmit(submit) },
    field("Prompt", inputs.prompt, ".wide"), field("Completion", inputs.completion, ".half"), settings.fields,
    h("label.check", chat, "Chat"), editedField, h("button.primary", "Generate"));
  inputs.prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  return {
    element: h("", h("section.panel", form, answer.elements), answer.panels),
    update: answer.update,
    show() {
      editedField.hidden = !state.edit.length;
      if (shown === asked()) return answer.select();
      shown = asked();
      for (const key in inputs) inputs[key].value = address[key];
      [chat.checked, edited.checked] = [question().chat, address.edit !== ""];
      suggest();
      generate();
    },
  };
}

// With the defaults of `prism generate`, so that a seed gives the script's sample.
function samplingInputs() {
  const inputs = { length: numberInput("", 1, 512, 1), temperature: numberInput(0.8, 0, 5, "any"), seed: numberInput(0, 0, 1e15, 1) };
  inputs.length.required = false;
  return {
    inputs,
    fields: [field("Tokens", inputs.length), field("Temperature", inputs.temperature), field("Seed", inputs.seed)],
    suggest(isChat) { inputs.length.placeholder = state.run.new_tokens[isChat ? "chat" : "text"]; },
  };
}

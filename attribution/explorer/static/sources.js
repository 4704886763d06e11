// Passages, totals and whole documents.

function documentLink(name, found) {
  if (bundle) return h("b", h("bdi", plain(name)));
  return button(h("bdi", plain(name)), () => openDocument(name, found), ".link");
}

function openDocument(title, { place, start = 0, marks = [] }) {
  const dialog = document.querySelector("dialog");
  const body = h(".document", { tabIndex: 0 });
  fill(dialog, h("b.name", plain(title)), button("Close", () => dialog.close(), ".close"), body).showModal();
  dialog.onclick = (event) => event.target === dialog && dialog.close();
  loadInto(body, "Opening the document…", () => ask(`documents/${place.join("/")}?around=${start}`), (found) => {
    const shifted = marks.map((mark) => mark.map((at) => at + start - found.start));
    const facts = Object.entries({ id: found.id, origin: found.origin, ...found.metadata })
      .filter(([name]) => name !== "title")
      .map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
    const isPart = Array.from(found.text).length < found.length;
    return [
      h("p.muted", plain(facts.join(" · ")), isPart && ` · part of ${count(found.length)} characters`),
      h("p.prose", marked(found.text, shifted, readable)),
    ];
  }).then(() => body.querySelector("mark")?.scrollIntoView({ block: "center" }));
}

function passage(found, heading, aside, labels = {}) {
  const link = (one) => h("span.through", prototypeLink({ id: one.id, label: labels[one.id] }), h("span.muted", "at ", chip(one.tokens[0].trim() || one.tokens[0])));
  return h("li.passage", h(".heading", heading, aside), h("p.prose", marked(found.text, found.marks)),
    found.score > 0 && !state.run.has_memory && found.prototypes.length > 0 && h("p.links", h("span.muted", "through"), found.prototypes.map(link)));
}

function contextItem(context, hasCosine = false) {
  const facts = [!context.trained && "evidence", hasCosine && `cosine ${context.cosine.toFixed(2)}`];
  return passage(context, documentLink(context.title ?? context.document, context), h("span.muted", facts.filter(Boolean).join(" · ")));
}

function sourceList(sources, by, labels) {
  const largest = Math.abs(sources[0].score);
  return h("ol.passages", sources.map((source) => {
    const link = documentLink(source.title ?? source.document, source);
    const isField = by !== "passage" && by !== "document";
    const { place, document: id, title, text, marks, start } = source;
    const heading = h("span",
      !bundle && !isField && tickBox({ place, id, title, text, marks, start }),
      isField ? [h("b", h("bdi", plain(source.id))), h("span.muted", " best in "), link] : link,
      source.verbatim_tokens > 0 && h("span.badge.alarm", `${source.verbatim_tokens} tokens verbatim`),
      source.declared && h("span.badge", { title: "Trained on, by the user's word" }, "declared"),
      source.trained && source.with_loss && source.marks.some(([start, end]) => start < end && !source.with_loss.some(([first, last]) => start < last && first < end))
        && h("span.badge", { title: "The model read this part, and had no loss on it" }, "matched in a prompt"),
      source.copies.length > 0 && h("span.badge", { title: source.copies.join(", ") }, `${source.copies.length + 1} copies`));
    const meter = h("span.meter", h(source.score < 0 ? "i.against" : "i", { style: { width: percent(Math.abs(source.score) / largest) } }));
    return passage(source, heading, h("span.share", { title: `score ${source.score.toPrecision(3)}` }, meter, source.nats === null ? percent(source.share) : signed(source.nats)), labels);
  }));
}

function resultView(result, labels) {
  const opposing = (name, sources) => sources.length > 0 && h("details", h("summary", name), sourceList(sources, result.by, labels));
  const verbatim = result.verbatim.map((match) =>
    passage(match, documentLink(match.title ?? match.document, match), h("span.badge.alarm", `${match.tokens} tokens`, !match.trained && ", evidence")));
  const indexed = result.indexed_share === null ? "" : ` The index holds ${percent(result.indexed_share)} of the training tokens.`;
  return [
    h("p.hint", warnings(result.notes)),
    result.sources.length + result.evidence.length === 0 && empty("The index holds no text that supports this."),
    verbatim.length > 0 && [h("h3", "Verbatim matches"), h("ol.passages", verbatim)],
    result.sources.length > 0 && [h("h3", "Training text that made it likelier"), sourceList(result.sources, result.by, labels)],
    opposing("Training text that made it less likely", result.opposing),
    result.evidence.length > 0 && [h("h3", "Evidence for it", h("span.muted", " · not known to be trained on")), sourceList(result.evidence, result.by, labels)],
    opposing("Evidence against it", result.opposing_evidence),
    h("p.notes", `${result.meaning}${indexed}`),
  ];
}

// Searching the bank, and one prototype's card.

const authorship = (by) => (by === "words" ? "from its words" : by === "user" ? "corrected by a user" : `model-labelled (${by.slice(7)})`);

function labelForm(card, onsaved) {
  const label = h("input", { value: card.label, required: true, maxLength: 80, name: "label" });
  const category = h("input", { value: card.category, required: true, maxLength: 80 }), problem = h("");
  const save = () => ask(`prototypes/${card.id}/label`, { label: label.value, category: category.value }, "PUT")
    .then(onsaved, (error) => fill(problem, failure(error)));
  return h("details", h("summary", "Correct the label"),
    h("form.ask", { onsubmit: onSubmit(save) }, field("Label", label, ".half"), field("Category", category, ".half"), h("button", "Save label")), problem);
}

function cardView(card, onsaved) {
  const shares = (rows) => h("ul.rows", rows.map((row) =>
    h("li", row.place ? documentLink(row.name, row) : h("bdi", plain(row.name)), h("span.muted", percent(row.share)))));
  const contexts = (found) => (found.length ? h("ol.passages", found.map(contextItem)) : empty("No indexed token is nearest to this prototype."));
  return [
    h(".top", h("h2", h("span.id", card.id), h("bdi", plain(card.label))), !bundle && h(".actions", editButtons([card], ""))),
    h("p.muted", h("span.badge", plain(card.category)), " ", plain(authorship(card.by))),
    h(".figures",
      h("p", h("b", count(card.size)), "tokens nearest"),
      h("p", h("b", percent(card.share)), "of the index"),
      h("p", h("b", percent(card.mean_weight)), "mean weight")),
    h("dl",
      h("dt", "Raises"), h("dd", card.signature.map(chip)),
      h("dt", "Came next"), h("dd", card.next_tokens.map(([token, times]) => h("span", chip(token), h("small.muted", count(times))))),
      h("dt", "Words nearby"), h("dd", plain(card.topics.join(", ")))),
    !bundle && labelForm(card, onsaved),
    h(".columns",
      h("", h("h3", "Nearest contexts"), contexts(card.contexts)),
      h("", h("h3", "Typical contexts"), contexts(card.typical)),
      h("", h("h3", "Documents"), shares(card.documents), h("h3", "Origins"), shares(card.origins)),
      h("", h("h3", "Related prototypes"), h("ul.rows", card.related.map((one) => h("li", prototypeLink(one), h("span.muted", one.cosine.toFixed(2))))))),
  ];
}

function cardsView() {
  const card = h("section.panel.card", { tabIndex: -1 }), found = h("");
  const words = h("input", { type: "search", placeholder: "river", "aria-label": "Search the prototypes" });
  const hints = { word: "river", meaning: "water and boats", example: "The choir sang a hymn in the cathedral." };
  let mode = "word";

  const search = () => loadInto(found, "Searching…", () => ask(`prototypes?${new URLSearchParams({ text: words.value, mode })}`), (all) =>
    all.length === 0 ? empty("Nothing found. Try other words, or search by meaning.") : [
      words.value.trim() ? h(".actions", editButtons(all.slice(0, 10), `top ${Math.min(10, all.length)}`)) : h("h3", "Most used"),
      h("ul.rows", all.map((one) => h("li", prototypeLink(one), h("span.muted", count(one.size))))),
    ]);

  function open(id) {
    loadInto(card, "Opening the card…", () => (bundle ? bundle.cards[id] : ask(`prototypes/${id}`)), (answer) =>
      !answer ? empty("This page does not have that card.") : cardView(answer, () => { toast("Label saved"); open(id); search(); }));
  }

  const finder = h("section.panel.finder",
    h("form", { onsubmit: onSubmit(search) }, h(".actions", words, h("button", "Search")),
      choices("Search by", { word: "Word", meaning: "Meaning", example: "Example text" }, mode, (chosen) => { words.placeholder = hints[(mode = chosen)]; search(); })),
    found);
  fill(card, empty("Choose a prototype to see its card."));
  if (!bundle) search();
  return {
    element: bundle ? h("", h("p", h("a", { href: "#trace" }, "← Back to the trace")), card) : h(".split", finder, card),
    show(id) {
      if (!/^\d+$/.test(id ?? "")) return;
      open(id);
      card.focus();
    },
  };
}

// Searching the bank, and one prototype's card.

const authorship = (by) => (by === "words" ? "from its words" : by === "user" ? "corrected by a user" : `model-labelled (${by.slice(7)})`);

function labelForm(card, onsaved) {
  const label = h("input", { value: card.label, required: true, maxLength: 80, name: "label" });
  const category = h("input", { value: card.category, required: true, maxLength: 80 }), problem = h("");
  // Only what was changed here is sent, since the rest may have been corrected elsewhere.
  const changed = (input, was) => (input.value === was ? undefined : input.value);
  const save = () => ask(`prototypes/${card.id}/label`, { label: changed(label, card.label), category: changed(category, card.category) }, "PUT")
    .then(onsaved, (error) => fill(problem, failure(error)));
  return h("details", h("summary", "Correct the label"),
    h("form.ask", { onsubmit: onSubmit(save) }, field("Label", label, ".half"), field("Category", category, ".half"), h("button", "Save label")), problem);
}

const sunk = (one) => (one.size === 0 ? "empty" : one.same_as !== null && `like ${one.same_as}`);
const prototypeRows = (all, aside) => h("ul.rows", all.map((one) => h("li", prototypeLink(one), h("span.muted", [sunk(one), aside(one)].filter(Boolean).join(" · ")))));

// `nearest` asks for its nearest contexts, which come later than the rest: the model must run.
function cardView(card, nearest, onsaved) {
  const shares = (rows) => h("ul.rows", rows.map((row) =>
    h("li", row.place ? documentLink(row.name, row) : h("bdi", plain(row.name)), h("span.muted", percent(row.share)))));
  const withShares = (pairs) => pairs.map(([text, share]) => h("span", chip(text), h("small.muted", wholePercent(share))));
  const row = (name, parts) => parts.length > 0 && [h("dt", name), h("dd", parts)];
  const contexts = (found, hasCosine) => h("ol.passages", found.map((context) => contextItem(context, hasCosine)));
  const closest = h(".nearest");
  if (card.size > 0) loadInto(closest, "Reading its nearest contexts…", nearest, (found) =>
    (found.contexts.length ? contexts(found.contexts, true) : empty("This page has them only for its leading cards.")));
  return [
    h(".top", h("h2", h("span.id", card.id), h("bdi", plain(card.label))), !bundle && h(".actions", editButtons([card], ""))),
    h("p.muted", h("span.badge", plain(card.category)), " ", plain(authorship(card.by)), card.same_as !== null && ` · prototype ${card.same_as} has the same label`),
    h(".figures",
      h("p", h("b", count(card.size)), "tokens nearest"),
      h("p", h("b", percent(card.share)), "of the index"),
      h("p", h("b", percent(card.mean_weight)), "mean weight")),
    h("dl",
      row("Came next", withShares(card.words)),
      row("Came before", withShares(card.phrases)),
      row("Words nearby", card.topics.map(chip)),
      // Part of a character is spelled as its bytes, which tell a reader nothing.
      row("Raises the tokens", card.signature.filter((token) => !/\\x[89a-f]/.test(token)).map(chip))),
    !bundle && labelForm(card, onsaved),
    card.size === 0 && empty("No indexed token is nearest to this prototype. It acts only beside others."),
    h(".columns",
      card.size > 0 && [
        h("", h("h3", "Nearest contexts"), closest),
        h("", h("h3", "Typical contexts"), contexts(card.typical, false)),
        h("", h("h3", "Documents"), shares(card.documents), h("h3", "Origins"), shares(card.origins)),
      ],
      h("", h("h3", "Related prototypes"), prototypeRows(card.related, (one) => one.cosine.toFixed(2)))),
  ];
}

function finderPanel() {
  const found = h(""), modes = h(""), words = h("input", { type: "search", "aria-label": "Search the prototypes" });
  const hints = { word: "river", meaning: "water and boats", example: "The choir sang a hymn in the cathedral." };
  let shown;
  const submit = (changes) => { shown = null; go({ search: words.value, ...changes }); };

  function search() {
    const { search: text, mode } = address;
    if (shown === `${mode} ${text}`) return;
    [shown, words.value, words.placeholder] = [`${mode} ${text}`, text, hints[mode] ?? ""];
    if (!modes.contains(document.activeElement)) fill(modes, choices("Search by", { word: "Word", meaning: "Meaning", example: "Example text" }, mode, (chosen) => submit({ mode: chosen })));
    loadInto(found, "Searching…", () => ask(`prototypes?${new URLSearchParams({ text, mode })}`), (all) =>
      all.length === 0 ? empty("Nothing found. Try other words, or search by meaning.") : [
        text.trim() ? h(".actions", editButtons(all.slice(0, 10), `top ${Math.min(10, all.length)}`)) : h("h3", "Most used"),
        prototypeRows(all, (one) => one.size > 0 && count(one.size)),
      ]);
  }

  return { element: h("section.panel.finder", h("form", { onsubmit: onSubmit(submit) }, h(".actions", words, h("button", "Search")), modes), found), search };
}

function cardsView() {
  const card = h("section.panel.card", { tabIndex: -1 }), finder = !bundle && finderPanel();
  let shown;

  async function open(id) {
    if (id === "") return fill(card, empty("Choose a prototype to see its card."));
    const read = (query) => (bundle ? bundle.cards[id] : ask(`prototypes/${id}${query}`));
    const onsaved = async () => {
      toast(`The label of prototype ${id} is saved.`);
      await readLabels();
      if (address.prototype === id) open(id);
    };
    await loadInto(card, "Opening the card…", () => read("?contexts=0"), (answer) =>
      (answer ? cardView(answer, () => read(""), onsaved) : empty("This page does not have that card.")));
  }

  return {
    element: bundle ? h("", h("p", h("a", { href: "#trace" }, "← Back to the trace")), card) : h(".split", card, finder.element),
    show() {
      if (finder) finder.search();
      if (shown === address.prototype && !card.querySelector(".error")) return;
      open((shown = address.prototype));
      if (shown) card.focus({ preventScroll: true });
      scrollTo(0, 0);
    },
  };
}

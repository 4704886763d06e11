// Why the model wrote some tokens: their logit in parts, and what they rest on in the prompt.

const PROTOTYPES_SHOWN = 8;
const wholePercent = (share) => `${Math.round(100 * share)}%`;

function logitBars(logit) {
  const rest = logit.prototypes.slice(PROTOTYPES_SHOWN);
  const rows = [
    ...logit.prototypes.slice(0, PROTOTYPES_SHOWN).map((one) => [prototypeLink(one), one.contribution, ""]),
    ...(rest.length ? [[h("span.muted", `${rest.length} more prototypes`), sum(rest.map((one) => one.contribution)), ""]] : []),
    [h("span.muted", "baseline"), logit.baseline, ".neutral"],
    [h("span.muted", "residual"), logit.residual, ".neutral"],
  ];
  const values = rows.map((row) => row[1]);
  const least = Math.min(0, ...values), range = Math.max(0, ...values) - least || 1;
  const bar = (value, kind) => h(`i${kind || (value < 0 ? ".against" : "")}`, {
    style: { "margin-left": percent((Math.min(value, 0) - least) / range), width: percent(Math.abs(value) / range) },
  });
  return h("table.bars", h("tbody", rows.map(([name, value, kind]) =>
    h("tr", h("th", { scope: "row" }, name), h("td.bar", bar(value, kind)), h("td.number", signed(value))))));
}

function promptParts({ parts }, [start, end]) {
  const falls = parts.map((part) => sum(part.falls.slice(start, end))), most = Math.max(1, ...falls);
  // Part of a character has no text, and shows in the part that finishes it.
  parts.slice(0, -1).forEach((part, at) => { if (!part.text) falls[at + 1] = Math.max(falls[at], falls[at + 1]); });
  if (parts.length === 0) return empty("The prompt has no text to delete.");
  return [
    h("p.prose.parts", parts.map((part, at) => h("span", {
      title: `Without this, the log-probability falls by ${falls[at].toFixed(2)}`, style: { "--weight": percent(Math.max(0, falls[at]) / most) },
    }, oneLine(part.text)))),
    h("p.hint", "Darker parts matter more. Each was deleted in turn."),
  ];
}

// `parts` asks the server what the completion rests on, and remembers the answer.
function whyView(logit, text, span, parts) {
  const isSpan = span[1] - span[0] > 1, shown = logit.prototypes.slice(0, PROTOTYPES_SHOWN), rests = h("");
  const figure = (value, name, title = "") => h("p", { title }, h("b", value), name);
  const each = isSpan ? ", as a mean over the tokens" : "";
  const showParts = () => loadInto(rests, "Deleting each part of the prompt…", parts, (found) => promptParts(found, span));
  if (parts?.isAsked) showParts();
  else if (parts) fill(rests, button("Which words of the prompt?", showParts, ".link"));
  return [
    h("h2", "Why ", chip(text.length > 40 ? `${text.slice(0, 40)}…` : text)),
    h(".figures",
      figure(signed(logit.logit), isSpan ? "logits, summed" : "logit"),
      figure(chance(logit.probability), "probability"),
      figure(wholePercent(logit.from_prompt), "from the prompt", `The share of the probability that goes if the prompt is deleted${each}`),
      figure(wholePercent(logit.carried), "carried by prototypes", `The share of the probability that is left without the residual${each}`),
      logit.edit !== 0 && figure(signed(logit.edit), "from the edit")),
    rests,
    logit.not_carried.length > 0 && h("p.hint", h("span.warning",
      "The prototypes do not carry ", [...new Set(logit.not_carried)].slice(0, 8).map(chip), new Set(logit.not_carried).size > 8 && " and more",
      ": less than half of the probability is left without the residual.")),
    logitBars(logit),
    !bundle && shown.length > 0 && h(".actions", editButtons(shown, `these ${shown.length}`), h("a", { href: "#map" }, "See on the map")),
  ];
}

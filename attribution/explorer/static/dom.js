// Elements are built from nodes and text alone. No string is ever read as markup.

function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  const isSettings = rest[0]?.constructor === Object;
  for (const [name, value] of Object.entries(isSettings ? rest.shift() : {})) {
    if (name === "style") for (const key in value) element.style.setProperty(key, value[key]);
    else if (/^(aria-|data-|role$)/.test(name)) element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, ...rest);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const sentence = (text) => text[0].toUpperCase() + text.slice(1);
const percent = (share) => `${(100 * share).toFixed(Math.abs(share) < 0.001 ? 3 : 1)}%`;
const signed = (number) => `${number < 0 ? "−" : "+"}${Math.abs(number).toFixed(2)}`;
// For a number that the user may copy: never rounded to nothing.
const exact = (number) => (Math.abs(number) >= 0.1 || number === 0 ? signed(number) : `${number < 0 ? "−" : "+"}${+Math.abs(number).toPrecision(3)}`);
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const chance = (p) => (p >= 0.001 ? percent(p) : p.toExponential(0));
// Marks that reorder a line would let a document rewrite what stands around it.
const plain = (text) => text.replace(/[\u202a-\u202e\u2066-\u2069]/g, "\ufffd");
// A template's control tokens become the breaks that they stand for.
const readable = (text) => (state.run.controls ?? []).reduce((rest, token) => rest.replaceAll(token, "\n"), plain(text)).replace(/\n{3,}/g, "\n\n");
const oneLine = (text) => readable(text).replace(/\n+/g, " ↵ ");
const recordText = (text) => oneLine(text).replace(/^ ↵ | ↵ $/g, "");

// The server counts characters, where JavaScript's strings count halves of some.
function marked(text, marks, show = oneLine) {
  const characters = Array.from(text);
  const piece = (start, end) => show(characters.slice(start, end).join(""));
  const parts = [];
  let at = 0;
  for (let [start, end] of marks) {
    if (characters[start] === " " && end > start + 1) start += 1;
    parts.push(piece(at, start), h("mark", piece(start, end) || "∎"));
    at = end;
  }
  parts.push(piece(at));
  return parts.with(0, parts[0].replace(/^ ↵ /, ""));
}

const button = (text, onclick, kind = "") => h(`button${kind}`, { type: "button", onclick }, text);
const field = (name, input, kind = "") => h(`label.field${kind}`, h("span", name), input);
const empty = (text) => h("p.empty", text);
const waiting = (text) => h("p.waiting", { role: "status" }, text);
const failure = (error) => h("p.error", { role: "alert" }, plain(sentence(error.message)));
const chip = (token) => h("code", plain(token).replace(/\n/g, "↵").replace(/^ /, "␣"));
const numberInput = (value, min, max, step) => h("input", { type: "number", value, min, max, step, required: true });
const onSubmit = (work) => (event) => { event.preventDefault(); work(); };

function choices(name, options, chosen, onchange) {
  const buttons = Object.entries(options).map(([value, text]) =>
    h("button", {
      type: "button",
      "aria-pressed": value === chosen,
      onclick(event) {
        for (const other of buttons) other.setAttribute("aria-pressed", other === event.currentTarget);
        onchange(value);
      },
    }, text));
  return h(".choices", { role: "group", "aria-label": name }, buttons);
}

// Shows a loading state, then the result or the error. A slow answer never replaces a later one.
async function loadInto(element, text, request, render) {
  const ticket = (element.ticket = {});
  if (element.querySelector(".loaded")) element.setAttribute("aria-busy", true);
  else fill(element, waiting(text));
  let content;
  try {
    const answer = await request();
    if (element.ticket === ticket) content = h(".loaded", render(answer));
  } catch (error) {
    content = failure(error);
  }
  if (element.ticket !== ticket) return;
  element.removeAttribute("aria-busy");
  fill(element, content);
}

// Each message has a line of its own. It gives a function that replaces the text, and starts its clock.
function toast(text, isLasting = false) {
  const line = document.querySelector("#toast").appendChild(h("span"));
  const say = (said) => setTimeout(() => line.remove(), Math.max(3500, 80 * fill(line, said).textContent.length));
  if (isLasting) fill(line, text);
  else say(text);
  return say;
}

// What is above an element may grow or shrink, and the element must stay under the pointer.
function inPlace(element, change) {
  const top = element.getBoundingClientRect().top;
  change();
  if (element.isConnected) scrollBy(0, element.getBoundingClientRect().top - top);
}

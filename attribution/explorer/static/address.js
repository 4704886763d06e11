// Where the visitor is lives in the address, so a reload, Back and a pasted link restore it.
// Their edit and their ticks are too large for that, and live in the tab's own storage.

const UNSET = {
  prompt: "", chat: "", history: "", completion: "", length: "", temperature: "0.8", seed: "0", edit: "", tokens: "",
  span: "", by: "passage", field: "", search: "", mode: "word", place: "", category: "", scan: "", compare: "",
};
const address = {};

function readAddress() {
  const [, view, prototype = "", query] = (bundle ? "" : location.hash).match(/^#?(\w*)(?:\/(\d+))?(?:\?(.*))?/);
  const given = new URLSearchParams(query);
  for (const key in UNSET) address[key] = given.get(key) ?? UNSET[key];
  Object.assign(address, { view, prototype });
}

// A step is something that Back undoes.
function writeAddress(changes, isStep = false) {
  Object.assign(address, changes);
  const query = new URLSearchParams(Object.keys(UNSET).filter((key) => address[key] !== UNSET[key]).map((key) => [key, address[key]]));
  const hash = `#${address.view || "trace"}${address.prototype && `/${address.prototype}`}${query.size ? `?${query}` : ""}`;
  if (!bundle && hash !== location.hash) history[isStep ? "pushState" : "replaceState"](null, "", hash);
}

function go(changes) {
  writeAddress(changes, true);
  showView();
}

function parsed(text, otherwise) {
  try {
    return JSON.parse(text) ?? otherwise;
  } catch {
    return otherwise;
  }
}

const numbersIn = (text, separator) => text.split(separator).filter(Boolean).map(Number).filter(Number.isFinite);

// The question in the address. Anyone can write a link, so nothing in it is taken on trust.
function question() {
  const history = Array.from(parsed(address.history, []), String);
  return { ...address, history, chat: address.chat ? address.chat === "yes" : state.run.is_chat };
}

function recall() {
  try {
    Object.assign(state, JSON.parse(sessionStorage.getItem(state.run.model)));
  } catch {
    toast("This browser allows the page no storage, so a reload will lose your edit.");
  }
}

// Call it after each change to the state. Every view that shows some of it is brought in line.
function remember() {
  showTabs();
  for (const box of document.querySelectorAll("[data-record]")) box.checked = box.dataset.record in state.ticked;
  for (const view of Object.values(views)) view.update?.();
  try {
    sessionStorage.setItem(state.run.model, JSON.stringify({ edit: state.edit, ticked: state.ticked, blamedFor: state.blamedFor, receipt: state.receipt }));
  } catch {
    toast("This edit is too large to survive a reload. Save it.");
    sessionStorage.removeItem(state.run.model);
  }
}

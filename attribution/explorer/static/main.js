// Views are made on first visit and then kept. Each one's `show` brings it in line with the address,
// and its `update` with the state.

const VIEWS = {
  trace: ["Trace", traceView], records: ["Records", recordsView], cards: ["Prototypes", cardsView],
  map: ["Map", mapView], edit: ["Edit", editView],
};
const views = {};
// A memory has no bank at its head to show or edit.
const offered = () => (state.run.has_memory ? ["trace", "records"] : Object.keys(VIEWS));
const currentView = () => (offered().includes(address.view) ? address.view : "trace");

function showTabs() {
  if (bundle) return;
  const nav = document.querySelector("nav"), counts = { edit: state.edit.length, records: Object.keys(state.ticked).length };
  if (!nav.children.length) fill(nav, offered().map((name) => h("a", { href: `#${name}` })));
  offered().forEach((name, at) => {
    const tab = fill(nav.children[at], VIEWS[name][0], counts[name] > 0 && h("span.badge", counts[name]));
    tab.setAttribute("aria-current", name === currentView() && "page");
  });
}

function showView() {
  const name = currentView();
  // The map shows the traced token's prototypes, also when a link leads straight to it.
  for (const one of name === "map" ? ["trace", name] : [name]) {
    if (!views[one]) document.querySelector("main").append((views[one] = VIEWS[one][1]()).element);
    for (const other in views) views[other].element.hidden = other !== name;
    views[one].show?.();
  }
  showTabs();
}

// A link names only a view or a card, and the rest of the address stays. In a notebook's frame,
// following it would load the notebook into the frame.
function follow(event) {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const [view, prototype = address.prototype] = link.getAttribute("href").slice(1).split("/");
  go({ view, prototype });
}

async function start() {
  // The cookie has taken the token's place, and a link that is passed on must not hold it.
  if (!bundle) history.replaceState(null, "", location.pathname + location.hash);
  const main = fill(document.querySelector("main"), waiting("Opening the run…"));
  try {
    state.run ??= await ask("run");
    if (!bundle && !state.run.has_memory) await readLabels();
  } catch (error) {
    return fill(main, failure(error));
  }
  fill(main);
  const { name, prototypes, indexed_tokens } = state.run;
  fill(document.querySelector("#run-facts"), name && [h("b", name), ` · ${count(prototypes)} prototypes · ${count(indexed_tokens)} tokens indexed`]);
  const arrive = () => { readAddress(); showView(); };
  if (!bundle) recall();
  addEventListener("popstate", arrive);
  addEventListener("click", follow);
  for (const kind of ["pointerdown", "keydown"]) addEventListener(kind, (event) => { state.lastTouch = event.timeStamp; }, true);
  arrive();
}

start();

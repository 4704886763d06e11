// Views are made on first visit and then kept, so that going back finds things as they were.

const MAKERS = { trace: traceView, cards: cardsView, map: mapView, edit: editView };
const views = {};
let route = bundle ? "" : location.hash.slice(1);

function currentView() {
  const name = route.split("/")[0];
  return Object.hasOwn(MAKERS, name) ? name : "trace";
}

function showTabs() {
  if (bundle) return;
  const names = { trace: "Trace", cards: "Prototypes", map: "Map", edit: "Edit" }, nav = document.querySelector("nav");
  if (!nav.children.length) fill(nav, Object.keys(names).map((name) => h("a", { href: `#${name}` })));
  Object.entries(names).forEach(([name, text], at) => {
    const tab = fill(nav.children[at], text, name === "edit" && state.operations.length > 0 && h("span.badge", state.operations.length));
    tab.setAttribute("aria-current", name === currentView() && "page");
  });
}

function showView(to = route) {
  route = to;
  const name = currentView();
  if (!views[name]) document.querySelector("main").append((views[name] = MAKERS[name]()).element);
  for (const other in views) views[other].element.hidden = other !== name;
  views[name].show?.(route.split("/")[1]);
  showTabs();
}

async function start() {
  const main = fill(document.querySelector("main"), waiting("Opening the run…"));
  try {
    state.run ??= await ask("run");
  } catch (error) {
    return fill(main, failure(error));
  }
  fill(main);
  const { name, prototypes, indexed_tokens } = state.run;
  fill(document.querySelector("#run-facts"), name && [h("b", name), ` · ${count(prototypes)} prototypes · ${count(indexed_tokens)} tokens indexed`]);
  addEventListener("hashchange", () => showView(location.hash.slice(1)));
  // In a notebook's frame, following a link would load the notebook into it.
  if (bundle) addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link) return;
    event.preventDefault();
    showView(link.getAttribute("href").slice(1));
  });
  showView();
}

start();

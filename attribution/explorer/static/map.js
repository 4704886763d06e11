// The bank on a canvas, which stays smooth with tens of thousands of points.

const categoryColour = (number) => `hsl(${(number * 137.5 + 215) % 360} ${[68, 50, 78][number % 3]}% ${[54, 44, 64][number % 3]}%)`;

const MOST_ZOOM = 60;
const litShown = () => state.lit.slice(0, 64);
const litRadius = (one) => 4 + 14 * Math.sqrt(Math.min(1, Math.abs(one.weight)));

function mapCanvas(bank) {
  const canvas = h("canvas", { tabIndex: 0, role: "img", "aria-label": "Map of the prototypes. Arrows move it, plus and minus zoom, and Enter opens the one in the middle." });
  const tip = h("p.tip"), members = bank.categories.map(() => []);
  bank.category.forEach((number, id) => members[number].push(id));
  const view = {}, within = (value, least = 0, most = 1) => Math.min(most, Math.max(least, value));
  let drag = null, isDue = false, noting;
  const scale = () => [0.92 * canvas.clientWidth * view.zoom, 0.92 * canvas.clientHeight * view.zoom];

  function placer() {
    const [across, down] = scale(), x = canvas.clientWidth / 2, y = canvas.clientHeight / 2;
    return (id) => [x + (bank.places[id][0] - view.x) * across, y + (bank.places[id][1] - view.y) * down];
  }

  function draw() {
    isDue = false;
    const width = Math.round(canvas.clientWidth * devicePixelRatio), height = Math.round(canvas.clientHeight * devicePixelRatio);
    if (canvas.width !== width || canvas.height !== height) [canvas.width, canvas.height] = [width, height];
    const pen = canvas.getContext("2d"), place = placer(), look = getComputedStyle(canvas);
    const size = Math.round(Math.min(9, Math.max(2, (0.3 * canvas.clientWidth) / Math.sqrt(bank.places.length)) * Math.sqrt(view.zoom)));
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
    members.forEach((ids, number) => {
      pen.fillStyle = categoryColour(number);
      pen.globalAlpha = view.category === null ? 0.7 : view.category === number ? 1 : 0.1;
      for (const id of ids) {
        const [x, y] = place(id);
        // On whole pixels, there are no edges to smooth.
        pen.fillRect((x - size / 2) | 0, (y - size / 2) | 0, size, size);
      }
    });
    Object.assign(pen, { globalAlpha: 1, strokeStyle: look.color, lineWidth: 1.5 });
    for (const one of litShown().reverse()) {
      pen.beginPath();
      pen.arc(...place(one.id), litRadius(one), 0, 2 * Math.PI);
      pen.fillStyle = categoryColour(bank.category[one.id]);
      pen.fill();
      pen.stroke();
    }
  }

  function redraw() {
    if (!isDue) requestAnimationFrame(draw);
    isDue = true;
  }

  function nearest(x, y, reach) {
    const place = placer();
    let best = null;
    for (let id = 0; id < bank.places.length; id++) {
      const [px, py] = place(id), distance = Math.hypot(px - x, py - y);
      if (distance < reach) [best, reach] = [id, distance];
    }
    // The first is drawn on top, and hides what lies under it.
    best = litShown().find((one) => Math.hypot(place(one.id)[0] - x, place(one.id)[1] - y) <= litRadius(one))?.id ?? best;
    fill(tip, best !== null && [h("span.id", best), plain(bank.labels[best]), h("span.muted", ` · ${plain(bank.categories[bank.category[best]])}`)]);
    return best;
  }

  function move(right, down, factor = 1, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
    const before = scale();
    view.zoom = within(view.zoom * factor, 1, MOST_ZOOM);
    const after = scale();
    view.x = within(view.x - right / after[0] + (x - canvas.clientWidth / 2) * (1 / before[0] - 1 / after[0]));
    view.y = within(view.y - down / after[1] + (y - canvas.clientHeight / 2) * (1 / before[1] - 1 / after[1]));
    redraw();
    // Browsers limit how often the address may change.
    clearTimeout(noting);
    noting = setTimeout(notePlace, 100);
  }

  function notePlace() {
    clearTimeout(noting);
    writeAddress({ place: [view.x, view.y, view.zoom].map((value) => +value.toFixed(4)).join("_") });
  }

  function follow() {
    const [x = 0.5, y = 0.5, zoom = 1] = numbersIn(address.place, "_"), category = bank.categories.indexOf(address.category);
    Object.assign(view, { x: within(x), y: within(y), zoom: within(zoom, 1, MOST_ZOOM), category: category < 0 ? null : category });
    redraw();
  }

  function open(id) {
    notePlace();
    if (id !== null) go({ view: "cards", prototype: String(id) });
  }

  canvas.onwheel = (event) => { event.preventDefault(); move(0, 0, Math.exp(-event.deltaY / 400), event.offsetX, event.offsetY); };
  canvas.onpointerdown = (event) => { drag = 0; canvas.setPointerCapture(event.pointerId); };
  canvas.onpointermove = (event) => {
    if (drag === null) return nearest(event.offsetX, event.offsetY, 12);
    drag += Math.hypot(event.movementX, event.movementY);
    move(event.movementX, event.movementY);
  };
  canvas.onpointerup = (event) => { if (drag < 4) open(nearest(event.offsetX, event.offsetY, 12)); drag = null; };
  canvas.onkeydown = (event) => {
    const step = { ArrowLeft: [40, 0], ArrowRight: [-40, 0], ArrowUp: [0, 40], ArrowDown: [0, -40], "+": [0, 0, 1.4], "=": [0, 0, 1.4], "-": [0, 0, 0.7], Enter: [0, 0] }[event.key];
    if (!step) return;
    event.preventDefault();
    move(...step);
    const middle = nearest(canvas.clientWidth / 2, canvas.clientHeight / 2, Infinity);
    if (event.key === "Enter") open(middle);
  };
  new ResizeObserver(redraw).observe(canvas);
  return { element: h("section.panel.map", canvas, tip), members, follow, redraw };
}

function mapPanels(bank) {
  const map = mapCanvas(bank), actions = h(".actions"), lit = h("");
  const legend = bank.categories.map((name, number) => h("button.legend", {
    type: "button",
    onclick() { writeAddress({ category: address.category === name ? "" : name }); follow(); },
  }, h("i", { style: { background: categoryColour(number) } }), h("bdi", plain(name)), h("span.muted", count(map.members[number].length))));

  function follow() {
    const chosen = bank.categories.indexOf(address.category), ids = map.members[chosen];
    legend.forEach((one, number) => one.setAttribute("aria-pressed", number === chosen));
    fill(actions, ids && editButtons(ids.map((id) => ({ id, label: bank.labels[id] })), `all ${count(ids.length)}`));
    map.follow();
  }

  function light() {
    fill(lit, state.lit.length === 0 ? h("p.muted", "Trace a token, and its prototypes light up here.") : [
      h("h3", "Lit for ", chip(state.litText.slice(0, 24))),
      h("ul.rows", state.lit.slice(0, 5).map((one) => h("li", prototypeLink(one), h("span.muted", signed(one.contribution))))),
    ]);
    map.redraw();
  }

  follow();
  light();
  // The map comes first, so that the keyboard reaches it before the many categories.
  return { element: h(".split", map.element, h("section.panel.finder", lit, h("h3", "Categories"), actions, legend)), light };
}

function mapView() {
  const element = h("");
  let panels;
  return {
    element,
    light: () => panels?.light(),
    show: () => loadInto(element, "Laying out the map. The first time, a large bank takes a minute or two…", () => ask("map"), (bank) => (panels = mapPanels(bank)).element),
  };
}

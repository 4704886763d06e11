// A saved page has its answers in `bundle`, and no server.

const bundle = JSON.parse(document.querySelector("#bundle")?.textContent ?? "null");
const state = { run: bundle?.run, operations: [], lit: [], litText: "" };

async function send(path, body, method = "POST", signal = undefined) {
  const settings = body && { method, signal, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const reply = await fetch(`api/${path}`, settings).catch(() => {
    throw new Error("the explorer does not answer. Check that prism explore is still running.");
  });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({}));
  throw new Error(problem.error ?? `the explorer failed (status ${reply.status}). See its terminal.`);
}

const ask = async (...request) => (await send(...request)).json();

async function* generated(body, signal) {
  const reader = (await send("generate", body, "POST", signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function prototypeLink(prototype) {
  const parts = [h("span.id", prototype.id), h("bdi", plain(prototype.label))];
  if (bundle && !bundle.cards[prototype.id]) return h("span.prototype", parts);
  return h("a.prototype", { href: `#cards/${prototype.id}`, title: prototype.label }, parts);
}

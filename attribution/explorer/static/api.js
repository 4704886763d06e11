// Talking to the server. A saved page has its answers in `bundle`, and no server.

const bundle = JSON.parse(document.querySelector("#bundle")?.textContent ?? "null");
// `labels` are the server's, and no view keeps its own. The last four survive a reload.
const state = { run: bundle?.run, lit: [], litText: "", labels: [], edit: [], ticked: {}, blamedFor: "", receipt: null };

const CONTROLS = {
  prompt: "Prompt", completion: "Completion", max_new_tokens: "Tokens", temperature: "Temperature",
  seed: "Seed", chat: "Chat", remove: "Share to remove", most_damage: "Most damage", name: "Name",
};
const FIELD = /the field "(\w+)"/g;

// The server names its requests' fields. A remedy that this page has no control for is left out.
function inPageTerms(message) {
  const isUsable = (sentence) => [...sentence.matchAll(FIELD)].every(([, name]) => Object.hasOwn(CONTROLS, name));
  return message.split(/(?<=\.) /).filter((sentence, at) => at === 0 || isUsable(sentence)).join(" ")
    .replace(/^\w+(?=: )/, (name) => (Object.hasOwn(CONTROLS, name) ? `“${CONTROLS[name]}”` : name))
    .replace(FIELD, (_, name) => `“${Object.hasOwn(CONTROLS, name) ? CONTROLS[name] : name.replaceAll("_", " ")}”`);
}

const warnings = (notes) => notes.map((note) => h("span.warning", plain(inPageTerms(note))));

async function send(path, body, method = "POST", signal = undefined) {
  const settings = body && { method, signal, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const reply = await fetch(`api/${path}`, settings).catch(() => {
    throw new Error("the explorer does not answer. Check that prism explore is still running.");
  });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(inPageTerms(problem.error ?? `the explorer failed (status ${reply.status}). See its terminal.`)), problem);
}

const ask = async (...request) => (await send(...request)).json();

async function* generated(body, signal) {
  const reader = (await send("generate", body, "POST", signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      signal.throwIfAborted();
      yield JSON.parse(line);
    }
  }
}

// What `generate` takes. `history` has the earlier turns' texts, the user's first.
function generating({ prompt, chat, history, length, temperature, seed }) {
  const messages = [...(chat ? history : []), prompt].map((content, at) => ({ role: at % 2 ? "assistant" : "user", content }));
  const max_new_tokens = +length || state.run.new_tokens[chat ? "chat" : "text"];
  return { prompt: chat ? messages : prompt, max_new_tokens, temperature: +temperature, seed: +seed };
}

function prototypeLink({ id, label = "" }) {
  label = state.labels[id] ?? label;
  const parts = [h("span.id", id), h("bdi", plain(label))];
  if (bundle && !bundle.cards[id]) return h("span.prototype", parts);
  return h("a.prototype", { href: `#cards/${id}`, title: label, "data-prototype": id }, parts);
}

async function readLabels() {
  const before = state.labels;
  state.labels = await ask("labels");
  for (const link of document.querySelectorAll("[data-prototype]")) {
    const id = +link.dataset.prototype;
    if (before[id] !== state.labels[id]) link.replaceWith(prototypeLink({ id }));
  }
}

// It writes a completion into an element as it comes, and gives the notes.
async function writeInto(element, body, signal) {
  const notes = [];
  fill(element, waiting("Generating…")).setAttribute("aria-busy", true);
  try {
    for await (const part of generated(body(), signal)) {
      if (!part.context) element.append(plain(part.text));
      else fill(element, !part.chat && h("span.muted", plain(part.prompt)));
      notes.push(...part.notes ?? []);
    }
  } catch (error) {
    if (signal.aborted) return [];
    fill(element, failure(error));
  }
  element.removeAttribute("aria-busy");
  return notes;
}

// The command that gives the sources which Trace shows. A conversation needs a file.
function attributeCommand(completion, [start, end]) {
  const now = question(), { prompt } = generating(now), by = address.by === "field" ? address.field || state.run.fields[0] : address.by;
  const asked = !now.chat ? [`--prompt=${prompt}`] : prompt.length === 1 ? ["--chat", `--prompt=${now.prompt}`] : null;
  const words = ["prism", "attribute", state.run.path, ...asked ?? [], `--completion=${completion}`, `--span-tokens=${start}:${end}`, `--by=${by}`, "--top=8"];
  const command = words.map(quoted).join(" ");
  return asked ? command : `chat="$(mktemp -d)/chat.json" && printf %s ${quoted(JSON.stringify({ messages: prompt }))} > "$chat" && ${command} --messages "$chat"`;
}

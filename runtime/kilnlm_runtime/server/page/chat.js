// One conversation, through the server's /api/chat. The browser keeps it, and keeps the key for this tab only.

import { forgetImages, imageUrl, keepImage, thumbnail } from "./images.js";
import { element, markdown } from "./markdown.js";

const [model, clear, log, problem, composer, text, send, lock, key] =
  "model clear log problem composer text send lock key".split(" ").map((id) => document.getElementById(id));
const [tray, attach, files] = ["tray", "attach", "files"].map((id) => document.getElementById(id));
const STORED = "kilnlm.chat";

let messages = [];
let attached = []; // the keys of the next message's images
let running = null; // the AbortController of the answer that is coming

async function call(route, options = {}) {
  for (;;) {
    // A header holds bytes, and the server reads them as UTF-8.
    const bytes = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("kilnlm.key") ?? ""));
    const response = await fetch(route, { ...options, headers: { "X-Api-Key": bytes } });
    if (response.ok) return response;
    if (response.status !== 401 || !(await askForKey())) throw new Error((await response.json()).error);
  }
}

async function askForKey() {
  key.value = "";
  lock.showModal();
  await new Promise((resolve) => (lock.onclose = resolve));
  sessionStorage.setItem("kilnlm.key", key.value.trim());
  return key.value !== "";
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function save() {
  try {
    localStorage.setItem(STORED, JSON.stringify({ model: model.value, messages, attached }));
  } catch {
    unstored();
  }
}

function unstored() {
  problem.textContent = "The browser cannot store this conversation, so a reload would lose it.";
}

function setAttached(keys) {
  attached = keys;
  const buttons = keys.map((key) => {
    const button = element("button", thumbnail(key), "×");
    button.ariaLabel = button.title = "Remove this image";
    button.onclick = () => {
      setAttached(attached.filter((other) => other !== key));
      forgetImages([key]);
      save();
      text.focus();
    };
    return button;
  });
  tray.replaceChildren(...buttons);
}

async function attachFiles(chosen) {
  problem.textContent = "";
  for (const file of [...chosen]) {
    try {
      const key = await keepImage(file, unstored);
      setAttached([...attached, key]);
    } catch {
      problem.textContent = `${file.name} is not an image that this browser can read.`;
    }
  }
  save();
}

// Shows a message, and returns a function that shows it again as it grows.
function show(message) {
  const thinking = element("div"), body = element("div"), note = element("small");
  const fold = element("details", element("summary", "Reasoning"), thinking);
  const images = element("div", ...(message.images ?? []).map(thumbnail));
  const article = log.appendChild(element("article", fold, images, body, note));
  images.className = "images";
  article.className = message.role;
  const update = () => {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    fold.hidden = !message.thinking;
    thinking.textContent = message.thinking ?? "";
    note.textContent = message.note ?? "";
    const nodes = message.role === "user" ? [new Text(message.content)] : markdown(message.content);
    // Blocks that are finished stay, with any selection or focus in them.
    nodes.forEach((node, at) => {
      const old = body.childNodes[at];
      if (!old) body.append(node);
      else if (!old.isEqualNode(node)) old.replaceWith(node);
    });
    while (body.childNodes[nodes.length]) body.lastChild.remove();
    if (following) log.scrollTop = log.scrollHeight;
  };
  update();
  log.scrollTop = log.scrollHeight;
  return update;
}

function showAll() {
  log.replaceChildren();
  messages.forEach(show);
}

async function asSent({ note, images = [], ...message }) {
  const urls = (await Promise.all(images.map(imageUrl))).filter(Boolean);
  return urls.length ? { ...message, images: urls.map((url) => url.split(",")[1]) } : message;
}

async function answer(content, images) {
  const turns = messages, question = { role: "user", content, images };
  const reply = { role: "assistant", content: "", thinking: "", note: "…" };
  const history = [...turns, question].map(asSent);
  turns.push(question, reply);
  show(question);
  const update = show(reply);
  try {
    const body = JSON.stringify({ model: model.value, messages: await Promise.all(history) });
    for await (const chunk of chunks(await call("api/chat", { method: "POST", body, signal: running.signal }))) {
      if (chunk.error) throw new Error(chunk.error);
      reply.content += chunk.message.content;
      reply.thinking += chunk.message.thinking ?? "";
      if (chunk.done) reply.note = summary(chunk);
      update();
    }
  } catch (error) {
    reply.note = "Stopped";
    if (error.name !== "AbortError") problem.textContent = error.message;
    update();
    if (!reply.content && !reply.thinking && turns === messages) { // the question can be sent again
      turns.splice(-2);
      text.value ||= content;
      setAttached([...images, ...attached]);
      showAll();
    }
  }
}

function summary({ model, eval_count: count, eval_duration: nanoseconds, done_reason: reason }) {
  const rate = count > 1 && `${((1e9 * count) / nanoseconds).toFixed(1)} tokens/s`;
  return [model, `${count} tokens`, rate, reason === "length" && "cut short"].filter(Boolean).join(" · ");
}

composer.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = text.value, images = attached;
  if (!content.trim() && !images.length) return;
  setAttached([]);
  running = new AbortController();
  [text.value, problem.textContent, send.textContent, log.ariaBusy] = ["", "", "Stop", "true"];
  await answer(content, images);
  [running, send.textContent, log.ariaBusy] = [null, "Send", "false"];
  save();
};

text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!running) composer.requestSubmit();
};
attach.onclick = () => files.click();
files.onchange = async () => {
  await attachFiles(files.files);
  files.value = "";
  text.focus();
};
// Text that is copied from an office program comes with a picture of itself.
document.onpaste = ({ clipboardData: data }) => data.types.includes("text/plain") || attachFiles(data.files);
document.ondragover = (event) => !event.dataTransfer.types.includes("Files");
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attachFiles(event.dataTransfer.files);
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
clear.onclick = () => {
  running?.abort();
  forgetImages(messages.flatMap((message) => message.images ?? []));
  [messages, problem.textContent] = [[], ""];
  showAll();
  save();
  text.focus();
};
model.onchange = save;
onpagehide = () => running && save();

try {
  const stored = JSON.parse(localStorage.getItem(STORED));
  messages = stored?.messages ?? [];
  setAttached(stored?.attached ?? []);
  showAll();
  const { models } = await (await call("api/tags")).json();
  model.append(...models.map(({ name }) => new Option(name, name, false, name === stored?.model)));
} catch (error) {
  problem.textContent = error.message;
}

// Polls the server, and keeps the page up with its answers.

import { chosenModel, dataUrl } from "./choice.js";
import { backupBanners, backupsCard, copiesBanners, copiesCard, roleOf } from "./copies.js";
import { el, name } from "./dom.js";
import { duration } from "./format.js";
import { modelCard, modelList } from "./models.js";
import { patch } from "./patch.js";
import { banners, partsCard, serverCard, shardsCard } from "./server.js";

const POLL_MILLISECONDS = 1000;
const TIMEOUT_MILLISECONDS = 5000;
// With more models than this, the page starts with a list of them.
const FEW_MODELS = 3;

function modelsPart(server) {
  const { models } = server;
  const chosen = chosenModel();
  const missing = chosen !== "" && !server.silence && !models.some((each) => each.name === chosen);
  // The server sends only a summary of those beyond the first few.
  const detailed = models.filter((model) => model.history);
  const rest = models.length - detailed.length;
  return [
    missing && el("p.banner.warn", "There is no model named ", name(chosen), "."),
    models.length > FEW_MODELS && modelList(server),
    ...detailed.map((model) => modelCard(model, server)),
    models.length === 0 && el("p.card.empty", "There are no models."),
    rest > 0 && el("p.muted", `And ${rest} more, which are in the list above.`),
  ];
}

/**
 * `server` is an answer, and `server.silence` is its age in seconds if there has been no other
 * since. Returns whether some selected text has been left as it was.
 */
function draw(server) {
  const shard = server.shard_count > 1 && `shard ${server.shard} of ${server.shard_count}`;
  const durability = `${server.durability} durability`;
  const about = [server.version, shard, roleOf(server), durability, server.simd];
  setText("about", about.filter(Boolean).join(" · "));
  const serves = !server.standby;
  const leads = server.shard === 0;
  const warnings = [...banners(server), ...copiesBanners(server), ...backupBanners(server)];
  const age = `What follows is ${duration(server.silence)} old: the server has sent nothing since.`;
  const page = el(
    "div.stack",
    el("div.banners", server.silence ? el("p.banner.bad.age", age) : warnings),
    el(
      "div.columns",
      serves && server.shards.length > 0 && shardsCard(server),
      serves && !leads && partsCard(server),
      server.replication && copiesCard(server),
      serverCard(server),
      server.backup && backupsCard(server),
    ),
    serves && leads && modelsPart(server),
  );
  document.body.classList.toggle("stale", Boolean(server.silence));
  return patch(document.querySelector(".stack"), page);
}

function setText(id, text) {
  const element = document.getElementById(id);
  if (element.textContent !== text) element.textContent = text;
}

function showLink(tone, text) {
  document.getElementById("link").className = `badge ${tone}`;
  setText("link", text);
}

/** The `server`'s data, or else a `tone` and a `failure` that say why there is none. */
async function ask() {
  try {
    const response = await fetch(dataUrl(), { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
    if (response.status === 503) {
      return { tone: "warn", failure: "The server is recovering or stopping" };
    }
    if (!response.ok) return { tone: "bad", failure: `Refused with HTTP ${response.status}` };
    return { server: await response.json() };
  } catch {
    return { tone: "bad", failure: "The server does not answer" };
  }
}

/** Given the latest answer and its time, or null, returns the same for the next refresh. */
async function refresh(latest) {
  const { server, tone, failure } = await ask();
  if (server) {
    const held = draw(server);
    showLink("good", held ? "Live, but for the selected text" : "Live");
    return { server, time: Date.now() };
  }
  showLink(tone, failure);
  if (latest) draw({ ...latest.server, silence: Math.max(1, (Date.now() - latest.time) / 1000) });
  return latest;
}

/** Waits until the next refresh is due, or the reader chooses a model or comes back to the tab. */
async function pause() {
  const listening = new AbortController();
  await new Promise((resolve) => {
    setTimeout(resolve, POLL_MILLISECONDS);
    addEventListener("hashchange", resolve, { signal: listening.signal });
    document.addEventListener("visibilitychange", resolve, { signal: listening.signal });
  });
  listening.abort();
}

async function poll(latest) {
  try {
    if (!document.hidden) latest = await refresh(latest);
  } finally {
    pause().then(() => poll(latest));
  }
}

// The chosen model's card comes straight after the list.
addEventListener("hashchange", () => {
  const list = document.querySelector("details.list");
  list?.removeAttribute("open");
  list?.scrollIntoView();
});

poll(null);

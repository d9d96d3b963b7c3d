// Polls the server, and draws the page afresh from each answer.

import { badge, el, legend, meter, name, table } from "./dom.js";
import { bytes, count, duration, sum } from "./format.js";
import { modelCard } from "./models.js";

const POLL_MILLISECONDS = 1000;
const TIMEOUT_MILLISECONDS = 5000;

const words = (label) => label.replace("_", " ");
const card = (title, ...children) => el("section.card", el("h3", title), ...children);

function fullness(used, limit) {
  const tone = used > 0.9 * limit ? "warn" : "plain";
  return meter(used / limit, `${bytes(used)} of ${bytes(limit)}`, tone);
}

function warnings(server) {
  const texts = [
    server.storage_error && `Storage has failed, and needs a restart: ${server.storage_error}`,
    server.disk_free < server.disk_needed && "The disk is full. Delete checkpoints, or enlarge it.",
    server.writes_stalled && "RocksDB is holding writes back until it has compacted.",
  ];
  return texts.filter(Boolean).map((text) => el("p.banner", text));
}

function shardsCard(server) {
  const rows = server.shards.map((shard, index) => [
    index === 0 ? "0, lead" : String(index),
    name(shard.address),
    shard.problem ? [badge("bad", "down"), " ", shard.problem] : badge("good", "up"),
    shard.memory_limit > 0 ? fullness(shard.memory_reserved, shard.memory_limit) : "–",
    shard.memory_limit > 0 ? bytes(shard.disk_free) : "–",
  ]);
  return card("Shards", table(["Shard", "Address", "State", "Memory", "Free disk"], rows));
}

function serverCard(server) {
  const reserved = sum(server.memory.map((use) => use.bytes));
  const refused = Object.entries(server.refusals)
    .filter(([, times]) => times > 0)
    .map(([reason, times]) => `${count(times)} ${words(reason)}`);
  const uses = server.memory.map((use, index) => {
    const part = el(`span.series-${index}`);
    part.style.width = `${(100 * use.bytes) / server.memory_limit}%`;
    return part;
  });
  const total = `${bytes(reserved)} of ${bytes(server.memory_limit)}`;
  return card(
    "This server",
    el(
      "dl.facts",
      el("dt", "Memory"),
      el(
        "dd",
        el("span.meter", el("span.track", uses), el("span", total)),
        legend(server.memory.map((use) => `${words(use.purpose)} ${bytes(use.bytes)}`)),
      ),
      el("dt", "Disk"),
      el("dd", fullness(Math.max(0, server.disk_size - server.disk_free), server.disk_size)),
      el("dt", "Refused pushes"),
      el("dd", refused.join(", ") || "none"),
    ),
  );
}

function partsCard(server) {
  const rows = server.parts.map((part) => [
    name(part.model),
    part.votes > 0 ? count(part.step) : "–",
    part.votes > 0 ? duration(part.preparing / part.votes) : "–",
    bytes(part.memory),
  ]);
  return card(
    "Parts of models",
    el("p.muted", "Workers, losses and checkpoints are on the lead, ", name(server.lead), "."),
    table(["Model", "Latest vote", "Mean time to prepare", "Memory"], rows),
  );
}

function draw(server) {
  const role = server.shard_count > 1 ? `shard ${server.shard} of ${server.shard_count} · ` : "";
  document.getElementById("about").textContent =
    `${server.version} · ${role}${server.durability} durability · ${server.simd}`;
  const leads = server.shard === 0;
  const page = el(
    "div.stack",
    warnings(server),
    el(
      "div.columns",
      server.shards.length > 0 && shardsCard(server),
      !leads && partsCard(server),
      serverCard(server),
    ),
    server.models.map((model) => modelCard(model, server)),
    leads && server.models.length === 0 && el("p.card.empty", "There are no models."),
    server.omitted > 0 && el("p.muted", `And ${server.omitted} more: see stepwell status.`),
  );
  document.getElementById("main").replaceChildren(page);
}

function showLink(tone, text) {
  const link = document.getElementById("link");
  link.className = `badge ${tone}`;
  if (link.textContent !== text) link.textContent = text;
  document.body.classList.toggle("stale", tone !== "good");
}

async function refresh() {
  // Drawing would undo a selection that is about to be copied.
  if (getSelection().toString() !== "") return showLink("plain", "Paused while text is selected");
  // Without any user and password in the page's address, which fetch refuses.
  const url = new URL("status.json", location.origin + location.pathname);
  const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
  const response = await fetch(url, { signal }).catch(() => null);
  if (response === null) return showLink("bad", "The server does not answer");
  if (response.status === 503) return showLink("warn", "The server is recovering or stopping");
  if (!response.ok) return showLink("bad", `Refused with HTTP ${response.status}`);
  draw(await response.json());
  return showLink("good", "Live");
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MILLISECONDS);
  }
}

poll();

// What the page says of the servers: their warnings, shards, memory and disk.

import { badge, card, el, legend, meter, name, table } from "./dom.js";
import { bytes, count, duration, sum } from "./format.js";

const PURPOSES = { in_flight: "in flight, and RocksDB's caches" };

const words = (label) => label.replaceAll("_", " ");
const toneOf = (used, limit) => (used > 0.9 * limit ? "warn" : "plain");

/**
 * The disks that this server knows of, and whether each is `full`. The shards hold about equal
 * parts, so the lead's need stands for theirs.
 */
export function disks(server) {
  const disk = (subject, free) => ({ subject, free, full: free < server.disk_needed });
  const followers = server.shards.flatMap((shard, index) =>
    index > 0 && shard.memory_limit > 0 ? disk(`The disk of shard ${index}`, shard.disk_free) : [],
  );
  return [disk("The disk", server.disk_free), ...followers];
}

function diskBanner({ subject, free, full }, server) {
  // How many rows a push has is not known in advance, so there is a warning well before the end.
  if (free >= 2 * server.disk_needed) return null;
  const failing = server.durability === "journal" ? "Pushes are refused" : "Snapshots may fail";
  return el(
    `p.banner.${full ? "bad" : "warn"}`,
    `${subject} is ${full ? "full" : "nearly full"}: ${bytes(free)} free. `,
    `${failing} below about ${bytes(server.disk_needed)}. `,
    "Delete checkpoints or models, or enlarge the volume.",
  );
}

export function banners(server) {
  return [
    server.storage_error !== "" && el("p.banner.bad", `Storage has failed: ${server.storage_error}`),
    ...disks(server).map((disk) => diskBanner(disk, server)),
    server.writes_stalled &&
      el("p.banner.warn", "RocksDB is holding writes back until it has compacted."),
  ];
}

function shardState(shard, server) {
  if (server.silence) return badge("plain", "unknown");
  if (!shard.problem) return badge("good", "up");
  return badge("bad", shard.memory_limit > 0 ? "unusable" : "down");
}

export function shardsCard(server) {
  const rows = server.shards.map((shard, index) => {
    const { memory_reserved: used, memory_limit: limit } = shard;
    const memory = `${bytes(used)} of ${bytes(limit)}`;
    return [
      index === 0 ? "0,\u00a0lead" : String(index),
      name(shard.address),
      shardState(shard, server),
      limit > 0 ? meter(used / limit, memory, toneOf(used, limit)) : "–",
      limit > 0 ? bytes(shard.disk_free) : "–",
    ];
  });
  const problems = server.shards.map(
    ({ problem }, index) => problem !== "" && el("p.problem", `Shard ${index}: ${problem}`),
  );
  return card(
    "Shards",
    table(["Shard", "Address", "State", "Memory used", "Disk free"], rows),
    !server.silence && problems,
  );
}

export function serverCard(server) {
  const refused = Object.entries(server.refusals)
    .filter(([, times]) => times > 0)
    .map(([reason, times]) => `${count(times)} ${words(reason)}`);
  const uses = server.memory.map((use, index) => {
    const part = el(`span.series-${index}`);
    part.style.width = `${(100 * use.bytes) / server.memory_limit}%`;
    return part;
  });
  const purposes = server.memory.map(
    (use) => `${PURPOSES[use.purpose] ?? words(use.purpose)} ${bytes(use.bytes)}`,
  );
  const reserved = sum(server.memory.map((use) => use.bytes));
  const memory = `${bytes(reserved)} used of ${bytes(server.memory_limit)}`;
  const size = server.disk_size;
  const used = Math.max(0, size - server.disk_free);
  const disk = `${bytes(used)} used, ${bytes(server.disk_free)} free`;
  return card(
    "This server",
    el(
      "dl.facts",
      el("dt", "Memory"),
      el(
        "dd.memory",
        el("span.meter", el("span.track", uses), el("span", memory)),
        legend(purposes),
      ),
      el("dt", "Disk"),
      el("dd.disk", meter(used / size, disk, disks(server)[0].full ? "bad" : toneOf(used, size))),
      el("dt", "Refused pushes"),
      el("dd", refused.length > 0 ? `${refused.join(", ")}, since the server started` : "none"),
    ),
  );
}

export function partsCard(server) {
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

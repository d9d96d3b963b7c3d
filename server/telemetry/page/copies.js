// What the page says of the other copies of the data: standbys and backups.

import { badge, card, el, name, table } from "./dom.js";
import { bytes, count, counted, duration } from "./format.js";

const ROLES = {
  primary: { tone: "good", label: "primary" },
  in_sync: { tone: "good", label: "in sync" },
  catching_up: { tone: "warn", label: "catching up" },
};

/** The shards whose copies this server knows of: its own or, on the lead's primary, all. */
function groups(server) {
  const followers = server.standby ? [] : server.shards.slice(1);
  return [server, ...followers].flatMap(({ replication }, index) =>
    replication ? { ...replication, shard: server.shard + index } : [],
  );
}

const isShort = (group) => group.in_sync < group.min_copies;

/** Whether some shard serves nothing until more of its copies are in sync. */
export const shortOfCopies = (server) => groups(server).some(isShort);

/** For the heading. Null without an arbiter. */
export function roleOf({ replication, standby }) {
  return replication && `${standby ? "standby" : "primary"} in term ${count(replication.term)}`;
}

function shortageBanner(group, subject) {
  if (isShort(group)) {
    const copies = `${group.in_sync} of the ${group.min_copies} copies in sync that it needs`;
    return el("p.banner.bad", `${subject} has ${copies}, and serves nothing.`);
  }
  const alone = `${subject} has no standby in sync, so it cannot fail over.`;
  return group.in_sync < 2 && el("p.banner.warn", alone);
}

function mismatchBanner({ address, mismatches }) {
  const times = `'s state has differed from its primary's ${counted(mismatches, "time")}.`;
  return mismatches > 0 && el("p.banner.bad", name(address), times);
}

export function copiesBanners(server) {
  return groups(server).flatMap((group) => {
    const subject = server.shard_count > 1 ? `Shard ${group.shard}` : "This server";
    const behind = group.copies[0].role === "catching_up";
    return [
      !server.standby && shortageBanner(group, subject),
      behind && el("p.banner.warn", "This standby is not in sync, so it cannot take over."),
      ...group.copies.map(mismatchBanner),
    ];
  });
}

function copyRow(copy, hasFigures, server) {
  const { tone, label } = ROLES[copy.role] ?? { tone: "plain", label: copy.role };
  return [
    name(copy.address),
    server.silence ? badge("plain", "unknown") : badge(tone, label),
    hasFigures ? duration(copy.lag) : "–",
    hasFigures ? `${count(copy.mismatches)} of ${count(copy.comparisons)}` : "–",
  ];
}

function groupPart(group, server) {
  const rows = group.copies.map((copy, index) =>
    copyRow(copy, server.standby ? index === 0 : copy.role !== "primary", server),
  );
  const term = server.shard_count > 1 ? `Shard ${group.shard}, term` : "Term";
  return el(
    "div.copies",
    el("p.muted", `${term} ${count(group.term)}: ${group.in_sync} in sync`),
    table(["Copy", "Role", "Lag", "Hashes that differed"], rows),
    group.problem !== "" && !server.silence && el("p.problem", group.problem),
  );
}

export function copiesCard(server) {
  return card(
    "Copies",
    groups(server).map((group) => groupPart(group, server)),
    server.standby && el("p.muted", "Models are on the page of the lead's primary."),
  );
}

export function backupBanners({ backup }) {
  if (!backup) return [];
  const { problem, last } = backup;
  return [
    problem !== "" && el("p.banner.bad", `The latest backup failed. ${problem}`),
    last?.problem ? el("p.banner.warn", `The last backup is incomplete. ${last.problem}`) : null,
  ];
}

export function backupsCard({ backup }) {
  const { last } = backup;
  const fact = (label, ...value) => [el("dt", label), el("dd", ...value)];
  const age = duration(backup.age);
  const every = backup.interval > 0 && `, every ${duration(backup.interval)}`;
  return card(
    "Backups",
    el(
      "dl.facts.backups",
      fact("To", name(backup.destination), every),
      last ? fact("Last", name(last.name), `, ${age} ago`) : fact("Last", `none in ${age}`),
      last && fact("Size", `${bytes(last.bytes)}, of which ${bytes(last.uploaded)} was new`),
    ),
  );
}

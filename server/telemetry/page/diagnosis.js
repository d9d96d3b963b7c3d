// Says in a sentence why a model is stuck, or where its time goes.

import { shortOfCopies } from "./copies.js";
import { name } from "./dom.js";
import { count, duration, percent, sum } from "./format.js";
import { disks } from "./server.js";

export const STRAGGLER_SHARE = 0.25;

const SPENT_ON = {
  compute: "the workers, computing and transferring",
  wait: "waiting for the rest of the round after its first push",
  prepare: "averaging the pushes, and in a cluster journaling them",
  commit: "writing the journal to disk",
  apply: "the optimizer",
};

const DIVERGED =
  "A step has left a value that is not finite, so pushes are refused with Diverged until the " +
  "model is restored. A finite checkpoint is kept for that: see stepwell checkpoints, and then " +
  "stepwell restore.";

const QUARANTINED =
  "Other models are not affected. If it does not fit, make room: its next call loads it. If it " +
  "is damaged, see stepwell checkpoints, and then stepwell restore, export or delete.";

const verdict = (tone, label, ...why) => ({ tone, label, why });

/** What no worker can mend, or null. */
function fault(model, server) {
  if (model.quarantined) {
    return verdict("bad", "Quarantined", `It cannot be loaded: ${model.problem}. `, QUARANTINED);
  }
  if (model.problem) return verdict("bad", "State lost", model.problem);
  if (model.diverged) return verdict("bad", "Diverged", DIVERGED);
  if (model.finished) return null;
  const down = server.shards.findIndex((shard) => shard.problem);
  if (down >= 0) {
    return verdict("bad", "Stuck", `Waiting for shard ${down}: ${server.shards[down].problem}`);
  }
  if (shortOfCopies(server)) return verdict("bad", "Stuck", "Too few copies are in sync.");
  if (server.storage_error) return verdict("bad", "Stuck", "Storage has failed.");
  if (model.dropped?.recent) {
    return verdict("bad", "Stuck", `The last round was dropped: ${model.dropped.why}`);
  }
  return null;
}

function overdue(model, server, waiting) {
  const full = server.durability === "journal" && disks(server).find((disk) => disk.full);
  if (full) return verdict("bad", "Stuck", `${full.subject} is full.`);
  const { dropped } = model;
  const note = dropped && ` A round was dropped ${duration(dropped.age)} ago: ${dropped.why}`;
  if (model.waiting_for) return verdict("bad", "Stuck", waiting, note);
  return verdict("warn", "Stalled", `No push has been accepted for ${duration(model.idle)}.`, note);
}

function lateWorkers({ first_late: worker, late, elastic }) {
  return verdict(
    "warn",
    "Late worker",
    "The last ",
    count(worker.turned_away),
    " pushes of worker ",
    name(worker.name),
    ` came too late to count${late > 1 ? `, as did those of ${count(late - 1)} more` : ""}. `,
    `Raise ${elastic ? "grace" : "max_staleness"}, or give it less to do.`,
  );
}

function pace({ slowest, stages }, server) {
  if (slowest.delay_share >= STRAGGLER_SHARE) {
    const cost = ` is last to push: ${percent(slowest.delay_share)} of the time goes on it alone.`;
    return verdict("warn", "Slow worker", "Worker ", name(slowest.name), cost);
  }
  const longest = Math.max(...stages);
  const what = SPENT_ON[server.stages[stages.indexOf(longest)]];
  const share = percent(longest / sum(stages));
  return verdict("good", "Training", `${share} of a step goes on ${what}.`);
}

/** A `tone` and a `label` for a badge, and `why`, which is a list of nodes and strings. */
export function diagnose(model, server) {
  if (server.silence) {
    return verdict("plain", "Unknown", `This is how it stood ${duration(server.silence)} ago.`);
  }
  const broken = fault(model, server);
  if (broken) return broken;
  if (model.finished) return verdict("plain", "Finished", "Every worker has finished.");
  if (model.published) {
    if (model.step === 0) return verdict("plain", "Starting", "No version has been published yet.");
    return verdict("good", "Published", `Readers get version ${count(model.step)}.`);
  }

  const waiting = `Waiting ${duration(model.waiting)} for ${model.waiting_for}.`;
  if (model.forming) return verdict("warn", "Starting", waiting);
  if (model.joined === 0) return verdict("plain", "Idle", "No worker has it open.");
  if (model.overdue) return overdue(model, server, waiting);
  if (model.first_late) return lateWorkers(model);
  if (sum(model.stages) > 0) return pace(model, server);
  if (model.step === 0) return verdict("plain", "Starting", "No step has been taken yet.");
  return verdict("plain", "Resuming", `Waiting to go on from step ${count(model.step)}.`);
}

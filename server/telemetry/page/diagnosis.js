// Says in a sentence why a model is stuck, or where its time goes.

import { name } from "./dom.js";
import { duration, percent, sum } from "./format.js";

const RECENT_POINTS = 5;
const PATIENCE_SECONDS = 3;
const PATIENCE_STEPS = 5;
export const STRAGGLER_SHARE = 0.25;

const SPENT_ON = {
  compute: "the workers, computing and transferring",
  wait: "waiting for the rest of the round after its first push",
  prepare: "averaging the pushes, and in a cluster journaling them",
  commit: "writing the journal to disk",
  apply: "the optimizer",
};

/** The mean seconds of each stage, over the latest steps. */
export function recentStages(model, server) {
  const points = model.history.slice(-RECENT_POINTS);
  const steps = sum(points.map((point) => point.steps)) || 1;
  return server.stages.map((_, stage) => sum(points.map((p) => p.seconds[stage] * p.steps)) / steps);
}

const verdict = (tone, label, ...why) => ({ tone, label, why });

/** What no worker can mend, or null. */
function fault(model, server) {
  if (model.problem) return verdict("bad", "State lost", model.problem);
  if (model.diverged) {
    return verdict("bad", "Diverged", "A parameter is no longer finite. Restore a checkpoint.");
  }
  if (model.finished) return null;
  const down = server.shards.findIndex((shard) => shard.problem);
  if (down >= 0) {
    return verdict("bad", "Stuck", `Waiting for shard ${down}: ${server.shards[down].problem}`);
  }
  if (server.storage_error) return verdict("bad", "Stuck", server.storage_error);
  if (model.dropped) return verdict("bad", "Stuck", `The last round was dropped: ${model.dropped}`);
  return null;
}

function pace(model, server, stages) {
  const share = (worker) => (worker.state === "finished" ? 0 : worker.delay_share);
  const slowest = model.workers.reduce((a, b) => (share(b) > share(a) ? b : a));
  if (share(slowest) >= STRAGGLER_SHARE) {
    const cost = ` is last to push: ${percent(share(slowest))} of the time goes on it alone.`;
    return verdict("warn", "Slow worker", "Worker ", name(slowest.name), cost);
  }
  const longest = Math.max(...stages);
  const what = SPENT_ON[server.stages[stages.indexOf(longest)]];
  return verdict("good", "Training", `${percent(longest / sum(stages))} of a step goes on ${what}.`);
}

/** A `tone` and a `label` for a badge, and `why`, which is a list of nodes and strings. */
export function diagnose(model, server) {
  const broken = fault(model, server);
  if (broken) return broken;
  if (model.finished) return verdict("plain", "Finished", "Every worker has finished.");

  const waiting = `Waiting ${duration(model.waiting)} for ${model.waiting_for}.`;
  if (model.forming) return verdict("warn", "Starting", waiting);
  if (model.joined === 0) return verdict("plain", "Idle", "No worker has it open.");

  const stages = recentStages(model, server);
  const patience = Math.max(PATIENCE_SECONDS, PATIENCE_STEPS * sum(stages));
  if (model.idle > patience) {
    if (model.waiting_for) return verdict("bad", "Stuck", waiting);
    return verdict("warn", "Stalled", `No push has been accepted for ${duration(model.idle)}.`);
  }
  if (model.history.length === 0) return verdict("plain", "Starting", "No step has been taken yet.");
  return pace(model, server, stages);
}

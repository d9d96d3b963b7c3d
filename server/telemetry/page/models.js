// The card of one model.

import { lossChart, stepTimeChart } from "./charts.js";
import { diagnose, recentStages, STRAGGLER_SHARE } from "./diagnosis.js";
import { badge, el, legend, meter, name, table } from "./dom.js";
import { bytes, count, duration, number, percent, sum } from "./format.js";

const figure = (label, value) => el("div", el("dt", label), el("dd", value));

function figures(model, stepTime, moving) {
  const rates = [...new Set(model.learning_rates.map((rate) => number(rate, 3)))];
  return el(
    "dl.figures",
    figure("Step", count(model.step)),
    figure("Steps a second", moving && stepTime > 0 ? number(1 / stepTime, 3) : "0"),
    model.scalars.map((scalar) => figure(name(scalar.name), number(scalar.value))),
    figure("Gradient norm", number(model.gradient_norm)),
    figure("Learning rate", rates.join(", ") || "–"),
    figure("Snapshot", `${duration(Math.ceil(model.snapshot_age))} old`),
    figure("Steps since", count(model.step - model.snapshot_step)),
    figure("Journal", bytes(model.journal_bytes)),
  );
}

function workers(model, stuck) {
  const tones = { awaited: stuck ? "bad" : "plain", pushed: "good", lapsed: "bad" };
  const rows = model.workers.map((worker) => [
    name(worker.name),
    badge(tones[worker.state] ?? "plain", worker.state),
    count(worker.step),
    meter(
      worker.delay_share,
      percent(worker.delay_share),
      worker.delay_share >= STRAGGLER_SHARE ? "warn" : "plain",
    ),
  ]);
  const unlisted = model.joined - rows.length;
  return el(
    "div",
    el("h3", "Workers ", el("span.muted", `${model.joined} of ${model.joined + model.absent}`)),
    rows.length > 0 && table(["Name", "State", "Step", "Time lost to it alone"], rows),
    unlisted > 0 && el("p.muted", `And ${unlisted} more.`),
  );
}

function checkpoints({ count: total, bytes: size, latest }) {
  const rows = latest.map((checkpoint) => [
    name(checkpoint.name),
    count(checkpoint.step),
    bytes(checkpoint.bytes),
    duration(Math.ceil(checkpoint.age)),
  ]);
  return el(
    "div",
    el("h3", "Checkpoints ", el("span.muted", total > 0 ? `${total}, ${bytes(size)}` : "none")),
    total > 0 && table(["Name", "Step", "Size", "Age"], rows),
  );
}

export function modelCard(model, server) {
  const { tone, label, why } = diagnose(model, server);
  const about = model.forming
    ? `${model.joined} of ${model.joined + model.absent} workers`
    : `${model.optimizer} · ${count(model.parameters)} parameters`;
  const card = el(
    `section.card.model.${tone}`,
    el(
      "div.title",
      el("h2", name(model.name)),
      badge(tone, label),
      el("p.why", why),
      el("span.muted", about),
    ),
  );
  if (model.forming) return card;
  const stages = recentStages(model, server);
  const stageNames = server.stages.map((stage, index) => `${stage} ${duration(stages[index])}`);
  const moving = label === "Training" || label === "Slow worker" || model.idle < sum(stages) + 1;
  card.append(
    figures(model, sum(stages), moving),
    el(
      "div.columns",
      el("div", el("h3", "Loss"), lossChart(model.history)),
      el(
        "div",
        el("h3", "Step time ", el("span.muted", duration(sum(stages)))),
        stepTimeChart(model.history),
        model.history.length > 0 && legend(stageNames),
      ),
      workers(model, label === "Stuck"),
      checkpoints(model.checkpoints),
    ),
  );
  return card;
}

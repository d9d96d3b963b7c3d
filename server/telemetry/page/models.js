// The card of one model, and the list of them all.

import { lossChart, stepTimeChart } from "./charts.js";
import { linkTo } from "./choice.js";
import { diagnose, STRAGGLER_SHARE } from "./diagnosis.js";
import { badge, el, keyed, legend, meter, name, table } from "./dom.js";
import { bytes, count, counted, duration, number, percent, sum } from "./format.js";

const unlisted = (more) =>
  more > 0 && el("p.muted", `And ${count(more)} more: see stepwell status.`);

function figure(label, value) {
  const term = el("dt", label);
  return keyed(term.textContent, el("div", term, el("dd", value)));
}

function stepRate(model, server, tone) {
  if (server.silence) return "–";
  const seconds = sum(model.stages);
  const halted = tone === "bad" || model.overdue || model.finished;
  return seconds > 0 && !halted ? number(1 / seconds, 3) : "0";
}

function figures(model, rate) {
  const rates = [...new Set(model.learning_rates.map((each) => number(each, 3)))];
  return el(
    "dl.figures",
    figure("Step", count(model.step)),
    figure("Steps a second", rate),
    model.scalars.map((scalar) => figure(name(scalar.name), number(scalar.value))),
    figure("Gradient norm", number(model.gradient_norm)),
    figure("Learning rate", rates.join(", ") || "–"),
    figure("Snapshot", `step ${count(model.snapshot_step)}`),
    figure("Journal", bytes(model.journal_bytes)),
  );
}

function workers(model, stuck) {
  const tones = { awaited: stuck ? "bad" : "plain", pushed: "good", late: "warn", lapsed: "bad" };
  const cost = ({ state, turned_away: pushes, delay_share: share }) =>
    state === "late"
      ? `its last ${count(pushes)} pushes did not count`
      : meter(share, percent(share), share >= STRAGGLER_SHARE ? "warn" : "plain");
  const rows = model.workers.map((worker) => [
    name(worker.name),
    badge(tones[worker.state] ?? "plain", worker.state),
    count(worker.step),
    cost(worker),
  ]);
  return el(
    "div.workers",
    el("h3", "Workers ", el("span.muted", `${model.joined} of ${model.joined + model.absent}`)),
    rows.length > 0 && table(["Name", "State", "Step", "Time lost to it alone"], rows),
    unlisted(model.joined - rows.length),
  );
}

function tables({ count: total, first }) {
  const rows = first.map((each) => {
    const bound = each.partial ? "at least " : "";
    const hits = each.hit_share === null ? "" : `, ${percent(each.hit_share)} cache hits`;
    return [
      name(each.name),
      bound + count(each.rows),
      count(each.dim),
      bound + bytes(each.bytes),
      bound + bytes(each.memory),
      each.on_disk ? `disk${hits}` : "cpu",
    ];
  });
  return el(
    "div.tables",
    el("h3", "Tables"),
    table(["Name", "Rows", "Width", "Size", "Memory", "Device"], rows),
    unlisted(total - rows.length),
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
    "div.checkpoints",
    el("h3", "Checkpoints ", el("span.muted", total > 0 ? `${total} · ${bytes(size)}` : "none")),
    total > 0 && table(["Name", "Step", "Size", "Age"], rows),
  );
}

function about(model) {
  if (model.forming) return `${model.joined} of ${model.joined + model.absent} workers`;
  const { count: total, rows } = model.tables;
  const parts = [
    model.optimizer !== "none" && model.optimizer,
    (model.parameters > 0 || total === 0) && counted(model.parameters, "parameter"),
    total > 0 && `${counted(rows, "row")} in ${counted(total, "table")}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export function modelCard(model, server) {
  const { tone, label, why } = diagnose(model, server);
  const title = el(
    "div.title",
    el("h2", name(model.name)),
    badge(tone, label),
    el("p.why", why),
    el("span.muted", about(model)),
  );
  const card = keyed(model.name, el(`section.card.model.${tone}`, title));
  if (model.forming) return card;
  const seconds = sum(model.stages);
  const stage = (word, index) => (seconds > 0 ? `${word} ${duration(model.stages[index])}` : word);
  card.append(
    figures(model, stepRate(model, server, tone)),
    el(
      "div.columns",
      el("div", el("h3", "Loss"), lossChart(model)),
      el(
        "div",
        el("h3", "Step time ", seconds > 0 && el("span.muted", duration(seconds))),
        stepTimeChart(model),
        model.history.length > 0 && legend(server.stages.map(stage)),
      ),
      workers(model, label === "Stuck"),
      checkpoints(model.checkpoints),
    ),
  );
  if (model.tables.count > 0) card.append(tables(model.tables));
  return card;
}

/** Folded, it says how many models have each verdict. Each name in it leads to a card. */
export function modelList(server) {
  const totals = new Map();
  const rows = server.models.map((model) => {
    const { tone, label } = diagnose(model, server);
    totals.set(label, (totals.get(label) ?? 0) + 1);
    const link = el("a", name(model.name));
    link.href = linkTo(model.name);
    return [link, badge(tone, label), count(model.step), duration(Math.floor(model.idle))];
  });
  const summary = [...totals].map(([label, total]) => `${count(total)} ${label.toLowerCase()}`);
  return el(
    "details.list.card",
    el("summary", `All ${count(rows.length)} models `, el("span.muted", summary.join(", "))),
    table(["Model", "State", "Step", "Idle"], rows),
  );
}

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

function storageFigures(model) {
  return [
    figure("Snapshot", `${model.published ? "version" : "step"} ${count(model.snapshot_step)}`),
    figure("Journal", bytes(model.journal_bytes)),
  ];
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
    storageFigures(model),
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

/** The server knows only which bucket a percentile is in. */
const percentile = (bucket) =>
  bucket === null ? "–" : `${bucket.over ? ">" : "≤"} ${duration(bucket.edge)}`;

const atLeast = (each) => (each.partial ? "at least " : "");

const TABLE_COLUMNS = {
  Name: (each) => name(each.name),
  Rows: (each) => atLeast(each) + count(each.rows),
  Width: (each) => `${count(each.dim)} × ${each.dtype}`,
  Size: (each) => atLeast(each) + bytes(each.bytes),
  Memory: (each) => atLeast(each) + bytes(each.memory),
  Device: (each) => (each.on_disk ? "disk" : "cpu"),
  "Hit rate": (each) => (each.hit_share === null ? "–" : percent(each.hit_share)),
  "Max rows": (each) => (each.max_rows > 0 ? count(each.max_rows) : "–"),
  Evictions: (each) => count(each.evictions),
  "Lookup p50": (each) => percentile(each.lookup_median),
  "Lookup p99": (each) => percentile(each.lookup_p99),
};

function tables({ count: total, first }) {
  const rows = first.map((each) => Object.values(TABLE_COLUMNS).map((cell) => cell(each)));
  return el(
    "div.tables",
    el("h3", "Tables"),
    table(Object.keys(TABLE_COLUMNS), rows),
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
  if (model.published) {
    card.append(
      el("dl.figures", figure("Version", count(model.step)), storageFigures(model)),
      el("div.columns", checkpoints(model.checkpoints)),
    );
    return card;
  }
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

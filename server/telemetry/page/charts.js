// A model's history, drawn against its step. Across is in percent and down is in pixels, so that a
// chart fits any width and its labels keep their size.

import { el, svg } from "./dom.js";
import { count, duration, number, sum } from "./format.js";

const HEIGHT = 170;
const PLOT = { top: 8, bottom: HEIGHT - 22 };
const NO_STEPS = "No step to show since the server started, or the model was restored.";

/** Round numbers that span `low` to `high`, at least `finest` apart. */
function ticks(low, high, finest = 0) {
  const rough = Math.max((high - low) / 4, Math.abs(high) * 1e-3, finest) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap);
  const length = Math.max(Math.ceil(high / gap) - first, 1) + 1;
  return Array.from({ length }, (_, index) => (first + index) * gap);
}

const scale = (low, high, from, to) => (value) =>
  from + ((value - low) / (high - low)) * (to - from);

/**
 * Axes, and the functions that place a step and a value on them. Shapes go in `plot`, which
 * stretches, and takes plain numbers for percentages.
 */
function frame(label, history, low, high, format) {
  const first = history[0].step - history[0].steps;
  const last = history.at(-1).step;
  const levels = ticks(low, high);
  const x = scale(first, last, 0, 100);
  const y = scale(levels[0], levels.at(-1), PLOT.bottom, PLOT.top);
  const root = svg("svg", { class: "chart", height: HEIGHT, role: "img", "aria-label": label });
  for (const level of levels) {
    root.append(
      svg("line", { class: "grid", x1: 0, x2: "100%", y1: y(level), y2: y(level) }),
      svg("text", { x: -8, y: y(level) + 4, "text-anchor": "end" }, format(level)),
    );
  }
  // Long numbers are set further apart, so that they do not touch on a phone.
  const finest = Math.max(1, last >= 1e5 ? (last - first) / 2.5 : 0);
  const steps = ticks(first, last, finest).filter((tick) => tick >= first && tick <= last);
  for (const step of steps.length > 0 ? steps : [last]) {
    const anchor = x(step) > 90 ? "end" : "middle";
    const place = { x: `${x(step)}%`, y: HEIGHT - 5, "text-anchor": anchor };
    root.append(svg("text", place, count(step)));
  }
  const plot = svg("svg", { viewBox: `0 0 100 ${HEIGHT}`, preserveAspectRatio: "none" });
  root.append(plot);
  return { root, plot, x, y };
}

/** The history, which after a restart or a restore may stop short of the step that is known. */
function lossHistory({ history, scalars, step }) {
  const loss = scalars.find((scalar) => scalar.name === "loss");
  const reached = history.length > 0 && history.at(-1).step >= step;
  return loss && !reached ? [...history, { step, steps: 1, loss: loss.value }] : history;
}

export function lossChart(model) {
  const history = lossHistory(model);
  // A range that overflows could not be scaled.
  const drawable = (point) => typeof point.loss === "number" && Math.abs(point.loss) < 1e300;
  const points = history.filter(drawable);
  if (points.length === 0) return el("p.empty", 'There is no finite scalar named "loss" to show.');
  const losses = points.map((point) => point.loss);
  const [low, high] = [Math.min(...losses), Math.max(...losses)];
  const { root, plot, x, y } = frame("Loss", history, low, high, number);
  const middle = (point) => x(point.step - (point.steps - 1) / 2);
  const line = points.map((point) => `${middle(point)},${y(point.loss)}`).join(" ");
  plot.append(svg("polyline", { class: "loss", points: line }));
  const end = { cx: `${middle(points.at(-1))}%`, cy: y(losses.at(-1)) };
  root.append(svg("circle", { class: "series-0", ...end, r: 3 }));
  for (const point of history.filter((each) => each.loss !== null && !drawable(each))) {
    const at = `${middle(point)}%`;
    root.append(svg("line", { class: "broken", x1: at, x2: at, y1: PLOT.top, y2: PLOT.bottom }));
  }
  return root;
}

/** The stages, stacked. */
export function stepTimeChart({ history, step }) {
  if (history.length === 0) return el("p.empty", step > 0 ? NO_STEPS : "No step to show.");
  // One long pause should not flatten the rest, so it is cut off.
  const totals = history.map((point) => sum(point.seconds)).sort((a, b) => a - b);
  const high = Math.min(totals.at(-1), 3 * totals[Math.floor(0.8 * (totals.length - 1))]);
  const { root, plot, x, y } = frame("Step time", history, 0, high, duration);
  for (let stage = history[0].seconds.length - 1; stage >= 0; stage -= 1) {
    const edge = history.map((point) => {
      const top = Math.max(PLOT.top, y(sum(point.seconds.slice(0, stage + 1))));
      return `V${PLOT.bottom}H${x(point.step - point.steps)}V${top}H${x(point.step)}`;
    });
    const d = `M0,${PLOT.bottom}${edge.join("")}V${PLOT.bottom}Z`;
    plot.append(svg("path", { class: `series-${stage}`, d }));
  }
  return root;
}

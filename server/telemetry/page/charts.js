// A model's history, drawn against its step.

import { el, svg } from "./dom.js";
import { count, duration, number, sum } from "./format.js";

const WIDTH = 560;
const HEIGHT = 170;
const PLOT = { left: 58, right: WIDTH - 14, top: 8, bottom: HEIGHT - 22 };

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

/** Axes, and the functions that place a step and a value on them. */
function frame(label, history, low, high, format) {
  const first = history[0].step - history[0].steps;
  const last = history.at(-1).step;
  const levels = ticks(low, high);
  const x = scale(first, last, PLOT.left, PLOT.right);
  const y = scale(levels[0], levels.at(-1), PLOT.bottom, PLOT.top);
  const root = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label });
  for (const level of levels) {
    root.append(
      svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(level), y2: y(level) }),
      svg("text", { x: PLOT.left - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)),
    );
  }
  for (const step of ticks(first, last, 1).filter((tick) => tick >= first && tick <= last)) {
    root.append(svg("text", { x: x(step), y: HEIGHT - 5, "text-anchor": "middle" }, count(step)));
  }
  return { root, x, y };
}

export function lossChart(history) {
  // A range that overflows could not be scaled.
  const drawable = (point) => typeof point.loss === "number" && Math.abs(point.loss) < 1e300;
  const points = history.filter(drawable);
  if (points.length === 0) return el("p.empty", 'No finite scalar named "loss" has been reported.');
  const losses = points.map((point) => point.loss);
  const { root, x, y } = frame("Loss", history, Math.min(...losses), Math.max(...losses), number);
  const middle = (point) => x(point.step - (point.steps - 1) / 2);
  const line = points.map((point) => `${middle(point)},${y(point.loss)}`).join(" ");
  root.append(
    svg("polyline", { class: "loss", points: line }),
    svg("circle", { class: "series-0", cx: middle(points.at(-1)), cy: y(losses.at(-1)), r: 3 }),
  );
  for (const point of history.filter((each) => each.loss !== null && !drawable(each))) {
    const at = middle(point);
    root.append(svg("line", { class: "broken", x1: at, x2: at, y1: PLOT.top, y2: PLOT.bottom }));
  }
  return root;
}

/** The stages, stacked. */
export function stepTimeChart(history) {
  if (history.length === 0) return el("p.empty", "No step since the server started.");
  // One long pause should not flatten the rest, so it is cut off.
  const totals = history.map((point) => sum(point.seconds)).sort((a, b) => a - b);
  const high = Math.min(totals.at(-1), 3 * totals[Math.floor(0.8 * totals.length)]);
  const { root, x, y } = frame("Step time", history, 0, high, duration);
  for (let stage = history[0].seconds.length - 1; stage >= 0; stage -= 1) {
    const edge = history.map((point) => {
      const top = Math.max(PLOT.top, y(sum(point.seconds.slice(0, stage + 1))));
      return `V${top}H${x(point.step)}`;
    });
    const d = `M${PLOT.left},${PLOT.bottom}${edge.join("")}V${PLOT.bottom}Z`;
    root.append(svg("path", { class: `series-${stage}`, d }));
  }
  return root;
}

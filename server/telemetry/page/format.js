const short = (value) => String(Number(value.toPrecision(3)));

export const count = (value) => value.toLocaleString("en-US");

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (share) => `${Math.round(100 * (share || 0))}%`;

/** The server sends what is not finite as a string, and what it does not know as null. */
export function number(value, digits = 4) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(2);
  return String(Number(value.toPrecision(digits)));
}

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  let unit = 0;
  for (; value >= 1000; unit += 1) value /= 1024;
  return `${short(value)} ${units[unit]}`;
}

export function duration(seconds) {
  if (!(seconds > 0)) return "0";
  if (seconds < 1e-3) return `${short(seconds * 1e6)} µs`;
  if (seconds < 1) return `${Number((seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

export const sum = (values) => values.reduce((total, value) => total + value, 0);

// Builds elements. A child that is a string becomes text, so a user's name is never markup.

/** `spec` is a tag and its classes: "p.note.bad". Children that are null or false are left out. */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Isolated, so that right-to-left text in it cannot reorder its surroundings. */
export const name = (text) => el("bdi.name", text);

export const badge = (tone, text) => el(`span.badge.${tone}`, text);

export function table(headings, rows) {
  const row = (tag, cells) => el("tr", cells.map((cell) => el(tag, cell)));
  return el("table", el("thead", row("th", headings)), el("tbody", rows.map((r) => row("td", r))));
}

/** A bar that is filled to `share`, and a label. */
export function meter(share, label, tone = "plain") {
  const fill = el(`span.fill.${tone}`);
  fill.style.width = `${100 * Math.min(1, share || 0)}%`;
  return el("span.meter", el("span.track", fill), el("span", label));
}

export const legend = (entries) =>
  el("div.legend", entries.map((text, index) => el("span", el(`i.series-${index}`), text)));

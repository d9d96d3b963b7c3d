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

/** Marks an element as the same thing in every drawing, wherever it is among its siblings. */
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

export const card = (title, ...children) =>
  keyed(title, el("section.card", el("h3", title), ...children));

/**
 * A row is known by its first cell. Each cell has its heading too, for a screen that is too narrow
 * for columns.
 */
export function table(headings, rows) {
  const cell = (content, column) => {
    const element = el("td", el("span", content));
    element.dataset.heading = headings[column];
    return element;
  };
  const row = (contents) => {
    const cells = contents.map(cell);
    return keyed(cells[0].textContent, el("tr", cells));
  };
  const head = el("tr", headings.map((heading) => el("th", heading)));
  const spec = headings.length > 4 ? "table.wide" : "table";
  return el(spec, el("thead", head), el("tbody", rows.map(row)));
}

/** A bar that is filled to `share`, and a label. */
export function meter(share, label, tone = "plain") {
  const fill = el(`span.fill.${tone}`);
  fill.style.width = `${100 * Math.min(1, share || 0)}%`;
  return el("span.meter", el("span.track", fill), el("span", label));
}

export const legend = (entries) =>
  el("div.legend", entries.map((text, index) => el("span", el(`i.series-${index}`), text)));

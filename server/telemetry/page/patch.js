// Makes the page look like a new drawing of it, by changing only what differs. Elements that stay
// keep their scroll position, their focus and any selection in them.

/** The children of `parent`, under names that they keep from one drawing to the next. */
function identify(parent) {
  const seen = new Map();
  return [...parent.childNodes].map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${seen.get(kind)} ${kind}`, node];
  });
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    // Whether a list is unfolded is up to the reader.
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The page's policy forbids setting this one as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
}

/** Makes `nodes` the children of `parent`. Moving a node would drop a selection in it. */
function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, index) => {
    const stays = node.parentNode === parent && isSelected(node);
    while (stays && parent.childNodes[index] !== node) parent.childNodes[index].remove();
    const occupant = parent.childNodes[index] ?? null;
    if (occupant !== node) parent.insertBefore(node, occupant);
  });
}

/**
 * Changes `old` to match `fresh`, which it takes apart. Text that is selected stays as it is, since
 * it is about to be copied. Returns whether any such text is now out of date.
 */
export function patch(old, fresh) {
  if (old instanceof Text) {
    if (old.data === fresh.data) return false;
    if (isSelected(old)) return true;
    old.data = fresh.data;
    return false;
  }
  copyAttributes(old, fresh);
  const known = new Map(identify(old));
  let held = false;
  const nodes = identify(fresh).map(([identity, node]) => {
    if (!known.has(identity)) return node;
    held = patch(known.get(identity), node) || held;
    return known.get(identity);
  });
  arrange(old, nodes);
  return held;
}

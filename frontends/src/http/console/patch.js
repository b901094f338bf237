// Brings what is on the page into line with what has just been drawn, and touches only what differs. A node that stays
// keeps the user's selection, focus and scroll position, and a click that has begun on it.

/** Nodes of one identity stand for each other, in their order. A `key` ties one to its subject, wherever that moves. */
const identity = (node) => `${node.nodeName} ${node.key ?? node.classList?.[0] ?? ""}`;

/** Gives `parent` children that are like `fresh`. */
export function patch(parent, fresh) {
  const spare = new Map();
  for (const child of parent.childNodes) spare.get(identity(child))?.push(child) ?? spare.set(identity(child), [child]);
  const wanted = fresh.map((node) => {
    const old = spare.get(identity(node))?.shift();
    if (old) update(old, node);
    return old ?? node;
  });
  for (const child of [...spare.values()].flat()) child.remove();

  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving a node ends a selection or a focus in it, so the nodes that are in its way move instead.
    const isAhead = next && node.parentNode === parent && next.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;
    if (node === next || (isAhead && isInUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const isInUse = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The page's policy forbids setting a style as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  old.onmousemove = fresh.onmousemove;
  if (old instanceof HTMLCanvasElement) {
    const pen = old.getContext("2d");
    pen.resetTransform();
    pen.globalAlpha = 1;
    pen.clearRect(0, 0, old.width, old.height);
    if (fresh.width && fresh.height) pen.drawImage(fresh, 0, 0);
  }
  patch(old, [...fresh.childNodes]);
}

// DOM helpers. All elements are built here, from nodes and text, so no string is parsed as markup.

const SVG_TAGS = new Set(["svg", "path", "circle"]);
const tooltipRenderers = new WeakMap();

/** Creates an element: h("a.big", {href, onclick, style: {"--x": 1}, tip: () => nodes}, ...children) */
export function h(selector, ...rest) {
  const [name, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name || "div");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (key === "class") classes.push(value);
    else if (key === "tip") tooltipRenderers.set(element, value);
    else if (key === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value === true && !key.startsWith("aria-") ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  element.append(...flattenChildren(rest));
  return element;
}

const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

/** Replaces the children of `element`, and restores focus to the control with the same `data-key` or `href`. */
export function setChildren(element, ...children) {
  const getFocusKey = (node) => node.dataset.key ?? node.getAttribute("href");
  const focusKey = element.contains(document.activeElement) && getFocusKey(document.activeElement);
  element.replaceChildren(...flattenChildren(children));
  if (!focusKey) return;
  const controls = [...element.querySelectorAll("[data-key], a")];
  controls.find((node) => getFocusKey(node) === focusKey)?.focus({ preventScroll: true });
}

export const toCssPercent = (part, total) => `${total > 0 ? (100 * part) / total : 0}%`;

const ICONS = {
  play: "M7 4.5v15l12.5-7.5z",
  pause: "M7 5h2.5v14H7zM14.5 5H17v14h-2.5z",
  stop: "M7 7h10v10H7z",
  left: "M15 5l-7 7 7 7",
  right: "M9 5l7 7-7 7",
  down: "M5 9l7 7 7-7",
  plus: "M12 5v14M5 12h14",
  minus: "M5 12h14",
  check: "M4.5 12.5l5 5 10-11",
  cross: "M6 6l12 12M18 6L6 18",
  search: "M4 10.5a6.5 6.5 0 1 0 13 0 6.5 6.5 0 0 0-13 0M15.5 15.5L20.5 20.5",
  filter: "M4 7h16M7 12h10M10 17h4",
  moon: "M20 14.5A8.5 8.5 0 1 1 9.5 4 6.8 6.8 0 0 0 20 14.5z",
  keys: "M3 6h18v12H3zM7 10h.01M12 10h.01M17 10h.01M8 14h8",
  out: "M14 4h6v6M20 4l-9 9M18 14v6H4V6h6",
  save: "M12 4v11M7 10.5l5 5 5-5M5 20h14",
  alert: "M12 4L2.5 20h19zM12 10v4.5M12 17.2v.01",
  eye: "M2 12q10-13 20 0-10 13-20 0M9.5 12a2.5 2.5 0 1 0 5 0 2.5 2.5 0 0 0-5 0",
  bolt: "M13 3L5 13.5h6L10.5 21 19 10h-6z",
  tool: "M8 7l-5 5 5 5M16 7l5 5-5 5",
  edit: "M4 20l1-4.5L16.5 4 20 7.5 8.5 19z",
  trash: "M4 7h16M9 7V4h6v3M6.5 7l1 13h9l1-13",
  branch: "M7 3v18M7 15q10 0 10-9M13.5 9L17 5.5 20.5 9",
  wave: "M4 10.5v3M8 7v10M12 4v16M16 8.5v7M20 11v2",
  chat: "M4 5h16v11H10l-4.5 4v-4H4z",
  send: "M12 19V5M6 11l6-6 6 6",
  person: "M8 8a4 4 0 1 0 8 0 4 4 0 0 0-8 0M4.5 20.5q1-5.5 7.5-5.5t7.5 5.5",
};

export const renderIcon = (name) =>
  h(`svg.icon.icon-${name}`, { viewBox: "0 0 24 24", "aria-hidden": true }, h("path", { d: ICONS[name] }));

/** Displays the `tip` of the hovered or focused element in `tooltip`. */
export function installTooltips(tooltip) {
  function showTooltip({ target }) {
    while (target && !tooltipRenderers.has(target)) target = target.parentElement;
    tooltip.hidden = !target;
    if (!target) return;
    setChildren(tooltip, tooltipRenderers.get(target)());
    const targetRect = target.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height } = tooltip;
    const placeBeside = targetRect.height > 100;
    const sideLeft = targetRect.right + width + 16 < innerWidth ? targetRect.right + 8 : targetRect.left - width - 8;
    const stackedTop = targetRect.top > height + 16 ? targetRect.top - height - 8 : targetRect.bottom + 8;
    const left = placeBeside ? sideLeft : targetRect.left + (targetRect.width - width) / 2;
    tooltip.style.left = `${Math.max(8, Math.min(left, innerWidth - width - 8))}px`;
    tooltip.style.top = `${Math.max(8, Math.min(placeBeside ? targetRect.top : stackedTop, innerHeight - height - 8))}px`;
  }
  addEventListener("pointerover", showTooltip);
  addEventListener("focusin", showTooltip);
  for (const event of ["scroll", "click", "keydown"]) addEventListener(event, () => (tooltip.hidden = true), true);
}

// UI components shared by all pages.

import { metadata } from "./api.js";
import { h, renderIcon, setChildren } from "./dom.js";
import { UNKNOWN, formatCost, formatCount, formatIdentifier, formatJson, formatSeconds } from "./format.js";
import { buildCurrentUrl } from "./router.js";

/** Returns a function that loads data and renders it in `element`, unless it is unchanged or superseded. */
export function createPanelUpdater(element, load, render) {
  let latestLoadId = 0;
  let renderedSignature;
  return async () => {
    const loadId = ++latestLoadId;
    element.ariaBusy = "true";
    try {
      const data = await load();
      const signature = location.href + JSON.stringify(data);
      if (loadId !== latestLoadId || signature === renderedSignature) return;
      setChildren(element, render(data));
      renderedSignature = signature;
    } catch (error) {
      if (loadId !== latestLoadId) return;
      renderedSignature = undefined;
      setChildren(element, renderError(error));
    } finally {
      if (loadId === latestLoadId) element.ariaBusy = "false";
    }
  };
}

export const renderError = (error) =>
  renderEmptyState("alert", error.status === 404 ? "Not found" : "This could not be loaded", error.message);

let toastTimer;
export function showToast(message) {
  const toastElement = Object.assign(document.getElementById("toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toastElement.hidden = true), 6000);
}

export const renderCard = (title, aside, ...body) =>
  h("section.card", h("header", h("h2", title), aside && h(".aside", aside)), body);

export const renderEmptyState = (iconName, title, text, command) =>
  h(".empty", h(".empty-icon", renderIcon(iconName)), h("h2", title), h("p", text), command && h("code", command));

export const renderTile = (label, value, note) => h(".tile", h("h3", label), h(".value", value), h("p", note));
export const renderChip = (text, tone, iconName) =>
  h("span.chip", { class: tone }, iconName && renderIcon(iconName), text);
export const getOutcomeTone = (outcome) => ({ ok: "good", pass: "good", fail: "bad", error: "bad" })[outcome];
export const renderOutcomeChip = (outcome) => renderChip(outcome ?? "running", getOutcomeTone(outcome));
export const renderLiveChip = () => h("span.chip.live", "Live");
export const renderSwatch = (colour) => h("i.swatch", { style: { "--colour": colour } });
export const renderCode = (value) => h("pre", { tabindex: 0 }, formatJson(value));
export const renderDetails = (summary, body, open) =>
  h("details", { open }, h("summary", renderIcon("right"), summary), body);

export const renderDefinitionList = (pairs) =>
  h(
    "dl.facts",
    Object.entries(pairs).map(([name, value]) => value != null && h("div", h("dt", name), h("dd", value))),
  );

/** Renders text such as "1.20 s" with the unit in a smaller font. */
export function renderQuantity(text) {
  const [number, unit] = text.split(" ");
  return [number, unit && h("small", ` ${unit}`)];
}

export const getLatencyTone = (latencyS) => (latencyS > metadata.slow_s ? "bad" : null);
export const renderLatencyChip = (latencyS) =>
  h("span.chip.latency", { class: getLatencyTone(latencyS) }, formatSeconds(latencyS));
export const getMissingLatencyReason = ({ latency_missing_reason: reason }) =>
  metadata.reasons[reason] ?? formatIdentifier(reason ?? "unknown");

/** Renders a value. ≈ marks an estimate, ≥ a sum with unknown terms, and a dash an unknown value. */
export function renderAmount(value, { estimated, partial, unknownReason, format = formatCost } = {}) {
  if (value == null) return h("span.unknown", { tip: () => unknownReason ?? "Unknown" }, UNKNOWN);
  if (partial) return h("span.estimate", { tip: () => "A lower bound: some prices are unknown" }, `≥${format(value)}`);
  if (estimated)
    return h("span.estimate", { tip: () => "Includes an estimate: no usage was reported" }, `≈${format(value)}`);
  return h("span", format(value));
}

export const renderTurnCost = (turn, value = turn.cost_usd, format = formatCost) =>
  renderAmount(value, { estimated: turn.cost_estimated, unknownReason: turn.cost_missing_reason, format });
export const renderSessionCost = (session) =>
  renderAmount(session.cost_usd, { estimated: session.cost_estimated, partial: session.unpriced_turns });
export const getSessionTitle = (session) =>
  session.opening || (session.live ? "Call in progress" : "No words from the caller");

/** Renders a table. Each column is [heading, row => cell, class]. The class "n" right-aligns numbers. */
export const renderTable = (columns, rows) =>
  h(
    ".table",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          columns.map(([heading, , className]) => h("th", { class: className, scope: "col" }, heading)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) =>
          h(
            "tr",
            columns.map(([, renderCell, className]) => h("td", { class: className }, renderCell(row))),
          ),
        ),
      ),
    ),
  );

/** Renders links that set one query parameter. The first of `choices` is the default. */
export const renderSegmentedControl = (parameter, choices, current, extraParameters = {}) =>
  h(
    "nav.segments",
    Object.entries(choices).map(([value, label], index) =>
      h(
        "a",
        {
          href: buildCurrentUrl({ ...extraParameters, [parameter]: index ? value : null }),
          "aria-current": current ? current === value : index === 0,
        },
        label,
      ),
    ),
  );

export function renderPager({ items, total, offset, limit, more = offset + items.length < total }, parameter) {
  if (!offset && !more) return null;
  const renderPageLink = (iconName, label, targetOffset, isEnabled) =>
    h(
      "a.button.ghost",
      {
        href: isEnabled && buildCurrentUrl({ [parameter]: targetOffset || null }),
        "aria-label": label,
        "data-key": parameter + iconName,
      },
      renderIcon(iconName),
    );
  const range = items.length ? `${formatCount(offset + 1)}–${formatCount(offset + items.length)}` : "Past the end";
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    h("span", range, total != null && ` of ${formatCount(total)}`),
    renderPageLink("left", "Previous page", Math.max(0, offset - limit), offset > 0),
    renderPageLink("right", "Next page", offset + limit, more),
  );
}

export const renderTraceLink = (url) =>
  url && h("a.button", { href: url, target: "_blank", rel: "noreferrer" }, "Langfuse", renderIcon("out"));

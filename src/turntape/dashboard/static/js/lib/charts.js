// Charts are HTML elements sized in percentages, so they fit any width and each bar can be a link.

import { metadata } from "./api.js";
import { h, toCssPercent } from "./dom.js";
import { formatMilliseconds } from "./format.js";
import { renderSwatch } from "./parts.js";

const MIN_VISIBLE_S = 0.0005; // A shorter stage is displayed as 0 ms.

const sumParts = (parts) => parts.reduce((total, part) => total + part.value, 0);
const renderSegments = (parts) =>
  parts
    .filter((part) => part.value > 0)
    .map((part) => h("i", { style: { "--colour": part.colour, "flex-grow": (1000 * part.value) / sumParts(parts) } }));

/** Returns a chart part for each latency stage that is a key of `values`. */
export const getStageParts = (values) =>
  metadata.stages.filter(({ key }) => values[key] != null).map((stage) => ({ ...stage, value: values[stage.key] }));

/** Like `getStageParts`, but returns one grey part for a latency with no stage breakdown. */
export function getLatencyParts(values, latencyS) {
  const parts = getStageParts(values);
  return parts.length || latencyS == null
    ? parts
    : [{ label: "Not split by stage", colour: "var(--faint)", value: latencyS }];
}

export const getStage = (key) => metadata.stages.find((stage) => stage.key === key);

export const renderLegend = (parts) =>
  h(
    "ul.legend",
    parts.map((part) => h("li", renderSwatch(part.colour), part.label)),
  );

export const renderBreakdown = (title, total, parts, format, note) => [
  h("header", h("b", title), h("b", total)),
  note && h("p", note),
  parts
    .filter((part) => part.value > 0)
    .map((part) => h(".row", renderSwatch(part.colour), part.label, h("span", format(part.value)))),
];

/** Renders a horizontal stacked bar. The full width represents `scale`. */
export const renderStackedBar = (parts, scale = sumParts(parts), tip) =>
  h(".strip", { tip }, h("span", { style: { width: toCssPercent(sumParts(parts), scale) } }, renderSegments(parts)));

/** Renders one row per part. Each bar starts where the previous one ends. */
export function renderWaterfall(parts, formatValues = (part) => [formatMilliseconds(part.value)]) {
  const maxValue = Math.max(...parts.map((part) => part.value));
  let elapsed = 0;
  return parts.map((part) => {
    const style = {
      "--colour": part.colour,
      left: toCssPercent(elapsed, sumParts(parts)),
      width: toCssPercent(part.value, sumParts(parts)),
    };
    elapsed += part.value;
    return h(
      ".waterfall-row",
      { class: part.value === maxValue ? "slowest" : part.value < MIN_VISIBLE_S && "negligible" },
      h("span.name", renderSwatch(part.colour), part.label),
      h("span.track", h("i", { style })),
      formatValues(part).map((text) => h("span.n", text)),
    );
  });
}

/** Returns evenly spaced round values from zero to at least `maxValue`. */
export function getAxisTicks(maxValue) {
  const minStep = (maxValue || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= minStep);
  return Array.from({ length: Math.ceil((maxValue || 1) / step) + 1 }, (_, index) =>
    Number((index * step).toPrecision(6)),
  );
}

/**
 * Renders stacked columns. Each bar is {parts, label, name, href, tip, flag}. `lines` ({values, kind}) are
 * overlaid, and `limit` ({value, label}) is drawn if it is within the axis range.
 */
export function renderColumnChart(bars, { axis, lines = [], limit, labels = 8 }) {
  const values = [...bars.map((bar) => sumParts(bar.parts)), ...lines.flatMap((line) => line.values)];
  const ticks = getAxisTicks(values.reduce((maxValue, value) => Math.max(maxValue, value), 0));
  const axisMax = ticks.at(-1);
  const labelInterval = Math.ceil(bars.length / (innerWidth < 700 ? labels / 2 : labels));
  const renderColumn = (bar, index) =>
    h(
      bar.href ? "a.column" : ".column",
      { href: bar.href, tip: bar.tip, "aria-label": bar.name, role: !bar.href && "img" },
      bar.flag && h("b.flag", { class: bar.flag }),
      h(
        "span.stack",
        { class: bar.kind, style: { height: toCssPercent(sumParts(bar.parts), axisMax) } },
        renderSegments(bar.parts),
      ),
      index % labelInterval === 0 && h("span.label", bar.label),
    );
  return h(
    ".chart",
    {
      class: bars.length > 90 && "dense",
      style: { "--axis": `${Math.max(...ticks.map((step) => axis(step).length))}ch` },
    },
    h(
      ".plot",
      ticks.map((step) => h(".rule", { style: { bottom: toCssPercent(step, axisMax) } }, h("span", axis(step)))),
      limit &&
        limit.value <= axisMax &&
        h(".rule.limit", { style: { bottom: toCssPercent(limit.value, axisMax) } }, h("em", limit.label)),
      h(".columns", bars.map(renderColumn)),
      lines.map((line) => renderPolyline(line, axisMax)),
    ),
  );
}

function renderPolyline({ values, kind }, axisMax) {
  const points = values.flatMap((value, index) => (value == null ? [] : `${index + 0.5} ${1 - value / axisMax}`));
  return h(
    "svg.curve",
    { class: kind, viewBox: `0 0 ${values.length} 1`, preserveAspectRatio: "none", "aria-hidden": true },
    h("path", { d: points.length ? `M${points.join("L")}` : "" }),
    h("path.dots", { d: points.map((point) => `M${point}h0`).join("") }),
  );
}

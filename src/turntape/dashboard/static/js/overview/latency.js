import { metadata } from "../lib/api.js";
import {
  getLatencyParts,
  getStageParts,
  renderBreakdown,
  renderColumnChart,
  renderLegend,
  renderStackedBar,
  renderWaterfall,
} from "../lib/charts.js";
import { h } from "../lib/dom.js";
import {
  formatCount,
  formatMilliseconds,
  formatPercent,
  formatPlural,
  formatSeconds,
  formatTime,
} from "../lib/format.js";
import {
  getLatencyTone,
  getMissingLatencyReason,
  renderCard,
  renderQuantity,
  renderSegmentedControl,
  renderTable,
  renderTile,
} from "../lib/parts.js";
import { buildCurrentUrl, getTurnPath } from "../lib/router.js";
import { GROUPS, getPeriods, loadStatistics, renderNoTurns } from "./trend.js";

const formatAxis = (value) => `${value} s`;
const getSlowThreshold = () => ({ value: metadata.slow_s, label: "slow" });
const SOURCE_LABELS = { caller: "at the caller's end", audio: "from the audio", events: "from events" };

export const latencyTab = {
  title: "Latency",
  load: loadStatistics,
  render({ stats, turns, overTime, groups }, scope) {
    if (!stats.turns) return renderNoTurns(scope);
    const { p50_s, p95_s, p99_s, max_s, count: measuredCount } = stats.latency;
    const renderLatency = (latencyS) =>
      h("span", { class: getLatencyTone(latencyS) }, renderQuantity(formatSeconds(latencyS)));
    return [
      h(
        ".tiles",
        renderTile("Median latency", renderLatency(p50_s), `of ${formatPlural(measuredCount, "timed turn")}`),
        renderTile("95th percentile", renderLatency(p95_s), "1 turn in 20 is slower"),
        renderTile("99th percentile", renderLatency(p99_s), `the maximum is ${formatSeconds(max_s)}`),
        renderTile("Interrupted", formatPercent(stats.interruption_rate), formatPlural(stats.interruptions, "turn")),
      ),
      renderCard(
        scope.detail ? "Turn by turn" : "Latest turns",
        "Click a bar to play the turn",
        renderTurnChart(turns, scope.detail),
      ),
      h(
        ".pair",
        measuredCount > 0 && renderCard("Latency by stage", null, renderStages(stats)),
        overTime?.length > 1 ? renderTrendCard(overTime) : measuredCount > 0 && renderHistogramCard(stats),
      ),
      h(
        ".pair",
        groups && renderGroupCard(groups, scope.parameters.by),
        overTime?.length > 1 && measuredCount > 0 && renderHistogramCard(stats),
      ),
      renderCard("Measurement sources", null, renderCoverage(stats)),
    ];
  },
};

function renderTurnChart(turns, isSingleSession) {
  const bars = turns.map((turn) => {
    const latencyS = turn.voice_to_voice_response_time;
    const parts = getLatencyParts(turn, latencyS);
    const note = latencyS == null ? `No latency: ${getMissingLatencyReason(turn)}` : turn.user_speech_text;
    return {
      parts,
      label: isSingleSession ? turn.turn_number : formatTime(turn.turn_start_time),
      name: `Turn ${turn.turn_number}, ${latencyS == null ? note : formatSeconds(latencyS)}`,
      href: getTurnPath(turn.session_id, turn.turn_number),
      flag: metadata.unanswered.includes(turn.latency_missing_reason) ? "failed" : turn.interrupted && "cut",
      tip: () => renderBreakdown(`Turn ${turn.turn_number}`, formatSeconds(latencyS), parts, formatMilliseconds, note),
    };
  });
  const renderFlagLegend = (flag, label) =>
    bars.some((bar) => bar.flag === flag) && h("li", h("b.flag", { class: flag }), label);
  const legendElement = renderLegend(metadata.stages.filter((stage) => turns.some((turn) => turn[stage.key] > 0)));
  legendElement.append(
    ...[renderFlagLegend("cut", "Interrupted"), renderFlagLegend("failed", "Unanswered")].filter(Boolean),
  );
  return [
    renderColumnChart(bars, { axis: formatAxis, limit: getSlowThreshold(), labels: isSingleSession ? 24 : 8 }),
    legendElement,
  ];
}

function renderStages(stats) {
  const parts = getStageParts(
    Object.fromEntries(Object.entries(stats.stages).map(([key, distribution]) => [key, distribution.mean_s])),
  );
  if (!parts.length) return h("p.none", "These turns were not split into stages.");
  const formatValues = ({ key }) =>
    ["mean_s", "p50_s", "p95_s"].map((name) => formatCount(1000 * stats.stages[key][name]));
  return h(
    ".waterfall.wide",
    h(
      ".waterfall-row.head",
      h("span.name", "Milliseconds"),
      h("span.track"),
      ["mean", "p50", "p95"].map((name) => h("span.n", name)),
    ),
    renderWaterfall(parts, formatValues),
  );
}

function renderTrendCard(points) {
  const bars = getPeriods(points).map((period, index) => {
    const { stages, p50_s, p95_s, turns } = points[index];
    const parts = getLatencyParts(stages, p50_s);
    return {
      ...period,
      parts,
      tip: () =>
        renderBreakdown(
          period.name,
          formatPlural(turns, "turn"),
          parts,
          formatMilliseconds,
          `p50 ${formatSeconds(p50_s)}, p95 ${formatSeconds(p95_s)}`,
        ),
    };
  });
  const lines = ["p95", "p50"].map((kind) => ({ kind, values: points.map((point) => point[`${kind}_s`]) }));
  return renderCard(
    "Over time",
    h(
      "ul.legend",
      h("li", "Bars: mean"),
      lines.map(({ kind }) => h("li", h("i.stroke", { class: kind }), kind)),
    ),
    renderColumnChart(bars, { axis: formatAxis, lines, limit: getSlowThreshold(), labels: 6 }),
  );
}

function renderHistogramCard({ histogram }) {
  const bars = histogram.map(({ from_s, to_s, turns }) => {
    const name = `${formatPlural(turns, "turn")} ${to_s == null ? `over ${formatSeconds(from_s)}` : `from ${formatSeconds(from_s)} to ${formatSeconds(to_s)}`}`;
    const colour = from_s >= metadata.slow_s ? "var(--bad)" : "var(--faint)";
    return { parts: [{ value: turns, colour }], label: formatAxis(Number(from_s.toFixed(2))), name, tip: () => name };
  });
  return renderCard("Latency distribution", "Turns", renderColumnChart(bars, { axis: formatCount, labels: 6 }));
}

function renderGroupCard(groups, by = "release") {
  const getTotalLatency = ({ stages, p50_s }) =>
    getLatencyParts(stages, p50_s).reduce((sum, part) => sum + part.value, 0);
  const maxLatencyS = Math.max(...groups.map(getTotalLatency));
  const rows = groups.map((group, index) => ({ ...group, before: groups[index - 1]?.p50_s })).toReversed();
  return renderCard(
    `By ${by}`,
    renderSegmentedControl("by", GROUPS, by),
    renderTable(
      [
        [GROUPS[by], createGroupLinkCell(by), "name"],
        [
          "Mean",
          ({ label, stages, p50_s }) =>
            renderStackedBar(getLatencyParts(stages, p50_s), maxLatencyS, () =>
              renderBreakdown(label, "", getStageParts(stages), formatMilliseconds),
            ),
          "grow",
        ],
        ["p50", ({ p50_s }) => formatSeconds(p50_s), "n"],
        ["Change", renderChange, "n optional"],
        ["p95", ({ p95_s }) => formatSeconds(p95_s), "n"],
      ],
      rows,
    ),
  );
}

export const createGroupLinkCell =
  (by) =>
  ({ label }) =>
    label ? h("a", { href: buildCurrentUrl({ [by]: label, skip: null }) }, label) : h("span.unknown", "not set");

function renderChange({ p50_s, before }) {
  if (p50_s == null || before == null) return "";
  const difference = p50_s - before;
  let tone = difference > 0 ? "bad" : "good";
  if (Math.abs(difference) < 0.05 * before) tone = "muted";
  return h("span", { class: tone }, difference < 0 ? "−" : "+", formatMilliseconds(Math.abs(difference)));
}

const renderCoverage = ({ sources, missing }) =>
  h(
    "ul.counts",
    Object.entries(sources).map(([source, turns]) =>
      h("li", h("b", formatCount(turns)), `timed ${SOURCE_LABELS[source] ?? "by another program"}`),
    ),
    Object.entries(missing).map(([reason, turns]) =>
      h(
        "li",
        h("b", { class: metadata.unanswered.includes(reason) && "bad" }, formatCount(turns)),
        `not timed: ${getMissingLatencyReason({ latency_missing_reason: reason })}`,
      ),
    ),
  );

import { getJson } from "../lib/api.js";
import { getStage, renderBreakdown, renderColumnChart, renderLegend, renderStackedBar } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import {
  formatCompact,
  formatCost,
  formatCount,
  formatDuration,
  formatPercent,
  formatPlural,
  formatRecentTime,
  formatTime,
} from "../lib/format.js";
import {
  getSessionTitle,
  renderAmount,
  renderCard,
  renderSegmentedControl,
  renderSessionCost,
  renderSwatch,
  renderTable,
  renderTile,
  renderTurnCost,
} from "../lib/parts.js";
import { buildCurrentUrl, getTurnPath } from "../lib/router.js";
import { createGroupLinkCell } from "./latency.js";
import { GROUPS, getPeriods, loadStatistics, renderNoTurns } from "./trend.js";

const SERVICES = { stt: "Speech to text", llm: "LLM", tts: "Text to speech" };
const getService = (name) => ({ label: SERVICES[name], colour: getStage(`${name}_s`).colour });
const getCostParts = (row, suffix) =>
  Object.keys(SERVICES).map((name) => ({ ...getService(name), value: row[name + suffix] ?? 0 }));
const renderServiceLegend = () => renderLegend(Object.keys(SERVICES).map(getService));
const formatAxis = (usd) => `$${usd.toLocaleString("en", { maximumFractionDigits: 8 })}`;

export const costTab = {
  title: "Cost",
  async load(scope) {
    const mostExpensive = !scope.detail && getJson("/sessions", { ...scope.filter, sort: "cost", limit: 8 });
    return { ...(await loadStatistics(scope)), mostExpensive: (await mostExpensive).items };
  },
  render({ stats, turns, overTime, groups, mostExpensive }, scope) {
    if (!stats.turns) return renderNoTurns(scope);
    const { cost } = stats;
    const costFlags = { estimated: cost.estimated_turns, partial: cost.unpriced_turns };
    const unheardNote =
      cost.total_usd > 0 && cost.unheard_usd != null
        ? `${formatPercent(cost.unheard_usd / cost.total_usd)} of the total`
        : "interrupted or discarded";
    const { by = "release" } = scope.parameters;
    return [
      h(
        ".tiles",
        renderTile("Total cost", renderAmount(cost.total_usd, costFlags), describePriceCoverage(cost, stats.turns)),
        renderTile(
          "Per minute",
          renderAmount(cost.per_minute_usd, costFlags),
          `over ${formatDuration(60 * stats.minutes)} of calls`,
        ),
        renderTile("Per turn", renderAmount(cost.per_turn_usd, costFlags), [
          renderAmount(cost.per_session_usd, costFlags),
          " per session",
        ]),
        renderTile("Unheard output", renderAmount(cost.unheard_usd, costFlags), unheardNote),
      ),
      renderCard(
        scope.detail ? "Turn by turn" : "Latest turns",
        describeCostMarkers(turns),
        renderTurnChart(turns, scope.detail),
        renderServiceLegend(),
      ),
      h(
        ".pair",
        renderCard("By provider", null, renderProviderTable(cost)),
        renderCard("Usage", null, renderUsage(cost)),
      ),
      scope.detail
        ? renderCard("Each turn", null, renderTurnTable(turns))
        : [
            h(
              ".pair",
              overTime.length > 1 && renderCard("Over time", null, renderTrendChart(overTime), renderServiceLegend()),
              renderCard(`By ${by}`, renderSegmentedControl("by", GROUPS, by), renderGroupTable(groups, by)),
            ),
            renderCard("Most expensive sessions", null, renderSessionTable(mostExpensive)),
          ],
    ];
  },
};

function describePriceCoverage({ estimated_turns, unpriced_turns }, turns) {
  const notes = [
    estimated_turns && `${formatPlural(estimated_turns, "turn")} estimated`,
    unpriced_turns && `${formatPlural(unpriced_turns, "turn")} unpriced`,
  ];
  return notes.filter(Boolean).join(", ") || `all ${formatPlural(turns, "turn")} priced`;
}

const describeCostMarkers = (turns) =>
  [
    turns.some((turn) => turn.cost_estimated) && "Stripes: estimated",
    turns.some((turn) => turn.cost_usd == null) && "?: unknown",
  ]
    .filter(Boolean)
    .join(" · ");

function renderTurnChart(turns, isSingleSession) {
  const bars = turns.map((turn) => {
    const parts = getCostParts(turn, "_cost_usd");
    const note =
      turn.cost_missing_reason ?? `${formatCount(turn.input_tokens)} tokens in, ${formatCount(turn.output_tokens)} out`;
    return {
      parts,
      label: isSingleSession ? turn.turn_number : formatTime(turn.turn_start_time),
      name: `Turn ${turn.turn_number}, ${formatCost(turn.cost_usd)}`,
      href: getTurnPath(turn.session_id, turn.turn_number),
      kind: turn.cost_estimated && "striped",
      flag: turn.cost_usd == null && "unpriced",
      tip: () => renderBreakdown(`Turn ${turn.turn_number}`, renderTurnCost(turn), parts, formatCost, note),
    };
  });
  return renderColumnChart(bars, { axis: formatAxis, labels: isSingleSession ? 24 : 8 });
}

function renderTrendChart(points) {
  const bars = getPeriods(points).map((period, index) => {
    const parts = getCostParts(points[index], "_usd");
    return {
      ...period,
      parts,
      tip: () => renderBreakdown(period.name, formatCost(points[index].cost_usd), parts, formatCost),
    };
  });
  return renderColumnChart(bars, { axis: formatAxis, labels: 6 });
}

function renderProviderTable({ by_provider: rows }) {
  if (!rows.length) return h("p.none", "No provider is on record for these calls.");
  const maxCost = Math.max(...rows.map((row) => row.cost_usd));
  return renderTable(
    [
      [
        "Service",
        (row) => [
          renderSwatch(getService(row.stage).colour),
          row.model ?? row.provider ?? SERVICES[row.stage],
          row.model && h("span.muted", ` ${row.provider ?? ""}`),
        ],
        "name",
      ],
      ["", (row) => renderStackedBar([{ ...getService(row.stage), value: row.cost_usd ?? 0 }], maxCost), "grow"],
      ["Cost", (row) => renderAmount(row.cost_usd, { unknownReason: "No price is known for this model" }), "n"],
    ],
    rows,
  );
}

function renderUsage(cost) {
  const renderTokens = (value) => renderAmount(value, { estimated: cost.estimated_turns, format: formatCompact });
  const cacheHitNote =
    cost.input_tokens &&
    cost.cached_tokens != null &&
    `${formatPercent(cost.cached_tokens / cost.input_tokens)} of the input`;
  const renderUsageTile = (name, label, value, note) =>
    h(".tile", h("h3", renderSwatch(getService(name).colour), label), h(".value", value), note ? h("p", note) : null);
  return h(
    ".usage",
    renderUsageTile("llm", "Tokens in", renderTokens(cost.input_tokens)),
    renderUsageTile("llm", "Cached", renderAmount(cost.cached_tokens, { format: formatCompact }), cacheHitNote),
    renderUsageTile("llm", "Tokens out", renderTokens(cost.output_tokens)),
    renderUsageTile("stt", "Transcribed", renderAmount(cost.stt_audio_s, { format: formatDuration })),
    renderUsageTile("tts", "Characters", renderAmount(cost.tts_characters, { format: formatCompact })),
  );
}

function renderTurnTable(turns) {
  const formatAlignedCost = (usd) => formatCost(usd, 6);
  const createExactCell =
    (name, format = formatAlignedCost) =>
    (turn) =>
      renderAmount(turn[name], { unknownReason: turn.cost_missing_reason, format });
  const createEstimableCell =
    (name, format = formatAlignedCost) =>
    (turn) =>
      renderTurnCost(turn, turn[name], format);
  return renderTable(
    [
      [
        "Turn",
        (turn) =>
          h(
            "a",
            { href: getTurnPath(turn.session_id, turn.turn_number) },
            h("span.ordinal", turn.turn_number),
            turn.user_speech_text ?? turn.llm_response_text,
          ),
        "grow",
      ],
      ["In", createEstimableCell("input_tokens", formatCount), "n"],
      ["Cached", createExactCell("cached_tokens", formatCount), "n optional"],
      ["Out", createEstimableCell("output_tokens", formatCount), "n"],
      ["STT", createExactCell("stt_cost_usd"), "n optional"],
      ["LLM", createEstimableCell("llm_cost_usd"), "n optional"],
      ["TTS", createExactCell("tts_cost_usd"), "n optional"],
      ["Unheard", createExactCell("unheard_cost_usd"), "n optional"],
      ["Total", createEstimableCell("cost_usd"), "n"],
    ],
    turns,
  );
}

function renderGroupTable(groups, by) {
  const getPerTurnParts = (group) =>
    getCostParts(group, "_usd").map((part) => ({ ...part, value: part.value / (group.turns || 1) }));
  const maxCost = Math.max(...groups.map((group) => getPerTurnParts(group).reduce((sum, part) => sum + part.value, 0)));
  return renderTable(
    [
      [GROUPS[by], createGroupLinkCell(by), "name"],
      [
        "",
        (group) =>
          renderStackedBar(getPerTurnParts(group), maxCost, () =>
            renderBreakdown(group.label, "per turn", getPerTurnParts(group), formatCost),
          ),
        "grow",
      ],
      ["Per turn", (group) => renderAmount(group.cost_per_turn_usd), "n"],
      ["Total", (group) => renderAmount(group.cost_usd), "n"],
    ],
    groups.toReversed(),
  );
}

const renderSessionTable = (sessions) =>
  renderTable(
    [
      [
        "Session",
        (session) => h("a", { href: buildCurrentUrl({ session: session.session_id }) }, getSessionTitle(session)),
        "grow",
      ],
      ["Started", (session) => formatRecentTime(session.started_at), "optional"],
      ["Turns", (session) => formatCount(session.turn_count), "n"],
      ...Object.entries({ In: "input_tokens", Cached: "cached_tokens", Out: "output_tokens" }).map(
        ([heading, name]) => [
          heading,
          (session) => renderAmount(session[name], { estimated: session.cost_estimated, format: formatCount }),
          "n optional",
        ],
      ),
      ["Cost", renderSessionCost, "n"],
    ],
    sessions,
  );

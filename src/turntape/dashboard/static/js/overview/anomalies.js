import { getJson, metadata } from "../lib/api.js";
import { getStage } from "../lib/charts.js";
import { h, renderIcon } from "../lib/dom.js";
import { formatCount, formatRecentTime } from "../lib/format.js";
import { renderCard, renderEmptyState, renderPager, renderSwatch } from "../lib/parts.js";
import { buildCurrentUrl, getTurnPath } from "../lib/router.js";

export const anomaliesTab = {
  title: "Anomalies",
  async load({ filter, parameters: { kind, offset, noted: observationOffset, marked: markOffset } }) {
    const [anomalyPage, observationPage, markPage] = await Promise.all([
      getJson("/anomalies", { ...filter, kind, offset, limit: 20 }),
      getJson("/observations", { ...filter, offset: observationOffset, limit: 5 }),
      getJson("/marks", { ...filter, offset: markOffset, limit: 8 }),
    ]);
    return { anomalyPage, observed: observationPage, marks: markPage };
  },
  render: ({ anomalyPage, observed: observationPage, marks: markPage }, { parameters: { kind } }) =>
    h(
      ".pair.uneven",
      renderCard(
        "Anomalies",
        anomalyPage.total > 0 && formatCount(anomalyPage.total),
        renderKindFilter(anomalyPage.counts, kind),
        anomalyPage.total
          ? h(".findings", anomalyPage.items.map(renderFinding))
          : renderEmptyState(
              "check",
              "No anomalies",
              "Slow turns, spikes, errors, unanswered callers and a bot that talks over them would be listed here.",
            ),
        renderPager(anomalyPage, "offset"),
      ),
      h(
        ".card-column",
        renderCard(
          "Observations",
          observationPage.total > 0 && formatCount(observationPage.total),
          observationPage.total
            ? h(".findings", observationPage.items.map(renderFinding))
            : h("p.none", "No observations on context size, caching or cost."),
          renderPager(observationPage, "noted"),
        ),
        renderCard(
          "Marked turns",
          markPage.total > 0 && formatCount(markPage.total),
          markPage.total
            ? h(".findings", markPage.items.map(renderMark))
            : h("p.none", "Open a turn to mark it good or bad. Marks and notes export with it."),
          renderPager(markPage, "marked"),
        ),
      ),
    ),
};

function renderKindFilter(counts, current) {
  const renderLink = (kind, ...label) =>
    h("a.chip", { href: buildCurrentUrl({ kind, offset: null }), "aria-current": kind === current }, label);
  const nonZeroCounts = Object.entries(counts).filter(([, total]) => total);
  return (
    (nonZeroCounts.length > 1 || current) &&
    h(
      "nav.kinds",
      renderLink(undefined, "All"),
      nonZeroCounts.map(([kind, total]) => renderLink(kind, metadata.kinds[kind], h("b", formatCount(total)))),
    )
  );
}

const renderListItem = (item, tone, iconName, title, text, timestamp) =>
  h(
    "a.finding",
    { href: getTurnPath(item.session_id, item.turn_number) },
    h(".badge", { class: tone }, renderIcon(iconName)),
    h(
      "div",
      h("h3", title),
      text && h("p", text),
      h(
        "p.meta",
        h("span", formatRecentTime(timestamp)),
        h("span", item.turn_number ? `turn ${item.turn_number}` : "entire call"),
      ),
    ),
    renderIcon("play"),
  );

function renderStageChip(key) {
  const stage = getStage(key);
  return stage && h("span.chip", renderSwatch(stage.colour), stage.label);
}

const renderFinding = (item) =>
  renderListItem(
    item,
    item.anomaly && "bad",
    item.anomaly ? "alert" : "eye",
    [item.title, item.anomaly && renderStageChip(item.stage)],
    item.message,
    item.at,
  );

const renderMark = (item) =>
  renderListItem(
    item,
    item.mark,
    { good: "check", bad: "cross" }[item.mark] ?? "edit",
    item.mark ? `Marked ${item.mark}` : "Note",
    item.note,
    item.marked_at,
  );

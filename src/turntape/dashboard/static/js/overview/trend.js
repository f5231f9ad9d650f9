// Data loading and empty states shared by the Latency and Cost tabs.

import { getJson } from "../lib/api.js";
import { formatDay, formatTime } from "../lib/format.js";
import { renderEmptyState } from "../lib/parts.js";
import { buildCurrentUrl, getQuery } from "../lib/router.js";
import { FILTERS } from "./sessions.js";

export const GROUPS = { release: "Release", prompt: "Prompt", model: "Model" };
const DAY_S = 86_400;

/** Loads statistics and turns. Without a selected session, loads the latest turns and the trends. */
export async function loadStatistics({ filter, detail, parameters }) {
  const [stats, latest, overTime, groups] = await Promise.all([
    getJson("/stats", filter),
    !detail && getJson("/turns", { ...filter, limit: innerWidth < 700 ? 30 : 72 }),
    !detail && getJson("/trend", filter),
    !detail && getJson("/trend", { ...filter, by: parameters.by ?? "release" }),
  ]);
  return {
    stats,
    turns: detail ? detail.turns : latest.items.toReversed(),
    overTime: overTime.items,
    groups: groups.items,
  };
}

/** Returns a label for each trend point, and a link that filters the view to its period. */
export function getPeriods(points) {
  const spanS = points.at(-1).started_at - points[0].started_at;
  return points.map((point, index) => ({
    label: spanS > 3 * DAY_S ? formatDay(point.started_at) : formatTime(point.started_at),
    name: point.label,
    href: buildCurrentUrl({
      since: toIsoTime(point.started_at),
      until: points[index + 1] ? toIsoTime(points[index + 1].started_at) : getQuery().until,
      skip: null,
    }),
  }));
}

const toIsoTime = (timestamp) => new Date(1000 * timestamp).toISOString().replace(".000", "");

export function renderNoTurns({ detail }) {
  if (detail) {
    return renderEmptyState(
      "wave",
      "No turns yet",
      detail.session.live ? "The first one appears here as soon as it ends." : "This call ended before anybody spoke.",
    );
  }
  if (FILTERS.some((name) => getQuery()[name]))
    return renderEmptyState("search", "No call matches", "Try fewer words, or a longer period.");
  return renderEmptyState(
    "wave",
    "Make your first call",
    "Start a bot and talk to it in the browser. Each turn appears here as it ends, with its latency.",
    "turntape up",
  );
}

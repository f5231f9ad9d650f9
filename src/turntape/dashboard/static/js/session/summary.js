import { h } from "../lib/dom.js";
import { formatClock, formatDateTime, formatIdentifier, formatPlural } from "../lib/format.js";
import { renderChip, renderLiveChip } from "../lib/parts.js";

const FAILED_END_REASONS = ["error", "crashed"];

/** Renders the metadata line under a session's title. */
export function renderSessionMetadata(session) {
  const dropped = Object.entries(session.dropped ?? {}).map(
    ([sink, droppedCount]) => `${sink} dropped ${formatPlural(droppedCount, "record")}`,
  );
  return h(
    "p.meta",
    session.live && renderLiveChip(),
    h("span", formatDateTime(session.started_at)),
    h("span", formatClock(session.duration_s)),
    h("span", formatPlural(session.turn_count, "turn")),
    h("span.id", session.session_id),
    [session.llm_model, session.release, session.environment, ...session.tags].map(
      (label) => label && renderChip(label),
    ),
    FAILED_END_REASONS.includes(session.end_reason) && renderChip(formatIdentifier(session.end_reason), "bad"),
    dropped.map((text) => renderChip(text, "bad")),
  );
}

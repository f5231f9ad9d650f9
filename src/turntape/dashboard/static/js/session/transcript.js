import { metadata } from "../lib/api.js";
import { getLatencyParts, renderStackedBar } from "../lib/charts.js";
import { h, renderIcon } from "../lib/dom.js";
import { formatClock } from "../lib/format.js";
import { getMissingLatencyReason, renderChip, renderLatencyChip } from "../lib/parts.js";
import { getTurnPath } from "../lib/router.js";

/** Renders the LLM response, with its unspoken part struck through. */
export const renderResponse = (turn) => [
  turn.llm_response_text,
  turn.unspoken_text && [" ", h("del", { title: "Generated but never played" }, turn.unspoken_text)],
];

export function renderTranscriptTurn(turn, anomaly) {
  const latencyS = turn.voice_to_voice_response_time;
  const isUnanswered = metadata.unanswered.includes(turn.latency_missing_reason);
  const renderLine = (speaker, text) =>
    h("p.line", { class: speaker }, h("b", speaker), h("span", { dir: "auto" }, text));
  const badges = [
    latencyS != null && [
      renderLatencyChip(latencyS),
      renderStackedBar(getLatencyParts(turn, latencyS), Math.max(latencyS, 1.5 * metadata.slow_s)),
    ],
    isUnanswered && renderChip(getMissingLatencyReason(turn), "bad", "alert"),
    turn.interrupted && renderChip("Interrupted", "warn", "bolt"),
    anomaly && !isUnanswered && renderChip(anomaly.title, "bad", "alert"),
    turn.evals.some((result) => result.outcome === "fail") && renderChip("Eval failed", "bad"),
    turn.mark && renderChip(turn.mark === "good" ? "Good" : "Bad", turn.mark, turn.mark === "good" ? "check" : "cross"),
  ].filter(Boolean);
  return h(
    "a.exchange",
    { href: getTurnPath(turn.session_id, turn.turn_number), draggable: "false" },
    h(".when", h("b", turn.turn_number), renderIcon("play"), formatClock(turn.audio_start_s)),
    h(
      "div",
      turn.user_speech_text && renderLine("caller", turn.user_speech_text),
      badges.length > 0 && h(".between", badges),
      (turn.llm_response_text || turn.unspoken_text) && renderLine("bot", renderResponse(turn)),
    ),
  );
}

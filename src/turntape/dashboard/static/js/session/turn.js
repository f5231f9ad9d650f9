// The inspector's view of one turn.

import { sendJson } from "../lib/api.js";
import { getLatencyParts, renderWaterfall } from "../lib/charts.js";
import { h, renderIcon } from "../lib/dom.js";
import { formatCount, formatIdentifier, formatMilliseconds, formatPlural, formatSeconds } from "../lib/format.js";
import { renderMessage } from "../lib/messages.js";
import {
  getLatencyTone,
  getMissingLatencyReason,
  renderAmount,
  renderCode,
  renderDefinitionList,
  renderDetails,
  renderOutcomeChip,
  renderQuantity,
  renderTraceLink,
  renderTurnCost,
  showToast,
} from "../lib/parts.js";
import { buildUrl, getTurnPath } from "../lib/router.js";
import { renderResponse } from "./transcript.js";

const SOURCE_LABELS = {
  caller: "Timed at the caller's end",
  audio: "Timed from the audio",
  events: "Timed from events",
};
const renderSection = (title, ...body) => h("section.part", h("h3", title), body);

export const renderEvalResult = (result) =>
  h(".result", renderOutcomeChip(result.outcome), h("b", result.check), h("span", result.reason));
export const renderFindingNotice = (finding) =>
  h(
    "p.notice",
    { class: finding.anomaly && "bad" },
    renderIcon(finding.anomaly ? "alert" : "eye"),
    h("span", h("b", finding.title, ". "), finding.message),
  );

export function renderTurnDetail({ turn, llm_calls, tool_calls, findings, trace_url }, hasAudio, onMarked) {
  const latencyS = turn.voice_to_voice_response_time;
  const path = getTurnPath(turn.session_id, turn.turn_number);
  return [
    h(
      "header",
      h(
        "div",
        h("h2", `Turn ${turn.turn_number}`),
        latencyS == null
          ? h("p.muted", `No latency: ${getMissingLatencyReason(turn)}.`)
          : h(
              "p.turn-latency",
              h("span.value", { class: getLatencyTone(latencyS) }, renderQuantity(formatSeconds(latencyS))),
              SOURCE_LABELS[turn.latency_source] ?? "Voice to voice",
            ),
      ),
      h(
        ".actions",
        renderTraceLink(trace_url),
        hasAudio &&
          h(
            "a.button",
            {
              href: `/api${path}/audio`,
              download: "",
              "aria-label": "Save this turn's audio",
              tip: () => "Save this turn's audio",
            },
            renderIcon("save"),
          ),
      ),
    ),
    latencyS != null && h(".waterfall", renderWaterfall(getLatencyParts(turn, latencyS))),
    renderMarkForm(turn, path, onMarked),
    findings.map(renderFindingNotice),
    (turn.errors ?? []).map((error) =>
      h("p.notice.bad", renderIcon("alert"), h("span", h("b", error.stage.toUpperCase(), ": "), error.message)),
    ),
    (turn.llm_response_text || turn.unspoken_text) &&
      renderSection(
        "LLM response",
        h("p.response-text", { dir: "auto" }, renderResponse(turn)),
        turn.interrupted && h("p.muted", describeInterruption(turn)),
      ),
    tool_calls.length > 0 && renderSection("Tools", tool_calls.map(renderToolCall)),
    turn.evals.length > 0 && renderSection("Evals", turn.evals.map(renderEvalResult)),
    llm_calls.length > 0 &&
      renderSection(
        "LLM context",
        llm_calls.map((call, index) => renderLlmCall(call, index === llm_calls.length - 1)),
      ),
    renderSection(
      "Usage",
      renderDefinitionList({
        Cost: renderTurnCost(turn),
        "Tokens in": renderTurnCost(turn, turn.input_tokens, formatCount),
        Cached: renderAmount(turn.cached_tokens, { format: formatCount }),
        "Tokens out": renderTurnCost(turn, turn.output_tokens, formatCount),
        Unheard: renderAmount(turn.unheard_cost_usd),
        "Gap at the server": turn.server_gap_s == null ? null : formatSeconds(turn.server_gap_s),
      }),
    ),
  ];
}

const describeInterruption = ({ kept_talking_s, spoken_text_estimated }) => [
  kept_talking_s == null
    ? "The caller interrupted. "
    : `The caller interrupted, and the bot stopped ${formatMilliseconds(kept_talking_s)} later. `,
  spoken_text_estimated && "The last played word is an estimate.",
];

function renderMarkForm(turn, path, onMarked) {
  let { mark } = turn;
  let saveQueue = Promise.resolve();
  const note = h("input", {
    value: turn.note,
    placeholder: "Add a note",
    "aria-label": "Note",
    maxlength: 4000,
    "data-key": "note",
    onchange: saveMark,
  });
  const renderButton = (value, iconName) =>
    h(
      "button",
      {
        type: "button",
        class: value,
        "data-key": value,
        "aria-pressed": mark === value,
        onclick() {
          mark = mark === value ? null : value;
          saveMark();
        },
      },
      renderIcon(iconName),
      formatIdentifier(value),
    );
  const buttons = [renderButton("good", "check"), renderButton("bad", "cross")];

  function saveMark() {
    const body = { mark, note: note.value };
    saveQueue = saveQueue
      .then(() => sendJson("PUT", `${path}/mark`, body))
      .then(
        () => {
          for (const button of buttons) button.ariaPressed = button.dataset.key === body.mark;
          onMarked();
        },
        (error) => showToast(`The mark was not saved. ${error.message}`),
      );
  }

  function onsubmit(event) {
    event.preventDefault();
    note.blur();
  }

  return h("form.mark-form", { onsubmit }, buttons, note);
}

const renderToolCall = (call) =>
  renderDetails(
    [h("code", call.name), renderOutcomeChip(call.outcome), h("span.n", formatMilliseconds(call.duration_s))],
    h(
      ".tool-io",
      h("h4", "Arguments"),
      renderCode(call.arguments),
      h("h4", call.error ? "Error" : "Result"),
      renderCode(call.error ?? call.result),
    ),
    true,
  );

function renderLlmCall(call, open) {
  const EXPANDED_MESSAGE_COUNT = 4;
  const earlierMessages = call.context.slice(0, -EXPANDED_MESSAGE_COUNT);
  return renderDetails(
    [
      h("b", call.model ?? call.provider),
      renderOutcomeChip(call.outcome),
      h("span.n", formatPlural(call.context.length, "message")),
    ],
    [
      earlierMessages.length > 0 &&
        h(
          "button.ghost.more",
          { onclick: ({ currentTarget }) => currentTarget.replaceWith(...earlierMessages.map(renderMessage)) },
          `Show ${formatPlural(earlierMessages.length, "earlier message")}`,
        ),
      call.context.slice(-EXPANDED_MESSAGE_COUNT).map(renderMessage),
      h(
        "a.more",
        { href: buildUrl("/traces", { session: call.session_id, request: call.id }) },
        "The full request and its response",
      ),
    ],
    open,
  );
}

import { getJson } from "../lib/api.js";
import { getStage, renderBreakdown, renderStackedBar } from "../lib/charts.js";
import { h, renderIcon } from "../lib/dom.js";
import { formatCount, formatDay, formatMilliseconds, formatPlural, formatTimeWithSeconds } from "../lib/format.js";
import { renderContinueLink, renderMessage } from "../lib/messages.js";
import {
  getOutcomeTone,
  renderAmount,
  renderCard,
  renderChip,
  renderCode,
  renderDefinitionList,
  renderDetails,
  renderEmptyState,
  renderOutcomeChip,
  renderSegmentedControl,
  renderTraceLink,
} from "../lib/parts.js";
import { buildCurrentUrl, getTurnPath } from "../lib/router.js";

const OUTCOMES = { all: "All", error: "Errors", cancelled: "Cancelled" };
const EXPANDED_MESSAGE_COUNT = 3;

// A stored request is immutable. Caching its element avoids a fetch, and keeps its sections expanded, on each poll.
let cachedRequest = {};

export const tracesTab = {
  title: "Traces",
  polls: true,
  filters: [],
  subtitle: "Every LLM request, from calls and through the proxy",
  async load({ parameters: { session, thread, outcome, before, request } }) {
    const sessionId = session ?? thread;
    const page = await getJson("/requests", { session: sessionId, outcome, before, limit: 14 });
    const id = request ?? page.items[0]?.id;
    const key = `${id} ${sessionId && sessionId + page.items[0]?.id}`;
    if (id && key !== cachedRequest.key) {
      const detail = await getJson(`/requests/${encodeURIComponent(id)}`);
      const head = detail.summary.reply_hash ?? detail.summary.context_hash;
      const tree = (sessionId || head) && (await getJson("/tree", { session: sessionId, message: head }));
      cachedRequest = {
        key,
        element: h(
          ".card-column",
          renderRequestCard(detail),
          tree?.items.length > 0 && renderTreeCard(tree.items, head),
        ),
      };
    }
    return { page, id };
  },
  render({ page, id }, { parameters: { outcome, before, thread, request } }) {
    if (!id && !outcome && !before) {
      return renderEmptyState(
        "tool",
        "No requests yet",
        "Each LLM request of a call is listed here. Through the proxy, so is any other application's, as it was sent and answered.",
        "turntape proxy",
      );
    }
    const maxDurationS = Math.max(...page.items.map((item) => item.duration_s));
    const renderPageLink = (label, beforeTimestamp) =>
      h("a.button.ghost", { href: buildCurrentUrl({ before: beforeTimestamp, request: null }) }, label);
    return h(
      ".pair.uneven.traces",
      { class: request && "opened" },
      renderCard(
        "Requests",
        renderSegmentedControl("outcome", OUTCOMES, outcome, { before: null, request: null }),
        thread &&
          h(
            "nav.kinds",
            h("a.chip", { href: buildCurrentUrl({ thread: null }), "aria-current": true }, thread, renderIcon("cross")),
          ),
        page.items.length
          ? page.items.map((item) => renderRow(item, item.id === id, maxDurationS))
          : h("p.none", "None."),
        h(
          "nav.pager",
          h("span"),
          before && renderPageLink("Newest", null),
          page.next_before && renderPageLink("Older", page.next_before),
        ),
      ),
      id && cachedRequest.element,
    );
  },
};

function getTimingParts({ first_token_s: firstTokenS, duration_s: durationS }) {
  if (firstTokenS == null) return [{ label: "No first token", colour: "var(--faint)", value: durationS ?? 0 }];
  return [
    { ...getStage("llm_s"), value: firstTokenS },
    { label: "After the first token", colour: "var(--faint)", value: (durationS ?? firstTokenS) - firstTokenS },
  ];
}

const renderRow = (request, current, maxDurationS) =>
  h(
    "a.request",
    { href: buildCurrentUrl({ request: request.id }), "aria-current": current },
    h("i.dot", { class: getOutcomeTone(request.outcome) }),
    h("span.preview", request.asked ?? (request.path ? `${request.method} ${request.path}` : "LLM request")),
    renderStackedBar(getTimingParts(request), maxDurationS, () =>
      renderBreakdown(
        request.model,
        formatMilliseconds(request.duration_s),
        getTimingParts(request),
        formatMilliseconds,
      ),
    ),
    h("span.n", formatMilliseconds(request.duration_s)),
    h(
      "p.meta",
      [
        formatTimeWithSeconds(request.started_at),
        request.model ?? request.provider,
        request.turn_number ? `turn ${request.turn_number}` : request.app,
        request.status,
      ].map((text) => text && h("span", text)),
      request.outcome !== "ok" && h("span", { class: getOutcomeTone(request.outcome) }, request.outcome),
    ),
  );

function renderRequestCard({ summary, context, reply, attempts, trace_url }) {
  const { session_id: session, turn_number: turn, estimated } = summary;
  const renderTokens = (name) => renderAmount(summary[name], { estimated, format: formatCount });
  const earlierMessages = context.slice(0, -EXPANDED_MESSAGE_COUNT);
  const links = h(
    ".actions",
    renderTraceLink(trace_url),
    turn != null
      ? h("a.button", { href: getTurnPath(session, turn) }, renderIcon("play"), `Turn ${turn}`)
      : session && h("a.button", { href: buildCurrentUrl({ thread: session, before: null }) }, "Its session"),
  );
  return renderCard(
    [summary.model ?? summary.provider, " ", renderOutcomeChip(summary.outcome)],
    links,
    renderDefinitionList({
      Started: `${formatDay(summary.started_at)}, ${formatTimeWithSeconds(summary.started_at)}`,
      "First token": renderAmount(summary.first_token_s, { format: formatMilliseconds }),
      Duration: renderAmount(summary.duration_s, { format: formatMilliseconds }),
      Cost: renderAmount(summary.cost_usd, { estimated }),
      "Tokens in": renderTokens("input_tokens"),
      Cached: renderAmount(summary.cached_tokens, { format: formatCount }),
      "Tokens out": renderTokens("output_tokens"),
      "Stop reason": summary.stop_reason,
    }),
    summary.error && h("p.notice.bad", renderIcon("alert"), h("span", summary.error)),
    context.length > 0 &&
      h(
        "section.part",
        h("h3", "Request"),
        earlierMessages.length > 0 &&
          renderDetails(formatPlural(earlierMessages.length, "earlier message"), earlierMessages.map(renderMessage)),
        context.slice(-EXPANDED_MESSAGE_COUNT).map(renderMessage),
      ),
    reply && h("section.part", h("h3", "Response"), renderMessage(reply)),
    h(
      "section.part",
      h("h3", "Raw HTTP"),
      attempts.length
        ? attempts.map(renderAttempt)
        : h("p.muted", "Headers and raw bodies are kept for requests that go through the proxy."),
    ),
  );
}

function renderAttempt({ method, path, status, ending, problem, duration_s, request, response }) {
  const renderHttpMessage = (title, { headers, body, body_bytes }) => {
    const isComplete = new Blob([body]).size >= body_bytes;
    return renderDetails(
      [title, h("span.n", isComplete ? "" : "the start of ", formatPlural(body_bytes, "byte"))],
      [renderCode(headers.map(([name, value]) => `${name}: ${value}`).join("\n")), body && renderCode(body)],
    );
  };
  return h(
    ".attempt",
    h(
      ".result",
      renderChip(status ?? ending, status < 400 && ending === "complete" ? "good" : "bad"),
      h("code", `${method} ${path}`),
      h("span.n", formatMilliseconds(duration_s)),
    ),
    problem && h("p.muted", problem),
    renderHttpMessage("Sent", request),
    renderHttpMessage("Received", response),
  );
}

function renderTreeCard(rows, head) {
  const tree = h(
    ".tree",
    rows.map((node) =>
      h(
        ".tree-node",
        { "aria-current": node.hash === head },
        h(
          "span.guide",
          [...node.guide].filter((_, index) => index % 3 === 0).map((line) => h("i", { "data-line": line })),
        ),
        h("i.tree-dot", { "data-role": node.role }),
        h("b.role", { "data-role": node.role }, node.role),
        h("span.preview", { tip: () => node.text.slice(0, 600) || "(empty)" }, node.text),
        node.hidden_branches > 0 && renderChip(`+${node.hidden_branches}`),
        renderContinueLink(node.hash),
      ),
    ),
  );
  requestAnimationFrame(
    () => (tree.scrollTop = (tree.querySelector("[aria-current]")?.offsetTop ?? 0) - tree.clientHeight / 2),
  );
  return renderCard("Message tree", formatPlural(rows.length, "message"), tree);
}

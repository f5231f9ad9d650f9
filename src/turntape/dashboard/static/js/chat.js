// The chat page. Requests go through the proxy, and a session in the URL is restored from the proxy's records.

import { getJson, sendJson } from "./lib/api.js";
import { h, renderIcon, setChildren } from "./lib/dom.js";
import { formatCount, formatMilliseconds, formatPlural } from "./lib/format.js";
import { renderContinueLink, renderMessageBody } from "./lib/messages.js";
import { renderAmount, renderEmptyState, renderError } from "./lib/parts.js";
import { buildUrl, getQuery, navigate } from "./lib/router.js";

const createSessionId = () =>
  `chat-${Math.floor(Date.now() / 1000)}-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;

export function createChatPage() {
  let chat; // {session, after, storedMessages, newMessages, requests, provider, model}
  let abortController;
  const heading = h("header.heading");
  const log = h(".log", { role: "log", "aria-label": "Messages" });
  const errorBox = h("div", { role: "alert" });
  const modelInput = h("input.model", { "aria-label": "Model", maxlength: 200, spellcheck: "false" });
  const submitButton = h("button.primary.play");
  const input = h("textarea", {
    rows: 1,
    placeholder: "Write a message",
    "aria-label": "Message",
    onkeydown(event) {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!abortController) sendMessage();
    },
  });
  const form = h(
    "form.composer",
    {
      onsubmit(event) {
        event.preventDefault();
        if (abortController) abortController.abort();
        else sendMessage();
      },
    },
    input,
    modelInput,
    submitButton,
  );
  const showError = (text) => setChildren(errorBox, text && h("p.notice.bad", renderIcon("alert"), h("span", text)));

  function render() {
    const { session, storedMessages, newMessages, requests } = chat;
    const pricedRequests = requests.filter((request) => request.cost_usd != null);
    const hasUnpricedRequest = requests.some((request) => request.cost_usd == null && request.outcome !== "error");
    const cost =
      hasUnpricedRequest && !pricedRequests.length
        ? null
        : pricedRequests.reduce((total, request) => total + request.cost_usd, 0);
    const lastRequestWithUsage = requests.findLast((request) => request.input_tokens != null);
    let contextTokens = storedMessages.length + newMessages.length > 0 ? null : 0;
    if (lastRequestWithUsage) contextTokens = lastRequestWithUsage.input_tokens + lastRequestWithUsage.output_tokens;
    const renderStat = (label, value) => h(".stat", h("span", label), h("b", value));
    setChildren(
      heading,
      h(
        "div",
        h("h1", "Chat"),
        h(
          "p.meta",
          h("span.id", session),
          requests.length > 0 &&
            h(
              "span",
              h("a", { href: buildUrl("/traces", { thread: session }) }, formatPlural(requests.length, "request")),
            ),
        ),
      ),
      h(
        ".stats",
        renderStat(
          "Context tokens",
          renderAmount(contextTokens, { estimated: lastRequestWithUsage?.estimated, format: formatCount }),
        ),
        renderStat(
          "Cost",
          renderAmount(cost, {
            partial: hasUnpricedRequest,
            estimated: pricedRequests.some((request) => request.estimated),
          }),
        ),
      ),
      h(
        "button",
        { onclick: () => navigate(buildUrl("/chat", { session: createSessionId() })) },
        renderIcon("plus"),
        "New session",
      ),
    );
    const findRequest = (node) => requests.findLast((request) => node.hash && request.reply_hash === node.hash);
    const branchMarker =
      storedMessages.length > 0 &&
      !findRequest(storedMessages.at(-1)) &&
      h("p.branch-marker", renderIcon("branch"), `Continuing from ${chat.after.slice(0, 7)}`);
    setChildren(
      log,
      storedMessages.map((node) => renderBubble(node, findRequest(node))),
      branchMarker,
      newMessages.map((line) => renderBubble(line, findRequest(line))),
      !storedMessages.length &&
        !newMessages.length &&
        renderEmptyState(
          "chat",
          "Ask a model",
          "Replies stream through the proxy, which records them. To branch from any stored message, click its hash in a turn or a trace.",
        ),
    );
    setChildren(
      Object.assign(submitButton, { ariaLabel: abortController ? "Stop" : "Send" }),
      renderIcon(abortController ? "stop" : "send"),
    );
    log.scrollTop = log.scrollHeight;
  }

  async function sendMessage() {
    const text = input.value.trim();
    if (!text || !chat) return;
    const activeChat = chat;
    const { session, after, newMessages, requests } = activeChat;
    const requestedModel = modelInput.value.trim();
    const reply = { role: "assistant", text: "", pending: true };
    const body = {
      session,
      after,
      model: requestedModel || null,
      provider: requestedModel === activeChat.model ? activeChat.provider : null,
      messages: [...newMessages.map(({ role, text }) => ({ role, text })), { role: "user", text }],
    };
    newMessages.push({ role: "user", text }, reply);
    abortController = new AbortController();
    const { signal } = abortController;
    input.value = "";
    showError();
    history.replaceState(null, "", buildUrl("/chat", { session, from: after }));
    render();
    const replyElement = log.lastElementChild.querySelector(".text");
    try {
      for await (const event of readJsonLines(await sendJson("POST", "/chat", body, signal))) {
        if (event.error) throw new Error(event.error);
        if (event.done) {
          requests.push(event.done);
          reply.hash = event.done.reply_hash;
          continue;
        }
        const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        reply.text += event.text;
        replyElement.append(event.text);
        if (atEnd) log.scrollTop = log.scrollHeight;
      }
    } catch (error) {
      if (chat !== activeChat) return;
      if (!signal.aborted) showError(error.message);
      if (reply.text || signal.aborted) requests.push({}); // The request was billed, but its usage is unknown.
    }
    if (!reply.text) {
      newMessages.splice(-2);
      input.value ||= text;
    }
    reply.pending = false;
    abortController = null;
    render();
  }

  function closeChat() {
    abortController?.abort();
    abortController = null;
    chat = null;
  }

  return {
    element: h(".chat-page", heading, h("section.card", log, errorBox, form)),
    async show() {
      closeChat();
      document.title = "Chat · turntape";
      const { search } = location;
      const { session, from } = getQuery();
      try {
        const { messages, proxy_is_up, ...chatState } = await getJson("/chat", { session, after: from });
        if (search !== location.search) return;
        chat = {
          ...chatState,
          session: session ?? createSessionId(),
          after: messages.at(-1)?.hash,
          storedMessages: messages,
          newMessages: [],
        };
        modelInput.value = chat.requests.length ? chat.model : modelInput.value || chat.model;
        showError(
          !proxy_is_up && "The proxy is not running. Start it with “turntape proxy”, or everything with “turntape up”.",
        );
        render();
        input.focus();
      } catch (error) {
        setChildren(log, renderError(error));
      }
    },
    refresh() {},
    close: closeChat,
  };
}

const renderBubble = (node, request) =>
  h(
    ".bubble",
    { "data-role": node.role, class: node.pending && "pending" },
    !["user", "assistant"].includes(node.role) && h("b.role", node.role),
    node.pending ? h(".text", { dir: "auto" }) : renderMessageBody(node),
    node.hash &&
      h(
        "p.meta",
        request && [
          h("span", request.model),
          h("span", `first token ${formatMilliseconds(request.first_token_s)}`),
          h("span", renderAmount(request.cost_usd, request)),
        ],
        renderContinueLink(node.hash),
      ),
  );

async function* readJsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

// Renders the messages of an LLM context.

import { h, renderIcon } from "./dom.js";
import { buildUrl } from "./router.js";

const renderToolCall = (block) => h("code", `${block.name}(${JSON.stringify(block.arguments ?? {})})`);
const renderBlock = (part) =>
  part.type === "tool_call" ? renderToolCall(part) : (part.text ?? h("span.chip", part.type));

export const renderMessageBody = ({ content, text }) =>
  h(
    ".text",
    { dir: "auto" },
    content?.length ? content.map((part) => h("div", renderBlock(part))) : text || h("span.unknown", "(empty)"),
  );

export const renderContinueLink = (hash) =>
  h(
    "a.hash",
    {
      href: buildUrl("/chat", { from: hash }),
      "aria-label": "Continue in chat from here",
      tip: () => "Continue in chat from this message",
    },
    renderIcon("branch"),
    hash.slice(0, 7),
  );

export const renderMessage = (node) =>
  h(
    ".message",
    h("b.role", { "data-role": node.role }, node.role),
    renderMessageBody(node),
    renderContinueLink(node.hash),
  );

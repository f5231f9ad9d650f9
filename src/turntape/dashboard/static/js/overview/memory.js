import { getJson, sendJson } from "../lib/api.js";
import { h, renderIcon, setChildren } from "../lib/dom.js";
import { formatPlural, formatRecentTime } from "../lib/format.js";
import { renderCard, renderChip, renderEmptyState, renderPager, showToast } from "../lib/parts.js";
import { buildCurrentUrl, buildUrl, getTurnPath, navigate } from "../lib/router.js";

const SOURCE_LABELS = { pattern: "matched in the transcript", model: "saved by the model", manual: "added manually" };
const PAGE_SIZE = 8;

export const memoryTab = {
  title: "Memory",
  polls: true,
  filters: ["caller"],
  subtitle: "What the bot knows, caller by caller",
  async load({ detail, parameters: { caller, offset } }) {
    const callerId = detail ? detail.session.caller_id : caller;
    if (detail && !callerId) return { callerFacts: [] };
    const callers = callerId
      ? { items: [{ caller_id: callerId }] }
      : await getJson("/callers", { offset, limit: PAGE_SIZE });
    const callerFacts = await Promise.all(
      callers.items.map(async (entry) => ({
        ...entry,
        facts: await getJson("/memories", {
          caller: entry.caller_id,
          ...(callerId ? { offset } : { limit: PAGE_SIZE }),
        }),
      })),
    );
    return { callerFacts, callers: !callerId && callers };
  },
  render({ callerFacts, callers }, { detail }) {
    if (callerFacts.length)
      return [
        h(
          ".pair.uneven",
          callerFacts.map((entry) => renderCallerCard(entry, !callers, detail?.session.session_id)),
        ),
        callers && renderPager(callers, "offset"),
      ];
    return detail
      ? renderEmptyState(
          "person",
          "This caller has no id",
          "Memories belong to one caller, so a call without an id neither gets nor leaves any.",
        )
      : renderEmptyState(
          "person",
          "Nothing remembered yet",
          "Run the memory bot and tell it your name. What it learns appears here, with the turn that it came from.",
          "turntape up bots/004-bot-memory.py",
        );
  },
};

function renderCallerCard({ caller_id: id, name, fact_count, facts }, isOnlyCaller, session) {
  const title = h(
    "span.caller-name",
    h(".badge", renderIcon("person")),
    h("span", name ?? "Caller", " ", h("span.id.muted", id.slice(0, 12))),
  );
  const addRow = h(
    "div",
    h(
      "button.ghost.more",
      {
        onclick: () => showEditForm(addRow, "", (text) => sendJson("POST", "/memories", { caller: id, text })),
      },
      renderIcon("plus"),
      "Add a fact",
    ),
  );
  return renderCard(
    title,
    h("a.button", { href: buildUrl("/latency", { caller: id }) }, "Their calls"),
    facts.items.length
      ? facts.items.map((fact) => renderFact(fact, session))
      : h("p.none", "Nothing is known about this caller."),
    isOnlyCaller
      ? renderPager(facts, "offset")
      : facts.more &&
          h(
            "a.more",
            { href: buildCurrentUrl({ caller: id, offset: null }) },
            `All ${formatPlural(fact_count, "fact")}`,
          ),
    addRow,
  );
}

function renderFact({ id, text, source, session_id, turn_number, updated_at }, session) {
  const path = `/memories/${encodeURIComponent(id)}`;
  const renderAction = (iconName, label, onclick) =>
    h("button.ghost", { "aria-label": label, tip: () => label, onclick }, renderIcon(iconName));
  const row = h(
    ".fact",
    h(
      "div",
      h("b", { dir: "auto" }, text),
      h(
        "p.meta",
        session_id &&
          h(
            "span",
            h(
              "a",
              { href: getTurnPath(session_id, turn_number) },
              turn_number ? `Play turn ${turn_number}` : "Play the call",
            ),
          ),
        h("span", SOURCE_LABELS[source]),
        h("span", formatRecentTime(updated_at)),
        session && session === session_id && renderChip("this call", "good"),
      ),
    ),
    renderAction("edit", "Edit", () => showEditForm(row, text, (newText) => sendJson("PUT", path, { text: newText }))),
    renderAction("trash", "Delete", () =>
      showInlineForm(row, h("span", `Forget “${text}”?`), "Forget", () => sendJson("DELETE", path)),
    ),
  );
  return row;
}

function showEditForm(row, text, save) {
  const input = h("input", {
    value: text,
    required: true,
    maxlength: 300,
    "aria-label": "Fact",
    placeholder: "Lives in Berlin",
  });
  showInlineForm(row, input, "Save", () => save(input.value));
  input.select();
}

/** Replaces the content of `row` with a form, until that is submitted or cancelled. */
function showInlineForm(row, content, submitLabel, submit) {
  const originalChildren = [...row.children];
  const restore = () => setChildren(row, originalChildren);
  async function onsubmit(event) {
    event.preventDefault();
    try {
      await submit();
      restore();
      navigate(buildCurrentUrl());
    } catch (error) {
      showToast(error.message);
    }
  }
  function onkeydown(event) {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    restore();
  }
  setChildren(
    row,
    h(
      "form.editing",
      { onsubmit, onkeydown },
      content,
      h("button.primary", submitLabel),
      h("button", { type: "button", onclick: restore }, "Cancel"),
    ),
  );
  row.querySelector("input, button").focus();
}

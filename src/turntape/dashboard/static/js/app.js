// Entry point: routing, polling, theme and keyboard shortcuts.
// A page is {element, show({userInitiated}), refresh(), polls, keys, close()}.
// `refresh` runs when a call changes, or on every poll if the page sets `polls`.

import { createChatPage } from "./chat.js";
import { getJson, metadata } from "./lib/api.js";
import { h, installTooltips, renderIcon, setChildren } from "./lib/dom.js";
import { formatPlural } from "./lib/format.js";
import { renderError } from "./lib/parts.js";
import { getTurnPath, startRouter } from "./lib/router.js";
import { createOverviewPage } from "./overview/page.js";
import { createSessionPage } from "./session/page.js";

const POLL_INTERVAL_MS = 1000;
const SHORTCUTS = {
  Sessions: {
    "/": "Search",
    "j k": "Next and previous session",
    o: "Open the session",
    "1 2 3 4 5": "Tabs",
    Esc: "All sessions",
  },
  "A session": {
    Space: "Play or pause",
    "j k": "Next and previous turn",
    "← →": "Seek by five seconds",
    "+ -": "Zoom",
    "g b": "Mark good or bad",
    Esc: "Back to the list",
  },
  Anywhere: { t: "Light or dark", "?": "This list" },
};
const getElement = (id) => document.getElementById(id);
let page;
let pageKey;

/** Returns a key that identifies the current URL's page, and a function that creates that page. */
function matchRoute() {
  const [, section, sessionId] = location.pathname.split("/");
  if (section === "sessions")
    return { key: `session ${sessionId}`, createPage: () => createSessionPage(decodeURIComponent(sessionId)) };
  if (section === "chat") return { key: "chat", createPage: createChatPage };
  return { key: "overview", createPage: createOverviewPage };
}

function showPage(navigation) {
  const { key, createPage } = matchRoute();
  if (key !== pageKey) {
    page?.close?.();
    page = createPage();
    pageKey = key;
    setChildren(getElement("page"), page.element);
    scrollTo(0, 0);
  }
  getElement("nav-chat").ariaCurrent = key === "chat" ? "page" : null;
  getElement("nav-sessions").ariaCurrent = key === "chat" ? null : "page";
  page.show(navigation);
}

/** Polls for changes and refreshes the page. Backs off after a slow refresh, and skips polls while the tab is hidden. */
async function pollForChanges() {
  let renderedVersion = metadata.version;
  for (let delayMs = POLL_INTERVAL_MS; ; await new Promise((resolve) => setTimeout(resolve, delayMs))) {
    const startedAt = performance.now();
    try {
      if (!document.hidden) {
        const { version, live, newest_live } = await getJson("/changes");
        setStatus(
          live ? formatPlural(live, "live call") : "",
          live && h("a.chip.live", { href: getTurnPath(newest_live) }, formatPlural(live, "live call")),
        );
        if (document.querySelector("[aria-busy=true]")) continue; // Do not duplicate a pending request.
        if (version !== renderedVersion || live || page.polls) await page.refresh();
        renderedVersion = version;
      }
    } catch (error) {
      setStatus(
        error.message,
        h("span.chip.bad", { tip: () => error.message }, error.status ? "Not updating" : "Offline"),
      );
      renderedVersion = undefined;
    }
    delayMs = Math.max(POLL_INTERVAL_MS, 4 * (performance.now() - startedAt));
  }
}

function setStatus(state, content) {
  if (getElement("status").dataset.state !== state) setChildren(getElement("status"), content || null);
  getElement("status").dataset.state = state;
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const nextTheme = (dataset.theme || systemTheme) === "dark" ? "light" : "dark";
  dataset.theme = nextTheme === systemTheme ? "" : nextTheme;
  localStorage.setItem("theme", dataset.theme);
}

function handleKeyDown(event) {
  if (event.metaKey || event.ctrlKey || event.altKey || getElement("keys").open) return;
  if (event.target.matches("input, textarea, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  if (event.key === " " && event.target.matches("button, summary")) return;
  const action = { t: toggleTheme, "?": () => getElement("keys").showModal(), ...page?.keys }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

setChildren(
  getElement("keys"),
  Object.entries(SHORTCUTS).map(([section, keys]) => [
    h("h3", section),
    Object.entries(keys).map(([key, action]) =>
      h(
        "p",
        action,
        h(
          "span",
          key.split(" ").map((name) => h("kbd", name)),
        ),
      ),
    ),
  ]),
  h("form", { method: "dialog" }, h("button", "Close")),
);
setChildren(getElement("help"), renderIcon("keys"));
setChildren(getElement("theme"), renderIcon("moon"));
getElement("help").onclick = () => getElement("keys").showModal();
getElement("theme").onclick = toggleTheme;
addEventListener("keydown", handleKeyDown);
installTooltips(getElement("tip"));

try {
  Object.assign(metadata, await getJson("/about"));
  startRouter(showPage);
  pollForChanges();
} catch (error) {
  setChildren(getElement("page"), renderError(error));
}

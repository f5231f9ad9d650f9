// The overview page: the session list, and five tabs that show one session or all matching sessions.

import { getSession } from "../lib/api.js";
import { h, renderIcon, setChildren } from "../lib/dom.js";
import { formatPlural } from "../lib/format.js";
import { createPanelUpdater, getSessionTitle } from "../lib/parts.js";
import { buildUrl, getQuery, getSessionPath, navigate } from "../lib/router.js";
import { renderSessionMetadata } from "../session/summary.js";
import { anomaliesTab } from "./anomalies.js";
import { costTab } from "./cost.js";
import { latencyTab } from "./latency.js";
import { memoryTab } from "./memory.js";
import { createSessionList, getCurrentFilter, getListState } from "./sessions.js";
import { tracesTab } from "./traces.js";

// A tab is {title, polls, load(scope), render(data, scope)}, where `scope` is {filter, detail, parameters}.
// A tab that supports only some filters lists them in `filters`, and has a `subtitle` instead of a call count.
export const TABS = {
  latency: latencyTab,
  cost: costTab,
  memory: memoryTab,
  anomalies: anomaliesTab,
  traces: tracesTab,
};
const getTabName = () => location.pathname.slice(1) || "latency";
const buildTabUrl = (name, changes) =>
  buildUrl(`/${name}`, { ...getListState(), session: getQuery().session, ...changes });

export function createOverviewPage() {
  const list = createSessionList();
  const heading = h("header.heading");
  const tabs = h("nav.tabs", { "aria-label": "Views" });
  const body = h(".tab-body");
  const content = h(".content", heading, tabs, body);
  const element = h(".overview", list.element, content);
  const renderListToggle = () =>
    h("button.list-toggle", { onclick: () => element.classList.toggle("list-open") }, "Sessions", renderIcon("down"));

  async function load() {
    const parameters = getQuery();
    const { session } = parameters;
    const tab = TABS[getTabName()];
    // `recorded_s` is cleared: it changes every second of a live call, and would cause a re-render.
    const detail = session && { ...(await getSession(session)), recorded_s: null };
    const scope = { parameters, detail, filter: session ? { session } : getCurrentFilter(tab.filters) };
    const [data, total] = await Promise.all([tab.load(scope), !session && !tab.filters && list.getTotal()]);
    return { scope, data, total };
  }

  const update = createPanelUpdater(body, load, ({ scope, data, total }) => {
    const tab = TABS[getTabName()];
    const session = scope.detail?.session;
    const isFiltered = Object.values(scope.filter).some(Boolean);
    const listTitle = isFiltered ? "Matching sessions" : "All sessions";
    const title = session ? getSessionTitle(session) : listTitle;
    document.title = `${tab.title} · ${title} · turntape`;
    setChildren(
      heading,
      h(
        "div",
        h("h1", title),
        session
          ? renderSessionMetadata(session)
          : h("p.meta", renderFilterSummary(tab.subtitle ?? formatPlural(total, "call"), scope.filter)),
      ),
      h(
        ".actions",
        renderListToggle(),
        session && h("a.button.primary", { href: getSessionPath(session.session_id) }, renderIcon("play"), "Listen"),
      ),
    );
    return tab.render(data, scope);
  });

  let currentView;
  return {
    element,
    show() {
      setChildren(
        tabs,
        Object.entries(TABS).map(([name, { title }]) =>
          h("a", { href: buildTabUrl(name), "aria-current": name === getTabName() && "page" }, title),
        ),
      );
      const view = `${getTabName()} ${getQuery().session}`;
      if (view !== currentView) {
        element.classList.remove("list-open");
        content.scrollTo(0, 0);
      }
      currentView = view;
      if (getQuery().request) scrollTo(0, 0); // On a phone, the opened request is above the list.
      list.update();
      update();
    },
    get polls() {
      return TABS[getTabName()].polls;
    },
    // Re-rendering would discard the input of an open form.
    refresh: () => Promise.all([list.update(), body.querySelector("form.editing") || update()]),
    keys: {
      ...Object.fromEntries(Object.keys(TABS).map((name, index) => [index + 1, () => navigate(buildTabUrl(name))])),
      "/"() {
        element.classList.add("list-open");
        list.search.focus();
      },
      j: () => list.moveSelection(1),
      k: () => list.moveSelection(-1),
      o: () => getQuery().session && navigate(getSessionPath(getQuery().session)),
      Escape: () => navigate(buildTabUrl(getTabName(), { session: null })),
    },
  };
}

function renderFilterSummary(subtitle, filter) {
  const terms = Object.entries(filter).filter(([, value]) => value);
  return [
    h("span", subtitle),
    terms.map(([name, value]) => h("span", `${name} `, h("b", value))),
    terms.length > 0 && h("span", h("a", { href: location.pathname }, "Clear")),
  ];
}

// The session list, with its search box, filters and sort order.

import { getJson, metadata } from "../lib/api.js";
import { h, renderIcon, setChildren, toCssPercent } from "../lib/dom.js";
import { formatClock, formatCount, formatPlural, formatRecentTime, formatSeconds } from "../lib/format.js";
import {
  createPanelUpdater,
  getLatencyTone,
  getSessionTitle,
  renderLiveChip,
  renderPager,
  renderSegmentedControl,
  renderSessionCost,
} from "../lib/parts.js";
import { buildCurrentUrl, buildUrl, getQuery, getTurnPath, navigate } from "../lib/router.js";

export const FILTERS = [
  "search",
  "since",
  "until",
  "tag",
  "model",
  "release",
  "prompt",
  "environment",
  "caller",
  "mark",
];
const SORTS = { newest: "Newest", worst: "Max latency", cost: "Cost", turns: "Most turns" };
const PERIODS = { "1h": "Last hour", "24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days" };
const SEARCH_DEBOUNCE_MS = 200;

const pickParameters = (names) => Object.fromEntries(names.map((name) => [name, getQuery()[name]]));
export const getCurrentFilter = (names = FILTERS) => pickParameters(names);
export const getListState = () => pickParameters([...FILTERS, "sort", "skip"]);
const applyFilter = (changes, options) =>
  navigate(buildCurrentUrl({ ...changes, skip: null, offset: null, session: null }), options);

export function createSessionList() {
  let debounceTimer;
  const search = h("input", {
    type: "search",
    placeholder: "Search words or an id",
    "aria-label": "Search sessions",
    maxlength: 200,
    oninput() {
      clearTimeout(debounceTimer);
      debounceTimer = setTimeout(
        () => search.isConnected && applyFilter({ search: search.value.trim() }, { replace: true }),
        SEARCH_DEBOUNCE_MS,
      );
    },
  });
  const filters = h(".filters", { hidden: true });
  const toggle = h(
    "button",
    { "aria-label": "Filters", onclick: () => setFiltersOpen(filters.hidden) },
    renderIcon("filter"),
  );
  const sortControl = h(".order");
  const rows = h(".rows");

  async function setFiltersOpen(open) {
    filters.hidden = !open;
    toggle.ariaExpanded = open;
    if (open)
      setChildren(filters, await getJson("/choices").then(renderFilterMenus, (error) => h("p.none", error.message)));
  }
  setFiltersOpen(FILTERS.slice(1).some((name) => getQuery()[name]));

  let pendingPage;
  const load = () =>
    (pendingPage = getJson("/sessions", { ...getCurrentFilter(), sort: getQuery().sort, offset: getQuery().skip }));
  const updateRows = createPanelUpdater(rows, load, (page) => [
    h(
      "a.session.all",
      { href: buildSelectionUrl(null), "aria-current": !getQuery().session },
      renderIcon("wave"),
      "All sessions",
      h("span", formatCount(page.total)),
    ),
    page.items.map(renderRow),
    !page.total &&
      h(
        "p.none",
        FILTERS.some((name) => getQuery()[name])
          ? ["No session matches. ", h("a", { href: location.pathname }, "Clear the filters")]
          : "Calls appear here as they start.",
      ),
    renderPager(page, "skip"),
  ]);

  return {
    element: h(
      "aside.sessions",
      { "aria-label": "Sessions" },
      h(".search-bar", h("label.search", renderIcon("search"), search, h("kbd", "/")), toggle),
      filters,
      sortControl,
      rows,
    ),
    search,
    getTotal: async () => (await pendingPage).total,
    update() {
      if (document.activeElement !== search) search.value = getQuery().search ?? "";
      for (const menu of filters.querySelectorAll("select")) menu.value = getQuery()[menu.name] ?? "";
      toggle.classList.toggle(
        "on",
        FILTERS.slice(1).some((name) => getQuery()[name]),
      );
      setChildren(sortControl, renderSegmentedControl("sort", SORTS, getQuery().sort, { skip: null }));
      return updateRows();
    },
    moveSelection(delta) {
      const links = [...rows.querySelectorAll("a.all, a.session-link")];
      const current = links.findIndex((link) => link.getAttribute("href") === buildSelectionUrl(getQuery().session));
      links[current + delta]?.scrollIntoView({ block: "nearest" });
      links[current + delta]?.click();
    },
  };
}

const buildSelectionUrl = (session) => buildUrl(location.pathname, { ...getListState(), session });

function renderFilterMenus(choices) {
  const toOptions = (values) => Object.fromEntries(values.map((value) => [value, value]));
  const menus = {
    since: ["Any time", PERIODS],
    mark: ["Any mark", { bad: "Marked bad", good: "Marked good" }],
    tag: ["Any tag", toOptions(choices.tags)],
    model: ["Any model", toOptions(choices.models)],
    release: ["Any release", toOptions(choices.releases)],
    prompt: ["Any prompt", toOptions(choices.prompts)],
    environment: ["Any environment", toOptions(choices.environments)],
  };
  return Object.entries(menus).map(([name, [emptyLabel, options]]) => {
    const current = getQuery()[name];
    const entries = Object.entries(current ? { [current]: current, ...options } : options);
    return (
      entries.length > 0 &&
      h(
        "select",
        { name, "aria-label": name, onchange: ({ target }) => applyFilter({ [name]: target.value }) },
        h("option", { value: "" }, emptyLabel),
        entries.map(([value, label]) => h("option", { value, selected: value === current }, label)),
      )
    );
  });
}

function renderRow(session) {
  const { session_id: id, p50_s: medianLatencyS, worst_s: maxLatencyS } = session;
  const scale = 1.5 * metadata.slow_s;
  return h(
    ".session",
    { "aria-current": id === getQuery().session },
    h("a.session-link", { href: buildSelectionUrl(id) }, getSessionTitle(session)),
    session.live
      ? renderLiveChip()
      : maxLatencyS != null &&
          h(
            "a.chip.latency",
            {
              href: getTurnPath(id, session.worst_turn),
              class: getLatencyTone(maxLatencyS),
              "aria-label": `Play the slowest turn, ${formatSeconds(maxLatencyS)}`,
              tip: () =>
                `Play the slowest turn, number ${session.worst_turn}. The median latency is ${formatSeconds(medianLatencyS)}.`,
            },
            renderIcon("play"),
            formatSeconds(maxLatencyS),
          ),
    h(
      "p.meta",
      h("span", formatRecentTime(session.started_at)),
      h("span", formatPlural(session.turn_count, "turn")),
      h("span", renderSessionCost(session)),
    ),
    maxLatencyS != null
      ? h(".range", {
          class: getLatencyTone(maxLatencyS),
          style: {
            "--median": toCssPercent(Math.min(medianLatencyS, scale), scale),
            "--worst": toCssPercent(Math.min(maxLatencyS, scale), scale),
          },
        })
      : h("span.meta", formatClock(session.duration_s)),
  );
}

// Client-side routing. The URL holds all of a view's state.

/** Builds a URL from `path` and the non-empty `parameters`. */
export function buildUrl(path, parameters = {}) {
  const searchParams = new URLSearchParams(
    Object.entries(parameters).filter(([, value]) => value != null && value !== ""),
  );
  return searchParams.size ? `${path}?${searchParams}` : path;
}

export const getQuery = () => Object.fromEntries(new URLSearchParams(location.search));
export const buildCurrentUrl = (changes, path = location.pathname) => buildUrl(path, { ...getQuery(), ...changes });
export const getSessionPath = (id) => `/sessions/${encodeURIComponent(id)}`;
export const getTurnPath = (id, number) =>
  number == null ? getSessionPath(id) : `${getSessionPath(id)}/turns/${number}`;

let onNavigate;

export function navigate(url, { replace = false } = {}) {
  const isCurrentUrl = url === location.pathname + location.search;
  history[replace || isCurrentUrl ? "replaceState" : "pushState"](null, "", url);
  onNavigate({ userInitiated: true });
}

/** Calls `listener({userInitiated})` now and on each navigation. `userInitiated` is true for a click or a key press. */
export function startRouter(listener) {
  onNavigate = listener;
  addEventListener("popstate", () => onNavigate({ userInitiated: false }));
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='/']:not([download], [target])");
    if (!link || event.defaultPrevented || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigate(link.getAttribute("href"));
  });
  onNavigate({ userInitiated: false });
}

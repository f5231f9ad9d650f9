import { buildUrl } from "./router.js";

/** The response of `/api/about`: stages with their colours, labels and thresholds. Set at start-up. */
export const metadata = {};

export async function fetchApi(path, options) {
  const response = await fetch(`/api${path}`, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The dashboard is not responding. Is it still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.detail ?? `The dashboard returned HTTP ${response.status}.`), {
    status: response.status,
  });
}

export const getJson = async (path, parameters) => (await fetchApi(buildUrl(path, parameters))).json();

export const sendJson = (method, path, body, signal) =>
  fetchApi(path, { method, signal, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

/** Fetches a session with all pages of its turns. */
export async function getSession(id) {
  const path = `/sessions/${encodeURIComponent(id)}`;
  const detail = await getJson(path);
  const { items, total, limit } = detail.turns;
  for (let offset = limit; offset < total; offset += limit)
    items.push(...(await getJson(path, { offset })).turns.items);
  return { ...detail, turns: items };
}

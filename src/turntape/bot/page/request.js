export const UNREACHABLE_MESSAGE = "The bot is not answering. Check that it is still running, then try again.";
export const CONNECTION_LOST_MESSAGE = "The connection to the bot was lost.";

// Returns the response's JSON, or throws an Error with the server's message.
export async function fetchJson(path, options) {
  const response = await fetch(path, options).catch(() => null);
  if (!response) throw new Error(UNREACHABLE_MESSAGE);
  const body = await response.json().catch(() => null);
  if (!response.ok || !body) throw new Error(body?.detail ?? `The bot failed with status ${response.status}.`);
  return body;
}

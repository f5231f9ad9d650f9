// Number and time formatting. An unknown value is always a dash, never a zero.

export const UNKNOWN = "—";
const withUnknown =
  (format) =>
  (value, ...rest) =>
    value == null ? UNKNOWN : format(value, ...rest);
const compactNumber = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const padTwoDigits = (value) => String(Math.floor(value)).padStart(2, "0");

export const formatCount = withUnknown((value) => Math.round(value).toLocaleString("en"));
export const formatCompact = withUnknown((value) =>
  value < 100_000 ? formatCount(value) : compactNumber.format(value),
);
export const formatPlural = (value, noun) => `${formatCount(value)} ${noun}${value === 1 ? "" : "s"}`;
export const formatPercent = withUnknown((value) => `${(100 * value).toFixed(value > 0 && value < 0.1 ? 1 : 0)}%`);
export const formatMilliseconds = withUnknown((durationS) => `${formatCount(1000 * durationS)} ms`);
export const formatSeconds = withUnknown((value) => `${value.toFixed(2)} s`);
export const formatIdentifier = (name) => name.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());

function getCostDecimals(usd) {
  if (usd >= 1000) return 0;
  if (usd >= 1) return 2;
  if (usd >= 0.1) return 3;
  return usd >= 0.001 ? 4 : 6;
}

export const formatCost = withUnknown((usd, decimals) => {
  if (usd === 0) return "$0";
  if (Math.abs(usd) < 0.000001) return "<$0.000001";
  const digits = decimals ?? getCostDecimals(usd);
  return `$${usd.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
});

/** Formats an offset or a duration in seconds as 4:05 or 1:04:05. */
export const formatClock = withUnknown((value) => {
  const hours = Math.floor(value / 3600);
  const minutes = Math.floor((value % 3600) / 60);
  return `${hours ? `${hours}:${padTwoDigits(minutes)}` : minutes}:${padTwoDigits(value % 60)}`;
});

export const formatDuration = withUnknown((value) => {
  if (value < 100) return `${Math.round(value)} s`;
  if (value < 6000) return `${(value / 60).toFixed(1)} min`;
  return `${(value / 3600).toLocaleString("en", { maximumFractionDigits: 1 })} h`;
});

function createDateFormatter(options) {
  const format = new Intl.DateTimeFormat(undefined, options);
  return withUnknown((timestamp) => format.format(1000 * timestamp));
}
const TIME_OPTIONS = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
export const formatDay = createDateFormatter({ month: "short", day: "numeric" });
export const formatTime = createDateFormatter(TIME_OPTIONS);
export const formatTimeWithSeconds = createDateFormatter({ ...TIME_OPTIONS, second: "2-digit" });
export const formatDateTime = createDateFormatter({ year: "numeric", month: "short", day: "numeric", ...TIME_OPTIONS });

export const formatRecentTime = withUnknown((timestamp) => {
  const date = new Date(1000 * timestamp);
  if (date.getFullYear() !== new Date().getFullYear()) return formatDateTime(timestamp);
  return `${date.toDateString() === new Date().toDateString() ? "Today" : formatDay(timestamp)}, ${formatTime(timestamp)}`;
});

export function formatJson(value) {
  try {
    return JSON.stringify(typeof value === "string" ? JSON.parse(value) : value, null, 2);
  } catch {
    return value;
  }
}

// Matches the bot-started-speaking message to an audio onset, to distinguish the start of a response from
// that of a later sentence. The onset gives the time. Either can arrive first.

const MAX_ONSET_LEAD_MS = 400;
const MAX_ONSET_LAG_MS = 3000;

export class ResponseOnsetMatcher {
  #isResponseDue = false;
  #responseStartMs = null;
  #onset = null;

  constructor(onResponseOnset) {
    this.onResponseOnset = onResponseOnset;
  }

  onCallerStarted() {
    this.#isResponseDue = true;
    this.#responseStartMs = null;
    this.#onset = null;
  }

  onBotStarted(nowMs = performance.now()) {
    if (!this.#isResponseDue) return;
    this.#isResponseDue = false;
    this.#responseStartMs = nowMs;
    if (this.#onset && nowMs - this.#onset.nowMs < MAX_ONSET_LEAD_MS) this.#reportOnset(this.#onset);
  }

  onAudioOnset(onset, nowMs = performance.now()) {
    this.#onset = { ...onset, nowMs };
    if (this.#responseStartMs !== null && nowMs - this.#responseStartMs < MAX_ONSET_LAG_MS) this.#reportOnset(this.#onset);
  }

  #reportOnset(onset) {
    this.#responseStartMs = null;
    this.#onset = null;
    this.onResponseOnset(onset);
  }
}

export function formatLatency(seconds) {
  return `${seconds.toFixed(2)} s`;
}

export function computeMedian(values) {
  const sorted = [...values].sort((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;
}

// Draws the recent audio levels of the caller and the bot, with each latency marked.

import { formatLatency } from "./latency.js";

const PIXELS_PER_SECOND = 48;
const HISTORY_S = 30;
const MIN_LEVEL_DB = -48;

// Maps a peak amplitude to the range 0 to 1, on a decibel scale.
export function normalizeLevel(peak) {
  return Math.min(1, Math.max(0, 1 - (20 * Math.log10(peak)) / MIN_LEVEL_DB));
}

export class Waveform {
  #levels = [];
  #latencies = [];
  #isDrawPending = false;

  constructor(canvas) {
    this.canvas = canvas;
    new ResizeObserver(() => this.#scheduleDraw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#scheduleDraw());
  }

  clear() {
    this.#levels = [];
    this.#latencies = [];
    this.#scheduleDraw();
  }

  addLevels(levels) {
    this.#levels.push(levels);
    while (this.#levels[0].timeS < levels.timeS - HISTORY_S) this.#levels.shift();
    while (this.#latencies[0]?.timeS < levels.timeS - HISTORY_S) this.#latencies.shift();
    this.#scheduleDraw();
  }

  setLatencies(latencies) {
    this.#latencies = [...latencies];
  }

  #scheduleDraw() {
    if (!this.#isDrawPending) requestAnimationFrame(() => this.#draw());
    this.#isDrawPending = true;
  }

  #draw() {
    this.#isDrawPending = false;
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const style = getComputedStyle(this.canvas);
    const context = this.canvas.getContext("2d");
    const setColour = (colour) => (context.fillStyle = style.getPropertyValue(colour));
    this.canvas.width = width * devicePixelRatio;
    this.canvas.height = height * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    const scrollOffset = Math.max(0, (this.#levels.at(-1)?.timeS ?? 0) * PIXELS_PER_SECOND - width);
    this.canvas.classList.toggle("rolling", scrollOffset > 0);
    const getX = (timeS) => timeS * PIXELS_PER_SECOND - scrollOffset;

    setColour("--wait-soft");
    for (const { latencyS, timeS } of this.#latencies) {
      context.fillRect(getX(timeS - latencyS), 0, latencyS * PIXELS_PER_SECOND, height);
    }

    for (const [channel, colour, centerY] of [["caller", "--you", height / 4], ["bot", "--bot", (height * 3) / 4]]) {
      setColour("--line");
      context.fillRect(0, centerY - 0.5, width, 1);
      setColour(colour);
      for (const levels of this.#levels) {
        const barHeight = (normalizeLevel(levels[channel]) ** 2 * height) / 2.2;
        if (barHeight > 1) context.fillRect(getX(levels.timeS) - 2, centerY - barHeight / 2, 1.6, barHeight);
      }
    }

    setColour("--wait");
    context.font = `600 10.5px ${style.fontFamily}`;
    context.textAlign = "center";
    context.textBaseline = "centerY";
    for (const { latencyS, timeS } of this.#latencies) {
      context.fillText(formatLatency(latencyS), getX(timeS - latencyS / 2), height / 2);
    }
  }
}

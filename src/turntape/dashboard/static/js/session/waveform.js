// A zoomable waveform of both channels, with markers for turns, latencies and interruptions, and a minimap of the call.

import { getJson, metadata } from "../lib/api.js";
import { getLatencyParts, renderBreakdown, renderStackedBar } from "../lib/charts.js";
import { h, renderIcon, setChildren, toCssPercent } from "../lib/dom.js";
import { formatClock, formatMilliseconds, formatSeconds } from "../lib/format.js";
import { getLatencyTone, showToast } from "../lib/parts.js";
import { getSessionPath, getTurnPath } from "../lib/router.js";

const BAR_PX = 3;
const INITIAL_PX_PER_S = 24;
const MIN_SPAN_S = 2;
const MAX_SPAN_S = 600;
const MIN_FULL_SCALE = 0.2;
const TICK_INTERVALS_S = [0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300];

export function createWaveform(sessionId, onSeek) {
  const channelLayer = h(".channels");
  const markerLayer = h(".marks");
  const viewport = h(
    ".viewport",
    { onclick: handleClick, onwheel: handleWheel },
    markerLayer,
    channelLayer,
    h(".playhead"),
  );
  const outline = h(".outline");
  const minimap = h(".minimap", { onpointerdown: handleDrag, onpointermove: handleDrag }, outline, h(".window"));
  const element = h(".waveform", viewport, minimap);
  let turns = [];
  let duration = 0;
  let recordedDuration = 0;
  let viewStart = 0;
  let zoomedSpan; // Undefined until the user zooms.
  let selectedTurnNumber;
  let position = 0;
  let peaks;
  let loading = false;

  const getSpan = () => Math.min(zoomedSpan ?? (viewport.clientWidth || 1000) / INITIAL_PX_PER_S, duration) || 1;
  const toLeftOffset = (timeS) => toCssPercent(timeS - viewStart, getSpan());
  const getIntervalStyle = (from, to) => ({ left: toLeftOffset(from), width: toCssPercent(to - from, getSpan()) });
  const getPointerFraction = (event, box) => (event.clientX - box.getBoundingClientRect().left) / box.clientWidth;

  function handleClick(event) {
    if (!event.target.closest("a")) onSeek(viewStart + getPointerFraction(event, viewport) * getSpan());
  }

  function handleWheel(event) {
    if (event.ctrlKey) zoom(Math.exp(event.deltaY / 200), viewStart + getPointerFraction(event, viewport) * getSpan());
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY))
      scrollViewTo(viewStart + (event.deltaX / viewport.clientWidth) * getSpan());
    else return;
    event.preventDefault();
  }

  function handleDrag(event) {
    if (event.type === "pointerdown") minimap.setPointerCapture(event.pointerId);
    if (minimap.hasPointerCapture(event.pointerId))
      scrollViewTo(getPointerFraction(event, minimap) * duration - getSpan() / 2);
  }

  function zoom(factor, anchor = Math.max(viewStart, Math.min(position, viewStart + getSpan()))) {
    const anchorFraction = (anchor - viewStart) / getSpan();
    zoomedSpan = Math.max(MIN_SPAN_S, Math.min(getSpan() * factor, MAX_SPAN_S));
    scrollViewTo(anchor - anchorFraction * getSpan());
  }

  function scrollViewTo(to) {
    viewStart = Math.max(0, Math.min(to, duration - getSpan()));
    minimap.style.setProperty("--from", toCssPercent(viewStart, duration));
    minimap.style.setProperty("--width", toCssPercent(getSpan(), duration));
    minimap.hidden = getSpan() >= duration;
    renderMarkers();
    renderChannels();
    renderPlayhead();
    loadPeaks();
  }

  /** Fetches peaks for the viewport and one more on each side, unless they are cached at sufficient resolution. */
  async function loadPeaks() {
    const barS = (getSpan() * BAR_PX) / (viewport.clientWidth || 1000);
    const end = Math.min(viewStart + getSpan(), recordedDuration);
    const isCached = peaks && peaks.from <= viewStart && peaks.to >= end && peaks.barS <= barS * 1.01;
    if (loading || isCached || end <= viewStart) return;
    const from = Math.max(0, viewStart - getSpan());
    const to = Math.min(recordedDuration, viewStart + 2 * getSpan());
    const points = Math.min(8000, Math.ceil((2 * (to - from)) / barS));
    loading = true;
    try {
      peaks = {
        from,
        to,
        barS,
        ...(await getJson(`${getSessionPath(sessionId)}/waveform`, { start_s: from, end_s: to, points })),
      };
    } catch (error) {
      return showToast(error.message);
    } finally {
      loading = false;
    }
    renderChannels();
    loadPeaks();
  }

  function renderChannels() {
    if (!peaks) return;
    const barCount = viewport.clientWidth / BAR_PX;
    const barS = getSpan() / barCount;
    const maxPeak = Math.max(MIN_FULL_SCALE, ...peaks.channels.map((channel) => Math.max(...channel)));
    const laneNames = peaks.channels.length === 1 ? ["both"] : ["caller", "bot"];
    setChildren(
      channelLayer,
      peaks.channels.map((channel, lane) => {
        const toPeakIndex = (timeS) =>
          Math.round(((timeS - peaks.start_s) / (peaks.end_s - peaks.start_s)) * channel.length);
        let d = "";
        for (let bar = 0; bar < barCount; bar++) {
          const firstIndex = toPeakIndex(viewStart + bar * barS);
          if (firstIndex < 0 || firstIndex >= channel.length) continue;
          const peak = Math.max(
            ...channel.slice(firstIndex, Math.max(firstIndex + 1, toPeakIndex(viewStart + (bar + 1) * barS))),
          );
          const height = 0.95 * (peak / maxPeak) ** 0.7; // Approximates perceived loudness, and keeps a quiet caller visible.
          if (height > 0.02) d += `M${bar}.33 ${(1 - height).toFixed(2)}v${(2 * height).toFixed(2)}`;
        }
        return h(
          ".lane",
          { class: laneNames[lane] },
          h(
            "svg",
            {
              viewBox: `0 0 ${barCount} 2`,
              preserveAspectRatio: "none",
              role: "img",
              "aria-label": `Waveform: ${laneNames[lane]}`,
            },
            h("path", { d }),
          ),
        );
      }),
    );
  }

  function renderMarkers() {
    const pxPerS = viewport.clientWidth / getSpan();
    const step = TICK_INTERVALS_S.find((size) => size * pxPerS > 70) ?? MAX_SPAN_S;
    const times = [];
    for (let tick = Math.ceil(viewStart / step) * step; tick < viewStart + getSpan(); tick += step) times.push(tick);
    const visible = turns.filter((turn) => turn.audio_end_s > viewStart && turn.audio_start_s < viewStart + getSpan());
    setChildren(
      markerLayer,
      times.map((tick) =>
        h("span.tick", { style: { left: toLeftOffset(tick) } }, formatClock(tick) + (tick % 1 ? ".5" : "")),
      ),
      visible.map((turn) => renderTurnMarkers(turn, (turn.audio_end_s - turn.audio_start_s) * pxPerS > 64)),
    );
  }

  function renderTurnMarkers(turn, showLabels) {
    const {
      turn_number: number,
      voice_to_voice_response_time: latencyS,
      caller_end_s: callerEndS,
      bot_start_s: botStartS,
    } = turn;
    const parts = getLatencyParts(turn, latencyS);
    const tip = () => renderBreakdown(`Turn ${number}: latency`, formatSeconds(latencyS), parts, formatMilliseconds);
    return [
      h(
        ".band",
        {
          class: number === selectedTurnNumber && "selected",
          style: getIntervalStyle(Math.max(viewStart, turn.audio_start_s), turn.audio_end_s),
        },
        h(
          "a",
          { href: getTurnPath(sessionId, number), "aria-label": `Play turn ${number}`, tabindex: -1 },
          showLabels && h("span", "Turn "),
          number,
        ),
      ),
      latencyS != null &&
        callerEndS != null &&
        botStartS > callerEndS &&
        h(
          ".gap",
          { class: getLatencyTone(latencyS), style: getIntervalStyle(callerEndS, botStartS), tip },
          renderStackedBar(parts),
          showLabels && h("b", formatSeconds(latencyS)),
        ),
      turn.interrupted_at_s != null &&
        h(
          ".cut",
          { style: { left: toLeftOffset(turn.interrupted_at_s) }, tip: () => "The caller interrupted" },
          renderIcon("bolt"),
        ),
    ];
  }

  function renderPlayhead() {
    viewport.style.setProperty("--playhead", toLeftOffset(position));
  }

  function renderOutline() {
    setChildren(
      outline,
      turns.map((turn) => {
        const latencyS = turn.voice_to_voice_response_time;
        const isUnanswered = metadata.unanswered.includes(turn.latency_missing_reason);
        return h("i", {
          class: isUnanswered ? "bad" : getLatencyTone(latencyS),
          style: {
            left: toCssPercent(turn.caller_end_s ?? turn.audio_start_s, duration),
            height: toCssPercent(isUnanswered ? 1 : Math.min(1, (latencyS ?? 0) / (1.25 * metadata.slow_s)), 1),
          },
        });
      }),
    );
  }

  const resizeObserver = new ResizeObserver(() => scrollViewTo(viewStart));
  resizeObserver.observe(viewport);

  return {
    element,
    zoom,
    close: () => resizeObserver.disconnect(),
    /** With `followEnd`, the viewport tracks the end of a live call. */
    update(newTurns, recordedS, followEnd) {
      turns = newTurns;
      recordedDuration = recordedS;
      duration = Math.max(recordedDuration, turns.at(-1)?.audio_end_s ?? 0);
      renderOutline();
      scrollViewTo(followEnd ? duration : viewStart);
    },
    select(turn) {
      selectedTurnNumber = turn?.turn_number;
      const isOutOfView = turn && (turn.audio_start_s < viewStart || turn.audio_end_s > viewStart + getSpan());
      const margin = turn && Math.max(0, getSpan() - (turn.audio_end_s - turn.audio_start_s)) / 2;
      scrollViewTo(isOutOfView ? turn.audio_start_s - margin : viewStart);
    },
    /** Moves the playhead, and scrolls when it leaves the viewport. */
    setPosition(timeS) {
      const wasInView = position >= viewStart && position <= viewStart + getSpan();
      position = timeS;
      if (wasInView && (timeS < viewStart || timeS > viewStart + getSpan())) scrollViewTo(timeS - 0.05 * getSpan());
      else renderPlayhead();
    },
  };
}

// The session page: the player, a transcript synchronized with it, and an inspector for the selected turn.

import { getJson, getSession } from "../lib/api.js";
import { h, renderIcon, setChildren } from "../lib/dom.js";
import { formatClock, formatCount, formatSeconds } from "../lib/format.js";
import {
  createPanelUpdater,
  getLatencyTone,
  getSessionTitle,
  renderEmptyState,
  renderError,
  renderSessionCost,
} from "../lib/parts.js";
import { buildUrl, getSessionPath, getTurnPath, navigate } from "../lib/router.js";
import { TABS } from "../overview/page.js";
import { createPlayer } from "./player.js";
import { renderSessionMetadata } from "./summary.js";
import { renderTranscriptTurn } from "./transcript.js";
import { renderEvalResult, renderFindingNotice, renderTurnDetail } from "./turn.js";
import { createWaveform } from "./waveform.js";

const SPEEDS = [1, 1.5, 2, 0.75];
const SEEK_STEP_S = 5;
const getTurnNumberFromUrl = () => Number(location.pathname.split("/")[4]) || undefined;

export function createSessionPage(id) {
  let detail;
  let selectedTurnNumber;
  let highlightedLine;
  let closed = false;
  const turnElements = new Map();
  const player = createPlayer(id, onPlayback);
  const waveform = createWaveform(id, (positionS) => player.play(positionS));
  const heading = h("header.heading");
  const transcript = h(".transcript", { role: "region", "aria-label": "Transcript" });
  const inspector = h("section.card.inspector", { "aria-label": "Turn" });
  const playButton = h("button.play.primary", { onclick: player.toggle });
  const timeDisplay = h("span.readout");
  const recordingNotice = h("span.muted");
  const sections = [
    heading,
    h(
      "section.card.player",
      h(
        ".controls",
        playButton,
        timeDisplay,
        recordingNotice,
        h(
          "ul.legend",
          h("li.caller", "Caller"),
          h("li.bot", "Bot"),
          h("li.latency-gap", "Latency"),
          h("li.interrupted", renderIcon("bolt"), "Interruption"),
        ),
        h("button.ghost.speed", { onclick: changeSpeed, "aria-label": "Playback speed" }, "1×"),
        h("button.ghost", { onclick: () => waveform.zoom(2), "aria-label": "Zoom out" }, renderIcon("minus")),
        h("button.ghost", { onclick: () => waveform.zoom(0.5), "aria-label": "Zoom in" }, renderIcon("plus")),
      ),
      waveform.element,
      player.element,
    ),
    h(".split", h("section.card.transcript-card", transcript), inspector),
  ];
  const element = h(".session-page");

  const findTurn = (number) => detail.turns.find((turn) => turn.turn_number === number);
  const updateInspector = createPanelUpdater(
    inspector,
    () => (selectedTurnNumber ? getJson(getTurnPath(id, selectedTurnNumber)) : { ...detail, recorded_s: null }),
    (data) => (data.turn ? renderTurnDetail(data, detail.recorded_s > 0, load) : renderCallSummary(data)),
  );

  async function load() {
    const newDetail = await getSession(id);
    const previousDetail = detail;
    const hasChanged = (...names) =>
      names.some((name) => JSON.stringify(previousDetail?.[name]) !== JSON.stringify(newDetail[name]));
    if (closed || !hasChanged(...Object.keys(newDetail))) return;
    if (!previousDetail) setChildren(element, sections);
    const followEnd = newDetail.session.live && !selectedTurnNumber && !player.playing;
    const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
    detail = newDetail;
    player.duration = detail.recorded_s ?? 0;
    playButton.disabled = !detail.recorded_s;
    recordingNotice.textContent = detail.recorded_s ? "" : "No recording";
    document.title = `${getSessionTitle(detail.session)} · turntape`;
    if (hasChanged("session")) setChildren(heading, renderHeading(detail.session));
    if (hasChanged("turns", "findings")) renderTranscript();
    waveform.update(detail.turns, player.duration, followEnd);
    if (followEnd && atEnd) transcript.scrollTop = transcript.scrollHeight;
    onPlayback();
  }

  function renderTranscript() {
    const anomalies = new Map(
      detail.findings
        .toReversed()
        .filter((item) => item.anomaly)
        .map((item) => [item.turn_number, item]),
    );
    turnElements.clear();
    for (const turn of detail.turns)
      turnElements.set(turn.turn_number, renderTranscriptTurn(turn, anomalies.get(turn.turn_number)));
    setChildren(
      transcript,
      turnElements.size
        ? [...turnElements.values()]
        : renderEmptyState("chat", "No turns yet", "Each one appears here as it ends."),
    );
    turnElements.get(selectedTurnNumber)?.setAttribute("aria-current", "true");
  }

  function selectTurn(number) {
    turnElements.get(selectedTurnNumber)?.removeAttribute("aria-current");
    selectedTurnNumber = number;
    const turnElement = turnElements.get(number);
    turnElement?.setAttribute("aria-current", "true");
    const { scrollTop, clientHeight } = transcript;
    if (
      turnElement &&
      (turnElement.offsetTop < scrollTop || turnElement.offsetTop + turnElement.offsetHeight > scrollTop + clientHeight)
    ) {
      transcript.scrollTop = turnElement.offsetTop - Math.max(0, clientHeight - turnElement.offsetHeight) / 3;
    }
    waveform.select(findTurn(number));
    inspector.scrollTop = 0;
    updateInspector();
  }

  function onPlayback() {
    if (!detail || closed) return;
    const { position, playing } = player;
    const label = playing ? "Pause" : "Play";
    if (playButton.ariaLabel !== label)
      setChildren(Object.assign(playButton, { ariaLabel: label }), renderIcon(label.toLowerCase()));
    setChildren(
      timeDisplay,
      h("b", formatClock(position)),
      ` / ${formatClock(player.duration || detail.session.duration_s)}`,
    );
    element.classList.toggle("playing", playing);
    waveform.setPosition(position);
    const turn = player.hasStopPosition
      ? findTurn(selectedTurnNumber)
      : detail.turns.findLast((item) => item.audio_start_s <= position);
    const isEditingNote = document.activeElement.matches(".mark-form input");
    if (playing && turn && turn.turn_number !== selectedTurnNumber && !isEditingNote) {
      history.replaceState(null, "", getTurnPath(id, turn.turn_number));
      selectTurn(turn.turn_number);
    }
    const speaker = position >= (turn?.bot_start_s ?? Infinity) ? "bot" : position <= turn?.caller_end_s && "caller";
    const line = playing && speaker && turnElements.get(turn.turn_number).querySelector(`.${speaker}`);
    if (line === highlightedLine) return;
    if (highlightedLine) highlightedLine.classList.remove("speaking");
    if (line) line.classList.add("speaking");
    highlightedLine = line;
  }

  function changeSpeed({ currentTarget: button }) {
    const next = SPEEDS[(SPEEDS.indexOf(parseFloat(button.textContent)) + 1) % SPEEDS.length];
    player.speed = next;
    button.textContent = `${next}×`;
  }

  function moveSelection(delta) {
    const next = detail?.turns[detail.turns.indexOf(findTurn(selectedTurnNumber)) + delta];
    if (next) navigate(getTurnPath(id, next.turn_number), { replace: true });
  }

  const createClickHandler = (key) => () => inspector.querySelector(`[data-key=${key}]`)?.click();

  function showLoadError(error) {
    detail = undefined;
    player.close();
    setChildren(element, renderError(error));
  }

  async function show({ userInitiated }) {
    selectedTurnNumber ??= getTurnNumberFromUrl();
    if (!detail) await load().catch(showLoadError);
    if (closed || !detail) return;
    selectTurn(getTurnNumberFromUrl());
    const turn = findTurn(selectedTurnNumber);
    if (turn && userInitiated) player.play(turn.audio_start_s, turn.audio_end_s);
    else if (turn) player.seek(turn.audio_start_s);
  }

  return {
    element,
    show,
    async refresh() {
      if (!detail) return show({}); // A call that has just started may not be stored yet.
      try {
        await load();
      } catch (error) {
        if (error.status === 404) return showLoadError(error);
        throw error;
      }
      if (!inspector.contains(document.activeElement)) await updateInspector();
    },
    close() {
      closed = true;
      player.close();
      waveform.close();
    },
    keys: {
      " ": player.toggle,
      j: () => moveSelection(1),
      k: () => moveSelection(-1),
      ArrowLeft: () => player.seek(player.position - SEEK_STEP_S),
      ArrowRight: () => player.seek(player.position + SEEK_STEP_S),
      "+": () => waveform.zoom(0.5),
      "=": () => waveform.zoom(0.5),
      "-": () => waveform.zoom(2),
      g: createClickHandler("good"),
      b: createClickHandler("bad"),
      Escape: () => navigate(buildUrl("/latency", { session: id })),
    },
  };
}

function renderHeading(session) {
  const buildTabUrl = (name) => buildUrl(`/${name}`, { session: session.session_id });
  const renderStat = (label, value, name, tone) =>
    h("a.stat", { href: buildTabUrl(name) }, h("span", label), h("b", { class: tone }, value));
  return [
    h(
      "a.button.ghost.back",
      { href: buildTabUrl("latency"), "aria-label": "Back to the sessions" },
      renderIcon("left"),
    ),
    h(
      "div",
      h("h1", h("a", { href: getSessionPath(session.session_id) }, getSessionTitle(session))),
      renderSessionMetadata(session),
    ),
    h(
      ".stats",
      renderStat("Median latency", formatSeconds(session.p50_s), "latency", getLatencyTone(session.p50_s)),
      renderStat("Max latency", formatSeconds(session.worst_s), "latency", getLatencyTone(session.worst_s)),
      renderStat("Interrupted", formatCount(session.interruptions), "latency"),
      renderStat("Cost", renderSessionCost(session), "cost"),
    ),
  ];
}

/** Renders the inspector's content while no turn is selected. */
function renderCallSummary({ session, findings, evals }) {
  const id = session.session_id;
  return [
    h(
      "header",
      h("div", h("h2", "This call"), h("p.muted", "Click a turn to play it and see its latency by stage.")),
      session.worst_turn != null &&
        h(
          ".actions",
          h("a.button.primary", { href: getTurnPath(id, session.worst_turn) }, renderIcon("play"), "Slowest turn"),
        ),
    ),
    findings.map((finding) =>
      h("a.plain", { href: getTurnPath(id, finding.turn_number) }, renderFindingNotice(finding)),
    ),
    evals.length > 0 && h("section.part", h("h3", "Evals"), evals.map(renderEvalResult)),
    h(
      "section.part",
      h("h3", "Services"),
      ["stt", "llm", "tts"].map((stage) =>
        h(
          ".result",
          h("span.chip", stage.toUpperCase()),
          h("b", session[`${stage}_model`] ?? "—"),
          h("span", session[`${stage}_provider`]),
        ),
      ),
    ),
    h(
      "section.part",
      h("h3", "More on this call"),
      h(
        ".actions",
        Object.entries(TABS).map(([name, tab]) =>
          h("a.button", { href: buildUrl(`/${name}`, { session: id }) }, tab.title),
        ),
      ),
    ),
  ];
}

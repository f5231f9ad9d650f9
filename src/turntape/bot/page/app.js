// Connects the call button, the call and the page's views.

import { Call, IS_RECORDING_ALLOWED } from "./call.js";
import { fetchJson } from "./request.js";
import { Waveform, normalizeLevel } from "./waveform.js";
import { Transcript, createElement } from "./transcript.js";
import { ResponseOnsetMatcher, formatLatency, computeMedian } from "./latency.js";

const BUTTON_LABELS = { idle: "Start call", connecting: "Cancel", live: "Hang up" };
const LOOPBACK_HOSTS = ["127.0.0.1", "localhost"];
const NOTICES = {
  audio: "Calls are recorded: audio and text",
  transcript: "Calls are recorded as text, not audio",
  nothing: "This call's words and audio are not recorded",
};

const getElement = (id) => document.getElementById(id);
const waveform = new Waveform(getElement("tape"));
let dashboard = null;
let call = null;

function setState(state, status) {
  document.body.dataset.state = state;
  getElement("call-label").textContent = BUTTON_LABELS[state];
  setStatus(status);
}

function setStatus(status) {
  getElement("status").textContent = status;
}

function showError(message) {
  getElement("error").textContent = message ?? "";
  getElement("error").hidden = !message;
}

function showLevel(level) {
  getElement("level").style.setProperty("--level", level);
  getElement("level").setAttribute("aria-valuenow", Math.round(level * 100));
}

function showLatencies(latenciesS) {
  const statistics = {
    "last-wait": latenciesS.at(-1),
    "median-wait": computeMedian(latenciesS),
    "worst-wait": Math.max(...latenciesS),
  };
  for (const [id, latencyS] of Object.entries(statistics)) {
    getElement(id).textContent = latenciesS.length ? formatLatency(latencyS) : "–";
  }
}

// A loopback dashboard is reachable only from the bot's machine. With the page's host name it shares the
// token cookie.
function getReachableUrl(url) {
  if (!LOOPBACK_HOSTS.includes(new URL(url).hostname)) return url;
  return LOOPBACK_HOSTS.includes(location.hostname) ? url.replace("127.0.0.1", location.hostname) : null;
}

function showDashboardLink(sessionId) {
  if (!dashboard) return;
  const path = sessionId ? `/sessions/${encodeURIComponent(sessionId)}` : "/";
  Object.assign(getElement("dashboard"), {
    href: dashboard + path,
    textContent: sessionId ? "This call in the dashboard" : "Dashboard",
    hidden: false,
  });
}

function showBotConfig(config) {
  const stages = config.stages ?? [];
  getElement("bot-name").textContent = config.name ?? "";
  const declined = !IS_RECORDING_ALLOWED && config.uses_call;
  getElement("notice").textContent = NOTICES[declined ? "nothing" : (config.keeps ?? "audio")];
  getElement("stages").replaceChildren(
    ...stages.flatMap(({ label, vendor, model }) => [
      createElement("dt", "", label),
      createElement("dd", "", `${vendor} ${model.split("/").at(-1)}`),
    ]),
  );
  getElement("demo").hidden = !stages[1]?.local;
  dashboard = config.dashboard_url && getReachableUrl(config.dashboard_url);
  showDashboardLink();
  showError(config.fault);
}

function startCall() {
  const transcript = new Transcript(getElement("transcript"));
  const responses = [];
  let botIsSpeaking = false;
  let errorsAreExplained = false;

  const onsetMatcher = new ResponseOnsetMatcher(({ levelsDb, afterS, timeS }) => {
    call.send({ label: "turntape", type: "heard", id: responses.length, levels_db: levelsDb, after_s: afterS });
    responses.push({ timeS, latencyS: null, note: transcript.addNote("", "") });
  });

  const handlers = {
    "rtvi-ai user-started-speaking"() {
      onsetMatcher.onCallerStarted();
      if (botIsSpeaking) transcript.markBotInterrupted();
      setStatus("Hearing you");
    },
    "rtvi-ai user-stopped-speaking": () => botIsSpeaking || setStatus("Thinking"),
    "rtvi-ai user-input": ({ data }) => transcript.addCallerText(data.text, data.final),
    "rtvi-ai llm-function-call-in-progress": () => transcript.addNote("tool", "used a tool"),
    "rtvi-ai bot-started-speaking"() {
      botIsSpeaking = true;
      transcript.onBotStarted();
      onsetMatcher.onBotStarted();
      showError(null);
      setStatus("Speaking");
    },
    "rtvi-ai bot-stopped-speaking"() {
      botIsSpeaking = false;
      if (getElement("status").textContent === "Speaking") setStatus("Listening");
    },
    "rtvi-ai bot-tts-text": ({ data }) => transcript.addBotText(data.text),
    // A bot built on turntape's Call has sent the same explanation already.
    "rtvi-ai error": ({ data }) => errorsAreExplained || showError(data.error),
    "turntape latency"({ id, latency_s: latencyS }) {
      const response = Object.assign(responses[id], { latencyS });
      response.note.className = latencyS === null ? "" : "wait";
      response.note.textContent = latencyS === null ? "" : `waited ${formatLatency(latencyS)}`;
      const measured = responses.filter((item) => item.latencyS !== null);
      waveform.setLatencies(measured);
      showLatencies(measured.map((item) => item.latencyS));
    },
    "turntape error"({ message, fatal }) {
      errorsAreExplained = true;
      if (fatal) return call.fail(message);
      showError(message);
      setStatus("Listening");
    },
  };

  showError(null);
  showLatencies([]);
  waveform.clear();
  setState("connecting", "Waiting for the microphone");
  call = new Call(getElement("speaker"), {
    onConfig: showBotConfig,
    onConnecting: () => setStatus("Connecting"),
    onConnected(sessionId, usesWebSocket) {
      showDashboardLink(sessionId);
      getElement("fallback").hidden = !usesWebSocket;
      setState("live", "Listening");
    },
    onMessage: (message) => handlers[`${message.label} ${message.type}`]?.(message),
    onAudioEvent(event) {
      if (event.type === "onset") return onsetMatcher.onAudioOnset(event);
      showLevel(normalizeLevel(event.caller));
      waveform.addLevels(event);
    },
    onEnded(errorMessage) {
      const wasLive = document.body.dataset.state === "live";
      call = null;
      showLevel(0);
      if (errorMessage) showError(errorMessage);
      if (wasLive) setState("idle", "Call ended");
      else setState("idle", errorMessage ? "The call did not start" : "Ready when you are");
    },
  });
}

getElement("call").addEventListener("click", () => (call ? call.hangUp() : startCall()));
addEventListener("keydown", (event) => event.key === "Escape" && call?.hangUp());
addEventListener("pagehide", () => call?.hangUp());
fetchJson("api/config").then(showBotConfig).catch((error) => showError(error.message));

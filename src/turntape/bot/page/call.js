// One call: the microphone, the transport to the bot, and the worklet that analyzes both audio channels.

import { IceConnectionError, PeerTransport } from "./peer.js";
import { fetchJson } from "./request.js";
import { SocketTransport } from "./socket.js";

const RTVI_CLIENT = { version: "2.3.0", about: { library: "turntape" } };
const CLOSE_DELAY_MS = 4000;
const CALLER_ID_STORAGE_KEY = "turntape-caller";
const MICROPHONE_ERROR_MESSAGES = {
  NotAllowedError: "The microphone is blocked. Allow it for this page in the address bar, then try again.",
  NotFoundError: "No microphone was found. Connect one, then try again.",
  NotReadableError: "The microphone could not be opened. Close any other program that is using it.",
};

export const IS_RECORDING_ALLOWED = new URLSearchParams(location.search).get("record") !== "false";

// The id is random, because it alone grants access to the bot's memories of this caller.
function getCallerId() {
  try {
    if (!localStorage.getItem(CALLER_ID_STORAGE_KEY)) localStorage.setItem(CALLER_ID_STORAGE_KEY, crypto.randomUUID());
    return localStorage.getItem(CALLER_ID_STORAGE_KEY);
  } catch {
    return null; // Storage is turned off, so this caller has no id.
  }
}

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only on https:// or on localhost.");
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true, channelCount: 1 } });
  } catch (error) {
    throw new Error(MICROPHONE_ERROR_MESSAGES[error.name] ?? `The microphone could not be opened (${error.message}).`);
  }
}

export class Call {
  #audio = new AudioContext({ latencyHint: "interactive" }); // Safari allows this only during the click.
  #microphone;
  #transport;
  #hasEnded = false;

  // `callbacks` has onConfig, onConnecting, onConnected, onMessage, onAudioEvent and onEnded.
  constructor(speaker, callbacks) {
    this.speaker = speaker;
    this.callbacks = callbacks;
    this.#start()
      .catch((error) => this.hangUp(error.message))
      .finally(() => this.#hasEnded && this.hangUp()); // Releases what was opened after a cancel.
  }

  send(message) {
    this.#transport?.send(JSON.stringify(message));
  }

  hangUp(errorMessage) {
    this.#microphone?.getTracks().forEach((track) => track.stop());
    this.#transport?.close();
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    this.#audio.close();
    this.speaker.srcObject = null;
    this.callbacks.onEnded(errorMessage);
  }

  // The bot is about to end the call. Closing the transport first would be recorded as the caller hanging up.
  fail(errorMessage) {
    const transport = this.#transport;
    this.#transport = null;
    setTimeout(() => transport?.close(), CLOSE_DELAY_MS);
    this.hangUp(errorMessage);
  }

  async #start() {
    const config = await fetchJson("api/config");
    if (this.#hasEnded) return;
    this.callbacks.onConfig(config);
    if (config.fault) throw new Error(config.fault);
    this.#microphone = await openMicrophone();
    if (this.#hasEnded) return;
    this.#microphone.getAudioTracks()[0].onended = () => this.hangUp("The microphone was disconnected.");
    this.callbacks.onConnecting();
    const sessionId = await this.#connect(config, await this.#createAudioGraph());
    if (this.#hasEnded) return;
    this.send({ label: "rtvi-ai", type: "client-ready", id: "ready", data: RTVI_CLIENT });
    this.callbacks.onConnected(sessionId, this.#transport instanceof SocketTransport);
  }

  async #createAudioGraph() {
    const audio = this.#audio;
    await audio.audioWorklet.addModule("audio-analyzer.js");
    const options = { numberOfInputs: 2, channelCount: 1, channelCountMode: "explicit" };
    const analyzer = new AudioWorkletNode(audio, "analyzer", options);
    analyzer.port.onmessage = ({ data }) => this.#hasEnded || this.callbacks.onAudioEvent(data);
    analyzer.connect(audio.destination); // It outputs silence, but runs only while it is connected.
    const microphoneSource = audio.createMediaStreamSource(this.#microphone);
    // The server also filters out low frequencies when it measures levels.
    microphoneSource.connect(new BiquadFilterNode(audio, { type: "highpass", frequency: 300 })).connect(analyzer, 0, 0);
    return { audio, analyzer, microphoneSource, microphone: this.#microphone, speaker: this.speaker };
  }

  async #connect(config, graph) {
    const callbacks = {
      onMessage: (message) => this.#hasEnded || this.callbacks.onMessage(message),
      onClosed: (errorMessage) => this.hangUp(errorMessage),
    };
    const openTransport = (transport) => {
      this.#transport = transport;
      return transport.open({ caller_id: getCallerId(), record: IS_RECORDING_ALLOWED });
    };
    try {
      if (!window.RTCPeerConnection) throw new IceConnectionError();
      return await openTransport(new PeerTransport(graph, config.ice_servers, callbacks));
    } catch (error) {
      if (this.#hasEnded || !(error instanceof IceConnectionError && config.uses_call)) throw error;
      this.#transport?.close();
      return openTransport(new SocketTransport(graph, callbacks));
    }
  }
}

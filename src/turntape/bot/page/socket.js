// A call's WebSocket transport, used if WebRTC cannot connect. Audio is 16-bit mono at the context's sample
// rate.

import { CONNECTION_LOST_MESSAGE, UNREACHABLE_MESSAGE } from "./request.js";

const PLAYBACK_BUFFER_S = 0.06;
const NORMAL_CLOSURE = 1000;

export class SocketTransport {
  #socket;
  #nextStartSample = 0; // In samples, so that consecutive chunks have no gap.

  constructor({ audio, analyzer, microphoneSource }, callbacks) {
    Object.assign(this, { audio, analyzer, microphoneSource, callbacks });
  }

  async open(requestData) {
    await this.audio.audioWorklet.addModule("capture.js");
    const socket = new WebSocket(new URL("api/socket", location.href.replace(/^http/, "ws")));
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.send(JSON.stringify({ sample_rate: this.audio.sampleRate, request_data: requestData }));
    return new Promise((resolve, reject) => {
      socket.onclose = () => reject(new Error(UNREACHABLE_MESSAGE));
      socket.onmessage = ({ data }) => {
        if (typeof data !== "string") return this.#playAudio(new Int16Array(data));
        const message = JSON.parse(data);
        if (message.type !== "answer") return this.callbacks.onMessage(message);
        socket.onclose = ({ code }) => this.callbacks.onClosed(code === NORMAL_CLOSURE ? undefined : CONNECTION_LOST_MESSAGE);
        this.#startCapture();
        resolve(message.session_id);
      };
    });
  }

  send(data) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(data);
  }

  close() {
    this.#socket?.close(NORMAL_CLOSURE);
  }

  #startCapture() {
    const capture = new AudioWorkletNode(this.audio, "capture", { channelCount: 1, channelCountMode: "explicit" });
    capture.port.onmessage = ({ data }) => this.send(data);
    this.microphoneSource.connect(capture).connect(this.audio.destination);
  }

  #playAudio(samples) {
    const rate = this.audio.sampleRate;
    const buffer = this.audio.createBuffer(1, samples.length, rate);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.audio, { buffer });
    source.connect(this.audio.destination);
    source.connect(this.analyzer, 0, 1);
    const now = this.audio.currentTime;
    if (this.#nextStartSample < now * rate) this.#nextStartSample = Math.round((now + PLAYBACK_BUFFER_S) * rate);
    source.start(this.#nextStartSample / rate);
    this.#nextStartSample += samples.length;
  }
}

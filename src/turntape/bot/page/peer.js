// A call's WebRTC transport.

import { CONNECTION_LOST_MESSAGE, fetchJson } from "./request.js";

const ICE_GATHERING_TIMEOUT_MS = 2000;
const CONNECT_TIMEOUT_MS = 8000;
const RECONNECT_TIMEOUT_MS = 5000;

export class IceConnectionError extends Error {
  message =
    "No audio connection could be made. A firewall or VPN may be blocking UDP; " +
    "a bot on another network needs a STUN or TURN server.";
}

export class PeerTransport {
  #peer;
  #channel;
  #reconnectTimer;

  // `callbacks` has onMessage and onClosed.
  constructor({ audio, microphone, analyzer, speaker }, iceServers, callbacks) {
    this.callbacks = callbacks;
    this.#peer = new RTCPeerConnection({ iceServers, bundlePolicy: "max-bundle" });
    this.#peer.addTrack(microphone.getAudioTracks()[0], microphone);
    this.#peer.ontrack = ({ track }) => {
      // Played by an element and not by the graph, so that every browser's echo canceller knows of it.
      speaker.srcObject = new MediaStream([track]);
      audio.createMediaStreamSource(speaker.srcObject).connect(analyzer, 0, 1);
    };
    this.#channel = this.#peer.createDataChannel("chat");
    this.#channel.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      if (message.type === "signalling" && message.message?.type === "peerLeft") callbacks.onClosed();
      else callbacks.onMessage(message);
    };
  }

  // Resolves to the session's id once messages can be sent.
  async open(requestData) {
    const peer = this.#peer;
    await peer.setLocalDescription(await peer.createOffer());
    const hasGathered = () => peer.iceGatheringState === "complete";
    await this.#waitUntil(peer, "icegatheringstatechange", hasGathered, ICE_GATHERING_TIMEOUT_MS);
    const { sdp, type } = peer.localDescription;
    if (!sdp.includes("a=candidate:") || peer.signalingState === "closed") throw new IceConnectionError();
    const answer = await fetchJson("api/offer", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ sdp, type, request_data: requestData }),
    });
    await peer.setRemoteDescription({ sdp: answer.sdp, type: answer.type });
    const isOpen = () => this.#channel.readyState === "open";
    await this.#waitUntil(this.#channel, "open", isOpen, CONNECT_TIMEOUT_MS);
    if (!isOpen()) throw new IceConnectionError();
    this.#channel.onclose = () => this.callbacks.onClosed();
    peer.onconnectionstatechange = () => {
      clearTimeout(this.#reconnectTimer);
      if (peer.connectionState === "connected") return;
      this.#reconnectTimer = setTimeout(() => this.callbacks.onClosed(CONNECTION_LOST_MESSAGE), RECONNECT_TIMEOUT_MS);
    };
    return answer.session_id;
  }

  send(text) {
    if (this.#channel.readyState === "open") this.#channel.send(text);
  }

  close() {
    clearTimeout(this.#reconnectTimer);
    this.#peer.close();
  }

  #waitUntil(target, event, isDone, timeoutMs) {
    return new Promise((resolve) => {
      if (isDone()) resolve();
      target.addEventListener(event, () => isDone() && resolve());
      setTimeout(resolve, timeoutMs);
    });
  }
}

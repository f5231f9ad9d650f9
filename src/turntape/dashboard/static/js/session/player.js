// Plays a call's recording. The browser fetches only the byte ranges that it needs.

import { h } from "../lib/dom.js";
import { showToast } from "../lib/parts.js";
import { getSessionPath } from "../lib/router.js";

/** Creates a player. `onChange` is called on every animation frame during playback, and on play, pause and seek. */
export function createPlayer(sessionId, onChange) {
  const audio = h("audio", { preload: "none" });
  let position = 0;
  let stopPosition = Infinity;
  let loadCount = 0;
  let animationFrameId;

  function loadAudio() {
    audio.src = `/api${getSessionPath(sessionId)}/audio?load=${loadCount++}`;
    audio.playbackRate = audio.defaultPlaybackRate;
  }

  function updatePosition() {
    cancelAnimationFrame(animationFrameId);
    if (audio.readyState && !audio.paused) position = Math.min(audio.currentTime, stopPosition);
    if (position >= stopPosition) audio.pause();
    if (!audio.paused) animationFrameId = requestAnimationFrame(updatePosition);
    onChange();
  }

  // A hidden tab gets no animation frames, but still fires `timeupdate`.
  for (const event of ["play", "pause", "timeupdate"]) audio.addEventListener(event, updatePosition);
  audio.addEventListener("error", () => {
    audio.pause();
    showToast("The recording could not be played.");
  });
  audio.addEventListener("ended", () => {
    const hasGrown = Math.min(player.duration, stopPosition) > audio.duration + 1;
    if (hasGrown) player.play(audio.duration, stopPosition);
  });

  const player = {
    element: audio,
    /** The length of the recording, which grows during a live call. */
    duration: 0,
    get position() {
      return position;
    },
    get playing() {
      return !audio.paused;
    },
    /** True if playback is limited to one turn. */
    get hasStopPosition() {
      return stopPosition < Infinity;
    },
    set speed(rate) {
      audio.playbackRate = audio.defaultPlaybackRate = rate;
    },
    seek(to) {
      position = Math.max(0, Math.min(to, player.duration || to));
      stopPosition = Infinity;
      audio.currentTime = position;
      onChange();
    },
    play(from = position, until = Infinity) {
      if (!player.duration) return player.seek(from);
      if (!loadCount || audio.error || player.duration > audio.duration + 0.05) loadAudio();
      player.seek(from);
      stopPosition = until;
      audio.play().catch(() => {}); // If playback is blocked or aborted, the button still reflects `audio.paused`.
    },
    toggle() {
      if (player.playing) audio.pause();
      else player.play(position >= player.duration - 0.05 ? 0 : position);
    },
    close() {
      audio.removeAttribute("src");
      audio.load();
      loadCount = 0;
    },
  };
  return player;
}

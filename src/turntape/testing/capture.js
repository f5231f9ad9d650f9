// Runs before the page's own scripts, and records the microphone and the received audio on one clock.
(() => {
  const blocks = [];
  let context, merger, recorder;

  function captureTrack(track, channel) {
    if (!context) {
      context = new AudioContext({ sampleRate: 48000 });
      merger = context.createChannelMerger(2);
      // A worklet would need a script that the page's content security policy may forbid.
      recorder = context.createScriptProcessor(16384, 2, 1);
      recorder.onaudioprocess = ({ inputBuffer }) => {
        const block = new Int16Array(2 * inputBuffer.length);
        for (const channelIndex of [0, 1]) {
          inputBuffer.getChannelData(channelIndex).forEach((value, index) => {
            block[2 * index + channelIndex] = Math.round(32767 * Math.max(-1, Math.min(1, value)));
          });
        }
        blocks.push(block);
      };
      merger.connect(recorder).connect(context.destination);
    }
    context.createMediaStreamSource(new MediaStream([track])).connect(merger, 0, channel);
  }

  const getUserMedia = navigator.mediaDevices?.getUserMedia.bind(navigator.mediaDevices);
  if (!getUserMedia) return;
  navigator.mediaDevices.getUserMedia = async (constraints) => {
    const stream = await getUserMedia(constraints);
    stream.getAudioTracks().forEach((track) => captureTrack(track, 0));
    return stream;
  };

  window.RTCPeerConnection = class extends RTCPeerConnection {
    constructor(...settings) {
      super(...settings);
      this.addEventListener("track", ({ track }) => track.kind === "audio" && captureTrack(track, 1));
    }
  };

  // Returns the audio that was recorded since the previous call, as a data URL.
  window.turntapeTakeAudio = () =>
    new Promise((resolve) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.readAsDataURL(new Blob(blocks.splice(0)));
    });
})();

// Posts the microphone's audio to the page in 20 ms chunks of 16-bit samples.

registerProcessor("capture", class extends AudioWorkletProcessor {
  chunk = new Int16Array(Math.round(sampleRate / 50));
  sampleCount = 0;

  process([[block = []]]) {
    for (const sample of block) {
      this.chunk[this.sampleCount++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.sampleCount < this.chunk.length) continue;
      this.port.postMessage(this.chunk);
      this.sampleCount = 0;
    }
    return true;
  }
});

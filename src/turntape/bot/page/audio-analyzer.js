// Measures the microphone's level, and finds the first sample of each sound from the bot. Both share the audio
// graph's clock. Speech detection is the server's job: it locates these levels in the audio that it received.

const MIN_AUDIBLE_AMPLITUDE = 0.01; // -40 dBFS.
const METER_WINDOW_S = 0.05;
const MIN_BOT_SILENCE_S = 0.2;
const HOPS_PER_SECOND = 100;
const MAX_REPORTED_HOPS = 10 * HOPS_PER_SECOND;
const FULL_SCALE = 32768;

export class AudioAnalyzer {
  #sampleRate;
  #sampleCount = 0;
  #meter = { sampleCount: 0, caller: 0, bot: 0 };
  #hop = { index: 0, startSample: 0, energy: 0 };
  #levelsDb = [];
  #lastBotSample = -Infinity;

  // `emit` receives {type: "levels", caller, bot, timeS} for each meter window, and {type: "onset", levelsDb,
  // afterS, timeS} when the bot starts after a silence. `levelsDb` has one value per 10 ms, and ends `afterS`
  // seconds before the onset.
  constructor(sampleRate, emit) {
    this.#sampleRate = sampleRate;
    this.emit = emit;
  }

  processBlock(caller, bot) {
    for (let index = 0; index < caller.length; index++) {
      this.#addBotSample(Math.abs(bot[index]));
      this.#addCallerSample(Math.abs(caller[index]));
    }
    this.#meter.sampleCount += caller.length;
    if (this.#meter.sampleCount < METER_WINDOW_S * this.#sampleRate) return;
    const timeS = this.#sampleCount / this.#sampleRate;
    this.emit({ type: "levels", caller: this.#meter.caller, bot: this.#meter.bot, timeS });
    this.#meter = { sampleCount: 0, caller: 0, bot: 0 };
  }

  #addCallerSample(magnitude) {
    const hop = this.#hop;
    this.#meter.caller = Math.max(this.#meter.caller, magnitude);
    hop.energy += (magnitude * FULL_SCALE) ** 2;
    this.#sampleCount++;
    if (this.#sampleCount * HOPS_PER_SECOND < (hop.index + 1) * this.#sampleRate) return;
    const power = hop.energy / (this.#sampleCount - hop.startSample);
    this.#levelsDb.push(Math.round(10 * Math.log10(power + 1)));
    if (this.#levelsDb.length > MAX_REPORTED_HOPS) this.#levelsDb.shift();
    this.#hop = { index: hop.index + 1, startSample: this.#sampleCount, energy: 0 };
  }

  #addBotSample(magnitude) {
    this.#meter.bot = Math.max(this.#meter.bot, magnitude);
    if (magnitude <= MIN_AUDIBLE_AMPLITUDE) return;
    const now = this.#sampleCount;
    if (now - this.#lastBotSample > MIN_BOT_SILENCE_S * this.#sampleRate) {
      const afterS = (now - this.#hop.startSample) / this.#sampleRate;
      this.emit({ type: "onset", levelsDb: [...this.#levelsDb], afterS, timeS: now / this.#sampleRate });
    }
    this.#lastBotSample = now;
  }
}

if (globalThis.AudioWorkletProcessor) {
  const silence = new Float32Array(128);
  registerProcessor("analyzer", class extends AudioWorkletProcessor {
    analyzer = new AudioAnalyzer(sampleRate, (message) => this.port.postMessage(message));

    process([caller, bot]) {
      this.analyzer.processBlock(caller[0] ?? silence, bot[0] ?? silence);
      return true;
    }
  });
}

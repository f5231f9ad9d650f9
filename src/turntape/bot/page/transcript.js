// The live transcript. All text is inserted as text, never as HTML.

export function createElement(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

class TranscriptEntry {
  #finalText = document.createTextNode("");
  #interimText = createElement("i");

  constructor(side, name) {
    this.node = createElement("p", `line ${side}`);
    this.node.append(createElement("span", "speaker", `${name}: `), this.#finalText, this.#interimText);
  }

  addText(text) {
    this.#finalText.data = `${this.#finalText.data} ${text.trim()}`.trim();
    this.#interimText.textContent = "";
  }

  setInterimText(text) {
    this.#interimText.textContent = ` ${text}`;
  }
}

export class Transcript {
  #callerEntry = null;
  #notes = null;
  #botEntry = null;

  constructor(root) {
    this.root = root;
    root.replaceChildren();
  }

  addCallerText(text, isFinal) {
    if (!text.trim()) return;
    this.#update(() => {
      if (!this.#callerEntry) {
        this.#callerEntry = new TranscriptEntry("you", "You");
        this.root.append(this.#callerEntry.node);
        this.#notes = null;
      }
      if (isFinal) this.#callerEntry.addText(text);
      else this.#callerEntry.setInterimText(text);
    });
  }

  // A TTS service without word times sends a sentence only after it was spoken, so the entry starts empty.
  onBotStarted() {
    if (this.#botEntry && !this.#callerEntry) return;
    this.#callerEntry = null;
    this.#botEntry = new TranscriptEntry("bot", "Bot");
    this.#botEntry.setInterimText("…");
    this.#update(() => this.root.append(this.#getNotesRow(), this.#botEntry.node));
  }

  addBotText(text) {
    if (!this.#botEntry) this.onBotStarted();
    this.#update(() => this.#botEntry.addText(text));
  }

  markBotInterrupted() {
    this.#botEntry?.node.classList.add("cut");
  }

  addNote(kind, text) {
    const note = createElement("span", kind, text);
    this.#update(() => this.#getNotesRow().append(note));
    return note;
  }

  #getNotesRow() {
    return (this.#notes ??= this.root.appendChild(createElement("div", "notes")));
  }

  // Applies `update`, and scrolls to the newest entry unless the user has scrolled up.
  #update(update) {
    const isAtBottom = this.root.scrollHeight - this.root.scrollTop - this.root.clientHeight < 60;
    update();
    if (isAtBottom) this.root.scrollTop = this.root.scrollHeight;
  }
}

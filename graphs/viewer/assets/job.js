// A long request to the model, with its progress, a way to cancel it, and what came of it.
import { button, h } from "./dom.js";
import { explained, Refusal } from "./server.js";

const POLL = 300; // milliseconds between looks at the progress

export class Job {
  constructor(server) {
    Object.assign(this, { server, isBusy: false });
    this.progress = h("progress", { hidden: true, "aria-label": "Progress" });
    this.cancel = button("Cancel", () => this.watch("DELETE"), { hidden: true });
    this.status = h("span", { role: "alert" });
    this.elements = [this.progress, this.cancel, this.status];
  }

  say(message, isProblem = false) {
    this.status.textContent = message;
    this.status.className = isProblem ? "warning" : "hint";
  }

  /** Its answer, or null if it failed or one is under way. Its name keeps it apart from other tabs' jobs. */
  async run(path, body) {
    if (this.isBusy) return null;
    this.name = Math.random().toString(36).slice(2);
    this.setBusy(true);
    this.say("Running the model…");
    const timer = setInterval(() => this.watch("GET"), POLL);
    try {
      const answer = await this.server.request(`${path}?job=${this.name}`, body);
      await this.server.request("/api/progress", undefined, { method: "GET" }).catch(() => {
        throw new Refusal(
          "The work is done and saved, but the server has stopped. Start it again to read it.",
        );
      });
      return answer;
    } catch (error) {
      this.say(explained(error), true);
      this.setBusy(false);
      return null;
    } finally {
      clearInterval(timer);
    }
  }

  setBusy(isBusy) {
    this.isBusy = isBusy;
    this.progress.removeAttribute("value");
    for (const element of [this.progress, this.cancel]) element.hidden = !isBusy;
  }

  async watch(method) {
    const path = `/api/progress?job=${this.name}`;
    const { done } = await this.server.request(path, undefined, { method }).catch(() => ({}));
    if (!done || !this.isBusy) return;
    this.progress.value = done;
    this.say("Testing…");
  }
}

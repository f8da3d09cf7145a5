// The server that this page came from, if any.

import { sentence } from "./words.js";

/** An error whose message is meant for the person at the page. */
export class Refusal extends Error {}

/** Any other error is a fault of the page's, and its text would help nobody there. */
export function explained(error) {
  if (error instanceof Refusal) return sentence(error.message);
  console.error(error);
  return "Something went wrong on this page. Reload it, and try again.";
}

export class Server {
  constructor(settings, identity) {
    this.identity = identity;
    this.served = settings !== null;
    Object.assign(this, { live: false, files: [], graph: 0 }, settings);
    this.token = new URLSearchParams(location.search).get("token");
  }

  /** Each file's name, with what its graph is of. */
  get titles() {
    return this.files.map((file, i) => [file, this.questions[i]].filter(Boolean).join(": "));
  }

  ask(what, body, options) {
    return this.request(`/api/graphs/${this.graph}/${what}`, body, options);
  }

  state() {
    return this.request(`/api/graphs/${this.graph}`, undefined, { method: "GET" });
  }

  /** `options` are those of `fetch`. */
  async request(path, body, options) {
    if (!this.served) throw new Refusal("That needs the model, which a saved page does not have.");
    const headers = { "Content-Type": "application/json", "X-Qktrace-Token": this.token };
    if (this.identity) headers["X-Qktrace-Graph"] = this.identity;
    const response = await fetch(path, {
      method: "POST",
      headers,
      body: JSON.stringify(body),
      ...options,
    }).catch(() => {
      throw new Refusal("The server has stopped. Start it again, and open the address that it prints.");
    });
    const answer = await response
      .json()
      .catch(() => ({ error: "The server failed. Its terminal says why." }));
    if (!response.ok) throw Object.assign(new Refusal(answer.error), { status: response.status });
    return answer;
  }

  /** It opens on a `node`, and draws the `added` nodes too, or it will `ask` why. */
  open(graph, { added = [], ...asked } = {}) {
    const query = new URLSearchParams({ token: this.token, graph, ...asked });
    for (const name of added) query.append("added", name);
    location.assign(`/?${query}`);
  }
}

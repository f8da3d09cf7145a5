// The server that this page came from, if any.

export class Server {
  constructor(settings, identity) {
    this.identity = identity;
    this.served = settings !== null;
    Object.assign(this, { live: false, files: [], graph: 0 }, settings);
    this.token = new URLSearchParams(location.search).get("token");
  }

  ask(what, body, method = "POST") {
    return this.request(`/api/graphs/${this.graph}/${what}`, body, method);
  }

  state() {
    return this.request(`/api/graphs/${this.graph}`, undefined, "GET");
  }

  async request(path, body, method = "POST") {
    const headers = {
      "Content-Type": "application/json",
      "X-Qktrace-Token": this.token,
      "X-Qktrace-Graph": this.identity,
    };
    const response = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(() => {
      throw new Error("The server does not answer: run `qktrace view` again.");
    });
    const answer = await response.json().catch(() => ({ error: "The server failed: see its terminal." }));
    if (!response.ok) throw new Error(answer.error);
    return answer;
  }

  open(graph, node = "") {
    location.assign(`/?${new URLSearchParams({ token: this.token, graph, node })}`);
  }
}

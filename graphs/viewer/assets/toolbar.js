// The prompt, search, sliders and files.

import { chip } from "./cards.js";
import { button, choice, download, h, hint } from "./dom.js";
import { svgFile } from "./picture.js";

const STEPS = 200;
const FOUND = 12;

export class Toolbar {
  constructor(app) {
    this.app = app;
    const { graph } = app;
    this.sliders = [
      this.slider("Nodes", "nodeCount", graph.info.outputs.length, graph.size),
      this.slider("Edges", "edgeCount", 1, Math.max(1, graph.info.edges)),
    ];
    this.results = h("div", { class: "results" });
    this.search = h("input", {
      type: "search",
      placeholder: "Search nodes  /",
      "aria-label": "Search nodes",
      oninput: () => this.find(),
      onkeydown: (event) => event.key === "Enter" && this.results.querySelector("button")?.click(),
    });
    this.groupName = h("input", {
      placeholder: "Supernode's name",
      "aria-label": "Supernode's name",
      required: true,
    });
    const onsubmit = (event) => {
      event.preventDefault();
      app.group(this.groupName.value.trim());
      this.groupName.value = "";
    };
    this.grouping = h(
      "form",
      { class: "controls", hidden: true, onsubmit },
      this.groupName,
      h("button", { class: "primary" }),
    );
    this.status = h("span", { class: "status", role: "status" });
    this.element = h(
      "header",
      {},
      h("div", { class: "controls" }, h("h1", {}, "qktrace"), this.prompt(), this.files()),
      h(
        "div",
        { class: "controls" },
        h("div", { class: "search" }, this.search, this.results),
        this.sliders.map((own) => own.element),
        button("Fit", () => app.board.fit()),
        this.grouping,
        this.status,
      ),
    );
  }

  /** On a logarithmic scale. */
  slider(title, name, least, most) {
    const span = Math.log(most / least) || 1;
    const oninput = () =>
      this.app.resize(name, Math.min(most, Math.round(least * Math.exp((span * input.value) / STEPS))));
    const input = h("input", { type: "range", min: 0, max: STEPS, "aria-label": title, oninput });
    const count = h("output");
    const show = (shown, of) => {
      if (document.activeElement !== input)
        input.value = (STEPS * Math.log(this.app.state[name] / least)) / span;
      count.value = `${shown.toLocaleString("en")} of ${of.toLocaleString("en")}`;
    };
    return { show, element: h("label", { class: "slider" }, title, input, count) };
  }

  draw() {
    const { view, graph, state } = this.app;
    this.sliders[0].show(view.owner.filter(Boolean).length, graph.size);
    this.sliders[1].show(view.links.length, view.linkCount);
    this.grouping.hidden = state.chosen.size === 0;
    this.grouping.lastChild.textContent = `Group ${state.chosen.size}`;
  }

  report(message, isProblem) {
    this.status.textContent = message;
    this.status.classList.toggle("warning", isProblem);
  }

  find() {
    const { app } = this;
    const { graph, work } = app;
    const wanted = this.search.value.trim().toLowerCase();
    const names = [...work.supernodes.keys(), ...graph.summary.order.map((row) => graph.nodes.name[row])];
    const texts = (name) => [name, app.component(name).label, work.labels.get(name), work.notes.get(name)];
    const found = wanted
      ? names.filter((name) => texts(name).some((own) => own?.toLowerCase().includes(wanted)))
      : [];
    const open = (name) => () => {
      this.search.value = "";
      this.find();
      app.board.area.focus();
      app.openNode(name);
    };
    const more = found.length > FOUND ? [hint(`and ${found.length - FOUND} more`)] : [];
    const none = wanted && !found.length ? [hint("No node matches.")] : [];
    this.results.replaceChildren(
      ...found.slice(0, FOUND).map((name) => chip(app, app.component(name), open(name))),
      ...more,
      ...none,
    );
  }

  prompt() {
    const { app } = this;
    const text = app.graph.info.tokens.slice(1).join("");
    if (!app.server.live) return h("p", { class: "prompt", title: text }, app.graph.tokens.slice(1).join(""));
    const prompt = h("textarea", { class: "prompt", rows: 1, "aria-label": "Prompt", required: true }, text);
    const target = h("input", { size: 10, placeholder: "target token", "aria-label": "Target" });
    const onsubmit = (event) => {
      event.preventDefault();
      app.trace(prompt.value, target.value || null);
    };
    return h(
      "form",
      { class: "controls prompt", onsubmit },
      prompt,
      target,
      h("button", { class: "primary" }, "Trace"),
    );
  }

  files() {
    const { app } = this;
    const { server } = app;
    const onchange = () => app.load(chooser.files[0]).finally(() => Object.assign(chooser, { value: "" }));
    const chooser = h("input", { type: "file", accept: ".json", hidden: true, onchange });
    return [
      app.isExample && button("Back to the task", () => document.body.classList.add("on-task")),
      server.files.length > 1 &&
        choice("Graph", [...server.files.entries()], server.graph, (graph) => server.open(graph)),
      button("Save SVG", () =>
        download("graph.svg", "image/svg+xml", svgFile(app.graph, app.view, app.board.layout)),
      ),
      button("Download annotations", () =>
        download("annotations.json", "application/json", JSON.stringify(app.work.download(), null, 1)),
      ),
      button("Load", () => chooser.click(), { title: "Load annotations that were downloaded" }),
      chooser,
    ];
  }
}

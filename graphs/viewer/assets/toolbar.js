// Search, the sliders and the files, below the prompt.

import { button, download, h } from "./dom.js";
import { saveGraph } from "./figures.js";
import { header } from "./header.js";
import { Search } from "./search.js";

const STEPS = 200;

export class Toolbar {
  constructor(app) {
    this.app = app;
    const { graph } = app;
    this.sliders = [
      this.slider("Nodes", "nodeCount", 1, graph.size),
      this.slider("Edges", "edgeCount", 1, Math.max(1, graph.info.edges)),
    ];
    this.search = new Search(app);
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
      header(app),
      h(
        "div",
        { class: "tools" },
        this.search.element,
        this.sliders.map((slider) => slider.element),
        button("Fit", () => app.board.fit()),
        this.grouping,
        this.status,
        this.files(),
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
    this.grouping.lastChild.textContent = `Group and pin ${state.chosen.size}`;
  }

  report(message, isProblem) {
    this.status.textContent = message;
    this.status.title = message;
    this.status.classList.toggle("warning", isProblem);
  }

  files() {
    const { app } = this;
    const onchange = () => app.load(chooser.files[0]).finally(() => Object.assign(chooser, { value: "" }));
    const chooser = h("input", { type: "file", accept: ".json", hidden: true, onchange });
    const save = () =>
      download("annotations.json", "application/json", JSON.stringify(app.work.download(), null, 1));
    return [
      button("Save SVG", () => app.attempt(() => saveGraph(app)), { title: "Save the graph as a figure" }),
      button("Download annotations", save),
      button("Load", () => chooser.click(), { title: "Load annotations that were downloaded" }),
      chooser,
    ];
  }
}

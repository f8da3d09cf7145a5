// Search, the sliders and the files, below the prompt.

import { chip, headButton } from "./cards.js";
import { button, download, h, hint } from "./dom.js";
import { header } from "./header.js";
import { saveGraph } from "./svg_export.js";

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
        button("Fit", () => app.pane.fit()),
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
      download("annotations.json", "application/json", JSON.stringify(app.annotations.download(), null, 1));
    return [
      button("Save SVG", () => app.attempt(() => saveGraph(app)), { title: "Save the graph as a figure" }),
      button("Download annotations", save),
      button("Load", () => chooser.click(), { title: "Load annotations that were downloaded" }),
      chooser,
    ];
  }
}

const FOUND = 8;

/** Finds a node, a supernode or a head by its name, its label or its note. */
class Search {
  constructor(app) {
    Object.assign(this, { app, listed: FOUND });
    this.results = h("div", { class: "results", hidden: true });
    const find = () => this.find(FOUND);
    const onkeydown = (event) => {
      const first = this.results.querySelector("button");
      if (event.key === "Enter") first?.click();
      if (event.key === "ArrowDown") first?.focus();
    };
    const attributes = { type: "search", placeholder: "Search  /", "aria-label": "Search nodes and heads" };
    this.input = h("input", { ...attributes, oninput: find, onfocus: find, onkeydown });
    const onfocusout = (event) => this.element.contains(event.relatedTarget) || this.close();
    this.element = h("div", { class: "search", onfocusout }, this.input, this.results);
    // A press must not take the focus away, which would close the list before the click.
    this.results.addEventListener("pointerdown", (event) => event.preventDefault());
    this.results.addEventListener("click", (event) => event.target.closest(".chip, .head") && this.done());
  }

  close() {
    this.results.hidden = true;
  }

  done() {
    this.input.value = "";
    this.app.pane.area.focus();
  }

  /** An exact name comes first. */
  matches(wanted) {
    const { app } = this;
    const { graph, annotations, terms, state } = app;
    const has = (texts) => wanted.split(/\s+/).every((word) => texts.join("\n").toLowerCase().includes(word));
    const names = [
      ...annotations.supernodes.keys(),
      ...state.order.map((row) => graph.nodes.name[row]),
    ].filter((name) =>
      has([
        name,
        app.component(name).partOf,
        app.component(name).label,
        graph.nodes.caption[graph.rowOf.get(name)],
        graph.nodes.wholeCaption[graph.rowOf.get(name)],
        annotations.labels.get(name),
        annotations.notes.get(name),
      ]),
    );
    const isExact = (name) => name.toLowerCase() === wanted;
    const head = wanted.replace(/^head\s*/, "");
    const isHead = /^\d+\.\d+$/.test(head);
    const looks = terms.looks.filter((look) =>
      isHead ? look.head === head : has([`head ${graph.headName(look.head)}`]),
    );
    const unstored =
      isHead && !looks.length ? [terms.lookOf(head, graph.info.provenance.position) ?? []].flat() : [];
    const node = (name) => () => chip(app, app.component(name));
    const look =
      ({ head, query, key }) =>
      () =>
        h(
          "div",
          { class: "look" },
          headButton(app, { head, query, key }),
          ` from ${graph.place(query)}`,
          key !== null && ` to ${graph.place(key)}`,
        );
    const heads = [...looks, ...unstored].map(look);
    const nodes = names.filter((name) => !isExact(name)).map(node);
    return [...names.filter(isExact).map(node), ...(isHead ? [...heads, ...nodes] : [...nodes, ...heads])];
  }

  find(listed) {
    const wanted = this.input.value.trim().toLowerCase();
    const found = wanted ? this.matches(wanted) : [];
    const more = () => {
      this.input.focus();
      this.find(listed + 4 * FOUND);
    };
    const last =
      found.length > listed
        ? button(`Show more of the ${found.length}`, more, { class: "link" })
        : !found.length && hint("No node or head matches.");
    this.results.replaceChildren(...found.slice(0, listed).map((build) => build()), last || "");
    this.results.hidden = !wanted;
  }
}

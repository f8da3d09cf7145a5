// The page's state, and everything that a user can do to it.

import { Annotations } from "./annotations.js";
import { Tooltip } from "./cards.js";
import { button, h } from "./dom.js";
import { GraphPane } from "./graph_pane.js";
import { explained, Refusal, Server } from "./server.js";
import { PANELS, SidePanel } from "./side_panel.js";
import { buildView, opening } from "./subgraph.js";
import { TermStore } from "./terms.js";
import { Toolbar } from "./toolbar.js";
import { count, sentence } from "./words.js";

const SUBJECT = ["tab", "node", "component", "edge", "terms"]; // the state that Back goes back to

export class App {
  constructor(source, graph, store) {
    this.graph = graph;
    this.front = source.task ? "task" : source.answer && "answer"; // the page that it opened on
    this.state = {
      isOpening: true, // the nodes are those that fit, and nobody has asked for others
      revealed: new Set(),
      chosen: new Set(),
      tab: "overview",
      node: null,
      component: null, // what the node panel shows, if that is no node of the graph
      edge: null,
      terms: null,
      weighted: false,
      featuresOnly: false,
      draft: {
        edits: "auto",
        side: "key",
        heads: "auto",
        scales: "1, 0, -1, -2",
        freeze_others: false,
        follow: false,
      },
    };
    this.history = [];
    this.server = new Server(source.server, source.identity);
    this.terms = new TermStore(source, graph, this.server);
    this.annotations = new Annotations(store, graph, ({ onlyTexts }) => {
      if (!this.view) return; // it has not been drawn yet
      if (onlyTexts) this.drawGraph();
      else this.redraw();
      for (const field of this.sidePanel.element.querySelectorAll("[data-entry]")) field.catchUp();
    });
    this.tooltip = new Tooltip();
    this.toolbar = new Toolbar(this);
    this.pane = new GraphPane(this);
    this.sidePanel = new SidePanel(this);
    this.notice = h("div", { class: "notice", role: "alert" });
  }

  start() {
    document.body.append(
      this.toolbar.element,
      h("main", {}, this.pane.element, this.sidePanel.element),
      this.tooltip.element,
    );
    this.pane.element.append(this.notice);
    return this.redraw(opening(this.graph, this.annotations, this.pane.settings()));
  }

  resized() {
    if (this.state.isOpening)
      Object.assign(this.state, opening(this.graph, this.annotations, this.pane.settings()));
    this.drawGraph();
    this.toolbar.draw();
  }

  knows(name) {
    return this.graph.rowOf.has(name) || this.annotations.supernodes.has(name);
  }

  rowsOf(name) {
    return this.annotations.members(name).map((member) => this.graph.rowOf.get(member));
  }

  component(name) {
    const row = this.graph.rowOf.get(name);
    return row === undefined ? { name, label: name, kind: "supernode" } : this.graph.nodes.component[row];
  }

  /** For a change that leaves the same nodes and edges drawn. */
  update(changes, isNew = false) {
    Object.assign(this.state, changes);
    this.pane.highlight();
    this.toolbar.draw();
    return this.sidePanel.draw(isNew);
  }

  /** Turns the panel to another subject, which Back undoes. */
  go(subject) {
    this.history.push(Object.fromEntries(SUBJECT.map((name) => [name, this.state[name]])));
    this.sidePanel.fold(false);
    return this.update({ ...subject, listed: undefined, keysListed: undefined, mapSize: undefined }, true);
  }

  back() {
    if (this.history.length) this.update(this.history.pop(), true);
  }

  say(message) {
    const close = button("×", () => this.say(""), { class: "link", "aria-label": "Close the message" });
    this.notice.replaceChildren(...(message ? [h("span", {}, message), close] : []));
  }

  /** It leaves the panel, where the user may be typing. */
  drawGraph() {
    this.view = buildView(this.graph, this.annotations, this.state);
    this.pane.draw();
  }

  redraw(changes = {}) {
    Object.assign(this.state, changes);
    this.drawGraph();
    return this.update({});
  }

  /** More nodes bring more edges with them. */
  resize(name, wanted) {
    const more =
      name === "nodeCount"
        ? { edgeCount: Math.ceil((this.state.edgeCount * wanted) / this.state.nodeCount) }
        : {};
    Object.assign(this.state, { [name]: wanted, isOpening: false }, more);
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.redraw());
  }

  reveal(names) {
    const hidden = names
      .flatMap((name) => this.annotations.members(name))
      .filter((name) => this.graph.rowOf.has(name) && !this.view.owner[this.graph.rowOf.get(name)]);
    if (!hidden.length) return;
    for (const name of hidden) this.state.revealed.add(name);
    Object.assign(this.state, { isOpening: false, edgeCount: this.state.edgeCount + 2 * hidden.length });
    this.drawGraph();
    this.toolbar.draw();
  }

  openNode(node) {
    this.reveal([node]);
    this.go({ tab: "node", node, component: null });
    this.pane.viewport.bringIn(this.view.owner[this.rowsOf(node)[0]].box);
  }

  /** A row or a column of a term matrix need not be a node. */
  openComponent(component) {
    if (this.knows(component.name)) this.openNode(component.name);
    else this.go({ tab: "node", node: null, component });
  }

  openEdge(source, target) {
    this.reveal([source, target]);
    this.go({ tab: "edge", edge: { source, target } });
  }

  openTerms(terms) {
    this.go({ tab: "qk", terms });
  }

  /** The same head's terms with other settings. */
  showTerms(terms) {
    this.update({ terms });
  }

  showExpanded(node, added) {
    this.reveal(added);
    this.openNode(node);
    if (added.length) this.say(`The graph has gained ${count(added.length, "node")}.`);
  }

  toggleChosen(name) {
    if (!this.state.chosen.delete(name)) this.state.chosen.add(name);
    this.update({});
  }

  pin(name, isPinned) {
    this.attempt(() => this.annotations.pin(name, isPinned));
  }

  group(name) {
    const { chosen } = this.state;
    this.attempt(() => {
      this.annotations.group(
        name,
        [...chosen].filter((member) => this.knows(member)),
      );
      Object.assign(this.state, { chosen: new Set(), tab: "node", node: name, component: null });
      this.annotations.pin(name, true);
    });
  }

  ungroup(name) {
    this.attempt(() => this.annotations.ungroup(name));
  }

  renameGroup(name, text) {
    this.attempt(() => {
      this.annotations.rename(name, text);
      this.state.node = text;
    });
  }

  load(file) {
    return this.attempt(async () => {
      const clashing = this.annotations.load(await new Response(file).json().catch(() => null));
      if (!clashing.length) return "";
      const texts = clashing.map(({ name, value }) => `${name || "The graph"}: ${value}`);
      return `The page keeps its own text where the download has another. \`qktrace annotate\` keeps both. The download has:\n${texts.join("\n")}`;
    });
  }

  prepareSweep(draft) {
    Object.assign(this.state.draft, draft);
    this.go({ tab: "steering" });
  }

  runSweep() {
    const { draft } = this.state;
    const words = (text) => text.match(/(?:"(?:\\.|[^"])*"|[^\s,])+/g) ?? []; // a quoted token may hold either
    const asked = { ...draft, edits: words(draft.edits), scales: words(draft.scales).map(Number) };
    this.attempt(async () => {
      if (!asked.scales.length || !asked.scales.every(Number.isFinite))
        throw new Refusal("The scales must be numbers, such as 1, 0, -2.");
      const { sweep, warnings } = await this.server.ask("sweeps", asked);
      Object.assign(this.state, { sweep: this.graph.sweeps.push(sweep) - 1, run: null });
      return warnings.map(sentence).join(" ");
    }, "Steering…");
  }

  expand(node) {
    this.attempt(async () => {
      const { added } = await this.server.ask("expansions", { node });
      if (!added.length) return "The graph has all of that node's inputs already.";
      this.server.open(this.server.graph, { node, added });
      return "Expanding…";
    }, "Expanding…");
  }

  /** Does it and redraws. What it returns, or why it failed, is shown. The model does one thing at a time. */
  async attempt(action, meanwhile = "") {
    if (meanwhile && this.isWaiting) return;
    this.isWaiting ||= Boolean(meanwhile);
    this.say(meanwhile);
    try {
      this.say(await action());
    } catch (error) {
      this.say(explained(error));
    }
    if (meanwhile) this.isWaiting = false;
    await this.redraw();
  }
}

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export function listenToKeys(app) {
  const { pane, toolbar, sidePanel, state } = app;
  const onNode = (action) => () => app.knows(state.node) && action(state.node);
  const actions = new Map([
    ...Object.keys(PANELS).map((tab, i) => [String(i + 1), () => app.go({ tab })]),
    ...Object.entries(ARROWS).map(([key, step]) => [key, () => pane.step(...step)]),
    ...["+", "="].map((key) => [key, () => pane.viewport.zoom(1.25)]),
    ["-", () => pane.viewport.zoom(0.8)],
    ["0", () => pane.fit()],
    ["/", () => toolbar.search.input.focus()],
    ["b", () => app.back()],
    ["f", () => sidePanel.fold(!sidePanel.isFolded)],
    ["p", onNode((name) => app.pin(name, !app.annotations.isPinned(name)))],
    ["x", onNode((name) => app.toggleChosen(name))],
    ["g", () => toolbar.groupName.focus()],
  ]);
  addEventListener("keydown", (event) => {
    if (document.body.classList.contains("on-front")) return;
    if (event.key === "Enter" && event.target === pane.area) {
      event.preventDefault();
      sidePanel.focus();
      return;
    }
    if (event.key === "Escape") {
      app.say("");
      pane.area.focus();
      app.update({ chosen: new Set() });
      return;
    }
    const action = actions.get(event.key.length > 1 ? event.key : event.key.toLowerCase());
    const isTaken =
      event.target.closest("input, textarea, select") ||
      (event.key in ARROWS && event.target.closest("aside"));
    if (!action || isTaken || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
}

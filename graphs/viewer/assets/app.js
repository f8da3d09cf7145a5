// The page's state, and everything that a user can do to it.

import { Board } from "./board.js";
import { Tooltip } from "./cards.js";
import { h } from "./dom.js";
import { Server } from "./server.js";
import { Side } from "./side.js";
import { TermStore } from "./terms.js";
import { Toolbar } from "./toolbar.js";
import { buildView } from "./view.js";
import { Work } from "./work.js";

const EDGES_A_NODE = 1.25;

export class App {
  constructor(source, graph) {
    this.graph = graph;
    this.isExample = Boolean(source.task);
    this.state = {
      nodeCount: graph.summary.shown,
      edgeCount: Math.ceil(EDGES_A_NODE * graph.summary.shown),
      revealed: new Set(),
      chosen: new Set(),
      tab: "overview",
      node: null,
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
    this.server = new Server(source.server, source.identity);
    this.terms = new TermStore(source, graph, this.server);
    const report = (...status) => this.toolbar.report(...status);
    this.work = new Work(source, graph, this.server, report, () => {
      this.drawBoard();
      for (const field of this.side.element.querySelectorAll("[data-entry]")) field.catchUp();
    });
    this.tooltip = new Tooltip();
    this.toolbar = new Toolbar(this);
    this.board = new Board(this);
    this.side = new Side(this);
    this.notice = h("div", { class: "notice", role: "alert" });
  }

  start() {
    document.body.append(
      this.toolbar.element,
      this.notice,
      h("main", {}, this.board.element, this.side.element),
      this.tooltip.element,
    );
    this.work.start();
    return this.redraw();
  }

  knows(name) {
    return this.graph.rowOf.has(name) || this.work.supernodes.has(name);
  }

  rowsOf(name) {
    return this.work.members(name).map((member) => this.graph.rowOf.get(member));
  }

  component(name) {
    const row = this.graph.rowOf.get(name);
    return { name, label: row === undefined ? name : this.graph.nodes.label[row] };
  }

  /** For a change that leaves the same nodes and edges drawn. */
  update(changes) {
    Object.assign(this.state, changes);
    this.board.highlight();
    this.toolbar.draw();
    return this.side.draw();
  }

  /** It leaves the panel, where the user may be typing. */
  drawBoard() {
    this.view = buildView(this.graph, this.work, this.state);
    this.board.draw();
  }

  redraw(changes = {}) {
    Object.assign(this.state, changes);
    this.drawBoard();
    return this.update({});
  }

  /** More nodes bring more edges with them. */
  resize(name, count) {
    const more =
      name === "nodeCount"
        ? { edgeCount: Math.ceil((this.state.edgeCount * count) / this.state.nodeCount) }
        : {};
    Object.assign(this.state, { [name]: count }, more);
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.redraw());
  }

  reveal(names, changes = {}) {
    const hidden = names
      .flatMap((name) => this.work.members(name))
      .filter((name) => !this.view.owner[this.graph.rowOf.get(name)]);
    for (const name of hidden) this.state.revealed.add(name);
    return hidden.length
      ? this.redraw({ ...changes, edgeCount: this.state.edgeCount + 2 * hidden.length })
      : this.update(changes);
  }

  openNode(node) {
    this.reveal([node], { tab: "node", node });
    this.board.viewport.bringIn(this.view.owner[this.rowsOf(node)[0]].box);
  }

  openEdge(source, target) {
    this.reveal([source, target], { tab: "edge", edge: { source, target } });
  }

  openTerms(terms) {
    this.update({ tab: "qk", terms, listed: undefined });
  }

  toggleChosen(name) {
    if (!this.state.chosen.delete(name)) this.state.chosen.add(name);
    this.update({});
  }

  togglePin(name) {
    this.attempt(() => this.work.pin(name, !this.work.isPinned(name)));
  }

  group(name) {
    const { chosen } = this.state;
    this.attempt(() => {
      this.work.group(
        name,
        [...chosen].filter((own) => this.knows(own)),
      );
      Object.assign(this.state, { chosen: new Set(), tab: "node", node: name });
      this.work.pin(name, true);
    });
  }

  ungroup(name) {
    this.attempt(() => this.work.ungroup(name));
  }

  renameGroup(name, text) {
    this.attempt(() => {
      this.work.group(text, [name]);
      this.state.node = text;
    });
  }

  load(file) {
    return this.attempt(async () => this.work.load(JSON.parse(await file.text())));
  }

  prepareSweep(draft) {
    this.update({ tab: "steering", draft: { ...this.state.draft, ...draft } });
  }

  runSweep() {
    const { draft } = this.state;
    const words = (text) => text.match(/(?:"(?:\\.|[^"])*"|[^\s,])+/g) ?? []; // a quoted token may hold either
    const asked = { ...draft, edits: words(draft.edits), scales: words(draft.scales).map(Number) };
    this.attempt(async () => {
      const { sweep, warnings } = await this.server.ask("sweeps", asked);
      Object.assign(this.state, { sweep: this.graph.sweeps.push(sweep) - 1, run: null });
      return warnings.join(". ");
    }, "Steering…");
  }

  trace(prompt, target) {
    this.attempt(
      async () => this.server.open((await this.server.request("/api/graphs", { prompt, target })).graph),
      "Tracing…",
    );
  }

  expand(node) {
    this.attempt(async () => {
      await this.server.ask("expansions", { node });
      this.server.open(this.server.graph, node);
    }, "Expanding…");
  }

  /** Does it and redraws. What it returns, or why it failed, is shown. */
  async attempt(action, meanwhile = "") {
    this.notice.textContent = meanwhile;
    try {
      this.notice.textContent = (await action()) ?? "";
    } catch (error) {
      this.notice.textContent = error.message;
    }
    await this.redraw();
  }
}

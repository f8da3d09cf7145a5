// The graph on the screen. What is selected is drawn on a sheet of its own, so a click repaints little.

import { featureCard } from "./cards.js";
import { INK } from "./colours.js";
import { h, svg } from "./dom.js";
import { distanceTo, layOut } from "./layout.js";
import { drawLegend, drawPicture, LEGEND, largestOf } from "./picture.js";
import { drawItem, drawLinks, FONT, line, outline } from "./shapes.js";
import { Viewport } from "./viewport.js";

const REACH = 7; // pixels from an edge, within which a click hits it
const MOST_HIGHLIGHTED = 40; // links

export class Board {
  constructor(app) {
    this.app = app;
    this.sheets = [svg("g"), svg("g", { "font-family": FONT })];
    const sheets = this.sheets.map((sheet, i) => svg("svg", { class: i ? "selection" : "picture" }, sheet));
    const label = "The graph. Arrow keys move between nodes.";
    this.area = h("div", { class: "area", tabindex: 0, role: "application", "aria-label": label }, sheets);
    const legend = svg(
      "svg",
      { class: "legend", viewBox: `0 0 ${LEGEND.width} ${LEGEND.height}` },
      drawLegend(app.graph),
    );
    this.element = h("div", { class: "board" }, this.area, legend);
    const move = (transform) => {
      for (const sheet of this.sheets) sheet.setAttribute("transform", transform);
    };
    this.viewport = new Viewport(this.area, move, (event) => this.clicked(event));
    this.area.addEventListener("pointermove", (event) => this.hovered(event));
    this.area.addEventListener("pointerleave", () => app.tooltip.hide());
    new ResizeObserver(() => this.viewport.fitted && this.fit()).observe(this.area);
  }

  fit() {
    if (this.layout) this.viewport.fit(this.layout);
  }

  draw() {
    const { graph, view } = this.app;
    this.layout = layOut(graph, view.items);
    this.largest = largestOf(view.links);
    this.sheets[0].replaceChildren(drawPicture(graph, view, this.layout));
    if (this.viewport.fitted) this.fit();
    this.highlight();
  }

  highlight() {
    const { view, state } = this.app;
    const [focus, chosen] = [
      view.items.get(state.node),
      [...state.chosen].flatMap((name) => view.items.get(name) ?? []),
    ];
    const isSelected = ({ source, target }) =>
      source.name === state.edge?.source && target.name === state.edge?.target;
    const touches = (link) => state.tab === "node" && (link.source === focus || link.target === focus);
    const showsEdge = ["edge", "qk"].includes(state.tab);
    const links = view.links.filter(showsEdge ? isSelected : touches).slice(0, MOST_HIGHLIGHTED);
    const ends = new Set(links.flatMap((link) => [link.source, link.target]));
    const outlined = new Set([
      ...chosen,
      ...(showsEdge ? ends : state.tab === "node" && focus ? [focus] : []),
    ]);
    this.sheets[1].replaceChildren(
      ...links.map((link) =>
        svg("path", { d: line(link), stroke: showsEdge ? "#f0e442" : "#fff", "stroke-width": 7 }),
      ),
      ...drawLinks(links, this.largest, 1),
      ...[...outlined].map((item) => outline(item, chosen.includes(item) ? "#e69f00" : INK)),
      ...[...(this.layout.labelled ? [] : ends)].map((item) => drawItem(item, false)),
    );
  }

  linkAt(event) {
    const [x, y] = this.viewport.inPicture(event);
    let [nearest, least] = [null, REACH / this.viewport.scale];
    for (const link of [...this.app.view.links, ...this.app.view.bridges]) {
      const distance = distanceTo(link, x, y);
      if (distance < least) [nearest, least] = [link, distance];
    }
    return nearest;
  }

  clicked(event) {
    const { app } = this;
    const { node, head } = event.target.closest("[data-node], [data-head]")?.dataset ?? {};
    if (head) {
      const [name, query, key] = head.split(",");
      app.openTerms({ head: name, query: Number(query), key: Number(key) });
    } else if (node) {
      if (event.shiftKey) app.toggleChosen(node);
      else app.openNode(node);
    } else {
      const link = this.linkAt(event);
      if (link?.hidden) app.reveal(link.hidden.map((row) => app.graph.nodes.name[row]));
      else if (link) app.openEdge(link.source.name, link.target.name);
    }
  }

  hovered(event) {
    const { app } = this;
    const own = event.target.closest("[data-node], [data-head]");
    const item = event.buttons ? null : app.view.items.get(own?.dataset.node);
    this.area.classList.toggle(
      "pointing",
      Boolean(own || (app.view.links.length < 2000 && this.linkAt(event))),
    );
    if (item) app.tooltip.show(own, () => featureCard(app, item));
    else app.tooltip.hide();
  }

  /** Selects the nearest node in a direction. */
  step(dx, dy) {
    const { view, state } = this.app;
    const items = [...view.items.values()];
    const from = view.items.get(state.node)?.box;
    const cost = ({ box }) => {
      const [ahead, aside] = [
        (box.x - from.x) * dx + (box.y - from.y) * dy,
        (box.x - from.x) * dy + (box.y - from.y) * dx,
      ];
      return ahead > 0 ? ahead + (dy ? 0.5 : 8) * Math.abs(aside) : Infinity;
    };
    const next = from ? items.reduce((a, b) => (cost(b) < cost(a) ? b : a)) : items[0];
    if (!from || cost(next) < Infinity) this.app.openNode(next.name);
  }
}

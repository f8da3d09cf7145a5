// The graph on the screen, which zooms and pans. What is selected has a sheet between the edges and the nodes.

import { featureCard } from "./cards.js";
import { INK } from "./colours.js";
import { h, svg } from "./dom.js";
import { distanceTo, layOut, pathOf } from "./layout.js";
import { entriesOf, legendElements } from "./legend.js";
import { drawEdges, drawNodes, isSameLook, placeBadges } from "./picture.js";
import { drawLinks, largestOf, outline } from "./shapes.js";
import { FONT } from "./text_width.js";

const REACH = 7; // pixels from an edge, within which a click hits it
const MOST_HIGHLIGHTED = 40; // links
const SHEETS = ["edges", "selection", "picture"];

export class GraphPane {
  constructor(app) {
    this.app = app;
    this.sheets = Object.fromEntries(SHEETS.map((name) => [name, svg("g", { "font-family": FONT })]));
    const sheets = SHEETS.map((name) => svg("svg", { class: `sheet ${name}` }, this.sheets[name]));
    const label = "The graph. Arrow keys move between nodes, and Enter goes to the node's edges.";
    this.area = h("div", { class: "area", tabindex: 0, role: "application", "aria-label": label }, sheets);
    this.legend = h("div", { class: "legend" });
    this.element = h("div", { class: "graph-pane" }, this.area, this.legend);
    const move = (transform) => {
      for (const name of SHEETS) this.sheets[name].setAttribute("transform", transform);
    };
    this.viewport = new Viewport(this.area, move, (event) => this.clicked(event));
    this.area.addEventListener("pointermove", (event) => this.hovered(event));
    this.area.addEventListener("pointerleave", () => app.tooltip.hide());
    new ResizeObserver(() => {
      const isNew = JSON.stringify(this.room) !== JSON.stringify(this.filled);
      if (this.layout && this.room.width > 0 && isNew) app.resized();
    }).observe(this.area);
  }

  get room() {
    return { width: this.area.clientWidth - 8, height: this.area.clientHeight - 4 };
  }

  /** For `layOut`. */
  settings() {
    const { graph, terms, state } = this.app;
    const strips = graph.summary.threads
      .filter((look) => terms.canGet(look))
      .map((look) => graph.levelOf(look));
    return { axis: graph.axis, strips, style: state.style, room: this.room };
  }

  fit() {
    this.viewport.fit(this.layout);
  }

  draw() {
    const { app } = this;
    this.filled = this.room;
    this.layout = layOut([...app.view.items.values()], this.settings());
    this.badges = placeBadges(app, this.layout);
    this.largest = largestOf(app.view.links);
    this.sheets.edges.replaceChildren(...drawEdges(app, this.layout, this.badges));
    this.sheets.picture.replaceChildren(...drawNodes(app, this.badges));
    this.legend.replaceChildren(...legendElements(entriesOf(app, this.badges)));
    if (this.viewport.fitted) this.fit();
    this.highlight();
  }

  /** The links and the boxes of what the panel is about. */
  selected() {
    const { view, state } = this.app;
    if (state.tab === "node") {
      const focus = view.items.get(state.node);
      const links = view.links.filter((link) => link.source === focus || link.target === focus);
      return { links: links.slice(0, MOST_HIGHLIGHTED), boxes: focus ? [focus] : [] };
    }
    if (state.tab === "edge") {
      const boxes = [state.edge?.source, state.edge?.target].map((name) => view.items.get(name));
      const links = view.links.filter(({ source, target }) => source === boxes[0] && target === boxes[1]);
      return { links, boxes: boxes.filter(Boolean) };
    }
    const badge = state.tab === "qk" && this.badges.find((look) => isSameLook(look, state.terms));
    return {
      links: badge?.link ? [badge.link] : [],
      boxes: badge ? [badge, ...(badge.pair ?? []).filter(Boolean)] : [],
    };
  }

  highlight() {
    const { view, state } = this.app;
    const { links, boxes } = this.selected();
    const halo = {
      fill: "none",
      stroke: "#f0e442",
      "stroke-width": 7,
      opacity: state.tab === "node" ? 0.45 : 1,
    };
    this.sheets.selection.replaceChildren(
      ...links.map((link) => svg("path", { d: pathOf(link), ...halo })),
      ...drawLinks(links, this.largest, 1),
      ...boxes.map((item) => outline(item, INK)),
      ...[...state.chosen]
        .flatMap((name) => view.items.get(name) ?? [])
        .map((item) => outline(item, "#e69f00")),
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
    const under = event.target.closest("[data-node], [data-head]");
    const item = event.buttons ? null : app.view.items.get(under?.dataset.node);
    const isOnLink = !under && app.view.links.length < 2000 && this.linkAt(event);
    this.area.classList.toggle("pointing", Boolean(under || isOnLink));
    if (item) app.tooltip.show(under, () => featureCard(app, app.component(item.name)));
    else app.tooltip.hide();
  }

  /** Selects the nearest node in a direction. */
  step(dx, dy) {
    const { view, state } = this.app;
    this.area.focus();
    const items = [...view.items.values()];
    const from = view.items.get(state.node)?.box;
    const cost = ({ box }) => {
      const ahead = (box.x - from.x) * dx + (box.y - from.y) * dy;
      const aside = (box.x - from.x) * dy + (box.y - from.y) * dx;
      return ahead > 0 ? ahead + (dy ? 0.5 : 8) * Math.abs(aside) : Infinity;
    };
    const next = from ? items.reduce((a, b) => (cost(b) < cost(a) ? b : a)) : items[0];
    if (!from || cost(next) < Infinity) this.app.openNode(next.name);
  }
}

const DRAG = 4; // pixels, below which a press is a click
const LEAST_FIT = 0.05;

class Viewport {
  /** `moved` is given the transform. `clicked` is given the pointer's event. */
  constructor(element, moved, clicked) {
    Object.assign(this, { element, moved, x: 0, y: 0, scale: 1, fitted: true });
    element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    element.addEventListener("pointerdown", (down) => down.button === 0 && this.drag(down, clicked));
  }

  set(x, y, scale, fitted = false) {
    Object.assign(this, { x, y, scale, fitted });
    this.moved(`translate(${x} ${y}) scale(${scale})`);
  }

  fit({ width, height }) {
    const { clientWidth, clientHeight } = this.element;
    const scale = Math.max(LEAST_FIT, Math.min(1, clientWidth / width, clientHeight / height));
    this.set((clientWidth - scale * width) / 2, (clientHeight - scale * height) / 2, scale, true);
  }

  /** About a point of the element, by default its middle. */
  zoom(factor, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2) {
    const ratio = Math.min(6, Math.max(LEAST_FIT, this.scale * factor)) / this.scale;
    this.set(x - ratio * (x - this.x), y - ratio * (y - this.y), this.scale * ratio);
  }

  bringIn({ x, y }) {
    const { clientWidth, clientHeight } = this.element;
    const [left, top] = [this.x + this.scale * x, this.y + this.scale * y];
    if (left > 0 && left < clientWidth && top > 0 && top < clientHeight) return;
    this.set(clientWidth / 2 - this.scale * x, clientHeight / 2 - this.scale * y, this.scale);
  }

  inPicture({ clientX, clientY }) {
    const { left, top } = this.element.getBoundingClientRect();
    return [(clientX - left - this.x) / this.scale, (clientY - top - this.y) / this.scale];
  }

  wheel(event) {
    event.preventDefault();
    const { left, top } = this.element.getBoundingClientRect();
    const pixels = event.deltaY * (event.deltaMode ? 20 : 1);
    this.zoom(Math.exp(-pixels / (event.ctrlKey ? 100 : 500)), event.clientX - left, event.clientY - top);
  }

  drag(down, clicked) {
    const [start, ending] = [{ ...this }, new AbortController()];
    let dragged = false;
    const move = (event) => {
      const [dx, dy] = [event.clientX - down.clientX, event.clientY - down.clientY];
      dragged ||= Math.hypot(dx, dy) > DRAG;
      if (dragged) this.set(start.x + dx, start.y + dy, this.scale);
    };
    const release = () => {
      ending.abort();
      if (!dragged) clicked(down);
    };
    addEventListener("pointermove", move, { signal: ending.signal });
    addEventListener("pointerup", release, { signal: ending.signal });
    addEventListener("pointercancel", () => ending.abort(), { signal: ending.signal });
  }
}

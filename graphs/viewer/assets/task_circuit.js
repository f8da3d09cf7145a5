// A task's mean circuit, with a column for each place and a row for each depth.

import { bySign } from "./colours.js";
import { svg } from "./dom.js";
import { compact } from "./heat_map.js";
import { fitting, layOut, STYLES } from "./layout.js";
import { markSymbol, signEntries } from "./legend.js";
import { markOf } from "./node_marks.js";
import { drawAxes } from "./picture.js";
import { DASHES, drawItem, signedPath } from "./shapes.js";
import { FONT } from "./text_width.js";
import { signed } from "./words.js";

const EDGES_A_NODE = 1.5;
const MOST_AT_FIRST = 21;
const TOP = 1e6; // the metric's level

function itemOf({ name, label, effect, depth, unit }, position, index, sublayers) {
  return {
    name,
    head: unit.kind === "head" ? `${unit.layer}.${unit.index}` : undefined,
    index,
    position,
    level: depth,
    mark: markOf(unit.kind, sublayers),
    words: `${unit.caption}: ${compact(effect, Math.abs(effect))}`,
    title: `${name} ${label}: ${signed(effect)}`,
    isAutomatic: unit.unmarked !== label,
  };
}

/** The metric, and then the nodes: the leading heads first, and the others by their effect. */
function candidatesOf(task, basis, sublayers) {
  const nodes = task.nodes.filter((node) => node.basis === basis);
  const places = task.places.filter(({ name }) => nodes.some((node) => node.place === name));
  const columnOf = (node) => places.findIndex(({ name }) => name === node.place);
  const items = nodes
    .toSorted((a, b) => Math.abs(b.effect) - Math.abs(a.effect))
    .map((node, i) => itemOf(node, columnOf(node), i + 1, sublayers));
  const isLeading = (item) => task.accounts.some(({ head }) => head === item.head);
  const unit = { kind: "metric", unmarked: "the gap", caption: "the gap" };
  const metric = { name: "metric", label: unit.unmarked, effect: task.change, depth: TOP, unit };
  const last = places.findIndex(({ name }) => name === "last");
  const top = itemOf(metric, last < 0 ? places.length - 1 : last, 0, sublayers);
  const leading = items.filter(isLeading);
  const axis = {
    first: 0,
    length: places.length,
    textOf: (first, end) => (first === end ? `[${places[first].name}]` : "…"),
    noteOf: (first, end) => (first === end ? places[first].tokens : ""),
  };
  return {
    axis,
    needed: 1 + leading.length,
    all: [top, ...leading, ...items.filter((item) => !isLeading(item))],
  };
}

/** With a `room` it has as many nodes as can be read there, and with none it has them all. */
export function meanCircuit({ task, info }, basis, room, chosen) {
  const { axis, needed, all } = candidatesOf(task, basis, info.provenance.sublayers);
  const { style, taken } = room
    ? fitting(all.slice(0, MOST_AT_FIRST), { axis, kept: 1, needed, room })
    : { style: STYLES[1], taken: all };
  const layout = layOut(taken, { axis, style, room });
  const items = new Map(taken.map((item) => [item.name, item]));
  const links = task.edges
    .filter((edge) => edge.basis === basis && items.has(edge.source) && items.has(edge.target))
    .map((edge) => ({ ...edge, source: items.get(edge.source), target: items.get(edge.target) }))
    .slice(0, room ? Math.ceil(EDGES_A_NODE * taken.length) : Infinity);
  const largest = Math.max(...links.map((link) => Math.abs(link.weight)));
  const line = (link) =>
    svg(
      "path",
      {
        d: signedPath(link),
        fill: "none",
        stroke: bySign(link.weight),
        opacity: 0.65,
        "stroke-width": 0.7 + 3 * Math.sqrt(Math.abs(link.weight) / largest),
        "stroke-dasharray": DASHES[link.through],
      },
      svg(
        "title",
        {},
        `${link.source.name} to ${link.target.name}, through ${link.through}: ${signed(link.weight)}`,
      ),
    );
  const box = (item) => {
    const open = () => chosen(item.head);
    const onkeydown = (event) => event.key === "Enter" && open();
    const clickable = {
      class: "clickable",
      tabindex: 0,
      role: "button",
      "data-head": item.head,
      onclick: open,
      onkeydown,
    };
    const drawn = drawItem(item, item.head ? clickable : {});
    drawn.append(svg("title", {}, item.title));
    return drawn;
  };
  const levelName = (depth) => {
    if (depth === TOP || depth === 0) return depth ? "out" : "emb";
    if (basis === "features" && !info.provenance.sublayers.length) return `L${depth / 2}`;
    return `${depth % 2 ? "A" : "M"}${Math.ceil(depth / 2) - 1}`;
  };
  const { width, height } = layout;
  const dashed = (side) =>
    svg("path", { d: "M0 0h22", stroke: bySign(1), "stroke-width": 2, "stroke-dasharray": DASHES[side] });
  return {
    drawing: svg(
      "svg",
      {
        class: "circuit",
        width,
        height,
        "font-family": FONT,
        role: "group",
        "aria-label": "The mean circuit",
      },
      drawAxes(axis, layout, levelName),
      links.toReversed().map(line),
      taken.map(box),
    ),
    entries: [
      ...[...new Set(taken.map((item) => item.mark))].map((mark) => [
        markSymbol(mark),
        mark === markOf("head") ? "head" : mark.title,
      ]),
      ...signEntries("edge"),
      ...Object.keys(DASHES)
        .filter((side) => links.some((link) => link.through === side))
        .map((side) => [dashed(side), `into a ${side}`]),
    ],
    shown: taken.length - 1,
    total: all.length - 1,
  };
}

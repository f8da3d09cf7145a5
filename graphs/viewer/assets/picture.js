// The whole drawing of a view, and its legend.

import { ATTENTION, FAINT, NEGATIVE, POSITIVE } from "./colours.js";
import { svg } from "./dom.js";
import { along } from "./layout.js";
import { drawBadge, drawBridge, drawItem, drawLinks, drawTether, FONT, text } from "./shapes.js";
import { clipped } from "./words.js";

const MOST_BADGES = 10;
// How far along its link a badge may stand, best first. A head's write is the link's target.
const SPOTS = { features: [0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8], writes: [0.7, 0.6, 0.5, 0.4, 0.3, 0.2] };
export const LEGEND = { width: 1020, height: 44 };

export function drawPicture(graph, view, layout) {
  const { links, bridges, items } = view;
  const badges = placeBadges(graph, view);
  return svg(
    "g",
    { "font-family": FONT },
    drawAxes(graph, layout),
    bridges.map(drawBridge),
    drawLinks(links, largestOf(links), Math.min(0.6, 6 / Math.sqrt(links.length))),
    layout.labelled && badges.flatMap(drawTethers),
    [...items.values()].map((item) => drawItem(item, layout.labelled)),
    layout.labelled && badges.flatMap(drawTags),
    badges.map(({ x, y, words, head, query, key }) =>
      drawBadge(x, y, words, { "data-head": [head, query, key].join() }),
    ),
  );
}

/** The importance that gets the widest line. One outlier must not make all others thin. */
export function largestOf(links) {
  const sizes = Float64Array.from(links, (link) => Math.abs(link.importance)).sort();
  return sizes.at(-Math.ceil(Math.sqrt(sizes.length))) || 1;
}

/** The story's heads, and then the head that loads most on each of the first links between positions. */
function placeBadges(graph, { links, threads }) {
  const crossing = links
    .filter((link) => link.source.position !== link.target.position)
    .slice(0, MOST_BADGES);
  const others = crossing
    .map((link) => ({ link, ...graph.parts(link.edges).heads[0] }))
    .filter((own) => own.head);
  const badges = [];
  for (const own of [...threads.filter((thread) => links.includes(thread.link)), ...others]) {
    if (badges.some(({ head, query, key }) => head === own.head && query === own.query && key === own.key))
      continue;
    const words = graph.headName(own.head).replace(/ \(([^,)]*).*/, " $1");
    const isFree = ([x, y]) =>
      badges.every(
        (other) =>
          Math.abs(other.y - y) > 17 || Math.abs(other.x - x) > 14 + 3 * (words + other.words).length,
      );
    const spot = SPOTS[graph.basis].map((t) => along(own.link, t)).find(isFree);
    if (spot) badges.push({ ...own, x: spot[0], y: spot[1], words });
  }
  return badges;
}

function drawTethers({ x, y, pair }) {
  return (pair ?? []).map(({ box }) => {
    const top = box.y - box.height / 2;
    return drawTether(`M${box.x} ${top}Q${box.x} ${y} ${x} ${y}`);
  });
}

function drawTags({ pair }) {
  return (pair ?? []).map(({ box }, side) => {
    const [x, y] = [box.x - box.width / 2 + 2, box.y - box.height / 2 + 2];
    const letter = text(x, y + 3.3, "QK"[side], { fill: "#fff", "font-size": 9, "font-weight": 700 });
    return svg(
      "g",
      { "pointer-events": "none" },
      svg("circle", { cx: x, cy: y, r: 7, fill: ATTENTION }),
      letter,
    );
  });
}

function drawAxes(graph, { columns, rows, floor }) {
  return [
    columns
      .filter((own) => own.used)
      .map(({ x, width }) =>
        svg("rect", { x: x + 2, y: 0, width: width - 4, height: floor, rx: 6, fill: "#f3f5f8" }),
      ),
    rows
      .filter((row) => row.height)
      .map(({ level, y, height }) =>
        text(28, y + height / 2 + 4, graph.levels[level], {
          "text-anchor": "end",
          fill: FAINT,
        }),
      ),
    columns.map((column) => drawToken(graph, column, floor)),
  ];
}

function drawToken(graph, { first, last, x, width, used }, floor) {
  const middle = x + width / 2;
  if (last > first)
    return text(middle, floor + 14, `${first}…${last}`, { fill: FAINT, "font-size": 9, "data-folded": "" });
  const token = clipped(graph.tokens[first].trim() || "␣", width > 80 ? 16 : 9);
  const style = { "font-size": used ? 13 : 11, "font-weight": used ? 700 : 400 };
  const turned = { "text-anchor": "end", transform: `rotate(-50 ${middle + 3} ${floor + 21})` };
  return [
    text(middle, floor + 11, first, { fill: FAINT, "font-size": 9 }),
    width > 80
      ? text(middle, floor + 27, token, style)
      : text(middle + 3, floor + 21, token, { ...style, ...turned }),
  ];
}

export function drawLegend({ basis, info }) {
  const node = (kind) =>
    drawItem({ kind, label: "", name: "", box: { x: 10, y: 0, width: 20, height: 12 } }, false);
  const edge = (stroke) => svg("path", { d: "M0 0h20", stroke, "stroke-width": 3 });
  const dotted = svg("path", {
    d: "M0 0h20",
    stroke: POSITIVE,
    "stroke-width": 1.5,
    "stroke-dasharray": "1 3",
  });
  const components = {
    features: [
      [node("feature"), "feature (italics: automatic)"],
      ...(info.provenance.token_features ? [[node("on_token"), "token feature"]] : []),
      [node("error"), "error"],
      [node("bias"), "bias or sink"],
    ],
    writes: [
      [node("head_key"), "head ← its key"],
      [node("mlp"), "MLP"],
      [node("neuron"), "neuron (↑ promotes)"],
    ],
  };
  const sublayers = new Set(info.provenance.sublayers.map(({ sublayer }) => sublayer));
  const ofSublayers = [
    sublayers.has("mlp") ? [node("mlp_feature"), "MLP feature"] : [node("neuron"), "neuron"],
    sublayers.has("attention") ? [node("attn_feature"), "attention feature"] : components.writes[0],
    [node("error"), "error"],
  ];
  const lines = [
    [
      ...(sublayers.size ? ofSublayers : components[basis]),
      [node("token"), "embedding"],
      [node("supernode"), "supernode"],
      [node("logit"), "output"],
      [drawBadge(10, 0, "h"), "head that carries the edge"],
    ],
    [
      [edge(POSITIVE), "positive edge"],
      [edge(NEGATIVE), "negative edge (wider matters more)"],
      [dotted, "path through hidden nodes"],
      [drawTether("M0 0h20"), `Q and K: the ${basis} that draw the head`],
    ],
  ];
  const entries = lines.map((own, line) => {
    let x = 8;
    return own.map(([symbol, words]) => {
      const at = { transform: `translate(${x} ${12 + 20 * line})` };
      x += 46 + 5.8 * words.length;
      return svg("g", at, symbol, text(26, 4, words, { "text-anchor": "start" }));
    });
  });
  const legend = svg("g", { "font-family": FONT }, entries);
  for (const symbol of legend.querySelectorAll("[data-node]")) symbol.removeAttribute("data-node");
  return legend;
}

export function svgFile(graph, view, layout) {
  const [width, height] = [Math.max(layout.width, LEGEND.width), layout.height + LEGEND.height];
  const file = svg(
    "svg",
    { width, height, viewBox: `0 0 ${width} ${height}` },
    svg("rect", { width, height, fill: "#fff" }),
    drawPicture(graph, view, layout),
    svg("g", { transform: `translate(0 ${layout.height})` }, drawLegend(graph)),
  );
  return new XMLSerializer().serializeToString(file);
}

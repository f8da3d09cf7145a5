// How one node, one bundle of edges and one head look. Styles are attributes, so that a saved SVG has them.

import { ATTENTION, bySign, FAINT, INK } from "./colours.js";
import { svg } from "./dom.js";
import { along } from "./layout.js";
import { brief, clipped, isAutomatic, unplaced } from "./words.js";

export const FONT = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif";
const WIDTHS = 6;
const BUNDLE = 300;

const round = (w, h) => svg("rect", { x: -w, y: -h, width: 2 * w, height: 2 * h, rx: Math.min(h, 9) });
const square = (w, h) => svg("rect", { x: -w, y: -h, width: 2 * w, height: 2 * h });
const pointed = (w, h, c = Math.min(w, 8)) =>
  svg("polygon", { points: [-w, 0, c - w, -h, w - c, -h, w, 0, w - c, h, c - w, h].join() });
const CONSTANT = [square, { fill: "#fff", stroke: FAINT, "stroke-dasharray": "1.5 2" }];
const EMBEDDING = [square, { fill: "#d8f0e6", stroke: "#00795a" }];
const OUTPUT = [square, { fill: INK, stroke: INK }];
const UNIT = [round, { fill: "#fff", stroke: "#49525e" }];
const TOKEN_FEATURE = [round, { fill: "#e3f1fb", stroke: "#0072b2" }];
const MLP = [square, { fill: "#eef0f3", stroke: "#49525e" }];
const ERROR = [pointed, { fill: "#e4e6ea", stroke: FAINT }];
const LOOKS = {
  feature: UNIT,
  neuron: UNIT,
  on_token: TOKEN_FEATURE,
  on_class: TOKEN_FEATURE,
  after_token: TOKEN_FEATURE,
  after_class: TOKEN_FEATURE,
  position_feature: TOKEN_FEATURE,
  says: TOKEN_FEATURE,
  head_key: [pointed, { fill: "#f6ecf8", stroke: ATTENTION }],
  mlp: MLP,
  mlp_rest: MLP,
  mlp_feature: UNIT,
  attn_feature: [round, { fill: "#f6ecf8", stroke: ATTENTION }],
  attn_rest: MLP,
  skip: MLP,
  supernode: [round, { fill: "#fdf0c8", stroke: INK, "stroke-width": 2.2 }],
  error: ERROR,
  attn_error: ERROR,
  mlp_error: ERROR,
  token: EMBEDDING,
  position: EMBEDDING,
  bias: CONSTANT,
  sink: CONSTANT,
};

export function text(x, y, words, attributes = {}) {
  return svg("text", { x, y, "text-anchor": "middle", fill: INK, "font-size": 11, ...attributes }, words);
}

function abbreviated(label) {
  return label
    .replace(/^promotes /, "↑")
    .replace(/^driven by |^rest of | \(r=[\d.]+\)$/g, "")
    .replace(/^head (\S+) from (".*")( \(.*\))?$/s, "$1 ← $2");
}

export function drawItem({ name, kind, label, box, pinned, rows }, labelled) {
  const [shape, style] = LOOKS[kind] ?? OUTPUT;
  const [w, h, isOutput] = [box.width / 2, box.height / 2, !LOOKS[kind]];
  const [, span, words] = brief(label).match(/^(?:(L\d+-\d+)@\d+ )?(.*)$/s); // as automatic supernodes are named
  const below = kind === "supernode" ? `${span ?? ""} ${rows?.length} nodes` : unplaced(name);
  const font = { fill: isOutput ? "#fff" : INK, "font-style": isAutomatic(label) && "italic" };
  return svg(
    "g",
    { transform: `translate(${box.x} ${box.y})`, "data-node": name },
    svg("g", style, shape(w, h)),
    labelled && text(0, -1, clipped(abbreviated(words), 17), font),
    labelled && text(0, 10.5, below, { "font-size": 8.5, fill: isOutput ? "#c9cfd8" : FAINT }),
    pinned && svg("circle", { cx: w - 2, cy: 2 - h, r: labelled ? 4.5 : 3, fill: "#e69f00", stroke: INK }),
  );
}

export function outline({ box }, colour) {
  const [width, height] = [box.width + 7, box.height + 7];
  const place = { x: box.x - width / 2, y: box.y - height / 2, width, height, rx: 6 };
  return svg("rect", { ...place, fill: "none", stroke: colour, "stroke-width": 2.5 });
}

export function line(link) {
  const point = (t) => along(link, t).map((x) => x.toFixed(1));
  return `M${point(0)}L${point(1)}`;
}

/**
 * Links come strongest first. They are drawn in bundles, because thousands of elements would be slow; and in
 * many of them, so that neither sign paints over the other.
 */
export function drawLinks(links, largest, opacity) {
  const level = (link) =>
    Math.min(WIDTHS - 1, Math.floor(WIDTHS * Math.sqrt(Math.abs(link.importance) / largest)));
  const bundle = (link, i) => `${Math.floor(i / BUNDLE)} ${level(link)} ${link.weight < 0}`;
  const bundles = [...Map.groupBy(links, bundle)].reverse();
  return bundles.map(([, own]) =>
    svg("path", {
      d: own.map(line).join(""),
      stroke: bySign(own[0].weight),
      "stroke-width": 0.9 + 0.6 * level(own[0]),
      "stroke-opacity": Math.min(1, opacity * (1 + level(own[0]) / 3)),
    }),
  );
}

export function drawBridge(bridge) {
  const style = { "stroke-width": 1.4, "stroke-dasharray": "1 4", "stroke-linecap": "round" };
  return svg("path", { d: line(bridge), stroke: bySign(bridge.weight), ...style });
}

export function drawTether(d) {
  return svg("path", { d, fill: "none", stroke: ATTENTION, "stroke-width": 1.3, "stroke-dasharray": "5 3" });
}

export function drawBadge(x, y, words, attributes = {}) {
  const width = 12 + 5.9 * words.length;
  return svg(
    "g",
    { transform: `translate(${x} ${y})`, ...attributes },
    svg("rect", { x: -width / 2, y: -8, width, height: 16, rx: 8, fill: ATTENTION, stroke: "#fff" }),
    text(0, 3.7, words, { fill: "#fff", "font-size": 10.5, "font-weight": 600 }),
  );
}

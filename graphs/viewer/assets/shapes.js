// How one node, one bundle of edges and one head look. Styles are attributes, so that a saved SVG has them.

import { ATTENTION, bySign, INK } from "./colours.js";
import { svg } from "./dom.js";
import { along, LINE, pathOf, TAG } from "./layout.js";
import { widthOf } from "./text_width.js";

const DASHES = { query: "8 3", key: "2.5 2.5" };
const WIDTHS = 6;
const BUNDLE = 300;
const MOST_BARRED = 900; // links. The bars of weaker ones could not be told apart

export function text(x, y, words, attributes = {}) {
  return svg("text", { x, y, "text-anchor": "middle", fill: INK, "font-size": 11, ...attributes }, words);
}

/** Lines of text, centred on `y`. */
export function paragraph(x, y, lines, attributes = {}, spacing = LINE) {
  return lines.map((line, i) => text(x, y + 4 + spacing * (i - (lines.length - 1) / 2), line, attributes));
}

export function drawMark({ shape, style }, width, height) {
  return svg("path", { d: shape(width / 2, height / 2), ...style });
}

export function drawItem({ name, mark, lines, tag, isAutomatic, box, pinned }) {
  const font = { fill: mark.style.fill === INK ? "#fff" : INK, "font-style": isAutomatic && "italic" };
  const tagged = tag && lines.length ? TAG * tag.length + 3 : 0;
  return svg(
    "g",
    { transform: `translate(${box.x} ${box.y})`, "data-node": name },
    drawMark(mark, box.width, box.height),
    tagged > 0 && text(6 + (tagged - box.width) / 2, 4, tag, { fill: ATTENTION, "font-weight": 700 }),
    paragraph(tagged / 2, 0, lines, font),
    pinned &&
      svg("circle", { cx: box.width / 2 - 1, cy: 1 - box.height / 2, r: 3.5, fill: "#e69f00", stroke: INK }),
  );
}

export function outline({ box }, colour) {
  const [width, height] = [box.width + 6, box.height + 6];
  const place = { x: box.x - width / 2, y: box.y - height / 2, width, height, rx: 6 };
  return svg("rect", { ...place, fill: "none", stroke: colour, "stroke-width": 2.5 });
}

/** A negative link is crossed by a bar, so that its sign does not hang on its colour. */
export function signedPath(link) {
  if (link.weight >= 0) return pathOf(link);
  const [[x, y], [nextX, nextY]] = [along(link, 0.6), along(link, 0.61)];
  const length = Math.hypot(nextX - x, nextY - y) || 1;
  const [dx, dy] = [(5 * (nextY - y)) / length, (5 * (x - nextX)) / length];
  return `${pathOf(link)}M${(x - dx).toFixed(1)} ${(y - dy).toFixed(1)}l${(2 * dx).toFixed(1)} ${(2 * dy).toFixed(1)}`;
}

/** The importance that gets the widest line. One outlier must not make all others thin. */
export function largestOf(links) {
  const sizes = Float64Array.from(links, (link) => Math.abs(link.importance)).sort();
  return sizes.at(-Math.ceil(Math.sqrt(sizes.length))) || 1;
}

/**
 * Links come strongest first. They are drawn in bundles, because thousands of elements would be slow; and in
 * many of them, so that neither sign paints over the other.
 */
export function drawLinks(links, largest, opacity) {
  const level = (link) =>
    Math.min(WIDTHS - 1, Math.floor(WIDTHS * Math.sqrt(Math.abs(link.importance) / largest)));
  const bundleOf = (link, i) => `${Math.floor(i / BUNDLE)} ${level(link)} ${link.weight < 0}`;
  return [...Map.groupBy(links, bundleOf)].reverse().map(([key, bundle]) =>
    svg("path", {
      d: bundle.map(BUNDLE * Number.parseInt(key, 10) < MOST_BARRED ? signedPath : pathOf).join(""),
      fill: "none",
      stroke: bySign(bundle[0].weight),
      "stroke-width": 0.9 + 0.5 * level(bundle[0]),
      "stroke-opacity": Math.min(1, opacity * (1 + level(bundle[0]) / 3)),
    }),
  );
}

export function drawBridge(d, weight) {
  const style = { "stroke-width": 1.4, "stroke-dasharray": "0.5 4", "stroke-linecap": "round" };
  return svg("path", { d, fill: "none", stroke: bySign(weight), ...style });
}

/** An edge into a head's query or its key. */
export function drawTether(d, side) {
  const style = { fill: "none", stroke: ATTENTION, "stroke-width": 1.4, "stroke-dasharray": DASHES[side] };
  return svg("path", { d, ...style, "data-side": side });
}

export function badgeSize(words) {
  return { width: widthOf(words, "bold 11px") + 14, height: 17 };
}

export function drawBadge({ x, y, width, height }, words, attributes = {}) {
  return svg(
    "g",
    { transform: `translate(${x} ${y})`, ...attributes },
    svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: 8, fill: ATTENTION, stroke: "#fff" }),
    text(0, 4, words, { fill: "#fff", "font-weight": 700 }),
  );
}

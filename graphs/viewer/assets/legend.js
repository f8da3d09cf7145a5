// What the marks of a picture mean. It lists only those that are drawn.

import { NEGATIVE, POSITIVE } from "./colours.js";
import { h, svg } from "./dom.js";
import { drawBadge, drawBridge, drawMark, drawTether, text } from "./shapes.js";
import { FONT, widthOf } from "./text_width.js";

const LINE = 17;

export function markSymbol(mark) {
  return svg("g", { transform: "translate(11 0)" }, drawMark(mark, 22, 12));
}

function signEntries(title) {
  const edge = (d, stroke) => svg("path", { d, stroke, "stroke-width": 2.5 });
  return [
    [edge("M0 0h22", POSITIVE), `positive ${title}`],
    [edge("M0 0h22M13 -5v10", NEGATIVE), "negative"],
  ];
}

/** Each is a symbol and its words. */
export function entriesOf({ graph, view }, badges) {
  const items = [...view.items.values()];
  const tethers = ["query", "key"].map((side) => [
    drawTether("M0 0h22", side),
    `${side[0].toUpperCase()}: into its ${side}`,
  ]);
  return [
    ...[...new Set(items.map((item) => item.mark))].map((mark) => [markSymbol(mark), mark.title]),
    ...signEntries(graph.hasTwin ? "difference" : "value edge"),
    view.bridges.length > 0 && [drawBridge("M0 0h22", 1), "through hidden nodes"],
    badges.length > 0 && [
      drawBadge({ x: 11, y: 0, width: 22, height: 12 }, ""),
      graph.hasTwin ? "head: its attention / the twin's" : "head",
    ],
    ...(badges.some((badge) => badge.pair || badge.span) ? tethers : []),
    items.some((item) => item.isAutomatic) && [
      text(11, 4, "abc", { "font-style": "italic" }),
      "automatic label",
    ],
  ].filter(Boolean);
}

export function legendElements(entries) {
  const symbol = (drawing) => svg("svg", { width: 24, height: 14, viewBox: "-1 -7 24 14" }, drawing);
  return entries.map(([drawing, words]) => h("span", {}, symbol(drawing), words));
}

/** For a file, broken into lines of that width. */
export function drawLegend(entries, width) {
  let [x, y] = [6, LINE];
  const placed = entries.map(([drawing, words]) => {
    const length = 40 + widthOf(words, "11px");
    if (x + length > width) [x, y] = [6, y + LINE];
    const entry = svg("g", { transform: `translate(${x} ${y})` }, drawing);
    entry.append(text(27, 4, words, { "text-anchor": "start" }));
    x += length;
    return entry;
  });
  return { drawing: svg("g", { "font-family": FONT }, placed), height: y + LINE / 2 };
}

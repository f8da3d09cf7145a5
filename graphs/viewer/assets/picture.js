// The drawing of a view, in two sheets: the edges below, and the nodes and badges above.

import { FAINT } from "./colours.js";
import { svg } from "./dom.js";
import { shortened, widthOf } from "./measure.js";
import {
  drawBadge,
  drawBridge,
  drawItem,
  drawLinks,
  drawTether,
  largestOf,
  signedPath,
  text,
} from "./shapes.js";

export function drawEdges({ graph, view: { links, bridges } }, layout, badges) {
  return [
    ...drawAxes(graph.axis, layout, (level) => graph.levels[level]),
    ...bridges.map((bridge) => drawBridge(signedPath(bridge), bridge.weight)),
    ...drawLinks(links, largestOf(links), Math.min(0.6, 6 / Math.sqrt(links.length))),
    ...(layout.labelled ? badges.flatMap(drawTethers) : []),
  ];
}

export function drawNodes({ view }, badges) {
  return [
    ...[...view.items.values()].map((item) => drawItem(item)),
    ...badges.map(({ box, words, head, query, key }) =>
      drawBadge(box, words, { "data-head": [head, query, key].join() }),
    ),
  ];
}

function drawTethers({ box: { x, y }, pair, span }) {
  if (span) return span.map((end, i) => drawTether(`M${end} ${y + 7}V${y}H${x}`, i ? "query" : "key"));
  const tether = (item, i) =>
    item
      ? drawTether(
          `M${item.box.x} ${item.box.y - item.box.height / 2}Q${item.box.x} ${y} ${x} ${y}`,
          i ? "key" : "query",
        )
      : [];
  return (pair ?? []).flatMap(tether);
}

export function drawAxes(axis, { columns, rows, floor }, nameOf) {
  const band = ({ x, width }) =>
    svg("rect", { x: x + 2, y: 0, width: width - 4, height: floor, rx: 6, fill: "#f3f5f8" });
  return [
    ...columns.filter((column) => column.used).map(band),
    ...rows.map(({ level, y, height }) =>
      text(29, y + height / 2 + 4, nameOf(level), { "text-anchor": "end", fill: FAINT }),
    ),
    ...columns.map((column) => drawHeading(axis, column, floor)),
  ];
}

/** A token above its position. A folded run shows as much of its end as there is room for. */
function drawHeading(axis, { first, last, x, width, used }, floor) {
  const whole = axis.textOf(first, last);
  const fitted = shortened(whole, width - 4, used ? "bold 12px" : "11px", !used);
  // The end of a word alone would only puzzle.
  const words = used || fitted === whole ? fitted : fitted.replace(/^…[!-~]*/, "…");
  const style = used ? { "font-size": 12, "font-weight": 700 } : { fill: FAINT };
  const below = axis.noteOf(first, last);
  const note = used ? shortened(below, width - 4, "11px") : widthOf(below, "11px") <= width - 4 && below;
  return svg(
    "g",
    { "data-folded": !used },
    svg("title", {}, whole),
    text(x + width / 2, floor + 14, words, style),
    note && text(x + width / 2, floor + 29, note, { fill: FAINT }),
  );
}

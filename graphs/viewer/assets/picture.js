// The drawing of a view, in two sheets: the edges below, and the nodes and badges above.

import { FAINT } from "./colours.js";
import { svg } from "./dom.js";
import { along, rowBelow, UPRIGHT } from "./layout.js";
import {
  badgeSize,
  drawBadge,
  drawBridge,
  drawItem,
  drawLinks,
  drawTether,
  largestOf,
  signedPath,
  text,
} from "./shapes.js";
import { shortened, widthOf } from "./text_width.js";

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

function drawAxes(axis, { columns, rows, floor, isUpright }, nameOf) {
  const band = ({ x, width }) =>
    svg("rect", { x: x + 2, y: 0, width: width - 4, height: floor, rx: 6, fill: "#f3f5f8" });
  return [
    ...columns.filter((column) => column.used).map(band),
    ...rows.map(({ level, y, height }) =>
      text(29, y + height / 2 + 4, nameOf(level), { "text-anchor": "end", fill: FAINT }),
    ),
    ...columns.map((column) => (isUpright ? drawUpright : drawHeading)(axis, column, floor)),
  ];
}

/** For a column that is too narrow for its token. */
function drawUpright(axis, { first, x, width, used }, floor) {
  const words = used ? shortened(`${first} ${axis.textOf(first, first)}`, UPRIGHT, "11px") : "";
  return text(-floor - 4, x + width / 2 + 4, words, { transform: "rotate(-90)", "text-anchor": "end" });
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

const MOST_OTHERS = 6;
const ROOMY = 21; // the least gap that holds one

/**
 * The story's heads, and then the head that loads most on each of the first links between positions.
 * A badge stands in the gap between two rows, where it can cover no node.
 */
export function placeBadges({ graph, terms, view }, layout) {
  const crossing = view.links.filter((link) => link.source.position !== link.target.position);
  const others = crossing
    .slice(0, MOST_OTHERS)
    .map((link) => ({ link, ...graph.parts(link.edges).heads[0] }));
  const badges = [];
  for (const head of [...view.threads, ...others]) {
    const isListed = badges.some((badge) => isSameLook(badge, head));
    if (!head.head || isListed || !terms.canGet(head)) continue;
    const row = rowBelow(layout.rows, graph.levelOf(head));
    const write = [...view.items.values()].find((item) => isSameLook(head, graph.tripleOf(item.rows[0])));
    const words = [head.head, badgeNote(graph, head)].filter(Boolean).join(" ");
    const box = { ...badgeSize(words), y: row.y - row.gap / 2 };
    const x =
      row.gap >= ROOMY &&
      freePlace(box, wantedPlace({ ...head, write }, box.y, layout), badges, layout.width);
    // With no edge or node to stand at, it spans the two positions.
    const span =
      !head.link && !write && !head.pair && [head.key, head.query].map((at) => middleOf(layout, at));
    if (x) badges.push({ ...head, words, span, box: { ...box, x } });
  }
  return badges;
}

/** Against a twin it is what differs, and otherwise what the head is known for. */
function badgeNote({ explanation, info, hasTwin }, look) {
  if (!hasTwin) return info.provenance.head_roles[look.head]?.[0];
  const change = explanation.heads.find((story) => isSameLook(story, look))?.change;
  return change && `(${change.attention.toFixed(2)} / ${change.twin_attention.toFixed(2)})`;
}

export function isSameLook(first, second) {
  return first.head === second?.head && first.query === second.query && first.key === second.key;
}

/** On its link, or below its write, or else half way from its key to its query. */
function wantedPlace({ link, write, query, key }, y, layout) {
  if (link) {
    const [[, from], [, to]] = [along(link, 0), along(link, 1)];
    return along(link, Math.min(1, Math.max(0, (y - from) / (to - from || 1))))[0];
  }
  if (write) return write.box.x;
  return (middleOf(layout, query) + middleOf(layout, key)) / 2;
}

function middleOf({ columns }, position) {
  const column = columns.find(({ last }) => last >= position);
  return column.x + column.width / 2;
}

function freePlace({ width, y }, wanted, badges, right) {
  const neighbours = badges.map(({ box }) => box).filter((box) => box.y === y);
  const apart = (box) => (box.width + width) / 2 + 4;
  const inside = (x) => Math.max(width / 2, Math.min(right - width / 2, x));
  return [wanted, ...neighbours.flatMap((box) => [box.x - apart(box), box.x + apart(box)])]
    .map(inside)
    .filter((x) => neighbours.every((box) => Math.abs(box.x - x) >= apart(box) - 1))
    .sort((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted))[0];
}

// Heads on the picture. A badge stands in the gap between two rows, where it can cover no node.

import { along, rowBelow } from "./layout.js";
import { badgeSize } from "./shapes.js";

const MOST_OTHERS = 6;
const ROOMY = 21; // the least gap that holds one

/** The story's heads, and then the head that loads most on each of the first links between positions. */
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
    const words = graph.headName(head.head).replace(/ \(([^,)]*).*/, " $1");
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

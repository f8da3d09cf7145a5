// Positions across and levels up, at the size at which they are read. Runs of positions with no node are folded.

import { widthOf, wrapped } from "./text_width.js";

// How wide a label may be, on how many lines, and how many nodes of one cell stand side by side.
const STYLES = [
  { width: 190, lines: 2, across: 2 },
  { width: 136, lines: 2, across: 2 },
  { width: 100, lines: 3, across: 2 },
  { width: 76, lines: 3, across: 2 },
];
export const LINE = 13;
export const TAG = 10; // the room for a Q or a K in a node
export const UPRIGHT = 80; // the room for a heading that stands on end
const MOST_LABELLED = 150;
const DOT = 11;
const PADDING = { x: 8, y: 3 };
const GAP = { node: 6, row: 9, badge: 26, column: 10, widest: 110 };
const FOLD = { least: 16, most: 170 };
const MARGIN = { left: 32, right: 4, top: 6, bottom: 34 };

function fontOf(item) {
  return item.isAutomatic ? "italic 11px" : "11px";
}

/**
 * Gives each item its `lines` and its `box`. `axis` has the number of positions, and `textOf` one or a run.
 * A gap that holds a badge is kept above each of the `strips`, which are levels. Gaps grow to fill the `room`.
 */
export function layOut(
  items,
  { axis, strips = [], style, room = null, labelled = items.length <= MOST_LABELLED },
) {
  for (const item of items) measure(item, labelled && style);
  const [logits, others] = [true, false].map((is) => items.filter((item) => Boolean(item.isLogit) === is));
  const groups = [...Map.groupBy(others, (item) => `${item.level} ${item.position}`).values()];
  const largest = Math.max(1, ...groups.map((group) => group.length));
  const across = Math.max(labelled ? style.across : 8, largest > 4 ? Math.ceil(Math.sqrt(largest)) : 1);
  const cells = groups.map((group) => cellOf(group, across));
  // The logits stand in one line, so that no edge passes behind one of them.
  const top = logits.length ? [cellOf(logits, Infinity)] : [];
  const least = MARGIN.left + (top[0]?.width ?? 0) + MARGIN.right;
  const columns = placeColumns(axis, cells, top, Math.max(least, room?.width ?? 0));
  const rows = placeRows([...cells, ...top], strips, labelled, room?.height ?? 0);
  const width = columns.at(-1).x + columns.at(-1).width + MARGIN.right;
  for (const cell of [...cells, ...top]) {
    const column = columns.find(({ first }) => first === cell.position);
    const middle = Math.max(
      MARGIN.left + cell.width / 2,
      Math.min(column.x + column.width / 2, width - MARGIN.right - cell.width / 2),
    );
    placeCell(
      cell,
      middle,
      rows.find(({ level }) => level === cell.level),
      column.width / 2,
    );
  }
  const floor = rows.at(-1).y + rows.at(-1).height + 6;
  return { columns, rows, floor, labelled, width, height: floor + MARGIN.bottom };
}

/** Narrows the columns to that width in all. Nodes that would then overlap get lines of their own in their row. */
export function squeeze(layout, items, width) {
  // Each column keeps a line's width, where there is room for that.
  const room = width - MARGIN.left - MARGIN.right;
  const least = Math.min(LINE, room / layout.columns.length);
  const factor = (room - least * layout.columns.length) / (layout.width - MARGIN.left - MARGIN.right);
  const old = layout.columns.map((column) => ({ ...column }));
  for (const [i, column] of layout.columns.entries())
    Object.assign(column, {
      x: MARGIN.left + least * i + factor * (column.x - MARGIN.left),
      width: least + factor * column.width,
    });
  const moved = (x) => {
    const i = Math.max(
      0,
      old.findLastIndex((column) => column.x <= x),
    );
    return layout.columns[i].x + ((x - old[i].x) * layout.columns[i].width) / old[i].width;
  };
  let y = MARGIN.top;
  for (const row of layout.rows) {
    const lines = [];
    for (const { box } of items.filter((item) => item.level === row.level)) {
      const x = Math.max(
        MARGIN.left + box.width / 2,
        Math.min(moved(box.x), width - MARGIN.right - box.width / 2),
      );
      Object.assign(box, { x, middle: moved(box.middle), reach: factor * box.reach });
      const isClear = (other) => Math.abs(other.x - x) >= (other.width + box.width) / 2 + GAP.node / 2;
      (lines.find((line) => line.every(isClear)) ?? lines[lines.push([]) - 1]).push(box);
    }
    row.y = y + row.gap;
    y = row.y - GAP.node;
    for (const line of lines) {
      const height = Math.max(...line.map((box) => box.height));
      for (const box of line) box.y = y + GAP.node + height / 2;
      y += GAP.node + height;
    }
    row.height = y - row.y;
  }
  Object.assign(layout, { width, floor: y + 6, height: y + 6 + UPRIGHT + 8, isUpright: true });
}

/** The row whose gap above holds the badges of heads at that level. */
export function rowBelow(rows, level) {
  return rows.find((row) => row.level <= level) ?? rows.at(-1);
}

function measure(item, style) {
  if (!style) {
    Object.assign(item, { lines: [], box: { width: DOT, height: DOT } });
    return;
  }
  const font = fontOf(item);
  const lines = wrapped(item.words, style.width, font, style.lines);
  const text = Math.max(...lines.map((line) => widthOf(line, font)));
  const width = Math.ceil(text) + 2 * PADDING.x + (item.tag ? TAG * item.tag.length + 3 : 0);
  Object.assign(item, { lines, box: { width, height: LINE * lines.length + 2 * PADDING.y } });
}

function spanOf(sizes) {
  return sizes.reduce((sum, size) => sum + size + GAP.node, -GAP.node);
}

function cellOf(items, across) {
  const lines = [...Map.groupBy(items, (_, i) => Math.floor(i / across)).values()].map((line) => ({
    items: line,
    width: spanOf(line.map(({ box }) => box.width)),
    height: Math.max(...line.map(({ box }) => box.height)),
  }));
  const width = Math.max(...lines.map((line) => line.width));
  const { level, position } = items[0];
  return { level, position, lines, width, height: spanOf(lines.map((line) => line.height)) };
}

function placeCell(cell, middle, row, reach) {
  let y = row.y + (row.height - cell.height) / 2;
  for (const line of cell.lines) {
    let x = middle - line.width / 2;
    for (const { box } of line.items) {
      Object.assign(box, {
        x: x + box.width / 2,
        y: y + line.height / 2,
        middle,
        reach,
        rowsBelow: row.rowsBelow,
      });
      x += box.width + GAP.node;
    }
    y += line.height + GAP.node;
  }
}

function placeColumns(axis, cells, top, room) {
  const widths = new Map();
  for (const cell of [...cells, ...top]) {
    const heading = Math.min(90, widthOf(axis.textOf(cell.position, cell.position), "bold 12px"));
    const width = Math.max(top.includes(cell) ? 0 : cell.width, heading, 26) + GAP.column;
    widths.set(cell.position, Math.max(widths.get(cell.position) ?? 0, width));
  }
  const columns = [];
  const fold = (first, last) =>
    last >= first && columns.push({ first, last, width: FOLD.least, used: false });
  for (const position of [...widths.keys()].sort((a, b) => a - b)) {
    fold((columns.at(-1)?.last ?? axis.first - 1) + 1, position - 1);
    columns.push({ first: position, last: position, width: widths.get(position), used: true });
  }
  fold(columns.at(-1).last + 1, axis.length - 1);

  // What is spare shows the folded text first, and then widens the columns.
  const spare = () =>
    Math.max(
      0,
      columns.reduce((left, { width }) => left - width, room - MARGIN.left - MARGIN.right),
    );
  const wishes = columns.map(({ first, last, used }) =>
    used ? 0 : Math.min(FOLD.most, widthOf(axis.textOf(first, last), "11px") + 10) - FOLD.least,
  );
  const granted = Math.min(1, spare() / wishes.reduce((sum, wish) => sum + Math.max(0, wish), 1));
  for (const [i, column] of columns.entries()) column.width += granted * Math.max(0, wishes[i]);
  const more = spare() / widths.size;
  let x = MARGIN.left;
  for (const column of columns) {
    Object.assign(column, { x, width: column.width + (column.used ? more : 0) });
    x += column.width;
  }
  return columns;
}

function placeRows(cells, strips, labelled, room) {
  const rows = [...Map.groupBy(cells, (cell) => cell.level)]
    .map(([level, inRow]) => ({ level, height: Math.max(...inRow.map((cell) => cell.height)) }))
    .sort((a, b) => b.level - a.level);
  for (const [i, row] of rows.entries()) row.gap = i ? (labelled ? GAP.row : GAP.badge) : 0;
  for (const level of strips) rowBelow(rows, level).gap = GAP.badge;
  const taken = rows.reduce((sum, row) => sum + row.gap + row.height, MARGIN.top + 6 + MARGIN.bottom);
  const more = Math.min(GAP.widest, Math.max(0, room - taken) / Math.max(1, rows.length - 1));
  let y = MARGIN.top;
  for (const [i, row] of rows.entries()) {
    row.gap += i ? more : 0;
    row.y = y + row.gap;
    row.rowsBelow = rows.length - 1 - i;
    y = row.y + row.height;
  }
  return rows;
}

/**
 * Of the candidates, those that fit the room together, and the style in which most of them do. The first
 * `needed` count for far more than the others, and the first `kept` are taken whether they fit or not.
 */
export function fitting(candidates, { kept, needed, room, ...settings }) {
  const attempts = STYLES.map((style) => {
    const taken = candidates.slice(0, kept);
    let score = 0;
    for (const [i, item] of [...candidates.entries()].slice(kept)) {
      const { width, height } = layOut([...taken, item], { ...settings, style });
      if (width > room.width || height > room.height) continue;
      taken.push(item);
      const isCut = item.lines.at(-1).endsWith("…");
      score += (i < needed ? 8 : 1) - (isCut ? 1.5 : 0) - 0.25 * item.lines.length;
    }
    return { style, taken, score };
  });
  return attempts.reduce((best, next) => (next.score > best.score ? next : best));
}

/** How far a link bends aside. One that goes up its own column would otherwise pass behind the nodes there. */
function bowOf({ source: { box: from, index }, target: { box: to } }) {
  const rise = from.y - to.y - (from.height + to.height) / 2;
  if (from.middle !== to.middle || from.height === DOT || to.rowsBelow - from.rowsBelow < 2) return 0;
  const side = Math.sign(from.x + to.x - 2 * from.middle) || (index % 2 ? 1 : -1);
  return (
    side * Math.max(0, Math.min(from.reach - 4 - Math.abs((from.x + to.x) / 2 - from.middle), 30 + rise / 5))
  );
}

/** The point at `t` of the way along a link, which leaves its source's top and reaches its target's bottom. */
export function along(link, t) {
  const [from, to] = [link.source.box, link.target.box];
  const [start, end] = [from.y - from.height / 2, to.y + to.height / 2];
  return [from.x + t * (to.x - from.x) + 4 * t * (1 - t) * bowOf(link), start + t * (end - start)];
}

export function pathOf(link) {
  const [start, end, bow] = [along(link, 0), along(link, 1), bowOf(link)];
  const point = ([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const control = [(start[0] + end[0]) / 2 + 2 * bow, (start[1] + end[1]) / 2];
  return `M${point(start)}${bow ? `Q${point(control)} ` : "L"}${point(end)}`;
}

export function distanceTo(link, x, y) {
  const pieces = bowOf(link) ? 8 : 1;
  let least = Infinity;
  for (let i = 0; i < pieces; i++) {
    const [[x0, y0], [x1, y1]] = [along(link, i / pieces), along(link, (i + 1) / pieces)];
    const part = ((x - x0) * (x1 - x0) + (y - y0) * (y1 - y0)) / ((x1 - x0) ** 2 + (y1 - y0) ** 2 || 1);
    const t = Math.min(1, Math.max(0, part));
    least = Math.min(least, Math.hypot(x - x0 - t * (x1 - x0), y - y0 - t * (y1 - y0)));
  }
  return least;
}

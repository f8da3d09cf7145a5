// Tokens across and levels up. A position with nothing drawn is narrow, and a long run of them is folded.

const LABELLED = { width: 112, height: 30, gap: 6, across: 3, between: 30 };
const COMPACT = { width: 11, height: 11, gap: 4, across: 8, between: 34 };
const MOST_LABELLED = 150;
const NARROW = 18;
const FOLDED = 46;
const SHORT_PROMPT = 32;
const MARGIN = { left: 30, bottom: 64 };

/** Gives each item its box. */
export function layOut(graph, items) {
  const size = items.size <= MOST_LABELLED ? LABELLED : COMPACT;
  const cells = [...Map.groupBy(items.values(), (item) => `${item.level} ${item.position}`).values()];
  const across = Math.max(size.across, Math.ceil(Math.sqrt(Math.max(...cells.map((cell) => cell.length)))));
  const columns = placeColumns(graph.tokens.length, cells, across, size);
  const rows = placeRows(cells, across, size, graph.bySublayer ? 0.5 : 1);
  for (const cell of cells) {
    const column = columns.find((own) => own.first === cell[0].position);
    const row = rows.find((own) => own.level === cell[0].level);
    const left =
      column.x + (column.width - Math.min(cell.length, across) * (size.width + size.gap) + size.gap) / 2;
    for (const [i, item] of cell.entries()) {
      const x = left + (i % across) * (size.width + size.gap) + size.width / 2;
      const y = row.y + Math.floor(i / across) * (size.height + size.gap) + size.height / 2;
      item.box = { x, y, width: size.width, height: size.height };
    }
  }
  const [column, row] = [columns.at(-1), rows.at(-1)];
  const floor = row.y + row.height + 8;
  const labelled = size === LABELLED;
  return {
    columns,
    rows,
    floor,
    labelled,
    width: column.x + column.width + 8,
    height: floor + MARGIN.bottom,
  };
}

function placeColumns(length, cells, across, size) {
  const widths = new Array(length).fill(0);
  for (const cell of cells) {
    const width = Math.min(cell.length, across) * (size.width + size.gap) + 10;
    widths[cell[0].position] = Math.max(widths[cell[0].position], width);
  }
  const foldable = (p) =>
    length > SHORT_PROMPT && p < length && !(widths[p - 1] || widths[p] || widths[p + 1]);
  const columns = [];
  for (let first = 0, x = MARGIN.left; first < length; first = columns.at(-1).last + 1) {
    let last = first;
    while (foldable(last) && foldable(last + 1)) last++;
    const width = last > first ? FOLDED : Math.max(NARROW, widths[first]);
    columns.push({ first, last, x, width, used: widths[first] > 0 });
    x += width;
  }
  return columns;
}

/** `spacing` scales the gaps, since heads and MLPs take twice as many rows as layers do. */
function placeRows(cells, across, size, spacing) {
  const rows = [];
  for (let level = Math.max(...cells.map((cell) => cell[0].level)), y = 10; level >= 0; level--) {
    const lines = cells
      .filter((cell) => cell[0].level === level)
      .map((cell) => Math.ceil(cell.length / across));
    const height = lines.length ? Math.max(...lines) * (size.height + size.gap) - size.gap : 0;
    rows.push({ level, y, height });
    y += height + spacing * (lines.length ? size.between : 12);
  }
  return rows;
}

/** The point at `t` of the way along a link, which leaves its source's top and reaches its target's bottom. */
export function along({ source, target }, t) {
  const [from, to] = [source.box.y - source.box.height / 2, target.box.y + target.box.height / 2];
  return [source.box.x + t * (target.box.x - source.box.x), from + t * (to - from)];
}

export function distanceTo(link, x, y) {
  const [[x0, y0], [x1, y1]] = [along(link, 0), along(link, 1)];
  const t = ((x - x0) * (x1 - x0) + (y - y0) * (y1 - y0)) / ((x1 - x0) ** 2 + (y1 - y0) ** 2 || 1);
  const [nearX, nearY] = along(link, Math.min(1, Math.max(0, t)));
  return Math.hypot(x - nearX, y - nearY);
}

// A term matrix as a figure, with whole labels, a number in each cell and a colour scale.

import { FAINT, INK, shade } from "./colours.js";
import { traitsOf } from "./components.js";
import { svg } from "./dom.js";
import { sum } from "./matrices.js";
import { paragraph, text } from "./shapes.js";
import { rivalsInWords } from "./terms.js";
import { COLUMN, FONT, widthOf, wrapped } from "./text_width.js";

const SHOWN = { rows: 6, columns: 4 };
const LABEL = 128; // the most that a line of a label takes
const CELL = { width: 42, height: 24 };
const LINE = 13;

/** From -`largest` to `largest`, 120 wide. */
function colourScale(x, y, largest, format) {
  const steps = [...Array(11).keys()].map((i) => (i - 5) / 5);
  const label = { fill: FAINT };
  return svg(
    "g",
    { transform: `translate(${x} ${y})`, class: "scale" },
    steps.map((value, i) => svg("rect", { x: 11 * i, width: 11, height: 10, fill: shade(value) })),
    svg("rect", { width: 121, height: 10, fill: "none", stroke: "#c3c9d2" }),
    text(0, 23, format(-largest), { ...label, "text-anchor": "start" }),
    text(60, 23, "0", label),
    text(121, 23, format(largest), { ...label, "text-anchor": "end" }),
  );
}

/** In at most five characters. */
function compact(value, largest) {
  const digits = largest < 10 ? 2 : largest < 100 ? 1 : 0;
  const size =
    largest < 1e4 ? Math.abs(value).toFixed(digits) : Math.abs(value).toExponential(0).replace("+", "");
  return Number(size) ? (value < 0 ? "−" : "+") + size.replace(/^0\./, ".") : "0";
}

/** The components with the largest terms, and then all the others as one. */
function groupsOf(app, components, sizes, most) {
  const order = [...sizes.keys()].sort((a, b) => sizes[b] - sizes[a]);
  const groups = order.slice(0, most).map((i) => {
    const { name, unit, kind, label } = components[i];
    const words = app.annotations.labels.get(name) ?? label;
    const titled = words === kind ? unit : `${unit} ${words}`;
    return { members: [i], component: components[i], words: traitsOf(kind).needsName ? titled : words };
  });
  if (order.length > most)
    groups.push({ members: order.slice(most), words: `${order.length - most} others` });
  return groups.map((group) => ({ ...group, lines: wrapped(group.words, LABEL, "11px") }));
}

function stack(groups, start, least) {
  let at = start;
  return groups.map((group) => {
    const size = Math.max(least, LINE * group.lines.length + 4);
    at += size;
    return { ...group, at: at - size, size };
  });
}

/** The columns that fit a paper's column, and then the next ones, to stand below those. */
function bandsOf(columns, left) {
  if (!columns.length) return [];
  const band = stack(columns, left, CELL.width).filter(({ at, size }, i) => !i || at + size <= COLUMN);
  return [band, ...bandsOf(columns.slice(band.length), left)];
}

/** `size` multiplies the numbers of rows and columns. `hovered` is given a cell, its components and its value. */
export function heatMap(app, matrix, size, hovered) {
  const { queries, keys, values, head, versus, of } = matrix;
  const place = (position) => app.graph.place(position);
  const rows = groupsOf(
    app,
    queries,
    values.map((line) => sum(line.map(Math.abs))),
    size * SHOWN.rows,
  );
  const columnSizes = keys.map((_, j) => sum(values.map((line) => Math.abs(line[j]))));
  const marked = keys.map((key, j) => ({ ...key, isRivals: matrix.held_by[j] === "rivals" }));
  const columns = groupsOf(app, marked, columnSizes, size * SHOWN.columns);
  const termOf = (row, column) => sum(row.members.map((i) => sum(column.members.map((j) => values[i][j]))));
  const largest =
    Math.max(...rows.flatMap((row) => columns.map((column) => Math.abs(termOf(row, column))))) || 1;

  const left = LABEL + 8;
  const less = versus === null ? "" : `, less ${rivalsInWords(app.graph, versus)}`;
  const whose = { prompt: "", twin: ", in the twin", difference: ", less the twin's" }[of];
  const title = `Head ${head}${whose}. Rows: the query at ${place(matrix.query)}. Columns: the key at ${place(matrix.key)}${less}.`;
  const heading = wrapped(title, COLUMN - 4, "bold 11px");
  const cell = (row, column) => {
    const value = termOf(row, column);
    const box = { x: column.at, y: row.at, width: column.size - 1, height: row.size - 1 };
    const isTerm = row.component && column.component;
    const fill = Math.abs(value) > 0.75 * largest ? "#fff" : INK;
    return svg(
      "g",
      {
        "data-term": value,
        "data-others": !isTerm,
        onpointerenter: (event) => isTerm && hovered(event.target, row.component, column.component, value),
      },
      svg("rect", { ...box, fill: shade(value / largest) }),
      text(box.x + box.width / 2, box.y + box.height / 2 + 4, compact(value, largest), { fill }),
    );
  };
  const start = { "text-anchor": "start" };
  let height = LINE * heading.length;
  const drawBand = (band, i) => {
    const lines = band.flatMap((column) => column.lines);
    const top = height + 12 + Math.max(30, ...lines.map((line) => widthOf(line, "11px")));
    const placed = stack(rows, top, CELL.height);
    height = placed.at(-1).at + placed.at(-1).size + 2;
    return [
      i === 0 && colourScale(2, top - 32, largest, (value) => compact(value, largest)),
      placed.map((row) => paragraph(left - 5, row.at + row.size / 2, row.lines, { "text-anchor": "end" })),
      svg(
        "g",
        { transform: "rotate(-90)" },
        band.map((column) => paragraph(4 - top, column.at + column.size / 2, column.lines, start)),
      ),
      placed.map((row) => band.map((column) => cell(row, column))),
    ];
  };
  const bands = bandsOf(columns, left).map(drawBand);
  const frame = { width: COLUMN, viewBox: `0 0 ${COLUMN} ${height}`, "font-family": FONT };
  return svg(
    "svg",
    { class: "heat", ...frame, role: "img", "aria-label": title },
    paragraph(0, (LINE * heading.length) / 2, heading, { ...start, "font-weight": 700 }),
    bands,
  );
}

// A task's pictures: the map of heads, faithfulness curves, and the mean circuit.

import { bySign, FAINT, INK, SERIES, shade } from "./colours.js";
import { button, h, svg } from "./dom.js";
import { text } from "./shapes.js";
import { brief, clipped, signed } from "./words.js";

const PLOT = { left: 38, right: 450, top: 10, bottom: 170 };
const NODE = { height: 20, gap: 6, rise: 32 };
const WIDTHS = { writes: 104, features: 210 }; // of a node
const DASHES = { query: "7 3", key: "2 3" };
const DRAWN_EDGES = 45;

/** Layers go up and heads across. A cell shows its number if that is large enough to matter. */
export function headMap(task, chosen) {
  const rows = new Map(task.heads.map((own) => [own.head, own]));
  const [layers, heads] = [0, 1].map(
    (i) => 1 + Math.max(...task.heads.map((own) => +own.head.split(".")[i])),
  );
  const largest = Math.abs(task.heads[0].effect) || 1;
  const cell = (head) => {
    const { effect, patched } = rows.get(head);
    const isLarge = Math.abs(effect) >= 0.05 * largest;
    const shown = heads > 16 ? (effect < 0 ? "−" : "+") : effect.toFixed(largest < 10 ? 2 : 0);
    return h(
      "td",
      {},
      button(isLarge ? shown : "", () => chosen(head), {
        "data-head": head,
        "aria-label": `Head ${head}: ${signed(effect)}`,
        title: `Head ${head}: ${signed(effect)}`,
        class: patched !== null && "leading",
        style: {
          background: shade(effect / largest),
          color: Math.abs(effect) > 0.7 * largest ? "#fff" : INK,
        },
      }),
    );
  };
  const numbers = (n) => [...Array(n).keys()];
  return h(
    "table",
    { class: "heads" },
    numbers(layers)
      .reverse()
      .map((layer) =>
        h(
          "tr",
          {},
          h("th", {}, `L${layer}`),
          numbers(heads).map((head) => cell(`${layer}.${head}`)),
        ),
      ),
    h(
      "tr",
      {},
      h("th", {}, "head"),
      numbers(heads).map((head) => h("th", {}, head)),
    ),
  );
}

/** Sizes are on a logarithmic axis. `named` are the user's circuits. */
export function curve(lines, named, title) {
  const marks = named.map((own) => ({ size: own.members.length, value: own.value }));
  const known = (points) => points.filter((own) => own.value !== null);
  const all = known([...lines.flatMap((own) => own.points), ...marks]);
  const [low, high] = [
    Math.min(0, ...all.map((own) => own.value)),
    Math.max(1, ...all.map((own) => own.value)),
  ];
  const widest = Math.log1p(Math.max(1, ...all.map((own) => own.size)));
  const x = (size) => PLOT.left + ((PLOT.right - PLOT.left) * Math.log1p(size)) / widest;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - low)) / (high - low);
  const ticks = [];
  for (const { size } of lines[0].points)
    if (!ticks.length || x(size) - x(ticks.at(-1)) > 24) ticks.push(size);
  const tip = ({ size, value }) => svg("title", {}, `${size}: ${value.toFixed(2)}`);
  return svg(
    "svg",
    {
      class: "plot curve",
      viewBox: "0 0 470 204",
      role: "img",
      "aria-label": `Faithfulness against ${title}`,
    },
    [0, 0.5, 1].map((level) => [
      svg("path", { d: `M${PLOT.left} ${y(level)}H${PLOT.right}`, stroke: "#dde1e6" }),
      text(PLOT.left - 6, y(level) + 4, level, { "text-anchor": "end", fill: FAINT }),
    ]),
    ticks.map((size) => text(x(size), PLOT.bottom + 15, size, { fill: FAINT })),
    text((PLOT.left + PLOT.right) / 2, 201, title, { fill: FAINT }),
    lines.map(({ name, points }, i) => [
      svg("polyline", {
        points: known(points)
          .map((own) => [x(own.size), y(own.value)])
          .join(" "),
        fill: "none",
        stroke: SERIES[i],
        "stroke-width": 2,
        "stroke-dasharray": i ? "5 3" : null,
      }),
      known(points).map((own) => [
        svg("path", {
          d: `M${x(own.size)} ${y(own.value - own.error)}V${y(own.value + own.error)}`,
          stroke: SERIES[i],
        }),
        svg("circle", { cx: x(own.size), cy: y(own.value), r: 3, fill: SERIES[i] }, tip(own)),
      ]),
      lines.length > 1 &&
        text(PLOT.left + 8, PLOT.top + 14 * (i + 1), `${i ? "- -" : "—"} ${name}`, {
          "text-anchor": "start",
          fill: SERIES[i],
        }),
    ]),
    known(marks).map((own) =>
      svg("path", { d: `M${x(own.size)} ${y(own.value) - 6}l6 6l-6 6l-6 -6z`, fill: SERIES[2] }, tip(own)),
    ),
  );
}

/** A column for each place and a row for each depth, with the metric on top. */
function arranged(task, basis) {
  const nodes = task.nodes.filter((own) => own.basis === basis);
  const depths = [...new Set(nodes.map((own) => own.depth))].sort((a, b) => b - a);
  const centres = new Map();
  const columns = [];
  let left = 0;
  for (const place of task.places.filter(({ name }) => nodes.some((own) => own.place === name))) {
    const cells = depths.map((depth) =>
      nodes.filter((own) => own.place === place.name && own.depth === depth),
    );
    const width = (WIDTHS[basis] + NODE.gap) * Math.max(...cells.map((cell) => cell.length)) + 2 * NODE.gap;
    for (const [row, cell] of cells.entries())
      for (const [i, { name }] of cell.entries())
        centres.set(name, [
          left + width / 2 + (i - (cell.length - 1) / 2) * (WIDTHS[basis] + NODE.gap),
          NODE.rise * (row + 1.5),
        ]);
    columns.push({ place, left, width });
    left += width;
  }
  centres.set("metric", [left - columns.at(-1).width / 2, NODE.rise / 2]);
  return { nodes, centres, columns, width: left, height: NODE.rise * (depths.length + 1.7) };
}

export function meanCircuit(task, basis, chosen) {
  const { nodes, centres, columns, width, height } = arranged(task, basis);
  const edges = task.edges.filter((own) => own.basis === basis).slice(0, DRAWN_EDGES);
  const largest = Math.max(...edges.map((own) => Math.abs(own.weight)));
  const line = ({ source, target, through, weight }) => {
    const [[x1, y1], [x2, y2]] = [source, target].map((name) => centres.get(name));
    const bow = x1 === x2 && y1 - y2 > NODE.rise ? WIDTHS[basis] * 0.7 : 0;
    const style = {
      d: `M${x1} ${y1}Q${(x1 + x2) / 2 + bow} ${(y1 + y2) / 2} ${x2} ${y2}`,
      fill: "none",
      stroke: bySign(weight),
      opacity: 0.55,
      "stroke-width": 0.6 + 4 * Math.sqrt(Math.abs(weight) / largest),
      "stroke-dasharray": DASHES[through],
    };
    return svg(
      "path",
      style,
      svg("title", {}, `${source} to ${target}, through ${through}: ${signed(weight)}`),
    );
  };
  const box = ({ name, label, effect }) => {
    const head = name
      .match(/^L(\d+):h(\d+)@/)
      ?.slice(1)
      .join(".");
    const unit = name.split("@")[0];
    const words =
      head ??
      (basis === "writes"
        ? brief(label).replace("the token's ", "")
        : `${unit} ${clipped(brief(label).replace(/^error$/, ""), 18)}`);
    const [x, y] = centres.get(name);
    const size = {
      x: x - WIDTHS[basis] / 2,
      y: y - NODE.height / 2,
      width: WIDTHS[basis],
      height: NODE.height,
    };
    return svg(
      "g",
      { "data-node": name, ...(head && { class: "clickable", onclick: () => chosen(head) }) },
      svg("title", {}, `${name} ${label}: ${signed(effect)}`),
      svg("rect", { ...size, rx: head ? 10 : 2, fill: "#fff", stroke: bySign(effect), "stroke-width": 1.5 }),
      text(x, y + 4, `${name === "metric" ? label : words} ${effect < 0 ? "" : "+"}${effect.toFixed(2)}`, {
        "font-size": 10.5,
      }),
    );
  };
  return svg(
    "svg",
    {
      class: "plot circuit",
      style: { width: `${width}px` },
      viewBox: `0 0 ${width} ${height}`,
      role: "img",
      "aria-label": "The mean circuit",
    },
    columns.map(({ place, left, width: own }, i) => [
      i % 2 === 0 && svg("rect", { x: left, width: own, height, fill: "#f3f5f8" }),
      text(left + own / 2, height - 7, clipped(place.label, Math.floor(own / 6.4)), { fill: FAINT }),
    ]),
    edges.map(line),
    [...nodes, { name: "metric", label: "the metric", effect: task.change }].map(box),
  );
}

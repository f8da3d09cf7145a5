// A task's charts: the map of heads, and the faithfulness curves.

import { FAINT, INK, SERIES, shade } from "./colours.js";
import { button, h, svg } from "./dom.js";
import { colourScale, compact } from "./heat_map.js";
import { text } from "./shapes.js";
import { signed } from "./words.js";

const PLOT = { left: 32, right: 384, top: 10, bottom: 128 };
const MAP_HEIGHT = 290;

/** Layers go up and heads across. A cell that matters shows its number, or in a large model its sign. */
export function headMap(task, chosen) {
  const rows = new Map(task.heads.map((row) => [row.head, row]));
  const [layers, heads] = ["layer", "number"].map(
    (field) => 1 + Math.max(...task.heads.map((row) => row[field])),
  );
  const largest = Math.max(...task.heads.map((row) => Math.abs(row.effect))) || 1;
  const leading = new Set(task.accounts.map((account) => account.head));
  const height = `${Math.max(13, Math.min(24, Math.floor(MAP_HEIGHT / layers)))}px`;
  const cell = (head) => {
    const { effect } = rows.get(head);
    const shown =
      heads > 12
        ? effect < 0
          ? "−"
          : "+"
        : compact(effect, Math.abs(effect) < 0.995 ? 1 : 10 * Math.abs(effect));
    const title = `Head ${head}: ${signed(effect)}`;
    const color = Math.abs(effect) > 0.7 * largest ? "#fff" : INK;
    return h(
      "td",
      {},
      button(Math.abs(effect) >= 0.05 * largest ? shown : "", () => chosen(head), {
        "data-head": head,
        "aria-label": title,
        title,
        tabindex: !leading.has(head) && -1,
        class: leading.has(head) && "leading",
        style: { height, color, background: shade(effect / largest) },
      }),
    );
  };
  const numbers = (n) => [...Array(n).keys()];
  const step = Math.ceil(heads / 16);
  const line = (layer) =>
    h(
      "tr",
      {},
      h("th", {}, layer),
      numbers(heads).map((head) => cell(`${layer}.${head}`)),
    );
  const marks = numbers(heads).filter((head) => head % step === 0);
  return [
    h(
      "table",
      { class: "heads" },
      numbers(layers).reverse().map(line),
      h(
        "tr",
        {},
        h("th"),
        marks.map((head) => h("th", { colspan: step }, head)),
      ),
    ),
    h(
      "div",
      { class: "scale-key" },
      svg(
        "svg",
        { width: 124, height: 26 },
        colourScale(1, 1, largest, (value) => compact(value, largest)),
      ),
      h("span", { class: "hint" }, "Layers go up, and heads across. A head with a frame has an account."),
    ),
  ];
}

/** Sizes are on a logarithmic axis. `named` are the user's circuits. */
export function curve(lines, named, title) {
  const marks = named.map(({ members, value }) => ({ size: members.length, value }));
  const known = (points) => points.filter((point) => point.value !== null);
  const all = known([...lines.flatMap((line) => line.points), ...marks]);
  const [low, high] = [
    Math.min(0, ...all.map(({ value, error }) => value - (error ?? 0))),
    Math.max(1, ...all.map(({ value, error }) => value + (error ?? 0))),
  ];
  const widest = Math.log1p(Math.max(1, ...all.map((point) => point.size)));
  const x = (size) => PLOT.left + ((PLOT.right - PLOT.left) * Math.log1p(size)) / widest;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - low)) / (high - low);
  const ticks = [];
  for (const { size } of lines[0].points)
    if (!ticks.length || x(size) - x(ticks.at(-1)) > Math.max(24, 8 * `${size}`.length)) ticks.push(size);
  const tip = ({ size, value }) => svg("title", {}, `${size}: ${value.toFixed(2)}`);
  return svg(
    "svg",
    {
      class: "plot curve",
      viewBox: "0 0 400 162",
      role: "img",
      "aria-label": `Faithfulness against ${title}`,
    },
    [0, 0.5, 1].map((level) => [
      svg("path", { d: `M${PLOT.left} ${y(level)}H${PLOT.right}`, stroke: "#dde1e6" }),
      text(PLOT.left - 6, y(level) + 4, level, { "text-anchor": "end", fill: FAINT }),
    ]),
    ticks.map((size) => text(x(size), PLOT.bottom + 15, size, { fill: FAINT })),
    text((PLOT.left + PLOT.right) / 2, 159, title, { fill: FAINT }),
    lines.map(({ name, points }, i) => [
      svg("polyline", {
        points: known(points)
          .map((point) => [x(point.size), y(point.value)])
          .join(" "),
        fill: "none",
        stroke: SERIES[i],
        "stroke-width": 2,
        "stroke-dasharray": i ? "5 3" : null,
      }),
      known(points).map((point) => [
        svg("path", {
          d: `M${x(point.size)} ${y(point.value - point.error)}V${y(point.value + point.error)}`,
          stroke: SERIES[i],
        }),
        svg("circle", { cx: x(point.size), cy: y(point.value), r: 3, fill: SERIES[i] }, tip(point)),
      ]),
      lines.length > 1 &&
        text(PLOT.left + 8, PLOT.top + 14 * (i + 1), `${i ? "- -" : "—"} ${name}`, {
          "text-anchor": "start",
          fill: SERIES[i],
        }),
    ]),
    known(marks).map((point) =>
      svg(
        "path",
        { d: `M${x(point.size)} ${y(point.value) - 6}l6 6l-6 6l-6 -6z`, fill: SERIES[2] },
        tip(point),
      ),
    ),
  );
}

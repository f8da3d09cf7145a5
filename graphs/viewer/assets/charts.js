// Small charts for the panels.

import { bySign, FAINT, SERIES, shade } from "./colours.js";
import { h, svg } from "./dom.js";
import { text } from "./shapes.js";
import { clipped, quote, signed } from "./words.js";

const PLOT = { left: 34, right: 330, top: 8, bottom: 178 };

/** From the middle, to the left for a negative value. */
export function bar(value, largest) {
  const size = (50 * Math.abs(value)) / (largest || 1);
  const style = { left: `${value < 0 ? 50 - size : 50}%`, width: `${size}%`, background: bySign(value) };
  return h("span", { class: "bar" }, h("span", { style }));
}

export function number(value) {
  return h("span", { class: "value", "data-value": value }, signed(value));
}

export function shareBar(shares) {
  const part = ([kind, share]) => h("span", { class: kind, style: { width: `${100 * share}%` } });
  const apart = shares.some(([kind]) => kind === "token_features");
  const names = apart ? { token_features: "token features", features: "learned features" } : {};
  const words = ([kind, share]) =>
    h(
      "span",
      { "data-share": kind },
      h("i", { class: kind }),
      `${names[kind] ?? kind} ${(100 * share).toFixed(0)}%`,
    );
  const present = shares.filter(([kind, share]) => share > 0 || kind !== "sink");
  return h(
    "div",
    { class: "shares" },
    h("div", { class: "stack" }, present.map(part)),
    h("div", {}, present.map(words)),
  );
}

/** Rows and columns are in order of absolute size. `hovered` is given a cell's element and indices. */
export function heatMap(values, rowLabels, columnLabels, hovered) {
  const order = (sizes) => [...sizes.keys()].sort((a, b) => sizes[b] - sizes[a]).slice(0, 40);
  const rows = order(values.map((own) => own.reduce((sum, value) => sum + Math.abs(value), 0)));
  const columns = order(values[0].map((_, j) => values.reduce((sum, own) => sum + Math.abs(own[j]), 0)));
  const largest = Math.max(...rows.flatMap((i) => columns.map((j) => Math.abs(values[i][j])))) || 1;
  const [cell, left, top] = [Math.min(22, 400 / Math.max(rows.length, columns.length)), 52, 50];
  const small = { "font-size": 8.5, fill: FAINT };
  const square = (i, y, j, x) => {
    const fill = shade(Math.sign(values[i][j]) * Math.sqrt(Math.abs(values[i][j]) / largest));
    const box = { x: left + x * cell, y: top + y * cell, width: cell - 0.5, height: cell - 0.5 };
    return svg("rect", { ...box, fill, onpointerenter: (event) => hovered(event.target, i, j) });
  };
  return svg(
    "svg",
    {
      class: "heat",
      viewBox: `0 0 460 ${top + rows.length * cell}`,
      role: "img",
      "aria-label": "The term matrix",
    },
    rows.map((i, y) =>
      text(left - 3, top + (y + 0.5) * cell + 3, rowLabels[i], { ...small, "text-anchor": "end" }),
    ),
    columns.map((j, x) =>
      text(3 - top, left + (x + 0.5) * cell + 3, columnLabels[j], {
        ...small,
        "text-anchor": "start",
        transform: "rotate(-90)",
      }),
    ),
    rows.map((i, y) => columns.map((j, x) => square(i, y, j, x))),
  );
}

/** The lines of a sweep, its controls' values in each run, and the ends of the axis. */
function sweepLines({ runs, curves, traced }) {
  const measure = traced ? "value" : "probability";
  const drawn = runs.map((run) => (traced ? run.control_values : run.controls));
  const series = traced
    ? [{ name: "value", at: (i) => runs[i].value, stroke: SERIES[0] }]
    : curves.map((own, i) => ({
        name: quote(own.token),
        at: (j) => own.probabilities[j],
        stroke: SERIES[i],
      }));
  if (drawn[0].length)
    series.push({
      name: "random control",
      at: (i) => (traced ? runs[i].control_value : runs[i].control),
      stroke: FAINT,
      dash: "5 3",
    });
  for (const [j, { kind }] of runs[0].other_controls.entries())
    series.push({
      name: kind,
      at: (i) => runs[i].other_controls[j][measure],
      stroke: FAINT,
      dash: j ? "7 2 1 2" : "1 3",
    });
  const values = runs.flatMap((_, i) => [...drawn[i], ...series.map(({ at }) => at(i))]);
  const low = values.reduce((a, b) => Math.min(a, b), 0);
  const high = values.reduce((a, b) => Math.max(a, b), 0);
  const top = traced ? high : ([0.01, 0.1, 0.5].find((own) => own >= high) ?? 1);
  return { series, drawn, bottom: low, height: top - low || 1 };
}

export function sweepPlot(sweep) {
  const { runs, traced } = sweep;
  const { series, drawn, bottom, height } = sweepLines(sweep);
  const order = [...runs.keys()].sort((a, b) => runs[a].scale - runs[b].scale);
  const [least, most] = [runs[order[0]].scale, runs[order.at(-1)].scale];
  const x = (scale) =>
    PLOT.left + (PLOT.right - PLOT.left) * (most > least ? (scale - least) / (most - least) : 0.5);
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - bottom)) / height;
  const points = (valueAt) => order.map((i) => [x(runs[i].scale), y(valueAt(i))]);
  const hasControl = drawn[0].length > 0;
  const range = (end) => points((i) => Math[end](...drawn[i]));
  const ticks = [
    ...new Set([0, 1, 2, 3].map((i) => runs[order[Math.round((i * (order.length - 1)) / 3)]].scale)),
  ];
  return svg(
    "svg",
    {
      class: "plot",
      viewBox: "0 0 470 212",
      role: "img",
      "aria-label": `${traced || "Probability"} against scale`,
    },
    [bottom, bottom + height / 2, bottom + height].map((level) => [
      svg("path", { d: `M${PLOT.left} ${y(level)}H${PLOT.right}`, stroke: "#dde1e6" }),
      text(PLOT.left - 5, y(level) + 4, +level.toPrecision(3), { "text-anchor": "end", fill: FAINT }),
    ]),
    ticks.map((scale) => text(x(scale), PLOT.bottom + 14, +scale.toPrecision(3), { fill: FAINT })),
    text((PLOT.left + PLOT.right) / 2, 208, "scale (1 is the unmodified model)", { fill: FAINT }),
    hasControl &&
      svg("polygon", {
        points: [...range("min"), ...range("max").reverse()].join(" "),
        fill: FAINT,
        opacity: 0.15,
      }),
    series.map(({ name, at, stroke, dash }, i) => {
      const style = { fill: "none", stroke, "stroke-width": i ? 1.4 : 2.6, "stroke-dasharray": dash };
      return [
        svg("polyline", { points: points(at).join(" "), ...style }),
        !dash && points(at).map(([cx, cy]) => svg("circle", { cx, cy, r: 2.2, fill: stroke })),
        svg("path", { d: `M342 ${16 + 18 * i}h16`, ...style }),
        text(363, 20 + 18 * i, clipped(name, 18), { "text-anchor": "start" }),
      ];
    }),
  );
}

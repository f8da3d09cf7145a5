// A sweep as a figure. Each line has a marker or a dash of its own, so that none is told by colour alone.

import { FAINT, SERIES } from "./colours.js";
import { svg } from "./dom.js";
import { drawLegend } from "./legend.js";
import { FONT, wrapped } from "./measure.js";
import { paragraph, text } from "./shapes.js";
import { quote } from "./words.js";

const WIDTH = 380;
const PLOT = { left: 44, right: WIDTH - 14, height: 160 };
const MARKERS = [
  "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0 -7 0",
  "m-3 -3h6v6h-6z",
  "m0 -4l4 7h-8z",
  "m0 -4l4 4l-4 4l-4 -4z",
  "m0 4l4 -7h-8z",
  "m-4 -1.5h8v3h-8z",
];

/** The lines of a sweep, its controls' values in each run, and the ends of the axis. */
function sweepLines({ runs, curves, traced }) {
  const measure = traced ? "value" : "probability";
  const drawn = runs.map((run) => (traced ? run.control_values : run.controls));
  const series = traced
    ? [{ name: "value", at: (i) => runs[i].value, stroke: SERIES[0] }]
    : curves.slice(0, SERIES.length).map((curve, i) => ({
        name: quote(curve.token),
        at: (j) => curve.probabilities[j],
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
      name: `${kind} control`,
      at: (i) => runs[i].other_controls[j][measure],
      stroke: FAINT,
      dash: j ? "7 2 1 2" : "1 3",
    });
  const values = runs.flatMap((_, i) => [...drawn[i], ...series.map(({ at }) => at(i))]);
  const low = values.reduce((a, b) => Math.min(a, b), 0);
  const high = values.reduce((a, b) => Math.max(a, b), 0);
  const top = traced ? high : ([0.01, 0.1, 0.5].find((end) => end >= high) ?? 1);
  return { series, drawn, bottom: low, height: top - low || 1 };
}

/** `title` says what was edited. */
export function sweepPlot(sweep, title) {
  const { runs, traced } = sweep;
  const { series, drawn, bottom, height } = sweepLines(sweep);
  const heading = wrapped(
    `${traced ? `The value of ${traced}` : "Probability"}, ${title}`,
    WIDTH - 4,
    "bold 11px",
  );
  const floor = 13 * heading.length + 14 + PLOT.height;
  const order = [...runs.keys()].sort((a, b) => runs[a].scale - runs[b].scale);
  const [least, most] = [runs[order[0]].scale, runs[order.at(-1)].scale];
  const x = (scale) =>
    PLOT.left + (PLOT.right - PLOT.left) * (most > least ? (scale - least) / (most - least) : 0.5);
  const y = (value) => floor - (PLOT.height * (value - bottom)) / height;
  const points = (valueAt) => order.map((i) => [x(runs[i].scale), y(valueAt(i))]);
  const range = (end) => points((i) => Math[end](...drawn[i]));
  const ticks = new Set([0, 1, 2, 3].map((i) => runs[order[Math.round((i * (order.length - 1)) / 3)]].scale));
  const line = ({ stroke, dash }, i, through, marked) => [
    svg("polyline", {
      points: through.join(" "),
      fill: "none",
      stroke,
      "stroke-width": i ? 1.4 : 2.6,
      "stroke-dasharray": dash,
    }),
    !dash && svg("path", { d: marked.map((point) => `M${point}${MARKERS[i]}`).join(""), fill: stroke }),
  ];
  const band = { fill: FAINT, opacity: 0.15 };
  const entries = series.map((one, i) => [line(one, i, [0, 0, 22, 0], [[11, 0]]), one.name]);
  if (drawn[0].length)
    entries.push([svg("rect", { y: -5, width: 22, height: 10, ...band }), "range of the random"]);
  const legend = drawLegend(entries, WIDTH);
  return svg(
    "svg",
    {
      class: "plot",
      viewBox: `0 0 ${WIDTH} ${floor + 32 + legend.height}`,
      "font-family": FONT,
      role: "img",
      "aria-label": `${traced || "Probability"} against scale`,
    },
    paragraph(0, 6.5 * heading.length, heading, { "text-anchor": "start", "font-weight": 700 }),
    [bottom, bottom + height / 2, bottom + height].map((level) => [
      svg("path", { d: `M${PLOT.left} ${y(level)}H${PLOT.right}`, stroke: "#dde1e6" }),
      text(PLOT.left - 7, y(level) + 4, +level.toPrecision(3), { "text-anchor": "end", fill: FAINT }),
    ]),
    [...ticks].map((scale) => text(x(scale), floor + 16, +scale.toPrecision(3), { fill: FAINT })),
    text((PLOT.left + PLOT.right) / 2, floor + 30, "scale (1 is the unmodified model)", { fill: FAINT }),
    drawn[0].length > 0 &&
      svg("polygon", { points: [...range("min"), ...range("max").reverse()].join(" "), ...band }),
    series.map((one, i) => line(one, i, points(one.at), points(one.at))),
    svg("g", { transform: `translate(0 ${floor + 32})` }, legend.drawing),
  );
}

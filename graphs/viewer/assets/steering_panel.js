// Sweeps: those saved with the graph, and with a live server new ones.

import { bar } from "./bars.js";
import { chip } from "./cards.js";
import { FAINT, SERIES } from "./colours.js";
import { isNamed } from "./components.js";
import { checkbox, choice, h, hint, prose, section, svg, table } from "./dom.js";
import { drawLegend } from "./legend.js";
import { paragraph, text } from "./shapes.js";
import { saveButton } from "./svg_export.js";
import { FONT, wrapped } from "./text_width.js";
import { chance, quote, signed } from "./words.js";

const SIDES = ["query", "key", "value", "residual"];
const NAMED = 3; // edits or heads, in a sweep's title

export function steeringPanel(app) {
  const { sweeps } = app.graph;
  const index = app.state.sweep ?? sweeps.length - 1;
  const names = sweeps.map((sweep, i) => [
    i,
    `${i + 1}: ${titleOf(sweep)}, at ${sweep.runs.map((run) => run.scale).join(" ")}`,
  ]);
  return [
    app.server.live
      ? form(app)
      : hint(
          "Steering tests the story by editing what the heads read. A new sweep needs the model, which this command loads:",
        ),
    !app.server.live && h("pre", {}, "qktrace view GRAPH --live"),
    sweeps.length > 0 &&
      section(
        choice("Sweep", names, index, (sweep) => app.update({ sweep, run: null })),
        result(app, sweeps[index]),
      ),
  ];
}

function titleOf({ edits, heads, freeze_others: frozen }) {
  const some = (words) =>
    words.slice(0, NAMED).join(", ") + (words.length > NAMED ? ` and ${words.length - NAMED} more` : "");
  const verbs = { scale: "scaling", set: "setting", add: "adding to", twin: "taking from the twin" };
  const amount = ({ mode, value }) =>
    mode === "twin" || (mode === "scale" && !value) ? "" : `=${+value.toPrecision(3)}`;
  const what = some(edits.map((edit) => `${edit.node}${amount(edit)} (${edit.label})`));
  const sides = [...new Set(edits.map((edit) => edit.side))].join(" and ");
  const where = ["residual", "output"].includes(sides)
    ? `in the ${sides}`
    : `in the ${sides} of ${some(heads)}`;
  return `${verbs[edits[0].mode]} ${what} ${where}${frozen ? ", with other heads frozen" : ""}`;
}

function form(app) {
  const example = app.graph.nodes.component.findLast(isNamed)?.name ?? "L0:token@1";
  const { draft } = app.state;
  const input = (name, title, attributes = {}) =>
    h("input", {
      value: draft[name],
      "aria-label": title,
      oninput: (event) => Object.assign(draft, { [name]: event.target.value }),
      ...attributes,
    });
  const flag = (name, title) => checkbox(title, draft[name], (is) => Object.assign(draft, { [name]: is }));
  const onsubmit = (event) => {
    event.preventDefault();
    app.runSweep();
  };
  return h(
    "form",
    { class: "sweep", onsubmit },
    h("label", { class: "long" }, "Edits ", input("edits", "Edits", { required: true })),
    hint(
      `auto, or a name such as ${example}, a value to set as in ${example}=8 or =twin, a span such as @3:7, or a head such as 0.1.`,
    ),
    h(
      "div",
      { class: "controls" },
      choice(
        "SidePanel",
        SIDES.map((side) => [side, side]),
        draft.side,
        (side) => Object.assign(draft, { side }),
      ),
      h("label", {}, "Heads ", input("heads", "Heads", { size: 9 })),
      h("label", {}, "Scales ", input("scales", "Scales", { size: 14 })),
    ),
    h(
      "div",
      { class: "controls" },
      flag("freeze_others", "freeze other heads"),
      flag("follow", "follow to other layers"),
      h("button", { class: "primary" }, "Run sweep"),
    ),
  );
}

function result(app, sweep) {
  const { runs, edits, target, traced } = sweep;
  const index = app.state.run ?? runs.length - 1;
  const outcomes = runs.map((run) => [
    run.scale,
    chance(run.probability),
    run.control === null ? "-" : chance(run.control),
    ...run.other_controls.map((control) => chance(control.probability)),
    run.continuation
      ? quote(run.continuation.text)
      : run.top
          .slice(0, 2)
          .map(({ token, probability }) => `${quote(token)} ${chance(probability)}`)
          .join(", "),
  ]);
  const controls = [">random", ...runs[0].other_controls.map(({ kind }) => `>${kind}`)];
  const values = runs.map((run) => [
    run.scale,
    ...[run, { value: run.control_value }, ...run.other_controls].map(({ value }) =>
      value === null ? "-" : signed(value),
    ),
  ]);
  const level = (attention) =>
    h("span", { class: "attended" }, bar(attention, 1, false), attention.toFixed(3));
  const changes = runs[index].attention.map(({ head, query, key, before, after }) => [
    head,
    `${query} → ${app.graph.place(key)}`,
    level(before),
    level(after),
  ]);
  const made = edits.map((edit) => [
    app.knows(edit.node)
      ? chip(app, app.component(edit.node))
      : [prose(edit.label), " ", h("code", {}, edit.node)],
    `${edit.mode}${edit.value ? ` ${+edit.value.toPrecision(3)}` : ""}, ${edit.side}${edit.counterpart_of ? `, followed from ${edit.counterpart_of}` : ""}`,
    edit.heads.join(", "),
  ]);
  const plot = sweepPlot(sweep, titleOf(sweep));
  return [
    plot,
    saveButton("Save the sweep as SVG", "sweep.svg", plot),
    traced && table([">scale", ">value", ...controls], values, { class: "values" }),
    traced && h("p", {}, h("b", {}, "The next token")),
    table([">scale", `>p(${quote(target.token)})`, ...controls, "likeliest"], outcomes, { class: "runs" }),
    Object.entries(sweep.control_kinds).map(([kind, words]) => hint(`The control "${kind}" is ${words}.`)),
    changes.length > 0 &&
      section(
        choice(
          "Attention at scale",
          runs.map((run, i) => [i, String(run.scale)]),
          index,
          (run) => app.update({ run }),
        ),
        table(["head", "query → key", ">before", ">after"], changes, { class: "changes" }),
      ),
    section("Edits", table(["node", "edit", "heads"], made)),
  ];
}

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
/** Each line has a marker or a dash of its own, so that none is told by colour alone. */
function sweepPlot(sweep, title) {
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

// Sweeps: those saved with the graph, and with a live server new ones.

import { chip } from "./cards.js";
import { bar } from "./charts.js";
import { checkbox, choice, h, hint, section, table } from "./dom.js";
import { saveButton } from "./figures.js";
import { isNamed } from "./kinds.js";
import { sweepPlot } from "./sweep_plot.js";
import { brief, chance, quote, signed } from "./words.js";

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
  const what = some(edits.map((edit) => `${edit.node}${amount(edit)} (${brief(edit.label)})`));
  const sides = [...new Set(edits.map((edit) => edit.side))].join(" and ");
  const where = ["residual", "output"].includes(sides)
    ? `in the ${sides}`
    : `in the ${sides} of ${some(heads)}`;
  return `${verbs[edits[0].mode]} ${what} ${where}${frozen ? ", with other heads frozen" : ""}`;
}

function form(app) {
  const example = app.graph.nodes.name.findLast(isNamed) ?? "L0:token@1";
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
        "Side",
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
    chip(app, { name: edit.node, label: edit.label }),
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

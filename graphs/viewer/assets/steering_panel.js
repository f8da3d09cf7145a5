// Sweeps: those saved with the graph, and with a live server new ones.

import { chip } from "./cards.js";
import { bar, sweepPlot } from "./charts.js";
import { choice, h, hint, section, table } from "./dom.js";
import { chance, quote, signed } from "./words.js";

const SIDES = ["query", "key", "value", "residual"];

export function steeringPanel(app) {
  const { sweeps } = app.graph;
  const index = app.state.sweep ?? sweeps.length - 1;
  const names = sweeps.map(({ edits, freeze_others: frozen }, i) => [
    i,
    `${i + 1}: ${edits[0].node}${edits.length > 1 ? ` and ${edits.length - 1} more` : ""}, ${edits[0].side}${frozen ? ", others frozen" : ""}`,
  ]);
  return [
    app.server.live ? form(app) : command(app.state.draft),
    sweeps.length > 0 &&
      section(
        choice("Sweep", names, index, (sweep) => app.update({ sweep, run: null })),
        result(app, sweeps[index]),
      ),
  ];
}

function command({ edits, side, heads }) {
  const line = `qktrace steer GRAPH --side ${side} --node ${edits} --heads ${heads} --out GRAPH`;
  return [hint("A new sweep needs the model. Serve the graph with --live, or run:"), h("pre", {}, line)];
}

function form(app) {
  const { draft } = app.state;
  const input = (name, title, attributes = {}) =>
    h("input", {
      value: draft[name],
      "aria-label": title,
      oninput: (event) => Object.assign(draft, { [name]: event.target.value }),
      ...attributes,
    });
  const flag = (name, title) =>
    h(
      "label",
      {},
      h("input", {
        type: "checkbox",
        checked: draft[name],
        onchange: () => Object.assign(draft, { [name]: !draft[name] }),
      }),
      ` ${title}`,
    );
  const onsubmit = (event) => {
    event.preventDefault();
    app.runSweep();
  };
  return h(
    "form",
    { class: "sweep", onsubmit },
    h("label", { class: "wide" }, "Edits ", input("edits", "Edits", { required: true })),
    hint(
      "auto, or names such as L5:f732@6, a span L5:f732@3:7, a value to set L5:f732@6=8 or =twin, or a head 5.5.",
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
          .map((own) => `${quote(own.token)} ${chance(own.probability)}`)
          .join(", "),
  ]);
  const controls = [">random", ...runs[0].other_controls.map(({ kind }) => `>${kind}`)];
  const values = runs.map((run) => [
    run.scale,
    ...[run, { value: run.control_value }, ...run.other_controls].map(({ value }) =>
      value === null ? "-" : signed(value),
    ),
  ]);
  const level = (attention) => h("span", { class: "attended" }, bar(attention, 1), attention.toFixed(3));
  const changes = runs[index].attention.map((own) => [
    own.head,
    `${own.query} → ${app.graph.place(own.key)}`,
    level(own.before),
    level(own.after),
  ]);
  const made = edits.map((edit) => [
    chip(app, { name: edit.node, label: edit.label }),
    `${edit.mode}${edit.value ? ` ${+edit.value.toPrecision(3)}` : ""}, ${edit.side}${edit.counterpart_of ? `, followed from ${edit.counterpart_of}` : ""}`,
    edit.heads.join(", "),
  ]);
  return [
    traced && h("p", {}, h("b", {}, "Explained: "), traced),
    sweepPlot(sweep),
    runs[0].controls.length > 0 && hint("The grey band is the range of the random controls."),
    Object.entries(sweep.control_kinds).map(([kind, words]) => hint(`The control "${kind}" is ${words}.`)),
    traced && table([">scale", ">value", ...controls], values, { class: "values" }),
    traced && h("p", {}, h("b", {}, "The next token")),
    table([">scale", `>p(${quote(target.token)})`, ...controls, "likeliest"], outcomes, { class: "runs" }),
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

// Sweeps: those saved with the graph, and with a live server new ones.

import { bar } from "./bars.js";
import { chip } from "./cards.js";
import { isNamed } from "./components.js";
import { checkbox, choice, h, hint, prose, section, table } from "./dom.js";
import { figure } from "./figure.js";
import { chance, quote, signed } from "./words.js";

const SIDES = ["query", "key", "value", "residual"];

export function steeringPanel(app) {
  const { sweeps } = app.graph;
  const index = app.state.sweep ?? sweeps.length - 1;
  const names = sweeps.map((sweep, i) => [
    i,
    `${i + 1}: ${sweep.drawing.title}, at ${sweep.runs.map((run) => run.scale).join(" ")}`,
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
  const made = edits.map(({ node }, i) =>
    h("p", {}, prose(sweep.in_words[i]), app.knows(node) && chip(app, app.component(node))),
  );
  return [
    figure(sweep.drawing, "sweep"),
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
    section("Edits", made),
  ];
}

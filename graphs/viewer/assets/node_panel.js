// One node or supernode: what it is, what feeds it and what it feeds.

import { chip, description, labelOf } from "./cards.js";
import { number } from "./charts.js";
import { button, h, hint, section, table } from "./dom.js";
import { traitsOf } from "./kinds.js";
import { bySize } from "./terms.js";
import { signed } from "./words.js";

const LISTED = 8;

/** Makes a field show one label or note and write to it. `catchUp` shows what was changed elsewhere. */
function bound(app, field, table, name, written = () => {}) {
  const typed = () => (table === "labels" ? field.value.trim() : field.value);
  let shown = "";
  field.dataset.entry = table;
  field.catchUp = () => {
    shown = app.work.current(table, name) ?? "";
    if (typed() === shown) return;
    // The caret stays at the end of the text that the user was typing, if that is still there.
    const caret = Math.max(0, shown.lastIndexOf(field.value)) + field.selectionStart;
    field.value = shown;
    if (document.activeElement === field) field.setSelectionRange(caret, caret);
  };
  field.addEventListener("input", () => {
    app.work.write(table, name, typed(), shown);
    field.catchUp();
    written();
  });
  field.catchUp();
  return field;
}

export function noteField(app, name, title) {
  return bound(app, h("textarea", { rows: 2, placeholder: title, "aria-label": title }), "notes", name);
}

export function nodePanel(app) {
  const { graph, work, state } = app;
  const name = state.node;
  if (!app.knows(name)) return hint("Click a node. Shift-click several, and press G, to group them.");
  const isGroup = work.supernodes.has(name);
  const rows = app.rowsOf(name);
  const title = h("h2", {}, labelOf(app, app.component(name)));
  const member = (own) =>
    h(
      "div",
      { class: "member" },
      chip(app, app.component(own)),
      button("Take out", () => app.ungroup(own), { class: "link" }),
    );
  return [
    title,
    isGroup ? work.members(name).map(member) : facts(graph, rows[0]),
    h(
      "div",
      { class: "controls" },
      isGroup ? groupName(app, name) : labelField(app, name, title),
      button(work.isPinned(name) ? "Unpin" : "Pin", () => app.togglePin(name)),
      isGroup && button("Ungroup", () => app.ungroup(name)),
      !isGroup && actions(app, name, rows[0]),
    ),
    noteField(app, name, "Note"),
    h("div", { class: "halves" }, neighbours(app, name, "source"), neighbours(app, name, "target")),
    description(graph, name),
  ];
}

function labelField(app, name, title) {
  return bound(app, h("input", { "aria-label": "Label", placeholder: "Rename" }), "labels", name, () => {
    app.drawBoard();
    title.replaceChildren(labelOf(app, app.component(name)));
  });
}

function groupName(app, name) {
  const input = h("input", { "aria-label": "Name", value: name });
  const onsubmit = (event) => {
    event.preventDefault();
    app.renameGroup(name, input.value.trim());
  };
  return h("form", { onsubmit }, input, " ", h("button", {}, "Rename"));
}

function facts(graph, row) {
  const { nodes } = graph;
  const kept = graph.inputs[row].reduce((sum, edge) => sum + graph.edges.weight[edge], 0);
  const meaning = graph.tripleOf(row) ? "attention" : traitsOf(nodes.kind[row]).described && "activation";
  const activation = meaning ? `${meaning} ${nodes.activation[row].toPrecision(3)}, ` : "";
  return [
    h(
      "p",
      {},
      h("code", {}, nodes.name[row]),
      ` at ${graph.place(nodes.position[row])}: ${activation}effect `,
      number(nodes.effect[row]),
    ),
    nodes.incoming[row] > 0 &&
      hint(
        `value ${signed(nodes.value[row])} = edges ${signed(kept)}, pruned ${signed(nodes.dropped[row])}, constant ${signed(nodes.constant[row])}`,
      ),
  ];
}

function actions(app, name, row) {
  const kind = app.graph.nodes.kind[row];
  const { role } = traitsOf(kind);
  const triple = app.graph.tripleOf(row);
  const hasInputs = ["readout", "unit", "error"].includes(role);
  const canSteer = ["embedding", "unit", "error"].includes(role) && kind !== "mlp_rest";
  return [
    triple && button("Why it attends", () => app.openTerms(triple)),
    canSteer && button("Steer", () => app.prepareSweep({ edits: name, side: "residual", heads: "auto" })),
    hasInputs &&
      app.server.live &&
      button("Expand", () => app.expand(name), { title: "Add its strongest pruned inputs" }),
  ];
}

/** By the weight of inputs, and by the importance of outputs, whose weights are in different units. */
function neighbours(app, name, end) {
  const { graph } = app;
  const [own, totals] = [new Set(app.rowsOf(name)), new Map()];
  for (const edge of [...own].flatMap((row) => (end === "source" ? graph.inputs : graph.outputs)[row])) {
    const other = graph.edges[end][edge];
    const total = totals.get(other) ?? { other: graph.nodes.name[other], weight: 0, value: 0 };
    total.weight += graph.edges.weight[edge];
    total.value += graph.importance(edge);
    if (!own.has(other)) totals.set(other, total);
  }
  const open = (other) => () => app.openEdge(...(end === "source" ? [other, name] : [name, other]));
  const rows = bySize([...totals.values()])
    .slice(0, LISTED)
    .map(({ other, weight }) => [
      chip(app, app.component(other)),
      button(number(weight), open(other), { title: "Open the edge" }),
    ]);
  const title = `${end === "source" ? "Inputs" : "Outputs"} (${totals.size})`;
  return section(title, rows.length > 0 && table(["node", ">edge"], rows, { class: "bare" }));
}

// One node or supernode: what it is, what feeds it and what it feeds.

import { bar, number } from "./bars.js";
import { chip, description, familyLine, headButton, labelOf, writerButton } from "./cards.js";
import { isNamed, traitsOf } from "./components.js";
import { button, h, hint, prose, section, table } from "./dom.js";
import { bySize, sum } from "./matrices.js";
import { signed } from "./words.js";

const LISTED = 8;
const WRITERS = 3;

/** Makes a field show one label or note and write to it. `catchUp` shows what was changed elsewhere. */
function bound(app, field, table, name, written = () => {}) {
  const typed = () => (table === "labels" ? field.value.trim() : field.value);
  field.dataset.entry = table;
  field.catchUp = () => {
    const shown = app.annotations.current(table, name) ?? "";
    if (typed() === shown) return;
    // The caret stays at the end of the text that the user was typing, if that is still there.
    const caret = Math.max(0, shown.lastIndexOf(field.value)) + field.selectionStart;
    field.value = shown;
    if (document.activeElement === field) field.setSelectionRange(caret, caret);
  };
  field.addEventListener("input", () => {
    app.annotations.set([[table, name, typed().toWellFormed()]]);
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
  const { graph, annotations, state } = app;
  const name = state.node;
  if (state.component) return componentPanel(app, state.component);
  if (!app.knows(name)) return hint("Click a node. Shift-click several, and press G, to group them.");
  const isGroup = annotations.supernodes.has(name);
  const isPinned = annotations.isPinned(name);
  const rows = app.rowsOf(name);
  const title = h("h2", {}, labelOf(app, app.component(name)));
  const member = (part) =>
    h(
      "div",
      { class: "member" },
      chip(app, app.component(part)),
      button("Take out", () => app.ungroup(part), { class: "link" }),
    );
  return [
    title,
    familyLine(app, app.component(name)),
    isGroup ? annotations.members(name).map(member) : facts(graph, rows[0]),
    h(
      "div",
      { class: "controls" },
      isGroup ? groupName(app, name) : labelField(app, name, title),
      button(isPinned ? "Unpin" : "Pin", () => app.pin(name, !isPinned)),
      isGroup && button("Ungroup", () => app.ungroup(name)),
      !isGroup && actions(app, name, rows[0]),
    ),
    noteField(app, name, "Note"),
    !isGroup && routerTerms(app, app.component(name)),
    !isGroup && writers(app, rows[0]),
    h("div", { class: "halves" }, neighbours(app, name, "source"), neighbours(app, name, "target")),
    description(graph, app.component(name)),
  ];
}

/** For a row or a column of a term matrix that is no node. A sum lists its parts. */
function componentPanel(app, component) {
  const { graph, server } = app;
  const { name } = component;
  const parts = component.parts ?? graph.nodes.component.filter(({ partOf }) => partOf === name);
  const steer = () => app.prepareSweep({ edits: name, side: "residual", heads: "auto" });
  return [
    h("h2", {}, labelOf(app, component)),
    familyLine(app, component),
    h(
      "p",
      {},
      h("code", {}, name),
      ` at ${graph.place(component.position)}. `,
      parts.length
        ? "It is a sum."
        : "It is one part of that side of the score, and has no edges here because the graph did not keep it as a node.",
    ),
    h(
      "div",
      { class: "controls" },
      writerButton(app, component),
      server.live && isNamed(component) && button("Steer", steer),
    ),
    parts.length > 0 &&
      section(
        component.parts ? "Its parts" : "Its parts that are nodes",
        parts.map((part) => chip(app, part)),
      ),
    description(graph, component),
  ];
}

/** The heads that bring most of a feature's input from other positions. */
function writers(app, row) {
  const { graph } = app;
  const { position } = graph.nodes;
  const crossing = graph.inputs[row].filter((edge) => position[graph.edges.source[edge]] !== position[row]);
  const byKey = [...Map.groupBy(crossing, (edge) => position[graph.edges.source[edge]]).values()];
  const looks = graph.tripleOf(row) ? [] : byKey.flatMap((edges) => graph.parts(edges).heads);
  const heads = looks.sort((a, b) => Math.abs(b.loading) - Math.abs(a.loading)).slice(0, WRITERS);
  const line = (look) => [headButton(app, look), `from ${graph.place(look.key)}`, number(look.loading)];
  return (
    heads.length > 0 &&
    section(
      "The heads that write most of it",
      table(["head", "", ">loading"], heads.map(line), { class: "writers" }),
    )
  );
}

function labelField(app, name, title) {
  return bound(app, h("input", { "aria-label": "Label", placeholder: "Rename" }), "labels", name, () => {
    app.drawGraph();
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
  const inTwin = graph.hasTwin ? ` (${nodes.twin_activation[row].toPrecision(3)} in the twin)` : "";
  const activation = meaning ? `${meaning} ${nodes.activation[row].toPrecision(3)}${inTwin}, ` : "";
  return [
    h(
      "p",
      {},
      h("code", {}, nodes.name[row]),
      ` at ${graph.place(nodes.position[row])}: ${activation}effect ${graph.hasTwin ? "against the twin " : ""}`,
      number(nodes.effect[row]),
    ),
    nodes.incoming[row] > 0 &&
      hint(
        `In the units of its edges, its inputs add up to ${signed(nodes.value[row])}: edges ${signed(kept)}, `,
        `pruned edges ${signed(nodes.dropped[row])} and a constant ${signed(nodes.constant[row])}.`,
      ),
  ];
}

function actions(app, name, row) {
  const kind = app.graph.nodes.kind[row];
  const { role, sublayer } = traitsOf(kind);
  const { score } = app.graph;
  const hasInputs =
    ["readout", "unit", "error"].includes(role) &&
    (app.graph.nodes.dropped[row] !== 0 || (sublayer === "mlp" && !["neuron", "skip"].includes(kind)));
  const canSteer =
    ["embedding", "unit", "error"].includes(role) && !["mlp_rest", "expert_rest"].includes(kind);
  return [
    writerButton(app, app.component(name)),
    role === "readout" && score && headButton(app, score),
    canSteer &&
      app.server.live &&
      button("Steer", () => app.prepareSweep({ edits: name, side: "residual", heads: "auto" })),
    hasInputs &&
      app.server.live &&
      button("Expand", () => app.expand(name), { title: "Add its strongest pruned inputs" }),
  ];
}

/** Why an expert was chosen: from the file, or from the model once that is asked. */
function routerTerms(app, { kind, name, layer, position, index }) {
  const { graph, server } = app;
  if (!kind.startsWith("expert")) return null;
  const found = graph.routers.find(
    (own) => own.layer === layer && own.position === position && own.expert === index,
  );
  const node = name.replace("_rest", "");
  const compute = () =>
    app.attempt(async () => {
      graph.routers.push(await server.ask("routers", { node }));
      return "";
    }, "Asking the model…");
  const command = h("code", {}, `qktrace qk GRAPH --expert ${node}`);
  if (!found)
    return server.live ? button("Why it was chosen", compute) : hint(command, " says why it was chosen.");
  const { rival, margin, terms, weights } = found;
  const largest = Math.abs(terms[0].value);
  const rows = terms
    .slice(0, LISTED)
    .map(({ label, value }) => [[number(value), bar(value, largest)], prose(label)]);
  const rest = sum(terms.slice(LISTED).map((term) => term.value));
  const chosen = Object.entries(weights).sort((a, b) => b[1] - a[1]);
  return section(
    `Why the router chose it: a margin of ${signed(margin)} over expert ${rival}`,
    table([">term", "component"], [...rows, [number(rest), "all others"]], { class: "router" }),
    hint(
      `Chosen, with weights: ${chosen.map(([expert, weight]) => `${expert} (${weight.toFixed(2)})`).join(", ")}.`,
    ),
    hint(command),
  );
}

/** By the weight of inputs, and by the importance of outputs, whose weights are in different units. */
function neighbours(app, name, end) {
  const { graph } = app;
  const [members, totals] = [new Set(app.rowsOf(name)), new Map()];
  for (const edge of [...members].flatMap((row) => (end === "source" ? graph.inputs : graph.outputs)[row])) {
    const other = graph.edges[end][edge];
    const total = totals.get(other) ?? { other: graph.nodes.name[other], weight: 0, value: 0 };
    total.weight += graph.edges.weight[edge];
    total.value += graph.importance(edge);
    if (!members.has(other)) totals.set(other, total);
  }
  const { listed = LISTED } = app.state;
  const more = button("show more", () => app.update({ listed: listed + 3 * LISTED }), { class: "link" });
  const open = (other) => () => app.openEdge(...(end === "source" ? [other, name] : [name, other]));
  const rows = bySize([...totals.values()])
    .slice(0, listed)
    .map(({ other, weight }) => [
      chip(app, app.component(other)),
      button(number(weight), open(other), { title: "Open the edge", "data-next": true }),
    ]);
  const title = `${end === "source" ? "Inputs" : "Outputs"} (${totals.size}), by importance`;
  return section(
    title,
    rows.length > 0 && table(["node", ">edge"], rows, { class: "bare" }),
    totals.size > listed && more,
  );
}

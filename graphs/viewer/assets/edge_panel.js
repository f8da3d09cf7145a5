// One edge, or all between two supernodes, split among the residual, the MLP and the heads.

import { bar, number } from "./bars.js";
import { chip, headButton } from "./cards.js";
import { h, hint, section, table } from "./dom.js";

export function edgePanel(app) {
  const { graph, terms } = app;
  const { source, target } = app.state.edge ?? {};
  if (!app.knows(source) || !app.knows(target)) return hint("Click an edge to see which heads carry it.");
  const edges = graph.between(app.rowsOf(source), app.rowsOf(target));
  const { weight, residual, mlp, heads } = graph.parts(edges);
  const largest = Math.max(...[residual, mlp, ...heads.map((look) => look.loading)].map(Math.abs));
  const row = (name, value, where = "") => [name, bar(value, largest), number(value), where];
  const headRow = (look) =>
    row(headButton(app, look), look.loading, edges.length > 1 ? `most at ${look.key} → ${look.query}` : "");
  return [
    h("div", { class: "pair" }, chip(app, app.component(source)), "→", chip(app, app.component(target))),
    h(
      "p",
      {},
      graph.hasTwin ? "Weight, less the twin's " : "Weight ",
      number(weight),
      edges.length > 1 && `, summed over ${edges.length} edges`,
    ),
    section(
      "Its parts",
      table(
        ["path", "", ">loading", ""],
        [row("residual", residual), row("MLP", mlp), ...heads.map(headRow)],
        { class: "parts" },
      ),
    ),
    heads.length
      ? hint(
          heads.some((look) => terms.canGet(look)) && "A head in a badge leads to why it attends. ",
          heads.some((look) => !terms.canGet(look)) &&
            "This file does not hold the terms of the heads in plain type.",
        )
      : hint(
          mlp
            ? "This edge goes through an MLP alone."
            : "This edge reads the residual directly, and goes through no block.",
        ),
  ];
}

// One edge, or all between two supernodes, split among the residual, the MLP and the heads.

import { chip } from "./cards.js";
import { bar, number } from "./charts.js";
import { button, h, hint, section, table } from "./dom.js";

export function edgePanel(app) {
  const { graph, terms, server } = app;
  const { source, target } = app.state.edge ?? {};
  if (!app.knows(source) || !app.knows(target)) return hint("Click an edge to see which heads carry it.");
  const edges = graph.between(app.rowsOf(source), app.rowsOf(target));
  const { weight, residual, mlp, heads } = graph.parts(edges);
  const largest = Math.max(...[residual, mlp, ...heads.map((own) => own.loading)].map(Math.abs));
  const row = (name, value, where = "") => [name, bar(value, largest), number(value), where];
  const headRow = ({ head, query, key, loading }) => {
    const isThere = server.live || terms.has(head, query, key);
    const open = button(graph.headName(head), () => app.openTerms({ head, query, key }), {
      class: isThere ? "head" : "head absent",
      "data-head": head,
    });
    return row(open, loading, edges.length > 1 ? `${key} → ${query}` : "");
  };
  return [
    h("div", { class: "pair" }, chip(app, app.component(source)), "→", chip(app, app.component(target))),
    h("p", {}, "Weight ", number(weight), edges.length > 1 && `, summed over ${edges.length} edges`),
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
          "Click a head to see why it attended.",
          !server.live && " A pale head's terms are not in the file.",
        )
      : hint(
          mlp
            ? "This edge goes through an MLP alone."
            : "This edge reads the residual directly, and goes through no block.",
        ),
  ];
}

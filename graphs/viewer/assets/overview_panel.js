// The explanation, and how far to trust it.

import { chip } from "./cards.js";
import { shareBar } from "./charts.js";
import { button, h, hint, section } from "./dom.js";
import { noteField } from "./node_panel.js";
import { chance, percent, quote } from "./words.js";

export function overviewPanel(app) {
  const { info, explanation } = app.graph;
  const { scores, provenance: made } = info;
  const likeliest = info.predictions
    .slice(0, 4)
    .map((own) => `${quote(own.token)} ${chance(own.probability)}`);
  const focus = made.focused_share
    ? `were focused on ${percent(made.focused_share)} of these tokens`
    : "were not focused on this prompt";
  return [
    h("p", {}, h("b", {}, "Next token: "), likeliest.join(", ")),
    section(
      "The heads that matter, and the feature pair that draws each",
      explanation.heads.map((story) => storyCard(app, story)),
    ),
    section(
      "Where the graph's influence ends",
      shareBar([
        ["embeddings", scores.replacement],
        ["error", scores.error],
        ["pruned", scores.pruned],
      ]),
      hint(
        `${made.model || "The model"}, with ${made.dictionaries_kind === "sae" ? "SAEs that" : "crosscoder features that"} ${focus}. `,
        `The file has ${info.nodes.toLocaleString("en")} of ${made.n_candidates.toLocaleString("en")} nodes. `,
        `These heads have ${percent(explanation.covered)} of the importance of all attention between positions.`,
      ),
      explanation.warnings.map((warning) => h("p", { class: "warning" }, warning)),
    ),
    noteField(app, "", "Notes on this graph"),
    hint("Keys: / search, arrows move, 1-5 panels, P pin, X or shift-click choose, G group, + - 0 zoom."),
  ];
}

function storyCard(app, { head, query, key, reasons }) {
  const { graph } = app;
  const term = reasons?.terms.find((own) => own.held_by !== "rivals");
  return h(
    "div",
    { class: "story" },
    button(graph.headName(head), () => app.openTerms({ head, query, key }), { class: "head" }),
    ` looks from ${graph.place(query)} to ${graph.place(key)}`,
    reasons && h("span", { class: "hint" }, ` ${reasons.attention.toFixed(2)}`),
    term && h("div", { class: "pair" }, chip(app, term.query), "×", chip(app, term.key)),
  );
}

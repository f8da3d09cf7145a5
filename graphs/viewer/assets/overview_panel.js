// The explanation, and how far to trust it.

import { shareBar } from "./bars.js";
import { headButton } from "./cards.js";
import { button, h, hint, prose, section } from "./dom.js";
import { subject } from "./header.js";
import { noteField } from "./node_panel.js";
import { percent, sentence, signed } from "./words.js";

export function overviewPanel(app) {
  const { graph } = app;
  const { info, explanation, summary } = graph;
  const { scores, provenance: made } = info;
  const stories = explanation.heads.map((story, i) => storyCard(app, story, summary.threads[i]));
  return [
    h("p", { class: "explained" }, prose(subject(graph))),
    explanation.warnings.length > 0 &&
      h(
        "details",
        { class: "warning" },
        h(
          "summary",
          {},
          explanation.warnings.length > 1 ? "This graph has warnings" : "This graph has a warning",
        ),
        explanation.warnings.map((warning) => h("p", {}, sentence(warning))),
      ),
    stories.length > 0 &&
      section(
        explanation.why
          ? "The answer's heads"
          : `The ${graph.hasTwin ? "heads that differ most from the twin" : "leading heads"}, by an estimate`,
        !explanation.why && untested(app),
        stories,
      ),
    section(
      `Where the ${graph.hasTwin ? "difference from the twin" : "graph's influence"} ends`,
      shareBar([
        ["embeddings", scores.replacement],
        ["error", scores.error],
        ["pruned", scores.pruned],
      ]),
      scores.pruned > 0.75 &&
        hint("That leaves the heads' figures exact. A trace with more nodes follows more paths."),
      made.token_features !== "" &&
        hint(
          `Token features give ${percent(scores.token_features)} of the nodes' input, `,
          `and learned features ${percent(scores.learned_features)}.`,
        ),
      hint(
        `This is ${made.model || "the model"}${made.model_revision && ` at ${made.model_revision}`}, with ${dictionariesOf(made)}. `,
        `The file has ${info.nodes.toLocaleString("en")} of ${made.n_candidates.toLocaleString("en")} nodes.`,
      ),
    ),
    noteField(app, "", "Notes on this graph"),
    hint(
      "Keys: arrows move between nodes, and Enter goes on to edges, heads and terms. B goes back, / searches, ",
      "1 to 5 choose a panel and F folds it. P pins, X chooses and G groups. +, - and 0 zoom.",
    ),
  ];
}

function untested({ graph, server }) {
  const ask = () => server.open(server.graph, { ask: "why" });
  const share = `They have ${percent(graph.explanation.covered)} of attention's effect, and are not tested. `;
  const how = server.live
    ? button("Test them", ask, { class: "link" })
    : [h("code", {}, "qktrace explain GRAPH --out GRAPH"), " does that."];
  return hint(share, !graph.isOfTask && how);
}

function dictionariesOf({ dictionaries_kind: kind, focused_share: share, token_features: measured }) {
  const nouns = { sae: "SAEs", crosscoder: "a crosscoder", transcoder: "dictionaries of sublayers" };
  if (!nouns[kind])
    return kind === "tokens" ? "token features alone" : "no dictionaries, and so with no error";
  const focus = share
    ? `trained with a focus on ${percent(share)} of these tokens`
    : "with no focus on this prompt";
  return `${measured ? "token features and " : ""}${nouns[kind]}, ${focus}`;
}

function storyCard(app, story, { why }) {
  const { graph } = app;
  const { query, key, reasons, change } = story;
  const lead =
    reasons?.rival && `, and its lead over ${graph.place(reasons.rival.key)} is ${signed(reasons.rival.gap)}`;
  const isPlain = reasons && !change && !graph.explanation.why;
  const isTwins = change && change.attention < change.twin_attention / 4;
  return h(
    "div",
    { class: "story" },
    h(
      "p",
      {},
      headButton(app, story, app.terms.reasonOf(story)),
      prose(
        ` looks${isTwins ? ", in the twin and hardly here," : ""} from ${graph.place(query)} to ${graph.place(key)}.`,
      ),
    ),
    h("p", { class: "why" }, prose(why)),
    isPlain && hint(prose(`Its attention is ${reasons.attention.toFixed(2)}${lead || ""}.`)),
  );
}

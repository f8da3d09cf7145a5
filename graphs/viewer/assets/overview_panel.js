// The explanation, and how far to trust it.

import { chip } from "./cards.js";
import { shareBar } from "./charts.js";
import { button, h, hint, section } from "./dom.js";
import { noteField } from "./node_panel.js";
import { chance, percent, quote, signed } from "./words.js";

const WRITERS = 2; // on each side

export function overviewPanel(app) {
  const { info, explanation } = app.graph;
  const { scores, provenance: made } = info;
  const likeliest = info.predictions
    .slice(0, 4)
    .map((own) => `${quote(own.token)} ${chance(own.probability)}`);
  const ofWrites = app.graph.basis === "writes";
  return [
    h("p", { class: "explained" }, h("b", {}, "Explained: "), explained(app.graph)),
    h("p", {}, h("b", {}, `After ${app.graph.place(made.position)}: `), likeliest.join(", ")),
    made.counterfactual.length > 0 && twinLines(info),
    explanation.heads.length > 0 &&
      section(
        `The heads that matter, each with ${ofWrites ? "the writers that draw" : "a feature pair that draws"} it`,
        explanation.heads.map((story, i) => storyCard(app, story, app.graph.summary.threads[i])),
        hint(`They have ${percent(explanation.covered)} of the effect of all attention between positions.`),
      ),
    section(
      "Where the graph's influence ends",
      shareBar([
        ["embeddings", scores.replacement],
        ["error", scores.error],
        ["pruned", scores.pruned],
      ]),
      made.token_features !== "" &&
        hint(
          `Token features give ${percent(scores.token_features)} of the nodes' input, `,
          `and learned features ${percent(scores.learned_features)}.`,
        ),
      hint(
        `${made.model || "The model"}, with ${ofWrites ? "no dictionaries, and so with no error" : dictionariesOf(made)}. `,
        `The file has ${info.nodes.toLocaleString("en")} of ${made.n_candidates.toLocaleString("en")} nodes. `,
      ),
      explanation.warnings.map((warning) => h("p", { class: "warning" }, warning)),
    ),
    noteField(app, "", "Notes on this graph"),
    hint("Keys: / search, arrows move, 1-5 panels, P pin, X or shift-click choose, G group, + - 0 zoom."),
  ];
}

function twinLines({ twin_tokens: twin, provenance: { explained } }) {
  return [
    h("p", { class: "twin" }, h("b", {}, "Against the twin: "), quote(twin.slice(1).join(""))),
    hint(
      `It is ${signed(explained[0])} here and ${signed(explained[1])} there. `,
      "Each effect and each edge is the prompt's less the twin's. QK terms are the prompt's own.",
    ),
  ];
}

function dictionariesOf({ dictionaries_kind: kind, focused_share: share, token_features: measured }) {
  if (kind === "tokens") return "token features alone";
  const focus = share ? `focused on ${percent(share)} of these tokens` : "not focused on this prompt";
  return `${measured ? "token features, and " : ""}${kind === "sae" ? "SAEs" : "crosscoder features"} that were ${focus}`;
}

function explained({ info: { targets, against, outputs, provenance } }) {
  if (provenance.metric) return provenance.metric.description;
  if (!targets.length)
    return `${outputs.map((own) => own.name).join(", ")}, with the value ${signed(outputs[0].value)}`;
  const weight = (i) =>
    i in provenance.target_weights ? ` with the weight ${provenance.target_weights[i]}` : "";
  const tokens = targets
    .map((own, i) => `${quote(own.token)} ${chance(own.probability)}${weight(i)}`)
    .join(", ");
  return `the logit of ${tokens}, less ${against ? `that of ${quote(against.token)}` : "the mean"}`;
}

/** The pair is the one that is drawn: the strongest whose features are both nodes. */
function storyCard(
  app,
  { head, query, key, reasons, in_short: why, advice, what_differs: differs },
  { pair },
) {
  const { graph } = app;
  const isDrawn = (own) =>
    [own.query, own.key].every(({ name }, side) => graph.rowOf.get(name) === pair?.[side]);
  const term = reasons?.terms.find(isDrawn) ?? reasons?.terms.find((own) => own.held_by !== "rivals");
  return h(
    "div",
    { class: "story" },
    button(graph.headName(head), () => app.openTerms({ head, query, key }), { class: "head" }),
    ` looks from ${graph.place(query)} to ${graph.place(key)}`,
    reasons && h("span", { class: "hint" }, ` attention ${reasons.attention.toFixed(2)}`),
    differs !== "" && h("p", { class: "why" }, differs),
    graph.basis === "features" && h("p", { class: "why" }, why),
    advice !== "" && hint(advice),
    graph.info.provenance.token_features === "trained" && term && hint("One term, with classes kept apart:"),
    graph.basis === "features" &&
      term &&
      h("div", { class: "pair" }, chip(app, term.query), "×", chip(app, term.key), signed(term.value)),
    ["query", "key"].flatMap((side) => writerLines(app, side, reasons?.writers ?? [])),
  );
}

/** The heads and MLPs on one side that most favour the key. */
function writerLines(app, side, writers) {
  const shown = writers.filter((term) => term[side]).slice(0, WRITERS);
  return shown.map((term, i) =>
    h(
      "div",
      { class: "writer" },
      h("span", { class: "hint" }, i ? "" : side),
      chip(app, term[side]),
      signed(term.value),
    ),
  );
}

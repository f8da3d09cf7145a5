// The top of the page: the prompt as it was typed, any twin, the prediction, and what the graph explains.

import { button, choice, h, prose } from "./dom.js";
import { PromptForm } from "./prompt_form.js";
import { chance, quote, signed } from "./words.js";

const PREDICTIONS = 3;
const NAMED = 8; // targets
const LONG = 40; // tokens

export function header(app) {
  const { graph, server } = app;
  const { info, typed } = graph;
  const [ask, form] = newPrompt(server, typed, info);
  return [
    h(
      "div",
      { class: "top" },
      h("h1", {}, "qktrace"),
      h(
        "div",
        { class: "prompts" },
        promptLine(graph, 0, info.predictions),
        typed.length > 1 && promptLine(graph, 1, info.twin_predictions),
        typed.length > 1 && typed[0].length > LONG && changes(graph),
      ),
      app.front && button(`Back to the ${app.front}`, () => document.body.classList.add("on-front")),
      fileMenu(server),
      ask,
    ),
    form,
  ];
}

/** On a live page: a button, and the form that it drops, which starts from this graph's question. */
export function newPrompt(server, typed, { provenance, targets, against }) {
  if (!server.live) return [];
  // A special first token stays in the text, unless the model puts it there again.
  const first = server.addsBos ? provenance.first_position : 0;
  const [prompt, counterfactual] = typed.map((pieces) => pieces.slice(first).join(""));
  const target = targets.length === 1 && against ? targets[0].token : "";
  const form = new PromptForm(server, { prompt, counterfactual, target, against: against?.token });
  form.element.hidden = true;
  const ask = () => {
    form.element.hidden = !form.element.hidden;
    if (!form.element.hidden) form.focus();
  };
  return [button("New prompt", ask, { class: "primary" }), h("div", { class: "dropped" }, form.element)];
}

export function fileMenu(server) {
  return (
    server.files.length > 1 &&
    choice("File", [...server.titles.entries()], server.graph, (i) => server.open(i, { ask: "why" }))
  );
}

/** In a long prompt they may be out of view. */
function changes({ info, tokens, twinTokens }) {
  const changed = [...tokens.keys()].filter((i) => info.token_ids[i] !== info.provenance.counterfactual[i]);
  const named = changed.slice(0, NAMED).map((i) => `${i} ${quote(tokens[i])} → ${quote(twinTokens[i])}`);
  const more = changed.length > NAMED ? ` and ${changed.length - NAMED} more` : "";
  return h("p", { class: "hint changed" }, prose(`The twin changes ${named.join(", ")}${more}.`));
}

/** It is scrolled to the token that the prediction follows. */
function promptLine({ typed, info, explanation }, which, predictions) {
  const { position } = info.provenance;
  const keys = new Set(explanation.heads.map((story) => story.key));
  const piece = (text, i) => {
    const shown = text.replaceAll("\n", "↵");
    const isChanged = typed.length > 1 && info.token_ids[i] !== info.provenance.counterfactual[i];
    const role = i === position ? "last" : i > position ? "later" : keys.has(i) && "looked-at";
    if (!role && !isChanged) return shown;
    return h(isChanged ? "mark" : "span", { class: role, title: `Position ${i}` }, shown);
  };
  const pieces = typed[which].map(piece).slice(info.provenance.first_position);
  const text = h("p", { class: "prompt", tabindex: 0 }, pieces);
  new ResizeObserver(() => {
    const last = text.querySelector(".last") ?? text;
    text.scrollTop += last.getBoundingClientRect().bottom - text.getBoundingClientRect().bottom + 2;
  }).observe(text);
  const likeliest = predictions
    .slice(0, PREDICTIONS)
    .map(({ token, probability }, i) => h(i ? "span" : "b", {}, `${quote(token)} ${chance(probability)}`));
  return h(
    "div",
    { class: which ? "line twin" : "line" },
    typed.length > 1 && h("span", { class: "hint" }, which ? "Twin" : "Prompt"),
    which === 0 && typed[0].length > LONG && h("small", { class: "length" }, `${typed[0].length} tokens`),
    text,
    h("p", { class: "prediction" }, h("span", { class: "hint" }, "predicts"), likeliest),
  );
}

/** What the graph explains, as a sentence. */
export function subject(graph) {
  const { targets, against, outputs, provenance } = graph.info;
  const { score } = graph;
  const [here, there] = provenance.explained;
  const change = graph.hasTwin
    ? ` It is ${signed(here)} here and ${signed(there)} in the twin, and every number is the difference.`
    : "";
  if (score) {
    const less = outputs[2] ? `, less that for ${graph.place(outputs[2].position)}` : "";
    const where = `from ${graph.place(score.query)} to ${graph.place(score.key)}${less}`;
    return `This is a score's graph. It explains the attention score of head ${score.head} ${where}.${change}`;
  }
  if (provenance.metric) return `This graph explains ${provenance.metric.description}.${change}`;
  if (!targets.length)
    return `This graph explains ${outputs[0].name}, whose value is ${signed(outputs[0].value)}.${change}`;
  const less = against ? `that of ${quote(against.token)}` : "the mean logit";
  const weights = provenance.target_weights;
  const heaviness = ([i, { probability }]) => Math.abs(weights[i] ?? probability);
  const named = [...targets.entries()]
    .sort((a, b) => heaviness(b) - heaviness(a))
    .slice(0, NAMED)
    .map(([i, { token }]) => quote(token) + (i in weights ? ` × ${weights[i]}` : ""));
  const more = targets.length > NAMED ? ` and ${targets.length - NAMED} more` : "";
  const sum = weights.length
    ? `the sum of the logits ${named.join(", ")}${more}`
    : `the logits of ${targets.length} tokens, weighted by their probabilities and led by ${named[0]}`;
  return `This graph explains ${targets[1] || weights.length ? sum : `the logit of ${named[0]}`}, less ${less}.${change}`;
}

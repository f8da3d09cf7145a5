// Why one head gave one key its score.

import { bar, number, shareBar } from "./bars.js";
import { chip, featureCard, writerButton } from "./cards.js";
import { isNamed, traitsOf } from "./components.js";
import { button, checkbox, choice, h, hint, prose, section, table, whenSeen } from "./dom.js";
import { heatMap } from "./heat_map.js";
import { attentionWithout, marginals, pairs, shares, sum } from "./matrices.js";
import { isSameLook } from "./picture.js";
import { explained } from "./server.js";
import { saveButton } from "./svg_export.js";
import { rivalsInWords, rivalsOf } from "./terms.js";
import { chance, count, signed } from "./words.js";

const LISTED = 8;
const SHOWN_KEYS = 5;
const SHOWN_RIVALS = 40;
const SHOWN_MARGINALS = 6;
const SIDES = ["query", "key"];
const HOLDERS = { key: "key", rivals: "rival", both: "both" };

export async function qkPanel(app) {
  const asked = app.state.terms;
  if (asked === null) return [hint("Click a head, on the graph or in the overview."), picker(app, null)];
  let matrix;
  try {
    matrix = await app.terms.get(asked);
  } catch (error) {
    return [h("p", { class: "warning", role: "alert" }, explained(error)), picker(app, asked)];
  }
  const { head, query, key, versus, basis, of } = matrix;
  const { isSplit = true } = matrix;
  const change = (changes) => app.showTerms({ head, query, key, versus, basis, of, isSplit, ...changes });
  return [
    headline(app.graph, matrix),
    settings(app, matrix, isSplit, change),
    versus === null && rivalsHint(app, matrix, change),
    shareBar(shares(matrix)),
    basis === "writes"
      ? [marginalLists(app, matrix), termList(app, matrix)]
      : [termList(app, matrix), marginalLists(app, matrix)],
    command(app.graph, matrix, isSplit),
    attentionList(app, matrix),
    section(
      "The matrix",
      whenSeen(() => matrixMap(app, matrix)),
    ),
    picker(app, matrix),
  ];
}

function rivalsHint({ terms }, matrix, change) {
  const versus = terms.nearest(matrix, "rest");
  const link = button("Subtract its rivals", () => change({ versus }), { class: "link" });
  return versus !== null && hint("Softmax ignores what all keys share. ", link);
}

/** The command that prints the same list. */
function command(graph, { head, query, key, versus, basis, of }, isSplit) {
  const options = {
    head,
    query,
    key,
    versus: versus === "leading" ? "rest" : versus,
    basis: basis === graph.basis ? null : basis,
  };
  if (graph.hasTwin && of !== "difference") options.of = of;
  const words = Object.entries(options).flatMap(([name, value]) =>
    value === null ? [] : `--${name} ${value}`,
  );
  const isWhole = !isSplit && graph.hasTokenParts && basis.includes("features");
  return hint(
    h("code", { class: "command" }, `qktrace qk GRAPH ${words.join(" ")}`),
    versus === "leading" && " counts the weaker keys too, so its numbers differ a little.",
    isWhole && " It lists each token's parts apart.",
  );
}

function headline(graph, matrix) {
  const { head, query, key, attention, versus, of, total, soft_cap: cap, twin_attention: inTwin } = matrix;
  const rival = versus !== null && rivalsInWords(graph, versus);
  const what = rival
    ? `the key's lead over ${rival}`
    : `the score${cap ? `, before a soft cap of ${cap}` : ""}`;
  const told = graph.explanation.heads.findIndex((look) => isSameLook(look, matrix));
  const story = graph.explanation.heads[told];
  const tested = graph.explanation.why?.heads[told];
  const isTold = tested
    ? typeof versus === "string" && matrix.basis === tested.basis
    : story && versus === (story.reasons?.rival?.key ?? null) && matrix.basis === graph.basis;
  const whose = { prompt: "", twin: ", in the twin", difference: ", against the twin" }[of];
  return [
    h(
      "h2",
      {},
      prose(`Head ${graph.headName(head)} from ${graph.place(query)} to ${graph.place(key)}${whose}`),
    ),
    h(
      "p",
      { class: "score" },
      `Its attention is ${attention[key].toFixed(2)}`,
      of === "twin" && " in the twin",
      of === "difference" && `, and ${inTwin.toFixed(2)} in the twin`,
      prose(`. The terms add up to ${what}${of === "difference" ? ", less the twin's" : ""}: `),
      h("b", {}, number(total)),
      ".",
    ),
    isTold && of === "prompt" && h("p", { class: "why" }, prose(graph.summary.threads[told].why)),
  ];
}

function settings(app, matrix, isSplit, change) {
  const { graph, terms } = app;
  const { head, query, versus, basis, of } = matrix;
  const rivals = rivalsOf(matrix).filter((key) => terms.canGet({ head, query, key, basis }));
  const listed = new Set([
    ...rivals.slice(0, SHOWN_RIVALS),
    ...rivals.filter((key) => key === 0 || key === versus),
  ]);
  const contrasts = [
    [null, "nothing"],
    ...["rest", "leading"]
      .filter((set) => terms.nearest(matrix, set) === set)
      .map((set) => [set, rivalsInWords(graph, set)]),
    ...[...listed].map((key) => [key, keyName(graph, key)]),
  ];
  const bases = [
    ["features", "features"],
    ["writes", "writers"],
    ["sources", "source tokens"],
    ["writes,sources", "writers × source tokens"],
    ["sources,writes", "source tokens × writers"],
  ].filter(([own]) => (own !== "features" || graph.basis === own) && terms.canGet({ ...matrix, basis: own }));
  const whose = ["difference", "prompt", "twin"].map((word) => [word, `the ${word}`]);
  return h(
    "div",
    { class: "controls" },
    bases.length > 1 && choice("Split by", bases, basis, (chosen) => change(inBasis(app, matrix, chosen))),
    choice("Contrast with", contrasts, versus, (chosen) => change({ versus: chosen })),
    graph.hasTwin && choice("Terms of", whose, of, (chosen) => change({ of: chosen })),
    basis === "features" &&
      "isSplit" in matrix &&
      graph.hasTokenParts &&
      checkbox("split tokens", isSplit, (isSplit) => change({ isSplit })),
  );
}

/** It keeps its rival, if that is there in the other basis. */
function inBasis({ terms }, { head, query, versus }, basis) {
  const isKept = !Number.isInteger(versus) || terms.canGet({ head, query, key: versus, basis });
  return { basis, versus: isKept ? versus : "strongest" };
}

/** The terms that the answer gives as this look's reasons. It names a token feature without its token. */
function reasonsIn({ explanation }, matrix) {
  const told =
    typeof matrix.versus === "string" && explanation.why?.heads.find((look) => isSameLook(look, matrix));
  const find = (side, name) =>
    side.findIndex((component) => [component.name, component.partOf].includes(name));
  if (!told || told.basis !== matrix.basis || matrix.of !== "prompt") return [];
  const { queries, keys, values, held_by: heldBy } = matrix;
  const isThere = ([i, j], n) => Math.abs(values[i]?.[j] - told.reasons[n].value) < 0.05;
  const cells = told.reasons.map(({ query, key }) => [find(queries, query), find(keys, key)]).filter(isThere);
  return cells.map(([i, j]) => ({ query: queries[i], key: keys[j], value: values[i][j], by: heldBy[j] }));
}

function termList(app, matrix) {
  const { featuresOnly, listed = LISTED } = app.state;
  const largest = pairs(matrix, listed, (component) => !featuresOnly || isNamed(component));
  const isPlain = matrix.versus === null && matrix.of !== "difference";
  const last = (term) => (isPlain ? chance(attentionWithout(matrix, term.value)) : HOLDERS[term.by]);
  const reasons = reasonsIn(app.graph, matrix);
  const isAmong = (terms, { query, key }) => terms.some((term) => term.query === query && term.key === key);
  const isReason = (term) => isAmong(reasons, term);
  const shown = [...largest, ...reasons.filter((term) => !isAmong(largest, term))];
  const rows = shown.map((term) => [
    [
      isReason(term)
        ? h("mark", { title: "One of the answer's reasons" }, number(term.value))
        : number(term.value),
      bar(term.value, Math.abs(shown[0].value)),
    ],
    chip(app, term.query),
    chip(app, term.key),
    last(term),
  ]);
  const remainder = sum(matrix.values.map(sum)) - sum(shown.map((term) => term.value));
  const more = button("show more", () => app.update({ listed: listed + 2 * LISTED }), { class: "link" });
  const lastColumn = isPlain ? ">without it" : matrix.versus === null ? "" : ">held by";
  return section(
    [
      "Query × key terms",
      checkbox("no bias or error", featuresOnly, (only) => app.update({ featuresOnly: only })),
    ],
    table(
      [">term", "query side", "key side", lastColumn],
      [...rows, [number(remainder), "all others", largest.length === listed && more, ""]],
      { class: "terms" },
    ),
    isPlain && hint("The last column is the key's attention with that term taken out."),
  );
}

function marginalLists(app, matrix) {
  const { head, query, key, of, basis } = matrix;
  const canAskWho = basis === "features" && app.terms.canGet({ ...matrix, basis: "writes" });
  const lists = marginals(matrix).map((terms, i) => {
    const side = SIDES[i];
    const isThere = (component) => isNamed(component) && component.position === matrix[side];
    const steer = (component) =>
      isThere(component) &&
      traitsOf(component.kind).role !== "source" &&
      app.server.live &&
      button("steer", () => app.prepareSweep({ edits: component.name, side, heads: head }), {
        class: "link",
      });
    const shown = terms.slice(0, SHOWN_MARGINALS);
    const rows = shown.map(({ component, value }) => [
      [chip(app, component), writerButton(app, component), steer(component)],
      number(value),
    ]);
    const others = ["all others", number(sum(terms.slice(SHOWN_MARGINALS).map((term) => term.value)))];
    const who = () => app.openTerms({ head, query, key, of, ...inBasis(app, matrix, "writes") });
    return section(
      basis === "writes" ? `Who wrote the ${side}` : `The ${side} side, summed`,
      canAskWho && button(`Who wrote the ${side}?`, who, { class: "link" }),
      table(["component", ">sum"], [...rows, others], { class: `bare ${side}` }),
    );
  });
  return h("div", { class: "halves" }, lists);
}

function attentionList(app, { head, query, key, attention, valueNorms, scores, basis, of }) {
  const { state, graph, terms } = app;
  const weights = attention.map((weight, i) => (state.weighted ? weight * valueNorms[i] : weight));
  const visible = [...attention.keys()]
    .filter((i) => scores[i] > -Infinity)
    .sort((a, b) => weights[b] - weights[a]);
  const shown = new Set([...visible.slice(0, state.keysListed ?? SHOWN_KEYS), key]);
  const others = visible.filter((i) => !shown.has(i));
  const place = (i) => keyName(graph, i);
  const line = (i) => [
    i !== key && terms.canGet({ head, query, key: i, basis })
      ? button(place(i), () => app.openTerms({ head, query, key: i, basis, of }), { class: "link" })
      : h(i === key ? "b" : "span", {}, place(i)),
    bar(weights[i], weights[visible[0]], false),
    h("span", { "data-weight": weights[i] }, weights[i].toFixed(2)),
  ];
  const more = () => app.update({ keysListed: shown.size + 4 * SHOWN_KEYS });
  const rest = [
    button(count(others.length, "other key"), more, { class: "link" }),
    "",
    sum(others.map((i) => weights[i])).toFixed(2),
  ];
  const kinds = [
    [false, "plain"],
    [true, "value-weighted"],
  ];
  return section(
    choice("Attention", kinds, state.weighted, (weighted) => app.update({ weighted })),
    table(["key", "", ">weight"], [...[...shown].map(line), ...(others.length ? [rest] : [])], {
      class: "bare attention",
    }),
    !app.server.live && hint("The keys that are links have their terms in this file."),
  );
}

function matrixMap(app, matrix) {
  const card = (query, key, value) =>
    h(
      "div",
      {},
      h("h2", {}, signed(value)),
      h("div", { class: "halves" }, featureCard(app, query), featureCard(app, key)),
    );
  const size = app.state.mapSize ?? 1;
  const map = heatMap(app, matrix, size, (cell, ...term) => app.tooltip.show(cell, () => card(...term)));
  map.addEventListener("pointerleave", () => app.tooltip.hide());
  const hasMore = map.querySelector("[data-others]") !== null;
  return h(
    "div",
    {},
    h("div", { class: "wide" }, map),
    h(
      "div",
      { class: "controls" },
      saveButton("Save the matrix as SVG", `terms-${matrix.head}.svg`, map),
      hasMore && button("more rows and columns", () => app.update({ mapSize: 2 * size }), { class: "link" }),
    ),
  );
}

function picker(app, current) {
  const { graph, terms, server } = app;
  if (!server.live) {
    const options = terms.looks.map(({ head, query, key }, i) => [
      i,
      `${head}: ${graph.place(query)} to ${graph.place(key)}`,
    ]);
    const open = ({ head, query, key }) => app.openTerms({ head, query, key });
    return section(
      "Other terms in this file",
      choice("Head", [[-1, "choose"], ...options], -1, (i) => i >= 0 && open(terms.looks[i])),
    );
  }
  const field = (name, attributes) =>
    h("label", {}, `${name} `, h("input", { name, required: true, value: current?.[name], ...attributes }));
  const position = { type: "number", min: -graph.tokens.length, max: graph.tokens.length - 1 };
  const onsubmit = (event) => {
    event.preventDefault();
    const { head, query, key } = Object.fromEntries(new FormData(event.target));
    const from = (text) => (Number(text) + graph.tokens.length) % graph.tokens.length;
    app.openTerms({ head: head.trim(), query: from(query), key: from(key) });
  };
  return section(
    "Any other head",
    h(
      "form",
      { class: "controls any", onsubmit },
      field("head", { placeholder: "5.5" }),
      field("query", position),
      field("key", position),
      h("button", {}, "Show"),
    ),
  );
}

function keyName(graph, key) {
  return key < graph.info.provenance.first_position ? "0, the sink" : graph.place(key);
}

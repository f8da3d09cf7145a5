// Why one head gave one key its score.

import { chip, featureCard } from "./cards.js";
import { bar, heatMap, number, shareBar } from "./charts.js";
import { button, choice, h, hint, section, table, whenSeen } from "./dom.js";
import { isNamed } from "./kinds.js";
import { attentionWithout, marginals, pairs, shares, sum } from "./terms.js";
import { chance, signed, unplaced } from "./words.js";

const LISTED = 10;
const SHOWN_KEYS = 40;

export async function qkPanel(app) {
  const asked = app.state.terms;
  if (asked === null) return [hint("Click a head, on the graph or in an edge's panel."), picker(app, null)];
  const matrix = await app.terms.get(asked);
  if (matrix === null) {
    const { head, query, key } = asked;
    const command = `qktrace qk GRAPH --head ${head} --query ${query} --key ${key}`;
    return [
      hint("These terms are not in the file. Serve it with --live, or run:"),
      h("pre", {}, command),
      picker(app, null),
    ];
  }
  return [
    h("div", { class: "sticky" }, headline(app.graph, matrix), shareBar(shares(matrix, app.graph.basis))),
    attentionRow(app, matrix),
    termList(app, matrix),
    marginalLists(app, matrix),
    section(
      "The matrix: query components down, key components across",
      whenSeen(() => matrixMap(app, matrix)),
    ),
    picker(app, matrix),
  ];
}

function headline(graph, { head, query, key, attention, scores, soft_cap: cap, versus, gap }) {
  const rival = versus === "rest" ? "the other keys" : versus !== null && graph.place(versus);
  return [
    h("h2", {}, `Head ${graph.headName(head)}: ${graph.place(query)} looks at ${graph.place(key)}`),
    h(
      "p",
      { class: "score" },
      `attention ${attention[key].toFixed(3)}, score `,
      number(scores[key]),
      cap && ` before a soft cap of ${cap}`,
      rival && [`; less ${rival}: `, number(gap)],
    ),
  ];
}

function attentionRow(app, { head, query, key, attention, valueNorms, scores }) {
  const { state, graph } = app;
  const weights = attention.map((own, i) => (state.weighted ? own * valueNorms[i] : own));
  const visible = [...attention.keys()].filter((i) => scores[i] > -Infinity);
  const shown = new Set([key, ...visible.toSorted((a, b) => weights[b] - weights[a]).slice(0, SHOWN_KEYS)]);
  const largest = Math.max(...visible.map((i) => weights[i])) || 1;
  const column = (i) =>
    button(
      [
        h("span", { class: "level" }, h("span", { style: { height: `${(100 * weights[i]) / largest}%` } })),
        graph.tokens[i].slice(0, 9),
      ],
      () => app.openTerms({ head, query, key: i }),
      {
        class: i === key && "current",
        title: `${graph.place(i)}: ${weights[i].toPrecision(3)}`,
        "data-weight": weights[i],
      },
    );
  const kinds = [
    [false, "plain"],
    [true, "value-weighted"],
  ];
  return section(
    choice("Attention", kinds, state.weighted, (weighted) => app.update({ weighted })),
    h("div", { class: "attention" }, visible.filter((i) => shown.has(i)).map(column)),
    visible.length > shown.size && hint(`The ${shown.size} largest of ${visible.length} keys.`),
  );
}

function rivalChoice(app, { head, query, key, attention, scores, versus }) {
  const { server, terms, graph } = app;
  const others = [...attention.keys()].filter((i) => i !== key && scores[i] > -Infinity);
  const rivals = others
    .filter((i) => server.live || terms.has(head, query, i))
    .sort((a, b) => scores[b] - scores[a]);
  const rest = server.live && others.some((i) => i > 0) ? [["rest", "all other keys"]] : [];
  const options = [
    [null, "nothing"],
    ...rest,
    ...rivals.slice(0, SHOWN_KEYS).map((i) => [i, graph.place(i)]),
  ];
  return choice("Contrast with", options, versus, (own) => app.openTerms({ head, query, key, versus: own }));
}

function termList(app, matrix) {
  const { featuresOnly, listed = LISTED } = app.state;
  const all = pairs(matrix);
  const shown = all
    .filter((term) => !featuresOnly || (isNamed(term.query.name) && isNamed(term.key.name)))
    .slice(0, listed);
  const isContrast = matrix.versus !== null;
  const effect = (term) => `effect on the target ${signed(term.value * matrix.gradients[matrix.key])}`;
  const last = (term) =>
    isContrast ? term.by : h("span", { title: effect(term) }, chance(attentionWithout(matrix, term.value)));
  const rows = shown.map((term) => [
    [number(term.value), bar(term.value, Math.abs(shown[0].value))],
    chip(app, term.query),
    chip(app, term.key),
    last(term),
  ]);
  const remainder = sum(all.map((term) => term.value)) - sum(shown.map((term) => term.value));
  const more = button("all others: show more", () => app.update({ listed: listed + 2 * LISTED }), {
    class: "link",
  });
  const toggle = h("input", {
    type: "checkbox",
    checked: featuresOnly,
    onchange: () => app.update({ featuresOnly: !featuresOnly }),
  });
  return section(
    "Query × key terms",
    h(
      "div",
      { class: "controls" },
      rivalChoice(app, matrix),
      h("label", {}, toggle, ` ${app.graph.basis} only`),
    ),
    table(
      [">term", "query side", "key side", isContrast ? ">held by" : ">without"],
      [...rows, [number(remainder), more, "", ""]],
      { class: "terms" },
    ),
  );
}

function marginalLists(app, matrix) {
  const lists = marginals(matrix).map((own, i) => {
    const side = ["query", "key"][i];
    const steer = ({ name }) =>
      isNamed(name) &&
      button("steer", () => app.prepareSweep({ edits: name, side, heads: matrix.head }), { class: "link" });
    const rows = own
      .slice(0, 6)
      .map(({ component, value }) => [chip(app, component), [number(value), h("br"), steer(component)]]);
    return section(`Marginals, ${side} side`, table(["component", ">sum"], rows, { class: `bare ${side}` }));
  });
  return h("div", { class: "halves" }, lists);
}

function matrixMap(app, { queries, keys, values }) {
  const labels = [queries, keys].map((side) => side.map(({ name }) => unplaced(name).split(":")[1]));
  const card = (i, j) =>
    h(
      "div",
      {},
      h("h2", {}, number(values[i][j])),
      h("div", { class: "halves" }, featureCard(app, queries[i]), featureCard(app, keys[j])),
    );
  const map = heatMap(values, ...labels, (cell, i, j) => app.tooltip.show(cell, () => card(i, j)));
  map.addEventListener("pointerleave", () => app.tooltip.hide());
  return map;
}

function picker(app, current) {
  if (!app.server.live) {
    const stored = [...app.terms.stored.values()];
    const options = stored.map((own, i) => [
      i,
      `${own.head}: ${app.graph.place(own.query)} to ${app.graph.place(own.key)}`,
    ]);
    const open = (i) =>
      i >= 0 && app.openTerms({ head: stored[i].head, query: stored[i].query, key: stored[i].key });
    return choice("Stored terms", [[-1, "choose"], ...options], -1, open);
  }
  const field = (name, type) =>
    h("label", {}, `${name} `, h("input", { name, type, required: true, value: current?.[name] }));
  const onsubmit = (event) => {
    event.preventDefault();
    const { head, query, key } = Object.fromEntries(new FormData(event.target));
    app.openTerms({ head, query: Number(query), key: Number(key) });
  };
  return h(
    "form",
    { class: "controls any", onsubmit },
    field("head", "text"),
    field("query", "number"),
    field("key", "number"),
    h("button", {}, "Show"),
  );
}

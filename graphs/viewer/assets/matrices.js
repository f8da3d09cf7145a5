// Sums and differences of term matrices. They are those of graphs/schema/terms.py and graphs/qk.

import { kindOf, traitsOf } from "./kinds.js";
import { quote, unplaced } from "./words.js";

const TOKEN_PART = /^(L\d+):(on|after)c?\d+@(\d+)$/;

export function sum(values) {
  return values.reduce((a, b) => a + b, 0);
}

export function bySize(terms) {
  return terms.sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
}

/** What matches a component at another position. Only its label says which token some stand for. */
function identity({ name, label }) {
  return unplaced(name) + (["token", "on", "after"].includes(kindOf(name)) ? ` ${label}` : "");
}

/** The first list and then the second's others, and where each of the second's stands among them. */
function united(first, second, keyOf) {
  const all = [...first];
  const places = new Map(first.map((component, i) => [keyOf(component), i]));
  return [all, second.map((component) => places.get(keyOf(component)) ?? all.push(component) - 1)];
}

/** Adds the values into those rows and columns of a matrix. */
function addTo(total, values, rows, columns, weight) {
  for (const [i, line] of values.entries())
    for (const [j, value] of line.entries()) total[rows[i]][columns[j]] += weight * value;
  return total;
}

function zeros(queries, keys) {
  return queries.map(() => new Array(keys.length).fill(0));
}

function subtracted(first, second, [queries, rows], [keys, columns]) {
  const values = addTo(zeros(queries, keys), first.values, [...queries.keys()], [...keys.keys()], 1);
  addTo(values, second.values, rows, columns, -1);
  return { ...first, queries, keys, values, total: first.total - second.total };
}

export function contrast(matrix, rival) {
  const columns = united(matrix.keys, rival.keys, identity);
  const ofRival = new Set(columns[1]);
  return {
    ...subtracted(matrix, rival, [matrix.queries, [...matrix.queries.keys()]], columns),
    held_by: columns[0].map((_, j) => (j >= matrix.keys.length ? "rivals" : ofRival.has(j) ? "both" : "key")),
    versus: rival.key,
  };
}

export function difference(matrix, twin) {
  const [rows, columns] = ["queries", "keys"].map((side) => {
    const [all, places] = united(matrix[side], twin[side], ({ name }) => name);
    for (const [i, theirs] of twin[side].entries()) {
      const ours = all[places[i]];
      const label = `${ours.label} in place of ${theirs.label.replace(/^(on|after) /, "")}`;
      if (identity(ours) !== identity(theirs)) all[places[i]] = { ...ours, label };
    }
    return [all, places];
  });
  const twinAttention = twin.attention[twin.key];
  return { ...subtracted(matrix, twin, rows, columns), of: "difference", twin_attention: twinAttention };
}

/** A token's classes and its own part count as one component, which lists them as its `parts`. */
export function withWholeTokens(matrix, tokens) {
  const [[queries, rows], [keys, columns]] = [matrix.queries, matrix.keys].map((side) => {
    const wholes = new Map();
    const places = side.map((component) => {
      const [, layer, word, position] = component.name.match(TOKEN_PART) ?? [];
      const name = word ? `${layer}:${word}@${position}` : component.name;
      const label = word && `${word} ${quote(tokens[position - (word === "after")])}`;
      if (!wholes.has(name))
        wholes.set(name, { i: wholes.size, ...(word ? { name, label, parts: [] } : component) });
      wholes.get(name).parts?.push(component);
      return wholes.get(name).i;
    });
    return [[...wholes.values()], places];
  });
  return { ...matrix, queries, keys, values: addTo(zeros(queries, keys), matrix.values, rows, columns, 1) };
}

/** The `top` terms by size, among the rows and columns that are `wanted`. */
export function pairs({ queries, keys, values, held_by: heldBy }, top, wanted) {
  const columns = [...keys.keys()].filter((j) => wanted(keys[j]));
  let found = [];
  let least = -1;
  for (const [i, query] of queries.entries()) {
    if (!wanted(query)) continue;
    for (const j of columns)
      if (Math.abs(values[i][j]) > least)
        found.push({ query, key: keys[j], value: values[i][j], by: heldBy[j] });
    found = bySize(found).slice(0, top);
    if (found.length === top) least = Math.abs(found.at(-1).value);
  }
  return found;
}

export function marginals({ queries, keys, values }) {
  return [
    bySize(queries.map((component, i) => ({ component, value: sum(values[i]) }))),
    bySize(keys.map((component, j) => ({ component, value: sum(values.map((line) => line[j])) }))),
  ];
}

/** How the terms' absolute sizes divide. A term counts under the first of error, sink and bias that it has. */
export function shares({ queries, keys, values, basis }) {
  const order = ["error", "sink", "bias", basis, "token_features"];
  const rank = ({ name }) => {
    const kind = kindOf(name);
    const { role, measured } = traitsOf(kind);
    return order.indexOf(role === "error" ? role : order.includes(kind) ? kind : measured ? order[4] : basis);
  };
  const [rows, columns] = [queries.map(rank), keys.map(rank)];
  const sizes = order.map(() => 0);
  for (const [i, first] of rows.entries())
    for (const [j, second] of columns.entries()) sizes[Math.min(first, second)] += Math.abs(values[i][j]);
  const shown = [...([...rows, ...columns].includes(4) ? [4] : []), 3, 2, 0, 1];
  return shown.map((i) => [order[i], sizes[i] / (sum(sizes) || 1)]);
}

/** The key's attention with one of its own terms taken out. */
export function attentionWithout({ scores, key, soft_cap: cap }, value) {
  const capped = (score) => (cap && score > -Infinity ? cap * Math.tanh(score / cap) : score);
  const lowered = capped(scores[key] - value);
  return 1 / sum(scores.map((score, other) => (other === key ? 1 : Math.exp(capped(score) - lowered))));
}

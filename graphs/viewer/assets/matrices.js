// Sums over term matrices. Python has said which components match, and what they are called.

import { traitsOf } from "./components.js";

export function sum(values) {
  return values.reduce((a, b) => a + b, 0);
}

export function bySize(terms) {
  return terms.sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
}

/** The first of each set of components with one value of `field`, and where those of each side stand. */
function united(sides, field) {
  const all = [];
  const known = new Map();
  const placeOf = (component) => {
    if (!known.has(component[field])) known.set(component[field], all.push(component) - 1);
    return known.get(component[field]);
  };
  return [all, sides.map((side) => side.map(placeOf))];
}

/** The weighted sum of the matrices, with the rows and the columns that match by `field` added up. */
function combined(matrices, weights, field) {
  const [[queries, rows], [keys, columns]] = ["queries", "keys"].map((side) =>
    united(
      matrices.map((matrix) => matrix[side]),
      field,
    ),
  );
  const values = queries.map(() => new Array(keys.length).fill(0));
  for (const [n, matrix] of matrices.entries())
    for (const [i, line] of matrix.values.entries())
      for (const [j, value] of line.entries()) values[rows[n][i]][columns[n][j]] += weights[n] * value;
  return {
    ...matrices[0],
    queries,
    keys,
    values,
    total: sum(matrices.map(({ total }, n) => weights[n] * total)),
  };
}

function withSides(matrix, change) {
  return { ...matrix, queries: change(matrix.queries), keys: change(matrix.keys) };
}

function capped(score, cap) {
  return cap ? cap * Math.tanh(score / cap) : score;
}

/** A key's terms less its rivals', as the softmax among those weighs them. The strongest comes first. */
export function contrast(matrix, rivals, versus) {
  const scores = rivals.map(({ key }) => capped(matrix.scores[key], matrix.soft_cap));
  const odds = scores.map((score) => Math.exp(score - scores[0]));
  const found = combined([matrix, ...rivals], [1, ...odds.map((own) => -own / sum(odds))], "identity");
  const ofRival = new Set(rivals.flatMap(({ keys }) => keys.map(({ identity }) => identity)));
  const holder = ({ identity }, j) =>
    j >= matrix.keys.length ? "rivals" : ofRival.has(identity) ? "both" : "key";
  return { ...found, held_by: found.keys.map(holder), versus };
}

export function difference(matrix, twin) {
  const theirs = new Set([...twin.queries, ...twin.keys].map(({ name }) => name));
  const worded = (component) => (theirs.has(component.name) && component.inDifference) || component;
  const ours = withSides(matrix, (side) => side.map(worded));
  return {
    ...combined([ours, twin], [1, -1], "name"),
    of: "difference",
    twin_attention: twin.attention[twin.key],
  };
}

/** A token's classes and its own part count as one component, which lists them as its `parts`. */
export function withWholeTokens(matrix) {
  const wholeOf = (component, _, side) => {
    const { direction } = component;
    return direction
      ? { ...direction, parts: side.filter((part) => part.direction === direction) }
      : component;
  };
  return combined([withSides(matrix, (side) => side.map(wholeOf))], [1], "name");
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
  const rank = ({ kind }) => {
    if (kind === "distance") return order.indexOf("bias");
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

/** The key's attention with one of its own terms taken out. `others` is the log-sum-exp of the other keys. */
export function attentionWithout({ scores, key, soft_cap: cap, others }, value) {
  const score = scores[key] - value;
  return 1 / (1 + Math.exp((others ?? -Infinity) - capped(score, cap)));
}

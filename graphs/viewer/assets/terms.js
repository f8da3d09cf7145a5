// Term matrices: those in the page, and with a live server any other. The sums are those of graphs/schema/terms.py.

import { kindOf, traitsOf } from "./kinds.js";
import { row, unpack, unpackColumns } from "./unpack.js";
import { unplaced } from "./words.js";

export class TermStore {
  constructor({ matrices, components }, graph, server) {
    Object.assign(this, { graph, server, components });
    this.stored = new Map(matrices.map((own) => [[own.head, own.query, own.key].join(), own]));
  }

  has(head, query, key) {
    return this.stored.has([head, query, key].join());
  }

  /** Null if the page lacks it and has no model to ask. */
  async get({ head, query, key, versus = null }) {
    if (this.has(head, query, key) && (versus === null || this.has(head, query, versus))) {
      const own = (position) =>
        read(this.stored.get([head, query, position].join()), (i) => this.components[i]);
      return versus === null ? own(key) : contrast(await own(key), await own(versus));
    }
    if (!this.server.live) return null;
    const answer = await this.server.ask("terms", { head, query, key, versus });
    this.graph.describe(await unpackColumns(answer.features));
    return read(answer.matrix, (component) => component);
  }
}

async function read(source, lookUp) {
  const [values, rows] = await Promise.all([unpack(source.values), unpack(source.rows)]);
  const side = (components) =>
    components.map(lookUp).map(([name, label, activation]) => ({ name, label, activation }));
  const [scores, attention, valueNorms, gradients] = [0, 1, 2, 3].map((i) => Array.from(row(rows, i)));
  return {
    ...source,
    queries: side(source.queries),
    keys: side(source.keys),
    values: source.queries.map((_, i) => Array.from(row(values, i))),
    scores,
    attention,
    valueNorms,
    gradients,
  };
}

function contrast(matrix, rival) {
  const identity = ({ name, label }) => unplaced(name) + (kindOf(name) === "token" ? label : "");
  const [ours, theirs] = [matrix, rival].map((own) => own.keys.map(identity));
  const keys = [...matrix.keys, ...rival.keys.filter((_, j) => !ours.includes(theirs[j]))];
  const places = keys.map(identity).map((own) => [ours.indexOf(own), theirs.indexOf(own)]);
  return {
    ...matrix,
    keys,
    values: matrix.values.map((own, i) => places.map(([a, b]) => (own[a] ?? 0) - (rival.values[i][b] ?? 0))),
    held_by: places.map(([a, b]) => (a < 0 ? "rivals" : b < 0 ? "key" : "both")),
    versus: rival.key,
    gap: matrix.scores[matrix.key] - matrix.scores[rival.key],
  };
}

export function sum(values) {
  return values.reduce((a, b) => a + b, 0);
}

export function bySize(terms) {
  return terms.sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
}

export function pairs({ queries, keys, values, held_by }) {
  const all = queries.flatMap((query, i) =>
    keys.map((key, j) => ({ query, key, value: values[i][j], by: held_by[j] })),
  );
  return bySize(all);
}

export function marginals({ queries, keys, values }) {
  return [
    bySize(queries.map((component, i) => ({ component, value: sum(values[i]) }))),
    bySize(keys.map((component, j) => ({ component, value: sum(values.map((own) => own[j])) }))),
  ];
}

const sortOf = (kind) => (traitsOf(kind).role === "error" ? "error" : kind);

/** How the terms' absolute sizes divide. A term counts under the first of these that it has. */
export function shares({ queries, keys, values }, basis) {
  const sizes = { [basis]: 0, bias: 0, error: 0, sink: 0 };
  const [rows, columns] = [queries, keys].map((side) => side.map(({ name }) => sortOf(kindOf(name))));
  const isMeasured = (kind) => traitsOf(kind).measured;
  if ([...rows, ...columns].some(isMeasured)) sizes.token_features = 0;
  for (const [i, first] of rows.entries()) {
    for (const [j, second] of columns.entries()) {
      const kind = ["error", "sink", "bias"].find((own) => own === first || own === second);
      const named = isMeasured(first) && isMeasured(second) ? "token_features" : basis;
      sizes[kind ?? named] += Math.abs(values[i][j]);
    }
  }
  const total = sum(Object.values(sizes)) || 1;
  return Object.entries(sizes).map(([kind, size]) => [kind, size / total]);
}

/** The key's attention with one of its own terms taken out. */
export function attentionWithout({ scores, key, soft_cap: cap }, value) {
  const capped = (score) => (cap && score > -Infinity ? cap * Math.tanh(score / cap) : score);
  const own = capped(scores[key] - value);
  return 1 / sum(scores.map((score, other) => (other === key ? 1 : Math.exp(capped(score) - own))));
}

// The graph's tables, and what can be read off them. Nodes and edges are rows.

import { componentsOf, traitsOf } from "./components.js";
import { row, unpackColumns } from "./unpack.js";
import { quote } from "./words.js";

export class Graph {
  static async of(source) {
    const tables = await Promise.all([source.nodes, source.edges, source.features].map(unpackColumns));
    return new Graph(source, ...tables);
  }

  constructor(source, nodes, edges, features) {
    const { info, basis, bySublayer, tokens, twinTokens, typed, explanation, summary, sweeps, levels } =
      source;
    Object.assign(this, { info, basis, bySublayer, tokens, twinTokens, typed, explanation, summary });
    Object.assign(this, { sweeps, levels, nodes, edges, hasTwin: twinTokens.length > 0 });
    Object.assign(this, {
      routers: source.routers,
      mostRivals: source.mostRivals,
      isOfTask: Boolean(source.task),
    });
    this.components = componentsOf(source.components);
    nodes.component = nodes.component.map((i) => this.components[i]);
    for (const field of ["name", "kind"]) nodes[field] = nodes.component.map((component) => component[field]);
    const { n_layers: layers, n_heads: heads } = info.provenance;
    this.layerOf = new Map();
    for (let layer = 0; layer < layers; layer++)
      for (let number = 0; number < heads; number++) this.layerOf.set(`${layer}.${number}`, layer);
    this.size = nodes.name.length;
    this.rowOf = new Map(nodes.name.map((name, i) => [name, i]));
    this.inputs = nodes.name.map(() => []);
    this.outputs = nodes.name.map(() => []);
    edges.source.forEach((source, edge) => {
      this.outputs[source].push(edge);
      this.inputs[edges.target[edge]].push(edge);
    });
    this.features = new Map();
    this.describe(features);
  }

  /** The positions, for a picture. A token that the twin changes shows both. */
  get axis() {
    const { tokens, twinTokens, typed } = this;
    const visible = (token) => token.trim() || "␣";
    const { token_ids: ids, provenance } = this.info;
    const isChanged = (position) => (provenance.counterfactual[position] ?? ids[position]) !== ids[position];
    const one = (position) =>
      visible(tokens[position]) + (isChanged(position) ? ` / ${visible(twinTokens[position])}` : "");
    const run = (first, last) =>
      typed[0]
        .slice(Math.max(provenance.first_position, first), last + 1)
        .join("")
        .slice(-200)
        .replace(/\s+/g, " ")
        .trim();
    return {
      first: 0,
      length: tokens.length,
      textOf: (first, last) =>
        first === last
          ? first < provenance.first_position
            ? "start"
            : one(first)
          : run(first, last).toWellFormed(),
      noteOf: (first, last) => (first === last ? `${first}` : `${first}–${last}`),
    };
  }

  /** The head, query and key whose score this graph explains, if it explains a score. */
  get score() {
    const { kind, block, index, position } = this.nodes;
    if (kind[0] !== "query") return null;
    return { head: `${block[0]}.${index[0]}`, query: position[0], key: position[1] };
  }

  /** Whether a token's direction is several components: its classes, or the tokens of a prompt and its twin. */
  get hasTokenParts() {
    const kind = this.info.provenance.token_features;
    return kind === "trained" || (kind !== "" && this.hasTwin);
  }

  /** The level of the stream that a head reads. */
  levelOf({ head }) {
    return this.layerOf.get(head) * (this.bySublayer ? 2 : 1);
  }

  describe(table) {
    for (const [i, name] of table.names.entries()) this.features.set(name, { table, i });
  }

  place(position) {
    return `${position} ${quote(this.tokens[position])}`;
  }

  headName(head) {
    const roles = this.info.provenance.head_roles[head];
    return roles ? `${head} (${roles.join(", ")})` : head;
  }

  /** The head, query and key of a node that is a head's write, or else null. */
  tripleOf(node) {
    const { block, index, position, key } = this.nodes;
    return key[node] < 0
      ? null
      : { head: `${block[node]}.${index[node]}`, query: position[node], key: key[node] };
  }

  isOutput(node) {
    return node < this.info.outputs.length;
  }

  /** Of its target's absolute input, signed. */
  share(edge) {
    return this.edges.weight[edge] / (this.nodes.incoming[this.edges.target[edge]] || 1);
  }

  /** Its share, as a path multiplies it: read by effect, it builds a target if it has that effect's sign. */
  pathFactor(edge) {
    const target = this.edges.target[edge];
    const isTurned = this.info.provenance.reading === "effect" && !this.isOutput(target);
    return this.share(edge) * (isTurned && this.nodes.value[target] < 0 ? -1 : 1);
  }

  /** Weights grow from layer to layer; this is in the target's units everywhere. */
  importance(edge) {
    if (this.info.provenance.reading === "effect") {
      const target = this.edges.target[edge];
      return this.edges.weight[edge] * (this.info.targets[target]?.probability ?? 1);
    }
    return this.share(edge) * Math.abs(this.nodes.effect[this.edges.target[edge]]);
  }

  between(sources, targets) {
    const wanted = new Set(sources);
    return targets.flatMap((target) =>
      this.inputs[target].filter((edge) => wanted.has(this.edges.source[edge])),
    );
  }

  /** The summed parts of some edges. Each head comes with the positions at which it loads most. */
  parts(chosen) {
    const { nodes, edges } = this;
    const total = (column) => chosen.reduce((sum, edge) => sum + column[edge], 0);
    const heads = new Map();
    for (const edge of chosen) {
      const [source, target] = [edges.source[edge], edges.target[edge]];
      const { role, sublayer } = traitsOf(nodes.kind[target]);
      if (role === "readout" || sublayer === "mlp") continue;
      row(edges.heads, edge).forEach((loading, number) => {
        if (nodes.key[target] >= 0 && number !== nodes.index[target]) return;
        const head = `${nodes.block[target]}.${number}`;
        const found = heads.get(head) ?? { head, loading: 0, most: -1 };
        found.loading += loading;
        if (Math.abs(loading) > found.most) {
          const look = { query: nodes.position[target], key: nodes.position[source] };
          Object.assign(found, { most: Math.abs(loading), ...look });
        }
        heads.set(head, found);
      });
    }
    const ranked = [...heads.values()].sort((a, b) => Math.abs(b.loading) - Math.abs(a.loading));
    return {
      weight: total(edges.weight),
      residual: total(edges.residual),
      mlp: total(edges.mlp),
      heads: ranked,
    };
  }
}

// Where term matrices come from: the page, and with a live server the model.

import { componentsOf } from "./components.js";
import { contrast, difference, withWholeTokens } from "./matrices.js";
import { row, unpack, unpackColumns } from "./unpack.js";

const MOST_FETCHED = 40;

export class TermStore {
  constructor({ matrices }, graph, server) {
    Object.assign(this, { graph, server, fetched: new Map() });
    this.stored = new Map(matrices.map((matrix) => [this.keyOf(matrix), matrix]));
    this.looks = matrices.filter(({ basis, of }) => basis === graph.basis && of === "prompt");
  }

  keyOf({ head, query, key, basis = this.graph.basis, of = "prompt", versus = null }) {
    return [head, query, key, basis, of, versus].join();
  }

  /** Whether the page has those terms, or a model to ask for them. */
  canGet({ head, query, key, basis }) {
    return this.server.live || this.stored.has(this.keyOf({ head, query, key, basis }));
  }

  /** The terms behind the reason that the overview and the answer give for a look. */
  reasonOf({ head, query, key }) {
    const tested = this.graph.explanation.why?.heads.find((look) => look.head === head);
    const look = { head, query, key, isSplit: false };
    if (!tested) return { ...look, versus: "strongest" };
    const basis = [tested.basis, "sources"].find((basis) => basis && this.canGet({ ...look, basis }));
    return { ...look, basis, of: "prompt", versus: "leading" };
  }

  /** The most important look of a head from one position that can be shown. Its key is null if it is not known. */
  lookOf(head, query) {
    const stored = this.looks.find((look) => look.head === head && look.query === query);
    if (stored) return { head, query, key: stored.key };
    return this.server.live && query > 0 ? { head, query, key: null } : null;
  }

  /** The keys that `versus` names, strongest first. `leading` are those that the answer's reasons are against. */
  rivals(matrix, versus) {
    const others = rivalsOf(matrix).filter((key) => key > 0);
    const named = {
      rest: others,
      leading: others.slice(0, this.graph.mostRivals),
      strongest: others.slice(0, 1),
    };
    return versus === null ? [] : (named[versus] ?? [versus]);
  }

  holds({ head, query, basis }, keys) {
    return keys.every((key) => this.stored.has(this.keyOf({ head, query, key, basis })));
  }

  /** What a wish for `versus` comes to, given the keys that there are and the terms that can be had. */
  nearest(matrix, versus) {
    if (typeof versus !== "string") return versus;
    const all = this.rivals(matrix, "rest");
    const keys = this.rivals(matrix, versus);
    if (!keys.length) return null;
    if (versus === "strongest") return this.canGet({ ...matrix, key: keys[0] }) ? keys[0] : null;
    if (this.holds(matrix, [matrix.key, ...keys])) return keys.length === all.length ? "rest" : "leading";
    return this.server.live ? "rest" : this.nearest(matrix, "strongest");
  }

  /**
   * By default they are the terms that `qktrace qk` lists by default. Only stored matrices are combined here,
   * since the model may split two that are asked for apart in different ways.
   */
  async get({ head, query, key, versus: wish = null, basis = this.graph.basis, of, isSplit = true }) {
    const asked = { head, query, basis, of: of ?? (this.graph.hasTwin ? "difference" : "prompt") };
    asked.key = key ?? (await this.strongestKey(asked));
    const terms = await (this.holds(asked, [asked.key]) ? this.one(asked, isSplit) : this.read(asked));
    const versus = this.nearest(terms, wish);
    const keys = this.rivals(terms, versus);
    if (!this.holds(asked, [asked.key, ...keys])) return this.read({ ...asked, versus });
    const rivals = await Promise.all(keys.map((key) => this.one({ ...asked, key }, isSplit)));
    return { ...(keys.length ? contrast(terms, rivals, versus) : terms), isSplit };
  }

  async strongestKey(asked) {
    const { attention, valueNorms } = await this.read({ ...asked, key: asked.query, of: "prompt" });
    const weights = attention.map((weight, key) => (key ? weight * valueNorms[key] : -1));
    return weights.indexOf(Math.max(...weights));
  }

  async one(asked, isSplit) {
    const terms = async (of) => this.merged(await this.read({ ...asked, of }), isSplit);
    return asked.of === "difference"
      ? difference(await terms("prompt"), await terms("twin"))
      : terms(asked.of);
  }

  merged(matrix, isSplit) {
    return isSplit || !this.graph.hasTokenParts ? matrix : withWholeTokens(matrix);
  }

  async read(asked) {
    const key = this.keyOf(asked);
    if (this.stored.has(key)) return unpacked(this.stored.get(key), this.graph.components);
    if (!this.fetched.has(key)) {
      const { matrix, components, features } = await this.server.ask("terms", asked);
      this.graph.describe(await unpackColumns(features));
      if (this.fetched.size >= MOST_FETCHED) this.fetched.delete(this.fetched.keys().next().value);
      this.fetched.set(
        key,
        await unpacked({ ...matrix, basis: asked.basis, of: asked.of }, componentsOf(components)),
      );
    }
    return this.fetched.get(key);
  }
}

/** The other keys that the query sees, by their scores, with the sink last. */
export function rivalsOf({ scores, key }) {
  const others = [...scores.keys()].filter((other) => other !== key && scores[other] > -Infinity);
  return others.sort((a, b) => (a === 0) - (b === 0) || scores[b] - scores[a]);
}

export function rivalsInWords(graph, versus) {
  const sets = { rest: "the other keys", leading: `the ${graph.mostRivals} strongest other keys` };
  return sets[versus] ?? graph.place(versus);
}

async function unpacked(source, components) {
  const [values, rows] = await Promise.all([unpack(source.values), unpack(source.rows)]);
  const side = (places) => places.map((i) => components[i]);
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

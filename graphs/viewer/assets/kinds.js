// The kinds of node, as the page's document lists them from graphs/schema/kinds.py.

import { unplaced } from "./words.js";

const kinds = new Map();
const known = new Map();

export function learnKinds(table) {
  for (const [word, traits] of Object.entries(table)) {
    const pattern = new RegExp(`^${unplaced(traits.template).replace(/\{\w+\}/g, "\\d+")}$`);
    kinds.set(word, { ...traits, pattern });
  }
}

/** A kind's `role`, and the `sublayer` that writes it. A supernode has neither. */
export function traitsOf(kind) {
  return kinds.get(kind) ?? {};
}

export function kindOf(name) {
  const bare = unplaced(name);
  if (!known.has(bare)) {
    const isLater = /^L[1-9]\d*:position$/.test(bare); // in layer 0 it is the embedding
    known.set(
      bare,
      isLater ? "position_feature" : [...kinds].find(([, { pattern }]) => pattern.test(bare))?.[0],
    );
  }
  return known.get(bare);
}

/** True for a component whose label says something: no error, bias, sink, rest or skip term. */
export function isNamed(name) {
  const kind = kindOf(name);
  return ["embedding", "unit"].includes(traitsOf(kind).role) && !["attn_rest", "skip"].includes(kind);
}

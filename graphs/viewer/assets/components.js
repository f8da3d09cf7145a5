// Components, as records with their words from graphs/viewer/components.py, and their kinds.

const kinds = new Map();

export function learnKinds(table) {
  for (const [kind, traits] of Object.entries(table)) kinds.set(kind, traits);
}

/** A kind's `role`, the `sublayer` that writes it, and what its label tells. A supernode has none of these. */
export function traitsOf(kind) {
  return kinds.get(kind) ?? {};
}

/** True for a component whose label says something: no error, bias, sink, rest or skip term. */
export function isNamed({ kind }) {
  return traitsOf(kind).isTelling === true;
}

/** The records of a table. The rows that one refers to come before it. */
export function componentsOf(columns) {
  const records = [];
  for (const i of (columns.name ?? []).keys()) {
    const record = Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, column[i]]));
    records.push({
      ...record,
      direction: records[record.direction],
      inDifference: records[record.inDifference],
    });
  }
  return records;
}

// Which nodes and edges are drawn. An item is a node or a supernode, and a link is all edges between two items.

import { fitting } from "./layout.js";
import { markOf } from "./node_marks.js";
import { chance, quote } from "./words.js";

const MOST_BRIDGED = 150; // items
const CONNECTING = 0.03; // the share of its target's input from which an edge shows where a node leads
const EDGES_A_NODE = { features: 1.3, writes: 1 };

/** What the page opens on: as much of the summary as can be read in the room that there is. */
export function opening(graph, annotations, settings) {
  const { order, shown, story } = graph.summary;
  const first = [order[0], ...rowsNamed(graph, annotations.pinned)];
  const count = (rows) => collectItems(graph, annotations, [...first, ...rows]).size;
  const candidates = [...collectItems(graph, annotations, [...first, ...order.slice(0, shown)]).values()];
  const amounts = { kept: count([]), needed: count(order.slice(0, story)) };
  const { style, taken } = fitting(candidates, { ...settings, ...amounts });
  const rows = taken.flatMap((item) => item.rows);
  return {
    style,
    order: [...new Set([...rows, ...order])],
    nodeCount: rows.length,
    edgeCount: Math.ceil(EDGES_A_NODE[graph.basis] * taken.length),
  };
}

function rowsNamed(graph, names) {
  return [...names].flatMap((name) => graph.rowOf.get(name) ?? []);
}

export function buildView(graph, annotations, { order, nodeCount, edgeCount, revealed, isOpening }) {
  const wanted = rowsNamed(graph, [...annotations.pinned, ...revealed]);
  const items = collectItems(graph, annotations, [...order.slice(0, nodeCount), ...wanted]);
  const owner = new Array(graph.size).fill(null);
  for (const item of items.values()) for (const row of item.rows) owner[row] = item;

  const all = collectLinks(graph, owner);
  const find = (ends) =>
    (ends && all.get(owner[ends[0]]?.index * graph.size + owner[ends[1]]?.index)) || null;
  const threads = graph.summary.threads.map((thread) => ({
    ...thread,
    link: find(thread.edge),
    pair: thread.pair?.some((row) => owner[row]) ? thread.pair.map((row) => owner[row]) : null,
    origin: find(thread.origin),
  }));
  const ranked = [...all.values()].sort((a, b) => Math.abs(b.importance) - Math.abs(a.importance));
  const story = threads.flatMap((thread) => [thread.link, thread.origin]).filter(Boolean);
  const strong = ranked.filter((link) => link.share >= CONNECTING).reverse();
  const best = ["source", "target"].flatMap((end) => [
    ...new Map(strong.map((link) => [link[end], link])).values(),
  ]);
  const first =
    items.size <= MOST_BRIDGED ? [...story, ...ranked.filter((link) => best.includes(link))] : story;
  // Until the user chooses a number of edges, no node is left without the link that it leads on by.
  const onward = isOpening
    ? first.filter((link) => strong.findLast(({ source }) => source === link.source) === link)
    : [];
  const links = [...new Set([...[...new Set([...first, ...ranked])].slice(0, edgeCount), ...onward])];
  const bridges = items.size <= MOST_BRIDGED ? findBridges(graph, owner, items, strong) : [];
  return { items, owner, links, bridges, threads, linkCount: ranked.length };
}

function collectItems(graph, annotations, rows) {
  const { nodes, summary, info } = graph;
  const groupOf = new Map(
    [...annotations.supernodes].flatMap(([name, members]) => members.map((member) => [member, name])),
  );
  const [queries, keys] = [0, 1].map((side) => new Set(summary.threads.map(({ pair }) => pair?.[side])));
  const items = new Map();
  for (const name of new Set(rows.map((row) => groupOf.get(nodes.name[row]) ?? nodes.name[row]))) {
    const members = annotations.members(name).map((member) => graph.rowOf.get(member));
    const chief = members.reduce((a, b) => (Math.abs(nodes.effect[b]) > Math.abs(nodes.effect[a]) ? b : a));
    const isGroup = annotations.supernodes.has(name);
    const kind = isGroup ? "supernode" : nodes.kind[chief];
    const given = isGroup ? name : annotations.labels.get(name);
    const { isAutomatic } = nodes.component[chief];
    const target = kind === "logit" && !graph.hasTwin && info.targets[chief];
    const after = isGroup ? ` (${members.length})` : target ? ` ${chance(target.probability)}` : "";
    const less = kind === "logit" && info.against ? ` less ${quote(info.against.token)}` : "";
    const has = (side) => members.some((row) => side.has(row));
    items.set(name, {
      name,
      index: items.size,
      rows: members,
      mark: markOf(kind, info.provenance.sublayers),
      words: (given ?? nodes.caption[chief]) + after + less,
      wholeWords: (given ?? nodes.wholeCaption[chief]) + after + less,
      isAutomatic: isAutomatic && !given,
      isLogit: kind === "logit",
      tag: (has(queries) ? "Q" : "") + (has(keys) ? "K" : ""),
      level: nodes.level[chief],
      position: nodes.position[chief],
      pinned: annotations.isPinned(name),
    });
  }
  return items;
}

function collectLinks(graph, owner) {
  const links = new Map();
  graph.edges.source.forEach((row, edge) => {
    const [source, target] = [owner[row], owner[graph.edges.target[edge]]];
    if (source === null || target === null || source === target) return;
    const key = source.index * graph.size + target.index;
    if (!links.has(key)) links.set(key, { source, target, edges: [], weight: 0, importance: 0, share: 0 });
    const link = links.get(key);
    link.edges.push(edge);
    link.weight += graph.edges.weight[edge];
    link.importance += graph.importance(edge);
    link.share = Math.max(link.share, Math.abs(graph.share(edge)));
  });
  return links;
}

/** For an item that no strong link leaves or reaches: its strongest path through nodes that are not drawn. */
function findBridges(graph, owner, items, strong) {
  const bridges = new Map();
  for (const [near, far, edgesOf] of [
    ["source", "target", graph.outputs],
    ["target", "source", graph.inputs],
  ]) {
    const known = new Map();
    const strongest = (row) => {
      if (known.has(row)) return known.get(row);
      let best = { strength: 0 };
      for (const edge of edgesOf[row]) {
        const next = graph.edges[far][edge];
        const rest = owner[next] ? { strength: 1, end: owner[next], hidden: [] } : strongest(next);
        const strength = graph.pathFactor(edge) * rest.strength;
        if (Math.abs(strength) > Math.abs(best.strength)) {
          best = { strength, end: rest.end, hidden: owner[next] ? [] : [next, ...rest.hidden] };
        }
      }
      return known.set(row, best).get(row);
    };
    const connected = new Set([...strong, ...bridges.values()].map((link) => link[near]));
    // A head's label says where its input comes from.
    const isTold = (item) => near === "target" && graph.tripleOf(item.rows[0]) !== null;
    for (const item of [...items.values()].filter((other) => !connected.has(other) && !isTold(other))) {
      const { strength, end, hidden } = strongest(item.rows[0]);
      if (!hidden?.length || end === item) continue;
      const bridge = { [near]: item, [far]: end, weight: strength, hidden };
      bridges.set(`${bridge.source.index} ${bridge.target.index}`, bridge);
    }
  }
  return [...bridges.values()];
}

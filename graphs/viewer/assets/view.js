// Which nodes and edges are drawn. An item is a node or a supernode, and a link is all edges between two items.

const MOST_BRIDGED = 150; // items
const CONNECTING = 0.03; // the share of its target's input from which an edge shows where a node leads

export function buildView(graph, work, { nodeCount, edgeCount, revealed }) {
  const wanted = [...work.pinned, ...revealed].flatMap((name) => graph.rowOf.get(name) ?? []);
  const items = collectItems(graph, work, [...graph.summary.order.slice(0, nodeCount), ...wanted]);
  const owner = new Array(graph.size).fill(null);
  for (const item of items.values()) for (const row of item.rows) owner[row] = item;

  const all = collectLinks(graph, owner);
  const find = (ends) =>
    (ends && all.get(owner[ends[0]]?.index * graph.size + owner[ends[1]]?.index)) || null;
  const threads = graph.summary.threads.map((own) => ({
    ...own,
    link: find(own.edge),
    pair: own.pair?.every((row) => owner[row]) ? own.pair.map((row) => owner[row]) : null,
    origin: find(own.origin),
  }));
  const ranked = [...all.values()].sort((a, b) => Math.abs(b.importance) - Math.abs(a.importance));
  const story = threads.flatMap((own) => [own.link, own.origin]).filter(Boolean);
  const strong = ranked.filter((link) => link.share >= CONNECTING).reverse();
  const best = ["source", "target"].flatMap((end) => [
    ...new Map(strong.map((link) => [link[end], link])).values(),
  ]);
  const first =
    items.size <= MOST_BRIDGED ? [...story, ...ranked.filter((link) => best.includes(link))] : story;
  const links = [...new Set([...first, ...ranked])].slice(0, edgeCount);
  const bridges = items.size <= MOST_BRIDGED ? findBridges(graph, owner, items, strong) : [];
  return { items, owner, links, bridges, threads, linkCount: ranked.length };
}

function collectItems(graph, work, rows) {
  const { nodes } = graph;
  const groupOf = new Map(
    [...work.supernodes].flatMap(([name, members]) => members.map((own) => [own, name])),
  );
  const items = new Map();
  for (const name of new Set(rows.map((row) => groupOf.get(nodes.name[row]) ?? nodes.name[row]))) {
    const own = work.members(name).map((member) => graph.rowOf.get(member));
    const chief = own.reduce((a, b) => (Math.abs(nodes.effect[b]) > Math.abs(nodes.effect[a]) ? b : a));
    const isGroup = work.supernodes.has(name);
    items.set(name, {
      name,
      index: items.size,
      rows: own,
      kind: isGroup ? "supernode" : nodes.kind[chief],
      label: isGroup ? name : (work.labels.get(name) ?? nodes.label[chief]),
      level: nodes.level[chief],
      position: nodes.position[chief],
      pinned: work.isPinned(name),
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
    for (const item of [...items.values()].filter((own) => !connected.has(own))) {
      const { strength, end, hidden } = strongest(item.rows[0]);
      if (!hidden?.length || end === item) continue;
      const bridge = { [near]: item, [far]: end, weight: strength, hidden };
      bridges.set(`${bridge.source.index} ${bridge.target.index}`, bridge);
    }
  }
  return [...bridges.values()];
}

// Pins, supernodes, labels and notes: the file's, under the changes that this browser has made.
// Changes are kept entry by entry, so other tabs, a newer file and a pruned copy lose nothing of one another's.

import { Drafts } from "./drafts.js";
import { joined } from "./joining.js";
import { explained, Refusal } from "./server.js";

const FORMAT = "qktrace-annotations";
const TABLES = ["pinned", "labels", "notes", "supernodes"]; // the last says which supernode a node is in
const DELAY = 300; // milliseconds, in which more typing joins one save
const POLL = 2000; // milliseconds between looks at the file
const LOST_NODES = "A supernode is not saved whole, because the file has been pruned: reload the page";

function tablesOf({ pinned, labels, notes, supernodes }) {
  return {
    pinned: new Map(pinned.map((name) => [name, true])),
    labels: new Map(Object.entries(labels)),
    notes: new Map(Object.entries(notes)),
    supernodes: new Map(
      Object.entries(supernodes).flatMap(([name, nodes]) => nodes.map((node) => [node, name])),
    ),
  };
}

/** From [node, supernode] pairs to [supernode, nodes]. */
function byGroup(owners) {
  const groups = [...Map.groupBy(owners, ([, name]) => name)];
  return groups.map(([name, pairs]) => [name, pairs.map(([node]) => node)]);
}

function entryOf([table, name]) {
  return `${table} ${name}`;
}

export class Annotations {
  /** `report` is told how safe the work is, and `changed` is called when it has changed elsewhere. */
  constructor({ work: annotations, identity, file }, graph, server, report, changed) {
    Object.assign(this, {
      file: annotations,
      graph,
      server,
      report,
      changed,
      queue: Promise.resolve(),
      failed: false,
    });
    this.drafts = new Drafts(`${FORMAT}:${identity}:${file}`, !server.served);
    this.refresh();
  }

  /** Takes up what earlier pages left unsaved, and begins to follow what other tabs and commands do. */
  start() {
    this.drafts.adopt(`${FORMAT}:${this.file.graph}`, (changes) => this.apply(changes));
    this.save();
    addEventListener("storage", ({ key }) => {
      if (key?.startsWith(this.drafts.prefix)) this.catchUp();
    });
    addEventListener("focus", () => this.catchUp());
    if (this.server.served) setInterval(() => document.hidden || this.catchUp(), POLL);
    addEventListener("beforeunload", (event) => {
      if (this.drafts.changes.length && (this.failed || !this.drafts.areKept)) event.preventDefault();
    });
  }

  refresh() {
    this.tables = tablesOf(this.file);
    for (const [table, name, value, ...before] of this.drafts.read()) {
      const result = joined(table, before, value, this.current(table, name));
      if (result === null) this.tables[table].delete(name);
      else this.tables[table].set(name, result);
    }
    const present = [...this.tables.supernodes].filter(([node]) => this.graph.rowOf.has(node));
    this.supernodes = new Map(byGroup(present));
    Object.assign(this, {
      pinned: new Set(this.tables.pinned.keys()),
      labels: this.tables.labels,
      notes: this.tables.notes,
    });
  }

  current(table, name) {
    return this.tables[table].get(name) ?? null;
  }

  /** A change with no values to replace takes the place of whatever is there. */
  apply(changes) {
    this.refresh();
    const file = tablesOf(this.file);
    const drafts = new Map(this.drafts.changes.map((change) => [entryOf(change), change]));
    for (const change of changes) {
      const [table, name, value, ...before] = change;
      const now = this.current(table, name);
      const result = joined(table, before.length ? before : [now], value || null, now);
      const earlier = this.server.served ? [] : (drafts.get(entryOf(change))?.slice(3) ?? []);
      drafts.set(entryOf(change), [
        table,
        name,
        result,
        ...new Set([...earlier, file[table].get(name) ?? null]),
      ]);
    }
    this.drafts.write([...drafts.values()]);
    this.refresh();
  }

  set(changes) {
    this.apply(changes);
    this.save();
  }

  /** The document to download. A later change replaces its values, should they be put in the file. */
  download() {
    this.refresh();
    const file = tablesOf(this.file);
    const before = TABLES.map((table) => new Map([...file[table]].map(([name, value]) => [name, [value]])));
    for (const [table, name, , ...earlier] of this.drafts.changes) {
      const seen = new Set([...earlier, file[table].get(name) ?? null]);
      before[TABLES.indexOf(table)].set(name, [...seen]);
    }
    if (!this.server.served)
      this.drafts.write(
        this.drafts.changes.map(([table, name]) => {
          const now = this.current(table, name);
          return [table, name, now, ...new Set([...before[TABLES.indexOf(table)].get(name), now])];
        }),
      );
    return {
      ...this.file,
      pinned: [...this.pinned],
      labels: Object.fromEntries(this.labels),
      notes: Object.fromEntries(this.notes),
      supernodes: Object.fromEntries(byGroup(this.tables.supernodes)),
      before: Object.fromEntries(TABLES.map((table, i) => [table, Object.fromEntries(before[i])])),
    };
  }

  /** Adds a download's entries to these. Where a text differs, both are kept. */
  load(annotations) {
    if (annotations?.format !== FORMAT || annotations.format_version !== 1)
      throw new Refusal("That file holds no annotations.");
    if (annotations.graph !== this.file.graph) throw new Refusal("Those annotations are of another graph.");
    const tables = tablesOf(annotations);
    this.set(TABLES.flatMap((table) => [...tables[table]].map((entry) => [table, ...entry, null])));
  }

  members(name) {
    return this.supernodes.get(name) ?? [name];
  }

  isPinned(name) {
    return this.members(name).some((member) => this.pinned.has(member));
  }

  pin(name, isPinned) {
    this.set(this.members(name).map((member) => ["pinned", member, isPinned]));
  }

  /** `shown` is what the field had before this keystroke, which another tab may have changed since. */
  write(table, name, text, shown) {
    this.set([[table, name, text.toWellFormed(), shown.toWellFormed() || null]]);
  }

  /** Supernodes among `names` are merged in, and so are their notes. An existing `name` gains the nodes. */
  group(name, names) {
    if (!name || /^(L\d+|logit|query|key|direction|metric):\S+$|\p{C}|(?! )\p{Z}/u.test(name)) {
      throw new Refusal("A supernode needs a printable name that is no node's.");
    }
    const merged = names.filter((other) => other !== name && this.supernodes.has(other));
    const note = [name, ...merged].flatMap((group) => this.notes.get(group) ?? []).join("\n");
    this.set([
      ...names.flatMap((part) => this.members(part)).map((member) => ["supernodes", member, name]),
      ...merged.map((group) => ["notes", group, null, this.current("notes", group)]),
      ["notes", name, note, this.current("notes", name)],
    ]);
  }

  /** Takes a node out of its supernode, or all of a supernode's. Its note stays, for its name's next use. */
  ungroup(name) {
    this.set(this.members(name).map((member) => ["supernodes", member, null]));
  }

  save() {
    const { changes, areKept } = this.drafts;
    if (!changes.length) return;
    if (!this.server.served) {
      this.report(areKept ? "Saved in this browser" : "Not saved: download the annotations", !areKept);
      return;
    }
    this.isSaving = true;
    this.report("Saving…", false);
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      this.timer = null;
      this.catchUp();
    }, DELAY);
  }

  /** One exchange with the server at a time, so that no answer is older than the one before it. */
  catchUp() {
    if (this.isQueued || this.timer) return;
    this.isQueued = true;
    this.queue = this.queue.then(async () => {
      this.isQueued = false;
      if (this.server.served) await (this.drafts.changes.length ? this.send() : this.look());
      const shown = JSON.stringify(TABLES.map((table) => [...this.tables[table]]));
      this.refresh();
      if (shown !== JSON.stringify(TABLES.map((table) => [...this.tables[table]]))) this.changed();
    });
  }

  async look() {
    let state;
    try {
      state = await this.server.state();
    } catch (error) {
      this.failed = true;
      this.report(explained(error), true);
      return;
    }
    this.file = state.work;
    const { sweeps, info } = this.graph;
    const isBehind = state.sweeps > sweeps.length || `${state.revisions}` !== `${info.provenance.revisions}`;
    if (this.drafts.changes.length || this.hasLostNodes) return;
    if (state.unsaved_sweeps) this.report("A sweep is not saved: the file cannot be written", true);
    else if (isBehind)
      this.report("Saved in the file, which has new sweeps or nodes: reload to see them", false);
    else if (this.failed || this.isSaving) this.report("Saved in the file", false);
    this.isSaving = false;
    this.failed = state.unsaved_sweeps > 0;
  }

  async send() {
    const sent = new Map(this.drafts.changes.map((change) => [entryOf(change), change]));
    const byTable = (part) =>
      Object.fromEntries(
        TABLES.map((table) => [
          table,
          Object.fromEntries(
            [...sent.values()]
              .filter((change) => change[0] === table)
              .map((change) => [change[1], part(change)]),
          ),
        ]),
      );
    const body = { ...byTable((change) => change[2]), before: byTable((change) => change.slice(3)) };
    try {
      this.file = await this.server.ask("annotations", body, "PATCH");
    } catch (error) {
      this.failed = true;
      this.report(`Not saved, so download the annotations. ${explained(error)}`, true);
      return;
    }
    // What was typed meanwhile now replaces what was sent.
    const rebased = (change) =>
      sent.has(entryOf(change)) ? [...change.slice(0, 3), sent.get(entryOf(change))[2]] : change;
    this.drafts.write(
      this.drafts.changes.filter((change) => sent.get(entryOf(change)) !== change).map(rebased),
    );
    this.failed = false;
    const grouped = tablesOf(this.file).supernodes;
    const isLeftOut = ([table, node, name]) => table === "supernodes" && name && !grouped.has(node);
    this.hasLostNodes ||= [...sent.values()].some(isLeftOut);
    if (this.hasLostNodes) this.report(LOST_NODES, true);
    else if (!this.drafts.changes.length) this.report("Saved in the file", false);
  }
}

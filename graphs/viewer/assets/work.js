// Pins, supernodes, labels and notes: the file's, under the changes that this browser has made.
// Changes are kept entry by entry, so other tabs, a newer file and a pruned copy lose nothing of one another's.

const FORMAT = "qktrace-annotations";
const TABLES = ["pinned", "labels", "notes", "supernodes"]; // the last says which supernode a node is in
const DELAY = 300; // milliseconds, in which more typing joins one save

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

export class Work {
  /** `report` is told how safe the work is, and `changed` is called when it has changed elsewhere. */
  constructor({ work }, graph, server, report, changed) {
    Object.assign(this, { file: work, graph, server, report, changed, queue: Promise.resolve() });
    Object.assign(this, { key: `${FORMAT}:${work.graph}`, changes: [], hasStorage: true, failed: false });
    this.refresh();
    addEventListener("storage", (event) => {
      if (event.key !== this.key) return;
      // A served tab forgets its changes once they are in the file, which this tab has not read again.
      if (this.server.served) this.file = this.document();
      this.refresh();
      changed();
    });
    addEventListener("beforeunload", (event) => {
      if (this.changes.length && (this.failed || !this.hasStorage)) event.preventDefault();
    });
  }

  /** A change is [table, name, value, the file's value when it was made]. Null is no value. */
  refresh(rewrite = null) {
    this.withStorage(() => {
      this.changes = JSON.parse(localStorage.getItem(this.key) ?? "[]");
    });
    if (rewrite) {
      this.changes = rewrite(this.changes);
      this.withStorage(() => localStorage.setItem(this.key, JSON.stringify(this.changes)));
    }
    this.tables = tablesOf(this.file);
    for (const [table, name, value, before] of this.changes) {
      const now = this.tables[table].get(name) ?? null;
      const isOvertaken = now !== before && now !== null && now !== value;
      const joined = table === "notes" && value && !now?.includes(value) ? `${now}\n${value}` : now;
      const result = isOvertaken && !this.server.served ? joined : value;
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

  withStorage(action) {
    try {
      if (this.hasStorage) action();
    } catch {
      this.hasStorage = false; // it is forbidden to this page, or full
    }
  }

  /** Entries are [table, name, value]. */
  set(entries) {
    const file = tablesOf(this.file);
    const made = entries.map(([table, name, value]) => [
      table,
      name,
      value || null,
      file[table].get(name) ?? null,
    ]);
    this.refresh((old) => [
      ...new Map([...old, ...made].map((own) => [`${own[0]} ${own[1]}`, own])).values(),
    ]);
    this.save();
  }

  document() {
    const [labels, notes] = [this.labels, this.notes].map((own) => Object.fromEntries(own));
    const supernodes = Object.fromEntries(byGroup(this.tables.supernodes));
    return { ...this.file, pinned: [...this.pinned], labels, notes, supernodes };
  }

  /** Adds a download's entries to these. */
  load(work) {
    if (work?.format !== FORMAT || work.format_version !== 1)
      throw new Error("That file holds no annotations.");
    if (work.graph !== this.file.graph) throw new Error("Those annotations are of another graph.");
    const tables = tablesOf(work);
    this.set(TABLES.flatMap((table) => [...tables[table]].map((entry) => [table, ...entry])));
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

  write(table, name, text) {
    this.set([[table, name, text.toWellFormed()]]);
  }

  /** Supernodes among `names` are merged in, and so are their notes. An existing `name` gains the nodes. */
  group(name, names) {
    if (!name || /^(L\d+|logit|query|key|direction):\S+$|\p{C}|(?! )\p{Z}/u.test(name)) {
      throw new Error("A supernode needs a printable name that is no node's.");
    }
    const merged = names.filter((own) => own !== name && this.supernodes.has(own));
    const note = [name, ...merged].flatMap((own) => this.notes.get(own) ?? []).join("\n");
    this.set([
      ...names.flatMap((own) => this.members(own)).map((member) => ["supernodes", member, name]),
      ...merged.map((own) => ["notes", own, null]),
      ["notes", name, note],
    ]);
  }

  /** Takes a node out of its supernode, or all of a supernode's. Its note stays, for its name's next use. */
  ungroup(name) {
    this.set(this.members(name).map((member) => ["supernodes", member, null]));
  }

  save() {
    if (!this.changes.length) return;
    if (!this.server.served) {
      this.report(
        this.hasStorage ? "Saved in this browser" : "Not saved: download the annotations",
        !this.hasStorage,
      );
      return;
    }
    this.report("Saving…", false);
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      this.queue = this.queue.then(() => this.send());
    }, DELAY);
  }

  async send() {
    const sent = this.changes;
    const entries = (table) => sent.filter((own) => own[0] === table).map((own) => own.slice(1, 3));
    const body = Object.fromEntries(TABLES.map((table) => [table, Object.fromEntries(entries(table))]));
    try {
      this.file = await this.server.ask("annotations", body, "PATCH");
    } catch (error) {
      this.failed = true;
      this.report(`Not saved, so download the annotations: ${error.message}`, true);
      return;
    }
    const saved = new Set(sent.map((own) => JSON.stringify(own)));
    this.refresh((changes) => changes.filter((own) => !saved.has(JSON.stringify(own))));
    this.failed = false;
    if (!this.changes.length) this.report("Saved in the file", false);
    this.changed();
  }
}

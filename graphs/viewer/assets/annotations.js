// Pins, supernodes, labels and notes: the file's, with this browser's edits laid over them.

import { byTable, ServerStore, TABLES, tablesOf } from "./edit_stores.js";
import { Refusal } from "./server.js";

const FORMAT = "qktrace-annotations";

/** What the user sees and does. `changed` is called when another tab or a command has changed something. */
export class Annotations {
  constructor(store, graph, changed) {
    this.graph = graph;
    this.store = store;
    this.store.onchange = () => {
      const [texts, groups] = this.summaries();
      this.refresh();
      const [newTexts, newGroups] = this.summaries();
      if (texts !== newTexts || groups !== newGroups) changed({ onlyTexts: groups === newGroups });
    };
    this.refresh();
  }

  summaries() {
    const { pinned, labels, notes, supernodes } = this.tables;
    return [JSON.stringify([[...labels], [...notes]]), JSON.stringify([[...pinned], [...supernodes]])];
  }

  refresh() {
    this.tables = tablesOf(this.store.file);
    for (const { table, name, value } of this.store.edits) {
      if (value === null) this.tables[table].delete(name);
      else this.tables[table].set(name, value);
    }
    this.pinned = new Set(this.tables.pinned.keys());
    this.labels = this.tables.labels;
    this.notes = this.tables.notes;
    this.supernodes = byGroup([...this.tables.supernodes].filter(([node]) => this.graph.rowOf.has(node)));
  }

  current(table, name) {
    return this.tables[table].get(name) ?? null;
  }

  /** Each change is [table, name, value]. One to an entry that has an edit continues that edit. */
  set(changes) {
    this.store.update((edits) => {
      for (const [table, name, value] of changes) {
        const edit = edits.findLast((own) => own.table === table && own.name === name);
        if (edit) Object.assign(edit, { value: value || null, downloadedFrom: null });
        else edits.push({ table, name, value: value || null, before: [this.current(table, name)] });
      }
    });
    this.refresh();
  }

  /** A name that is neither a node nor a supernode, such as one that was renamed elsewhere, has none. */
  members(name) {
    return this.supernodes.get(name) ?? (this.graph.rowOf.has(name) ? [name] : []);
  }

  isPinned(name) {
    return this.members(name).some((member) => this.pinned.has(member));
  }

  pin(name, isPinned) {
    this.set(this.members(name).map((member) => ["pinned", member, isPinned]));
  }

  /** Supernodes among `names` are taken in, and so are their notes. An existing `name` gains the nodes. */
  group(name, names) {
    if (!name || /^(L\d+|logit|query|key|direction|metric):\S+$|\p{C}|(?! )\p{Z}/u.test(name)) {
      throw new Refusal("A supernode needs a printable name that is no node's.");
    }
    const taken = names.filter((other) => other !== name && this.supernodes.has(other));
    const note = [name, ...taken].flatMap((group) => this.notes.get(group) ?? []).join("\n");
    this.set([
      ...names.flatMap((part) => this.members(part)).map((member) => ["supernodes", member, name]),
      ...taken.map((group) => ["notes", group, null]),
      ["notes", name, note],
    ]);
  }

  rename(name, newName) {
    if (newName !== name && this.supernodes.has(newName))
      throw new Refusal(`There is a supernode "${newName}" already. To join them, choose both and press G.`);
    this.group(newName, [name]);
  }

  /** Takes a node out of its supernode, or all of a supernode's. Its note stays, for its name's next use. */
  ungroup(name) {
    this.set(this.members(name).map((member) => ["supernodes", member, null]));
  }

  /** The document to download, as `Download` in graphs/io/page_edits.py reads it. */
  download() {
    const { file, edits } = this.store;
    const unchanged = entriesOf(file).map((entry) => ({ ...entry, before: [entry.value] }));
    const before = byTable([...unchanged, ...edits], "before");
    this.store.markDownloaded();
    return {
      ...file,
      pinned: [...this.pinned],
      labels: Object.fromEntries(this.labels),
      notes: Object.fromEntries(this.notes),
      supernodes: Object.fromEntries(byGroup(this.tables.supernodes)),
      before,
    };
  }

  /** Adds a download's entries. Returns the texts that clash with this page's, if no server can merge them. */
  load(download) {
    if (!isDownload(download)) throw new Refusal("That file holds no annotations.");
    if (download.graph !== this.store.file.graph)
      throw new Refusal("Those annotations are of another graph.");
    const edits = entriesOf(download)
      .filter(({ table, name, value }) => value !== this.current(table, name))
      .map((entry) => ({ ...entry, before: [null, ...replacedIn(download, entry)] }));
    if (this.store instanceof ServerStore) {
      this.store.update((queue) => queue.push(...edits));
      this.refresh();
      return [];
    }
    const clashes = ({ table, name, before }) =>
      ["labels", "notes"].includes(table) && !before.includes(this.current(table, name));
    const clashing = edits.filter(clashes);
    this.set(edits.filter((edit) => !clashes(edit)).map(({ table, name, value }) => [table, name, value]));
    return clashing;
  }
}

function entriesOf(document) {
  const tables = tablesOf(document);
  return TABLES.flatMap((table) => [...tables[table]].map(([name, value]) => ({ table, name, value })));
}

/** From [node, supernode] pairs to each supernode's nodes. */
function byGroup(owners) {
  const groups = [...Map.groupBy(owners, ([, name]) => name)];
  return new Map(groups.map(([name, pairs]) => [name, pairs.map(([node]) => node)]));
}

function isDownload(found) {
  const areTexts = (values) =>
    Object(values) === values && Object.values(values).every((text) => text?.isWellFormed?.());
  return (
    found?.format === FORMAT &&
    found.format_version === 1 &&
    [found.labels, found.notes].every(areTexts) &&
    [found.pinned, ...Object.values(found.supernodes ?? [null])].every(
      (names) => Array.isArray(names) && areTexts(names),
    )
  );
}

/** The texts that a download's entry was written in place of. */
function replacedIn({ before }, { table, name, value }) {
  return [before?.[table]?.[name]].flat().filter((old) => typeof old === "string" && old !== value);
}

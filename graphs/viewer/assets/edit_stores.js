// Where a page's edits wait. An edit is { table, name, value, before }, as `Edit` in graphs/io/merge.py.
// The page merges nothing: that module does, when an edit is sent or its download is put in the file.

import { explained, Server } from "./server.js";

export const TABLES = ["pinned", "labels", "notes", "supernodes"]; // the last says which supernode a node is in
const DELAY = 300; // milliseconds, in which more typing joins one save
const POLL = 2000; // milliseconds between looks at the file
const DOUBTED = 4; // of the values whose saves went unanswered, the latest that are remembered
const PARTLY_SAVED = 422; // the server's status when it has left out edits that do not fit the graph

/** Its `onchange` is told when the file or another tab has changed something, and `report` how saving goes. */
export function storeOf(source, report) {
  const server = new Server(source.server, source.identity);
  const found = server.served ? new ServerStore(source, server, report) : new BrowserStore(source, report);
  return Object.assign(found, { onchange: () => null });
}

/** The edits of a page with no server stay in the browser, where all the pages of one file share them. */
class BrowserStore {
  constructor({ annotations, identity, file }, report) {
    Object.assign(this, { file: annotations, version: file.version, report, all: [], isKept: true });
    this.key = `qktrace-edits:${identity}:${file.id}`;
    this.read();
  }

  /** A downloaded edit is left off pages of a later save. The file has it by then, or has dropped it. */
  get edits() {
    return this.all.filter(({ downloadedFrom }) => (downloadedFrom ?? this.version) === this.version);
  }

  start() {
    const follow = () => {
      this.read();
      this.onchange();
    };
    for (const event of ["storage", "focus"]) addEventListener(event, follow);
    addEventListener("beforeunload", (event) => !this.isKept && event.preventDefault());
    if (this.edits.length) this.report("Saved in this browser", false);
  }

  read() {
    if (this.isKept) this.all = stored(this.key) ?? this.all;
  }

  update(change) {
    this.read();
    const { edits } = this;
    const hidden = this.all.filter((edit) => !edits.includes(edit));
    change(edits);
    this.all = [...hidden.filter((old) => !edits.some((edit) => entryOf(edit) === entryOf(old))), ...edits];
    this.isKept = store(this.key, this.all);
    this.report(this.isKept ? "Saved in this browser" : "Not saved: download the annotations", !this.isKept);
  }

  markDownloaded() {
    if (!this.edits.length) return;
    this.update((edits) => {
      for (const edit of edits)
        Object.assign(edit, {
          before: [...new Set([...edit.before, edit.value])],
          downloadedFrom: this.version,
        });
    });
  }
}

/** A served page sends its edits. Until the server has them, the browser keeps a copy for a later page. */
export class ServerStore {
  constructor({ annotations, identity, file, sweeps, info }, server, report) {
    Object.assign(this, { file: annotations, server, report, sweeps, revisions: info.provenance.revisions });
    Object.assign(this, { edits: [], queue: Promise.resolve(), hasFailed: false });
    this.prefix = `qktrace-unsent:${identity}:${file.id}:`;
    this.key = this.prefix + Math.random().toString(36).slice(2);
  }

  start() {
    for (const key of storedKeys().filter((key) => key.startsWith(this.prefix))) {
      this.update((edits) => edits.push(...(stored(key) ?? [])));
      if (store(this.key, this.edits)) store(key, []);
    }
    this.onchange();
    addEventListener("focus", () => this.sync());
    // A page of a restarted server has taken these edits. Sent again later, they could undo newer ones.
    addEventListener("storage", ({ key, oldValue, newValue }) => {
      if (key !== this.key || newValue !== null || !this.hasFailed) return;
      const taken = JSON.parse(oldValue).map((edit) => `${entryOf(edit)} ${edit.value}`);
      this.edits = this.edits.filter((edit) => !taken.includes(`${entryOf(edit)} ${edit.value}`));
      store(this.key, this.edits);
      this.onchange();
    });
    setInterval(() => document.hidden || this.sync(), POLL);
    addEventListener(
      "beforeunload",
      (event) => this.edits.length && this.hasFailed && event.preventDefault(),
    );
    addEventListener("pagehide", () => this.edits.length && this.send({ keepalive: true }));
  }

  update(change) {
    change(this.edits);
    store(this.key, this.edits);
    if (!this.edits.length) return;
    this.leftOut = null;
    this.report("Saving…", false);
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      this.timer = null;
      this.sync();
    }, DELAY);
  }

  /** A download changes nothing here, since the edits are still to be sent. */
  markDownloaded() {}

  /** One exchange with the server at a time, so that no answer is older than the one before it. */
  sync() {
    if (this.isQueued || this.timer) return;
    this.isQueued = true;
    this.queue = this.queue.then(async () => {
      this.isQueued = false;
      await (this.edits.length ? this.send() : this.look());
      this.forgetSaved();
      this.onchange();
    });
  }

  /** A tab that closed while it sent its edits has left their copy, which could later undo a removal. */
  forgetSaved() {
    const tables = tablesOf(this.file);
    const isSaved = ({ table, name, value }) => (tables[table].get(name) ?? null) === value;
    const others = storedKeys().filter((key) => key.startsWith(this.prefix) && key !== this.key);
    for (const key of others) if (!this.hasFailed && stored(key)?.every(isSaved)) store(key, []);
  }

  async look() {
    try {
      const state = await this.server.state();
      this.file = state.work;
      const isBehind = state.sweeps > this.sweeps.length || `${state.revisions}` !== `${this.revisions}`;
      if (this.edits.length || this.leftOut) return;
      if (state.unsaved_sweeps)
        this.report("What was computed is not saved yet: the file cannot be written", true);
      else if (isBehind)
        this.report("Saved in the file, which has new sweeps or nodes: reload to see them", false);
      else if (this.hasFailed) this.report("Saved in the file", false);
      this.hasFailed = state.unsaved_sweeps > 0;
    } catch (error) {
      this.hasFailed = true;
      this.report(explained(error), true);
    }
  }

  /** A request holds one edit of an entry, so it takes the oldest, and any others follow. */
  async send(options = {}) {
    const oldest = [...Map.groupBy(this.edits, entryOf).values()].map(([edit]) => edit);
    const sent = new Map(oldest.map((edit) => [edit, edit.value]));
    const body = { ...byTable(oldest, "value"), before: byTable(oldest, "before") };
    // If the answer is lost, the file may have these values all the same.
    for (const edit of oldest)
      edit.before = [...new Set([edit.before[0], ...edit.before.slice(-DOUBTED), edit.value])];
    store(this.key, this.edits);
    try {
      this.file = await this.server
        .ask("annotations", body, { method: "PATCH", ...options })
        .catch(async (error) => {
          if (error.status !== PARTLY_SAVED) throw error;
          this.leftOut = explained(error);
          return (await this.server.state()).work;
        });
    } catch (error) {
      this.hasFailed = true;
      this.report(`Not saved, so download the annotations. ${explained(error)}`, true);
      return;
    }
    // An edit that was continued meanwhile now starts from what was sent.
    for (const [edit, value] of sent) edit.before = [value];
    this.edits = this.edits.filter((edit) => sent.get(edit) !== edit.value);
    store(this.key, this.edits);
    this.hasFailed = false;
    if (this.edits.length) this.sync();
    else this.report(this.leftOut ?? "Saved in the file", Boolean(this.leftOut));
  }
}

export function tablesOf({ pinned, labels, notes, supernodes }) {
  const owners = Object.entries(supernodes).flatMap(([name, nodes]) => nodes.map((node) => [node, name]));
  return {
    pinned: new Map(pinned.map((name) => [name, true])),
    labels: new Map(Object.entries(labels)),
    notes: new Map(Object.entries(notes)),
    supernodes: new Map(owners),
  };
}

function entryOf({ table, name }) {
  return `${table} ${name}`;
}

/** One field of some edits, by table and name. */
export function byTable(edits, field) {
  const ofTable = (table) =>
    edits.filter((edit) => edit.table === table).map((edit) => [edit.name, edit[field]]);
  return Object.fromEntries(TABLES.map((table) => [table, Object.fromEntries(ofTable(table))]));
}

// The browser may forbid a page its storage, or have no room left.

function storedKeys() {
  try {
    return Object.keys(localStorage);
  } catch {
    return [];
  }
}

function stored(key) {
  try {
    return JSON.parse(localStorage.getItem(key) ?? "[]");
  } catch {
    return null;
  }
}

function store(key, edits) {
  try {
    if (edits.length) localStorage.setItem(key, JSON.stringify(edits));
    else localStorage.removeItem(key);
    return true;
  } catch {
    return false;
  }
}

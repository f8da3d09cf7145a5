// Pins, supernodes, labels and notes. The browser keeps every change, until a server has put it in the file.

const FORMAT = "qktrace-annotations";

function stored(action, ...given) {
  try {
    return localStorage[action](...given) ?? null;
  } catch {
    return undefined; // the browser allows this page no storage
  }
}

export class Work {
  /** `report` is told how safe the work is. */
  constructor({ work, revision }, graph, server, report) {
    Object.assign(this, { graph, server, report, revision, queue: Promise.resolve(), unsafe: false });
    this.key = `${FORMAT}:${work.graph}`;
    this.take(work);
    addEventListener("beforeunload", (event) => this.unsafe && event.preventDefault());
  }

  /** Takes up what the browser has kept. If the file has changed since, it is returned instead. */
  resume() {
    const kept = JSON.parse(stored("getItem", this.key) ?? "null");
    if (kept === null || canonical(kept.work) === canonical(this.document())) return null;
    if (kept.revision !== this.revision) return kept.work;
    this.load(kept.work);
    return null;
  }

  discard() {
    stored("removeItem", this.key);
  }

  load(work) {
    if (work?.format !== FORMAT || work.format_version !== 1)
      throw new Error("That file holds no annotations.");
    if (work.graph !== this.graph.info.provenance.request)
      throw new Error("Those annotations are of another graph.");
    this.take(work);
    this.save();
  }

  take({ pinned, labels, notes, supernodes }) {
    const present = (names) => names.filter((name) => this.graph.rowOf.has(name));
    const groups = Object.entries(supernodes).map(([name, members]) => [name, present(members)]);
    Object.assign(this, {
      pinned: new Set(pinned),
      labels: new Map(Object.entries(labels)),
      notes: new Map(Object.entries(notes)),
      supernodes: new Map(groups.filter(([, members]) => members.length)),
    });
  }

  document() {
    const maps = ["labels", "notes", "supernodes"].map((name) => [name, Object.fromEntries(this[name])]);
    const graph = this.graph.info.provenance.request;
    return {
      format: FORMAT,
      format_version: 1,
      graph,
      pinned: [...this.pinned],
      ...Object.fromEntries(maps),
    };
  }

  members(name) {
    return this.supernodes.get(name) ?? [name];
  }

  isPinned(name) {
    return this.members(name).some((member) => this.pinned.has(member));
  }

  togglePin(name) {
    const action = this.isPinned(name) ? "delete" : "add";
    for (const member of this.members(name)) this.pinned[action](member);
    this.save();
  }

  write(what, name, text) {
    if (text) this[what].set(name, text.toWellFormed());
    else this[what].delete(name);
    this.save();
  }

  /** Supernodes among `names` are merged in, and so are their notes. */
  group(name, names) {
    if (!name || /^(L\d+|logit|query|key|direction):\S+$|\p{C}|(?! )\p{Z}/u.test(name)) {
      throw new Error("A supernode needs a printable name that is no node's.");
    }
    if (this.supernodes.has(name) && !names.includes(name))
      throw new Error(`There already is a supernode ${name}.`);
    const members = [...new Set(names.flatMap((own) => this.members(own)))];
    const merged = names.filter((own) => this.supernodes.has(own));
    const note = merged.flatMap((own) => this.notes.get(own) ?? []).join("\n");
    for (const own of merged) this.notes.delete(own);
    for (const [own, others] of this.supernodes) {
      const left = others.filter((member) => !members.includes(member));
      if (left.length) this.supernodes.set(own, left);
      else this.supernodes.delete(own);
    }
    this.supernodes.set(name, members);
    this.write("notes", name, note);
  }

  ungroup(name) {
    this.supernodes.delete(name);
    this.save();
  }

  save() {
    this.unsafe = !this.keep();
    if (!this.server.served) {
      this.report(this.unsafe ? "Not saved: download the annotations" : "Saved in this browser", this.unsafe);
      return;
    }
    this.report("Saving…", false);
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      this.queue = this.queue.then(() => this.send());
    }, 300);
  }

  keep() {
    return (
      stored("setItem", this.key, JSON.stringify({ work: this.document(), revision: this.revision })) === null
    );
  }

  async send() {
    const work = this.document();
    try {
      this.revision = (
        await this.server.ask("annotations", { work, revision: this.revision }, "PUT")
      ).revision;
    } catch (error) {
      this.unsafe = true;
      this.report(`Not saved, so download the annotations: ${error.message}`, true);
      return;
    }
    if (canonical(work) === canonical(this.document())) {
      this.discard();
      this.unsafe = false;
      this.report("Saved in the file", false);
    } else {
      this.keep();
    }
  }
}

function canonical({ pinned, labels, notes, supernodes }) {
  return JSON.stringify([pinned, ...[labels, notes, supernodes].map((own) => Object.entries(own).sort())]);
}

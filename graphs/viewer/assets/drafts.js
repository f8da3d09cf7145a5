// The changes that are not in the graph's file, as this browser keeps them.
// A change is [table, name, value, ...the values that it replaces].

export class Drafts {
  /** The tabs of a page with no server share one list. A served tab has its own, since it sends it. */
  constructor(prefix, isShared) {
    this.prefix = prefix;
    this.key = isShared ? prefix : `${prefix}:${Math.random().toString(36).slice(2)}`;
    Object.assign(this, { isShared, changes: [], areKept: true });
  }

  read() {
    if (this.isShared)
      this.attempt(() => {
        this.changes = JSON.parse(localStorage.getItem(this.key) ?? "[]");
      });
    return this.changes;
  }

  write(changes) {
    this.changes = changes;
    this.attempt(() =>
      changes.length
        ? localStorage.setItem(this.key, JSON.stringify(changes))
        : localStorage.removeItem(this.key),
    );
  }

  /** Gives `take` each list that another tab left here, or a page of the first release under `oldKey`. */
  adopt(oldKey, take) {
    this.attempt(() => {
      const isLeft = (key) => key === oldKey || (key !== this.key && key.startsWith(this.prefix));
      for (const key of Object.keys(localStorage).filter(isLeft)) {
        take(JSON.parse(localStorage.getItem(key) ?? "[]"));
        if (this.areKept) localStorage.removeItem(key);
      }
    });
  }

  attempt(action) {
    try {
      if (this.areKept) action();
    } catch {
      this.areKept = false; // storage is forbidden to this page, or full
    }
  }
}

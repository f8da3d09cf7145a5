// Joining two edits of one pin, label, note or membership, as graphs/schema/annotations.py does.

const SEPARATORS = { labels: " | ", notes: "\n" };

/**
 * The value of an entry that we set to `ours` and now find to be `theirs`. Null is no value.
 * `before` has the values that we have seen there and mean to replace. A text that we have not seen is kept.
 */
export function joined(table, before, ours, theirs) {
  if (before.includes(theirs) || theirs === ours) return ours;
  if ((before.length === 1 && before[0] === ours) || ours === null) return theirs;
  const separator = SEPARATORS[table];
  if (theirs === null || separator === undefined) return ours;
  const old = before.findLast(Boolean) ?? "";
  return both(...[old, ours, theirs].map((text) => text.split(separator))).join(separator);
}

/** The lines of two edits of one text. Those that open all three are not repeated. */
function both(old, ours, theirs) {
  if (placeOf(theirs, ours) >= 0) return ours;
  let shared = 0;
  while (shared < old.length && old[shared] === ours[shared] && old[shared] === theirs[shared]) shared++;
  const [oldRest, ourRest, theirRest] = [old, ours, theirs].map((lines) => lines.slice(shared));
  if (!ourRest.length || placeOf(ourRest, theirRest) >= 0) return theirs;
  const place = oldRest.length ? placeOf(oldRest, theirRest) : -1;
  if (place < 0) return [...theirs, ...ourRest];
  return [...theirs.slice(0, shared + place), ...ourRest, ...theirRest.slice(place + oldRest.length)];
}

function placeOf(part, lines) {
  return lines.findIndex((_, start) => part.every((line, i) => line === lines[start + i]));
}

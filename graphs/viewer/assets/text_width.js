// How wide a text is, and where it breaks, so that a drawing can be laid out before it is drawn.

export const FONT = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif";

export const COLUMN = 367; // pixels. As wide as a paper's column of 234 points, text of 11 has 7 points

const context = document.createElement("canvas").getContext("2d");
const widths = new Map();
// A quoted token stays in one piece, so that its spaces can be seen.
const WORD = /\s*(?:"(?:\\.|[^"\\]){0,24}"|\S)+/gsu;

/** `font` is a size with any style before it, such as "italic 11px". */
export function widthOf(text, font) {
  const key = `${font}\n${text}`;
  if (!widths.has(key)) {
    context.font = `${font} ${FONT}`;
    widths.set(key, context.measureText(text).width);
  }
  return widths.get(key);
}

/** As much of its start as fits, or of its end. */
export function shortened(text, width, font, keepsEnd = false) {
  if (widthOf(text, font) <= width) return text;
  const characters = [...text];
  const marked = (n) =>
    (keepsEnd ? ["…", ...characters.slice(-n)] : [...characters.slice(0, n), "…"]).join("");
  let n = 0;
  while (widthOf(marked(n + 1), font) <= width) n++;
  return n ? marked(n) : "…";
}

/** Its lines. Only past `mostLines` is any of it left out. */
export function wrapped(text, width, font, mostLines = Infinity) {
  const lines = [""];
  for (const word of text.match(WORD) ?? []) {
    const pieces = widthOf(word.trimStart(), font) > width ? [...word] : [word];
    for (const piece of pieces) {
      if (lines.at(-1) && widthOf(lines.at(-1) + piece, font) > width) lines.push(piece.trimStart());
      else lines[lines.length - 1] += piece;
    }
    if (lines.length > mostLines) break;
  }
  if (lines.length <= mostLines) return lines;
  return [
    ...lines.slice(0, mostLines - 1),
    shortened(`${lines[mostLines - 1]} ${lines[mostLines]}…`, width, font),
  ];
}

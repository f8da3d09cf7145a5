// Numbers and labels as text, written as the commands write them.

const AUTOMATIC = "auto: ";

export function signed(value) {
  const size = Math.abs(value);
  if (size === 0) return "0";
  const digits = size >= 100 ? size.toFixed(0) : size.toPrecision(3);
  return (value < 0 ? "-" : "+") + (size < 1e-3 || size >= 1e7 ? size.toExponential(2) : digits);
}

export function chance(probability) {
  return probability < 1e-3 ? probability.toExponential(1) : probability.toFixed(probability < 0.01 ? 4 : 3);
}

export function percent(share) {
  return `${(100 * share).toFixed(share > 0 && share < 0.01 ? 1 : 0)}%`;
}

export function quote(token) {
  const escaped = (c) => (c === "\n" ? "\\n" : `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);
  return `"${token.replace(/[\p{Cc}\p{Cf}]/gu, escaped)}"`;
}

export function isAutomatic(label) {
  return label.startsWith(AUTOMATIC);
}

/** The page marks an automatic label by italics instead. */
export function brief(label) {
  return isAutomatic(label)
    ? label.slice(AUTOMATIC.length).replace("varied tokens, promotes", "promotes")
    : label;
}

export function clipped(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}

export function unplaced(name) {
  return name.split("@")[0];
}

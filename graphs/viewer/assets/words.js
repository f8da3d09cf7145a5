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

/** A label as it stands in a node. Unless it must be `whole`, what the node's card repeats is left out. */
export function onNode(label, name, whole) {
  const unit = name.split(":")[1];
  const words = brief(label)
    .replace(/ \(r=[\d.]+\)/, "")
    .replace(/^(mlp|attn)_error$/, "error")
    .replace(/^head (\S+) from (".*"(?: and others)?)( \(.*\))?$/s, "$1 ← $2")
    .replace(/^(unlabelled|no token stands out|feature$).*/s, (all) =>
      whole ? `${unit} ${all}` : `${unit}, unlabelled`,
    );
  return whole ? words : words.replace(" and the like", " etc.").replace(/; .*/s, "");
}

/** A message of the server's as a sentence, without the options of commands, which a page does not have. */
export function sentence(message) {
  const bare = message.replace(/ \((?:--|`)[^)]*\)/g, "").replace(/^body\./, "");
  return bare[0].toUpperCase() + bare.slice(1) + (/[.?]$/.test(bare) ? "" : ".");
}

export function count(n, noun) {
  return `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
}

export function unplaced(name) {
  return name.split("@")[0];
}

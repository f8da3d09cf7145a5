// Numbers and tokens as text, written as the commands write them.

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

/** A message of the server's as a sentence, without the options of commands, which a page does not have. */
export function sentence(message) {
  const bare = message.replace(/ \((?:--|`)[^)]*\)/g, "").replace(/^body\./, "");
  return bare.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()) + (/[.?]$/.test(bare) ? "" : ".");
}

export function count(n, noun) {
  return `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
}

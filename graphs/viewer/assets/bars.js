// Numbers and bars for the panels.

import { bySign } from "./colours.js";
import { h } from "./dom.js";
import { signed } from "./words.js";

/** A signed one starts in the middle, and goes to the left for a negative value. */
export function bar(value, largest, isSigned = true) {
  const size = ((isSigned ? 50 : 100) * Math.abs(value)) / (largest || 1);
  const left = isSigned ? 50 - (value < 0 ? size : 0) : 0;
  const style = { left: `${left}%`, width: `${size}%`, background: bySign(value) };
  return h("span", { class: "bar" }, h("span", { style }));
}

export function number(value) {
  return h("span", { class: "value", "data-value": value }, signed(value));
}

export function shareBar(shares) {
  const part = ([kind, share]) => h("span", { class: kind, style: { width: `${100 * share}%` } });
  const apart = shares.some(([kind]) => kind === "token_features");
  const names = apart ? { token_features: "token features", features: "learned" } : {};
  const words = ([kind, share]) =>
    h(
      "span",
      { "data-share": kind },
      h("i", { class: kind }),
      `${names[kind] ?? kind} ${(100 * share).toFixed(0)}%`,
    );
  const present = shares.filter(([kind, share]) => share > 0 || kind !== "sink");
  return h(
    "div",
    { class: "shares", title: "Shares of the absolute sizes" },
    h("div", { class: "stack" }, present.map(part)),
    h("div", {}, present.map(words)),
  );
}

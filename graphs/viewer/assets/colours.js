// Okabe and Ito's colours, which colour-blind readers can tell apart. A kind of node has a shape too.

export const POSITIVE = "#0072b2";
export const NEGATIVE = "#d55e00";
export const ATTENTION = "#9a3f77";
export const INK = "#1d232b";
export const FAINT = "#6b7480";

export function bySign(value) {
  return value < 0 ? NEGATIVE : POSITIVE;
}

/** For a value from -1 to 1. */
export function shade(value) {
  const alpha = Math.round(255 * Math.min(1, Math.abs(value)));
  return bySign(value) + alpha.toString(16).padStart(2, "0");
}

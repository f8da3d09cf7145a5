// One of the commands' own figures, from graphs/viewer/figures.py. It is saved just as it is shown.
import { button, download, h } from "./dom.js";

/** `spot` gives the attributes of the button over a named part of the picture. */
export function figure({ title, svg, aspect, spots }, name, spot = () => ({})) {
  const over = ([part, ...box]) => {
    const [left, top, width, height] = box.map((share) => `${100 * share}%`);
    const element = h("button", { type: "button", style: { left, top, width, height }, ...spot(part) });
    element.classList.add("spot");
    return element;
  };
  const image = h("img", {
    src: `data:image/svg+xml,${encodeURIComponent(svg)}`,
    alt: title,
    style: { aspectRatio: aspect },
  });
  // A tall one shrinks to be seen whole, but not below the size at which it is printed.
  const maxWidth = `clamp(312px, (100vh - 130px) * ${aspect}, 460px)`;
  const save = () => download(`${name}.svg`, "image/svg+xml", svg);
  return h(
    "figure",
    { class: `drawing ${name}`, style: { maxWidth } },
    h("div", {}, image, spots.map(over)),
    button("Save", save, { class: "link", "aria-label": `Save the ${name}` }),
  );
}

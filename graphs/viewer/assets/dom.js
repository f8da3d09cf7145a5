// Building elements. Children are nodes or text, and never markup, so a token cannot become any.

// A letter of Hebrew, Arabic or a neighbouring script, up to the quote or the mark that ends its token.
const AFTER_RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc][^"⟨\u0590-\u08ff]*(?=["⟨])/g;

/** As `left_to_right` in graphs/schema/tokens.py. */
function leftToRight(text) {
  return text.replace(AFTER_RIGHT_TO_LEFT, "$&\u200e");
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  const isShown = element.localName !== "textarea"; // whose text the user goes on from
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null)
      element.append(typeof child === "string" && isShown ? leftToRight(child) : child);
  }
  return element;
}

export function h(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function button(label, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, ...attributes }, label);
}

/** A column whose name starts with ">" holds numbers. */
export function table(columns, rows, attributes = {}) {
  const kind = (i) => ({ class: columns[i].startsWith(">") && "number" });
  const head = h(
    "tr",
    {},
    columns.map((name, i) => h("th", kind(i), name.replace(/^>/, ""))),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      {},
      row.map((cell, i) => h("td", kind(i), cell)),
    ),
  );
  return h("table", attributes, h("thead", {}, head), h("tbody", {}, body));
}

export function section(title, ...children) {
  return h("section", {}, h("h3", {}, title), children);
}

/** For what is slow to build, and starts out of sight. Until then it only holds a place. */
export function whenSeen(build) {
  const place = h("div", { class: "unseen" });
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    place.replaceWith(build());
  });
  observer.observe(place);
  return place;
}

/** Text in which no line breaks inside a quoted token, where that would hide its space. */
export function prose(text) {
  return text
    .split(/((?<=^|[ (])"(?:\\.|[^"\\]){1,14}")/)
    .map((part, i) => (i % 2 ? h("span", { class: "quoted" }, part) : part));
}

export function hint(...children) {
  return h("p", { class: "hint" }, children);
}

/** Options are [value, text]. */
export function choice(label, options, current, changed) {
  const select = h(
    "select",
    { "aria-label": label, onchange: () => changed(options[select.selectedIndex][0]) },
    options.map(([value, text]) => h("option", { value: String(value), selected: value === current }, text)),
  );
  return h("label", {}, `${label} `, select);
}

export function checkbox(label, checked, changed) {
  const input = h("input", { type: "checkbox", checked, onchange: () => changed(input.checked) });
  return h("label", { class: "flag" }, input, ` ${label}`);
}

export function download(name, type, text) {
  const url = URL.createObjectURL(new Blob([text], { type }));
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

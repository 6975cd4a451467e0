// Elements and numbers, as every section writes them.

const byId = (id) => document.getElementById(id);

// Strings among the children become text nodes, so no name is ever read as markup.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  fill(node, children);
  return node;
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
}

const span = (className, ...children) => element("span", { className }, children);
const button = (label, onclick) => element("button", { type: "button", onclick }, label);
const range = (length) => Array.from({ length }, (_, i) => i);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
const unique = (values) => [...new Set(values)];

const count = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const plural = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

function timeUnit(value) {
  if (value >= 0.9995 || value === 0) return [1, "s"];
  return value >= 0.9995e-3 ? [1e-3, "ms"] : [1e-6, "µs"];
}

function seconds(value) {
  if (value < 0.5e-6) return "0 s";
  const [size, unit] = timeUnit(value);
  return `${(value >= 100 ? count : threeDigits)(value / size)} ${unit}`;
}

function prefixed(value, unit) {
  let power = 0;
  for (; value >= 999.5 && power < 6; ++power) value /= 1000;
  return `${threeDigits(value)} ${["", "k", "M", "G", "T", "P", "E"][power]}${unit}`;
}

const bytes = (value) => prefixed(value, "B");

// Such as "0–3, 8", from ascending numbers.
function runsText(numbers, most = 8) {
  const runs = [];
  for (const n of numbers) {
    if (runs.at(-1)?.[1] === n - 1) runs.at(-1)[1] = n;
    else runs.push([n, n]);
  }
  const texts = runs.map(([first, last]) => (first === last ? `${first}` : `${first}–${last}`));
  if (texts.length > most) texts.splice(3, texts.length - 4, "…");
  return texts.join(", ");
}

// A column is [heading, class, the cell of a row].
function table(columns, rows, classOf = () => "") {
  const head = columns.map(([heading, className]) => element("th", { className }, heading));
  const line = (row, i) =>
    element("tr", { className: classOf(row) },
      columns.map(([, className, cell]) => element("td", { className }, cell(row, i))));
  return element("div", { className: "scroll" },
    element("table", {},
      element("thead", {}, element("tr", {}, head)),
      element("tbody", {}, rows.map(line))));
}

const swatch = (colour) => element("span", { className: "swatch", style: `background: ${colour}` });

const legend = (parts) =>
  element("div", { className: "legend" },
    parts.map(({ label, colour }) => span("", swatch(colour), label)));

// Parts are {key, label, colour}, and `whole` is the value that fills the bar.
function stackedBar(parts, values, whole, format) {
  return element("div", { className: "bar" },
    parts.map(({ key, label, colour }) =>
      element("span", {
        title: `${label}: ${format(values[key])}`,
        style: `width: ${(100 * values[key]) / whole}%; background: ${colour}`,
      })));
}

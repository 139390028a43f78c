// The parts of any page. Text only ever becomes text nodes, never markup.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);

/** `spec` is a tag and its classes, as in `div.card`. Keys that start with `on` are listeners. */
function el(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value != null) element.setAttribute(key, value);
  }
  for (const child of children.flat()) if (child != null && child !== false) element.append(child);
  return element;
}

/** Renders text in which backticks mark code. */
function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

function card(title, ...children) {
  return el("section.card", {}, title && el("h2", {}, title), ...children);
}

/** The sections of a `Page`. A section with no title continues the previous card. */
function cards(sections) {
  const made = [];
  for (const { title, blocks } of sections.filter((section) => section.blocks.length)) {
    if (title || !made.length) made.push(card(title));
    made.at(-1).append(...blocks.map(block));
  }
  return made;
}

function block({ paragraph, table, code }) {
  if (code) return el("details", {}, el("summary", {}, "The code"), el("pre.scroll", { tabindex: 0 }, code));
  if (!table) return el("p", {}, prose(paragraph));
  const hasNotes = table.rows.some((row) => row.note);
  const line = (tag, cells, note) =>
    el(
      "tr",
      {},
      table.columns.map((column, index) => (column.is_name ? el(`${tag}.name`, {}, breakable(cells[index])) : el(tag, {}, cells[index]))),
      hasNotes && el(`${tag}.note`, {}, note),
    );
  const rows = table.rows.map((row) => {
    const element = line("td", row.cells, row.note);
    element.firstChild.style.setProperty("--depth", row.depth);
    return element;
  });
  const header = line("th", table.columns.map((column) => column.title), "note");
  return el("div.scroll", {}, el("table", {}, el("thead", {}, header), el("tbody", {}, rows)));
}

const UNKNOWN = "–";
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

function number(value) {
  if (value == null || !isFinite(value)) return UNKNOWN;
  const size = Math.abs(value);
  return size && (size < 1e-4 || size >= 1e9) ? value.toExponential(1) : THREE_DIGITS.format(value);
}

/** A number that the program recorded, such as a loss or a learning rate. */
function recorded(value) {
  if (value == null || !isFinite(value)) return UNKNOWN;
  const [rounded, size] = [Number(value.toPrecision(4)), Math.abs(value)];
  return size && (size < 1e-4 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

/** Buttons of which one is pressed. `choose` gets its index, at once for the `first`. */
function choices(label, names, choose, first = 0) {
  const press = (chosen) => {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    choose(chosen);
  };
  const buttons = names.map((name, index) => el("button", { onclick: () => press(index) }, name));
  press(first);
  return el("div.choices", { role: "group", "aria-label": label }, el("span.detail", {}, label), buttons);
}

/** A path that may wrap after each slash or dot, but not inside a number. */
function breakable(text) {
  return text?.split(/(?<=\D\.|\/)|(?<=\.)(?=\D)/).flatMap((part) => [part, el("wbr")]);
}

/** In the largest of `units`, each a size and a name, that leaves at least 1. */
function scaled(value, units) {
  if (value == null) return UNKNOWN;
  const fitting = units.findLast(([size]) => Math.abs(value) >= 0.9995 * size);
  const [size, name] = fitting ?? (value ? units[0] : units.find(([size]) => size === 1));
  return `${number(value / size)} ${name}`.trim();
}

function metric(value, unit) {
  const prefixes = ["n", "µ", "m", "", "k", "M", "G", "T", "P"];
  return scaled(value, prefixes.map((prefix, index) => [1000 ** (index - 3), prefix + unit]));
}

function bytes(value) {
  return scaled(value, ["B", "KiB", "MiB", "GiB", "TiB"].map((name, index) => [1024 ** index, name]));
}

const TIME_UNITS = [[1e-6, "µs"], [1e-3, "ms"], [1, "s"], [60, "min"], [3600, "h"], [86400, "days"]];

function duration(seconds) {
  return scaled(seconds, TIME_UNITS);
}

function percent(share, sign = "") {
  return share == null || !isFinite(share) ? UNKNOWN : `${share > 0 ? sign : ""}${(100 * share).toFixed(1)}%`;
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  dispatchEvent(new Event("theme"));
}

/** Puts up the page's frame, and returns the element for its contents. */
function frame(title, ...controls) {
  document.title = `${title} · candle-meter`;
  setTheme(prefersDark.matches);
  prefersDark.addEventListener("change", (event) => setTheme(event.matches));
  // Paper is white, and has no button to open what is folded.
  let wasDark;
  addEventListener("beforeprint", () => {
    wasDark = document.documentElement.dataset.theme === "dark";
    if (wasDark) setTheme(false);
    for (const details of document.querySelectorAll("details")) details.open = true;
  });
  addEventListener("afterprint", () => wasDark && setTheme(true));
  const onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
  const toggle = el("button", { id: "theme", onclick }, "Light / dark");
  const main = el("main");
  document.body.append(el("header", {}, el("strong", {}, "candle-meter"), el("nav", {}, controls), toggle), main);
  return main;
}

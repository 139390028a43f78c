// Tables that can be sorted and searched.

/** More rows than this would be slow to lay out, and are reached by sorting or searching. */
const MAX_ROWS = 1000;

function searchBox(label) {
  return el("input", { type: "search", placeholder: "Filter", "aria-label": label });
}

/**
 * Each of `columns` has a `title` and a row's `value`. The first ones are names, which have `isName`
 * and are searched. They may give a row's `depth` and `short` name in a tree, and whether it
 * `isInferred`, or make their own `content`. One that `isWord` does not wrap. The others say how to `show` a value, or `showRow` if that takes more than the value,
 * and may give a `bar` from 0 to 1. Rows come in the order that stands until a column is chosen. A row with
 * `trouble` is marked. `onShow` gets the rows whenever they change.
 */
function sortable(id, rows, columns, search, onShow) {
  columns = columns.filter((column) => column.isName || rows.some((row) => column.value(row) != null));
  const names = columns.filter((column) => column.isName);
  const [body, more, scroller] = [el("tbody"), el("p.detail"), el("div.scroll.tall")];
  let [sorted, direction] = [null, 0];

  const nameCell = (column, row, isTree) => {
    const text = isTree && column.short ? column.short(row) : column.value(row);
    const element = el("td.name", { title: column.value(row) }, column.content?.(row) ?? (column.isWord ? text : breakable(text)));
    element.classList.toggle("word", Boolean(column.isWord));
    element.style.setProperty("--depth", (isTree && column.depth?.(row)) || 0);
    element.classList.toggle("inferred", Boolean(column.isInferred?.(row)));
    return element;
  };
  const figureCell = (column, row) => {
    const element = el("td", {}, column.showRow?.(row) ?? column.show(column.value(row)));
    if (column.bar) element.style.setProperty("--bar", percent(Math.abs(column.bar(row) || 0)));
    if (column.tone) element.dataset.tone = column.tone(row);
    return element;
  };
  const compare = (a, b) => {
    const [x, y] = [a, b].map((row) => sorted.order?.(row) ?? sorted.value(row));
    if (x == null || y == null) return (x == null) - (y == null);
    return direction * (typeof x === "number" && typeof y === "number" ? x - y : String(x).localeCompare(y, "en", { numeric: true }));
  };
  const fill = () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const has = (row, word) => names.some((column) => column.value(row)?.toLowerCase().includes(word));
    const shown = rows.filter((row) => words.every((word) => has(row, word)));
    if (sorted) shown.sort(compare);
    const isTree = !sorted && !words.length;
    const cells = (row) => columns.map((column) => (column.isName ? nameCell(column, row, isTree) : figureCell(column, row)));
    const line = (row) => el("tr", { "data-path": row.path, "data-op": row.op, "data-trouble": row.trouble, title: row.trouble }, cells(row));
    body.replaceChildren(...shown.slice(0, MAX_ROWS).map(line));
    more.textContent = `${Math.min(shown.length, MAX_ROWS)} of ${rows.length} rows`;
    scroller.scrollTop = 0;
    onShow?.(shown);
  };
  // A column goes from its natural order to the reverse, and then back to none.
  const headers = columns.map((column) => {
    const natural = column.isName ? 1 : -1;
    const onclick = () => {
      if (sorted !== column) [sorted, direction] = [column, natural];
      else [sorted, direction] = [direction === natural ? column : null, -natural];
      const order = direction > 0 ? "ascending" : "descending";
      headers.forEach((header, index) => header.setAttribute("aria-sort", columns[index] === sorted ? order : "none"));
      fill();
    };
    return el(column.isName ? "th.name" : "th", { title: column.help, onclick }, el("button", {}, column.title));
  });
  // Not a listener, so that a table that takes over the box also replaces this.
  search.oninput = fill;
  fill();
  const table = el("table.sortable", { id }, el("thead", {}, el("tr", {}, headers)), body);
  scroller.append(table);
  table.showRow = (path) => {
    search.value = rows.length > MAX_ROWS ? path : "";
    fill();
    const row = [...body.rows].find((row) => row.dataset.path === path);
    row?.setAttribute("tabindex", -1);
    row?.scrollIntoView({ block: "center" });
    row?.focus({ preventScroll: true });
  };
  return [el("div.bar", {}, more, search), scroller];
}

/** With as many decimals in every row, so that they line up. */
function millis(ms) {
  return ms == null ? UNKNOWN : ms.toFixed(3);
}

// A row of a comparison has run A's figures under the key 0, and B's under 1. One may be missing.

function difference(row, field) {
  return (row[1]?.[field] ?? 0) - (row[0]?.[field] ?? 0);
}

function largestChangeFirst(rows, field) {
  return rows.sort((a, b) => Math.abs(difference(b, field)) - Math.abs(difference(a, field)));
}

function relativeChange(title, field) {
  return {
    title,
    value: (row) => (row[0]?.[field] && row[1]?.[field] != null ? row[1][field] / row[0][field] - 1 : null),
    show: (rise) => percent(rise, "+"),
  };
}

/** The columns that compare a time. The first of `rows` has the largest change. */
function timeChange(rows, field) {
  const change = (row) => difference(row, field);
  return [
    { title: "A, ms", value: (row) => row[0]?.[field], show: millis },
    { title: "B, ms", value: (row) => row[1]?.[field], show: millis },
    {
      title: "Change, ms",
      value: change,
      show: (ms) => (ms > 0 ? "+" : "") + millis(ms),
      bar: (row) => change(row) / change(rows[0]),
      tone: (row) => (change(row) > 0 ? "worse" : "better"),
    },
    relativeChange("Change", field),
  ];
}

// Tables of layers that can be sorted and searched.

/** More rows than this would be slow to lay out, and are reached by sorting or searching. */
const MAX_ROWS = 1000;

/**
 * Each of `columns` has a `title`, a row's `value` and how to `show` it, and may give a `bar` from 0
 * to 1. Rows have a `path`, and come in the order that stands until a column is chosen.
 */
function sortable(id, rows, columns) {
  columns = columns.filter((column) => rows.some((row) => column.value(row) != null));
  const all = [{ title: "Layer", value: (row) => row.path, isName: true }, ...columns];
  const [body, more] = [el("tbody"), el("p.detail")];
  const search = el("input", { type: "search", placeholder: "Filter", "aria-label": "Filter layers", oninput: () => fill() });
  let [sorted, direction] = [null, 0];

  const cell = (column, row) => {
    const element = el("td", {}, column.show(column.value(row)));
    if (column.bar) element.style.setProperty("--bar", percent(Math.abs(column.bar(row) || 0)));
    if (column.tone) element.dataset.tone = column.tone(row);
    return element;
  };
  const compare = (a, b) => {
    const [x, y] = [sorted.value(a), sorted.value(b)];
    if (x == null || y == null) return (x == null) - (y == null);
    return direction * (sorted.isName ? x.localeCompare(y, "en", { numeric: true }) : x - y);
  };
  const fill = () => {
    const wanted = search.value.toLowerCase();
    const shown = rows.filter((row) => row.path.toLowerCase().includes(wanted));
    if (sorted) shown.sort(compare);
    const isTree = !sorted && !wanted;
    const line = (row) => {
      const name = el("td.name", { title: row.path }, isTree ? shortName(row) : row.path);
      name.style.setProperty("--depth", (isTree && row.depth) || 0);
      return el("tr", { "data-path": row.path }, name, columns.map((column) => cell(column, row)));
    };
    body.replaceChildren(...shown.slice(0, MAX_ROWS).map(line));
    more.textContent = `${Math.min(shown.length, MAX_ROWS)} of ${rows.length} rows`;
  };
  // A column goes from its natural order to the reverse, and then back to none.
  const headers = all.map((column) => {
    const natural = column.isName ? 1 : -1;
    const onclick = () => {
      if (sorted !== column) [sorted, direction] = [column, natural];
      else [sorted, direction] = [direction === natural ? column : null, -natural];
      const order = direction > 0 ? "ascending" : "descending";
      headers.forEach((header, index) => header.setAttribute("aria-sort", all[index] === sorted ? order : "none"));
      fill();
    };
    return el(column.isName ? "th.name" : "th", { title: column.help, onclick }, el("button", {}, column.title));
  });
  fill();
  const table = el("table.sortable", { id }, el("thead", {}, el("tr", {}, headers)), body);
  return [el("div.bar", {}, more, search), el("div.scroll.tall", {}, table)];
}

/** With as many decimals in every row, so that they line up. */
function millis(ms) {
  return ms == null ? UNKNOWN : ms.toFixed(3);
}

/** Each layer after its parent, and the costliest of siblings first. */
function asTree(layers) {
  const children = childrenByParent(layers);
  const below = (parent, depth) => {
    const inside = children.get(parent) ?? [];
    children.delete(parent);
    inside.sort((a, b) => b.total_ms - a.total_ms);
    return inside.flatMap((layer) => [{ ...layer, depth }, ...below(layer.path, depth + 1)]);
  };
  return below(null, 0);
}

function layerTable({ layers }) {
  if (!layers.length) return null;
  const wholeMs = layers.reduce((sum, layer) => sum + layer.self_ms, 0);
  const share = (row) => row.total_ms / wholeMs;
  const isPart = (row) => row.kind === "reserved" && row.path !== "(unowned)";
  const ofLayers = (field) => (row) => (isPart(row) ? null : row[field]);
  return card("Layers", sortable("layers", asTree(layers), [
    { title: "Share", help: "Of the step, with the layers inside", value: share, show: percent, bar: share },
    { title: "Forward, ms", value: ofLayers("forward_ms"), show: millis },
    { title: "Backward, ms", value: ofLayers("backward_ms"), show: millis },
    { title: "Recompute, ms", help: "Part of the backward time", value: (row) => row.recompute_ms, show: millis },
    { title: "Self, ms", help: "Without the layers inside", value: (row) => row.self_ms, show: millis },
    { title: "Calls", value: ofLayers("calls"), show: number },
    { title: "Parameters", value: (row) => row.parameters || null, show: (value) => metric(value, "") },
    { title: "Retained", help: "Activations kept for the backward pass", value: ofLayers("activation_bytes"), show: bytes },
    { title: "FLOP/s", help: "In products with weights, counted from shapes", value: (row) => row.flops_per_s, show: (value) => metric(value, "") },
    { title: "Energy", help: "Apportioned, per step", value: (row) => row.energy_j, show: (value) => metric(value, "J") },
  ]));
}

function comparedLayers(runs) {
  const pairs = new Map();
  runs.forEach(({ summary }, side) => {
    for (const layer of summary.layers) pairs.set(layer.path, { ...pairs.get(layer.path), path: layer.path, [side]: layer });
  });
  const change = (row) => (row[1]?.self_ms ?? 0) - (row[0]?.self_ms ?? 0);
  const rows = [...pairs.values()].sort((a, b) => Math.abs(change(b)) - Math.abs(change(a)));
  if (!rows.length) return null;
  const ratio = (title, field) => ({
    title,
    value: (row) => (row[0]?.[field] && row[1]?.[field] != null ? row[1][field] / row[0][field] - 1 : null),
    show: (rise) => percent(rise, "+"),
  });
  return card("Layers, each without those inside it", sortable("compared", rows, [
    { title: "A, ms", value: (row) => row[0]?.self_ms, show: millis },
    { title: "B, ms", value: (row) => row[1]?.self_ms, show: millis },
    {
      title: "Change, ms",
      value: change,
      show: (ms) => (ms > 0 ? "+" : "") + millis(ms),
      bar: (row) => change(row) / change(rows[0]),
      tone: (row) => (change(row) > 0 ? "worse" : "better"),
    },
    ratio("Change", "self_ms"),
    ratio("Forward", "self_forward_ms"),
    ratio("Backward", "self_backward_ms"),
    ratio("Retained", "activation_bytes"),
    ratio("Energy", "self_energy_j"),
  ]));
}

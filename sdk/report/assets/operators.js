// The tables of operators: of one run, and of two that are compared.

const UNTRACKED = "(untracked)";
const OPERATOR_COLUMN = { title: "Operator", isName: true, value: (row) => row.op };

/** The ways to divide the operators into rows. In each, the rows add up to both passes. */
const GROUPINGS = [
  { name: "Operator", columns: [], rows: ({ operators }) => operators },
  {
    name: "Shape",
    columns: [{ title: "Shape", help: "The type, the inputs and the result", isName: true, value: (row) => row.shape }],
    rows: ({ operators }) =>
      operators.flatMap(({ shapes, ...operator }) =>
        (shapes ?? [operator]).map((row) => ({ ...row, op: operator.op, shape: row.shape ?? (shapes ? "other shapes" : null) })),
      ),
  },
  {
    name: "Layer",
    columns: [{ title: "Layer", help: "Without the layers inside", isName: true, value: (row) => row.path, isInferred: (row) => row.inferred }],
    rows: ({ layers }) =>
      layers
        .toSorted((a, b) => b.self_ms - a.self_ms)
        .flatMap(({ path, inferred, operators }) => operators.map((operator) => ({ ...operator, path, inferred }))),
  },
];

function operatorRows(grouping, summary) {
  return grouping.rows(summary).map((row) => ({ ...row, total_ms: row.forward_ms + row.backward_ms }));
}

/** Buttons that choose a grouping, above the table that `table(grouping, search)` makes of it. */
function grouped(table) {
  const [holder, search] = [el("div"), searchBox("Filter operators")];
  const choose = (index) => holder.replaceChildren(...table(GROUPINGS[index], search));
  return [choices("Group by", GROUPINGS.map(({ name }) => name), choose), holder];
}

/** Of a row's FLOP/s and bytes/s, the one that is nearer to its limit, by the text report's rule. */
function achieved({ flops, bytes, total_ms }, limits) {
  if (bytes == null || !(total_ms > 0)) return null;
  const { flops_per_s, bytes_per_s } = limits ?? {};
  const flopsPerByte = flops_per_s && bytes_per_s ? Math.max(1, flops_per_s / bytes_per_s) : 1;
  const [work, unit, limit] = flops > bytes * flopsPerByte ? [flops, "FLOP/s", flops_per_s] : [bytes, "B/s", bytes_per_s];
  const rate = (1e3 * work) / total_ms;
  return { rate, unit, share: limit ? rate / limit : null };
}

function describeLimits(limits) {
  const known = [[limits?.flops_per_s, "FLOP/s"], [limits?.bytes_per_s, "B/s"]].filter(([rate]) => rate != null);
  if (!known.length) return null;
  const rates = known.map(([rate, unit]) => metric(rate, unit)).join(" and ");
  return ` This device reaches ${rates} (${limits.basis === "measured" ? "measured" : "specified"}).`;
}

function operatorTable(summary) {
  if (!summary.operators.length) return null;
  const limits = summary.device_limits;
  const wholeMs = Object.values(summary.breakdown_ms).reduce((sum, ms) => sum + ms, 0);
  const share = (row) => row.total_ms / wholeMs;
  const ofLimit = (row) => achieved(row, limits)?.share;
  const figures = [
    { title: "Share", help: "Of the step", value: share, show: percent, bar: share },
    { title: "Forward, ms", help: "Apportioned", value: (row) => row.forward_ms, show: millis },
    { title: "Backward, ms", value: (row) => row.backward_ms, show: millis },
    { title: "Calls", value: (row) => row.calls, show: number },
    { title: "FLOPs", help: "Per step, in both passes", value: (row) => row.flops, show: (value) => metric(value, "") },
    { title: "Bytes", help: "Read and written per step, in both passes", value: (row) => row.bytes, show: bytes },
    {
      title: "Achieved",
      help: "FLOP/s or bytes/s, whichever is nearer to the device's limit",
      value: (row) => achieved(row, limits)?.rate,
      showRow: (row) => {
        const { rate, unit } = achieved(row, limits) ?? {};
        return metric(rate, unit);
      },
    },
    { title: "Of limit", help: "The achieved rate, as a share of what this device reaches", value: ofLimit, show: percent, bar: ofLimit },
    summary.operators.some((row) => row.page_faults != null) && { title: "Page faults", value: (row) => row.page_faults, show: number },
  ].filter(Boolean);
  const table = (grouping, search) =>
    sortable("operators", operatorRows(grouping, summary), [OPERATOR_COLUMN, ...grouping.columns, ...figures], search);
  return card("Operators", grouped(table), el("p.detail", {}, "Forward times are apportioned.", describeLimits(limits)));
}

/** `steps` are those of both runs, each for this much `work`. */
function comparedOperators(steps, work) {
  // A run with none, as from release 0.1, says nothing about what they cost.
  if (steps.some(({ operators }) => !operators.length)) return null;
  const table = (grouping, search) => {
    const pairs = new Map();
    steps.forEach((summary, side) => {
      for (const row of operatorRows(grouping, summary)) {
        const { op, shape, path, inferred } = row;
        const key = JSON.stringify([op, shape, path]);
        pairs.set(key, { ...pairs.get(key), op, shape, path, inferred, [side]: row });
      }
    });
    const rows = largestChangeFirst([...pairs.values()], "total_ms");
    return sortable("compared-operators", rows, [
      OPERATOR_COLUMN,
      ...grouping.columns,
      ...timeChange(rows, "total_ms"),
      relativeChange("Forward", "forward_ms"),
      relativeChange("Backward", "backward_ms"),
      relativeChange("Calls", "calls"),
      relativeChange("FLOPs", "flops"),
    ], search);
  };
  return card(`Operators, per ${work}`, grouped(table), el("p.detail", {}, "Forward times are apportioned."));
}

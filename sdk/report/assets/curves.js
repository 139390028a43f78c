// The charts of a run's curves, and of several runs' curves on top of each other.

const MAIN_PHASE = "train";
/** Which of the two horizontal axes was chosen last. */
let chosenAxis = 0;

/** The charts of a long run are in minutes or hours. */
function timeAxis(seconds) {
  const [size, name] = TIME_UNITS.slice(2, 5).findLast(([size]) => seconds >= 5 * size) ?? [1, "s"];
  return { name, size, field: "seconds", options: { x: `Time, ${name}`, range: [0, seconds / size || 1] } };
}

/** The curves whose points are steps. */
function stepCurves(histories) {
  return histories.flatMap(({ step_ms, values }) => [step_ms, ...Object.values(values).flatMap(Object.values)]);
}

function stepAxis(histories) {
  const ends = stepCurves(histories).filter(({ step }) => step.length).flatMap(({ step }) => [Math.min(...step), Math.max(...step)]);
  const [first, last] = [Math.min(...ends), Math.max(...ends)];
  return { size: 1, field: "step", options: { x: "Step", isWhole: true, range: first < last ? [first, last] : undefined } };
}

/** A curve as a chart's line, with its values in units of `unit`. Of several points at one x, the last counts. */
function lineOf(label, curve, { field, size }, { hasBand, unit = 1, ...style } = {}) {
  const indices = [...new Map(curve[field].map((x, index) => [x, index]))].sort(([a], [b]) => a - b).map(([, index]) => index);
  const column = (values, unit) => indices.map((index) => (values[index] == null ? null : values[index] / unit));
  const ys = [curve.mean, ...((hasBand && curve.bounds) || [])];
  return { label, points: [column(curve[field], size), ...ys.map((values) => column(values, unit))], ...style };
}

/** The names of the recorded values, with the loss first. */
function valueNames(histories) {
  const names = new Set(histories.flatMap(({ values }) => Object.keys(values)));
  return [...names].sort((a, b) => (b === "loss") - (a === "loss"));
}

function valueChart(title, lines, options) {
  return chart(title === "loss" ? "Loss" : title, lines, { ...options, y: title === "loss" ? "Loss" : title, fromZero: false });
}

/** A card of the charts that `draw(axis)` makes, by step or by time. */
function curvesCard(histories, seconds, draw, ...notes) {
  const holder = el("div.charts");
  const redraw = (index) => {
    chosenAxis = index;
    holder.replaceChildren(...draw(index ? timeAxis(seconds) : stepAxis(histories)).filter(Boolean));
  };
  const hint = el("p.detail", {}, notes.flat(), " Drag across a chart to zoom. With the keyboard, use the arrows, +, - and Escape.");
  const element = card("Curves", choices("Axis", ["Step", "Time"], redraw, chosenAxis), holder, hint);
  return Object.assign(element, { isEmpty: !holder.children.length });
}

function runCurves({ summary, history, findings }) {
  const byTime = timeAxis(summary.duration_s);
  // Phases take their colours from the end, and lines from the start.
  const phases = Object.entries(history.phases).map(([path, visits], index) => ({ path, visits, color: SERIES_COLORS - 1 - (index % 4) }));
  const shades = phases.flatMap(({ visits, color }) => visits.map((visit) => [...visit.map((time) => time / byTime.size), color]));
  const optionsOn = ({ options, field, size }) => ({
    ...options,
    shades: field === "seconds" ? shades : [],
    events: findings.filter(({ at }) => at).map(({ at, code }) => ({ x: at[field] / size, label: code })),
  });
  const length = byTime.options.range;
  const draw = (axis) => [
    ...valueNames([history]).map((name) => {
      const curves = Object.entries(history.values[name]).sort(([a], [b]) => (b === MAIN_PHASE) - (a === MAIN_PHASE));
      return valueChart(name, curves.map(([phase, curve]) => lineOf(phase, curve, axis)), optionsOn(axis));
    }),
    chart("Step time", [
      lineOf("measured", history.step_ms, axis, { hasBand: true }),
      lineOf("predicted", history.predicted_step_ms, axis, { dashed: true }),
    ], { ...optionsOn(axis), y: "Step, ms" }),
    chart("Power", history.power_w.map(([label, curve]) => lineOf(label, curve, byTime)), { ...optionsOn(byTime), y: "Power, W" }),
    chart(history.is_gpu_memory ? "GPU memory" : "Resident memory", [lineOf("in use", history.memory_bytes, byTime, { unit: MIB })], { ...optionsOn(byTime), y: "Memory, MiB" }),
    history.predicted_s.mean.length > 0 && chart("The run's length, as predicted along the way", [
      { label: summary.complete ? "measured" : "so far", points: [length, [length[1], length[1]]] },
      lineOf("predicted, with 90% interval", history.predicted_s, byTime, { hasBand: true, unit: byTime.size, dashed: true }),
    ], { ...optionsOn(byTime), y: `Length, ${byTime.name}`, fromZero: false }),
  ];
  const key = ({ path, color }) => {
    const element = el("span.key", {}, path);
    element.style.setProperty("--key", `var(--series-${color})`);
    return element;
  };
  const element = curvesCard([history], summary.duration_s, draw, phases.length > 0 && "Phases, over time:", phases.map(key));
  return !element.isEmpty && element;
}

/** Each of `runs` has a `label` and a `history`. Every value of every phase gets a chart. */
function overlaidCharts(runs, axis) {
  const lines = (curveOf) => runs.flatMap(({ label, history }, color) => (curveOf(history) ? [lineOf(label, curveOf(history), axis, { color })] : []));
  const histories = runs.map(({ history }) => history);
  const charts = valueNames(histories).flatMap((name) => {
    const phases = new Set([MAIN_PHASE, ...histories.flatMap(({ values }) => Object.keys(values[name] ?? {}))]);
    return [...phases].map((phase) => valueChart(phase === MAIN_PHASE ? name : `${phase}/${name}`, lines(({ values }) => values[name]?.[phase]), axis.options));
  });
  return [...charts, chart("Step time", lines(({ step_ms }) => step_ms), { ...axis.options, y: "Step, ms" })];
}

/** When the last step of any of these ended. */
function lastSeconds(histories) {
  return Math.max(0, ...stepCurves(histories).map(({ seconds }) => seconds.at(-1) ?? 0));
}

// The report of one run or of several.

/** The charts of a long run are in minutes or hours. */
function timeAxis(seconds) {
  const [size, name] = TIME_UNITS.slice(2, 5).findLast(([size]) => seconds >= 5 * size) ?? [1, "s"];
  const inUnits = (values) => values.map((value) => (value == null ? null : value / size));
  const options = { x: `Time, ${name}`, range: [0, seconds / size] };
  return { name, inUnits, options, over: ([times, ...rest]) => [inUnits(times), ...rest] };
}

function overTime({ summary, history }) {
  const { name, inUnits, options, over } = timeAxis(summary.duration_s);
  // Phases take their colours from the end, and lines from the start.
  const phases = Object.entries(history.phases).map(([path, visits], index) => ({ path, visits, color: SERIES_COLORS - 1 - (index % 4) }));
  options.shades = phases.flatMap(({ visits, color }) => visits.map((visit) => [...inUnits(visit), color]));
  const lines = (entries, columns) => entries.map(([label, points]) => ({ label, points: over(points).slice(0, columns) }));

  const predicted = history.predicted_s.map(inUnits);
  const measured = [options.range, options.range.map(() => options.range[1])];
  const charts = [
    chart("Step time", [
      { label: "measured", points: over(history.step_ms) },
      { label: "predicted", points: over(history.predicted_step_ms).slice(0, 2), dashed: true },
    ], { ...options, y: "Step, ms" }),
    chart("Loss", lines(Object.entries(history.loss), 2), { ...options, y: "Loss", fromZero: false }),
    chart("Power", lines(history.power_w, 2), { ...options, y: "Power, W" }),
    predicted[0].length > 0 && chart("The run's length, as predicted along the way", [
      { label: summary.complete ? "measured" : "so far", points: measured },
      { label: "predicted, with 90% interval", points: predicted, dashed: true },
    ], { ...options, y: `Length, ${name}`, fromZero: false }),
  ].filter(Boolean);

  const key = ({ path, color }) => {
    const element = el("span.key", {}, path);
    element.style.setProperty("--key", `var(--series-${color})`);
    return element;
  };
  const hint = el("p.detail", {}, phases.length > 0 && "Phases:", phases.map(key), " Drag across a chart to zoom, and double-click to go back.");
  return charts.length > 0 && card("Over time", el("div.charts", {}, charts), hint);
}

function tiles(summary) {
  const { step_ms, energy, emissions } = summary;
  const rate = summary.tokens_per_s ?? summary.samples_per_s;
  const figures = [
    ["Median step", step_ms.median, (ms) => duration(ms / 1e3), `p95 ${duration(step_ms.p95 / 1e3)}`],
    ["Throughput", rate, (value) => metric(value, ""), summary.tokens_per_s ? "tokens a second" : "samples a second"],
    ["Run", summary.duration_s, duration, `${summary.steps.toLocaleString("en")} steps`],
    ["Energy", energy.total_j, (value) => metric(value, "J"), energy.basis],
    ["Emissions", emissions.kg_co2e, (kg) => metric(1e3 * kg, "g"), `CO₂e, ${energy.basis}${emissions.assumed ? ", world's grid" : ""}`],
    ["Cost", summary.cost?.total_usd, (usd) => `$${usd < 1 ? usd.toPrecision(3) : usd.toFixed(2)}`, summary.complete ? "US dollars" : "so far"],
  ];
  const tile = ([label, value, show, note]) => el("div.tile", {}, el("span", {}, label), el("b", {}, show(value)), el("span", {}, note));
  return el("div.tiles", {}, figures.filter(([, value]) => value != null).map(tile));
}

function finding({ code, headline, layer, message }) {
  const heading = el("h3", {}, headline ?? "About these figures", el("code", {}, code), layer && el("code", {}, layer));
  return el(headline ? "section.finding.trouble" : "section.finding", { "data-code": code }, heading, el("p", {}, prose(message)));
}

function verdict(text, tone) {
  return el("h1", { "data-tone": tone }, prose(text));
}

function oneRun(run) {
  const { summary, findings } = run;
  return [
    verdict(summary.verdict, findings.some((found) => found.headline) ? "worse" : "better"),
    el("div.introduction", {}, run.introduction.flatMap((section) => section.blocks.map(block))),
    tiles(summary),
    findings.map(finding),
    run.advice.length > 0 && card("Advice", run.advice.flatMap((section) => section.blocks.map(block))),
    flameChart(summary),
    overTime(run),
    layerTable(summary),
    operatorTable(summary),
    healthTable(summary),
    memoryCards(run),
    cards(run.accounts),
  ];
}

function twoRuns(runs) {
  const { options, over } = timeAxis(Math.max(...runs.map((run) => run.summary.duration_s)));
  const both = (series) => runs.map(({ history }, side) => ({ label: "AB"[side], points: over(series(history) ?? [[], []]).slice(0, 2) }));
  const charts = [
    chart("Step time", both((history) => history.step_ms), { ...options, y: "Step, ms" }),
    chart("Loss", both((history) => history.loss.train), { ...options, y: "Loss", fromZero: false }),
  ].filter(Boolean);
  const introduce = (run, side) => el("p", {}, el("b", {}, `${"AB"[side]}: `), `${run.introduction[0].blocks[0].paragraph}. `, prose(`${run.summary.verdict} ${run.scope ?? ""}`));
  return [
    verdict(DATA.comparison.verdict),
    el("div.introduction", {}, runs.map(introduce)),
    cards(DATA.comparison.totals),
    comparedLayers(runs),
    comparedOperators(runs),
    charts.length > 0 && card("Over time", el("div.charts", {}, charts)),
  ];
}

{
  const { runs, comparison } = DATA;
  const label = ({ summary }, index) => `${comparison ? "AB"[index] : index + 1}: ${summary.name}`;
  const views = runs.map((run, index) => [label(run, index), () => oneRun(run)]);
  if (comparison) views.unshift(["A against B", () => twoRuns(runs)]);
  const tabs = views.map(([name], index) => el("button", { onclick: () => show(index) }, name));
  const main = frame(runs.map((run) => run.summary.name).join(", "), ...(tabs.length > 1 ? tabs : []));
  const show = (chosen) => {
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === chosen));
    main.replaceChildren(...views[chosen][1]().flat().filter(Boolean));
  };
  show(0);
}

// The report of one run or of several.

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

/** A finding's layer is a button, if the table has its row. */
function finding({ code, headline, layer, message }, { layers }) {
  const onclick = () => document.getElementById("layers").showRow(layer);
  const hasRow = layers.some(({ path }) => path === layer);
  const name = layer && (hasRow ? el("button.link", { onclick, title: "Show its row" }, el("code", {}, layer)) : el("code", {}, layer));
  const heading = el("h3", {}, headline ?? "About these figures", el("code", {}, code), name);
  return el(headline ? "section.finding.trouble" : "section.finding", { "data-code": code }, heading, el("p", {}, prose(message)));
}

function oneRun(run) {
  const { summary, findings, is_dead, state } = run;
  return [
    verdict(is_dead ? `${state} ${summary.verdict}` : summary.verdict, is_dead || findings.some((found) => found.headline) ? "worse" : "better"),
    el("div.introduction", {}, run.introduction.flatMap((section) => section.blocks.map(block))),
    tiles(summary),
    findings.map((found) => finding(found, summary)),
    run.advice.length > 0 && card("Advice", run.advice.flatMap((section) => section.blocks.map(block))),
    flameChart(summary, findings),
    operatorTable(summary),
    layerTable(summary, findings),
    runCurves(run),
    cards(run.values),
    healthTable(summary),
    memoryCards(run),
    cards(run.accounts),
  ];
}

function twoRuns(runs, comparison) {
  const labelled = runs.map(({ history }, side) => ({ label: "AB"[side], history }));
  const histories = runs.map(({ history }) => history);
  const curves = curvesCard(histories, lastSeconds(histories), (axis) => overlaidCharts(labelled, axis));
  const introduce = (run, side) => el("p", {}, el("b", {}, `${"AB"[side]}: `), `${run.introduction[0].blocks[0].paragraph}. `, prose([run.state, run.summary.verdict, run.scope].filter(Boolean).join(" ")));
  const steps = [runs[0].summary, comparison.scaled ?? runs[1].summary];
  return [
    verdict(comparison.verdict),
    el("div.introduction", {}, runs.map(introduce)),
    cards(comparison.totals),
    comparedLayers(steps, comparison.work),
    comparedOperators(steps, comparison.work),
    !curves.isEmpty && curves,
  ];
}

// The address names the view, so that reloading and going back keep it.
{
  const { runs, comparison, table } = DATA;
  const linkTo = (index) => `#run-${index + 1}`;
  const label = ({ summary }, index) => `${comparison ? "AB"[index] : index + 1}: ${summary.name}`;
  const views = runs.map((run, index) => ({ hash: linkTo(index), name: label(run, index), title: run.id, make: () => oneRun(run) }));
  if (comparison) views.unshift({ hash: "#compared", name: "A against B", make: () => twoRuns(runs, comparison) });
  if (table) views.unshift({ hash: "#all", name: "All runs", make: () => manyRuns(table, linkTo) });
  const tabs = views.map(({ name, title, hash }) => el("button", { title, onclick: () => ((location.hash = hash), show()) }, name));
  const main = frame(table ? "runs" : runs.map((run) => run.summary.name).join(", "), ...(tabs.length > 1 ? tabs : []));
  let shown;
  const show = () => {
    const view = views.find(({ hash }) => hash === location.hash) ?? views[0];
    if (view === shown) return;
    if (shown) scrollTo(0, 0);
    shown = view;
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", views[index] === view));
    main.replaceChildren(...view.make().flat().filter(Boolean));
  };
  addEventListener("hashchange", show);
  show();
}

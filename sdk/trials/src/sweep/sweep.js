// The page of a sweep: its conclusion, the Pareto front of time against energy, and its tables.
{
  const points = DATA.points.toSorted((a, b) => a.time - b.time);
  const unitOf = (values, units) => units.findLast(([size]) => Math.max(...values) >= size) ?? units[0];
  const [seconds, timeUnit] = unitOf(points.map((point) => point.time), TIME_UNITS);
  const [joules, energyUnit] = unitOf(points.map((point) => point.energy), [[1e-6, "µJ"], [1e-3, "mJ"], [1, "J"], [1e3, "kJ"], [1e6, "MJ"]]);
  const x = (point) => point.time / seconds;
  const y = (point, side = 0) => (point.energy + side * (point.margin ?? 0)) / joules;
  const series = (chosen) => [chosen.map(x), chosen.map((point) => y(point))];

  const [minX, maxX] = [x(points[0]), x(points.at(-1))];
  const padding = 0.15 * (maxX - minX || maxX);
  const figure = chart("Energy against time, with 95% intervals of the energy", [
    { label: "Pareto-optimal", points: series(points.filter((point) => point.front)), dots: true, joined: true },
    { label: "slower and uses more energy", points: series(points.filter((point) => !point.front)), dots: true },
  ], {
    x: `Time per ${DATA.unit}, ${timeUnit}`,
    y: `Energy per ${DATA.unit}, ${energyUnit}`,
    range: [Math.max(0, minX - padding), maxX + padding],
    fromZero: true,
    height: 360,
    marks: points.map((point) => ({ x: x(point), y: y(point), low: y(point, -1), high: y(point, 1), label: points.length <= 20 ? point.label : "" })),
  });
  frame("sweep").append(
    el("h1", {}, prose(DATA.conclusion)),
    el("div.introduction", {}, DATA.caveats.map((text) => el("p", {}, prose(text)))),
    card("Pareto front", figure),
    ...cards(DATA.tables),
  );
}

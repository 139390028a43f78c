// The page of a sweep: its verdict, its front of time against energy, and its tables.
{
  const points = DATA.points.toSorted((a, b) => a.time - b.time);
  const unitOf = (values, units) => units.findLast(([size]) => Math.max(...values) >= size) ?? units[0];
  const [seconds, timeUnit] = unitOf(points.map((it) => it.time), TIME_UNITS);
  const [joules, energyUnit] = unitOf(points.map((it) => it.energy), [[1e-6, "µJ"], [1e-3, "mJ"], [1, "J"], [1e3, "kJ"], [1e6, "MJ"]]);
  const x = (point) => point.time / seconds;
  const y = (point, side = 0) => (point.energy + side * (point.margin ?? 0)) / joules;
  const series = (chosen) => [chosen.map(x), chosen.map((point) => y(point))];

  const [least, most] = [x(points[0]), x(points.at(-1))];
  const room = 0.15 * (most - least || most);
  const figure = chart("Energy against time, with 95% intervals of the energy", [
    { label: "on the front", points: series(points.filter((it) => it.front)), dots: true, joined: true },
    { label: "beaten in both", points: series(points.filter((it) => !it.front)), dots: true },
  ], {
    x: `Time per ${DATA.unit}, ${timeUnit}`,
    y: `Energy per ${DATA.unit}, ${energyUnit}`,
    range: [Math.max(0, least - room), most + room],
    fromZero: true,
    height: 360,
    marks: points.map((point) => ({ x: x(point), y: y(point), low: y(point, -1), high: y(point, 1), label: points.length <= 20 ? point.label : "" })),
  });
  frame("sweep").append(
    el("h1", {}, prose(DATA.verdict)),
    el("div.introduction", {}, DATA.remarks.map((text) => el("p", {}, prose(text)))),
    card("The front", figure),
    ...cards(DATA.tables),
  );
}

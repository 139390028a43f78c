// The page of a sweep: its conclusion, the Pareto front of time against energy, what was learnt, and its tables.
{
  const { points } = DATA;
  const unitOf = (field, units) => units.findLast(([size]) => Math.max(...points.map((point) => point[field])) >= size) ?? units[0];
  const [seconds, timeUnit] = unitOf("time", TIME_UNITS);
  const [joules, energyUnit] = unitOf("energy", [[1e-6, "µJ"], [1e-3, "mJ"], [1, "J"], [1e3, "kJ"], [1e6, "MJ"]]);
  const energyAxis = `Energy ${DATA.work}, ${energyUnit}`;

  /** `place` gives a point's x, y and the margin of y. Each of `groups` is a line with the points that it `has`. */
  const scatter = (title, place, groups, options) => {
    const placed = points.map((point) => ({ ...point, ...place(point) })).filter(({ y }) => y != null).sort((a, b) => a.x - b.x);
    if (!placed.length) return null;
    const [minX, maxX] = [placed[0].x, placed.at(-1).x];
    const padding = 0.15 * (maxX - minX || maxX);
    const line = ({ has, ...style }) => ({ ...style, dots: true, points: ["x", "y"].map((axis) => placed.filter(has).map((point) => point[axis])) });
    const mark = ({ x, y, margin, label }) => ({ x, y, low: y - (margin ?? 0), high: y + (margin ?? 0), label: placed.length <= 20 ? label : "" });
    return chart(title, groups.map(line), { ...options, range: [Math.max(0, minX - padding), maxX + padding], height: 360, marks: placed.map(mark) });
  };
  const front = scatter(
    "Energy against time, with 95% intervals of the energy",
    ({ time, energy, margin }) => ({ x: time / seconds, y: energy / joules, margin: margin / joules }),
    [{ label: "Pareto-optimal", has: (point) => point.front, joined: true }, { label: "the others", has: (point) => !point.front }],
    { x: `Time ${DATA.work}, ${timeUnit}`, y: energyAxis },
  );
  const learnt = scatter(
    `The last ${DATA.value} against energy`,
    ({ energy, value, value_margin }) => ({ x: energy / joules, y: value, margin: value_margin }),
    [{ label: DATA.value, has: () => true }],
    { x: energyAxis, y: DATA.value, fromZero: false },
  );
  frame("sweep").append(...[
    el("h1", {}, prose(DATA.conclusion)),
    el("div.introduction", {}, DATA.caveats.map((text) => el("p", {}, prose(text)))),
    front && card("Pareto front", front),
    learnt && card("What was learnt", learnt),
    ...cards(DATA.tables),
  ].filter(Boolean));
}

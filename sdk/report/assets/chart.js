// Line charts, drawn by uPlot.

const CHART_HEIGHT = 220;
const SERIES_COLORS = 6;
/** A line has a readout where one of its points is this near. */
const READOUT_PX = 8;

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function seriesColor(index, opacity = "") {
  return themed(`series-${index % SERIES_COLORS}`) + opacity;
}

/**
 * Each of `lines` has a `label` and `points`, which are lists of x, y and, for a band, low and high.
 * `options` has the axes' labels `x` and `y`, and may have `shades`, `marks`, `events`, a `range` of x,
 * a `height`, and a `readout` that names what is at an x.
 */
function chart(title, lines, options) {
  lines = lines.filter((line) => line.points[1].some((value) => value != null));
  if (!lines.length) return null;
  const keys = "Arrow keys read it, + and - zoom, and Escape goes back.";
  const plot = el("div.plot", { tabindex: 0, role: "group", "aria-label": `${title}. ${keys}` });
  const reset = el("button", { hidden: "" }, "Reset zoom");
  const attributes = { "data-chart": title, "data-events": JSON.stringify(options.events ?? []) };
  const figure = el("figure", attributes, el("figcaption", {}, title, reset), plot);
  let drawn;
  const whole = options.range ?? extent(lines);
  const zoom = zoomControls(plot, reset, whole, () => drawn);
  const draw = () => {
    drawn?.destroy();
    if (plot.clientWidth) drawn = new uPlot(chartOptions(plot, lines, options, zoom), chartData(lines), plot);
  };
  const onTheme = () => (plot.isConnected ? draw() : removeEventListener("theme", onTheme));
  addEventListener("theme", onTheme);
  // In the next frame, as drawing changes the height that is being observed.
  const onResize = () => drawn?.width !== plot.clientWidth && requestAnimationFrame(draw);
  new ResizeObserver(onResize).observe(plot);
  return figure;
}

function extent(lines) {
  const ends = lines.flatMap(({ points: [xs] }) => [xs[0], xs.at(-1)]);
  const [min, max] = [Math.min(...ends), Math.max(...ends)];
  return min < max ? [min, max] : [min - 1, max + 1];
}

/** The point that a line shows for the x that is pointed at. Before its first one, and far from any, there is none. */
function readoutIndex(u, series, pointed) {
  const [xs, ys] = [u.data[0], u.data[series]];
  if (series === 0 || pointed == null) return pointed;
  const distance = (index) => Math.abs(u.valToPos(xs[index], "x") - u.valToPos(xs[pointed], "x"));
  const before = ys.findLastIndex((y, index) => index <= pointed && y !== undefined);
  const after = ys.findIndex((y, index) => index > pointed && y !== undefined);
  const nearest = after >= 0 && before >= 0 && distance(after) < distance(before) ? after : before;
  return nearest >= 0 && distance(nearest) <= READOUT_PX ? nearest : null;
}

function chartData(lines) {
  return uPlot.join(lines.map((line) => line.points));
}

function chartOptions(plot, lines, { x, y, shades = [], marks = [], events = [], readout, isWhole, fromZero = true, height = CHART_HEIGHT }, zoom) {
  const axis = (label) => ({
    label,
    labelSize: 18,
    labelFont: "12px system-ui, sans-serif",
    font: "12px system-ui, sans-serif",
    stroke: themed("muted"),
    grid: { stroke: themed("line"), width: 1 },
    ticks: { show: false },
  });
  const showX = (value) => (isWhole && value != null ? Math.round(value).toLocaleString("en") : number(value));
  const series = [{ label: x, value: (_, value) => [showX(value), value != null && readout?.(value)].filter(Boolean).join(", in ") }];
  const bands = [];
  lines.forEach(({ label, points, dashed, dots, joined, color }, index) => {
    const stroke = seriesColor(color ?? index);
    const hasDots = dots || points[0].length <= 10;
    series.push({
      label,
      stroke,
      width: dots && !joined ? 0 : 1.5,
      dash: dashed ? [6, 4] : undefined,
      points: { show: hasDots, size: dots ? 9 : 6, fill: stroke },
      value: (_, value) => recorded(value),
    });
    if (points.length > 2) {
      const edge = { class: "edge", width: 0, stroke: "transparent", points: { show: false } };
      series.push({ ...edge }, { ...edge });
      bands.push({ series: [series.length - 1, series.length - 2], fill: seriesColor(index, "2e") });
    }
  });
  const pin = (u) => (u.root.dataset.range = [u.scales.x.min, u.scales.x.max].join(" "));
  return {
    width: plot.clientWidth,
    height,
    series,
    bands,
    scales: {
      x: { time: false, range: zoom.range },
      y: { range: (_, min, max) => uPlot.rangeNum(fromZero ? Math.min(0, min) : min, Math.max(max, ...marks.map((mark) => Math.min(mark.high, 1.5 * mark.y))), 0.1, true) },
    },
    axes: [
      { ...axis(x), size: 28, ...(isWhole && { filter: (_, ticks) => ticks.map((tick) => (Number.isInteger(tick) ? tick : null)) }) },
      { ...axis(y), size: 56, values: (_, ticks) => ticks.map(recorded) },
    ],
    cursor: {
      points: { show: false },
      dataIdx: readoutIndex,
      bind: { mousedown: () => null, dblclick: () => null },
    },
    hooks: { drawAxes: [(u) => shade(u, shades, marks)], draw: [(u) => markEvents(u, events)], setScale: [pin] },
  };
}

/** Each of `events` has an `x` and a `label`, and is a vertical line. */
function markEvents(u, events) {
  const { ctx, bbox } = u;
  ctx.save();
  Object.assign(ctx, { fillStyle: themed("worse"), textBaseline: "top", font: `${12 * devicePixelRatio}px system-ui, sans-serif` });
  events.filter(({ x }) => x >= u.scales.x.min && x <= u.scales.x.max).forEach(({ x, label }, index) => {
    const left = u.valToPos(x, "x", true);
    const side = left < bbox.left + bbox.width / 2 ? 1 : -1;
    ctx.fillRect(left - devicePixelRatio, bbox.top, 2 * devicePixelRatio, bbox.height);
    ctx.textAlign = side > 0 ? "left" : "right";
    ctx.fillText(label, left + 5 * side * devicePixelRatio, bbox.top + 14 * index * devicePixelRatio);
  });
  ctx.restore();
}

/** Each of `shades` is a start, an end and a colour's number. Each of `marks` labels a point and its interval. */
function shade(u, shades, marks) {
  const { ctx, bbox } = u;
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  for (const [start, end, color] of shades) {
    const [left, right] = [start, end].map((x) => u.valToPos(x, "x", true));
    ctx.fillStyle = seriesColor(color, "26");
    ctx.fillRect(left, bbox.top, Math.max(1, right - left), bbox.height);
  }
  Object.assign(ctx, { fillStyle: themed("text"), textAlign: "left", textBaseline: "bottom" });
  ctx.strokeStyle = themed("muted");
  for (const { x, y, low, high, label } of marks) {
    const [left, top] = [u.valToPos(x, "x", true), (value) => u.valToPos(value, "y", true)];
    ctx.strokeRect(left, top(high), 0, top(low) - top(high));
    const [gap, { width }] = [8 * devicePixelRatio, ctx.measureText(label)];
    const fits = left + gap + width <= u.bbox.left + u.bbox.width;
    ctx.fillText(label, fits ? left + gap : left - gap - width, top(y) - 4 * devicePixelRatio);
  }
  ctx.restore();
}

// Line charts, drawn by uPlot.

const CHART_HEIGHT = 220;
const SERIES_COLORS = 6;

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function seriesColor(index, opacity = "") {
  return themed(`series-${index % SERIES_COLORS}`) + opacity;
}

/**
 * Each of `lines` has a `label` and `points`, which are lists of x, y and, for a band, low and high.
 * `options` has the axes' labels `x` and `y`, and may have `shades`, `marks`, a `range` of x, a `height`,
 * and a `readout` that names what is at an x.
 */
function chart(title, lines, options) {
  lines = lines.filter((line) => line.points[1].some((value) => value != null));
  if (!lines.length) return null;
  const plot = el("div.plot");
  const figure = el("figure", { "data-chart": title }, el("figcaption", {}, title), plot);
  let drawn;
  const draw = () => {
    drawn?.destroy();
    if (plot.clientWidth) drawn = new uPlot(chartOptions(plot, lines, options), chartData(lines), plot);
  };
  const onTheme = () => (plot.isConnected ? draw() : removeEventListener("theme", onTheme));
  addEventListener("theme", onTheme);
  // In the next frame, as drawing changes the height that is being observed.
  const onResize = () => drawn?.width !== plot.clientWidth && requestAnimationFrame(draw);
  new ResizeObserver(onResize).observe(plot);
  return figure;
}

function chartData(lines) {
  return uPlot.join(lines.map((line) => line.points));
}

function chartOptions(plot, lines, { x, y, shades = [], marks = [], readout, range, fromZero = true, height = CHART_HEIGHT }) {
  const axis = (label) => ({
    label,
    labelSize: 18,
    labelFont: "12px system-ui, sans-serif",
    font: "12px system-ui, sans-serif",
    stroke: themed("muted"),
    grid: { stroke: themed("line"), width: 1 },
    ticks: { show: false },
  });
  const series = [{ label: x, value: (_, value) => [number(value), value != null && readout?.(value)].filter(Boolean).join(", in ") }];
  const bands = [];
  lines.forEach(({ label, points, dashed, dots, joined }, index) => {
    const stroke = seriesColor(index);
    const hasDots = dots || points[0].length <= 10;
    series.push({
      label,
      stroke,
      width: dots && !joined ? 0 : 1.5,
      dash: dashed ? [6, 4] : undefined,
      points: { show: hasDots, size: dots ? 9 : 6, fill: stroke },
      value: (_, value) => number(value),
    });
    if (points.length > 2) {
      const edge = { class: "edge", width: 0, stroke: "transparent", points: { show: false } };
      series.push({ ...edge }, { ...edge });
      bands.push({ series: [series.length - 1, series.length - 2], fill: seriesColor(index, "2e") });
    }
  });
  const pin = (u) => (u.root.dataset.range = [u.scales.x.min, u.scales.x.max].join(" "));
  let isZoomed = false;
  return {
    width: plot.clientWidth,
    height,
    series,
    bands,
    scales: {
      x: { time: false, range: (_, min, max) => (range && !isZoomed ? range : [min, max]) },
      y: { range: (_, min, max) => uPlot.rangeNum(fromZero ? Math.min(0, min) : min, Math.max(max, ...marks.map((mark) => Math.min(mark.high, 1.5 * mark.y))), 0.1, true) },
    },
    axes: [{ ...axis(x), size: 28 }, { ...axis(y), size: 56 }],
    cursor: {
      points: { show: false },
      bind: {
        mousedown: (_, __, handler) => (event) => ((isZoomed = true), handler(event)),
        dblclick: (_, __, handler) => (event) => ((isZoomed = false), handler(event)),
      },
    },
    hooks: { drawAxes: [(u) => shade(u, shades, marks)], setScale: [pin] },
  };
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

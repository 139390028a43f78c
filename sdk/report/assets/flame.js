// The mean step as a flame chart: its parts on top, each layer under the one that calls it, and
// operators under their layer.

const FLAME_ROW_PX = 24;
/** A narrower frame is left out until it is zoomed to. */
const LEAST_FRAME_SHARE = 0.0008;

/** A layer's path, without its parent's as a prefix. */
function shortName({ path, parent }) {
  return parent && path.startsWith(`${parent}.`) ? path.slice(parent.length + 1) : path;
}

/** Parts of a path that say nothing alone. */
const VAGUE_PART = /^(\d+|self)$/;

/** As many of a name's last parts as fit, since its end is what tells it apart. `path` may have to supply more. */
function fitted({ name, path }, pixels) {
  const parts = (path ?? name).split(".");
  const least = parts.length - Math.max(0, parts.findLastIndex((part) => !VAGUE_PART.test(part)));
  const last = (count) => parts.slice(-count).join(".");
  let count = Math.max(least, name.split(".").length);
  while (count > least && 7 * last(count).length > pixels - 5) count--;
  return pixels > 36 ? last(count) : "";
}

/** The frame that an arrow key leads to: the next in its row, the one above, or the first below. */
function neighbour(frames, from, key) {
  const inRow = (depth) => frames.filter((frame) => frame.depth === depth);
  const middle = (frame) => frame.start + frame.ms / 2;
  const covers = (outer, inner) => middle(inner) >= outer.start && middle(inner) <= outer.start + outer.ms;
  const row = inRow(from.depth);
  return {
    ArrowLeft: row[row.indexOf(from) - 1],
    ArrowRight: row[row.indexOf(from) + 1],
    ArrowUp: inRow(from.depth - 1).find((frame) => covers(frame, from)),
    ArrowDown: inRow(from.depth + 1).find((frame) => covers(from, frame)),
  }[key];
}

function childrenByParent(layers) {
  const children = new Map();
  for (const layer of layers) {
    if (!children.has(layer.parent)) children.set(layer.parent, []);
    children.get(layer.parent).push(layer);
  }
  return children;
}

function flameFrames({ layers, breakdown_ms }) {
  const children = childrenByParent(layers);
  const frames = [];
  // A layer's own time follows that of the layers inside it, with the slowest operator first.
  const addOperators = ({ path, operators }, part, start, depth) => {
    const times = operators.map((operator) => [operator.op, operator[`${part}_ms`]]).filter(([, ms]) => ms);
    for (const [op, ms] of times.sort((a, b) => b[1] - a[1])) {
      frames.push({ name: op, op, layer: path, part, start, ms, depth });
      start += ms;
    }
  };
  /** Adds the layers inside `parent`, and returns where the last one ends. */
  const descend = (parent, part, start, depth) => {
    const inside = children.get(parent) ?? [];
    // A damaged file may name a layer as its own ancestor.
    if (depth > 64) return start;
    for (const layer of part === "backward" ? inside.toReversed() : inside) {
      const ms = layer[`${part}_ms`];
      if (!ms) continue;
      const { path, inferred } = layer;
      frames.push({ name: shortName(layer), path, inferred, part, start, ms, depth });
      addOperators(layer, part, descend(path, part, start, depth + 1), depth + 1);
      start += ms;
    }
    return start;
  };
  let start = 0;
  for (const [part, ms] of Object.entries(breakdown_ms)) {
    if (!ms) continue;
    frames.push({ name: part, path: part, part, start, ms, depth: 0 });
    if (part === "forward" || part === "backward") descend(null, part, start, 1);
    start += ms;
  }
  return [frames, start];
}

/** Round times from 0 to `ms`, about `count` of them. */
function ticks(ms, count) {
  const power = 10 ** Math.floor(Math.log10(ms / count));
  const stride = power * [1, 2, 5, 10].find((factor) => factor * power * count >= ms);
  return Array.from({ length: Math.floor((0.93 * ms) / stride) + 1 }, (_, index) => index * stride);
}

/** Tells the kinds of frame apart, if there is more than one. */
function flameLegend(frames) {
  const kinds = [
    ["span.swatch.inferred", "inferred layer", (frame) => frame.inferred],
    ["span.swatch.operator", "operator", (frame) => frame.op != null],
  ].filter(([, , isOne]) => frames.some(isOne));
  const swatches = [["span.swatch", "layer"], ...kinds].map(([spec, name]) => el(spec, {}, name));
  return kinds.length > 0 && el("p.legend", { "data-part": "forward" }, el("span.detail", {}, "Key"), swatches);
}

function flameChart(steps, findings) {
  const [frames, wholeMs] = flameFrames(steps);
  if (!frames.length) return null;
  const whole = { start: 0, ms: wholeMs, depth: 0 };
  const [canvas, axis, detail] = [el("div.flame", { role: "group", "aria-label": "Flame chart" }), el("div.flame-axis"), el("p.detail")];
  const troubled = troubledLayers(findings);
  // Only the current frame is a stop of the Tab key. The arrow keys lead to the others.
  let [current, elements] = [frames[0], new Map()];
  const setCurrent = (frame) => {
    elements.get(current)?.setAttribute("tabindex", -1);
    current = elements.has(frame) ? frame : elements.keys().next().value;
    elements.get(current)?.setAttribute("tabindex", 0);
    return elements.get(current);
  };
  const zoomAndFocus = (view, frame) => (zoom(view), setCurrent(frame)?.focus({ preventScroll: true }));
  canvas.addEventListener("keydown", (event) => {
    if (event.key === "Escape") return zoomAndFocus(whole, current);
    if (!event.key.startsWith("Arrow") || event.altKey) return;
    event.preventDefault();
    setCurrent(neighbour([...elements.keys()], current, event.key) ?? current).focus();
  });
  const reset = el("button", { id: "flame-reset", onclick: () => zoomAndFocus(whole, current) }, "Whole step");
  const describe = ({ path, inferred, op, layer, part, ms, depth }) => {
    const name = op != null ? `${op} in ${layer}` : `${path}${inferred ? " (inferred)" : ""}`;
    const basis = part === "forward" && (op != null || inferred) ? ", apportioned" : "";
    return `${name}${depth ? `, ${part}` : ""}: ${duration(ms / 1e3)}, ${percent(ms / wholeMs)} of the step${basis}`;
  };

  const draw = (view, frame) => {
    const left = Math.max(0, (frame.start - view.start) / view.ms);
    const width = Math.min(1, (frame.start + frame.ms - view.start) / view.ms) - left;
    if (width < LEAST_FRAME_SHARE) return [];
    const show = () => (detail.textContent = describe(frame));
    // The second click of a double one would undo the first.
    const onclick = (event) => event.detail <= 1 && zoomAndFocus(frame === view ? whole : frame, frame);
    const listeners = { onclick, onmouseenter: show, onfocus: show };
    const { part, path, op, layer } = frame;
    const attributes = { "data-part": part, "data-path": path, "data-op": op, "data-layer": layer, "data-trouble": troubled.get(path), tabindex: -1, title: describe(frame) };
    const label = fitted(frame, width * (canvas.clientWidth || Math.min(innerWidth, 1180) - 60));
    const element = el("button.frame", { ...attributes, ...listeners }, label);
    element.classList.toggle("alternate", frame.depth % 2 === 1);
    element.classList.toggle("inferred", Boolean(frame.inferred));
    element.classList.toggle("operator", op != null);
    element.classList.toggle("untracked", op === UNTRACKED);
    const top = `${frame.depth * FLAME_ROW_PX}px`;
    Object.assign(element.style, { left: `${100 * left}%`, width: `${100 * width}%`, top });
    return [[frame, element]];
  };
  const zoom = (view) => {
    elements = new Map(frames.flatMap((frame) => draw(view, frame)));
    canvas.replaceChildren(...elements.values());
    setCurrent(current);
    const tick = (ms) => {
      const element = el("span", {}, `${number(ms)} ms`);
      element.style.left = `${(100 * ms) / view.ms}%`;
      return element;
    };
    axis.replaceChildren(...ticks(view.ms, innerWidth < 600 ? 4 : 8).map(tick));
    reset.disabled = view === whole;
    detail.textContent = view === whole ? "Choose a frame to zoom to it. Arrow keys move, and Escape goes back." : describe(view);
  };
  const rows = frames.reduce((most, frame) => Math.max(most, frame.depth + 1), 0);
  canvas.style.height = `${rows * FLAME_ROW_PX}px`;
  zoom(whole);
  const title = steps.steps === steps.warmup_steps ? "A warm-up step" : "The mean step";
  return card(title, axis, canvas, flameLegend(frames), el("div.bar", {}, detail, reset));
}

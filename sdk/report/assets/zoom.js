// Zooms and reads a chart with a mouse, a finger or the keyboard.

/** A shorter drag is a click. */
const LEAST_DRAG_PX = 8;

/** `whole` is the range of x, and `drawn` gives the uPlot. Returns the `range` to draw. */
function zoomControls(plot, reset, whole, drawn) {
  let [range, dragStart, read] = [whole, null, -1];
  const zoomTo = ([min, max]) => {
    const [from, to] = [Math.max(min, whole[0]), Math.min(max, whole[1])];
    if (!(to - from > 1e-6 * (whole[1] - whole[0]))) return;
    range = [from, to];
    reset.hidden = from === whole[0] && to === whole[1];
    drawn().setScale("x", { min: from, max: to });
  };
  const leftOf = (event) => {
    const box = drawn().over.getBoundingClientRect();
    return Math.min(Math.max(event.clientX - box.left, 0), box.width);
  };
  const select = (from, to) => drawn().setSelect({ left: Math.min(from, to), width: Math.abs(to - from), top: 0, height: drawn().over.clientHeight }, false);
  const endDrag = () => ((dragStart = null), select(0, 0));

  /** Moves the cursor to a point, and the range with it. */
  const readAt = (index) => {
    const xs = drawn().data[0];
    const x = xs[(read = Math.min(Math.max(index, 0), xs.length - 1))];
    const shift = Math.min(0, x - range[0]) + Math.max(0, x - range[1]);
    drawn().batch(() => zoomTo(range.map((end) => end + shift)));
    drawn().setCursor({ left: drawn().valToPos(x, "x"), top: 0 });
  };
  const zoomBy = (factor) => {
    const centre = drawn().data[0][read] ?? (range[0] + range[1]) / 2;
    drawn().batch(() => zoomTo(range.map((end) => centre + factor * (end - centre))));
    if (read >= 0) readAt(read);
  };
  const keys = {
    ArrowRight: (stride) => readAt(read + stride),
    ArrowLeft: (stride) => readAt(read - stride),
    Home: () => readAt(0),
    End: () => readAt(Infinity),
    "+": () => zoomBy(0.5),
    "=": () => zoomBy(0.5),
    "-": () => zoomBy(2),
    Escape: () => zoomTo(whole),
  };

  const listeners = {
    pointerdown(event) {
      if (event.button !== 0 || !drawn().over.contains(event.target)) return;
      dragStart = leftOf(event);
      event.target.setPointerCapture(event.pointerId);
      drawn().setCursor({ left: dragStart, top: 0 });
    },
    pointermove: (event) => dragStart != null && select(dragStart, leftOf(event)),
    pointerup(event) {
      if (dragStart == null) return;
      const ends = [dragStart, leftOf(event)].sort((a, b) => a - b);
      endDrag();
      if (ends[1] - ends[0] >= LEAST_DRAG_PX) zoomTo(ends.map((left) => drawn().posToVal(left, "x")));
    },
    pointercancel: endDrag,
    dblclick: () => zoomTo(whole),
    keydown(event) {
      if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys[event.key](event.shiftKey ? 20 : 1);
    },
  };
  for (const [type, listener] of Object.entries(listeners)) plot.addEventListener(type, listener);
  reset.onclick = () => (zoomTo(whole), plot.focus());
  return { range: () => range };
}

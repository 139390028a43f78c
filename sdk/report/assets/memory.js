// The memory through the step with the highest peak.

const MIB = 1024 ** 2;

function memoryChart({ step, points }) {
  // Each line starts at the end of the one before, so that they join up.
  const line = (pass) => {
    const own = points.filter((point, index) => point.pass === pass || (points[index + 1]?.pass === pass && point.pass !== pass));
    return { label: pass, points: [own.map((point) => point.ms), own.map((point) => point.bytes / MIB)] };
  };
  const peak = points.reduce((a, b) => (b.bytes > a.bytes ? b : a));
  const height = peak.bytes / MIB;
  return chart(`Memory through step ${step}`, ["forward", "backward", "optimizer"].map(line), {
    x: "Time, ms",
    y: "Allocated, MiB",
    marks: [{ x: peak.ms, y: height, low: 0, high: height, label: `${bytes(peak.bytes)} in ${peak.path}` }],
    readout: (ms) => points.find((point) => point.ms >= ms)?.path,
  });
}

/** The most that is allocated while each layer runs, in the order of the forward pass. */
function memoryByLayer(points) {
  const rows = new Map();
  for (const { pass, path, bytes } of points.filter((point) => point.pass !== "optimizer")) {
    const row = rows.get(path) ?? { path };
    rows.set(path, { ...row, [pass]: Math.max(row[pass] ?? 0, bytes) });
  }
  const most = Math.max(...points.map((point) => point.bytes));
  const column = (title, pass) => ({ title, help: "The most that is allocated then", value: (row) => row[pass], show: bytes, bar: (row) => row[pass] / most });
  return sortable("memory-layers", [...rows.values()], [
    { title: "Layer", isName: true, value: (row) => row.path },
    column("In its forward pass", "forward"),
    column("In its backward pass", "backward"),
  ], searchBox("Filter memory by layer"));
}

function largestTensors({ largest_tensors, training_peak_bytes }) {
  return sortable("tensors", largest_tensors, [
    { title: "Largest tensors at the peak", isName: true, value: (row) => row.layer },
    { title: "Operator", isName: true, value: (row) => row.op },
    { title: "Shape", isName: true, value: (row) => row.shape },
    { title: "Tensors", value: (row) => row.count, show: number },
    { title: "Size", value: (row) => row.bytes, show: bytes, bar: (row) => row.bytes / training_peak_bytes },
  ], searchBox("Filter tensors"));
}

function memoryCards({ summary, memory }) {
  if (!memory?.points.length || !summary.memory) return [];
  const note = "This is worked out from the step's graph. Point at the chart to see which layer is running.";
  return [
    card("Memory through a step", el("div.charts", {}, memoryChart(memory)), el("p.detail", {}, note), largestTensors(summary.memory)),
    card("Memory by layer", memoryByLayer(memory.points)),
  ];
}

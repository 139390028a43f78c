// The tables of layers: of one run, and of two that are compared.

const LAYER_COLUMN = {
  title: "Layer",
  isName: true,
  value: (row) => row.path,
  short: shortName,
  depth: (row) => row.depth,
  isInferred: (row) => row.inferred,
};

function inferredNote(rows) {
  const note = "An inferred layer is not marked in the program. It is found from the graph and the variables' names, and its forward time is apportioned.";
  return rows.some((row) => row.inferred) && el("p.detail", {}, note);
}

/** Each layer after its parent, and the costliest of siblings first. */
function asTree(layers) {
  const children = childrenByParent(layers);
  const below = (parent, depth) => {
    const inside = children.get(parent) ?? [];
    children.delete(parent);
    inside.sort((a, b) => b.total_ms - a.total_ms);
    return inside.flatMap((layer) => [{ ...layer, depth }, ...below(layer.path, depth + 1)]);
  };
  return below(null, 0);
}

/** The code of each problem that names a layer, by that layer's path. */
function troubledLayers(findings) {
  return new Map(findings.filter(({ headline, layer }) => headline && layer).toReversed().map(({ layer, code }) => [layer, code]));
}

function layerTable({ layers }, findings) {
  if (!layers.length) return null;
  const wholeMs = layers.reduce((sum, layer) => sum + layer.self_ms, 0);
  const share = (row) => row.total_ms / wholeMs;
  const isPart = (row) => row.kind === "reserved" && row.path !== "(unowned)";
  const ofLayers = (field) => (row) => (isPart(row) ? null : row[field]);
  const troubled = troubledLayers(findings);
  const rows = asTree(layers).map((row) => ({ ...row, trouble: troubled.get(row.path) }));
  return card("Layers", sortable("layers", rows, [
    LAYER_COLUMN,
    { title: "Kind", isName: true, isWord: true, value: (row) => (row.kind === "reserved" ? null : row.kind) },
    { title: "Share", help: "Of the step, with the layers inside", value: share, show: percent, bar: share },
    { title: "Forward, ms", value: ofLayers("forward_ms"), show: millis },
    { title: "Backward, ms", value: ofLayers("backward_ms"), show: millis },
    { title: "Recompute, ms", help: "Part of the backward time", value: (row) => row.recompute_ms, show: millis },
    { title: "Self, ms", help: "Without the layers inside", value: (row) => row.self_ms, show: millis },
    { title: "Self forward", help: "In ms, without the layers inside", value: ofLayers("self_forward_ms"), show: millis },
    { title: "Self backward", help: "In ms, without the layers inside", value: ofLayers("self_backward_ms"), show: millis },
    { title: "Calls", value: ofLayers("calls"), show: number },
    { title: "Parameters", value: (row) => row.parameters || null, show: (value) => metric(value, "") },
    { title: "Retained", help: "Activations kept for the backward pass", value: ofLayers("activation_bytes"), show: bytes },
    { title: "FLOP/s", help: "In products with weights, counted from shapes", value: (row) => row.flops_per_s, show: (value) => metric(value, "") },
    { title: "Energy", help: "Apportioned, per step", value: (row) => row.energy_j, show: (value) => metric(value, "J") },
  ], searchBox("Filter layers")), inferredNote(layers));
}

function healthTable({ layers }) {
  const rows = asTree(layers).filter((row) => row.weight_norm != null);
  const norm = (value) => (value === 0 ? "0" : value.toExponential(2));
  return rows.length > 0 && card("Health", sortable("health", rows, [
    LAYER_COLUMN,
    { title: "Gradient norm", value: (row) => row.gradient_norm, show: norm },
    { title: "Weight norm", value: (row) => row.weight_norm, show: norm },
    { title: "Update ratio", help: "The norm of one update, over that of the weights", value: (row) => row.update_ratio, show: norm },
  ], searchBox("Filter norms")), el("p.detail", {}, "Means over sampled updates. Each layer includes those inside it."));
}

/** `steps` are those of both runs, each for this much `work`. */
function comparedLayers(steps, work) {
  const pairs = new Map();
  steps.forEach(({ layers }, side) => {
    for (const layer of layers) {
      const { path, inferred } = layer;
      pairs.set(path, { ...pairs.get(path), path, inferred, [side]: layer });
    }
  });
  const rows = largestChangeFirst([...pairs.values()], "self_ms");
  if (!rows.length) return null;
  return card(`Layers per ${work}, each without those inside it`, sortable("compared", rows, [
    LAYER_COLUMN,
    ...timeChange(rows, "self_ms"),
    relativeChange("Forward", "self_forward_ms"),
    relativeChange("Backward", "self_backward_ms"),
    relativeChange("Retained", "activation_bytes"),
    relativeChange("Energy", "self_energy_j"),
  ], searchBox("Filter layers")), inferredNote(rows));
}

const assert = require("node:assert/strict");
const fs = require("node:fs");
const path = require("node:path");
const { before, test } = require("node:test");
const { run, scratch, screenshot, visit } = require("./support.js");

const HOSTILE = "</script><b>";
const report = (file, ...runs) => run("candle-meter", ["report", ...runs, "--output", file]);
const paths = (page, table) => page.$$eval(`#${table} tbody tr`, (rows) => rows.map((row) => row.dataset.path));
const cells = (page, table) => page.$$eval(`#${table} tbody tr`, (rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent)));
const groupBy = (page, name) => page.getByRole("group", { name: "Group by" }).getByRole("button", { name }).click();
const summaryOf = (...runs) => JSON.parse(run("candle-meter", ["report", ...runs, "--format", "json"]));

/**
 * A run of 25 blocks with 19 layers in each, detailed in one step of 200. Given `custom`, the layers
 * in its blocks are inferred, and each layer has a product and a custom operation of that name.
 */
function invent(folder, steps, name, custom) {
  fs.mkdirSync(path.join(scratch, folder));
  const file = fs.openSync(path.join(scratch, folder, "rank-0.jsonl"), "w");
  const write = (record) => fs.writeSync(file, `${JSON.stringify(record)}\n`);
  const [host, build] = [{ os: "linux", arch: "x86_64", threads: 1 }, { meter: "0.1.0", debug: false, candle_features: [] }];
  const grid = { pue: 1, intensity: { g_per_kwh: 100, source: name, assumed: false } };
  write({ run: { format_version: 1, name, id: folder, started: "2026-01-01T00:00:00Z", device: "cpu", clock: "host", first_step: 0, tags: { [name]: name }, grid, host, build } });
  write({ sensor: { name, hardware: "cpu", basis: "modelled", scope: "process", method: name, resolution_ns: 1e8 } });
  const calls = Array.from({ length: 500 }, (_, index) => {
    const [block, inner] = [Math.floor(index / 20), index % 20];
    const parent = inner ? 20 * block + 1 : null;
    write({ layer: { id: index + 1, parent, path: `${name}.${block}${inner ? `.${name}${inner}` : ""}`, kind: name, inferred: Boolean(custom && inner) } });
    return { layer: index + 1, depth: inner ? 1 : 0, own: { forward_ns: 8e4, backward_ns: 12e4 } };
  });
  const costs = [["matmul", "f32 8x8", [1, 6e4, 9e4, 3e6, 1e5]], [custom, custom, [1, 2e4, 3e4, 0, 0]]];
  const by_layer = calls.flatMap(({ layer }) => costs.map(([op, , cost]) => [[layer, op], cost]));
  const by_shape = costs.map(([op, shape, cost]) => [[op, shape], cost.map((figure) => figure * calls.length)]);
  const detail = { calls, operators: custom && { sums: { steps: 1, by_layer, by_shape } } };
  write({ finding: { code: name, layer: name, message: `\`${name}\` <!-- ${name}` } });
  for (let index = 0; index < steps; index++) {
    const parts = { data_ns: (index * 7919) % 5e6, forward_ns: 4e7, backward_ns: 6e7, meter_ns: 0, other_ns: 0 };
    const start_ns = index * 11e7;
    const values = { loss: 1 + 5 / Math.sqrt(1 + index) };
    write({ step: { index, phase: "train", start_ns, training: true, parts, data_basis: "measured", values, ...(index % 200 ? {} : detail) } });
    if (index % 10 === 0) write({ window: { start_ns, ticks_ns: [11e8], readings: [{ joules: 50 + (index % 70) / 10 }] } });
    if (index % 50 === 0) write({ phase: { path: name, start_ns: start_ns + 105e6, duration_ns: 5e6 } });
  }
  write({ end: { duration_ns: steps * 11e7, finished: true } });
  fs.closeSync(file);
}

before(() => {
  const { STEPS = "30", BATCH = "2" } = process.env;
  const train = (folder, seq) => run("bert-trainer", ["--cpu", "--steps", STEPS, "--batch", BATCH, "--seq", seq, "--validate-every", `${STEPS / 3}`], { CANDLE_METER_DIR: folder });
  train("a", "16");
  train("b", "32");
  report("one.html", "b");
  report("two.html", "a", "b");
});

test("a real run shows every part, with units on every axis", () =>
  visit("one.html", {}, async (page) => {
    const summary = JSON.parse(run("candle-meter", ["report", "b", "--format", "json"]));
    assert.equal(await page.textContent("h1"), summary.verdict.replaceAll("`", ""));
    assert.deepEqual((await paths(page, "layers")).sort(), summary.layers.map((layer) => layer.path).sort());
    await page.waitForFunction(() => document.querySelectorAll("figure canvas").length === 7);
    const text = await page.innerText("main");
    for (const words of ["FLOP/s", "Retained", "Emissions:", "modelled", "validation", "Time, s", " ms", "predicted"]) {
      assert.ok(text.includes(words), words);
    }
    assert.doesNotMatch(text.replace(await page.innerText("h1"), ""), /\[object|undefined|NaN/);
    await screenshot(page, "report");
  }));

test("advice is shown with its code, which scrolls on a phone", () => {
  const file = path.join(__dirname, "../readers/seeds/advised-run.jsonl");
  report("advice.html", file);
  return visit("advice.html", { viewport: { width: 390, height: 800 } }, async (page) => {
    const examples = summaryOf(file).advice.flatMap(({ example }) => example?.trimEnd() ?? []);
    assert.ok(examples.length > 0);
    assert.deepEqual(await page.locator("pre").allTextContents(), examples);
    await page.getByText("The code", { exact: true }).first().click();
    assert.ok(await page.locator("pre").first().isVisible());
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= window.innerWidth));
    await screenshot(page, "advice");
  });
});

test("the health table has each layer's norms", () =>
  visit("one.html", {}, async (page) => {
    const layers = summaryOf("b").layers.filter((layer) => layer.weight_norm != null);
    const [shown, rows] = [await paths(page, "health"), await cells(page, "health")];
    assert.ok(layers.length > 50);
    for (const { path, weight_norm } of layers) {
      assert.equal(rows[shown.indexOf(path)][2], weight_norm.toExponential(2));
    }
  }));

test("the memory through a step names its layers and its largest tensors", () =>
  visit("one.html", {}, async (page) => {
    const { memory } = JSON.parse(run("candle-meter", ["report", "b", "--format", "json"]));
    const tensors = memory.largest_tensors.map(({ layer, op, shape }) => [layer, op, shape]);
    assert.deepEqual((await cells(page, "tensors")).map((row) => row.slice(0, 3)), tensors);
    assert.ok((await paths(page, "memory-layers")).includes("bert.encoder.layer.0.gelu"));
    const chart = page.locator('[data-chart^="Memory through step"]');
    await chart.locator(".u-over").hover();
    assert.match(await chart.locator(".u-legend").innerText(), /, in (bert|cls|loss)/);
    if (process.env.SCREENSHOTS) await chart.locator("xpath=ancestor::section").screenshot({ path: `${process.env.SCREENSHOTS}/memory.png` });
  }));

test("the table sorts both ways, goes back to the tree, and filters", () =>
  visit("one.html", {}, async (page) => {
    const { layers } = JSON.parse(run("candle-meter", ["report", "b", "--format", "json"]));
    const ownMs = async () => (await paths(page, "layers")).map((path) => layers.find((it) => it.path === path).self_ms);
    const [tree, rising] = [await paths(page, "layers"), layers.map((it) => it.self_ms).sort((a, b) => a - b)];
    await page.click("text=Self, ms");
    assert.deepEqual(await ownMs(), rising.toReversed());
    await page.click("text=Self, ms");
    assert.deepEqual(await ownMs(), rising);
    await page.click("text=Self, ms");
    assert.deepEqual(await paths(page, "layers"), tree);
    await page.getByLabel("Filter layers").fill("QUERY");
    assert.equal((await paths(page, "layers")).length, 4);
  }));

test("the flame chart and the charts zoom, and go back", () =>
  visit("one.html", {}, async (page) => {
    const frame = page.locator('.frame[data-part="backward"][data-path="bert.encoder.layer.2"]').first();
    const share = async () => (await frame.boundingBox()).width / (await page.locator(".flame").boundingBox()).width;
    const before = await share();
    await frame.click();
    assert.ok(before < 0.5 && (await share()) > 0.99);
    await screenshot(page, "zoomed", {});
    await page.click("#flame-reset");
    assert.equal(await share(), before);

    const plot = page.locator('[data-chart="Loss"] .u-over');
    const span = () => page.$eval('[data-chart="Loss"] .uplot', (it) => it.dataset.range.split(" ").reduce((from, to) => to - from));
    await plot.scrollIntoViewIfNeeded();
    const [whole, { x, y, width }] = [await span(), await plot.boundingBox()];
    await page.mouse.move(x + width / 4, y + 50);
    await page.mouse.down();
    await page.mouse.move(x + width / 2, y + 50, { steps: 4 });
    await page.mouse.up();
    assert.ok(Math.abs((await span()) / whole - 0.25) < 0.02);
    await plot.dblclick();
    assert.equal(await span(), whole);
  }));

test("the flame chart divides a layer's own time among its operators", () =>
  visit("one.html", {}, async (page) => {
    const layer = summaryOf("b").layers.find((row) => row.path === "bert.encoder.layer.1.attention.self");
    for (const part of ["forward", "backward"]) {
      await page.locator(`.frame[data-part="${part}"][data-path="${layer.path}"]`).click();
      const parent = await page.locator(`.frame[data-part="${part}"][data-path="${layer.path}"]`).boundingBox();
      const share = (ms) => ms / layer[`${part}_ms`];
      const product = page.locator(`.frame[data-layer="${layer.path}"][data-op="matmul"]`);
      const { width, y } = await product.boundingBox();
      const expected = layer.operators.find((row) => row.op === "matmul")[`${part}_ms`];
      assert.ok(Math.abs(width / parent.width - share(expected)) < 0.001);
      assert.equal(y - parent.y, 24);
      const starts = await page.$$eval(`.frame[data-layer="${layer.path}"]`, (frames) => frames.map((frame) => parseFloat(frame.style.left)));
      assert.ok(Math.abs(1 - starts[0] / 100 - share(layer[`self_${part}_ms`])) < 0.001);
      assert.equal((await product.getAttribute("title")).endsWith("apportioned"), part === "forward");
      await screenshot(page, `operators-${part}`, {});
      await page.click("#flame-reset");
    }
  }));

test("operators are grouped by name, shape or layer, and every grouping adds up to both passes", () =>
  visit("one.html", {}, async (page) => {
    const { operators, layers, breakdown_ms } = summaryOf("b");
    const groupings = {
      Shape: operators.flatMap(({ op, shapes }) => (shapes ?? [{ shape: "" }]).map(({ shape }) => [op, shape])),
      Layer: layers.flatMap(({ path, operators }) => operators.map(({ op }) => [op, path])),
      Operator: operators.map(({ op }) => [op]),
    };
    for (const [grouping, names] of Object.entries(groupings)) {
      await groupBy(page, grouping);
      const [rows, count] = [await cells(page, "operators"), names[0].length];
      assert.deepEqual(rows.map((row) => row.slice(0, count)).sort(), names.sort());
      for (const [column, ms] of [[count + 1, breakdown_ms.forward], [count + 2, breakdown_ms.backward]]) {
        // Each cell is rounded to a microsecond.
        assert.ok(Math.abs(rows.reduce((sum, row) => sum + +row[column], 0) - ms) <= 0.0005 * rows.length, grouping);
      }
      await screenshot(page, `by-${grouping.toLowerCase()}`, {});
    }

    // The page and the text each choose between FLOP/s and bytes/s, and must agree.
    const text = run("candle-meter", ["report", "b"]).split("\nOperators")[1].split("\n").slice(1, 11);
    const shares = (row) => [row[0], row[1], row.at(-2).replace("–", "-")];
    assert.deepEqual((await cells(page, "operators")).slice(0, 10).map(shares), text.map((line) => shares(line.split(/ +/))));
  }));

test("the operators sort, and their filter stays when they are regrouped", () =>
  visit("one.html", {}, async (page) => {
    await page.click("#operators >> text=Calls");
    const calls = summaryOf("b").operators.map((row) => row.calls).sort((a, b) => b - a);
    assert.deepEqual((await cells(page, "operators")).map((row) => Math.round(row[4])), calls.map(Math.round));
    await page.getByLabel("Filter operators").fill("MATMUL query");
    assert.deepEqual(await cells(page, "operators"), []);
    await groupBy(page, "Layer");
    assert.deepEqual((await paths(page, "operators")).sort(), [0, 1, 2, 3].map((block) => `bert.encoder.layer.${block}.attention.self.query`));
  }));

test("a phone in the dark gets a dark page that fits, and can make it light", () =>
  visit("one.html", { viewport: { width: 375, height: 740 }, colorScheme: "dark" }, async (page) => {
    const brightness = () => page.$eval("body", (it) => +getComputedStyle(it).backgroundColor.match(/\d+/)[0]);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 375);
    assert.ok((await brightness()) < 50);
    await screenshot(page, "phone");
    for (const grouping of ["Shape", "Layer"]) {
      await groupBy(page, grouping);
      assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 375);
      await screenshot(page, `phone-by-${grouping.toLowerCase()}`, {});
    }
    await page.click("#theme");
    assert.ok((await brightness()) > 200);
  }));

test("two runs are compared layer by layer, and each can be opened", () =>
  visit("two.html", { colorScheme: "dark" }, async (page) => {
    assert.match(await page.textContent("h1"), /^From A to B the time per token .* They differ in seq \(16 → 32\)\.$/);
    assert.match(await page.innerText('#compared [data-path="bert.encoder.layer.0.gelu"] td:nth-child(8)'), /^0\.0%$/);
    await screenshot(page, "compared");
    await page.click("text=B: bert");
    await page.waitForSelector(".frame");
  }));

test("two runs are compared operator by operator, with the largest change first", () =>
  visit("two.html", {}, async (page) => {
    const changes = summaryOf("a", "b")[1].operator_changes;
    const rows = await cells(page, "compared-operators");
    assert.deepEqual(rows.map((row) => [row[0], row[3].replace("+", "")]), changes.map(({ op, change_ms }) => [op, change_ms.toFixed(3)]));
    await groupBy(page, "Layer");
    const gelu = '#compared-operators [data-path="bert.encoder.layer.0.gelu"][data-op="gelu_erf"]';
    assert.equal(await page.innerText(`${gelu} td:last-child`), "0.0%");
    await screenshot(page, "compared-by-layer", {});
  }));

test("a run with no operators shows none, and none are compared with it", () => {
  invent("old", 100, "layer");
  invent("new", 100, "layer", "custom");
  report("mixed.html", "old", "new");
  return visit("mixed.html", {}, async (page) => {
    assert.match(await page.innerText("main"), /A has no record of its operators/);
    assert.equal(await page.locator("#compared-operators").count(), 0);
    await page.click("text=A: layer");
    assert.equal(await page.locator("#operators, .operator, .legend, .inferred").count(), 0);
    assert.ok((await page.locator(".frame").count()) > 50);
  });
});

test("inferred layers are told from marked ones", () => {
  invent("inferred", 100, "layer", "custom");
  report("inferred.html", "inferred");
  return visit("inferred.html", {}, async (page) => {
    const isInferred = (selector) => page.locator(selector).first().evaluate((element) => getComputedStyle(element).fontStyle === "italic");
    await page.locator('.frame[data-path="layer.3"]').first().click();
    for (const [path, expected] of [["layer.3", false], ["layer.3.layer1", true]]) {
      assert.equal(await isInferred(`.frame[data-path="${path}"]`), expected);
      assert.equal(await isInferred(`#layers [data-path="${path}"] td`), expected);
    }
    assert.match(await page.innerText("main"), /An inferred layer is not marked/);
    await screenshot(page, "inferred");
  });
});

test("an operator's name that is markup stays text in every grouping", () => {
  const name = `${HOSTILE}<img src=x>\`"`;
  invent("custom", 100, "layer", name);
  report("custom.html", "custom", "custom");
  return visit("custom.html", {}, async (page) => {
    for (const [tab, table] of [["A against B", "compared-operators"], ["B: layer", "operators"]]) {
      await page.click(`nav >> text=${tab}`);
      for (const grouping of ["Shape", "Layer", "Operator"]) {
        await groupBy(page, grouping);
        assert.ok((await cells(page, table)).some((row) => row[0] === name));
        assert.equal(await page.locator("img, b:not(.tile b, .introduction b)").count(), 0);
      }
    }
    // Its work is unknown, and so are the limits of this run's device.
    assert.deepEqual((await cells(page, "operators")).map((row) => row.slice(5)), [["1.5 G", "47.7 MiB", "20 GFLOP/s"], ["–", "–", "–"]]);
    await page.locator('.frame[data-path="layer.3"]').first().click();
    await page.locator('.frame.operator:not([data-op="matmul"])').first().click();
    assert.equal(await page.textContent(".frame.operator"), name);
    assert.equal(await page.locator("img, b:not(.tile b)").count(), 0);
  });
});

test("an unmodified model's finding leads the page", () => {
  run("profile-stock-model", [], { CANDLE_METER_DIR: "stock" });
  report("stock.html", "stock");
  return visit("stock.html", {}, async (page) => {
    assert.match(await page.innerText('[data-code="gradient-cut"]'), /layer-norm[^]*layer_norm_slow/);
    await screenshot(page, "stock");
  });
});

test("a name that is markup stays text wherever it stands", () => {
  invent("hostile", 100, HOSTILE);
  report("hostile.html", "hostile", "hostile");
  return visit("hostile.html", {}, async (page) => {
    for (const tab of await page.$$("nav button")) {
      await tab.click();
      assert.ok((await page.innerText("main")).includes(`${HOSTILE}.3`));
      assert.equal(await page.locator("b:not(.tile b, .introduction b)").count(), 0);
    }
    assert.ok((await page.title()).startsWith(HOSTILE));
  });
});

test("a sweep's chart loads, and its values stay text", () => {
  const trainer = [path.join(process.env.PROGRAMS, "bert-trainer"), "--steps", "4", "--batch", "{batch}"];
  const command = ["env", "NOTE={note}", ...trainer];
  const axes = ["--vary", "batch=1,2,4", "--vary", `note=${HOSTILE}`, "--repeats", "2"];
  run("candle-meter", ["sweep", ...axes, "--output", "sweep.html", "--", ...command]);
  return visit("sweep.html", {}, async (page) => {
    assert.ok((await page.innerText("body")).includes(`note=${HOSTILE}`));
    assert.equal(await page.locator("b:not(.introduction b)").count(), 0);
    await screenshot(page, "sweep");
  });
});

test("100,000 steps of 500 layers are a small file", (context) => {
  invent("long", 100_000, "layer", "custom");
  report("long.html", "long");
  const { size } = fs.statSync(path.join(scratch, "long.html"));
  assert.ok(size < 5e6);
  return visit("long.html", {}, async (page, ms) => {
    context.diagnostic(`${(size / 1e6).toFixed(2)} MB, with its first chart drawn after ${ms.toFixed(0)} ms`);
    assert.ok((await paths(page, "layers")).length > 500);
    await screenshot(page, "long");
  });
});

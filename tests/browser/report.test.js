const assert = require("node:assert/strict");
const fs = require("node:fs");
const path = require("node:path");
const { before, test } = require("node:test");
const { run, scratch, screenshot, visit } = require("./support.js");

const HOSTILE = "</script><b>";
const report = (file, ...runs) => run("candle-meter", ["report", ...runs, "--output", file]);
const paths = (page, table) => page.$$eval(`#${table} tbody tr`, (rows) => rows.map((row) => row.dataset.path));

/** A run of 25 blocks with 19 layers in each, detailed in one step of 200. */
function invent(folder, steps, name) {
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
    write({ layer: { id: index + 1, parent, path: `${name}.${block}${inner ? `.${name}${inner}` : ""}`, kind: name } });
    return { layer: index + 1, depth: inner ? 1 : 0, own: { forward_ns: 8e4, backward_ns: 12e4 } };
  });
  write({ finding: { code: name, layer: name, message: `\`${name}\` <!-- ${name}` } });
  for (let index = 0; index < steps; index++) {
    const parts = { data_ns: (index * 7919) % 5e6, forward_ns: 4e7, backward_ns: 6e7, meter_ns: 0, other_ns: 0 };
    const start_ns = index * 11e7;
    const values = { loss: 1 + 5 / Math.sqrt(1 + index) };
    write({ step: { index, phase: "train", start_ns, training: true, parts, data_basis: "measured", values, calls: index % 200 ? [] : calls } });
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
    await page.waitForFunction(() => document.querySelectorAll("figure canvas").length === 4);
    const text = await page.innerText("main");
    for (const words of ["FLOP/s", "Retained", "Emissions:", "modelled", "validation", "Time, s", " ms", "predicted"]) {
      assert.ok(text.includes(words), words);
    }
    await screenshot(page, "report");
    await screenshot(page, "readme", { fullPage: true, clip: { x: 0, y: 0, width: 1200, height: 1420 } });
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
    await page.fill("input", "QUERY");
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

test("a phone in the dark gets a dark page that fits, and can make it light", () =>
  visit("one.html", { viewport: { width: 375, height: 740 }, colorScheme: "dark" }, async (page) => {
    const brightness = () => page.$eval("body", (it) => +getComputedStyle(it).backgroundColor.match(/\d+/)[0]);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 375);
    assert.ok((await brightness()) < 50);
    await screenshot(page, "phone");
    await page.click("#theme");
    assert.ok((await brightness()) > 200);
  }));

test("two runs are compared layer by layer, and each can be opened", () =>
  visit("two.html", { colorScheme: "dark" }, async (page) => {
    assert.match(await page.textContent("h1"), /^From A to B/);
    assert.match(await page.innerText('#compared [data-path="bert.encoder.layer.0.gelu"] td:nth-child(8)'), /^\+100\.0%$/);
    await screenshot(page, "compared");
    await page.click("text=B: bert");
    await page.waitForSelector(".frame");
  }));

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
  invent("long", 100_000, "layer");
  report("long.html", "long");
  const { size } = fs.statSync(path.join(scratch, "long.html"));
  assert.ok(size < 5e6);
  return visit("long.html", {}, async (page, ms) => {
    context.diagnostic(`${(size / 1e6).toFixed(2)} MB, with its first chart drawn after ${ms.toFixed(0)} ms`);
    assert.ok((await paths(page, "layers")).length > 500);
    await screenshot(page, "long");
  });
});

// The reports of real runs of several kinds, used as a person would use them.
const assert = require("node:assert/strict");
const { spawn } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const path = require("node:path");
const readline = require("node:readline");
const { before, test } = require("node:test");
const { SCREENS, checkReport, cutCells, rangeOf } = require("./checks.js");
const { PROGRAM_LIMIT_MS, run, scratch, screenshot, visit } = require("./support.js");

const SMALL = ["--cpu", "--seq", "16", "--validate-every", "8"];
const report = (file, ...runs) => run("candle-meter", ["report", ...runs, "--output", file]);
const only = (folder) => path.join(folder, fs.readdirSync(path.join(scratch, folder))[0]);

function start(folder, args, env = {}) {
  const options = { cwd: scratch, env: { ...process.env, CANDLE_METER_DIR: folder, ...env }, stdio: ["ignore", "ignore", "pipe"], timeout: PROGRAM_LIMIT_MS };
  return spawn(path.join(process.env.PROGRAMS, "bert-trainer"), [...SMALL, "--output", `model-${folder}${env.CANDLE_METER_RANK}`, ...args], options);
}

/** A copy of a run, whose loss is NaN from step 12 on. */
function spoil(from, to) {
  const records = fs.readFileSync(path.join(scratch, only(from), "rank-0.jsonl"), "utf8").trim().split("\n").map(JSON.parse);
  for (const { step, totals } of records) {
    if (step?.training && step.index >= 12) step.values.loss = "NaN";
    if (totals?.[0] >= 12) totals[5] = "NaN";
  }
  records.push({ finding: { code: "non-finite-loss", step: 12, layer: "bert.encoder.layer.3.gelu", message: "The loss became NaN." } });
  fs.mkdirSync(path.join(scratch, to, "nan"), { recursive: true });
  fs.writeFileSync(path.join(scratch, to, "nan", "rank-0.jsonl"), records.map((record) => `${JSON.stringify(record)}\n`).join(""));
}

before(async () => {
  const finish = (trainer) => (trainer.stderr.resume(), once(trainer, "exit"));
  for (const batch of ["2", "4"]) await finish(start(`batch-${batch}`, ["--steps", "16", "--batch", batch]));
  const job = (rank) => ({ CANDLE_METER_RANK: rank, CANDLE_METER_RANKS: "2", CANDLE_METER_JOB: "7" });
  await Promise.all(["0", "1"].map((rank) => finish(start("ranks", ["--steps", "16", "--batch", "2"], job(rank)))));
  const killed = start("killed", ["--steps", "100000", "--batch", "2"]);
  // A line arrives in several pieces, as Rust does not buffer stderr.
  readline.createInterface(killed.stderr).on("line", (line) => line.startsWith("step 32:") && killed.kill("SIGKILL"));
  assert.deepEqual(await once(killed, "exit"), [null, "SIGKILL"]);
  spoil("batch-2", "nan");
  for (const name of ["batch-2", "ranks", "killed", "nan"]) report(`${name}.html`, name);
  report("two.html", "batch-2", "batch-4");
});

checkReport("one run", () => "batch-2.html");
checkReport("two ranks", () => "ranks.html");
checkReport("a killed run", () => "killed.html");

test("a killed run says so first", () =>
  visit("killed.html", {}, async (page) => assert.match(await page.textContent('h1[data-tone="worse"]'), /^The run has died/)));

for (const [screen, options] of Object.entries(SCREENS)) {
  test(`the validation loss is read only where there is one, on a ${screen}`, () =>
    visit("batch-2.html", options, async (page) => {
      const chart = page.locator('[data-chart="Loss"]');
      const { phases } = JSON.parse(run("candle-meter", ["report", "batch-2", "--format", "json"]));
      const { first, last } = phases.find((phase) => phase.path === "validation").visit_means.loss;
      await chart.locator(".plot").focus();
      const readouts = [];
      for (let step = 0; step < 16; step++) {
        await page.keyboard.press("ArrowRight");
        readouts.push(await chart.locator(".u-series:has-text('validation') .u-value").innerText());
      }
      const expected = Object.assign(Array(16).fill("–"), { 7: String(+first.toPrecision(4)), 15: String(+last.toPrecision(4)) });
      assert.deepEqual(readouts, expected);
      assert.equal(await page.locator('[data-chart="learning_rate"] canvas').count(), 1);
    }));

  test(`a finding is marked in the charts, and leads to its layer, on a ${screen}`, () =>
    visit("nan.html", options, async (page) => {
      const events = JSON.parse(await page.getAttribute('[data-chart="Loss"]', "data-events"));
      assert.deepEqual(events.filter(({ label }) => label === "non-finite-loss"), [{ x: 12, label: "non-finite-loss" }]);
      await screenshot(page, `nan-${screen}`);
      await page.getByLabel("Filter layers").fill("embeddings");
      await page.click('[data-code="non-finite-loss"] button');
      const row = page.locator('#layers tr[data-trouble="non-finite-loss"]:focus');
      const { y } = await row.boundingBox();
      assert.ok((await row.getAttribute("data-path")) === "bert.encoder.layer.3.gelu" && y > 0 && y < options.viewport.height);
    }));

  test(`a comparison is whole and fair, and its tab survives Reload and Back, on a ${screen}`, () =>
    visit("two.html", options, async (page) => {
      assert.match(await page.textContent("h1"), /time per sample.*batch \(2 → 4\)/);
      assert.deepEqual(await cutCells(page, '.card:has(h2:text-is("A against B")) td'), []);
      assert.deepEqual(await cutCells(page, "#compared td:first-child"), []);
      await screenshot(page, `two-${screen}`);
      const tab = () => page.textContent('nav [aria-pressed="true"]');
      await page.click("nav >> text=B: bert");
      await page.reload();
      assert.equal(await tab(), "B: bert");
      await page.goBack();
      await page.waitForSelector("#compared");
      assert.equal(await tab(), "A against B");
    }));

  test(`many runs open on their table and curves, with the broken ones marked, on a ${screen}`, () => {
    run("candle-meter", ["runs", "batch-2", "batch-4", "nan", "killed", "--output", "runs.html"]);
    report("three.html", "batch-2", "batch-4", "nan");
    return visit("runs.html", options, async (page) => {
      assert.equal(await page.textContent("h1"), "4 runs, of which 2 have a problem.");
      assert.deepEqual(await page.locator("#runs tr[data-trouble] td:nth-child(3)").allTextContents(), ["problem", "died"]);
      assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), options.viewport.width);
      const chart = page.locator('[data-chart="validation/loss"]');
      await chart.locator("canvas").waitFor();
      assert.equal(await chart.locator(".u-series").count(), 5);
      await screenshot(page, `runs-${screen}`);
      await page.getByLabel("Filter runs").fill("ok");
      await chart.locator("canvas").waitFor();
      assert.deepEqual([await chart.locator(".u-series").count(), await rangeOf(chart)], [3, [0, 15]]);
      await page.click("#runs a");
      await page.waitForSelector(".frame");
    }).then(() => visit("three.html", options, async (page) => assert.equal(await page.locator("#runs tbody tr").count(), 3)));
  });
}

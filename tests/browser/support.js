// A browser that fails a test on any error or request, and the programs that make its pages.
const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const { after, before } = require("node:test");
const { chromium } = require("playwright-core");

const scratch = fs.mkdtempSync(path.join(os.tmpdir(), "candle-meter-"));
const PROGRAM_LIMIT_MS = 300_000;
let browser;

before(async () => {
  const args = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"];
  browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args });
});

after(async () => {
  await browser.close();
  fs.rmSync(scratch, { recursive: true });
});

function run(program, args, env = {}) {
  const options = { cwd: scratch, env: { ...process.env, ...env }, stdio: "pipe", maxBuffer: 1 << 26, timeout: PROGRAM_LIMIT_MS };
  return execFileSync(path.join(process.env.PROGRAMS, program), args, options).toString();
}

/** Opens a file of the scratch folder, and gives `use` the page and the milliseconds that took. */
async function visit(file, options, use) {
  const context = await browser.newContext({ viewport: { width: 1200, height: 900 }, offline: true, ...options });
  const page = await context.newPage();
  const [url, complaints] = [`file://${path.resolve(scratch, file)}`, []];
  page.on("console", (message) => complaints.push(message.text()));
  page.on("pageerror", (error) => complaints.push(error.message));
  page.on("request", (request) => request.url().split("#")[0] === url || complaints.push(request.url()));
  const start = performance.now();
  await page.goto(url);
  await page.waitForSelector("figure canvas", { timeout: 10_000 }).catch(() => assert.fail(complaints.join("\n")));
  await use(page, performance.now() - start);
  assert.deepEqual(complaints, []);
  await context.close();
}

async function screenshot(page, name, options = { fullPage: true }) {
  if (!process.env.SCREENSHOTS) return;
  await page.screenshot({ path: path.join(process.env.SCREENSHOTS, `${name}.png`), ...options });
}

module.exports = { PROGRAM_LIMIT_MS, run, scratch, screenshot, visit };

// What a user tries on the report of any run, on a phone and on a desktop.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { screenshot, visit } = require("./support.js");

const SCREENS = {
  phone: { viewport: { width: 390, height: 800 }, hasTouch: true, isMobile: true },
  desktop: { viewport: { width: 1200, height: 900 } },
};

const rangeOf = (chart) => chart.locator(".uplot").evaluate((it) => it.dataset.range.split(" ").map(Number));
const spanOf = async (chart) => (await rangeOf(chart)).reduce((from, to) => to - from);
const focused = (page) => page.evaluate(() => ({ ...document.activeElement.dataset, classes: document.activeElement.className, width: document.activeElement.style.width }));

/** The cells whose text is cut, or that lie outside their table's box. */
function cutCells(page, selector) {
  return page.$$eval(selector, (cells) => {
    const isCut = (cell) => cell.scrollWidth > cell.clientWidth + 1 || cell.getBoundingClientRect().right > cell.closest(".card").getBoundingClientRect().right;
    return cells.length ? cells.filter(isCut).map((cell) => cell.textContent) : ["there are no such cells"];
  });
}

async function dragWithFinger(page, { x, y, width }) {
  const session = await page.context().newCDPSession(page);
  const touch = (type, share) => session.send("Input.dispatchTouchEvent", { type, touchPoints: share ? [{ x: x + share * width, y: y + 50 }] : [] });
  await touch("touchStart", 0.25);
  for (const share of [0.35, 0.5, 0.65, 0.75]) await touch("touchMove", share);
  await touch("touchEnd");
}

const CHECKS = {
  async "the page fits, and every column has a header"(page, { viewport }) {
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), viewport.width);
    assert.deepEqual(await page.$$eval("th", (cells) => cells.filter((cell) => !cell.textContent && !cell.closest(".u-legend")).length), 0);
    assert.equal(await page.locator(".scroll table:not(:has(thead th))").count(), 0);
    assert.doesNotMatch(await page.innerText("main"), /\[object|undefined/);
  },

  async "sorted layers keep their whole names, and start from the top"(page) {
    const scroller = page.locator(".scroll:has(#layers)");
    await scroller.evaluate((it) => (it.scrollTop = 300));
    await page.click("#layers >> text=Self, ms");
    assert.equal(await scroller.evaluate((it) => it.scrollTop), 0);
    await scroller.evaluate((it) => (it.scrollLeft = 0));
    assert.deepEqual(await cutCells(page, "#layers td:first-child"), []);
    const titles = await page.locator("#layers th").allTextContents();
    for (const title of ["Kind", "Self forward", "Self backward"]) assert.ok(titles.includes(title), title);
    await page.getByLabel("Filter layers").fill("dense ");
    assert.ok((await page.locator('#layers [data-path$=".query"]').count()) > 0);
  },

  async "the flame chart is one stop, keeps the focus, and goes back with Escape"(page) {
    assert.equal(await page.locator('.frame:not([tabindex="-1"])').count(), 1);
    await page.locator('.frame[data-path="forward"]').focus();
    await page.keyboard.press("Enter");
    await page.keyboard.press("Escape");
    for (const key of ["ArrowRight", "ArrowDown", "Enter"]) await page.keyboard.press(key);
    const zoomed = await focused(page);
    assert.deepEqual([zoomed.part, Math.round(parseFloat(zoomed.width))], ["backward", 100]);
    await page.keyboard.press("Escape");
    assert.ok(await page.isDisabled("#flame-reset"));
    assert.equal((await focused(page)).part, "backward");
    await page.keyboard.press("Tab");
    assert.doesNotMatch((await focused(page)).classes, /frame/);

    await page.locator('.frame[data-path="backward"]').dblclick();
    assert.ok(await page.isEnabled("#flame-reset"));
    assert.deepEqual((await page.locator(".frame").allTextContents()).filter((label) => /^(\d+|self)$/.test(label)), []);
  },

  async "a chart is by step or by time, and is read and zoomed by keyboard or finger"(page, { hasTouch }) {
    const chart = page.locator('[data-chart="Loss"]');
    const [first, last] = await rangeOf(chart);
    assert.ok(first === 0 && Number.isInteger(last));
    await chart.locator(".plot").focus();
    for (const key of ["ArrowRight", "ArrowRight"]) await page.keyboard.press(key);
    assert.match(await chart.locator(".u-legend").innerText(), /^Step1train\d/);
    await page.keyboard.press("+");
    assert.ok(Math.abs((await spanOf(chart)) / last - 0.5) < 0.01);
    await page.keyboard.press("Escape");
    assert.equal(await spanOf(chart), last);
    if (hasTouch) {
      await chart.scrollIntoViewIfNeeded();
      await dragWithFinger(page, await chart.locator(".u-over").boundingBox());
      assert.ok(Math.abs((await spanOf(chart)) / last - 0.5) < 0.03);
      await chart.getByText("Reset zoom").click();
      assert.equal(await spanOf(chart), last);
    }
    await page.getByRole("group", { name: "Axis" }).getByText("Time").click();
    await chart.getByText("Time, s").waitFor();
  },

  async "on paper no table is clipped"(page) {
    await page.emulateMedia({ media: "print" });
    await page.setViewportSize({ width: 718, height: 1000 });
    const clipped = await page.$$eval(".scroll:has(table)", (all) => all.filter((it) => it.scrollHeight > it.clientHeight + 1 || it.scrollWidth > it.clientWidth + 1).map((it) => it.querySelector("th").textContent));
    assert.deepEqual(clipped, []);
  },
};

/** Adds a test of every check on each screen. `file` gives the page's name, once the tests run. */
function checkReport(name, file) {
  for (const [screen, options] of Object.entries(SCREENS)) {
    test(`${name}, on a ${screen}`, (context) =>
      visit(file(), options, async (page) => {
        await screenshot(page, `${name}-${screen}`.replaceAll(" ", "-"));
        for (const [title, check] of Object.entries(CHECKS)) await context.test(title, () => check(page, options));
      }));
  }
}

module.exports = { SCREENS, checkReport, cutCells, rangeOf };

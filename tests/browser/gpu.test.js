// The report of a run on the simulated CUDA driver, which `tests/cuda/run` gives as GPU_PAGE.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { checkReport } = require("./checks.js");
const { visit } = require("./support.js");

checkReport("a GPU run", () => process.env.GPU_PAGE);

test("it is on the device's clock", () =>
  visit(process.env.GPU_PAGE, {}, async (page) => assert.match(await page.innerText(".introduction"), /cuda:0.*device clock/)));

// People using the console. `tests/suite/server/browser.rs` sets the scene and checks the outcome.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { chromium } = require("playwright-core");

const { CONSOLE, APPROVER, ADMIN, MARKUP, SCREENSHOTS, CHROMIUM } = process.env;
const DESKTOP = { width: 1280, height: 800 };
const PHONE = { width: 375, height: 740 };
const faults = [];

async function open(browser) {
  const page = await (await browser.newContext({ viewport: DESKTOP })).newPage();
  page.setDefaultTimeout(60_000);
  await page.route(
    (url) => url.hostname !== "127.0.0.1",
    (route) => {
      if (page.url().startsWith(CONSOLE)) faults.push(`it asked for ${route.request().url()}`);
      return route.abort();
    },
  );
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (line) => line.text().includes("Content Security Policy") && faults.push(line.text()));
  return page;
}

const press = (scope, name) => scope.getByRole("button", { name, exact: true }).click();
const sees = (page, text) => page.getByText(text).locator("visible=true").first().waitFor();
const invoice = (page) => page.locator("article", { hasText: "invoice-2041" });

/** Checks that users' markup stayed text and that the page fits a phone. */
async function inspect(page, name) {
  assert.equal(await page.locator("main img, main script, main b, main i, .who img").count(), 0, name);
  assert.match(await page.title(), /Waypost$/);
  for (const [size, colorScheme, label] of [
    [PHONE, "dark", "phone"],
    [DESKTOP, "light", "desktop"],
  ]) {
    await page.setViewportSize(size);
    await page.emulateMedia({ colorScheme });
    const width = await page.evaluate(() => document.documentElement.scrollWidth);
    assert.ok(width <= size.width, `${name} is ${width} pixels wide on a ${label}`);
    if (SCREENSHOTS) await page.screenshot({ path: `${SCREENSHOTS}/${name}-${label}.png`, fullPage: true });
  }
}

async function signIn(browser, token) {
  const page = await open(browser);
  await page.goto(CONSOLE);
  await inspect(page, "sign-in");
  await page.getByLabel("Token").fill(token);
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: "Inbox" }).waitFor();
  return page;
}

async function signInThroughProvider(browser, name) {
  const page = await open(browser);
  await page.goto(`${CONSOLE}/runs/invoice-2041`);
  await page.getByRole("link", { name: "single sign-on" }).click();
  await page.locator("[name=login]").fill(name);
  await page.locator("[name=password]").fill("any");
  await press(page, "Sign-in");
  await press(page, "Continue");
  await sees(page, "awaits approval");
  return page;
}

async function approve(treasurer, controller) {
  await sees(treasurer, "18446744073709551615");
  assert.deepEqual(await treasurer.locator("pre mark").allTextContents(), ["U+202E", "U+200B"]);
  await inspect(treasurer, "inbox");
  await invoice(treasurer).getByLabel("Comment").first().focus();
  await treasurer.keyboard.type(MARKUP);
  await treasurer.keyboard.press("Tab");
  await treasurer.keyboard.press("Enter");
  await sees(treasurer, "Your approval is counted");
  assert.equal(await invoice(treasurer).count(), 0);

  await controller.getByRole("link", { name: "Open the request" }).click();
  await sees(controller, "treasurer");
  await controller.getByText("Modify the input").click();
  const input = controller.getByLabel("New input");
  const original = await input.inputValue();
  await input.fill(original.replace("48000", "42,000"));
  await press(controller, "Review the change");
  await sees(controller, "is not valid JSON");
  assert.match(await input.inputValue(), /42,000/);
  await inspect(controller, "request");
  await input.fill(original.replace("48000", "42000"));
  await press(controller, "Review the change");
  assert.match(await controller.locator("del").innerText(), /48000/);
  assert.match(await controller.locator("ins").innerText(), /42000/);
  await inspect(controller, "review");
  await press(controller, "Confirm the change");
  await sees(controller, "You have agreed to this input");

  // The change voided the first approval.
  await treasurer.getByRole("link", { name: "Reload it" }).click();
  assert.match(await invoice(treasurer).locator("ins").innerText(), /42000/);
  await press(invoice(treasurer), "Approve");
  await sees(treasurer, "Approved.");
}

async function rule(treasurer, controller, admin) {
  await admin.goto(`${CONSOLE}/runs/invoice-2041`);
  await sees(admin, "needs a ruling");
  assert.equal(await admin.getByRole("link", { name: "Give a ruling" }).count(), 0);
  await admin.evaluate(() => Object.assign(window, { neverReloaded: true }));

  await controller.goto(`${CONSOLE}/attention`);
  await sees(controller, "No worker has");
  await sees(controller, "require_hitl");
  await inspect(controller, "attention");
  await invoice(controller).getByLabel("Result").fill('"receipt-77"');
  await press(controller, "It happened");
  await sees(controller, "Your ruling is counted");
  await inspect(controller, "run-in-doubt");
  await treasurer.getByRole("link", { name: "Needs attention" }).click();
  await press(treasurer, "It happened");
  await sees(treasurer, "Your ruling is logged");

  await admin.locator("#controls", { hasText: "completed" }).waitFor();
  await admin.locator(".lane", { hasText: "ruled done" }).waitFor();
  await sees(admin, /The chain of \d+ events verifies/);
  assert.ok(await admin.evaluate(() => window.neverReloaded));
  await controller.locator("#controls", { hasText: "completed" }).waitFor();
  await controller.reload();
  await inspect(controller, "run");
}

async function lookAround(admin) {
  for (const [name, path, text] of [
    ["evidence", "/runs/invoice-2041?tab=evidence", "onerror"],
    ["log", "/runs/invoice-2041?tab=log", "ruling_confirmed"],
    ["transcript", "/runs/chat?tab=transcript", "The canary is <i>paid</i> in full."],
    ["long", "/runs/long", /The chain of 2,50\d events verifies/],
    ["search", "/evidence?kind=decision&actor=treasurer", "onerror"],
    ["runs", "/runs", MARKUP],
    ["overview", "/overview", MARKUP],
    ["missing", "/runs/%3Cb%3Enone", "There is no run <b>none"],
    ["hostile", `/runs/${encodeURIComponent(MARKUP)}`, "awaits approval"],
  ]) {
    await admin.goto(CONSOLE + path);
    await sees(admin, text);
    await inspect(admin, name);
  }
  await admin.getByText("Cancel…").click();
  await press(admin, "Cancel the run");
  await admin.locator("#controls", { hasText: "cancelled" }).waitFor();
  await admin.getByRole("link", { name: "Runs", exact: true }).click();
  await admin.getByLabel("Status").selectOption("cancelled");
  await press(admin, "Filter");
  await admin.waitForURL(/status=cancelled/);
  assert.equal(await admin.locator("tbody tr").count(), 1);
  await press(admin, "Sign out");
  await admin.getByLabel("Token").waitFor();
}

(async () => {
  const find = "command -v chromium || command -v chromium-browser || command -v google-chrome";
  const executablePath = CHROMIUM ?? execFileSync("sh", ["-c", find], { encoding: "utf8" }).trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
  try {
    const [treasurer, admin] = [await signIn(browser, APPROVER), await signIn(browser, ADMIN)];
    const controller = await signInThroughProvider(browser, "controller");
    await approve(treasurer, controller);
    await rule(treasurer, controller, admin);
    await lookAround(admin);
    assert.deepEqual(faults, []);
  } finally {
    await browser.close();
  }
})();

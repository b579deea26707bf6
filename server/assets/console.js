// Keeps a page fresh. Every page works without this, and the server makes all of the markup.

/** What the server last sent for each live part. @type {Map<string, string>} */
const sent = new Map();

/** @param {string} url */
async function fetchPage(url) {
  const response = await fetch(url, { redirect: "error" });
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

/** Whether replacing it would take away what someone is typing, choosing or copying. @param {Element} part */
function isInUse(part) {
  const fields = [...part.querySelectorAll("textarea")];
  const selection = getSelection();
  return (
    fields.some((field) => field.value !== field.defaultValue || field === document.activeElement) ||
    (selection !== null && !selection.isCollapsed && part.contains(selection.anchorNode))
  );
}

/** Keeps what was open and what had the focus. @param {Element} part @param {Element} fresh */
function replace(part, fresh) {
  /** @param {Element} root */
  const controls = (root) => [...root.querySelectorAll("a, button, summary")];
  const focused = controls(part).find((control) => control === document.activeElement);
  const open = new Set([...part.querySelectorAll("details[open][id]")].map((details) => details.id));
  for (const details of fresh.querySelectorAll("details")) details.open ||= open.has(details.id);
  part.replaceWith(fresh);
  const same = focused && controls(fresh).find((control) => control.outerHTML === focused.outerHTML);
  if (same instanceof HTMLElement) same.focus({ preventScroll: true });
}

/** Fills in the parts that were too slow to come with the page. */
async function loadDeferred() {
  /** @type {Map<string, Document>} */
  const pages = new Map();
  for (const part of document.querySelectorAll("[data-load]")) {
    const url = part.getAttribute("data-load") ?? "";
    const page = pages.get(url) ?? (await fetchPage(url));
    pages.set(url, page);
    const fresh = page.getElementById(part.id);
    if (fresh) replace(part, fresh);
  }
}

/** Returns whether the page will go on changing. */
async function refresh() {
  const page = await fetchPage(location.href);
  let isBehind = false;
  // A list with buttons stays as it is, since one that moved could take a click meant for another.
  for (const part of document.querySelectorAll("[data-version]:not([data-live])")) {
    const hasChanged = page.getElementById(part.id)?.dataset.version !== part.getAttribute("data-version");
    document.getElementById("changed")?.toggleAttribute("hidden", !hasChanged);
  }
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (!fresh || sent.get(part.id) === fresh.outerHTML) continue;
    if (isInUse(part)) {
      isBehind = true;
    } else {
      sent.set(part.id, fresh.outerHTML);
      replace(part, fresh);
    }
  }
  return isBehind || "refresh" in page.body.dataset;
}

for (const part of document.querySelectorAll("[data-live]")) sent.set(part.id, part.outerHTML);

// A confirmation is shown once, and not again on a reload.
const address = new URL(location.href);
address.searchParams.delete("done");
history.replaceState(null, "", address);

const interval = Number(document.body.dataset.refresh);
const stale = document.getElementById("stale");
let isLive = interval > 0;
await loadDeferred().catch(() => stale?.removeAttribute("hidden"));
while (isLive) {
  await new Promise((resolve) => setTimeout(resolve, interval));
  if (document.hidden) continue;
  try {
    isLive = await refresh();
    await loadDeferred();
    stale?.setAttribute("hidden", "");
  } catch {
    stale?.removeAttribute("hidden");
  }
}

export {};

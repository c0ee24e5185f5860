// Local times, and the regions of a page that refresh themselves.

const TIMEOUT_MILLISECONDS = 10_000;
const FOCUSABLE = "a, button, input, select, summary";
const SCROLLABLE = ".scroll, .log";
const TIME_FORMATS = Object.fromEntries(Object.entries({
  moment: { dateStyle: "medium", timeStyle: "short" },
  day: { month: "short", day: "numeric" },
  clock: { timeStyle: "short" },
  seconds: { timeStyle: "medium", hourCycle: "h23" },
}).map(([name, options]) => [name, new Intl.DateTimeFormat(undefined, options)]));
const lastHtml = new Map(); // The HTML that the server last sent for each live region.
let refreshedAt = new Date();

function localizeTimes(region) {
  for (const time of region.querySelectorAll("[datetime]")) {
    time.textContent = TIME_FORMATS[time.dataset.format].format(new Date(time.getAttribute("datetime")));
  }
}

// Replace a live region, preserving its open details, input values, scroll positions and focus.
function replace(old, fresh) {
  for (const part of old.querySelectorAll("input[id], details[id]")) {
    const counterpart = fresh.querySelector(`#${CSS.escape(part.id)}`) ?? {};
    for (const key of ["open", "checked", "value"]) if (key in part) counterpart[key] = part[key];
  }
  localizeTimes(fresh);
  const active = document.activeElement;
  const isSame = (other) => other.outerHTML === active.outerHTML;
  const focus = old === active ? fresh
    : old.contains(active) && [...fresh.querySelectorAll(FOCUSABLE)].find(isSame);
  const follows = "follow" in old.dataset && old.scrollHeight - old.scrollTop - old.clientHeight < 8;
  const scrollable = (region) => [region, ...region.querySelectorAll(SCROLLABLE)];
  const positions = scrollable(old).map((part) => [part.scrollLeft, part.scrollTop]);
  old.replaceWith(fresh);
  scrollable(fresh).forEach((part, index) => part.scrollTo(...(positions[index] ?? [0, 0])));
  if (follows) fresh.scrollTop = fresh.scrollHeight;
  if (focus) focus.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  if (response.redirected) return location.reload(); // The session has ended.
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const old = document.getElementById(fresh.id);
    if (old && lastHtml.get(fresh.id) !== fresh.outerHTML) {
      lastHtml.set(fresh.id, fresh.outerHTML);
      replace(old, fresh);
    }
  }
  refreshedAt = new Date();
}

function showConnection(isUp) {
  const banner = document.querySelector("#offline");
  const text = `The server is not responding. This page shows how things were at ${TIME_FORMATS.seconds.format(refreshedAt)}.`;
  if (banner.hidden && !isUp) banner.textContent = text;
  banner.hidden = isUp;
}

for (const region of document.querySelectorAll("[data-live]")) lastHtml.set(region.id, region.outerHTML);
for (const log of document.querySelectorAll("[data-follow]")) log.scrollTop = log.scrollHeight;
localizeTimes(document);

(async () => {
  for (let marker; (marker = document.querySelector("[data-refresh]")); ) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * marker.dataset.refresh));
    if (!document.hidden) showConnection(await refresh().then(() => true, () => false));
  }
})();

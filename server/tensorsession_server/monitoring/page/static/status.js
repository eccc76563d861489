// Fetches the page again every two seconds, and changes only what differs. When that fails, the last figures stay.
"use strict";

const INTERVAL = 2000;
const LONGEST_INTERVAL = 6000;
const REST = 20; // a server that is slow to answer, as with very many maps, gets this many times as long to rest
const LATE = 5000; // figures older than this get a notice
const TIMEOUT = 12000; // a little more than the server gives its own event loop
const NO_ANSWER = "The server does not answer.";

const notice = document.getElementById("notice");
const freshness = document.getElementById("freshness");
const pause = document.getElementById("pause");
const filter = document.querySelector("input[name=filter]");
const query = new URLSearchParams(location.search);
const refusal = document.getElementById("cause")?.dataset.status;

let updated = refusal ? null : Date.now();
let asked = null; // when the oldest request that has had no good answer was sent
let trouble = "";
let paused = query.has("paused") || refusal === "401";
let request = new AbortController();
let timer;

// Built from its parts, as fetch refuses an address that has a password in it.
const address = () => location.origin + location.pathname + (query.toString() ? `?${query}` : "");

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;

// Makes `node` look like `fresh`. What is selected is never moved, changed or removed, as that would end the selection.
function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (!isSelected(node)) node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);

  const spare = new Map();
  for (const child of node.childNodes) {
    if (!spare.has(keyOf(child))) spare.set(keyOf(child), []);
    spare.get(keyOf(child)).push(child);
  }
  const pairs = [...fresh.childNodes].map((child) => [spare.get(keyOf(child))?.shift(), child]);
  for (const child of [...spare.values()].flat()) if (!isSelected(child)) child.remove();
  let next = node.firstChild;
  for (const [old, child] of pairs) {
    if (old && (old === next || isSelected(old) || old.contains(document.activeElement))) next = old.nextSibling;
    else node.insertBefore(old ?? child, next);
    if (old) patch(old, child);
  }
}

// Rows come and go above the window, so it follows what was in it: by the middle shift, as a few rows may move far.
function keepingPlace(change) {
  const top = (element) => element.getBoundingClientRect().top;
  const places = [...document.querySelectorAll("tbody tr, h2")].map((element) => [element, top(element)]);
  const visible = scrollY > 0 ? places.filter(([, before]) => before >= 0 && before < innerHeight) : [];
  change();
  const shifts = visible.filter(([element]) => element.isConnected).map(([element, before]) => top(element) - before);
  const shift = shifts.sort((a, b) => a - b)[shifts.length >> 1];
  if (shift) scrollBy(0, shift);
}

// Blank text between rows and cards would only get in the way of matching them.
function tidy(page) {
  for (const parent of page.querySelectorAll("main, section, .columns, table, tbody, tr, dl, ul, svg")) {
    for (const child of [...parent.childNodes]) if (child.nodeType === Node.TEXT_NODE && !child.data.trim()) child.remove();
  }
  return page;
}

async function refresh() {
  clearTimeout(timer);
  request.abort();
  const mine = (request = new AbortController());
  const timeout = setTimeout(() => mine.abort(), TIMEOUT);
  const started = Date.now();
  asked ??= started;
  let answered = started;
  try {
    const response = await fetch(address(), { signal: mine.signal });
    answered = Date.now();
    const page = tidy(new DOMParser().parseFromString(await response.text(), "text/html"));
    if (response.ok && page.getElementById("about")) {
      keepingPlace(() => {
        for (const part of ["#about", "main"]) patch(document.querySelector(part), page.querySelector(part));
      });
      document.title = page.title;
      [updated, asked, trouble] = [Date.now(), null, ""];
    } else if (response.status === 401) {
      [paused, trouble] = [true, "The server no longer accepts this sign-in. Press Resume to sign in again."];
    } else {
      trouble = page.getElementById("cause")?.textContent ?? NO_ANSWER;
    }
  } catch {
    if (request === mine) trouble = NO_ANSWER;
  }
  clearTimeout(timeout);
  if (request !== mine) return;
  const rest = trouble ? 0 : Math.min(REST * (answered - started), LONGEST_INTERVAL);
  if (!paused) timer = setTimeout(refresh, Math.max(INTERVAL, rest));
  showState();
}

function formatAge(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  if (seconds < 60) return `${seconds} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function showState() {
  const cause = trouble || (asked !== null && Date.now() - asked > LATE ? NO_ANSWER : "");
  const age = updated === null ? "" : formatAge(Date.now() - updated);
  const sentences = [cause, age && `These figures are ${age} old.`, paused ? "" : "The page will resume by itself."];
  const text = cause ? sentences.filter(Boolean).join(" ") : "";
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !cause;
  document.body.classList.toggle("stale", Boolean(cause));
  const live = getSelection().isCollapsed ? "Live" : "Live, except the selection";
  freshness.textContent = cause || !age ? "" : paused ? `Paused, ${age} old` : live;
  pause.textContent = paused ? "Resume" : "Pause";
}

function setQuery(name, value) {
  if (value) query.set(name, value);
  else query.delete(name);
  const shown = new URL(document.URL);
  shown.search = query;
  history.replaceState(null, "", shown);
}

pause.hidden = false;
pause.addEventListener("click", () => {
  paused = !paused;
  setQuery("paused", paused ? "1" : "");
  if (paused) clearTimeout(timer);
  else refresh();
  showState();
});
filter?.addEventListener("input", () => {
  setQuery("filter", filter.value);
  clearTimeout(timer);
  timer = setTimeout(refresh, 150);
});
filter?.form.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("visibilitychange", () => document.hidden || paused || refresh());

tidy(document);
showState();
setInterval(showState, 1000);
if (!paused) timer = setTimeout(refresh, INTERVAL);

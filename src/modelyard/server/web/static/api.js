// Helpers for calling the API from a page. Text is only ever inserted as text nodes, never as HTML.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

// page.js copies the nearest element that matches the selector.
export function copyButton(selector) {
  const node = button("Copy", null);
  node.dataset.copy = selector;
  return node;
}

export async function request(url, options) {
  const response = await fetch(url, options);
  if (response.status === 401) location.reload(); // The reload redirects to the sign-in page.
  if (response.ok) return response;
  const unexplained = { error: `The server answered with the status ${response.status}.` };
  throw Object.assign(apiError(await response.json().catch(() => unexplained)), { status: response.status });
}

export function post(url, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return request(url, { method: "POST", headers, body: JSON.stringify(body), signal });
}

// Return an object that survives a reload, and leaving the page and coming back, in this tab.
export function persistent(key, initial) {
  const state = { ...initial, ...JSON.parse(sessionStorage.getItem(key)) };
  const save = () => "signedOut" in document.body.dataset || sessionStorage.setItem(key, JSON.stringify(state));
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save); // A phone may discard a hidden tab.
  return state;
}

export function showProblem(text) {
  Object.assign(document.querySelector("#problem"), { textContent: text, hidden: !text });
}

export async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", part; !(part = await reader.read()).done; ) {
    const lines = (buffer + part.value).split("\n");
    buffer = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw apiError(event);
      yield event;
    }
  }
}

// Run `work` with the buttons disabled, and show its error if it fails.
export async function runAction(buttons, work) {
  showProblem("");
  for (const each of buttons) each.disabled = true;
  try {
    await work();
  } catch (error) {
    if (error.name === "AbortError") return;
    showProblem(error instanceof TypeError ? "The server is not responding. Try again in a moment." : error.message);
  } finally {
    for (const each of buttons) each.disabled = false;
  }
}

function apiError({ error }) {
  const { message = error, hint = "" } = error;
  return new Error(message.endsWith(hint) ? message : `${message} ${hint}`);
}

// Helpers for the questions that browser.rs puts to a page. They act on it as a reader would.

const errors = [];
addEventListener("error", (event) => errors.push(String(event.message)), true);
// The page forbids itself the network, so any attempt to load something lands here.
addEventListener("securitypolicyviolation", (event) => errors.push(`tried ${event.blockedURI}`));

const all = (selector) => [...document.querySelectorAll(selector)];
const text = (selector) => document.querySelector(selector).textContent;
const texts = (selector) => all(selector).map((node) => node.textContent);

/** Does something that chooses another head, and waits for the page to show it. */
function choosing(action) {
  return new Promise((resolve) => {
    addEventListener("hashchange", resolve, { once: true });
    action();
  });
}

/** The tooltip's lines at a place in a plot, given as shares of its width and height. */
function pointAt(plot, across, down = 0.5) {
  const frame = document.querySelector(`${plot} .frame`);
  const { x, y, width, height } = frame.getBoundingClientRect();
  const place = { clientX: x + across * width, clientY: y + down * height, bubbles: true };
  frame.dispatchEvent(new PointerEvent("pointermove", place));
  return text("#tooltip").split("\n");
}

/** The tooltip's lines, or null if it does not show. */
const shown = () => (document.querySelector("#tooltip").hidden ? null : text("#tooltip").split("\n"));

/** A finger leaves as soon as it has tapped. */
function tap(plot, across, down = 0.5) {
  const { x, y, width, height } = document.querySelector(`${plot} .frame`).getBoundingClientRect();
  const place = { clientX: x + across * width, clientY: y + down * height, bubbles: true, pointerType: "touch" };
  for (const type of ["pointerdown", "pointerup", "pointerleave", "click"]) {
    document.querySelector(`${plot} svg`).dispatchEvent(new PointerEvent(type, place));
  }
  return shown();
}

/** Focuses an element, and presses keys such as "End" or "Shift+ArrowDown". */
function press(selector, ...keys) {
  document.querySelector(selector).focus();
  for (const name of keys) {
    const key = { key: name.split("+").pop(), shiftKey: name.startsWith("Shift+"), bubbles: true };
    document.activeElement.dispatchEvent(new KeyboardEvent("keydown", key));
  }
  return shown();
}

function answer(questions) {
  addEventListener("load", async () => {
    const value = await questions().catch((error) => void errors.push(String(error)));
    const node = Object.assign(document.createElement("script"), { id: "answer", type: "application/json" });
    node.textContent = JSON.stringify({ value, errors }).replaceAll("\u003c", "\\u003c");
    top.document.body.append(node);
  });
}

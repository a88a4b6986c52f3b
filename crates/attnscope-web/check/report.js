// Sends results to `scripts/lib/browser_check.py`.

export const post = (path, body) => fetch(path, { method: "POST", body });

let failures = 0;

export async function test(name, body) {
  const started = performance.now();
  let problem = "";
  try {
    await body();
  } catch (error) {
    failures += 1;
    problem = `\n${error}`;
  }
  const seconds = ((performance.now() - started) / 1000).toFixed(1).padStart(5);
  await post("/line", `${problem ? "FAIL" : "ok  "} ${seconds} s  ${name}${problem}`);
}

export function assert(holds, message) {
  if (!holds) throw new Error(message);
}

/** An empty message is a pass. */
export const end = () => post("/end", failures ? `${failures} failed` : "");

addEventListener("error", ({ message }) => post("/end", `uncaught: ${message}`));
addEventListener("unhandledrejection", ({ reason }) => post("/end", `uncaught: ${reason}`));

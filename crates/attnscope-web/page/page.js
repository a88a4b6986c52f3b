// Opens WebGPU, and runs the kernels whenever a control changes.

import init, { Scope } from "./attnscope_web.js";
import { draw } from "./draw.js";

const form = document.querySelector("form");

function settings() {
  const { log10, mask, softmax1 } = form.elements;
  return { temperature: 10 ** log10.value, mask: mask.value, softmax1: softmax1.checked };
}

function showProblem(title, detail, { hasAdvice = false } = {}) {
  const problem = document.getElementById("problem");
  problem.querySelector("h2").textContent = title;
  problem.querySelector("p").textContent = detail;
  document.getElementById("advice").hidden = !hasAdvice;
  document.querySelector("main").hidden = true;
  problem.hidden = false;
  document.dispatchEvent(new CustomEvent("problem"));
}

function adapterName({ vendor, architecture, description, isFallbackAdapter }) {
  const name = description || [vendor, architecture].join(" ").trim() || "not named by this browser";
  return isFallbackAdapter ? `${name} (software)` : name;
}

async function run(scope, { temperature, mask, softmax1 }) {
  const result = await scope.run(temperature, mask, softmax1);
  const frame = { weights: result.weights, entropy: result.entropy, sinkMass: result.sink_mass };
  document.getElementById("adapter").textContent = `Adapter: ${adapterName(scope.device.adapterInfo)}
    Kernel: ${result.kernel}`;
  result.free();
  return frame;
}

/** One call runs at a time, and the next takes the controls as they are by then. */
function follow(scope) {
  let [isRunning, isStale] = [false, false];
  async function refresh() {
    document.getElementById("temperature-value").value = settings().temperature.toFixed(2);
    isStale = true;
    if (isRunning) return;
    isRunning = true;
    try {
      let frame;
      while (isStale) {
        isStale = false;
        frame = await run(scope, settings());
        draw(frame);
      }
      document.dispatchEvent(new CustomEvent("settled", { detail: frame }));
    } catch (error) {
      showProblem("The kernels stopped", `${error.message}. Reload the page to open the device again.`);
    }
    isRunning = false;
  }
  form.addEventListener("input", refresh);
  refresh();
}

if (navigator.gpu) {
  try {
    await init();
    follow(await Scope.open());
  } catch (error) {
    showProblem("WebGPU could not start", error.message, { hasAdvice: true });
  }
} else {
  showProblem("This browser has no WebGPU", "The kernels need it. To get it:", { hasAdvice: true });
}

// Works the page's controls, and holds what it shows to plain JavaScript and to the reference.

import { assert, test } from "./report.js";
import { Scope } from "../attnscope_web.js";

const TOKENS = 48;
const FEATURES = 16;
const SEES = {
  none: () => true,
  causal: (query, key) => key <= query,
  window: (query, key) => key <= query && (key > query - 12 || key < 2),
};

const range = (count) => [...Array(count).keys()];
const sum = (values) => values.reduce((total, x) => total + x, 0);

function byFormula(q, k, temperature, mask, softmax1) {
  const rows = range(TOKENS).map((query) => {
    const dot = (key) => sum(range(FEATURES).map((f) => q[query * FEATURES + f] * k[key * FEATURES + f]));
    const logit = (key) => (SEES[mask](query, key) ? dot(key) / Math.sqrt(FEATURES) / temperature : -Infinity);
    const terms = [...range(TOKENS).map(logit), softmax1 ? 0 : -Infinity].map(Math.exp);
    return terms.map((term) => term / sum(terms));
  });
  return {
    weights: rows.flatMap((row) => row.slice(0, TOKENS)),
    sinkMass: rows.map((row) => row[TOKENS]),
    entropy: rows.map((row) => sum(row.map((p) => (p > 0 ? -p * Math.log(p) : 0)))),
  };
}

function assertClose(name, found, expected, bound) {
  assert(found.length === expected.length, `${name}: ${found.length} values, not ${expected.length}`);
  expected.forEach((x, at) => assert(Math.abs(found[at] - x) <= bound, `${name}[${at}]: ${found[at]}, not ${x}`));
}

function assertFrame(found, expected) {
  assertClose("weights", found.weights, expected.weights, 1e-5);
  assertClose("entropy", found.entropy, expected.entropy, 3e-5);
  assertClose("sink mass", found.sinkMass, expected.sinkMass, 3e-5);
}

function assertShown(page, { weights, entropy }) {
  const bars = [...page.querySelectorAll("#entropy div")];
  const lengths = bars.map((bar) => (parseFloat(bar.style.width) / 100) * Math.log(TOKENS + 1));
  assertClose("bars", lengths, entropy, 1e-4);
  const mean = parseFloat(page.getElementById("mean-entropy").textContent);
  assertClose("mean entropy", [mean], [sum(entropy) / TOKENS], 1e-3);

  const pixels = (id, width, height) => page.getElementById(id).getContext("2d").getImageData(0, 0, width, height).data;
  const legend = pixels("scale", 64, 1);
  const inLegend = (weight) => range(4).map((channel) => legend[4 * Math.round(63 * Math.sqrt(weight)) + channel]);
  assert(sum(inLegend(1)) > sum(inLegend(0)) + 500, "the legend does not run from dark to light");
  // Half a step of the legend.
  assertClose("heatmap", pixels("weights", TOKENS, TOKENS), weights.flatMap(inLegend), 6);
}

/** Resolves to the page's next frame, or to nothing if it shows a problem instead. */
const outcome = (page) => new Promise((resolve) => {
  for (const type of ["settled", "problem"]) page.addEventListener(type, ({ detail }) => resolve(detail), { once: true });
});

/** The page in a frame, after `prepare` has had its window. */
async function open(prepare) {
  const html = await (await fetch("../index.html")).text();
  const frame = document.createElement("iframe");
  frame.srcdoc = html.replace("<head>", '<head><base href="../"><script>frameElement.prepare(window)</script>');
  return new Promise((resolve) => {
    frame.prepare = (inner) => {
      prepare(inner);
      outcome(inner.document).then((first) => resolve({ page: inner.document, first }));
    };
    document.body.append(frame);
  });
}

function slide(page, log10) {
  const slider = page.getElementById("temperature");
  slider.value = log10;
  slider.dispatchEvent(new Event("input", { bubbles: true }));
}

function assertProblem(page, words) {
  const { hidden, innerText } = page.getElementById("problem");
  assert(!hidden && words.every((word) => innerText.includes(word)), `the page says: ${innerText}`);
}

export async function checkPage() {
  const scope = await Scope.open();
  const formula = (...settings) => byFormula(scope.q(), scope.k(), ...settings);
  let [page, device, submissions] = [null, null, 0];

  await test("the page opens, and names its adapter", async () => {
    const opened = await open(({ GPUDevice: { prototype } }) => {
      const { createCommandEncoder } = prototype;
      prototype.createCommandEncoder = function (...descriptor) {
        [device, submissions] = [this, submissions + 1];
        return createCommandEncoder.apply(this, descriptor);
      };
    });
    page = opened.page;
    assert(opened.first, page.getElementById("problem").innerText);
    assertFrame(opened.first, formula(1, "causal", false));
    const [shown, { vendor }] = [page.getElementById("adapter").textContent, device.adapterInfo];
    assert(vendor && shown.includes(device.adapterInfo.description || vendor), `it says: ${shown}`);
  });

  await test("the page is right at each mask, sink and temperature", async () => {
    for (const mask of Object.keys(SEES)) {
      for (const [log10, softmax1] of [[-0.7, true], [0.25, false], [1.3, true]]) {
        const settled = outcome(page);
        page.querySelector(`[value=${mask}]`).click();
        const box = page.querySelector("[name=softmax1]");
        if (box.checked !== softmax1) box.click();
        slide(page, log10);
        const [frame, expected] = [await settled, formula(10 ** log10, mask, softmax1)];
        assertFrame(frame, expected);
        assertShown(page, expected);
        const { weights, entropy, sink_mass: sinkMass } = await scope.reference(10 ** log10, mask, softmax1);
        assertFrame(frame, { weights, entropy, sinkMass });
      }
    }
  });

  await test("a drag of 50 steps runs the first and the last", async () => {
    const [before, settled] = [submissions, outcome(page)];
    for (const step of range(50)) slide(page, step / 100);
    assertFrame(await settled, formula(10 ** 0.49, "window", true));
    assert(submissions - before === 2, `${submissions - before} submissions`);
  });

  await test("the page says when its device is lost", async () => {
    const stopped = outcome(page);
    device.destroy();
    slide(page, 0);
    await stopped;
    assertProblem(page, ["lost", "Reload"]);
  });

  await test("the page says what to do with no WebGPU, or no adapter", async () => {
    const without = await open(({ Navigator }) => delete Navigator.prototype.gpu);
    assertProblem(without.page, ["no WebGPU", "--enable-unsafe-webgpu"]);
    const refused = await open(({ GPU, Promise }) => (GPU.prototype.requestAdapter = () => Promise.resolve(null)));
    assertProblem(refused.page, ["no GPU adapter", "--enable-unsafe-webgpu"]);
  });
}

// Every check that runs in the browser.

import { assert, end, post, test } from "./report.js";
import init, { Checker } from "../attnscope_web.js";
import { checkPage } from "./page.js";

const shaders = new Map();
const createShaderModule = GPUDevice.prototype.createShaderModule;
GPUDevice.prototype.createShaderModule = function (descriptor) {
  const module = createShaderModule.call(this, descriptor);
  shaders.set(descriptor.code, module);
  return module;
};

/** Hardware gets other default kernels, splits and per-key pass than a software adapter does. */
async function openAs(isFallbackAdapter) {
  Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: isFallbackAdapter, configurable: true });
  const checker = await Checker.open();
  assert(checker.is_software === isFallbackAdapter, "the library took the adapter for another kind");
  return checker;
}

await init();
await checkPage();

const hardware = await openAs(false);
for (const name of Checker.cases()) await test(`as hardware: ${name}`, () => hardware.on_gpu(name));
await test("as hardware: the mask tiles of a plan", () => hardware.mask_tiles_of_a_plan());
for (const name of Checker.faults()) await test(name, () => hardware.fault(name));

await test("a shader that the browser rejects is an error, and is compiled again", async () => {
  const [checker, { prototype }] = [await openAs(false), GPUDevice];
  const { createShaderModule: recording, pushErrorScope, popErrorScope } = prototype;
  // naga accepts this barrier.
  const divergent = "@compute @workgroup_size(2) fn other(@builtin(local_invocation_index) i: u32) { if i > 0 { return; } workgroupBarrier(); }";
  const filters = [];
  Object.assign(prototype, {
    createShaderModule({ label, code }) {
      return createShaderModule.call(this, { label, code: code + divergent });
    },
    pushErrorScope(filter) {
      filters.push(filter);
      pushErrorScope.call(this, filter);
    },
    // A driver that rejects a shader gives this kind of error.
    popErrorScope() {
      const popped = popErrorScope.call(this);
      return filters.pop() === "internal" ? Promise.resolve(new GPUInternalError("rejected")) : popped;
    },
  });
  const error = await checker.on_gpu("given weights").then(() => "no error", String);
  assert(error.includes("uniform control flow"), error);
  prototype.createShaderModule = recording;
  await checker.on_gpu("given weights").finally(() => Object.assign(prototype, { pushErrorScope, popErrorScope }));
});

const software = await openAs(true);
for (const name of ["softmax, every statistic", "batch", "cache"]) {
  await test(`as software: ${name}`, () => software.on_gpu(name));
}

await test(`the CPU backend: ${Checker.cpu_levels().join(", ")}`, async () => {
  for (const name of Checker.cases()) await Checker.on_cpu(name).catch((error) => assert(false, `${name}: ${error}`));
});

await test(`no error or warning on any of ${shaders.size} shaders`, async () => {
  const remarks = new Set();
  for (const [code, module] of shaders) {
    await post(`/shader/${module.label}`, code);
    for (const { message, lineNum } of (await module.getCompilationInfo()).messages) {
      remarks.add(`${module.label}: ${message}\n  ${code.split("\n")[lineNum - 1]}`);
    }
  }
  assert(remarks.size === 0, [...remarks].join("\n"));
});
await end();

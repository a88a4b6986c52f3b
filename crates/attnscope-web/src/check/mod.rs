//! The cases that `check/main.js` runs in a browser. Most are the library's own native tests.

mod faults;

use crate::{Frame, Scope};
use attnscope::{Cpu, Expected, Gpu, Reference};
use attnscope_test_support::default_limits::calls;
use attnscope_test_support::default_limits::operations::{
    OPERATIONS, Verdict, mask_tiles_of_a_plan, on_every_kernel, operation, passes,
};
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    /// A panic ends in a trap, which has no message and leaves its promise unsettled.
    #[wasm_bindgen(js_name = reportError)]
    fn report_error(error: JsValue);
}

#[wasm_bindgen(start)]
fn report_panics() {
    std::panic::set_hook(Box::new(|info| report_error(JsError::new(&info.to_string()).into())));
}

/// A device with WebGPU's default limits and no optional feature.
#[wasm_bindgen]
pub struct Checker(Gpu);

#[wasm_bindgen]
impl Checker {
    pub async fn open() -> Result<Checker, String> {
        open().await.map(Self).map_err(|error| error.to_string())
    }

    #[wasm_bindgen(getter)]
    pub fn is_software(&self) -> bool {
        self.0.is_software()
    }

    /// What `on_gpu` and `on_cpu` take.
    pub fn cases() -> Vec<String> {
        calls::calls().iter().map(|(name, ..)| *name).chain(OPERATIONS).map(Into::into).collect()
    }

    /// What `fault` takes.
    pub fn faults() -> Vec<String> {
        faults::FAULTS.map(Into::into).into()
    }

    pub async fn on_gpu(&self, case: &str) -> Result<(), String> {
        let verdict = match calls::calls().iter().find(|(name, ..)| *name == case) {
            Some((_, attn, inputs)) => on_every_kernel(&self.0, attn, inputs).await,
            None => operation(case, &self.0).await,
        };
        verdict.map_err(|error| error.to_string())
    }

    pub async fn mask_tiles_of_a_plan(&self) -> Result<(), String> {
        mask_tiles_of_a_plan(&self.0).await.map_err(|error| error.to_string())
    }

    pub async fn on_cpu(case: &str) -> Result<(), String> {
        on_every_level(case).await.map_err(|error| error.to_string())
    }

    pub fn cpu_levels() -> Vec<String> {
        Cpu::levels().iter().map(ToString::to_string).collect()
    }

    pub async fn fault(&self, name: &str) -> Result<(), String> {
        faults::fault(name, &self.0).await.map_err(|error| error.to_string())
    }
}

#[wasm_bindgen]
impl Scope {
    pub fn q(&self) -> Vec<f32> {
        self.head.q.iter().copied().collect()
    }

    pub fn k(&self) -> Vec<f32> {
        self.head.k.iter().copied().collect()
    }

    pub async fn reference(
        &self,
        temperature: f32,
        mask: &str,
        softmax_1: bool,
    ) -> Result<Frame, JsError> {
        self.run_on(&Reference, temperature, mask, softmax_1).await
    }
}

async fn open() -> Result<Gpu, Box<dyn std::error::Error>> {
    let adapter = Gpu::adapters_async().await.into_iter().next().ok_or("no adapter")?;
    let (device, queue) = adapter.request_device(&Default::default()).await?;
    let limits = device.limits();
    let limits =
        (limits.max_storage_buffers_per_shader_stage, limits.max_compute_workgroup_storage_size);
    if limits != (8, 16 << 10) {
        return Err(format!("the limits are {limits:?}, which are not the defaults").into());
    }
    Ok(Gpu::from_wgpu_async(device, queue).await?)
}

async fn on_every_level(case: &str) -> Verdict {
    if let Some((_, attn, inputs)) = calls::calls().iter().find(|(name, ..)| *name == case) {
        let expected = Expected::strict(attn, inputs)?;
        for level in Cpu::levels() {
            passes(&attn.run_async(&level, inputs).await?, &expected)?;
        }
        return Ok(());
    }
    operation(case, &Cpu).await
}

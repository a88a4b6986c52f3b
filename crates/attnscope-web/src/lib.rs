//! What the page in `page/` calls. `scripts/web` builds, serves and checks it.
#![cfg(target_family = "wasm")]

#[cfg(feature = "check")]
mod check;
mod head;

use attnscope::{Attention, Backend, Gpu, Inputs, Mask, Stats};
use head::Head;
use wasm_bindgen::prelude::*;

/// The keys that the window mask keeps: recent ones, and first ones.
const WINDOW: usize = 12;
const KEEP_FIRST: usize = 2;

/// One head of attention on a WebGPU device.
#[wasm_bindgen]
pub struct Scope {
    gpu: Gpu,
    head: Head,
}

/// The results of one setting, a row for each query.
#[wasm_bindgen(getter_with_clone)]
pub struct Frame {
    pub weights: Vec<f32>,
    pub entropy: Vec<f32>,
    pub sink_mass: Vec<f32>,
    pub kernel: String,
}

#[wasm_bindgen]
impl Scope {
    pub async fn open() -> Result<Scope, JsError> {
        Ok(Self { gpu: Gpu::new_async().await?, head: Head::new() })
    }

    /// The `GPUDevice`, which knows more about its adapter than wgpu passes on.
    #[wasm_bindgen(getter)]
    pub fn device(&self) -> Option<JsValue> {
        self.gpu.device().as_webgpu().map(|device| device.clone().into())
    }

    /// `mask` is `none`, `causal` or `window`.
    pub async fn run(
        &self,
        temperature: f32,
        mask: &str,
        softmax_1: bool,
    ) -> Result<Frame, JsError> {
        self.run_on(&self.gpu, temperature, mask, softmax_1).await
    }

    async fn run_on(
        &self,
        backend: &dyn Backend,
        temperature: f32,
        mask: &str,
        softmax_1: bool,
    ) -> Result<Frame, JsError> {
        let mask = match mask {
            "none" => Mask::none(),
            "causal" => Mask::causal(),
            "window" => Mask::causal().window(WINDOW).keep_first(KEEP_FIRST),
            _ => {
                let message = format!("`mask`: found {mask:?}, expected none, causal or window");
                return Err(JsError::new(&message));
            }
        };
        let stats = Stats::WEIGHTS | Stats::ENTROPY | Stats::SINK_MASS;
        let attention = Attention::new().temperature(temperature).mask(mask).stats(stats);
        let attention = if softmax_1 { attention.softmax_1() } else { attention };
        let result =
            attention.run_async(backend, &Inputs::from_qk(&self.head.q, &self.head.k)).await?;
        Ok(Frame {
            weights: result.weights()?.iter().copied().collect(),
            entropy: result.entropy()?.iter().copied().collect(),
            sink_mass: result.sink_mass()?.iter().copied().collect(),
            kernel: result.kernel().into(),
        })
    }
}

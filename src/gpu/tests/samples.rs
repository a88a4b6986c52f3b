//! Writes each kind of shader, as hardware would get it, for `scripts/check-shaders` to compile.
//! The calls are only scheduled, so this needs no device.

use crate::DType::{BF16, Bool, F16, F32, FP8, I8, I32};
use crate::functions::{Table, documents, t5_bucket};
use crate::gpu::dispatch::Placed;
use crate::gpu::hardware::{Hardware, MatrixType};
use crate::gpu::kernels::common::{CacheMemory, StateLayout};
use crate::gpu::kernels::{Launcher, preferences};
use crate::gpu::schedule::cache::Form;
use crate::gpu::schedule::{self, Schedule, Task};
use crate::gpu::shader::{Shader, spirv};
use crate::gpu::tensor::{OutputKind, Outputs};
use crate::paging::RowFormat;
use crate::spec::{CheckedMeasure, Problem};
use crate::{
    Attention, CacheConfig, CacheType, DType, Gradients, Inputs, Layout, Mask, Rope, Stats,
};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::{env, fs};
use wgpu::{AdapterInfo, Backend, DeviceType, Features, Limits};

const BATCH: usize = 2;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
/// Queries and keys.
const PREFILL: [usize; 2] = [300, 4000];
const DECODE: [usize; 2] = [1, 4000];

#[derive(Clone)]
struct Call {
    options: Attention,
    inputs: Inputs<Layout>,
    rows: [usize; 3],
    keys: usize,
    dtype: DType,
}

impl Call {
    fn new(dtype: DType, [queries, keys]: [usize; 2], inputs: Inputs<Layout>) -> Self {
        let options = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY);
        Self { options, inputs, rows: [BATCH, HEADS, queries], keys, dtype }
    }

    fn attention(dtype: DType, [queries, keys]: [usize; 2], features: usize) -> Self {
        let q = Layout::new(dtype, &[BATCH, HEADS, queries, features]);
        let k = Layout::new(dtype, &[BATCH, KV_HEADS, keys, features]);
        Self::new(dtype, [queries, keys], Inputs::new(q, k.clone(), k))
    }

    fn softmax(dtype: DType, [queries, keys]: [usize; 2]) -> Self {
        let scores = Layout::new(dtype, &[BATCH, HEADS, queries, keys]);
        Self::new(dtype, [queries, keys], Inputs::from_scores(scores))
    }

    fn stats(self, stats: Stats) -> Self {
        Self { options: self.options.stats(stats), ..self }
    }

    fn with_no_option(self) -> Self {
        Self { options: Attention::new().stats(Stats::empty()), ..self }
    }

    fn with_cache_options(self) -> Self {
        let inputs = (self.inputs.temperature(Layout::new(F32, &self.rows)))
            .sink(Layout::new(F32, &[HEADS]))
            .alibi(Layout::new(F32, &[HEADS]))
            .query_lengths(Layout::new(I32, &[BATCH]));
        let options = self.options.softcap(4.0).prefix(7).stats(Stats::all().per_row());
        Self { options, inputs, ..self }
    }

    fn with_every_option(self) -> Self {
        let (call, band) = (self.with_cache_options(), Mask::none().lookahead(3).window(3000));
        let pairs = [&call.rows[..], &[call.keys]].concat();
        let inputs = (call.inputs.mask(Layout::new(Bool, &pairs)))
            .bias(Layout::new(call.dtype, &pairs[1..]))
            .key_lengths(Layout::new(I32, &[BATCH]));
        Self { options: call.options.mask(band.keep_first(5)), inputs, ..call }
    }

    /// Its functions use every helper that one can call.
    fn with_every_variant(self) -> Self {
        let (ids, bias) = (Table::integers(0), Table::floats(1));
        let options = (self.options.mask_mod(|b, h, i, j| documents(ids, b, i, j) | (j % h).eq(1)))
            .score_mod(|x, _, h, i, j| {
                let bent = x.tanh().exp().sqrt() + bias.at([t5_bucket(32, 128, true, i, j), h]);
                (j / 4).ne(i).select(bent.max(x), f32::NEG_INFINITY)
            })
            .dropout(0.1, 1)
            .gradients(Gradients::TABLE_1)
            .stats(Stats::TOP_KEYS | Stats::KEY_MASS);
        let inputs = (self.inputs.table_0(Layout::new(I32, &[BATCH, self.keys])))
            .table_1(Layout::new(F32, &[32, HEADS]));
        Self { options, inputs, ..self }.with_gradients()
    }

    fn with_gradients(mut self) -> Self {
        self.inputs.d_out = self.inputs.q.clone();
        self.inputs.d_weights = self.inputs.scores.as_ref().map(|s| Layout::new(F32, s.shape()));
        let main = &self.inputs.first().unwrap().1.shape();
        let of_rows = Layout::new(F32, &main[..main.len() - 1]);
        Self { inputs: self.inputs.d_entropy(of_rows.clone()).d_lse(of_rows), ..self }
    }

    fn problem(&self) -> Problem {
        Problem::new(&self.options, &self.inputs).unwrap()
    }

    fn task<'a>(
        &self,
        problem: &'a Problem,
        launcher: &'a Launcher,
        kind: &OutputKind,
    ) -> Task<'a> {
        let inputs = self.inputs.map(|layout| place(0, layout));
        let outputs = Outputs::of(problem, kind).map(|_, layout| place(1, layout));
        Task { problem, launcher, repeats_forward: false, inputs, outputs, mask_tiles: None }
    }

    fn schedule(&self, hardware: &Hardware, kind: &OutputKind, copies: usize) -> Schedule {
        let problem = self.problem();
        let launcher = usual_launcher(hardware, &problem);
        let tasks: Vec<_> = (0..copies).map(|_| self.task(&problem, &launcher, kind)).collect();
        schedule::lower(hardware, &tasks, kind).unwrap()
    }

    fn run(&self, hardware: &Hardware) -> Schedule {
        self.schedule(hardware, &OutputKind::Results, 1)
    }

    fn run_in_a_batch(&self, hardware: &Hardware) -> Schedule {
        self.schedule(hardware, &OutputKind::Results, 2)
    }

    fn measure(&self, hardware: &Hardware, measure: CheckedMeasure) -> Schedule {
        self.schedule(
            hardware,
            &OutputKind::Measure(measure, vec![[self.rows[2], self.keys]; BATCH]),
            1,
        )
    }

    /// Its keys and values become a pool of pages of 16.
    fn on_pages(mut self) -> Self {
        for tensor in [&mut self.inputs.k, &mut self.inputs.v].into_iter().flatten() {
            *tensor = Layout::new(tensor.dtype(), &[999, KV_HEADS, 16, tensor.shape()[3]]);
        }
        let inputs = (self.inputs.page_table(Layout::new(I32, &[BATCH, self.keys / 16])))
            .key_lengths(Layout::new(I32, &[BATCH]));
        Self { inputs, ..self }
    }

    /// Its batch goes along the token axis.
    fn packed(mut self) -> Self {
        let has_pages = self.inputs.page_table.is_some();
        let Inputs { q, k, v, .. } = &mut self.inputs;
        for tensor in [q, k, v].into_iter().take(if has_pages { 1 } else { 3 }).flatten() {
            *tensor = Layout::new(tensor.dtype(), &tensor.shape()[1..]);
        }
        Self { inputs: self.inputs.query_starts(Layout::new(I32, &[BATCH + 1])), ..self }
    }

    fn quantised(mut self, types: [DType; 2]) -> Self {
        let Inputs { k, v, k_scale, v_scale, .. } = &mut self.inputs;
        for ((tensor, scale), dtype) in [(k, k_scale), (v, v_scale)].into_iter().zip(types) {
            *tensor = tensor.as_ref().map(|tensor| Layout::new(dtype, tensor.shape()));
            *scale = Some(Layout::new(F32, &[]));
        }
        self
    }

    /// Its keys are the new tokens of a cache with a window and some kept tokens.
    fn push(&self, hardware: &Hardware, settings: impl Fn(CacheConfig) -> CacheConfig) -> Schedule {
        let features = self.inputs.q.as_ref().unwrap().shape()[3];
        let config = CacheConfig::new(self.dtype, KV_HEADS, features).batch(BATCH);
        let config = settings(config.window(1020).keep_first(4));
        let chunk = config.chunk(&self.options, &self.inputs).unwrap();
        let form = Form { packing: None, pages: 128 };
        let launcher = usual_launcher(hardware, &form.problem(&config, &chunk, self.rows[2]));
        let mut task = self.task(&chunk.problem, &launcher, &OutputKind::Results);
        let tokens = Layout::new(I32, &[BATCH, KV_HEADS, self.keys]);
        task.outputs.key_tokens = task.outputs.key_stats.as_ref().map(|_| place(1, &tokens));
        schedule::cache::lower(hardware, &memory_of(&config, 2), (&chunk, form), &task, None)
            .unwrap()
    }
}

fn memory_of(config: &CacheConfig, first_buffer: usize) -> CacheMemory<'_> {
    let pairs = config.turns().unwrap().len();
    let layout = StateLayout { pairs, batch: config.batch, pool_pages: 256, table_width: 128 };
    let [keys, values] = [0, 1].map(|which| {
        let shape = [KV_HEADS, 4096, RowFormat::new(config).words[which]];
        place(first_buffer + which, &Layout::new(I32, &shape))
    });
    let state = place(first_buffer + 2, &Layout::new(I32, &[layout.words()]));
    CacheMemory::new(config, layout, &state, [&keys, &values])
}

/// A cache that grows, and is saved.
fn of_cache_changes(on: &Hardware) -> [(&'static str, Schedule); 2] {
    let config = CacheConfig::new(F16, KV_HEADS, 64);
    let [from, to] = [2, 5].map(|buffer| memory_of(&config, buffer));
    let [is_due, constants] = [0, 1].map(|buffer| place(buffer, &Layout::new(I32, &[1 + buffer])));
    let saved = [0, 1].map(|buffer| place(buffer, &Layout::new(I32, &[KV_HEADS, 9, 32])));
    [
        ("growth", schedule::cache::relocate(on, [&from, &to], &is_due, &constants).unwrap()),
        ("save", schedule::cache::save(on, &from, 0, saved).unwrap()),
    ]
}

fn place(buffer: usize, layout: &Layout) -> Placed {
    Placed { buffer, offset: 0, layout: layout.clone() }
}

fn usual_launcher(hardware: &Hardware, problem: &Problem) -> Launcher {
    preferences(hardware, problem).find_map(|kernel| kernel.launcher(hardware, problem)).unwrap()
}

fn device(kind: DeviceType, backend: Backend, features: Features, matrices: &[usize]) -> Hardware {
    let mut info = AdapterInfo::new(kind, backend);
    info.subgroup_max_size = if backend == Backend::Dx12 { 128 } else { 32 };
    let limits = Limits {
        max_compute_workgroup_storage_size: 32 << 10,
        max_compute_invocations_per_workgroup: 1024,
        max_compute_workgroup_size_x: 1024,
        max_storage_buffer_binding_size: 1 << 31,
        max_buffer_size: 1 << 31,
        ..Limits::default()
    };
    let matrices = matrices.iter().map(|&size| MatrixType { size, element: F16 });
    Hardware::new(&info, limits, features, matrices.collect()).unwrap()
}

type Samples = Vec<(&'static str, Schedule)>;

fn of_portable_attention(on: &Hardware) -> Samples {
    let every_option = |dtype, tokens| Call::attention(dtype, tokens, 64).with_every_option();
    let chunk = |dtype, tokens| Call::attention(dtype, [tokens; 2], 64);
    let (rope, few_rows) = (Rope::new(1e4), [8, DECODE[1]]);
    let mut heavy =
        chunk(F16, 8).with_cache_options().stats(Stats::all().per_row() | Stats::KEY_MASS);
    heavy.inputs = heavy.inputs.mask(Layout::new(Bool, &[8, 8])).bias(Layout::new(F32, &[8, 99]));
    vec![
        ("no_option", Call::attention(F32, [64, 64], 64).with_no_option().run(on)),
        ("decode_no_option", Call::attention(F32, DECODE, 64).with_no_option().run(on)),
        ("f16_128", Call::attention(F16, PREFILL, 128).with_gradients().run(on)),
        ("decode_f16_128", Call::attention(F16, DECODE, 128).run(on)),
        ("every_option", every_option(BF16, PREFILL).stats(Stats::all()).with_gradients().run(on)),
        ("decode_every_option", every_option(BF16, few_rows).run(on)),
        ("variants", Call::attention(F16, PREFILL, 64).with_every_variant().run(on)),
        ("odd_size", Call::attention(F16, [64, 64], 13).with_gradients().run(on)),
        ("batch_128", Call::attention(F16, PREFILL, 128).run_in_a_batch(on)),
        ("batch", every_option(F16, PREFILL).with_gradients().run_in_a_batch(on)),
        ("decode_batch", every_option(F16, DECODE).run_in_a_batch(on)),
        ("decode_shard", Call::attention(F32, DECODE, 64).schedule(on, &OutputKind::Records, 1)),
        ("cache", chunk(F16, 100).with_cache_options().push(on, |cache| cache.rope(rope.clone()))),
        (
            "decode_cache",
            chunk(F16, 1).push(on, |cache| cache.rope(rope.clone()).cache_type(CacheType::Q8)),
        ),
        ("heavy", heavy.push(on, |cache| cache.keep_heavy(100).cache_type(CacheType::Q4))),
        (
            "packed",
            Call::attention(F16, PREFILL, 64)
                .packed()
                .stats(Stats::KEY_MASS | Stats::WIDTH_BY_POSITION)
                .with_gradients()
                .run(on),
        ),
        (
            "pages",
            Call::attention(F32, DECODE, 64).on_pages().packed().quantised([FP8, I8]).run(on),
        ),
    ]
}

fn of_whole_rows(on: &Hardware) -> Samples {
    let softmax = |dtype, keys| Call::softmax(dtype, [50, keys]);
    let weights = Inputs::from_weights(Layout::new(F32, &[BATCH, HEADS, 50, 9001]));
    let compared = softmax(F32, 1000).with_every_option().stats(Stats::ENTROPY);
    let for_search = Stats::ENTROPY | Stats::VISIBLE_KEYS;
    vec![
        ("softmax", softmax(F16, 1000).stats(Stats::WEIGHTS).run(on)),
        ("softmax_32k", softmax(F32, 32_768).stats(Stats::WEIGHTS | Stats::ENTROPY).run(on)),
        ("softmax_split", softmax(BF16, 100_001).with_every_option().stats(Stats::all()).run(on)),
        (
            "softmax_batch",
            softmax(F32, 1000).with_every_option().with_gradients().run_in_a_batch(on),
        ),
        (
            "weights",
            Call::new(F32, [50, 9001], weights).with_no_option().stats(Stats::ENTROPY).run(on),
        ),
        ("softmax_variants", softmax(F32, 1000).with_every_variant().run(on)),
        ("pooled", softmax(F32, 1000).measure(on, CheckedMeasure::Pooled([8, 8]))),
        (
            "variation",
            compared.measure(on, CheckedMeasure::Variation(Box::new(compared.problem()))),
        ),
        (
            "search",
            softmax(F32, 1000).stats(for_search).measure(on, CheckedMeasure::Temperatures(1.0)),
        ),
    ]
}

fn of_software_drivers(on: &Hardware) -> Samples {
    let call = |tokens| Call::attention(F16, tokens, 16);
    vec![
        ("f16", call(PREFILL).stats(Stats::ENTROPY | Stats::KEY_MASS).with_gradients().run(on)),
        ("decode_every_option", call(DECODE).with_every_option().run(on)),
        ("variants", call(PREFILL).with_every_variant().run(on)),
    ]
}

fn of_matrices(on: &Hardware) -> Samples {
    let every_option = Call::attention(BF16, PREFILL, 64).with_every_option().stats(Stats::all());
    let mut samples = vec![
        ("f16_128", Call::attention(F16, PREFILL, 128).with_gradients().run(on)),
        ("every_option", every_option.with_gradients().run_in_a_batch(on)),
        ("variants", Call::attention(F16, PREFILL, 64).with_every_variant().run(on)),
        ("cache", Call::attention(F16, [100; 2], 64).with_cache_options().push(on, |cache| cache)),
        ("pages", Call::attention(BF16, PREFILL, 64).on_pages().packed().run(on)),
    ];
    // The rest is compiled for DirectX.
    for (_, schedule) in &mut samples {
        let is_new = |shader: &Shader| shader.has_matrices;
        schedule
            .steps
            .retain(|step| is_new(&step.shader) || step.shader.source.name() == "bf16_ranges");
        schedule.spares.retain(is_new);
    }
    samples
}

/// Each shader once, by the first device and call that need it.
pub fn samples() -> Vec<(String, Shader)> {
    use {Backend::*, DeviceType::*};
    // wgpu offers no optional feature with FXC. WARP, the software adapter, gets kernels of its
    // own only with DXC.
    let (of_fxc, of_dxc) =
        (Features::empty(), Features::SUBGROUP | Features::SHADER_F16 | Features::SHADER_INT64);
    let portable = |on| {
        let attention = of_portable_attention(&on).into_iter().chain(of_cache_changes(&on));
        attention.chain(of_whole_rows(&on)).collect()
    };
    let by_device: [(_, Samples); 5] = [
        ("fxc", portable(device(DiscreteGpu, Dx12, of_fxc, &[]))),
        ("dxc", portable(device(DiscreteGpu, Dx12, of_dxc, &[]))),
        ("warp_dxc", of_software_drivers(&device(Cpu, Dx12, of_dxc, &[]))),
        ("vulkan", of_matrices(&device(DiscreteGpu, Vulkan, of_dxc, &[16]))),
        ("metal", of_matrices(&device(IntegratedGpu, Metal, of_dxc, &[8]))),
    ];
    let (mut seen, mut named) = (HashSet::new(), Vec::new());
    for (device, samples) in by_device {
        for (call, Schedule { steps, spares, .. }) in samples {
            let shaders = steps.into_iter().map(|step| step.shader).chain(spares);
            for (index, shader) in shaders.filter(|shader| seen.insert(shader.clone())).enumerate()
            {
                named.push((format!("{}-{device}-{call}-{index}", shader.source.name()), shader));
            }
        }
    }
    named
}

/// Each `FAMILY/NAME` under a folder of the repository.
fn kernel_files(folder: &str) -> BTreeSet<String> {
    let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let files = list(&folder).filter(|family| family.is_dir()).flat_map(|family| list(&family));
    let stem = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let names = files.map(|file| format!("{}/{}", stem(file.parent().unwrap()), stem(&file)));
    names.filter(|name| !name.starts_with("common/") && !name.ends_with("/mod")).collect()
}

#[test]
fn every_kernel_has_a_rust_file_of_its_name() {
    assert_eq!(kernel_files("shaders"), kernel_files("src/gpu/kernels"));
}

#[test]
fn every_sample_is_valid_wgsl() {
    let faults = samples().into_iter().filter_map(|(name, shader)| {
        let wgsl = shader.wgsl();
        let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
        let fault = match naga::front::wgsl::parse_str(&wgsl) {
            Ok(module) => validator.validate(&module).err()?.emit_to_string(&wgsl),
            Err(error) => error.emit_to_string(&wgsl),
        };
        Some(format!("{name}: {fault}"))
    });
    let faults: Vec<_> = faults.collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn every_kernel_has_a_sample() {
    let samples = samples();
    let covered = samples.iter().map(|(_, shader)| shader.source.path.to_owned()).collect();
    assert_eq!(kernel_files("shaders"), covered, "a kernel needs a call in {}", file!());
    let Some(folder) = env::var_os("SHADER_SAMPLES") else { return };
    for (name, shader) in samples {
        let (stem, wgsl) = (Path::new(&folder).join(name), shader.wgsl());
        if shader.has_matrices {
            let words = spirv::translate(&shader, &wgsl).unwrap();
            fs::write(stem.with_extension("spv"), bytemuck::cast_slice(&words)).unwrap();
        }
        fs::write(stem.with_extension("wgsl"), wgsl).unwrap();
    }
}

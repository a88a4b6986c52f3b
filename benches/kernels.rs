//! The cases of `attnscope bench` under criterion, with and without entropy, on the best adapter
//! and on the CPU backend.

// Each of these also has parts that only the command uses.
#[allow(dead_code)]
#[path = "../src/bin/attnscope/options.rs"]
mod options;
#[path = "../src/bin/attnscope/random.rs"]
mod random;
#[allow(dead_code, unused_imports)]
#[path = "../src/bin/attnscope/workload/mod.rs"]
mod workload;

use attnscope::{Cpu, DType, Gpu, Layout, Stats};
use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};
use options::Options;
use std::cell::LazyCell;
use workload::{Case, Operation, Place, Resident, data, default_cases, host, large_cases_hint};

const VARIANTS: [(DType, Stats); 4] = [
    (DType::F32, Stats::ENTROPY),
    (DType::F32, Stats::empty()),
    (DType::F16, Stats::ENTROPY),
    (DType::BF16, Stats::ENTROPY),
];

/// Tries for the case's memory alone: criterion cannot skip a benchmark once it has begun, and
/// setting up those that its filter leaves out would compile their shaders.
fn find_room(place: &Place, case: &Case) -> anyhow::Result<()> {
    let Some(gpu) = place.gpu() else { return host::find_room(&case.requests()) };
    let layouts: Vec<_> = case.requests().iter().map(Case::layouts).collect();
    let _inputs = data::allocate(gpu, &layouts)?;
    let rows: usize = case.requests().iter().map(|r| r.batch * r.heads * r.queries).sum();
    gpu.zeros(match case.operation {
        Operation::Attention { value_dim, .. } => Layout::new(case.dtype, &[rows, value_dim]),
        Operation::Softmax => Layout::new(DType::F32, &[rows, case.keys]),
    })?;
    Ok(())
}

fn checked(place: &Place, case: &Case) -> Box<dyn Resident> {
    let resident = case.load(place).expect("the case fits the device");
    let mismatches = resident.mismatches().expect("the case runs");
    assert!(mismatches.is_empty(), "{} is wrong:\n{}", case.name, mismatches.join("\n"));
    resident
}

fn on_gpu(criterion: &mut Criterion) {
    match Gpu::new() {
        Ok(gpu) => {
            let kind = if gpu.is_software() { ", a software driver" } else { "" };
            eprintln!("gpu: on {}{kind}", gpu.info().name);
            cases(criterion, "gpu", &Place::Gpu(gpu));
        }
        Err(error) => eprintln!("gpu: skipped: {error}"),
    }
}

fn on_cpu(criterion: &mut Criterion) {
    let (level, threads) = (Cpu::levels()[0], rayon::current_num_threads());
    eprintln!("cpu: {level}, threads: {threads}; a backward case includes its forward pass");
    cases(criterion, "cpu", &Place::Cpu(level));
}

fn cases(criterion: &mut Criterion, backend: &str, place: &Place) {
    if let Some(hint) = large_cases_hint(place) {
        eprintln!("{hint}");
    }
    for named in default_cases(place) {
        let mut group = criterion.benchmark_group(format!("{backend}-{}", named.name));
        group.sample_size(10).sampling_mode(SamplingMode::Flat);
        for (dtype, stats) in VARIANTS {
            let case =
                Case { dtype, options: Options { stats: Some(stats), ..named.options }, ..named }
                    .as_run_on(place);
            if let Err(error) = find_room(place, &case) {
                eprintln!("skipped {} in {dtype}: {error:#}", case.name);
                continue;
            }
            // Cases that the filter leaves out are never set up.
            let resident = LazyCell::new(|| checked(place, &case));
            let (elements, bytes) = (case.flops() as u64, case.bytes() as u64);
            group.throughput(Throughput::ElementsAndBytes { elements, bytes });
            group.bench_function(BenchmarkId::new(dtype.to_string(), stats), |bencher| {
                let resident = &*resident;
                bencher.iter_custom(|runs| {
                    (0..runs).map(|_| resident.time().expect("it ran before").host).sum()
                });
            });
        }
        group.finish();
    }
}

criterion_group!(benches, on_gpu, on_cpu);
criterion_main!(benches);

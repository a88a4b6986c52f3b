//! The cases of `attnscope bench` under criterion, with and without entropy, on the best adapter
//! and on the CPU backend.

use attnscope::bench::{Case, Workload};
use attnscope::front_end::{AnyBackend, Options};
use attnscope::{Cpu, DType, Gpu, Stats};
use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};
use std::cell::LazyCell;

const VARIANTS: [(DType, Stats); 4] = [
    (DType::F32, Stats::ENTROPY),
    (DType::F32, Stats::empty()),
    (DType::F16, Stats::ENTROPY),
    (DType::BF16, Stats::ENTROPY),
];

fn checked(backend: &AnyBackend, case: &Case) -> Workload {
    let workload = case.load(backend).expect("the case fits the device");
    workload.check().unwrap_or_else(|error| panic!("{}: {error}", case.name));
    workload
}

fn on_gpu(criterion: &mut Criterion) {
    match Gpu::new() {
        Ok(gpu) => {
            let kind = if gpu.is_software() { ", a software driver" } else { "" };
            eprintln!("gpu: on {}{kind}", gpu.info().name);
            cases(criterion, "gpu", &AnyBackend::Gpu(gpu));
        }
        Err(error) => eprintln!("gpu: skipped: {error}"),
    }
}

fn on_cpu(criterion: &mut Criterion) {
    let (level, threads) = (Cpu::levels()[0], rayon::current_num_threads());
    eprintln!("cpu: {level}, threads: {threads}; a backward case includes its forward pass");
    cases(criterion, "cpu", &AnyBackend::Cpu(level));
}

fn cases(criterion: &mut Criterion, prefix: &str, backend: &AnyBackend) {
    let (suited, hint) = Case::suited_to(backend);
    if let Some(hint) = hint {
        eprintln!("{hint}");
    }
    for named in suited {
        let mut group = criterion.benchmark_group(format!("{prefix}-{}", named.name));
        group.sample_size(10).sampling_mode(SamplingMode::Flat);
        for (dtype, stats) in VARIANTS {
            let case =
                Case { dtype, options: Options { stats: Some(stats), ..named.options }, ..named }
                    .as_run_on(backend);
            // Criterion cannot skip a benchmark once it has begun.
            if let Err(error) = case.check_room(backend) {
                eprintln!("skipped {} in {dtype}: {error}", case.name);
                continue;
            }
            // Cases that the filter leaves out are never set up.
            let workload = LazyCell::new(|| checked(backend, &case));
            let (elements, bytes) = (case.flops() as u64, case.bytes() as u64);
            group.throughput(Throughput::ElementsAndBytes { elements, bytes });
            group.bench_function(BenchmarkId::new(dtype.to_string(), stats), |bencher| {
                let workload = &*workload;
                bencher.iter_custom(|runs| {
                    (0..runs).map(|_| workload.time().expect("it ran before").host).sum()
                });
            });
        }
        group.finish();
    }
}

criterion_group!(benches, on_gpu, on_cpu);
criterion_main!(benches);

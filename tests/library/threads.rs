//! One `Gpu` serves many threads at once.

use crate::device::{prepare, upload};
use crate::support::backends::{gpu, gpu_with};
use crate::support::inputs::{FEATURES, Shape, normal, plain};
use crate::support::runs::{assert_close, assert_passes};
use attnscope::{CacheConfig, DType, Expected, Mask, Reference, Stream};

fn on_eight_threads(work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let work = &work;
            scope.spawn(move || work(thread));
        }
    });
}

#[test]
fn calls_of_many_lengths_each_get_their_own_results_and_errors() {
    let (gpu, attn) = (gpu(), plain().mask(Mask::causal()));
    on_eight_threads(|thread| {
        for turn in 0..12 {
            let shape = Shape::new(20 + 7 * thread + turn, 90 + 100 * turn)
                .seed((thread * 100 + turn) as u64);
            let mut inputs = shape.qkv();
            if turn % 3 == 0 {
                inputs = inputs.d_out(normal(turn as u64, &[1, 1, shape.queries, FEATURES]));
            }
            let (output, expected) =
                (attn.run(gpu, &inputs).unwrap(), Expected::strict(&attn, &inputs).unwrap());
            assert_passes(&format!("thread {thread}, turn {turn}"), &output, &expected);
            assert!(attn.clone().temperature(-1.0).run(gpu, &inputs).is_err());
        }
    });
}

#[test]
fn threads_that_need_one_shader_compile_it_once() {
    let inputs = Shape::new(20, 90).qkv();
    let [alone, together] = [1, 8].map(|threads| {
        let gpu = gpu_with(attnscope::wgpu::Features::empty());
        on_eight_threads(|thread| {
            drop((thread < threads).then(|| plain().run(&gpu, &inputs).unwrap()))
        });
        gpu.pipelines_compiled()
    });
    assert!(alone > 0 && together == alone, "{together} compiles for {alone} shaders");
}

#[test]
fn streams_share_their_scratch_memory_safely() {
    let (gpu, config) = (gpu(), CacheConfig::new(DType::F32, 1, FEATURES).window(12).keep_first(2));
    on_eight_threads(|thread| {
        let (mut stream, mut reference) =
            (Stream::new(gpu, &config).unwrap(), Stream::new(&Reference, &config).unwrap());
        for turn in 0..10 {
            let chunk = Shape::new(3, 3).seed((thread * 100 + turn) as u64).qkv();
            let [found, exact] =
                [&mut stream, &mut reference].map(|stream| stream.push(&plain(), &chunk).unwrap());
            let exact = exact.out::<f32>().unwrap().mapv(f64::from);
            assert_close(
                &format!("thread {thread}, turn {turn}"),
                &found.get("out").unwrap(),
                &exact,
                1e-5,
            );
        }
    });
}

#[test]
fn one_plan_serves_each_threads_tensors() {
    // Few queries, so that the keys are split and the plan's scratch memory is in use.
    let (gpu, shape) = (gpu(), Shape::new(20, 3000));
    let (plan, ..) = prepare(gpu, &plain(), &upload(gpu, &shape.qkv()));
    on_eight_threads(|thread| {
        let (inputs, outputs) = (shape.seed(thread as u64).qkv(), plan.allocate_outputs().unwrap());
        gpu.submit(&plan.bind(&upload(gpu, &inputs), &outputs).unwrap()).unwrap();
        let expected = Expected::strict(&plain(), &inputs).unwrap();
        assert_passes(&format!("thread {thread}"), &plan.read(&outputs).unwrap(), &expected);
    });
}

/// wgpu runs callbacks inside whichever submission comes next, the library's own included.
#[test]
fn a_callback_may_upload() {
    let (gpu, (sender, receiver)) = (gpu(), std::sync::mpsc::channel());
    let attn = plain();
    let (_, _, bound) = prepare(gpu, &attn, &upload(gpu, &Shape::new(3, 5).qkv()));
    gpu.submit(&bound).unwrap();
    gpu.queue()
        .on_submitted_work_done(move || sender.send(gpu.upload(vec![1.0f32]).is_ok()).unwrap());
    let uploaded = loop {
        gpu.submit(&bound).unwrap();
        if let Ok(uploaded) = receiver.try_recv() {
            break uploaded;
        }
    };
    assert!(uploaded);
    gpu.check_jobs().unwrap();
}

//! When an engine submits its work, or awaits its reads, changes no result.

use crate::device::{encoder, engine_gpu, prepare, submit, upload};
use crate::support::Owned;
use crate::support::backends::gpu;
use crate::support::inputs::{FEATURES, Shape, plain};
use crate::support::runs::{assert_close, assert_passes};
use attnscope::{CacheConfig, Cpu, DType, Expected, KvCache, Mask, Stats, Stream};
use pollster::block_on;

#[test]
fn bindings_of_one_plan_may_take_turns() {
    // Few queries, so that the keys are split and their records wait in scratch memory.
    let (gpu, hosts) = (engine_gpu(), [1, 2, 3].map(|seed| Shape::new(2, 9000).seed(seed).qkv()));
    let (plan, ..) = prepare(gpu, &plain(), &upload(gpu, &hosts[0]));
    let outputs = [(); 3].map(|()| plan.allocate_outputs().unwrap());
    let [first, second, whole] =
        [0, 1, 2].map(|index| plan.bind(&upload(gpu, &hosts[index]), &outputs[index]).unwrap());
    assert!(first.steps() > 1);
    for step in 0..first.steps() {
        for bound in [&first, &second] {
            submit(gpu, |encoder| bound.record_steps(step..step + 1, encoder).unwrap());
        }
        submit(gpu, |encoder| whole.record(encoder));
    }
    for (host, outputs) in hosts.iter().zip(&outputs) {
        let expected = Expected::strict(&plain(), host).unwrap();
        assert_passes("in turns", &plan.read(outputs).unwrap(), &expected);
    }
}

#[test]
fn a_cache_may_decode_between_the_parts_of_another_caches_prompt() {
    let gpu = gpu();
    let config = CacheConfig::new(DType::F32, 1, FEATURES).window(4096).keep_first(4);
    let start = |host: &Owned| {
        let (cache, inputs) = (KvCache::new(gpu, &config).unwrap(), upload(gpu, host));
        let outputs = cache.allocate_outputs(&plain(), &inputs).unwrap();
        let step = cache.bind(&plain(), &inputs, &outputs).unwrap();
        (cache, step)
    };
    let host = Shape::new(12_288, 12_288).heads(4, 1).qkv();
    let (mut long, mut prompt) = start(&host);
    let (mut short, mut token) = start(&Shape::new(1, 1).heads(4, 1).qkv());
    assert!(prompt.submissions() > 1 || !gpu.is_software());
    let mut decoding = encoder(gpu);
    short.record(&mut token, &mut decoding).unwrap();

    // wgpu runs this at the end of the next submission, which is the prompt's first part.
    gpu.check_jobs().unwrap();
    gpu.queue().on_submitted_work_done(move || _ = gpu.queue().submit([decoding.finish()]));
    long.submit(&mut prompt).unwrap();

    // It is too long for the reference, so the CPU backend stands in.
    let expected = Stream::new(&Cpu, &config).unwrap().push(&plain(), &host).unwrap();
    let expected = expected.out::<f32>().unwrap().mapv(f64::from);
    assert_close("the prompt", &prompt.read().unwrap().get("out").unwrap(), &expected, 3e-5);
    assert_eq!(token.read().unwrap().visible_keys().unwrap()[[0, 0, 0]], 1.0);
}

#[test]
fn each_read_of_a_cache_gives_the_step_before_it() {
    let gpu = engine_gpu();
    let mut cache = KvCache::new(gpu, &CacheConfig::new(DType::F32, 1, FEATURES)).unwrap();
    let inputs = upload(gpu, &Shape::new(1, 1).qkv());
    let outputs = cache.allocate_outputs(&plain(), &inputs).unwrap();
    let mut step = cache.bind(&plain(), &inputs, &outputs).unwrap();
    let reads = [1.0, 2.0, 3.0, 4.0].map(|held| {
        submit(gpu, |encoder| cache.record(&mut step, encoder).unwrap());
        let table = gpu.download_async(outputs.stats.as_ref().unwrap());
        (held, step.read_async(), step.read_statistics_async(), table)
    });
    for (held, all, statistics, table) in reads.into_iter().rev() {
        let (all, statistics) = (block_on(all).unwrap(), block_on(statistics).unwrap());
        assert_eq!(all.visible_keys().unwrap()[[0, 0, 0]], held);
        assert_eq!(statistics.visible_keys().unwrap()[[0, 0, 0]], held);
        assert!(all.get("out").is_some() && statistics.get("out").is_none());
        let column = Stats::all().names().position(|name| name == "visible_keys").unwrap();
        assert_eq!(block_on(table).unwrap().to_f32()[[0, 0, 0, column]], held);
    }
}

#[test]
fn each_read_of_a_plan_gives_the_run_before_it() {
    let (gpu, attn) = (engine_gpu(), plain().stats(Stats::all().per_row() | Stats::HEAD_SUMMARY));
    let attn = attn.mask(Mask::causal());
    let hosts = [1, 2].map(|seed| Shape::new(20, 20).seed(seed).qkv());
    let (plan, outputs, _) = prepare(gpu, &attn, &upload(gpu, &hosts[0]));
    let reads = hosts.each_ref().map(|host| {
        let mut encoder = encoder(gpu);
        plan.bind(&upload(gpu, host), &outputs).unwrap().record(&mut encoder);
        gpu.queue().submit([encoder.finish()]);
        let summaries = plan.read_head_summaries_async(&outputs);
        (plan.read_async(&outputs), plan.read_statistics_async(&outputs), summaries)
    });
    for (host, (all, statistics, summaries)) in hosts.iter().zip(reads) {
        let (all, statistics) = (block_on(all).unwrap(), block_on(statistics).unwrap());
        assert_passes("a late read", &all, &Expected::strict(&attn, host).unwrap());
        assert!(statistics.get("out").is_none());
        assert_eq!(statistics.entropy().unwrap(), all.entropy().unwrap());
        assert_eq!(block_on(summaries).unwrap(), all.head_summaries().unwrap());
    }
}

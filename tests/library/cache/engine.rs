//! A cache on the caller's device, recorded into the caller's encoder.

use super::{SHAPE, chunk, config, feed};
use crate::device::{engine_gpu, submit, upload};
use crate::errors::assert_names;
use crate::support::backends::borrowed_gpu;
use crate::support::inputs::{FEATURES, Shape, plain};
use crate::support::runs::assert_close;
use attnscope::{CacheConfig, DType, Error, KvCache, Mask, Reference, Rope, Stream, wgpu};

#[test]
fn many_steps_and_layers_share_one_submission() {
    let (gpu, host) = (engine_gpu(), SHAPE(70).qkv());
    let rope = config().rope(Rope::new(100.0));
    let configs = [rope.clone().window(13).keep_first(3), rope];
    let mut layers = configs.clone().map(|config| KvCache::new(gpu, &config).unwrap());
    let all = upload(gpu, &host);
    let mut last = Vec::new();
    submit(gpu, |encoder| {
        for token in 0..70 {
            let inputs = all.try_map(|_, x| x.slice(2, token..token + 1)).unwrap();
            last.clear();
            for cache in &mut layers {
                let outputs = cache.allocate_outputs(&plain(), &inputs).unwrap();
                let mut step = cache.bind(&plain(), &inputs, &outputs).unwrap();
                cache.record(&mut step, encoder).unwrap();
                last.push(step);
            }
        }
    });
    for (step, config) in last.iter().zip(configs) {
        let expected =
            feed(&Reference, &config, &plain(), &host, 70).remove(0).1.slice(2, 69..70).unwrap();
        assert_close(
            &format!("{config:?}"),
            &step.read().unwrap().get("out").unwrap(),
            &expected.to_f32().mapv(f64::from),
            1e-5,
        );
    }
    submit(gpu, |encoder| {
        assert_names(&layers[0].record(&mut last[1], encoder).unwrap_err(), "step", "another cache")
    });
}

#[test]
fn one_step_recorded_again_compiles_nothing_and_only_an_unbounded_cache_grows() {
    // Its own device, so that no other test adds to the count.
    let gpu = borrowed_gpu(wgpu::Limits::default());
    let inputs = upload(&gpu, &SHAPE(1).qkv());
    for (config, held, grows) in
        [(config().window(13).keep_first(3), 16.0, false), (config(), 300.0, true)]
    {
        let mut cache = KvCache::new(&gpu, &config).unwrap();
        let mut step = cache
            .bind(&plain(), &inputs, &cache.allocate_outputs(&plain(), &inputs).unwrap())
            .unwrap();
        let (bytes, compiled) = (cache.bytes(), gpu.pipelines_compiled());
        submit(&gpu, |encoder| {
            for token in 0..300 {
                if token == 295 {
                    cache.reset(1, encoder).unwrap();
                }
                cache.record(&mut step, encoder).unwrap();
            }
        });
        assert_eq!((cache.bytes() > bytes, gpu.pipelines_compiled()), (grows, compiled));
        let output = step.read().unwrap();
        let seen = output.visible_keys().unwrap();
        assert_eq!([seen[[0, 3, 0]], seen[[1, 0, 0]]], [held, 5.0]);
    }
}

#[test]
fn a_full_device_is_an_error_that_loses_nothing() {
    // Room for some 630 tokens a head.
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 40 << 10, ..Default::default() };
    let (gpu, inputs) = (borrowed_gpu(limits), Shape::new(900, 900).heads(2, 2).qkv());
    let mut stream = Stream::new(&gpu, &CacheConfig::new(DType::F32, 2, FEATURES)).unwrap();
    stream.push(&plain(), &chunk(&inputs, 0..500)).unwrap();
    let error = stream.push(&plain(), &chunk(&inputs, 500..900)).unwrap_err();
    assert!(
        matches!(error, Error::Limit { limit: "max_storage_buffer_binding_size", .. }),
        "{error}"
    );

    let output = stream.push(&plain(), &chunk(&inputs, 500..600)).unwrap();
    let whole = plain().mask(Mask::causal()).run(&Reference, &chunk(&inputs, 0..600)).unwrap();
    let expected = whole.get("out").unwrap().slice(2, 500..600).unwrap().to_f32().mapv(f64::from);
    assert_close("after the error", &output.get("out").unwrap(), &expected, 1e-5);
}

#[test]
fn a_stream_does_not_grow_on_padding() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 40 << 10, ..Default::default() };
    let mut stream = Stream::new(&borrowed_gpu(limits), &config()).unwrap();
    let mostly_padding = SHAPE(100).qkv().query_lengths(vec![1, 0]);
    let outputs: Vec<_> =
        (0..10).map(|_| stream.push(&plain(), &mostly_padding).unwrap()).collect();
    assert_eq!(outputs[9].visible_keys().unwrap()[[0, 0, 0]], 10.0);
}

#[test]
fn a_long_chunk_of_many_heads_keeps_within_the_scratch_memory() {
    let gpu = engine_gpu();
    let config =
        CacheConfig::new(DType::F32, 2, FEATURES).window(13).keep_first(3).rope(Rope::new(100.0));
    let zeros =
        |heads| gpu.zeros(attnscope::Layout::new(DType::F32, &[1, heads, 512, FEATURES])).unwrap();
    let (cache, inputs) = (
        KvCache::new(gpu, &config).unwrap(),
        attnscope::Inputs::new(zeros(1024), zeros(2), zeros(2)),
    );
    let step =
        cache.bind(&plain(), &inputs, &cache.allocate_outputs(&plain(), &inputs).unwrap()).unwrap();
    assert!(
        step.extra_bytes() <= crate::support::backends::scratch_cap(),
        "{}",
        step.extra_bytes()
    );
}

#[test]
fn a_step_with_rotary_embedding_takes_at_most_four_dispatches() {
    let (gpu, rope) = (engine_gpu(), config().rope(Rope::new(100.0)));
    let inputs = upload(gpu, &SHAPE(1).qkv());
    for config in
        [rope.clone().window(13).keep_first(3), rope.clone().window(9000).keep_first(3), rope]
    {
        let cache = KvCache::new(gpu, &config).unwrap();
        let outputs = cache.allocate_outputs(&plain(), &inputs).unwrap();
        let dispatches = cache.bind(&plain(), &inputs, &outputs).unwrap().dispatches();
        assert!((3..=4).contains(&dispatches), "{dispatches} for {config:?}");
    }
}

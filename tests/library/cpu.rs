//! What is the CPU backend's own: its levels, its threads and the edges of its tiles.

use crate::support::Owned;
use crate::support::inputs::{Shape, every_option, normal, plain};
use crate::support::runs::{assert_close, assert_passes, assert_same_bits};
use crate::support::variants::{every_variant, with_tables};
use attnscope::ndarray::array;
use attnscope::{
    Attention, CacheConfig, Cpu, DType, Expected, Mask, Measure, Reference, Rope, SimdLevel, Stats,
    Stream,
};
use rayon::ThreadPoolBuilder;

fn with_gradients(shape: Shape, inputs: Owned) -> Owned {
    let rows = [shape.batch, shape.heads, shape.queries];
    let inputs = inputs.d_entropy(normal(20, &rows)).d_lse(normal(21, &rows));
    match inputs.scores {
        Some(_) => inputs.d_weights(normal(22, &[&rows[..], &[shape.keys]].concat())),
        None => inputs.d_out(normal(22, &[&rows[..], &[shape.value_dim]].concat())),
    }
}

fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

#[test]
fn the_levels_are_those_that_the_processor_reports() {
    let names: Vec<_> = Cpu::levels().iter().map(SimdLevel::to_string).collect();
    assert_eq!(names.last().unwrap(), "scalar");
    #[cfg(target_arch = "x86_64")]
    for (name, is_there) in [
        ("avx2", is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
        ("avx512", is_x86_feature_detected!("avx512vbmi2") && is_x86_feature_detected!("gfni")),
    ] {
        assert_eq!(names.iter().any(|known| known == name), is_there, "{name} in {names:?}");
    }
    #[cfg(target_arch = "aarch64")]
    assert_eq!(names, ["neon", "scalar"]);
    for (name, level) in names.iter().zip(Cpu::levels()) {
        assert_eq!(name.parse(), Ok(level));
    }
    let error = "mmx".parse::<SimdLevel>().unwrap_err().to_string();
    assert!(error.contains("mmx") && error.contains("scalar"), "{error}");

    let output = plain().run(&Cpu, &Shape::new(3, 5).qkv()).unwrap();
    assert_eq!((output.backend(), output.kernel()), ("cpu", &*names[0]));
}

#[test]
fn lengths_across_strips_tiles_chunks_and_splits_match_the_reference() {
    let band = Mask::none().lookahead(40).window(600).keep_first(20);
    for (shape, mask) in [
        (Shape::new(25, 513).features(17, 3), Mask::none()),
        (Shape::new(257, 321).features(64, 80), Mask::causal()),
        (Shape::new(90, 1300).batch(2).heads(3, 1), band),
        (Shape::new(2, 4100).heads(2, 1).dtype(DType::F16), Mask::none()),
        (Shape::new(7, 130).features(512, 509).dtype(DType::BF16), Mask::causal()),
        (Shape::new(2, 9).heads(260, 1), Mask::causal()),
    ] {
        let attn = every_option().mask(mask).stats(Stats::all());
        for main in [shape.qkv(), shape.scores()] {
            let inputs = with_gradients(shape, shape.with_every_tensor(main));
            let expected = Expected::strict(&attn, &inputs).unwrap();
            for level in Cpu::levels() {
                let output = attn.run(&level, &inputs).unwrap();
                assert_passes(&format!("{level} on {shape:?}"), &output, &expected);
            }
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let attn = every_option().mask(Mask::causal()).stats(Stats::all());
    // Many tiles, and then keys that are split.
    for shape in [Shape::new(400, 700).heads(4, 2), Shape::new(2, 9000).heads(4, 2)] {
        let inputs = with_gradients(shape, shape.every_tensor());
        let pooled = Measure::PooledWeights { rows: 7, columns: 9 };
        let config =
            CacheConfig::new(DType::F32, 2, shape.head_dim).window(3000).rope(Rope::new(1e4));
        let tokens =
            [shape.keys.min(2500), 1].map(|tokens| Shape::new(tokens, tokens).heads(2, 2).qkv());
        for level in Cpu::levels() {
            let [one, three] = [1, 3].map(|threads| {
                on_threads(threads, || {
                    let mut stream = Stream::new(&level, &config).unwrap();
                    let streamed = tokens
                        .each_ref()
                        .map(|chunk| stream.push(&Attention::new(), chunk).unwrap());
                    (
                        attn.run(&level, &inputs).unwrap(),
                        streamed,
                        attn.measure(&level, &inputs, &pooled).unwrap(),
                    )
                })
            });
            assert_same_bits(&format!("{level}"), &three.0, &one.0);
            assert_same_bits(&format!("{level}'s stream"), &three.1[1], &one.1[1]);
            assert_eq!(three.2, one.2, "{level}");
        }
    }
}

/// One thread takes a head's gradients in one sweep, and sixteen take them in two passes.
#[test]
fn gradients_have_the_same_bits_in_one_sweep_as_in_two_passes() {
    let band = Mask::none().lookahead(40).window(333).keep_first(20);
    for (shape, mask) in [
        (Shape::new(300, 1100).batch(2).heads(3, 1).features(40, 24), band),
        (Shape::new(3, 1100).heads(2, 1).dtype(DType::BF16), band),
        (Shape::new(530, 530).features(64, 64), Mask::causal()),
    ] {
        let plain_call = (plain().mask(mask), shape.qkv());
        let with_variants = (
            every_variant(every_option().mask(mask), Stats::ENTROPY),
            with_tables(shape, 700, shape.every_tensor()),
        );
        for (attn, inputs) in [plain_call, with_variants] {
            let inputs = with_gradients(shape, inputs);
            let [one, sixteen] =
                [1, 16].map(|threads| on_threads(threads, || attn.run(&Cpu, &inputs).unwrap()));
            assert_same_bits(&format!("{shape:?}"), &one, &sixteen);
            assert_passes(&format!("{shape:?}"), &one, &Expected::strict(&attn, &inputs).unwrap());
        }
    }
}

#[test]
fn a_tile_fetches_no_page_past_the_next_sequences_length() {
    let (q, pool) = (normal(0, &[3, 1, 70, 8]), normal(1, &[2, 1, 16, 8]));
    let inputs = Owned::new(q, pool.clone(), pool.clone())
        .page_table(array![[0, -1, 7], [1, -1, 7], [9, 9, 9]])
        .key_lengths(vec![16, 11, 0]);
    let packed = Owned::new(normal(0, &[1, 100, 8]), pool.clone(), pool)
        .query_starts(vec![0, 70])
        .page_table(array![[0, 1]])
        .key_lengths(vec![32]);
    for inputs in [inputs, packed] {
        let output = plain().run(&Cpu, &inputs).unwrap();
        assert_passes("pages", &output, &Expected::strict(&plain(), &inputs).unwrap());
    }
}

#[test]
fn forks_of_forks_that_share_tiles_match_the_reference() {
    let config = CacheConfig::new(DType::F32, 2, 16).batch(6).rope(Rope::new(1e4));
    let attn = Attention::new().prefix(3).stats(Stats::all().per_row() | Stats::KEY_MASS);
    let chunk = |seed: u64, tokens: usize| {
        let [q, k, v] = [(0, 8), (1, 2), (2, 2)]
            .map(|(index, heads)| normal(seed + index, &[heads, tokens, 16]));
        Owned::new(q, k, v).alibi(vec![0.01f32; 8])
    };
    // Five sequences share 70 tokens, and three of them 85 more. Together they overfill a tile.
    let serve = |mut stream: Stream| {
        stream.push_packed(&attn, &chunk(0, 75), &[(0, 70), (5, 5)]).unwrap();
        (1..3).for_each(|to| stream.fork(0, to).unwrap());
        stream.push_packed(&attn, &chunk(3, 85), &[(2, 85)]).unwrap();
        (3..5).for_each(|to| stream.fork(2, to).unwrap());
        let step = [(4, 30), (0, 1), (5, 2), (3, 30), (1, 7), (2, 1)];
        stream.push_packed(&attn, &chunk(6, 71), &step).unwrap()
    };
    for config in [config.clone(), config.window(80).keep_first(5)] {
        let expected = serve(Stream::new(&Reference, &config).unwrap());
        let [one, three] = [1, 3]
            .map(|threads| on_threads(threads, || serve(Stream::new(&Cpu, &config).unwrap())));
        assert_same_bits("shared tiles", &three, &one);
        for (name, expected) in expected.iter() {
            let bound = if expected.dtype() == DType::I32 { 0.0 } else { 2e-5 };
            assert_close(name, &one.get(name).unwrap(), &expected.to_f32().mapv(f64::from), bound);
        }
    }
}

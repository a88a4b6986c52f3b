//! The built-in suite: every operation, type and option, at lengths that cross tile and split edges.
//!
//! Each new type, head size or set of options compiles a shader, and a new length does not. So the
//! cases share few of the former, and vary the latter.

mod caches;
mod gradients;
mod matrices;
mod serving;
mod variants;

use super::case::{Case, Request};
use crate::DType::{self, BF16, F16, F32};
use crate::front_end::{Random, Result};
use crate::ndarray::{Axis, array, s};
use crate::{Attention, Inputs, Mask, Reference, Stats, Tensor};

const TYPES: [DType; 3] = [F32, F16, BF16];
const ROW_STATS: Stats = Stats::all().per_row();
/// The batch, heads, queries and keys of the cases that have every option on.
const EVERY_OPTION_SHAPE: [usize; 4] = [2, 4, 70, 150];

/// Every case of the suite. Their random inputs are the same on every run.
pub fn cases() -> Result<Vec<Case>> {
    let mut suite = Suite { random: Random::new(), cases: Vec::new() };
    suite.add_lengths()?;
    suite.add_options()?;
    suite.add_hard_values()?;
    suite.add_partial_results()?;
    suite.add_caches()?;
    suite.add_softmax()?;
    suite.add_row_entropy()?;
    suite.add_gradients()?;
    suite.add_for_matrices()?;
    suite.add_for_serving()?;
    suite.add_variants()?;
    Ok(suite.cases)
}

struct Suite {
    random: Random,
    cases: Vec<Case>,
}

fn with_stats() -> Attention {
    Attention::new().stats(ROW_STATS)
}

fn causal() -> Attention {
    with_stats().mask(Mask::causal())
}

fn every_option(stats: Stats) -> Attention {
    let mask = Mask::none().lookahead(5).window(67).keep_first(3);
    Attention::new().mask(mask).scale(0.2).softcap(5.0).prefix(4).stats(stats)
}

impl Suite {
    fn add(&mut self, name: impl Into<String>, attention: Attention, inputs: Request) {
        self.cases.push(Case::new(name, attention, inputs));
    }

    /// Unit-normal `q`, `k` and `v`, with two query heads to each KV head.
    fn qkv(&mut self, dtype: DType, shape: [usize; 4], [d, dv]: [usize; 2]) -> Result<Request> {
        let [batch, heads, queries, keys] = shape;
        Ok(Inputs::new(
            self.random.tensor(dtype, &[batch, heads, queries, d])?,
            self.random.tensor(dtype, &[batch, heads / 2, keys, d])?,
            self.random.tensor(dtype, &[batch, heads / 2, keys, dv])?,
        ))
    }

    fn two_heads(&mut self, queries: usize, keys: usize) -> Result<Request> {
        self.qkv(F32, [1, 2, queries, keys], [64, 64])
    }

    /// Adds every optional tensor to inputs of `EVERY_OPTION_SHAPE`.
    fn with_every_tensor(&mut self, inputs: Request, dtype: DType) -> Result<Request> {
        let [batch, heads, queries, keys] = EVERY_OPTION_SHAPE;
        let mut mask = self.random.normal(&[batch, 1, queries, keys])?.mapv(|x| x > -1.0);
        mask.index_axis_mut(Axis(2), 9).fill(false);
        // Left padding.
        mask.slice_mut(s![0, .., .., ..5]).fill(false);
        let hide_some = |x: f32| match x {
            ..-1.8 => f32::NEG_INFINITY,
            ..-1.5 => -1e9,
            2.0.. => -1e4,
            _ => x,
        };
        let bias = Tensor::from(self.random.normal(&[heads, 1, keys])?.mapv(hide_some));
        Ok(inputs
            .mask(mask)
            .bias(bias.cast(dtype))
            .temperature(self.random.normal(&[heads, queries])?.mapv(|x| 0.7 + x.abs()))
            .sink(self.random.normal(&[heads])?)
            .alibi(vec![0.25f32, 0.06, 0.01, 0.0])
            .key_lengths(vec![keys as i32, 65])
            .query_lengths(vec![queries as i32, 33]))
    }

    fn add_lengths(&mut self) -> Result<()> {
        let mut around_tiles = Vec::new();
        for (queries, keys) in
            [(1, 1), (15, 17), (32, 32), (33, 31), (64, 65), (129, 127), (3, 0), (0, 3)]
        {
            around_tiles.push(self.two_heads(queries, keys)?);
        }
        self.cases.push(Case::batch("batch of 0 to 129 tokens, causal", causal(), around_tiles));
        for (name, queries, keys) in [
            ("257 x 257", 257, 257),
            ("decode, 8,193 keys", 1, 8193),
            ("33 x 8,200", 33, 8200),
            ("decode, 20,001 keys", 3, 20_001),
        ] {
            let inputs = self.two_heads(queries, keys)?;
            self.add(format!("causal, {name}"), causal(), inputs);
        }
        let inputs = self.qkv(F32, [1, 2, 5, 2100], [512, 512])?;
        self.add("head size 512", causal(), inputs);
        let inputs = self.qkv(F16, [1, 2, 150, 200], [128, 128])?;
        self.add("f16, head size 128, causal", causal(), inputs);
        let inputs = self.qkv(F16, [33_000, 2, 1, 2], [1, 3])?;
        self.add("f16, head size 1, 66,000 heads", causal(), inputs);
        Ok(())
    }

    fn add_options(&mut self) -> Result<()> {
        let inputs = self.two_heads(70, 70)?;
        self.add("no options, no statistics", Attention::new(), inputs);
        for (dtype, features) in [(F32, [40, 24]), (F16, [64, 64]), (BF16, [33, 128])] {
            let inputs = self.qkv(dtype, EVERY_OPTION_SHAPE, features)?;
            let inputs = self.with_every_tensor(inputs, dtype)?;
            self.add(
                format!("{dtype}, every option"),
                every_option(ROW_STATS | Stats::WEIGHTS),
                inputs,
            );
        }
        // A case of its own, since `decode` gives no per-key statistics.
        let inputs = self.qkv(F32, EVERY_OPTION_SHAPE, [40, 24])?;
        let inputs = self.with_every_tensor(inputs, F32)?;
        self.add("every statistic", every_option(Stats::all()), inputs);
        let mut inputs = self.two_heads(40, 90)?;
        inputs.v = None;
        let attention =
            with_stats().mask(Mask::causal().query_offset(-3)).softmax_1().temperature(0.7);
        self.add("no v, softmax_1, negative offset", attention, inputs);

        let mut token_major =
            || Result::<_>::Ok(self.random.tensor(F32, &[2, 300, 2, 64])?.permute(&[0, 2, 1, 3])?);
        let inputs = Inputs::new(token_major()?, token_major()?, token_major()?);
        let attention = with_stats().mask(Mask::causal().window(40).keep_first(4));
        self.add("window, [B, N, H, D] storage", attention, inputs);
        Ok(())
    }

    fn add_hard_values(&mut self) -> Result<()> {
        let mut normal = || self.random.normal(&[1, 2, 100, 64]);
        let (mut q, mut k, mut v) = (normal()?, normal()?, normal()?);
        q[[0, 1, 7, 0]] = f32::NAN;
        k.slice_mut(s![.., .., 70.., ..]).fill(f32::NAN);
        v.slice_mut(s![.., .., 70.., ..]).fill(f32::NAN);
        self.add(
            "NaN in padding and in a query",
            with_stats(),
            Inputs::new(q, k, v).key_lengths(vec![70]),
        );

        // In a matrix product a weight of 0 does not hide a NaN. These start inside a tile, so that
        // rows which must stay finite share it with rows which see them.
        let mut inputs = self.qkv(F16, [1, 2, 100, 100], [128, 128])?;
        let mut v = self.random.normal(&[1, 1, 100, 128])?;
        v.slice_mut(s![.., .., 70.., ..]).fill(f32::NAN);
        inputs.v = Some(Tensor::from(v).cast(F16));
        self.add("f16, NaN in values that causal hides", causal(), inputs);

        // Centring adds four features, which makes a head size that other cases have.
        let mut inputs = self.qkv(F32, [1, 2, 100, 100], [60, 64])?;
        let mut k = self.random.normal(&[1, 1, 100, 60])? + self.random.normal(&[60])? * 1e4;
        k.slice_mut(s![.., .., 0, ..]).fill(0.5);
        inputs.k = Some(k.into());
        self.add("keys that share an offset of 10,000", causal(), inputs);

        let inputs = Inputs::new(
            array![[1.0f32], [-1.0]],
            array![[-60_000f32], [-60_001.0]],
            array![[1f32], [0.0]],
        );
        self.add("logits of 60,000", with_stats(), inputs.clone());
        self.add("softcap far past its range", with_stats().softcap(50.0), inputs);
        Ok(())
    }

    fn add_partial_results(&mut self) -> Result<()> {
        let inputs = self.qkv(F32, EVERY_OPTION_SHAPE, [40, 24])?;
        let inputs = self.with_every_tensor(inputs, F32)?;
        let case = Case::new("partial and merge, every option", every_option(ROW_STATS), inputs);
        self.cases.push(case.cut_at(&[2, 2, 97]));
        let case = Case::new(
            "partial and merge, 9,000 keys",
            causal().softmax_1(),
            self.two_heads(2, 9000)?,
        );
        self.cases.push(case.cut_at(&[8300, 8999]));
        Ok(())
    }

    fn add_softmax(&mut self) -> Result<()> {
        for dtype in TYPES {
            let inputs = Inputs::from_scores(self.random.tensor(dtype, &EVERY_OPTION_SHAPE)?);
            let inputs = self.with_every_tensor(inputs, dtype)?;
            self.add(format!("softmax, {dtype}, every option"), every_option(ROW_STATS), inputs);
        }
        let inputs = Inputs::from_scores(self.random.tensor(F32, &EVERY_OPTION_SHAPE)?);
        let inputs = self.with_every_tensor(inputs, F32)?;
        self.add("softmax, every statistic", every_option(Stats::all()), inputs);
        for (name, shape) in [
            ("65,537 rows of 2", [65_537, 2]),
            ("rows of 1", [3, 1]),
            ("rows of 257", [9, 257]),
            ("rows of 8,193", [3, 8193]),
            ("rows of 32,768", [3, 32_768]),
            ("a row of 300,000", [1, 300_000]),
        ] {
            let inputs = Inputs::from_scores(self.random.tensor(F32, &shape)?);
            self.add(format!("softmax, {name}"), with_stats(), inputs);
        }
        let hidden = f32::NEG_INFINITY;
        let scores =
            array![[hidden, hidden], [-60_000.0, -60_001.0], [f32::NAN, 0.0], [hidden, 3.0]];
        self.add("softmax, -inf and NaN", with_stats(), Inputs::from_scores(scores));
        Ok(())
    }

    fn add_row_entropy(&mut self) -> Result<()> {
        for (dtype, keys) in [(F32, 8300), (F16, 130), (BF16, 33)] {
            // With softmax_1, a row lacks part of 1.
            let softmax =
                if dtype == F16 { Attention::new().softmax_1() } else { Attention::new() };
            let output = softmax.softmax(&Reference, self.random.tensor(F32, &[5, keys])?)?;
            let weights = output.get("weights").expect("a softmax gives weights").cast(dtype);
            self.add(
                format!("row entropy, {dtype}, {keys} keys"),
                Attention::new(),
                Inputs::from_weights(weights),
            );
        }
        Ok(())
    }
}

//! Draws the next token.

use crate::terminal;
use anyhow::{Result, ensure};
use attnscope::ndarray::ArrayView1;
use clap::Args;
use std::num::NonZeroUsize;

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplerFlags {
    /// Divide the logits by this; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.8, allow_negative_numbers = true)]
    temperature: f64,
    /// Draw among this many of the likeliest tokens
    #[arg(long, value_name = "K", default_value = "50")]
    top_k: NonZeroUsize,
    /// Repeat the run that printed this seed
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Clone)]
pub struct Sampler {
    temperature: f64,
    top_k: usize,
    random: fastrand::Rng,
}

impl SamplerFlags {
    pub fn sampler(&self) -> Result<Sampler> {
        let temperature = self.temperature;
        ensure!(temperature >= 0.0, "--temperature is {temperature}: expected 0 or more");
        let top_k = if temperature == 0.0 { 1 } else { self.top_k.get() };
        let seed = self.seed.unwrap_or_else(|| fastrand::u32(..).into());
        if self.seed.is_none() && top_k > 1 {
            terminal::remark("note", format_args!("sampling with --seed {seed}"));
        }
        Ok(Sampler { temperature, top_k, random: fastrand::Rng::with_seed(seed) })
    }
}

impl Sampler {
    pub fn draw(&mut self, logits: ArrayView1<'_, f32>) -> u32 {
        let mut best: Vec<(f64, u32)> = logits.iter().map(|&logit| logit.into()).zip(0..).collect();
        let likelier = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if self.top_k < best.len() {
            best.select_nth_unstable_by(self.top_k, likelier);
            best.truncate(self.top_k);
        }
        best.sort_unstable_by(likelier);
        let (largest, likeliest) = best[0];
        if best.len() == 1 {
            return likeliest;
        }
        let weight = |logit: f64| ((logit - largest) / self.temperature).exp();
        let mut left =
            self.random.f64() * best.iter().map(|&(logit, _)| weight(logit)).sum::<f64>();
        let drawn = best.iter().find(|&&(logit, _)| {
            left -= weight(logit);
            left < 0.0
        });
        drawn.map_or(likeliest, |&(_, token)| token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use attnscope::ndarray::array;

    #[test]
    fn draws_follow_the_tempered_weights_of_the_likeliest() {
        let mut sampler =
            Sampler { temperature: 0.5, top_k: 3, random: fastrand::Rng::with_seed(1) };
        let logits = array![2f32, 1.0, 4.0, 3.0].ln();
        let mut counts = [0.0f64; 4];
        for _ in 0..29_000 {
            counts[sampler.draw(logits.view()) as usize] += 1.0;
        }
        // The weights are squared. 400 is over four standard deviations.
        for (count, expected) in counts.into_iter().zip([4e3, 0.0, 16e3, 9e3]) {
            assert!((count - expected).abs() < 400.0, "{counts:?}");
        }
        assert_eq!(counts[1], 0.0);
    }
}

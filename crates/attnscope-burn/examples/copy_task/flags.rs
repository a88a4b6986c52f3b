//! The command line.

use clap::Parser;
use std::path::PathBuf;

/// Trains a tiny GPT to copy the token three places back, with the collapse monitor on.
#[derive(Debug, Parser)]
#[command(name = "copy_task", allow_negative_numbers = true)]
pub struct Flags {
    /// Add 1 to each softmax's denominator, so that a head can look nowhere
    #[arg(long)]
    pub softmax1: bool,

    /// Put a learned token before each sequence
    #[arg(long)]
    pub sink_token: bool,

    /// Divide each weight matrix of the blocks by its spectral norm, and learn a gain for it
    #[arg(long)]
    pub sigma_reparam: bool,

    /// Learn a bias for each distance in each layer, in place of an embedding for each position
    #[arg(long)]
    pub relative_bias: bool,

    /// In training, drop each attention weight with this probability
    #[arg(long, value_name = "P")]
    pub dropout: Option<f32>,

    /// Pack four sequences into each row of a batch, as documents
    #[arg(long)]
    pub documents: bool,

    /// Adam's learning rate
    #[arg(long, value_name = "RATE", default_value_t = 0.003, value_parser = learning_rate)]
    pub learning_rate: f64,

    /// Raise the learning rate in a straight line over this many steps
    #[arg(long, value_name = "STEPS", default_value_t = 0, value_parser = whole_number::<0>)]
    pub warm_up: u64,

    /// How many batches to train on
    #[arg(long, default_value_t = 200, value_parser = whole_number::<1>)]
    pub steps: u64,

    /// Chooses the first weights and the training data
    #[arg(long, default_value_t = 0, value_parser = whole_number::<0>)]
    pub seed: u64,

    /// Where to write loss.svg, loss.csv, entropy.svg and entropy.csv, replacing those of an
    /// earlier run
    #[arg(long, value_name = "DIR", default_value = "target/copy_task")]
    pub out: PathBuf,
}

impl Flags {
    /// Steps count from 1.
    pub fn learning_rate_at(&self, step: u64) -> f64 {
        let share = if step < self.warm_up { step as f64 / self.warm_up as f64 } else { 1.0 };
        share * self.learning_rate
    }
}

fn learning_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|&rate: &f64| rate > 0.0 && (rate as f32).is_finite());
    rate.ok_or("expected a finite number above 0, such as 0.003")
}

fn whole_number<const LEAST: u64>(text: &str) -> Result<u64, String> {
    let number = text.parse().ok().filter(|&number| number >= LEAST);
    number.ok_or_else(|| format!("expected a whole number from {LEAST} to 2^64 - 1"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Flags, clap::Error> {
        Flags::try_parse_from(["copy_task"].into_iter().chain(line.split_whitespace()))
    }

    #[test]
    fn the_rate_rises_through_the_warm_up_and_then_stays() {
        let flags = parse("--learning-rate 2 --warm-up 4").unwrap();
        assert_eq!([1, 2, 4, 9].map(|step| flags.learning_rate_at(step)), [0.5, 1.0, 2.0, 2.0]);
        assert_eq!(parse("--learning-rate 2").unwrap().learning_rate_at(1), 2.0);
    }

    #[test]
    fn a_bad_value_is_refused_with_its_flag_and_what_was_expected() {
        let rates = ["0", "-0.1", "nan", "inf", "1e39", "fast"].map(|bad| ("--learning-rate", bad));
        let counts = [("--steps", "0"), ("--steps", "1.5"), ("--seed", "-1"), ("--warm-up", "x")];
        for (flag, bad) in rates.into_iter().chain(counts) {
            let message = parse(&format!("{flag} {bad}")).unwrap_err().to_string();
            assert!([flag, bad, "expected a"].iter().all(|it| message.contains(it)), "{message}");
        }
    }
}

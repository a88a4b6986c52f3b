//! Times a pair's two calls in turn, so that a machine's drifting speed hits both alike.

use super::{Feature, Pair, Side};
use crate::bench::Timing;
use crate::bench::measurement::{FEWEST_RUNS, TIME_BUDGET};
use crate::front_end::Result;
use std::num::NonZeroUsize;
use std::time::Instant;

/// The times of a [`Pair`] whose results were right.
#[derive(Clone, Debug)]
pub struct Comparison {
    /// The pair, as it ran.
    pub pair: Pair,
    /// The call that uses the feature.
    pub subject: SideTime,
    /// The call that does without it.
    pub baseline: SideTime,
    /// How many times each was timed.
    pub rounds: usize,
    /// The subject's time over the baseline's, by the host's clock: the median over the rounds.
    pub ratio: f64,
    /// Half of the rounds' ratios lie between these two.
    pub ratio_quartiles: [f64; 2],
}

/// One call of a [`Comparison`].
#[derive(Clone, Debug)]
pub struct SideTime {
    /// What results call it.
    pub label: String,
    /// The kernel that ran, or on the CPU the SIMD level.
    pub kernel: String,
    /// The median of each clock by itself.
    pub median: Timing,
    /// The memory of its cache's keys and values, where both sides hold the same tokens in a cache.
    pub bytes: Option<u64>,
}

impl Comparison {
    pub(super) fn take(
        pair: &Pair,
        sides: &mut [Box<dyn Side>; 2],
        rounds: Option<NonZeroUsize>,
    ) -> Result<Self> {
        // The device has idled, and may have clocked down, while the reference checked it.
        sides.iter_mut().try_for_each(|side| side.time().map(drop))?;
        let (start, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
        let is_enough = |done: usize| match rounds {
            Some(rounds) => done >= rounds.get(),
            None => done >= FEWEST_RUNS && start.elapsed() >= 2 * TIME_BUDGET,
        };
        while !is_enough(times[0].len()) {
            // Strictly in turn, so that neither finds its own data still in a processor's cache.
            for (side, times) in sides.iter_mut().zip(&mut times) {
                times.push(side.time()?);
            }
        }

        let ratio = |(a, b): (&Timing, &Timing)| a.host.div_duration_f64(b.host);
        let mut ratios = Vec::from_iter(times[0].iter().zip(&times[1]).map(ratio));
        ratios.sort_by(f64::total_cmp);
        let last = ratios.len() - 1;
        let labels = pair.labels();
        let [subject, baseline] = [0, 1].map(|index| SideTime {
            label: labels[index].clone(),
            kernel: sides[index].kernel(),
            median: Timing::median(&times[index]),
            bytes: sides[index].bytes().filter(|_| pair.feature != Feature::IdleSlots),
        });
        Ok(Self {
            pair: *pair,
            subject,
            baseline,
            rounds: ratios.len(),
            ratio: ratios[last / 2].midpoint(ratios[last.div_ceil(2)]),
            ratio_quartiles: [ratios[last / 4], ratios[last - last / 4]],
        })
    }

    /// The subject's memory over the baseline's, where both hold the same tokens in a cache.
    pub fn memory_ratio(&self) -> Option<f64> {
        Some(self.subject.bytes? as f64 / self.baseline.bytes? as f64)
    }
}

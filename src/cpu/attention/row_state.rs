//! The row state, as `docs/architecture.md` defines it, and its results.

use crate::cpu::simd::Weighing;
use crate::spec::{Stats, record};
use bytemuck::{Pod, Zeroable};
use std::f64::consts::{LN_2, LOG2_E};

/// With `d = (logit - m) * sharpness`, each sum is of `exp2(d)` times something.
#[derive(Clone, Copy)]
pub struct RowState {
    /// The largest logit, before the temperature.
    pub m: f32,
    /// NaN after a NaN or +inf logit.
    pub l: f64,
    pub t: f64,
    /// Each at its [`record::index_of`]. Those that were not asked for stay 0.
    pub weighted_sums: [f64; record::WEIGHTED_SUMS],
    pub argmax: u32,
    pub count: f64,
}

/// A row once its sink has joined. All is NaN after a NaN or +inf logit.
#[derive(Clone, Copy)]
pub struct FinishedRow {
    pub state: RowState,
    /// The weight of a key whose logit is `m`.
    pub factor: f64,
    pub entropy: f64,
    pub lse: f64,
    pub max_logit: f64,
    pub sink_mass: f64,
}

/// All that a second pass needs to make a row's weights from its logits again.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Normaliser {
    m: f32,
    factor: f32,
}

impl Normaliser {
    pub fn weighing(self, sharpness: f32) -> Weighing {
        Weighing { m: self.m, sharpness, factor: self.factor }
    }
}

impl FinishedRow {
    /// The value of a per-row statistic, or the bits of one that is an i32.
    #[inline]
    pub fn statistic(&self, statistic: Stats) -> f32 {
        let value = match statistic {
            Stats::ENTROPY => self.entropy,
            Stats::LSE => self.lse,
            Stats::MAX_WEIGHT => self.factor,
            Stats::MAX_LOGIT => self.max_logit,
            Stats::ARGMAX => return f32::from_bits(self.state.argmax),
            Stats::SINK_MASS => self.sink_mass,
            Stats::VISIBLE_KEYS => self.state.count,
            _ if statistic == statistic.weighted_sums() => {
                self.state.weighted_sums[record::index_of(statistic)] * self.factor
            }
            _ => unreachable!("{statistic} has no value on the CPU"),
        };
        value as f32
    }

    pub fn normaliser(&self) -> Normaliser {
        let Weighing { m, factor, .. } = self.state.weighing(0.0, self.factor as f32);
        Normaliser { m, factor }
    }
}

impl RowState {
    pub const EMPTY: Self = Self {
        m: f32::NEG_INFINITY,
        l: 0.0,
        t: 0.0,
        weighted_sums: [0.0; record::WEIGHTED_SUMS],
        argmax: u32::MAX,
        count: 0.0,
    };

    pub fn is_poisoned(&self) -> bool {
        self.l.is_nan()
    }

    /// Whether no key is visible.
    pub fn is_empty(&self) -> bool {
        self.l == 0.0
    }

    /// Makes it relative to `m`, if that is larger. Returns the factor that sums of values need.
    #[inline]
    pub fn raise(&mut self, m: f32, sharpness: f32) -> f32 {
        if m <= self.m || m.is_nan() {
            return 1.0;
        }
        let d = ((self.m - m) * sharpness).max(-200.0);
        let factor = if self.is_empty() { 0.0 } else { d.exp2() };
        let scaled = |sum: f64| f64::from(factor) * sum;
        let t = scaled(self.t + f64::from(d) * self.l);
        *self = Self {
            m,
            l: scaled(self.l),
            t,
            weighted_sums: self.weighted_sums.map(scaled),
            argmax: u32::MAX,
            ..*self
        };
        factor
    }

    /// Adds a state over other keys. Returns the factors that its own values and the other's need.
    pub fn merge(&mut self, mut other: Self, sharpness: f32) -> [f32; 2] {
        let factors = [self.raise(other.m, sharpness), other.raise(self.m, sharpness)];
        self.l += other.l;
        self.t += other.t;
        self.weighted_sums.iter_mut().zip(other.weighted_sums).for_each(|(sum, x)| *sum += x);
        self.count += other.count;
        self.argmax = self.argmax.min(other.argmax);
        factors
    }

    /// For weights of `factor` at `m`.
    pub fn weighing(&self, sharpness: f32, factor: f32) -> Weighing {
        // With no visible key any `m` gives weights of 0, but its own would give NaN.
        Weighing { m: if self.m == f32::NEG_INFINITY { 0.0 } else { self.m }, sharpness, factor }
    }

    #[inline(always)]
    pub fn finish(self, temperature: f32, sink: f32) -> FinishedRow {
        if sink != f32::NEG_INFINITY || self.is_poisoned() || self.is_empty() {
            return self.finish_in_general(temperature, sink.into());
        }
        let (ln_l, factor) = (self.l.ln(), self.l.recip());
        let entropy = (ln_l - LN_2 * self.t * factor).max(0.0);
        let max_logit = f64::from(self.m) / f64::from(temperature);
        FinishedRow {
            state: self,
            factor,
            entropy,
            lse: max_logit + ln_l,
            max_logit,
            sink_mass: 0.0,
        }
    }

    fn finish_in_general(self, temperature: f32, sink: f64) -> FinishedRow {
        let all = |x| FinishedRow {
            state: self,
            factor: x,
            entropy: x,
            lse: x,
            max_logit: x,
            sink_mass: x,
        };
        if self.is_poisoned() {
            return FinishedRow {
                state: Self { argmax: u32::MAX, count: f64::NAN, ..self },
                ..all(f64::NAN)
            };
        }
        if self.is_empty() {
            return FinishedRow {
                lse: sink,
                max_logit: f64::NEG_INFINITY,
                sink_mass: sink.is_finite().into(),
                ..all(0.0)
            };
        }
        let max_logit = f64::from(self.m) / f64::from(temperature);
        let shift = max_logit.max(sink);
        // As powers of 2, of the keys together and of the sink.
        let [keys, sink] = [max_logit, sink].map(|logit| ((logit - shift) * LOG2_E).max(-2000.0));
        let [of_keys, of_sink] = [keys, sink].map(|power| match power {
            0.0 => 1.0,
            -2000.0 => 0.0,
            _ => power.exp2(),
        });
        let l = of_keys * self.l + of_sink;
        let t = of_keys * (self.t + keys * self.l) + of_sink * sink;
        let (ln_l, factor, sink_mass) = (l.ln(), of_keys / l, of_sink / l);
        FinishedRow {
            state: self,
            factor,
            entropy: (ln_l - LN_2 * t / l).max(0.0),
            lse: shift + ln_l,
            max_logit,
            sink_mass,
        }
    }

    pub fn from_record(words: &[f32]) -> Self {
        let word = |at: usize| f64::from(words[at]);
        match words[record::M] {
            ..=record::EMPTY => Self::EMPTY,
            record::POISONED.. => Self { l: f64::NAN, ..Self::EMPTY },
            m => Self {
                m,
                l: word(record::L),
                t: word(record::T),
                weighted_sums: std::array::from_fn(|sum| word(record::FIRST_WEIGHTED_SUM + sum)),
                argmax: words[record::ARGMAX].to_bits(),
                count: word(record::COUNT),
            },
        }
    }

    /// `values` are the row's sums.
    pub fn write_record(&self, temperature: f32, values: &[f32], words: &mut [f32]) {
        let has_keys = self.l > 0.0;
        let own = if has_keys { *self } else { Self::EMPTY };
        words[record::M] =
            if self.is_poisoned() { record::POISONED } else { own.m.max(record::EMPTY) };
        words[record::L] = own.l as f32;
        words[record::T] = own.t as f32;
        words[record::FIRST_WEIGHTED_SUM..record::WORDS]
            .copy_from_slice(&own.weighted_sums.map(|sum| sum as f32));
        words[record::ARGMAX] = f32::from_bits(own.argmax);
        words[record::TEMPERATURE] = temperature;
        words[record::COUNT] = own.count as f32;
        words[record::WORDS..]
            .iter_mut()
            .zip(values)
            .for_each(|(to, &x)| *to = if has_keys { x } else { 0.0 });
    }
}

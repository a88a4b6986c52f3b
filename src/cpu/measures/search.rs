//! The search for each row's temperature. `shaders/measures/search.wgsl` takes the same steps on a device,
//! and `docs/algorithms.md` explains them.

use crate::cpu::attention::{RowState, attend};
use crate::cpu::memory::{Buffer, Part};
use crate::cpu::tiling::{Call, Region, Tile};
use crate::spec::search::{
    CLOSE, CLOSE_ENOUGH, HIGHEST_TEMPERATURE, MODELLED_PASSES, MOST_PASSES, PASSES_TO_COME_CLOSE,
};
use std::f64::consts::LN_2;

const HOTTEST: f32 = HIGHEST_TEMPERATURE as f32;
const COLDEST: f32 = 1.0 / HOTTEST;
/// The longest step that no model vouches for. Steps are in the log of the temperature.
const STRIDE: f32 = 3.0;
/// Rounding swamps the difference in slope of two trials that are closer than this.
const NEARBY: f32 = 0.02;

/// Writes each row's temperature, its entropy and the passes that it took.
pub fn solve(call: &Call<'_>, region: &Region, target: f32, part: &mut Part<'_>) {
    let mut tile = Tile::new(call, region);
    let mut open: Vec<_> = (0..tile.rows.len()).map(|row| (row, Bracket::default())).collect();
    for pass in 1..=MOST_PASSES {
        let (states, mut going_on) = (attend(&tile, call.splits()).states, Vec::new());
        for (index, (state, (row, bracket))) in states.iter().zip(&mut open).enumerate() {
            let temperature = &mut tile.rows[index].temperature;
            let trial = Trial::new(*temperature, state);
            // No temperature changes such a row.
            if state.is_poisoned() || state.count < 2.0 {
                let entropy = if state.is_poisoned() { f32::NAN } else { 0.0 };
                part.write(*row, &[HOTTEST, entropy, pass as f32]);
            } else if trial.ends_search(target, pass) {
                part.write(*row, &[trial.temperature, trial.entropy(), pass as f32]);
            } else {
                *temperature = bracket.next_temperature(trial, state.count as f32, target, pass);
                going_on.push(index);
            }
        }
        if going_on.is_empty() {
            return;
        }
        open = going_on.iter().map(|&index| open[index]).collect();
        keep_rows(&mut tile, &going_on);
    }
}

fn keep_rows(tile: &mut Tile<'_>, rows: &[usize]) {
    let mut q = Buffer::zeros(rows.len(), tile.q.stride);
    for (to, &from) in rows.iter().enumerate() {
        q.row_mut(to).copy_from_slice(tile.q.row(from));
    }
    (tile.q, tile.rows) = (q, rows.iter().map(|&row| tile.rows[row]).collect());
}

/// What a pass found. A key's depth is how far its logit lies under the largest, and it weighs
/// `exp(-depth)`.
#[derive(Clone, Copy)]
struct Trial {
    temperature: f32,
    weights: f32,
    weighted_depths: f32,
}

impl Trial {
    fn new(temperature: f32, state: &RowState) -> Self {
        Self { temperature, weights: state.l as f32, weighted_depths: (-LN_2 * state.t) as f32 }
    }

    fn entropy(self) -> f32 {
        (self.weights.ln() + self.weighted_depths / self.weights).max(0.0)
    }

    fn ends_search(self, target: f32, pass: u32) -> bool {
        let excess = self.entropy() - target;
        let is_at_an_end =
            if excess > 0.0 { self.temperature <= COLDEST } else { self.temperature >= HOTTEST };
        let tolerance = if pass <= PASSES_TO_COME_CLOSE { CLOSE } else { CLOSE_ENOUGH };
        is_at_an_end || excess.abs() <= tolerance || pass == MOST_PASSES
    }

    /// Whether any key below the largest has weight.
    fn has_depth(self) -> bool {
        self.weighted_depths > 1e-30
    }

    /// All keys but the first, as one level whose depth is that at `temperature`.
    fn rest(self, temperature: f32) -> Level {
        let mut weight = self.weights - 1.0;
        if weight < 1e-4 {
            // Adding 1 rounded it away, so take it for one key: depth * exp(-depth) is known.
            let log = -self.weighted_depths.min(0.01).ln();
            weight = self.weighted_depths / (log + (log + log.ln()).ln());
        }
        Level { weight, depth: self.weighted_depths / weight * (self.temperature / temperature) }
    }
}

/// Keys of one depth.
#[derive(Clone, Copy)]
struct Level {
    weight: f32,
    depth: f32,
}

/// A stand-in for a row's keys, which agrees with the trials that it was fitted to.
enum Model {
    /// The log of the rest's weight falls from that of their count as a power of the sharpness.
    Spread { count: f32, fall: f32, power: f32 },
    /// Their weights are those at this sharpness.
    Levels([Level; 2], f32),
}

impl Model {
    fn spread(rest: Level, keys: f32) -> Self {
        let fall = ((keys - 1.0) / rest.weight).ln().max(rest.depth);
        Self::Spread { count: keys - 1.0, fall, power: rest.depth / fall }
    }

    /// The two levels that have both trials' weights and mean depths: Prony's method.
    fn levels(latest: Trial, other: Trial) -> Self {
        let [cold, hot] =
            if latest.temperature < other.temperature { [latest, other] } else { [other, latest] };
        let sharpness = |trial: Trial| latest.temperature / trial.temperature;
        let (base, apart) = (sharpness(hot), sharpness(cold) - sharpness(hot));
        let [cold, hot] = [cold, hot].map(|trial| trial.rest(latest.temperature));
        let fall = (hot.weight / cold.weight).ln();
        if !(cold.depth * apart < fall && fall < hot.depth * apart) {
            let only = latest.rest(latest.temperature);
            return Self::Levels([only, Level { weight: 0.0, ..only }], 1.0);
        }
        let deep_for =
            |shallow: f32| (fall + ((hot.depth - shallow) / (cold.depth - shallow)).ln()) / apart;
        let shallow = bisect([0.0, cold.depth], |shallow| {
            let deep = deep_for(shallow);
            deep > hot.depth
                && ((deep - cold.depth) / (deep - hot.depth)).ln() <= fall - apart * shallow
        });
        let deep = deep_for(shallow).max(hot.depth);
        let share = (hot.depth - shallow) / (deep - shallow);
        let level = |share: f32, depth| Level { weight: share * hot.weight, depth };
        Self::Levels([level(1.0 - share, shallow), level(share, deep)], base)
    }

    /// At this step from the latest trial.
    fn entropy(&self, step: f32) -> f32 {
        let (weight, weighted_depths) = match *self {
            Self::Spread { count, fall, power } => {
                let fall = fall * (-power * step).exp();
                let weight = count * (-fall).exp();
                (weight, weight * power * fall)
            }
            Self::Levels(levels, base) => {
                let sharpness = (-step).exp();
                levels.iter().fold((0.0, 0.0), |sums, Level { weight, depth }| {
                    let weight = weight * ((base - sharpness) * depth).clamp(-80.0, 30.0).exp();
                    (sums.0 + weight, sums.1 + weight * depth * sharpness)
                })
            }
        };
        (1.0 + weight).ln() + weighted_depths / (1.0 + weight)
    }
}

/// Where `is_past` turns true, or just short of an end.
fn bisect([mut low, mut high]: [f32; 2], is_past: impl Fn(f32) -> bool) -> f32 {
    for _ in 0..20 {
        let middle = (low + high) / 2.0;
        *(if is_past(middle) { &mut high } else { &mut low }) = middle;
    }
    (low + high) / 2.0
}

/// The nearest trials on either side of the target.
#[derive(Clone, Copy, Default)]
struct Bracket {
    cold: Option<Trial>,
    hot: Option<Trial>,
}

impl Bracket {
    fn next_temperature(&mut self, latest: Trial, keys: f32, target: f32, pass: u32) -> f32 {
        let step_to = |temperature: f32| (temperature / latest.temperature).ln();
        let distance = |trial: &Trial| step_to(trial.temperature).abs();
        let earlier = [self.cold, self.hot].into_iter().flatten();
        let nearest = earlier.min_by(|a, b| distance(a).total_cmp(&distance(b)));
        let excess = latest.entropy() - target;
        *(if excess > 0.0 { &mut self.hot } else { &mut self.cold }) = Some(latest);

        // The step goes towards the bracket's other end, or else the range's.
        let (far, end) = if excess > 0.0 { (self.cold, COLDEST) } else { (self.hot, HOTTEST) };
        let room = step_to(far.map_or(end, |far| far.temperature));
        let by_model = |model: Model| {
            let wanted = model.entropy(0.0) - excess;
            bisect([room.min(0.0), room.max(0.0)], |step| model.entropy(step) > wanted)
        };
        // Too few keys, or ties that no cooling breaks.
        let is_out_of_reach = if excess > 0.0 { !latest.has_depth() } else { target >= keys.ln() };
        let step = match nearest.filter(|trial| trial.has_depth()) {
            _ if is_out_of_reach || pass >= MODELLED_PASSES => room,
            _ if !latest.has_depth() => STRIDE,
            None => by_model(Model::spread(latest.rest(latest.temperature), keys)).max(-STRIDE),
            Some(other) if distance(&other) > NEARBY => by_model(Model::levels(latest, other)),
            Some(other) => {
                let rise = latest.entropy() - other.entropy();
                if rise == 0.0 { room } else { step_to(other.temperature) * excess / rise }
            }
        };
        let is_inside = step * room > 0.0 && step.abs() < 0.9999 * room.abs();
        match far {
            _ if is_inside => (latest.temperature * step.exp()).clamp(COLDEST, HOTTEST),
            Some(far) => (latest.temperature * far.temperature).sqrt(),
            None => end,
        }
    }
}

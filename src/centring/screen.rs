//! A glance at a few queries and keys, which is all that ordinary inputs pay for centring.

use super::centres::{exact_dot, exposure, share_an_offset};
use crate::cpu::{View, share};
use crate::spec::{DType, HIDING_GAP, Operation, Problem, Request};
use crate::unpacking::SequenceKeys;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// How many keys of a row are compared.
const SAMPLE: usize = 4;
/// How many heads' rows are on their way from memory.
const HEADS_AHEAD: usize = 4;
/// The multiply-adds that take as long as the glance does, for each query of a KV head.
const WORK_OF_A_ROW: f64 = 500.0;

/// The [`exposure`] at a temperature of 1 from which rounding nears the type's tolerance.
pub fn harmful_exposure(problem: &Problem) -> f32 {
    let in_logits = if problem.dtype == DType::F32 { 128.0 } else { 4096.0 };
    in_logits / problem.scale().abs() as f32
}

/// Whether some query seems to see keys with a harmful offset. `temperature` overrides the call's.
pub fn finds_offset(request: &Request<'_>, temperature: Option<f32>) -> bool {
    let Request { problem, inputs } = request;
    if problem.operation != Operation::Attention || problem.rows() == 0 {
        return false;
    }
    let temperatures = inputs.temperature.as_ref().map(|tensor| View::new(tensor, &[], 0));
    let group = problem.group();
    let has_offset = |index: usize, vectors: &mut [f32]| {
        let sequence = Sequence::new(request, index);
        let step = (sequence.queries / 4).clamp(8, 16);
        let queries = (0..sequence.queries).rev().step_by(step).enumerate();
        // Rows lie far apart, and waiting for each in turn would take most of the time.
        let ask_for = |kv_head: usize| {
            for (turn, query) in queries.clone() {
                sequence.ask_for(kv_head * group + turn % group, query);
            }
        };
        (0..problem.kv_heads.min(HEADS_AHEAD)).for_each(ask_for);
        (0..problem.kv_heads).any(|kv_head| {
            crate::stopping::check();
            (kv_head + HEADS_AHEAD..problem.kv_heads).take(1).for_each(ask_for);
            queries.clone().any(|(turn, query)| {
                let head = kv_head * group + turn % group;
                let own = temperatures
                    .map(|all| all.at(sequence.batch, head, sequence.first_row + query));
                let temperature = temperature.or(own).or(problem.options.temperature);
                sequence.has_offset(head, query, temperature.unwrap_or(1.0), vectors)
            })
        })
    };
    let is_found = AtomicBool::new(false);
    share(problem.sequences(), WORK_OF_A_ROW * (problem.rows() / group) as f64, |mut own| {
        let mut vectors = vec![0.0; (1 + SAMPLE) * problem.head_dim];
        if !is_found.load(Relaxed) && own.any(|index| has_offset(index, &mut vectors)) {
            is_found.store(true, Relaxed);
        }
    });
    is_found.into_inner()
}

struct Sequence<'a> {
    problem: &'a Problem,
    /// Where its queries start in `q`.
    batch: usize,
    first_row: usize,
    queries: usize,
    keys: usize,
    q: View<'a>,
    k: SequenceKeys<'a>,
    mask: Option<View<'a>>,
    bias: Option<View<'a>>,
}

impl<'a> Sequence<'a> {
    fn new(request: &'a Request<'_>, index: usize) -> Self {
        let Request { problem, inputs } = request;
        let batch = if problem.packing.is_some() { 0 } else { index };
        let [q, mask, bias] = [&inputs.q, &inputs.mask, &inputs.bias]
            .map(|tensor| Some(View::new(tensor.as_ref()?, &problem.batch_shape, batch)));
        Self {
            problem,
            batch,
            first_row: request.query_rows(index).start,
            queries: request.query_length(index),
            keys: request.key_length(index),
            q: q.expect("checked"),
            k: SequenceKeys::new(request, index),
            mask,
            bias,
        }
    }

    fn ask_for(&self, head: usize, query: usize) {
        self.q.ask_for(head, self.first_row + query);
        let (own, reach) = self.keys_in_reach(query);
        for key in [own, if own + 1 < reach.end { own + 1 } else { own.wrapping_sub(1) }] {
            if reach.contains(&key) {
                self.k.ask_for(head / self.problem.group(), key);
            }
        }
    }

    fn has_offset(&self, head: usize, query: usize, temperature: f32, vectors: &mut [f32]) -> bool {
        let head_dim = self.problem.head_dim;
        let (q, keys) = vectors.split_at_mut(head_dim);
        self.q.read(head, self.first_row + query, 0, q);
        let (when_warm, mut is_exposed) = (harmful_exposure(self.problem), false);
        let harmful = when_warm * temperature;
        for (index, key) in self.likely_keys(head, query).take(SAMPLE).enumerate() {
            let (earlier, rest) = keys.split_at_mut(index * head_dim);
            let own = &mut rest[..head_dim];
            self.k.read(head / self.problem.group(), key, own);
            let size = exposure(q, own);
            // A low temperature exposes any key, and ordinary keys have something in common too.
            let to_share = if size > when_warm { size } else { size / 8.0 };
            // Equal keys are rounded alike, which does no harm.
            let shares = |other: &[f32]| other != own && share_an_offset(q, own, other, to_share);
            if size > harmful && earlier.chunks(head_dim).any(shares) && self.is_rounded(q, own) {
                return true;
            }
            is_exposed |= size > harmful;
            if index > 0 && !is_exposed {
                break;
            }
        }
        false
    }

    fn is_rounded(&self, q: &[f32], key: &[f32]) -> bool {
        let logit = exact_dot(q, key) * self.problem.scale();
        f64::from(logit as f32) != logit
    }

    /// Keys that the row sees, at growing distances from its own position and from the start. The
    /// mask is never scanned, and a wrong guess about a bias costs only time.
    fn likely_keys(&self, head: usize, query: usize) -> impl Iterator<Item = usize> {
        let (own, Range { start, end }) = self.keys_in_reach(query);
        let distances =
            std::iter::successors(Some(0), |distance| Some(distance + 1 + distance / 3))
                .take_while(move |&distance| start + distance < end);
        let around = distances.clone().flat_map(move |far| [own.wrapping_sub(far), own + far + 1]);
        let unmasked = (around.chain(distances.map(move |far| start + far)))
            .filter(move |key| (start..end).contains(key))
            .filter(move |&key| self.mask.is_none_or(|mask| mask.at(head, query, key) != 0.0));
        let is_low =
            move |key| self.bias.is_some_and(|bias| bias.at(head, query, key) <= -HIDING_GAP);
        unmasked.clone().filter(move |&key| !is_low(key)).chain(unmasked)
    }

    /// The key nearest to the query's position, and all that position lets it see.
    fn keys_in_reach(&self, query: usize) -> (usize, Range<usize>) {
        let (mask, held) = (self.problem.options.mask, &self.k.held);
        let lengths = [self.queries, self.keys];
        let band = mask.band(query, lengths);
        let [start, end] = [band.start, band.end].map(|key| key.clamp(held.start, held.end));
        let nearest = mask.position(query, lengths).min(end as i128 - 1).max(start as i128);
        (nearest as usize, start..end)
    }
}

//! A call's sizes and options, as a segment's run-time values.

use super::block::Block;
use super::call::Call;
use super::operand::Operand;
use super::step::view_of;
use crate::gpu::segment::{NONE, Segment, View};
use crate::spec::Problem;
use std::ops::Range;

impl Call<'_> {
    pub fn segment(&self, block: &Block, keys: &Range<usize>) -> Segment {
        let Self { problem, small, .. } = self;
        let (options, rule) = (&problem.options, &problem.options.mask);
        let view = |small: Option<Operand>| small.map(|small| view_of(&block.rows_of(small), 0));
        let offset = |list| view(list).map_or(NONE, |view| view.offset);
        let absent = View { offset: NONE, ..View::default() };
        let per_row = |small| view(small).unwrap_or(absent);
        // With room for the left padding to be added.
        let first_keys = |count: usize| count.min(3 << 30) as u32;
        let (behind, ahead) = reach_from_query(problem);
        Segment {
            temperatures: per_row(small.temperature),
            d_entropy: per_row(small.d_entropy),
            d_lse: per_row(small.d_lse),
            ranges: (self.ranges)
                .map_or(absent, |ranges| view_of(&ranges.part(block.key_rows(0..1, 6)), 0)),
            floors: per_row(self.hiding.floors),
            keys_after_padding: per_row(self.hiding.keys_after_padding),
            batch: block.batch.len() as u32,
            kv_heads: block.kv_heads().len() as u32,
            group: block.heads.len().min(block.group) as u32,
            queries: block.queries.len() as u32,
            keys: keys.len() as u32,
            first_query: block.queries.start as u32,
            first_key: keys.start as u32,
            total_queries: problem.queries as u32,
            total_keys: problem.keys as u32,
            stat_bits: self.wanted.bits(),
            key_lengths: offset(small.key_lengths),
            query_lengths: offset(small.query_lengths),
            sinks: offset(small.sink),
            slopes: offset(small.alibi),
            bottom_right: rule.query_offset.is_none().into(),
            query_offset: rule.query_offset.unwrap_or(0) as i32,
            ahead,
            behind,
            keep_first: first_keys(rule.keep_first),
            prefix: first_keys(options.prefix),
            scale: problem.scale() as f32,
            softcap: options.softcap.unwrap_or(1.0),
            temperature: options.temperature.unwrap_or(1.0),
            sink: options.sink(),
            rings: offset(self.ring.and_then(|ring| ring.starts)),
            ring_slots: self.ring.map_or(0, |ring| ring.slots as u32),
            last_slot: self.ring.map_or(0, |ring| ring.last_slot as u32),
            head_dim: problem.head_dim as u32,
            value_dim: self.value_dim as u32,
            slack: problem.weight_sum_slack(),
            ..Segment::default()
        }
    }
}

/// `Segment::behind` and `Segment::ahead`, clamped so that a shader's `i32` cannot overflow.
fn reach_from_query(problem: &Problem) -> (i32, i32) {
    let rule = &problem.options.mask;
    let (queries, keys) = (problem.queries as i128, problem.keys as i128);
    let unlimited = |count: Option<usize>| count.map_or(1 << 64, |count| count as i128);
    let offset = i128::from(rule.query_offset.unwrap_or(0));
    let (lowest, highest) =
        if rule.query_offset.is_some() { (-queries, keys) } else { (-keys, queries) };
    let clamp = |distance: i128| (offset + distance).clamp(lowest, highest) as i32;
    (clamp(1 - unlimited(rule.window)), clamp(1 + unlimited(rule.lookahead)))
}

//! The run-time values of a dispatch, laid out as `shaders/common/job.wgsl` declares them.

use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// In place of the offset of a small input that is absent.
pub const NONE: u32 = u32::MAX;

/// What a kernel leaves behind.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// The results.
    Final,
    /// A record per row and split, in `stats`.
    Partial,
    /// Softmax only: the weights, given each row's merged record in `stats`.
    Normalise,
    /// Each row's largest logit, and the weight of that key, in `stats`.
    Totals,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct View {
    pub strides: [u32; 4],
    pub offset: u32,
    pub padding: [u32; 3],
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    /// Indexed by `Role`, up to `Stats`.
    pub tensors: [View; 7],
    // In the small inputs' buffer.
    pub temperatures: View,
    pub d_entropy: View,
    pub d_lse: View,
    /// Of each KV head's bf16 tensors.
    pub ranges: View,
    // See `schedule::hiding`.
    pub floors: View,
    pub keys_after_padding: View,
    /// The first of the dispatch's workgroups that works on this segment.
    pub first_group: u32,

    // The segment's size, with `group` query heads to each KV head.
    pub batch: u32,
    pub kv_heads: u32,
    pub group: u32,
    pub queries: u32,
    pub keys: u32,

    // Where it lies in the whole sequences, and their padded lengths.
    pub first_query: u32,
    pub first_key: u32,
    pub total_queries: u32,
    pub total_keys: u32,

    /// How many parts the keys are split into; for `merge`, how many records a row has.
    pub splits: u32,
    /// Threads that share a row.
    pub lanes: u32,
    pub mode: u32,
    /// The per-row statistics to store.
    pub stat_bits: u32,

    // Offsets in the small inputs' buffer.
    pub key_lengths: u32,
    pub query_lengths: u32,
    pub sinks: u32,
    pub slopes: u32,

    /// Whether `key_length - query_length` is added to each query's index, and so to the next three.
    pub bottom_right: u32,
    pub query_offset: i32,
    /// From a query's index to the end of its keys.
    pub ahead: i32,
    /// From a query's index to the start of its window.
    pub behind: i32,

    // Counted from the end of the left padding.
    pub keep_first: u32,
    pub prefix: u32,

    pub scale: f32,
    pub softcap: f32,
    /// Used without `temperatures`.
    pub temperature: f32,
    /// Used without `sinks`; -inf for none.
    pub sink: f32,
    /// See `Problem::weight_sum_slack`.
    pub slack: f32,
    /// As constants in the shader too; these keep compilers from unrolling.
    pub head_dim: u32,
    pub value_dim: u32,

    /// Whether an earlier step left something in `out` to go on from.
    pub accumulates: u32,
    // The size of a pooled picture.
    pub cells_down: u32,
    pub cells_across: u32,
    // The segment's part of it.
    pub first_cell_down: u32,
    pub first_cell_across: u32,
    pub own_cells_down: u32,
    pub own_cells_across: u32,
    /// How many of the sequence's first keys a strip holds, before those from `first_key` on.
    pub kept_keys: u32,
    pub target_entropy: f32,

    // A streaming cache. The first two are offsets in the small inputs' buffer: of each
    // sequence's ring, and of its number of new tokens.
    pub rings: u32,
    pub arrivals: u32,
    pub ring_slots: u32,
    /// The slot of a query once the cache is full.
    pub last_slot: u32,
}

const HEADER_BYTES: usize = 16;

/// The size of a uniform binding with room for this many segments.
pub const fn job_bytes(segments: usize) -> u64 {
    (HEADER_BYTES + segments * size_of::<Segment>()) as u64
}

/// In one uniform binding.
pub fn segments_that_fit(limits: &wgpu::Limits) -> usize {
    let room = limits.max_uniform_buffer_binding_size.min(1 << 16) as usize;
    (room.saturating_sub(HEADER_BYTES) / size_of::<Segment>()).max(1)
}

pub fn write_job(segments: &[Segment], groups: &Range<u32>, bytes: &mut Vec<u8>) {
    let header = [segments.len() as u32, groups.end, groups.start, f32::INFINITY.to_bits()];
    bytes.extend(bytemuck::bytes_of(&header));
    bytes.extend(bytemuck::cast_slice(segments));
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::mem::offset_of;
    use wgpu::naga::{TypeInner, front::wgsl};

    #[test]
    fn fields_lie_where_the_shader_reads_them() {
        let job = include_str!("../../shaders/common/job.wgsl");
        let types = &job[..job.find("struct Job").unwrap()];
        let module = wgsl::parse_str(types).unwrap();
        let (_, segment) =
            module.types.iter().find(|(_, ty)| ty.name.as_deref() == Some("Segment")).unwrap();
        let TypeInner::Struct { members, span } = &segment.inner else { panic!("not a struct") };
        let in_shader: Vec<_> =
            members.iter().map(|m| (m.name.as_deref().unwrap(), m.offset as usize)).collect();

        let views = ["q", "k", "v", "mask", "bias", "out", "stats"];
        let mut on_host: Vec<_> = views.into_iter().zip((0..).step_by(size_of::<View>())).collect();
        macro_rules! fields {
            ($($field:ident)*) => { on_host.extend([$((stringify!($field), offset_of!(Segment, $field))),*]) };
        }
        fields!(temperatures d_entropy d_lse ranges floors keys_after_padding first_group batch kv_heads group queries keys first_query first_key total_queries
            total_keys splits lanes mode stat_bits key_lengths query_lengths sinks slopes bottom_right
            query_offset ahead behind keep_first prefix scale softcap temperature sink slack head_dim value_dim
            accumulates cells_down cells_across first_cell_down first_cell_across own_cells_down
            own_cells_across kept_keys target_entropy rings arrivals ring_slots
            last_slot);
        assert_eq!(in_shader, on_host);
        assert_eq!(*span as usize, size_of::<Segment>());
    }
}

//! A dispatch's run-time values. One list gives both their WGSL structs and their bytes, so the two
//! cannot differ.

use std::ops::Range;

const HEADER_BYTES: usize = 16;
const VIEW_BYTES: usize = 32;

const VIEW: &str = "\
struct View {
    // Of batch, head, row and column, in elements.
    strides: vec4u,
    offset: u32,
}
";

const HEADER: &str = "    count: u32,
    // This dispatch takes the workgroups from `begin` up to `groups`. Others may take the rest.
    groups: u32,
    begin: u32,
    // The bits of +inf. A compiler with fast math, such as Metal's, takes every float to be finite,
    // and may fold away a test against this constant. It cannot if it does not know the value.
    infinity: u32,
";

/// Where a tensor lies in its binding.
#[derive(Clone, Copy, Debug, Default)]
pub struct View {
    pub strides: [u32; 4],
    pub offset: u32,
}

/// The members of a shader's `Params`: its views, then `first_group`, then its own words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ParamsLayout {
    views: Vec<&'static str>,
    /// Each with its WGSL type.
    words: Vec<(&'static str, &'static str)>,
}

/// The values of one segment.
#[derive(Clone, Debug, Default)]
pub struct Params {
    pub views: Vec<View>,
    /// The first of the dispatch's workgroups that works on this segment.
    pub first_group: u32,
    words: Vec<u32>,
}

impl Params {
    /// Returns its index in `views`.
    pub fn add_view(&mut self, layout: &mut ParamsLayout, name: &'static str, view: View) -> usize {
        layout.views.push(name);
        self.views.push(view);
        self.views.len() - 1
    }

    pub fn add_word(
        &mut self,
        layout: &mut ParamsLayout,
        name: &'static str,
        wgsl_type: &'static str,
        bits: u32,
    ) {
        layout.words.push((name, wgsl_type));
        self.words.push(bits);
    }
}

impl ParamsLayout {
    /// The size of a uniform binding with room for this many segments.
    pub fn job_bytes(&self, segments: usize) -> u64 {
        (HEADER_BYTES + segments * self.bytes()) as u64
    }

    /// In one uniform binding.
    pub fn segments_that_fit(&self, limits: &wgpu::Limits) -> usize {
        let room = limits.max_uniform_buffer_binding_size.min(1 << 16) as usize;
        (room.saturating_sub(HEADER_BYTES) / self.bytes()).max(1)
    }

    /// Appends a `Job` that takes these of its segments' workgroups.
    pub fn write_job(&self, segments: &[Params], groups: &Range<u32>, bytes: &mut Vec<u8>) {
        let header = [segments.len() as u32, groups.end, groups.start, f32::INFINITY.to_bits()];
        bytes.extend(bytemuck::bytes_of(&header));
        for Params { views, first_group, words } in segments {
            let end = bytes.len() + self.bytes();
            for View { strides, offset } in views {
                bytes.extend(bytemuck::bytes_of(&[*strides, [*offset, 0, 0, 0]]));
            }
            bytes.extend(bytemuck::bytes_of(first_group));
            bytes.extend(bytemuck::cast_slice(words));
            bytes.resize(end, 0);
        }
    }

    pub(super) fn declaration(&self, segments: usize) -> String {
        let views = self.views.iter().map(|&name| (name, "View"));
        let members = views.chain([("first_group", "u32")]).chain(self.words.iter().copied());
        let members: String =
            members.map(|(name, kind)| format!("    {name}: {kind},\n")).collect();
        format!(
            "{VIEW}struct Params {{\n{members}}}\n\
             struct Job {{\n{HEADER}    segments: array<Params, {segments}>,\n}}\n\
             @group(0) @binding(0) var<uniform> job: Job;\n"
        )
    }

    /// Every kernel has a view, which aligns the struct to 16 bytes.
    fn bytes(&self) -> usize {
        (VIEW_BYTES * self.views.len() + 4 * (1 + self.words.len())).next_multiple_of(16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use wgpu::naga::{TypeInner, front::wgsl};

    #[test]
    fn values_lie_where_wgsl_reads_them() {
        let (mut layout, mut params) = (ParamsLayout::default(), Params::default());
        params.add_word(&mut layout, "early", "u32", 7);
        params.add_view(&mut layout, "q", View { strides: [1, 2, 3, 4], offset: 5 });
        params.add_word(&mut layout, "late", "i32", 8);
        params.add_view(&mut layout, "k", View { strides: [9; 4], offset: 10 });
        let second = Params { first_group: 11, ..params.clone() };
        let mut bytes = Vec::new();
        layout.write_job(&[params, second], &(12..13), &mut bytes);

        let module = wgsl::parse_str(&layout.declaration(2)).unwrap();
        let of = |wanted: &str| {
            let mut types = module.types.iter().map(|(_, ty)| ty);
            match &types.find(|ty| ty.name.as_deref() == Some(wanted)).unwrap().inner {
                TypeInner::Struct { members, span } => (members.clone(), *span),
                _ => panic!("{wanted} is not a struct"),
            }
        };
        let offset = |ty, name| {
            of(ty).0.iter().find(|member| member.name.as_deref() == Some(name)).unwrap().offset
        };
        let word = |at: u32| bytemuck::pod_read_unaligned::<u32>(&bytes[at as usize..][..4]);
        let in_second = |name| offset("Job", "segments") + of("Params").1 + offset("Params", name);

        assert_eq!([bytes.len() as u64, layout.job_bytes(2)], [u64::from(of("Job").1); 2]);
        assert_eq!(["count", "begin", "groups"].map(|name| word(offset("Job", name))), [2, 12, 13]);
        assert_eq!(["early", "late", "first_group"].map(|name| word(in_second(name))), [7, 8, 11]);
        assert_eq!(word(in_second("q") + offset("View", "strides") + 12), 4);
        assert_eq!(word(in_second("k") + offset("View", "offset")), 10);
    }
}

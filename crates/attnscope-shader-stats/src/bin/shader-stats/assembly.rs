//! Finds the loops in RDNA3 assembly, and counts the instructions of each.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

/// What a subgroup issues in one trip, with every branch taken.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub matrix_products: u32,
    /// All other vector instructions.
    pub vector: u32,
    pub workgroup_memory: u32,
    /// Waits until no global load is outstanding.
    pub full_waits: u32,
}

impl Counts {
    fn add(&mut self, line: &str) {
        let opcode = line.split_whitespace().next().unwrap_or_default();
        if opcode.starts_with("v_wmma") {
            self.matrix_products += 1;
        } else if opcode.starts_with("v_") {
            self.vector += 1;
        } else if opcode.starts_with("ds_") {
            self.workgroup_memory += 1;
        } else if opcode == "s_waitcnt" && line.contains("vmcnt(0)") {
            self.full_waits += 1;
        }
    }
}

/// A whole shader, or one of its loops.
#[derive(Debug, Default)]
pub struct Body {
    /// Without the loops inside.
    pub own: Counts,
    pub loops: Vec<Body>,
}

impl Body {
    pub fn parse(assembly: &str) -> Self {
        let lines: Vec<_> = assembly.lines().collect();
        Self::of(&lines, 0..lines.len(), &mut loop_ends(&lines))
    }

    fn of(lines: &[&str], mut range: Range<usize>, ends: &mut BTreeMap<usize, usize>) -> Self {
        let mut body = Self::default();
        while let Some(at) = range.next() {
            match ends.remove(&at) {
                Some(end) => {
                    body.loops.push(Self::of(lines, at..end, ends));
                    range.start = end;
                }
                None => body.own.add(lines[at]),
            }
        }
        body
    }

    /// One of the counts, with one trip of each loop inside.
    pub fn total(&self, count: fn(Counts) -> u32) -> u32 {
        count(self.own) + self.loops.iter().map(|inner| inner.total(count)).sum::<u32>()
    }
}

/// For each label that starts a loop, the line after the last branch back to it.
fn loop_ends(lines: &[&str]) -> BTreeMap<usize, usize> {
    let (mut labels, mut ends) = (HashMap::new(), BTreeMap::new());
    for (at, line) in lines.iter().enumerate() {
        let mut words = line.split_whitespace();
        let first = words.next().unwrap_or_default();
        if let Some(label) = first.strip_suffix(':') {
            labels.insert(label, at);
        } else if (first == "s_branch" || first.starts_with("s_cbranch"))
            && let Some(&start) = words.next().and_then(|target| labels.get(target))
        {
            ends.insert(start, at + 1);
        }
    }
    ends
}

#[cfg(test)]
mod tests {
    use super::{Body, Counts};

    #[test]
    fn a_loop_runs_to_its_last_branch_back_and_leaves_out_the_loops_inside() {
        let shader = Body::parse(
            "s_waitcnt vmcnt(0)
             BB1:
             s_cbranch_scc1 BB3
             v_wmma_f32_16x16x16_f16 v[0:3], v[4:11], v[12:19], v[0:3]
             s_cbranch_scc0 BB1
             BB2:
             ds_load_b128 v[4:7], v20
             s_waitcnt vmcnt(1)
             s_cbranch_execnz BB2
             v_mul_f32_e32 v0, v1, v2
             s_waitcnt vmcnt(0) lgkmcnt(0)
             s_branch BB1
             BB3:
             v_mov_b32_e32 v0, 0",
        );
        let none = Counts::default();
        assert_eq!(shader.own, Counts { vector: 1, full_waits: 1, ..none });
        let [outer] = &shader.loops[..] else { panic!("{shader:?}") };
        assert_eq!(outer.own, Counts { matrix_products: 1, vector: 1, full_waits: 1, ..none });
        let [inner] = &outer.loops[..] else { panic!("{outer:?}") };
        assert_eq!(inner.own, Counts { workgroup_memory: 1, ..none });
    }
}

//! Evaluates a function for one query and a run of keys, an operation at a time.
//!
//! Each operation is a plain loop over blocks of 16 lanes, which the compiler turns into the vector
//! instructions of whatever calls it. That is why all of it is inlined.

use super::TABLES;
use super::graph::{
    Arguments, Binary, Graph, HIGHEST_WHOLE_REAL, Id, Kind, Node, Unary, floor_quotient,
    floor_remainder,
};
use bytemuck::{Pod, Zeroable};
use std::array::from_fn;
use std::ops::Range;

pub const LANES: usize = 16;

/// The bits of f32 or i32 values. True is all ones.
type Block = [u32; LANES];

/// A block that fills one cache line. One that lay across two would take twice as long to store.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line(Block);

/// A table's elements in row-major order, as the bits of f32 or i32 values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableWords {
    pub shape: Vec<usize>,
    pub words: Vec<u32>,
}

/// Those that no function reads are empty.
pub type Tables = [TableWords; TABLES];

/// The indices of a run of keys.
#[derive(Clone, Copy)]
pub enum KeyIndices<'a> {
    From(u64),
    Listed(&'a [u64]),
}

/// The arguments for one query and a run of keys.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// `b`, `h` and `i`.
    pub row: [i32; 3],
    pub keys: KeyIndices<'a>,
    pub len: usize,
    /// Padded to whole blocks. Empty for a mask function.
    pub scores: &'a [f32],
}

/// `exp`, `log` or `tanh` of a block.
pub trait Curves: Copy {
    fn of(self, curve: Unary, x: [f32; LANES]) -> [f32; LANES];
}

/// Those of the standard library.
#[derive(Clone, Copy)]
pub struct PlainCurves;

impl Curves for PlainCurves {
    fn of(self, curve: Unary, x: [f32; LANES]) -> [f32; LANES] {
        x.map(match curve {
            Unary::Exp => f32::exp,
            Unary::Log => f32::ln,
            _ => f32::tanh,
        })
    }
}

/// It keeps each node's values, and makes again only those whose arguments have changed.
pub struct Evaluator<'a> {
    graph: &'a Graph,
    tables: &'a Tables,
    steps: Vec<Id>,
    /// Those of them that depend on the query or the score, which is all that a next row needs.
    steps_of_next_query: Vec<Id>,
    /// Each node's among `blocks`. A node that is the same for all keys has one, and the score none.
    places: Vec<Range<usize>>,
    blocks: Vec<Line>,
    last_row: Option<[i32; 3]>,
    /// The first key and the length of the last run, if its keys were in order.
    last_keys: Option<(u64, usize)>,
}

impl<'a> Evaluator<'a> {
    /// For runs of up to `most_keys`.
    pub fn new(graph: &'a Graph, results: &[Id], tables: &'a Tables, most_keys: usize) -> Self {
        let (mut steps, mut places, mut end) =
            (graph.needed_for(results), vec![0..0; graph.nodes.len()], 0);
        // Operations read the scores where they lie.
        let is_score = |id: &Id| graph.nodes[*id] == Node::Argument(Arguments::SCORE);
        let score = steps.iter().copied().find(|id| is_score(id) && !results.contains(id));
        steps.retain(|&id| Some(id) != score);
        for &id in &steps {
            let varies = graph.sources[id].intersects(Arguments::KEY | Arguments::SCORE);
            let blocks =
                if varies || results.contains(&id) { most_keys.div_ceil(LANES) } else { 1 };
            places[id] = end..end + blocks;
            end += blocks;
        }
        let of_next_query = |id: &Id| graph.sources[*id].intersects(NEXT_QUERY);
        Self {
            graph,
            tables,
            steps_of_next_query: steps.iter().copied().filter(of_next_query).collect(),
            steps,
            places,
            blocks: vec![Line::zeroed(); end],
            last_row: None,
            last_keys: None,
        }
    }

    /// Of one of the results, for each key of the last run and then any padding.
    pub fn words(&self, result: Id) -> &[u32] {
        bytemuck::cast_slice(&self.blocks[self.places[result].clone()])
    }

    pub fn floats(&self, result: Id) -> &[f32] {
        bytemuck::cast_slice(self.words(result))
    }

    #[inline(always)]
    pub fn evaluate(&mut self, curves: impl Curves, run: &Run<'_>) {
        let changed = self.changes(run);
        let all: &mut [Block] = bytemuck::cast_slice_mut(&mut self.blocks);
        let scores = bytemuck::cast_slice(run.scores.as_chunks::<LANES>().0);
        let is_next_query = changed.is_some_and(|changed| NEXT_QUERY.contains(changed));
        for &id in if is_next_query { &self.steps_of_next_query } else { &self.steps } {
            let sources = self.graph.sources[id];
            if changed.is_some_and(|changed| !changed.intersects(sources)) {
                continue;
            }
            let (earlier, rest) = all.split_at_mut(self.places[id].start);
            let mut blocks = self.places[id].len();
            if sources.intersects(Arguments::KEY | Arguments::SCORE) {
                blocks = run.len.div_ceil(LANES);
            }
            let operands = Operands { earlier, places: &self.places, scores };
            step((self.graph, self.tables), id, &operands, curves, run, &mut rest[..blocks]);
        }
    }

    /// None for the first run, which must make the constants too.
    fn changes(&mut self, run: &Run<'_>) -> Option<Arguments> {
        let keys = match run.keys {
            KeyIndices::From(first) => Some((first, run.len)),
            KeyIndices::Listed(_) => None,
        };
        let last_keys = std::mem::replace(&mut self.last_keys, keys);
        let last_row = self.last_row.replace(run.row)?;
        let mut changed = Arguments::SCORE;
        changed.set(Arguments::KEY, keys.is_none() || keys != last_keys);
        for (axis, argument) in ROW_ARGUMENTS.into_iter().enumerate() {
            changed.set(argument, run.row[axis] != last_row[axis]);
        }
        Some(changed)
    }
}

const NEXT_QUERY: Arguments = Arguments::QUERY.union(Arguments::SCORE);
pub const ROW_ARGUMENTS: [Arguments; 3] = [Arguments::BATCH, Arguments::HEAD, Arguments::QUERY];

struct Operands<'a> {
    earlier: &'a [Block],
    places: &'a [Range<usize>],
    scores: &'a [Block],
}

/// An operand's blocks. One that has a single block repeats it.
#[derive(Clone, Copy)]
struct Operand<'a> {
    blocks: &'a [Block],
    stride: usize,
}

impl Operands<'_> {
    #[inline(always)]
    fn of(&self, id: Id) -> Operand<'_> {
        let blocks = match &self.earlier[self.places[id].clone()] {
            [] => self.scores,
            own => own,
        };
        Operand { blocks, stride: usize::from(blocks.len() > 1) }
    }
}

impl Operand<'_> {
    #[inline(always)]
    fn at(self, index: usize) -> Block {
        self.blocks[index * self.stride]
    }

    #[inline(always)]
    fn has(self, blocks: usize) -> bool {
        blocks.saturating_sub(1) * self.stride < self.blocks.len()
    }
}

/// Sets each lane of `$to` from the same lane of each operand, which it reads as `$type`.
macro_rules! each_lane {
    ($to:ident, $type:ty, |$($operand:ident),*| $value:expr) => {{
        assert!($($operand.has($to.len()))&&*);
        for (index, to) in $to.iter_mut().enumerate() {
            $(
                // SAFETY: it has as many blocks, as asserted. A check here would cost as much as the work.
                let block = unsafe { *$operand.blocks.get_unchecked(index * $operand.stride) };
                let $operand: [$type; LANES] = bytemuck::cast(block);
            )*
            let mut values = [0; LANES];
            for lane in 0..LANES {
                $(let $operand = $operand[lane];)*
                values[lane] = bytemuck::cast($value);
            }
            *to = values;
        }
    }};
}

#[inline(always)]
fn truth(holds: bool) -> u32 {
    u32::from(holds).wrapping_neg()
}

#[inline(always)]
fn step(
    (graph, tables): (&Graph, &Tables),
    id: Id,
    operands: &Operands<'_>,
    curves: impl Curves,
    run: &Run<'_>,
    to: &mut [Block],
) {
    match graph.nodes[id] {
        Node::Argument(argument) => read_argument(argument, run, to),
        Node::Constant(_, bits) => to.fill([bits; LANES]),
        Node::LastIndex { table, axis } => to.fill([tables[table].shape[axis] as u32 - 1; LANES]),
        Node::Read { table, place, .. } => {
            let (words, place) = (&tables[table].words[..], operands.of(place));
            let last = words.len() - 1;
            if !graph.sources[id].intersects(Arguments::KEY | Arguments::SCORE) {
                return to.fill([words[place.at(0)[0] as usize]; LANES]);
            }
            // It is never past the last, but saying so spares each lane its check.
            each_lane!(to, u32, |place| words[(place as usize).min(last)]);
        }
        Node::Unary(operation, x) => unary(operation, graph.kinds[x], operands.of(x), curves, to),
        Node::Binary(operation, a, b) => match graph.kinds[a] {
            Kind::Real => of_reals(operation, operands.of(a), operands.of(b), to),
            _ => of_integers(operation, operands.of(a), operands.of(b), graph.power_of_two(b), to),
        },
        Node::Select(holds, a, b) => {
            let (holds, a, b) = (operands.of(holds), operands.of(a), operands.of(b));
            each_lane!(to, u32, |holds, a, b| (a & holds) | (b & !holds));
        }
    }
}

#[inline(always)]
fn read_argument(argument: Arguments, run: &Run<'_>, to: &mut [Block]) {
    let words = to.as_flattened_mut();
    match (argument, run.keys) {
        (Arguments::SCORE, _) => {
            words.copy_from_slice(bytemuck::cast_slice(&run.scores[..words.len()]));
        }
        (Arguments::KEY, KeyIndices::From(first)) => {
            for (index, word) in words.iter_mut().enumerate() {
                *word = (first as u32).wrapping_add(index as u32);
            }
        }
        (Arguments::KEY, KeyIndices::Listed(keys)) => {
            words.iter_mut().zip(keys).for_each(|(word, &key)| *word = key as u32);
        }
        _ => {
            let axis = ROW_ARGUMENTS.iter().position(|&known| known == argument);
            words.fill(run.row[axis.expect("all that are left")].cast_unsigned());
        }
    }
}

#[inline(always)]
fn unary(operation: Unary, kind: Kind, x: Operand<'_>, curves: impl Curves, to: &mut [Block]) {
    match operation {
        Unary::Abs if kind == Kind::Int => each_lane!(to, i32, |x| x.wrapping_abs()),
        Unary::Abs => each_lane!(to, f32, |x| x.abs()),
        Unary::Sqrt => each_lane!(to, f32, |x| x.sqrt()),
        Unary::Floor => each_lane!(to, f32, |x| x.floor()),
        Unary::Not => each_lane!(to, u32, |x| !x),
        Unary::ToReal => each_lane!(to, i32, |x| x as f32),
        Unary::ToInt => each_lane!(to, f32, |x| whole_part(x)),
        Unary::Exp | Unary::Log | Unary::Tanh => {
            for (index, to) in to.iter_mut().enumerate() {
                let bits = x.at(index);
                *to = bytemuck::cast(curves.of(operation, from_fn(|at| f32::from_bits(bits[at]))));
            }
        }
    }
}

/// `as` would convert a lane at a time.
#[inline(always)]
fn whole_part(x: f32) -> i32 {
    let bounded = if x.is_nan() { 0.0 } else { x.clamp(i32::MIN as f32, HIGHEST_WHOLE_REAL) };
    // SAFETY: `bounded` is not NaN, and lies between two numbers that an i32 holds.
    unsafe { bounded.to_int_unchecked() }
}

#[inline(always)]
fn of_reals(operation: Binary, a: Operand<'_>, b: Operand<'_>, to: &mut [Block]) {
    match operation {
        Binary::Add => each_lane!(to, f32, |a, b| a + b),
        Binary::Sub => each_lane!(to, f32, |a, b| a - b),
        Binary::Mul => each_lane!(to, f32, |a, b| a * b),
        Binary::Div => each_lane!(to, f32, |a, b| a / b),
        Binary::Less => each_lane!(to, f32, |a, b| truth(a < b)),
        Binary::LessOrEqual => each_lane!(to, f32, |a, b| truth(a <= b)),
        Binary::Equal => each_lane!(to, f32, |a, b| truth(a == b)),
        _ => unreachable!("reals have no {operation:?}"),
    }
}

#[inline(always)]
fn of_integers(
    operation: Binary,
    a: Operand<'_>,
    b: Operand<'_>,
    shift: Option<u32>,
    to: &mut [Block],
) {
    match (operation, shift) {
        (Binary::Add, _) => each_lane!(to, i32, |a, b| a.wrapping_add(b)),
        (Binary::Sub, _) => each_lane!(to, i32, |a, b| a.wrapping_sub(b)),
        (Binary::Mul, _) => each_lane!(to, i32, |a, b| a.wrapping_mul(b)),
        (Binary::Div, Some(shift)) => each_lane!(to, i32, |a| a >> shift),
        (Binary::Rem, Some(shift)) => each_lane!(to, i32, |a| a & ((1 << shift) - 1)),
        (Binary::Div, None) => each_lane!(to, i32, |a, b| floor_quotient(a, b)),
        (Binary::Rem, None) => each_lane!(to, i32, |a, b| floor_remainder(a, b)),
        (Binary::Min, _) => each_lane!(to, i32, |a, b| a.min(b)),
        (Binary::Max, _) => each_lane!(to, i32, |a, b| a.max(b)),
        (Binary::Less, _) => each_lane!(to, i32, |a, b| truth(a < b)),
        (Binary::LessOrEqual, _) => each_lane!(to, i32, |a, b| truth(a <= b)),
        (Binary::Equal, _) => each_lane!(to, i32, |a, b| truth(a == b)),
        (Binary::And, _) => each_lane!(to, u32, |a, b| a & b),
        (Binary::Or, _) => each_lane!(to, u32, |a, b| a | b),
    }
}

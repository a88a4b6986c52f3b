//! Bounds a mask function over a whole box of pairs, with interval arithmetic on its integers.

use super::graph::{Arguments, Binary, Function, Kind, Node, Unary};
use super::lanes::Tables;
use std::ops::Range;

/// The least and the most that a node can be. False is 0, and true is 1.
#[derive(Clone, Copy, PartialEq)]
struct Bounds(i64, i64);

const ANY_INTEGER: Bounds = Bounds(i32::MIN as i64, i32::MAX as i64);
const EITHER: Bounds = Bounds(0, 1);

impl Bounds {
    fn around(values: impl IntoIterator<Item = i64>) -> Self {
        let widened = |Self(least, most), value: i64| Self(least.min(value), most.max(value));
        values.into_iter().fold(Self(i64::MAX, i64::MIN), widened)
    }

    /// Results that may wrap around may be anything.
    fn unless_wrapping(self) -> Self {
        if self.0 < ANY_INTEGER.0 || self.1 > ANY_INTEGER.1 { ANY_INTEGER } else { self }
    }

    fn truth(is_certain: bool, is_possible: bool) -> Self {
        Self(is_certain.into(), is_possible.into())
    }
}

/// The result for every pair, if the bounds show it to be the same. `indices` has the ranges of
/// `b`, `h`, `i` and `j`, none of them empty.
pub fn decide(function: &Function, tables: &Tables, indices: &[Range<usize>; 4]) -> Option<bool> {
    let graph = &function.graph;
    // Searching more of a table than this would cost more than halving the box.
    let most_searched = 4 * indices.iter().map(Range::len).max().unwrap_or(0);
    let mut bounds = vec![ANY_INTEGER; function.result + 1];
    for &id in function.steps.iter().filter(|&&id| graph.kinds[id] != Kind::Real) {
        let point = |value: i64| Bounds(value, value);
        bounds[id] = match graph.nodes[id] {
            Node::Argument(argument) => {
                let all = [Arguments::BATCH, Arguments::HEAD, Arguments::QUERY, Arguments::KEY];
                let axis = all.iter().position(|&known| known == argument).expect("an index");
                Bounds(indices[axis].start as i64, indices[axis].end as i64 - 1)
            }
            Node::Constant(_, bits) => point(bits.cast_signed().into()),
            Node::LastIndex { table, axis } => point(tables[table].shape[axis] as i64 - 1),
            Node::Read { table, place, .. } => {
                let read =
                    &tables[table].words[bounds[place].0 as usize..=bounds[place].1 as usize];
                match read.len() <= most_searched {
                    true => Bounds::around(read.iter().map(|word| word.cast_signed().into())),
                    false => ANY_INTEGER,
                }
            }
            Node::Unary(Unary::Not, x) => Bounds(1 - bounds[x].1, 1 - bounds[x].0),
            Node::Unary(Unary::Abs, x) => {
                let Bounds(least, most) = bounds[x];
                Bounds(least.max(-most).max(0), most.max(-least))
            }
            Node::Unary(..) => ANY_INTEGER,
            Node::Binary(_, a, _) if graph.kinds[a] == Kind::Real => EITHER,
            Node::Binary(operation, a, b) => binary(operation, bounds[a], bounds[b]),
            Node::Select(condition, a, b) => match bounds[condition] {
                EITHER => Bounds(bounds[a].0.min(bounds[b].0), bounds[a].1.max(bounds[b].1)),
                Bounds(holds, _) => bounds[if holds == 1 { a } else { b }],
            },
        }
        .unless_wrapping();
    }
    let result = bounds[function.result];
    (result != EITHER).then_some(result.0 == 1)
}

fn binary(operation: Binary, a: Bounds, b: Bounds) -> Bounds {
    let corners = [(a.0, b.0), (a.0, b.1), (a.1, b.0), (a.1, b.1)];
    match operation {
        Binary::Add => Bounds(a.0 + b.0, a.1 + b.1),
        Binary::Sub => Bounds(a.0 - b.1, a.1 - b.0),
        Binary::Mul => Bounds::around(corners.map(|(a, b)| a * b)),
        Binary::Div | Binary::Rem if b.0 <= 0 => ANY_INTEGER,
        Binary::Div => Bounds::around(corners.map(|(a, b)| a.div_euclid(b))),
        Binary::Rem if b.0 == b.1 && a.0.div_euclid(b.0) == a.1.div_euclid(b.0) => {
            Bounds(a.0.rem_euclid(b.0), a.1.rem_euclid(b.0))
        }
        Binary::Rem => Bounds(0, b.1 - 1),
        Binary::Min | Binary::And => Bounds(a.0.min(b.0), a.1.min(b.1)),
        Binary::Max | Binary::Or => Bounds(a.0.max(b.0), a.1.max(b.1)),
        Binary::Less => Bounds::truth(a.1 < b.0, a.0 < b.1),
        Binary::LessOrEqual => Bounds::truth(a.1 <= b.0, a.0 <= b.1),
        Binary::Equal => Bounds::truth(a == b && a.0 == a.1, a.0 <= b.1 && b.0 <= a.1),
    }
}

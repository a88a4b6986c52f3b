//! A score or mask function for one pair, with its reals in f64.

use super::Precision;
use crate::functions::graph::{
    Arguments, Binary, Function, HIGHEST_WHOLE_REAL, Id, Kind, Node, Unary,
};
use crate::functions::lanes::Tables;
use crate::spec::Request;

/// A function with its tables.
pub struct Evaluator<'a> {
    function: &'a Function,
    tables: Tables,
    steps: Vec<Id>,
}

impl<'a> Evaluator<'a> {
    /// `others` are the nodes that are wanted beside its result.
    pub fn new(request: &Request<'_>, function: &'a Function, others: &[Id]) -> Self {
        let steps = function.graph.needed_for(&[&[function.result], others].concat());
        Self { function, tables: request.tables_of(function), steps }
    }

    /// `indices` are `b`, `h`, `i` and `j`.
    pub fn holds(&self, indices: [i32; 4]) -> bool {
        self.result(0.0, indices) != 0.0
    }

    pub fn result(&self, score: f64, indices: [i32; 4]) -> f64 {
        self.values(score, indices, Precision::F64)[self.function.result]
    }

    /// Those of all the nodes that are wanted. An f64 holds every i32, and true is 1.
    pub fn values(&self, score: f64, [b, h, i, j]: [i32; 4], precision: Precision) -> Vec<f64> {
        let graph = &self.function.graph;
        let mut values = vec![0.0; graph.nodes.len()];
        for &id in &self.steps {
            let of_word = |bits: u32| match graph.kinds[id] {
                Kind::Real => f64::from(f32::from_bits(bits)),
                _ => f64::from(bits.cast_signed()),
            };
            values[id] = match graph.nodes[id] {
                Node::Argument(Arguments::SCORE) => score,
                Node::Argument(Arguments::BATCH) => b.into(),
                Node::Argument(Arguments::HEAD) => h.into(),
                Node::Argument(Arguments::QUERY) => i.into(),
                Node::Argument(_) => j.into(),
                Node::Constant(_, bits) => of_word(bits),
                Node::LastIndex { table, axis } => self.tables[table].shape[axis] as f64 - 1.0,
                Node::Read { table, place, .. } => {
                    of_word(self.tables[table].words[values[place] as usize])
                }
                Node::Unary(Unary::Abs, x) if graph.kinds[x] == Kind::Int => {
                    (values[x] as i32).wrapping_abs().into()
                }
                Node::Unary(operation, x) => unary(operation, values[x], precision),
                Node::Binary(operation, a, b) => match graph.kinds[id] {
                    Kind::Real => precision.working(of_reals(operation, values[a], values[b])),
                    Kind::Int => of_integers(operation, values[a] as i64, values[b] as i64).into(),
                    Kind::Bool => compare(operation, values[a], values[b]).into(),
                },
                Node::Select(condition, a, b) => {
                    values[if values[condition] != 0.0 { a } else { b }]
                }
            };
        }
        values
    }
}

fn unary(operation: Unary, x: f64, precision: Precision) -> f64 {
    match operation {
        Unary::Abs => x.abs(),
        Unary::Exp => precision.working(x.exp()),
        Unary::Log => precision.working(x.ln()),
        Unary::Tanh => precision.working(x.tanh()),
        Unary::Sqrt => precision.working(x.sqrt()),
        Unary::Floor => x.floor(),
        Unary::Not => 1.0 - x,
        Unary::ToReal => (x as f32).into(),
        Unary::ToInt => (x as i32).min(HIGHEST_WHOLE_REAL as i32).into(),
    }
}

fn of_reals(operation: Binary, a: f64, b: f64) -> f64 {
    match operation {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        _ => a / b,
    }
}

/// Exact in 64 bits, and then wrapped.
fn of_integers(operation: Binary, a: i64, b: i64) -> i32 {
    let quotient = || (a * b.signum()).div_euclid(b.abs());
    let exact = match operation {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div | Binary::Rem if b == 0 => 0,
        Binary::Div => quotient(),
        Binary::Rem => a - quotient() * b,
        Binary::Min => a.min(b),
        _ => a.max(b),
    };
    exact as i32
}

fn compare(operation: Binary, a: f64, b: f64) -> bool {
    match operation {
        Binary::Less => a < b,
        Binary::LessOrEqual => a <= b,
        Binary::Equal => a == b,
        Binary::And => a != 0.0 && b != 0.0,
        _ => a != 0.0 || b != 0.0,
    }
}

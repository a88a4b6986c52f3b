//! A score function's derivatives, as more nodes of its own graph.

use super::graph::{Arguments, Binary, Function, Graph, Id, Kind, Node, Unary};
use super::{MOST_FLOAT_READS, MOST_OPERATIONS};

#[derive(Clone, Debug, PartialEq)]
pub struct ScoreFunction {
    pub function: Function,
    /// The derivative by the score.
    pub slope: Id,
    pub float_reads: Vec<FloatRead>,
    /// Whether adding a number to every score adds it to every result.
    pub passes_shifts_on: bool,
}

/// One read of a float table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FloatRead {
    pub table: usize,
    /// Which element it reads.
    pub place: Id,
    /// The derivative by that element.
    pub slope: Id,
}

/// What a backward pass wants the logits' derivatives by.
#[derive(Clone, Copy, Debug)]
pub enum Leaf {
    Score,
    Read(FloatRead),
}

impl ScoreFunction {
    /// The derivative by a leaf, unless it is 1 everywhere, and the element that a read takes.
    pub fn nodes_of(&self, leaf: Option<Leaf>) -> [Option<Id>; 2] {
        let (slope, place) = match leaf {
            None => return [None; 2],
            Some(Leaf::Score) => (self.slope, None),
            Some(Leaf::Read(read)) => (read.slope, Some(read.place)),
        };
        let one = Node::Constant(Kind::Real, 1f32.to_bits());
        [(self.function.graph.nodes[slope] != one).then_some(slope), place]
    }

    pub fn new(mut function: Function) -> Self {
        let Function { graph, result, steps } = &mut function;
        let read = |&id: &Id| match graph.nodes[id] {
            Node::Read { table, kind: Kind::Real, place } => Some((id, table, place)),
            _ => None,
        };
        let reads = Vec::from_iter(steps.iter().filter_map(read));
        // Every call refuses such a function, and its derivatives could be huge.
        let is_refused = steps.len() > MOST_OPERATIONS || reads.len() > MOST_FLOAT_READS;
        let steps = if is_refused { &[] } else { &steps[..] };

        let score = graph.add(Node::Argument(Arguments::SCORE));
        let passes_shifts_on = passes_shifts_on(graph, steps, *result);
        let mut by = |leaf| derivative(graph, steps, leaf, *result);
        let slope = by(score);
        let of_read = |(id, table, place)| FloatRead { table, place, slope: by(id) };
        let float_reads = reads.into_iter().map(of_read).collect();
        Self { function, slope, float_reads, passes_shifts_on }
    }
}

fn passes_shifts_on(graph: &Graph, steps: &[Id], result: Id) -> bool {
    let mut passes = vec![false; graph.nodes.len()];
    let is_free = |id: Id| !graph.sources[id].contains(Arguments::SCORE);
    for &id in steps {
        passes[id] = match graph.nodes[id] {
            Node::Argument(argument) => argument == Arguments::SCORE,
            Node::Constant(kind, bits) => (kind, bits) == (Kind::Real, f32::NEG_INFINITY.to_bits()),
            Node::Binary(Binary::Add, a, b) => passes[a] && is_free(b) || is_free(a) && passes[b],
            Node::Binary(Binary::Sub, a, b) => passes[a] && is_free(b) && !passes[b],
            Node::Select(condition, a, b) => is_free(condition) && passes[a] && passes[b],
            _ => false,
        };
    }
    passes[result]
}

/// It goes forward from the leaf, so that `select` drops the derivative of what it does not choose.
fn derivative(graph: &mut Graph, steps: &[Id], leaf: Id, result: Id) -> Id {
    let (zero, one) = (graph.real(0.0), graph.real(1.0));
    let mut slopes = vec![zero; graph.nodes.len()];
    slopes[leaf] = one;
    let mut rules = Rules { graph, zero, one };
    for &id in steps.iter().filter(|&&id| id != leaf) {
        let node = rules.graph.nodes[id];
        let varies = node.operands().any(|operand| slopes[operand] != zero);
        if varies && rules.graph.kinds[id] == Kind::Real {
            slopes[id] = rules.slope_of(id, node, &slopes);
        }
    }
    slopes[result]
}

struct Rules<'a> {
    graph: &'a mut Graph,
    zero: Id,
    one: Id,
}

impl Rules<'_> {
    fn slope_of(&mut self, id: Id, node: Node, slopes: &[Id]) -> Id {
        let (zero, one) = (self.zero, self.one);
        match node {
            Node::Unary(operation, x) => {
                let factor = match operation {
                    Unary::Abs => {
                        let is_negative = self.graph.binary(Binary::Less, x, zero);
                        let is_positive = self.graph.binary(Binary::Less, zero, x);
                        let minus_one = self.graph.real(-1.0);
                        let unless_negative = self.graph.add(Node::Select(is_positive, one, zero));
                        self.graph.add(Node::Select(is_negative, minus_one, unless_negative))
                    }
                    Unary::Exp => id,
                    Unary::Log => self.graph.binary(Binary::Div, one, x),
                    Unary::Tanh => {
                        let square = self.graph.binary(Binary::Mul, id, id);
                        self.graph.binary(Binary::Sub, one, square)
                    }
                    Unary::Sqrt => {
                        let half = self.graph.real(0.5);
                        self.graph.binary(Binary::Div, half, id)
                    }
                    Unary::Floor | Unary::Not | Unary::ToReal | Unary::ToInt => return zero,
                };
                self.chain(slopes[x], factor)
            }
            Node::Binary(Binary::Mul, a, b) => {
                let [by_a, by_b] = [self.chain(slopes[a], b), self.chain(slopes[b], a)];
                self.sum(Binary::Add, by_a, by_b)
            }
            Node::Binary(Binary::Div, a, b) => {
                let by_b = self.chain(slopes[b], id);
                let above = self.sum(Binary::Sub, slopes[a], by_b);
                let inverse = self.graph.binary(Binary::Div, one, b);
                self.chain(above, inverse)
            }
            Node::Binary(operation, a, b) => self.sum(operation, slopes[a], slopes[b]),
            Node::Select(condition, a, b) if slopes[a] != slopes[b] => {
                self.graph.add(Node::Select(condition, slopes[a], slopes[b]))
            }
            Node::Select(_, a, _) => slopes[a],
            _ => zero,
        }
    }

    fn sum(&mut self, operation: Binary, a: Id, b: Id) -> Id {
        match (a == self.zero && operation == Binary::Add, b == self.zero) {
            (_, true) => a,
            (true, _) => b,
            _ => self.graph.binary(operation, a, b),
        }
    }

    /// A slope of 0 stays 0 under an infinite factor, as in the root of `max(x, 0)`.
    fn chain(&mut self, slope: Id, factor: Id) -> Id {
        if slope == self.zero || slope == self.one {
            return if slope == self.one { factor } else { slope };
        }
        let product = self.graph.binary(Binary::Mul, slope, factor);
        let is_flat = self.graph.binary(Binary::Equal, slope, self.zero);
        self.graph.add(Node::Select(is_flat, self.zero, product))
    }
}

//! An expression as a list of operations, each on the results of earlier ones.

use std::collections::{BTreeSet, HashMap};

/// A node's index in its graph.
pub type Id = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Real,
    Int,
    Bool,
}

bitflags::bitflags! {
    /// Some of a function's arguments.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Arguments: u8 {
        const SCORE = 1;
        const BATCH = 2;
        const HEAD = 4;
        const QUERY = 8;
        const KEY = 16;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Abs,
    Exp,
    Log,
    Tanh,
    Sqrt,
    Floor,
    Not,
    ToReal,
    ToInt,
}

/// Both operands have one kind. Only integers have the last three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Less,
    LessOrEqual,
    Equal,
    And,
    Or,
    Rem,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Argument(Arguments),
    /// The bits of an f32 or an i32.
    Constant(Kind, u32),
    /// The last index along an axis of a table.
    LastIndex {
        table: usize,
        axis: usize,
    },
    /// `place` counts the table's elements in row-major order, and lies among them.
    Read {
        table: usize,
        kind: Kind,
        place: Id,
    },
    Unary(Unary, Id),
    Binary(Binary, Id, Id),
    Select(Id, Id, Id),
}

impl Node {
    pub fn operands(self) -> impl Iterator<Item = Id> {
        let (operands, count) = match self {
            Self::Argument(_) | Self::Constant(..) | Self::LastIndex { .. } => ([0; 3], 0),
            Self::Read { place: a, .. } | Self::Unary(_, a) => ([a, 0, 0], 1),
            Self::Binary(_, a, b) => ([a, b, 0], 2),
            Self::Select(condition, a, b) => ([condition, a, b], 3),
        };
        operands.into_iter().take(count)
    }
}

/// How a function reads a table. A call checks its tensors against these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TableUse {
    pub table: usize,
    pub kind: Kind,
    pub rank: usize,
}

/// No node is in it twice.
#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub kinds: Vec<Kind>,
    /// The arguments that each node's value depends on.
    pub sources: Vec<Arguments>,
    pub table_uses: BTreeSet<TableUse>,
    known: HashMap<Node, Id>,
}

impl Graph {
    pub fn add(&mut self, node: Node) -> Id {
        if let Some(&id) = self.known.get(&node) {
            return id;
        }
        let kind = match node {
            Node::Argument(Arguments::SCORE) | Node::Unary(Unary::ToReal, _) => Kind::Real,
            Node::Argument(_) | Node::LastIndex { .. } | Node::Unary(Unary::ToInt, _) => Kind::Int,
            Node::Constant(kind, _) | Node::Read { kind, .. } => kind,
            Node::Binary(Binary::Less | Binary::LessOrEqual | Binary::Equal, ..) => Kind::Bool,
            Node::Unary(_, like) | Node::Binary(_, like, _) | Node::Select(_, like, _) => {
                self.kinds[like]
            }
        };
        let sources = match node {
            Node::Argument(argument) => argument,
            _ => node.operands().map(|operand| self.sources[operand]).collect(),
        };
        self.known.insert(node, self.nodes.len());
        self.nodes.push(node);
        self.kinds.push(kind);
        self.sources.push(sources);
        self.nodes.len() - 1
    }

    pub fn real(&mut self, value: f32) -> Id {
        self.add(Node::Constant(Kind::Real, value.to_bits()))
    }

    pub fn binary(&mut self, operation: Binary, a: Id, b: Id) -> Id {
        self.add(Node::Binary(operation, a, b))
    }

    /// The exponent of an integer constant that is a power of two. Dividing by it is a shift.
    pub fn power_of_two(&self, id: Id) -> Option<u32> {
        let Node::Constant(Kind::Int, bits) = self.nodes[id] else { return None };
        (bits.is_power_of_two() && bits.cast_signed() > 0).then(|| bits.ilog2())
    }

    /// The nodes that these results are made from, in the order in which to compute them.
    pub fn needed_for(&self, results: &[Id]) -> Vec<Id> {
        let mut is_needed = vec![false; self.nodes.len()];
        results.iter().for_each(|&result| is_needed[result] = true);
        for id in (0..self.nodes.len()).rev() {
            if is_needed[id] {
                self.nodes[id].operands().for_each(|operand| is_needed[operand] = true);
            }
        }
        (0..self.nodes.len()).filter(|&id| is_needed[id]).collect()
    }
}

/// A graph, and the node that is its result.
#[derive(Clone)]
pub struct Function {
    pub graph: Graph,
    pub result: Id,
    /// The nodes that the result needs.
    pub steps: Vec<Id>,
}

impl Function {
    pub fn new(graph: Graph, result: Id) -> Self {
        Self { steps: graph.needed_for(&[result]), graph, result }
    }

    pub fn depends_on(&self, argument: Arguments) -> bool {
        self.graph.sources[self.result].intersects(argument)
    }

    pub fn reads_tables(&self) -> bool {
        !self.graph.table_uses.is_empty()
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        (self.result, &self.graph.nodes) == (other.result, &other.graph.nodes)
    }
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.steps.iter().map(|&id| (id, self.graph.nodes[id]))).finish()
    }
}

/// The highest f32 that an i32 holds. A cast to an integer stops there.
pub const HIGHEST_WHOLE_REAL: f32 = 2_147_483_520.0;

/// Rounds down, as Python's `//` does. Dividing by 0 gives 0.
#[inline(always)]
pub fn floor_quotient(a: i32, b: i32) -> i32 {
    if b == 0 {
        return 0;
    }
    let (quotient, rest) = (a.wrapping_div(b), a.wrapping_rem(b));
    quotient - i32::from(rest != 0 && (rest ^ b) < 0)
}

/// It has the sign of `b`, as Python's `%` has. Dividing by 0 gives 0.
#[inline(always)]
pub fn floor_remainder(a: i32, b: i32) -> i32 {
    if b == 0 { 0 } else { a.wrapping_sub(floor_quotient(a, b).wrapping_mul(b)) }
}

//! The symbols that a user's closure works on. Each operation on them adds a node to a graph.

use super::ScoreFunction;
use super::graph::{Arguments, Binary, Function, Graph, Id, Kind, Node, TableUse, Unary};
use std::cell::RefCell;
use std::marker::PhantomData;
use std::{fmt, ops};

/// A value in a score or mask function: a [`Real`], an [`Int`] or a [`Bool`].
#[derive(Clone, Copy)]
#[must_use]
pub struct Symbol<'a, T> {
    graph: &'a RefCell<Graph>,
    id: Id,
    /// Invariant in `'a`, so that the symbols of two functions cannot meet.
    kind: PhantomData<fn(&'a T) -> &'a T>,
}

/// An f32. It has `+ - * /` with another or with a number.
pub type Real<'a> = Symbol<'a, f32>;
/// An i32. It has `+ - * / %` with another or with a number. They wrap around, and `/` and `%`
/// round down as Python's `//` and `%` do. Dividing by 0 gives 0.
pub type Int<'a> = Symbol<'a, i32>;
/// The result of a comparison. It has `&`, `|` and `!`.
pub type Bool<'a> = Symbol<'a, bool>;

/// A symbol of type `T`, or a plain number that stands in for one.
pub trait Value<'a, T>: Copy {
    /// As a symbol of the function that `other` belongs to. This is how to make a constant.
    fn beside<U>(self, other: Symbol<'a, U>) -> Symbol<'a, T>;
}

impl<'a, T: Copy> Value<'a, T> for Symbol<'a, T> {
    fn beside<U>(self, _: Symbol<'a, U>) -> Self {
        self
    }
}

impl<'a> Value<'a, f32> for f32 {
    fn beside<U>(self, other: Symbol<'a, U>) -> Real<'a> {
        other.then(Node::Constant(Kind::Real, self.to_bits()))
    }
}

impl<'a> Value<'a, i32> for i32 {
    fn beside<U>(self, other: Symbol<'a, U>) -> Int<'a> {
        other.then(Node::Constant(Kind::Int, self.cast_unsigned()))
    }
}

impl<'a, T> Symbol<'a, T> {
    fn new(graph: &'a RefCell<Graph>, node: Node) -> Self {
        Self { graph, id: graph.borrow_mut().add(node), kind: PhantomData }
    }

    fn then<U>(&self, node: Node) -> Symbol<'a, U> {
        Symbol::new(self.graph, node)
    }

    fn unary<U>(&self, operation: Unary) -> Symbol<'a, U> {
        self.then(Node::Unary(operation, self.id))
    }

    fn binary<U>(&self, operation: Binary, other: Self) -> Symbol<'a, U> {
        self.then(Node::Binary(operation, self.id, other.id))
    }
}

impl<T> fmt::Debug for Symbol<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Symbol").field(&self.graph.borrow().nodes[self.id]).finish()
    }
}

macro_rules! numbers {
    ($type:ty: $($trait:ident $method:ident),*) => {
        impl<'a> Symbol<'a, $type> {
            /// `==`
            pub fn eq(self, other: impl Value<'a, $type>) -> Bool<'a> {
                self.binary(Binary::Equal, other.beside(self))
            }

            /// `!=`
            pub fn ne(self, other: impl Value<'a, $type>) -> Bool<'a> {
                !self.eq(other)
            }

            /// `<`
            pub fn lt(self, other: impl Value<'a, $type>) -> Bool<'a> {
                self.binary(Binary::Less, other.beside(self))
            }

            /// `<=`
            pub fn le(self, other: impl Value<'a, $type>) -> Bool<'a> {
                self.binary(Binary::LessOrEqual, other.beside(self))
            }

            /// `>`
            pub fn gt(self, other: impl Value<'a, $type>) -> Bool<'a> {
                other.beside(self).lt(self)
            }

            /// `>=`
            pub fn ge(self, other: impl Value<'a, $type>) -> Bool<'a> {
                other.beside(self).le(self)
            }

            /// Without its sign.
            pub fn abs(self) -> Self {
                self.unary(Unary::Abs)
            }
        }

        impl ops::Neg for Symbol<'_, $type> {
            type Output = Self;

            fn neg(self) -> Self {
                self * <$type>::from(-1i8)
            }
        }

        $(
            impl<'a, V: Value<'a, $type>> ops::$trait<V> for Symbol<'a, $type> {
                type Output = Self;

                fn $method(self, other: V) -> Self {
                    self.binary(Binary::$trait, other.beside(self))
                }
            }

            impl<'a> ops::$trait<Symbol<'a, $type>> for $type {
                type Output = Symbol<'a, $type>;

                fn $method(self, other: Self::Output) -> Self::Output {
                    self.beside(other).binary(Binary::$trait, other)
                }
            }
        )*
    };
}

numbers!(f32: Add add, Sub sub, Mul mul, Div div);
numbers!(i32: Add add, Sub sub, Mul mul, Div div, Rem rem);

impl<'a> Real<'a> {
    /// The smaller of two, or NaN if either is.
    pub fn min(self, other: impl Value<'a, f32>) -> Self {
        (self.le(other) | self.ne(self)).select(self, other)
    }

    /// The larger of two, or NaN if either is.
    pub fn max(self, other: impl Value<'a, f32>) -> Self {
        (self.ge(other) | self.ne(self)).select(self, other)
    }

    /// `e` to this power.
    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }

    /// The natural logarithm.
    pub fn log(self) -> Self {
        self.unary(Unary::Log)
    }

    /// The hyperbolic tangent.
    pub fn tanh(self) -> Self {
        self.unary(Unary::Tanh)
    }

    /// The square root.
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// The largest whole number that is no larger.
    pub fn floor(self) -> Self {
        self.unary(Unary::Floor)
    }

    /// Rounds towards 0, and stops at the ends of an i32. NaN gives 0.
    pub fn to_int(self) -> Int<'a> {
        self.unary(Unary::ToInt)
    }
}

impl<'a> Int<'a> {
    /// The smaller of two.
    pub fn min(self, other: impl Value<'a, i32>) -> Self {
        self.binary(Binary::Min, other.beside(self))
    }

    /// The larger of two.
    pub fn max(self, other: impl Value<'a, i32>) -> Self {
        self.binary(Binary::Max, other.beside(self))
    }

    /// The nearest f32.
    pub fn to_real(self) -> Real<'a> {
        self.unary(Unary::ToReal)
    }
}

impl<'a> Bool<'a> {
    /// `if_true` where this holds, and `if_false` elsewhere, as `torch.where` gives. The value that
    /// is not chosen has no effect on the result or its gradient, even if it is NaN.
    pub fn select<T>(
        self,
        if_true: impl Value<'a, T>,
        if_false: impl Value<'a, T>,
    ) -> Symbol<'a, T> {
        self.then(Node::Select(self.id, if_true.beside(self).id, if_false.beside(self).id))
    }

    /// 1 or 0.
    pub fn to_int(self) -> Int<'a> {
        self.select(1, 0)
    }

    /// 1 or 0.
    pub fn to_real(self) -> Real<'a> {
        self.select(1.0, 0.0)
    }
}

impl ops::BitAnd for Bool<'_> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.binary(Binary::And, other)
    }
}

impl ops::BitOr for Bool<'_> {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.binary(Binary::Or, other)
    }
}

impl ops::Not for Bool<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

/// Stands for one of a call's tensors [`table_0`](crate::Inputs::table_0()) to `table_3`, which a
/// function reads at computed indices. Changing a table's values or its size compiles nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table<T> {
    number: usize,
    kind: Kind,
    element: PhantomData<T>,
}

impl Table<f32> {
    /// The table of this number, in any float type.
    pub const fn floats(number: usize) -> Self {
        Self { number, kind: Kind::Real, element: PhantomData }
    }
}

impl Table<i32> {
    /// The table of this number, in i32 or bool.
    pub const fn integers(number: usize) -> Self {
        Self { number, kind: Kind::Int, element: PhantomData }
    }
}

impl<T> Table<T> {
    /// Its element at one index for each of its 1 to 4 axes. An index outside the table is clamped
    /// to it.
    pub fn at<'a, const RANK: usize>(&self, indices: [Int<'a>; RANK]) -> Symbol<'a, T> {
        const { assert!(RANK > 0 && RANK <= super::TABLE_RANK, "a table has 1 to 4 axes") };
        let (table, kind, first) = (self.number, self.kind, indices[0]);
        first.graph.borrow_mut().table_uses.insert(TableUse { table, kind, rank: RANK });
        let last = |axis| -> Int<'a> { first.then(Node::LastIndex { table, axis }) };
        let clamped = |axis: usize| indices[axis].max(0).min(last(axis));
        let place =
            (1..RANK).fold(clamped(0), |outer, axis| outer * (last(axis) + 1) + clamped(axis));
        first.then(Node::Read { table, kind, place: place.id })
    }
}

fn indices(graph: &RefCell<Graph>) -> [Int<'_>; 4] {
    [Arguments::BATCH, Arguments::HEAD, Arguments::QUERY, Arguments::KEY]
        .map(|argument| Symbol::new(graph, Node::Argument(argument)))
}

pub fn trace_mask(
    closure: impl for<'a> FnOnce(Int<'a>, Int<'a>, Int<'a>, Int<'a>) -> Bool<'a>,
) -> Function {
    let graph = RefCell::default();
    let [b, h, i, j] = indices(&graph);
    let result = closure(b, h, i, j).id;
    Function::new(graph.take(), result)
}

pub fn trace_score(
    closure: impl for<'a> FnOnce(Real<'a>, Int<'a>, Int<'a>, Int<'a>, Int<'a>) -> Real<'a>,
) -> ScoreFunction {
    let graph = RefCell::default();
    let [b, h, i, j] = indices(&graph);
    let result = closure(Symbol::new(&graph, Node::Argument(Arguments::SCORE)), b, h, i, j).id;
    ScoreFunction::new(Function::new(graph.take(), result))
}

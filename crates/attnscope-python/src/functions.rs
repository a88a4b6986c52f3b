//! Replays on the library's symbols what a Python function did to those of `functions.py`, which has
//! checked their types.

use attnscope::functions::{self as ready_made, Bool, Int, Real, Table, Value};

/// An operation, the earlier steps that it works on, and its numbers.
pub type Step = (String, Vec<usize>, Vec<f64>);

#[derive(Clone, Copy)]
enum Any<'a> {
    R(Real<'a>),
    I(Int<'a>),
    B(Bool<'a>),
}

use Any::{B, I, R};

pub fn score<'a>(steps: &[Step], score: Real<'a>, indices: [Int<'a>; 4]) -> Real<'a> {
    let R(result) = replay(steps, Some(score), indices) else { panic!("a score is a real") };
    result
}

pub fn mask<'a>(steps: &[Step], indices: [Int<'a>; 4]) -> Bool<'a> {
    let B(result) = replay(steps, None, indices) else { panic!("a mask is a bool") };
    result
}

fn replay<'a>(steps: &[Step], score: Option<Real<'a>>, indices: [Int<'a>; 4]) -> Any<'a> {
    let mut values: Vec<Any<'a>> = Vec::new();
    for (operation, operands, numbers) in steps {
        let operands = Vec::from_iter(operands.iter().map(|&step| values[step]));
        values.push(match (operation.as_str(), &numbers[..]) {
            ("score", []) => R(score.expect("only a score function has a score")),
            ("index", &[axis]) => I(indices[axis as usize]),
            ("real", &[x]) => R((x as f32).beside(indices[0])),
            ("int", &[x]) => I((x as i32).beside(indices[0])),
            ("read_real", &[table]) => R(read(Table::floats(table as usize), &operands)),
            ("read_int", &[table]) => I(read(Table::integers(table as usize), &operands)),
            (_, []) => apply(operation, &operands),
            _ => ready_made(operation, &operands, numbers),
        });
    }
    values.pop().expect("there is a step")
}

fn read<'a, T>(table: Table<T>, indices: &[Any<'a>]) -> ready_made::Symbol<'a, T> {
    match *indices {
        [I(a)] => table.at([a]),
        [I(a), I(b)] => table.at([a, b]),
        [I(a), I(b), I(c)] => table.at([a, b, c]),
        [I(a), I(b), I(c), I(d)] => table.at([a, b, c, d]),
        _ => panic!("a table takes 1 to 4 integers"),
    }
}

fn apply<'a>(operation: &str, operands: &[Any<'a>]) -> Any<'a> {
    macro_rules! on_numbers {
        ($($kind:ident),*) => {
            match (operation, operands) {
                $(
                    ("add", &[$kind(a), $kind(b)]) => return $kind(a + b),
                    ("sub", &[$kind(a), $kind(b)]) => return $kind(a - b),
                    ("mul", &[$kind(a), $kind(b)]) => return $kind(a * b),
                    ("div", &[$kind(a), $kind(b)]) => return $kind(a / b),
                    ("min", &[$kind(a), $kind(b)]) => return $kind(a.min(b)),
                    ("max", &[$kind(a), $kind(b)]) => return $kind(a.max(b)),
                    ("eq", &[$kind(a), $kind(b)]) => return B(a.eq(b)),
                    ("lt", &[$kind(a), $kind(b)]) => return B(a.lt(b)),
                    ("le", &[$kind(a), $kind(b)]) => return B(a.le(b)),
                    ("abs", &[$kind(a)]) => return $kind(a.abs()),
                    ("where", &[B(holds), $kind(a), $kind(b)]) => return $kind(holds.select(a, b)),
                )*
                _ => {}
            }
        };
    }
    on_numbers!(R, I);
    match (operation, operands) {
        ("rem", &[I(a), I(b)]) => I(a % b),
        ("exp", &[R(a)]) => R(a.exp()),
        ("log", &[R(a)]) => R(a.log()),
        ("tanh", &[R(a)]) => R(a.tanh()),
        ("sqrt", &[R(a)]) => R(a.sqrt()),
        ("floor", &[R(a)]) => R(a.floor()),
        ("to_int", &[R(a)]) => I(a.to_int()),
        ("to_int", &[B(a)]) => I(a.to_int()),
        ("to_real", &[I(a)]) => R(a.to_real()),
        ("to_real", &[B(a)]) => R(a.to_real()),
        ("and", &[B(a), B(b)]) => B(a & b),
        ("or", &[B(a), B(b)]) => B(a | b),
        ("not", &[B(a)]) => B(!a),
        ("prefix_lm", &[I(prefix), I(i), I(j)]) => B(ready_made::prefix_lm(prefix, i, j)),
        _ => panic!("no operation `{operation}` takes these"),
    }
}

fn ready_made<'a>(name: &str, operands: &[Any<'a>], numbers: &[f64]) -> Any<'a> {
    let &[I(i), I(j)] = operands else { panic!("`{name}` takes a query and a key") };
    match (name, &Vec::from_iter(numbers.iter().map(|&x| x as i32))[..]) {
        ("chunks", &[size]) => B(ready_made::chunks(size, i, j)),
        ("neighbourhood_2d", &[height, width, rows, columns]) => {
            B(ready_made::neighbourhood_2d([height, width], [rows, columns], i, j))
        }
        ("t5_bucket", &[buckets, farthest, is_bidirectional]) => {
            I(ready_made::t5_bucket(buckets, farthest, is_bidirectional != 0, i, j))
        }
        ("swin_relative_position", &[height, width]) => {
            I(ready_made::swin_relative_position([height, width], i, j))
        }
        _ => panic!("no function `{name}` takes these"),
    }
}

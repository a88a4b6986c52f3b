//! Writes a score or mask function as WGSL. Only numbers and fixed names enter the text.
//!
//! Whatever is the same for all of a row's keys is computed once, into a struct of *terms*.

use crate::functions::graph::{Arguments, Binary, Graph, Id, Kind, Node, Unary};
use crate::functions::{Function, Leaf, ScoreFunction, TABLE_NAMES};
use crate::spec::HIDING_GAP;

/// Declares `MaskTerms`, `mask_terms(indices)` and `mask_function(terms, j)`.
pub fn of_mask(function: &Function) -> String {
    of_condition(function, ["MaskTerms", "mask_terms", "mask_function"])
}

/// Declares `BiasTerms`, `bias_terms(indices)` and `counts_bias(terms, j)`.
pub fn of_counted_bias(score: &ScoreFunction) -> String {
    of_condition(&score.counts_bias(HIDING_GAP), ["BiasTerms", "bias_terms", "counts_bias"])
}

fn of_condition(function: &Function, [terms_type, maker, name]: [&str; 3]) -> String {
    let (terms, body) = parts(&function.graph, &[function.result], [terms_type, maker]);
    let signature = format!("fn {name}(terms: {terms_type}, j: vec4i) -> vec4<bool>");
    format!("{terms}{signature} {{\n{body}    return n{};\n}}\n", function.result)
}

/// Declares `ScoreTerms`, `score_terms(indices)` and `score_function(terms, score, j)`, whose result
/// has the derivative by `leaf`.
pub fn of_score(score: &ScoreFunction, leaf: Option<Leaf>) -> String {
    let (value, [slope, place]) = (score.function.result, score.nodes_of(leaf));
    let results = Vec::from_iter([Some(value), slope, place].into_iter().flatten());
    let (terms, body) = parts(&score.function.graph, &results, ["ScoreTerms", "score_terms"]);
    let slope = slope.map_or("vec4f(1.0)".into(), |id| format!("n{id}"));
    let place = place.map_or("vec4u(0u)".into(), |id| format!("vec4u(n{id})"));
    let signature = "fn score_function(terms: ScoreTerms, score: vec4f, j: vec4i) -> Scored";
    format!("{terms}{signature} {{\n{body}    return Scored(n{value}, {slope}, {place});\n}}\n")
}

/// The struct of terms with the function that makes it, and the lines that go on from there.
fn parts(graph: &Graph, results: &[Id], [name, maker]: [&str; 2]) -> (String, String) {
    let varies = |id: Id| graph.sources[id].intersects(Arguments::KEY | Arguments::SCORE);
    let is_leaf = |id: Id| matches!(graph.nodes[id], Node::Constant(..) | Node::LastIndex { .. });
    let varying = graph.needed_for(results).into_iter().filter(|&id| varies(id));
    let used = varying.flat_map(|id| graph.nodes[id].operands().chain([id]));
    let mut used = Vec::from_iter(used.chain(results.iter().copied()));
    used.sort_unstable();
    used.dedup();
    let terms = Vec::from_iter(used.iter().copied().filter(|&id| !varies(id) && !is_leaf(id)));

    let line = |id: Id| format!("    let n{id} = {};\n", expression(graph, id));
    let of_term = |id: Id| format!("    let n{id} = vec4(terms.n{id});\n");
    let body = used.iter().map(|&id| if terms.contains(&id) { of_term(id) } else { line(id) });
    let member = |&id: &Id| format!("    n{id}: {},\n", scalar(graph.kinds[id]));
    let members: String = terms.iter().map(member).collect();
    let lines: String = graph.needed_for(&terms).into_iter().map(line).collect();
    let values: String = terms.iter().map(|id| format!("n{id}.x, ")).collect();
    let declarations = format!(
        "struct {name} {{\n{members}    never_empty: u32,\n}}\n\
         fn {maker}(indices: vec3i) -> {name} {{\n{lines}    return {name}({values}0u);\n}}\n"
    );
    (declarations, body.collect())
}

fn scalar(kind: Kind) -> &'static str {
    match kind {
        Kind::Real => "f32",
        Kind::Int => "i32",
        Kind::Bool => "bool",
    }
}

fn expression(graph: &Graph, id: Id) -> String {
    match graph.nodes[id] {
        Node::Argument(Arguments::SCORE) => "score".into(),
        Node::Argument(Arguments::BATCH) => "indices.xxxx".into(),
        Node::Argument(Arguments::HEAD) => "indices.yyyy".into(),
        Node::Argument(Arguments::QUERY) => "indices.zzzz".into(),
        Node::Argument(_) => "j".into(),
        Node::Constant(Kind::Real, bits) if f32::from_bits(bits).is_finite() => {
            format!("vec4f({:e}f)", f32::from_bits(bits))
        }
        Node::Constant(Kind::Real, bits) => {
            format!("bitcast<vec4f>(vec4u(job.infinity | {bits}u))")
        }
        Node::Constant(_, bits) => format!("vec4i({})", bits.cast_signed()),
        Node::LastIndex { table, axis } => {
            format!("vec4i(i32(params.{}.strides[{axis}]))", TABLE_NAMES[table])
        }
        Node::Read { table, kind, place } => {
            let at = format!("params.{}.offset + vec4u(n{place})", TABLE_NAMES[table]);
            format!("bitcast<vec4<{}>>(packed_inputs_gather({at}))", scalar(kind))
        }
        Node::Unary(operation, x) => {
            let function = match operation {
                Unary::Abs => "abs",
                Unary::Exp => "real_exp",
                Unary::Log => "real_log",
                Unary::Tanh => "real_tanh",
                Unary::Sqrt => "real_sqrt",
                Unary::Floor => "floor",
                Unary::Not => "!",
                Unary::ToReal => "vec4f",
                Unary::ToInt => "whole_part",
            };
            format!("{function}(n{x})")
        }
        Node::Binary(operation, a, b) => binary(graph, operation, a, b),
        Node::Select(condition, a, b) => format!("select(n{b}, n{a}, n{condition})"),
    }
}

fn binary(graph: &Graph, operation: Binary, a: Id, b: Id) -> String {
    let (infix, call) = (|sign| format!("n{a} {sign} n{b}"), |name| format!("{name}(n{a}, n{b})"));
    let is_real = graph.kinds[a] == Kind::Real;
    match (operation, graph.power_of_two(b)) {
        (Binary::Add, _) => infix("+"),
        (Binary::Sub, _) => infix("-"),
        (Binary::Mul, _) => infix("*"),
        (Binary::Div, _) if is_real => infix("/"),
        (Binary::Div, Some(shift)) => format!("n{a} >> vec4u({shift}u)"),
        (Binary::Rem, Some(_)) => format!("n{a} & (n{b} - 1)"),
        (Binary::Div, None) => call("floor_quotient"),
        (Binary::Rem, None) => call("floor_remainder"),
        (Binary::Min, _) => call("min"),
        (Binary::Max, _) => call("max"),
        (Binary::Less, _) => infix("<"),
        (Binary::LessOrEqual, _) => infix("<="),
        // A compiler may take a number to equal itself.
        (Binary::Equal, _) if is_real && a == b => format!("!is_nan(n{a})"),
        (Binary::Equal, _) => infix("=="),
        (Binary::And, _) => infix("&"),
        (Binary::Or, _) => infix("|"),
    }
}

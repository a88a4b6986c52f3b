//! What a score function does to a key whatever its score, as mask functions. The passes that look
//! at masks ahead of the kernels need that, since they have no scores.

use super::ScoreFunction;
use super::graph::{Arguments, Binary, Function, Graph, Id, Kind, Node, Unary};

/// The scores at which a function is tried as a finite mask.
const TRIED_SCORES: [f32; 3] = [-8.0, 0.0, 8.0];

impl ScoreFunction {
    /// Whether a key's bias counts towards its row's largest. It does not where the function acts as a
    /// mask, finite or not, or that key would hide the ones that have the weight. A key that is wrongly
    /// left out changes no weight, so trying a few scores is enough.
    pub fn counts_bias(&self, hiding_gap: f32) -> Function {
        let mut graph = self.function.graph.clone();
        let floor = graph.real(-hiding_gap);
        let are_low = TRIED_SCORES.map(|score| {
            let result = with_score(&mut graph, &self.function, score);
            graph.binary(Binary::LessOrEqual, result, floor)
        });
        let all_low = are_low.into_iter().reduce(|a, b| graph.binary(Binary::And, a, b));
        let result = graph.add(Node::Unary(Unary::Not, all_low.expect("there are scores")));
        Function::new(graph, result)
    }

    /// False only where the expression shows that every score gives -inf.
    pub fn may_show(&self) -> Function {
        let Function { graph: given, result, steps } = &self.function;
        let mut graph = given.clone();
        let [low, zero, high] = [f32::NEG_INFINITY, 0.0, f32::INFINITY].map(|x| graph.real(x));
        let never = graph.binary(Binary::Less, zero, zero);
        // For each node, when it is sure to be -inf or true, and when a Bool is sure to be false.
        let (mut sure, mut ruled_out) =
            (vec![never; given.nodes.len()], vec![never; given.nodes.len()]);
        let is_free = |id: Id| !given.sources[id].contains(Arguments::SCORE);
        for &id in steps {
            let mut of = |operation, a, b| graph.binary(operation, a, b);
            (sure[id], ruled_out[id]) = match (given.kinds[id], given.nodes[id]) {
                (Kind::Bool, _) if is_free(id) => (id, graph.add(Node::Unary(Unary::Not, id))),
                (Kind::Bool, Node::Unary(Unary::Not, x)) => (ruled_out[x], sure[x]),
                (Kind::Bool, Node::Binary(Binary::And, a, b)) => {
                    (of(Binary::And, sure[a], sure[b]), of(Binary::Or, ruled_out[a], ruled_out[b]))
                }
                (Kind::Bool, Node::Binary(Binary::Or, a, b)) => {
                    (of(Binary::Or, sure[a], sure[b]), of(Binary::And, ruled_out[a], ruled_out[b]))
                }
                (Kind::Real, _) if is_free(id) => (of(Binary::Equal, id, low), never),
                (Kind::Real, Node::Binary(Binary::Add, a, b)) => {
                    (of(Binary::Or, sure[a], sure[b]), never)
                }
                (Kind::Real, Node::Binary(Binary::Sub, a, b)) => {
                    let takes_infinity =
                        if is_free(b) { of(Binary::Equal, b, high) } else { never };
                    (of(Binary::Or, sure[a], takes_infinity), never)
                }
                (Kind::Real, Node::Binary(Binary::Mul | Binary::Div, a, b)) if is_free(b) => {
                    let is_positive = of(Binary::Less, zero, b);
                    (of(Binary::And, sure[a], is_positive), never)
                }
                (Kind::Real, Node::Select(holds, a, b)) => {
                    let first_is_hidden = of(Binary::Or, sure[a], ruled_out[holds]);
                    let second_is_hidden = of(Binary::Or, sure[b], sure[holds]);
                    (of(Binary::And, first_is_hidden, second_is_hidden), never)
                }
                _ => continue,
            };
        }
        let result = graph.add(Node::Unary(Unary::Not, sure[*result]));
        Function::new(graph, result)
    }
}

/// Adds the function's result for one score to a copy of its graph.
fn with_score(graph: &mut Graph, function: &Function, score: f32) -> Id {
    let mut copies = vec![0; function.graph.nodes.len()];
    for &id in &function.steps {
        copies[id] = match function.graph.nodes[id] {
            Node::Argument(Arguments::SCORE) => graph.real(score),
            Node::Read { table, kind, place } => {
                graph.add(Node::Read { table, kind, place: copies[place] })
            }
            Node::Unary(operation, x) => graph.add(Node::Unary(operation, copies[x])),
            Node::Binary(operation, a, b) => graph.binary(operation, copies[a], copies[b]),
            Node::Select(holds, a, b) => {
                graph.add(Node::Select(copies[holds], copies[a], copies[b]))
            }
            Node::Argument(_) | Node::Constant(..) | Node::LastIndex { .. } => id,
        };
    }
    copies[function.result]
}

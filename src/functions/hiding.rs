//! What a score function does to a key whatever its score, as mask functions. The passes that look
//! at masks ahead of the kernels need that, since they have no scores.

use super::ScoreFunction;
use super::graph::{Arguments, Binary, Function, Graph, Id, Node, Unary};
use crate::spec::HIDING_GAP;

impl ScoreFunction {
    /// Whether a key's bias counts towards its row's largest. It does not where the function acts as a
    /// mask, finite or not, or that key would hide the ones that have the weight.
    pub fn counts_bias(&self) -> Function {
        self.rises_above(-HIDING_GAP, &[-8.0, 0.0, 8.0])
    }

    /// Whether a key may be visible.
    pub fn may_show(&self) -> Function {
        self.rises_above(f32::NEG_INFINITY, &[-1e30, -8.0, 0.0, 8.0, 1e30])
    }

    /// Whether the result for any of these scores is above `floor`, or NaN.
    fn rises_above(&self, floor: f32, scores: &[f32]) -> Function {
        let mut graph = self.function.graph.clone();
        let floor = graph.real(floor);
        let are_low = Vec::from_iter(scores.iter().map(|&score| {
            let result = with_score(&mut graph, &self.function, score);
            graph.binary(Binary::LessOrEqual, result, floor)
        }));
        let all_low = are_low.into_iter().reduce(|a, b| graph.binary(Binary::And, a, b));
        let result = graph.add(Node::Unary(Unary::Not, all_low.expect("there are scores")));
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

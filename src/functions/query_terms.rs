//! Finds the queries that a mask function cannot tell apart, such as those of one document.

use super::graph::{Arguments, Function, Graph, Id, Node};

/// The values through which the query reaches a function's result. Queries that have the same ones
/// have the same result for every key.
pub struct QueryTerms {
    /// The function's, with the query as its key, so that an evaluator takes many queries at once.
    pub graph: Graph,
    pub terms: Vec<Id>,
}

impl QueryTerms {
    /// None if the query's index is itself a term, so that no two queries are alike.
    pub fn new(Function { graph, result, steps }: &Function) -> Option<Self> {
        let has = |id: &Id, argument| graph.sources[*id].contains(argument);
        let of_keys = steps.iter().filter(|id| has(id, Arguments::KEY));
        let used = of_keys.flat_map(|&id| graph.nodes[id].operands()).chain([*result]);
        let terms = used.filter(|id| has(id, Arguments::QUERY) && !has(id, Arguments::KEY));
        let terms = Vec::from_iter(terms);
        if terms.iter().any(|&id| graph.nodes[id] == Node::Argument(Arguments::QUERY)) {
            return None;
        }
        let mut swapped = Graph::default();
        for &node in &graph.nodes {
            swapped.add(match node {
                Node::Argument(Arguments::QUERY) => Node::Argument(Arguments::KEY),
                Node::Argument(Arguments::KEY) => Node::Argument(Arguments::QUERY),
                _ => node,
            });
        }
        Some(Self { graph: swapped, terms })
    }
}

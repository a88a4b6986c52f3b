//! A checked problem with its kernel and the places of its tensors.

use crate::gpu::dispatch::{Block, Call, MaskFindings, Operand, Placed};
use crate::gpu::kernels::Launcher;
use crate::gpu::tensor::Outputs;
use crate::spec::{Inputs, Operation, Problem};
use ndarray::IxDyn;

/// One problem, its kernel, and where its tensors lie.
pub struct Task<'a> {
    pub problem: &'a Problem,
    pub launcher: &'a Launcher,
    /// Whether its backward pass makes the records again, in place of reading `saved`.
    pub repeats_forward: bool,
    pub inputs: Inputs<Placed>,
    pub outputs: Outputs<Placed>,
}

/// A task at one index of any batch axes before its last.
pub struct Placement<'a> {
    pub call: Call<'a>,
    pub task: &'a Task<'a>,
    pub outer: IxDyn,
    /// Each row's record, where a backward pass needs it.
    pub saved: Option<Operand>,
}

impl<'a> Call<'a> {
    /// At index `outer` of any batch axes before the last.
    pub fn new(
        problem: &'a Problem,
        outer: &[usize],
        inputs: &Inputs<Placed>,
        outputs: &Outputs<Placed>,
        packed: Inputs<Operand>,
    ) -> Self {
        let batch = problem.batch_shape[outer.len()];
        let rows = |columns| [batch, problem.heads, problem.queries, columns];
        let per_query = |tensor: &Option<Placed>| {
            let tensor = tensor.as_ref()?;
            Some(tensor.operand(outer, rows(*tensor.layout.shape().last()?)))
        };
        let per_pair =
            |tensor: &Option<Placed>| Some(tensor.as_ref()?.operand(outer, rows(problem.keys)));
        let per_key = |tensor: &Option<Placed>, features| {
            let shape = [batch, problem.kv_heads, problem.held_keys.len(), features];
            Some(tensor.as_ref()?.operand(outer, shape))
        };
        Self {
            problem,
            block: Block { group: problem.group(), ..Block::of_rows(rows(1)) },
            q: per_query(&inputs.q),
            k: per_key(&inputs.k, problem.head_dim),
            v: per_key(&inputs.v, problem.value_dim),
            scores: per_pair(&inputs.scores),
            given_weights: per_pair(&inputs.weights),
            mask: per_pair(&inputs.mask),
            bias: per_pair(&inputs.bias),
            packed,
            ring: None,
            bf16_ranges: None,
            findings: MaskFindings::default(),
            out: per_query(&outputs.out),
            // Attention's come from a second pass.
            weights: per_pair(&outputs.weights).filter(|_| problem.operation == Operation::Softmax),
            stats: per_query(&outputs.stats),
            keeps_record: false,
            normalisers: None,
            value_dim: problem.value_dim,
            wanted: problem.stats().per_row(),
            products: 1,
        }
    }
}

//! A checked problem with its kernel and the places of its tensors.

use crate::gpu::dispatch::{Block, Call, MaskFindings, Operand, Placed, Pool, Scales};
use crate::gpu::kernels::Launcher;
use crate::gpu::tensor::Outputs;
use crate::spec::{Inputs, KeyPlaces, Operation, Problem, SCALED_FEATURES};
use ndarray::IxDyn;

/// One problem, its kernel, and where its tensors lie.
pub struct Task<'a> {
    pub problem: &'a Problem,
    pub launcher: &'a Launcher,
    /// Whether its backward pass makes the records again, in place of reading `saved`.
    pub repeats_forward: bool,
    pub inputs: Inputs<Placed>,
    pub outputs: Outputs<Placed>,
    /// The words of the problem's own.
    pub mask_tiles: Option<Placed>,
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
        let axes = outer.iter().zip(&problem.batch_shape);
        let earlier_calls = axes.fold(0, |flat, (index, len)| flat * len + index);
        let rows = |columns| [batch, problem.heads, problem.queries, columns];
        let per_query = |tensor: &Option<Placed>| {
            let tensor = tensor.as_ref()?;
            Some(tensor.operand(outer, rows(*tensor.layout.shape().last()?)))
        };
        let per_pair =
            |tensor: &Option<Placed>| Some(tensor.as_ref()?.operand(outer, rows(problem.keys)));
        let pool = match problem.key_places.clone() {
            KeyPlaces::Dense => None,
            KeyPlaces::Packed { total, held } => Some(Pool {
                table: None,
                first_key: 0,
                page_size: 1,
                pages: total,
                held_pages: held,
            }),
            KeyPlaces::Paged { pages, page_size } => {
                let first_key = problem.held_keys.start;
                Some(Pool { table: None, first_key, page_size, pages, held_pages: 0..pages })
            }
        };
        let per_key = |tensor: &Option<Placed>, columns| {
            let of_rows = |first, rows| {
                Some(tensor.as_ref()?.operand(outer, [first, problem.kv_heads, rows, columns]))
            };
            match &problem.key_places {
                KeyPlaces::Dense => of_rows(batch, problem.held_keys.len()),
                KeyPlaces::Packed { held, .. } => Some(of_rows(1, held.len())?.swapped(0, 2)),
                &KeyPlaces::Paged { pages, page_size } => of_rows(pages, page_size),
            }
        };
        Self {
            problem,
            block: Block { group: problem.group(), ..Block::of_rows(rows(1)) },
            first_sequence: problem.first_sequence + earlier_calls * batch,
            q: per_query(&inputs.q),
            k: per_key(&inputs.k, problem.head_dim),
            v: per_key(&inputs.v, problem.value_dim),
            scores: per_pair(&inputs.scores),
            given_weights: per_pair(&inputs.weights),
            mask: per_pair(&inputs.mask),
            bias: per_pair(&inputs.bias),
            packed,
            starts: None,
            pool,
            scales: Scales {
                k: per_key(&inputs.k_scale, problem.head_dim.div_ceil(SCALED_FEATURES)),
                v: per_key(&inputs.v_scale, problem.value_dim.div_ceil(SCALED_FEATURES)),
                are_of_nibbles: false,
            },
            cache: None,
            bf16_ranges: None,
            findings: MaskFindings::default(),
            mask_tiles: None,
            out: per_query(&outputs.out),
            // Attention's come from a second pass.
            weights: per_pair(&outputs.weights).filter(|_| problem.operation == Operation::Softmax),
            stats: per_query(&outputs.stats).or(per_query(&outputs.partial)),
            top: per_query(&outputs.top_keys).zip(per_query(&outputs.top_weights)).map(Into::into),
            keeps_record: outputs.partial.is_some(),
            normalisers: None,
            value_dim: problem.value_dim,
            wanted: problem.stats().per_row(),
            products: 1,
        }
    }
}

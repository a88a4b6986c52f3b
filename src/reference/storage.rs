//! Finds a sequence's keys or values, wherever and however they are stored.

use crate::spec::{KeyPlaces, Request, SCALED_FEATURES, Tensor};
use ndarray::{Array4, ArrayD, ArrayView1, ArrayView2, ArrayView4, Axis};

/// The values that `k` or `v` stands for.
pub struct Storage<'a> {
    request: &'a Request<'a>,
    /// An axis that only repeats has length 1.
    values: Array4<f64>,
    shape: [usize; 4],
}

/// One KV head of one sequence.
pub struct Head<'a> {
    /// By page or batch, head, slot and feature.
    values: ArrayView4<'a, f64>,
    head: usize,
    place: Place<'a>,
}

/// Each has the first of the sequence's keys, or of the token axis, that the call holds.
enum Place<'a> {
    Dense { batch: usize, first: usize },
    Packed { start: usize, first: usize },
    Paged { table: ArrayView1<'a, i32>, first: usize },
}

impl<'a> Storage<'a> {
    pub fn new(request: &'a Request<'a>, tensor: &Tensor<'_>, scale: Option<&Tensor<'_>>) -> Self {
        let mut shape = [1; 4];
        shape[4 - tensor.shape().len()..].copy_from_slice(tensor.shape());
        let values = match scale {
            None => rank_4(tensor.without_repeats().to_f32()),
            Some(scale) => scaled(rank_4(tensor.to_f32()), &rank_4(scale.to_f32())),
        };
        Self { request, values, shape }
    }

    pub fn head(&self, sequence: usize, head: usize) -> Head<'_> {
        let Request { problem, inputs } = self.request;
        let first = problem.shard_keys().0.start;
        let place = match (&inputs.page_table, &problem.key_places) {
            (Some(table), _) => {
                let table: ArrayView2<'_, i32> =
                    table.as_array().expect("checked").into_dimensionality().expect("checked");
                Place::Paged { table: table.index_axis_move(Axis(0), sequence), first }
            }
            (_, KeyPlaces::Packed { .. }) => {
                Place::Packed { start: self.request.key_rows(sequence).start, first }
            }
            _ => Place::Dense { batch: sequence, first },
        };
        let values = self.values.broadcast(self.shape).expect("only repeats were dropped");
        Head { values, head, place }
    }
}

impl<'a> Head<'a> {
    /// The features of a key of the sequence, unless another partial result has it.
    pub fn get(&self, key: usize) -> Option<ArrayView1<'a, f64>> {
        let slots = self.values.len_of(Axis(2));
        let (outer, slot) = match &self.place {
            Place::Dense { batch, first } => (*batch, key.checked_sub(*first)?),
            Place::Packed { start, first } => (0, (start + key).checked_sub(*first)?),
            Place::Paged { table, first } => {
                let key = key.checked_sub(*first)?;
                (*table.get(key / slots)? as usize, key % slots)
            }
        };
        let rows = self.values.index_axis_move(Axis(0), outer).index_axis_move(Axis(0), self.head);
        (slot < slots).then(|| rows.index_axis_move(Axis(0), slot))
    }
}

/// With leading axes of 1.
pub fn rank_4(mut array: ArrayD<f32>) -> Array4<f64> {
    while array.ndim() < 4 {
        array.insert_axis_inplace(Axis(0));
    }
    array.mapv(f64::from).into_dimensionality().expect("at most four axes")
}

fn scaled(mut numbers: Array4<f64>, scales: &Array4<f64>) -> Array4<f64> {
    for ((outer, head, slot, feature), number) in numbers.indexed_iter_mut() {
        let at = [outer, head, slot, feature / SCALED_FEATURES];
        let scale = scales[std::array::from_fn::<_, 4, _>(|axis| at[axis] % scales.shape()[axis])];
        *number *= if scale.is_finite() { scale } else { f64::NAN };
    }
    numbers
}

//! Moves each sequence's left padding to its end, so that a picture's position is the same token of
//! every text.

use super::layer::Call;
use crate::Tensor;
use crate::front_end::Rows;
use crate::front_end::{Context, Result};
use crate::ndarray::{Axis, concatenate};

impl Call {
    pub fn move_padding_to_the_end(&mut self) -> Result<()> {
        let attention = self.options.attention();
        self.rows = Rows::under(&attention, &self.inputs)?;
        let (rows, given_offset) = (&self.rows, self.options.query_offset);
        self.moved_by = vec![0; rows.sequences];
        let key_lengths = match &self.inputs.key_lengths {
            Some(lengths) => lengths.as_array::<i32>()?.iter().map(|&len| len as usize).collect(),
            None => vec![rows.keys; rows.sequences],
        };
        let (mut keys, mut queries) = (Vec::new(), Vec::new());
        for (sequence, &length) in key_lengths.iter().enumerate() {
            let offset = given_offset.unwrap_or(length as i64 - rows.length(sequence) as i64);
            keys.push(rows.left_padding(sequence).min(length));
            queries.push(padded_queries(rows, sequence, offset));
        }
        // One given offset cannot follow queries and keys that move by different amounts, and keys
        // in pages may belong to several sequences.
        let is_stuck =
            (given_offset.is_some() && keys != queries) || self.inputs.page_table.is_some();
        if is_stuck || keys.iter().all(|&keys| keys == 0) {
            return Ok(());
        }

        let mut inputs = self.inputs.try_map(|name, tensor| match name {
            "q" => rotate(tensor, 4, &[(1, &queries)]),
            "k" | "k_scale" | "v" | "v_scale" => rotate(tensor, 4, &[(1, &keys)]),
            "mask" | "bias" => rotate(tensor, 4, &[(1, &queries), (2, &keys)]),
            "temperature" => rotate(tensor, 3, &[(1, &queries)]),
            _ => Ok(tensor.clone()),
        })?;
        let lengths = |of: &dyn Fn(usize) -> usize| {
            Some(Vec::from_iter((0..rows.sequences).map(|sequence| of(sequence) as i32)).into())
        };
        inputs.key_lengths = lengths(&|sequence| key_lengths[sequence] - keys[sequence]);
        inputs.query_lengths = lengths(&|sequence| rows.length(sequence) - queries[sequence]);
        (self.rows, self.moved_by) = (Rows::under(&attention, &inputs)?, keys);
        self.inputs = inputs;
        Ok(())
    }
}

/// How many first queries stand in the left padding and see no key.
fn padded_queries(rows: &Rows, sequence: usize, offset: i64) -> usize {
    let padding = rows.left_padding(sequence) as i64;
    let is_padding = |&query: &usize| {
        padding > 0
            && query as i64 + offset < padding
            && !(0..rows.heads).any(|head| rows.sees_a_key(rows.row(sequence, head, query)))
    };
    (0..rows.length(sequence)).take_while(is_padding).count()
}

/// A tensor that broadcasts to `rank` axes, with each sequence's first elements moved to the end.
/// `moves` pairs an axis of one sequence with how far each sequence moves along it.
fn rotate(
    tensor: &Tensor<'_>,
    rank: usize,
    moves: &[(usize, &[usize])],
) -> Result<Tensor<'static>> {
    let mut values = tensor.to_f32();
    while values.ndim() < rank {
        values.insert_axis_inplace(Axis(0));
    }
    let shape = [&[moves[0].1.len()], &values.shape()[1..]].concat();
    let mut moved = values.broadcast(shape).context("a tensor has another batch size")?.to_owned();
    for (sequence, mut own) in moved.outer_iter_mut().enumerate() {
        for &(axis, by) in moves {
            // An axis of 1 is broadcast, and stays as it is.
            let by = by[sequence] % own.len_of(Axis(axis));
            let (padding, rest) = own.view().split_at(Axis(axis), by);
            let rotated =
                concatenate(Axis(axis), &[rest, padding]).expect("they are parts of one array");
            own.assign(&rotated);
        }
    }
    Ok(Tensor::from(moved).cast(tensor.dtype()))
}

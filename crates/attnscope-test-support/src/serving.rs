//! A dense batch of unequal lengths, and the same batch in pages or packed.

use super::Owned;
use super::inputs::{Shape, normal};
use attnscope::ndarray::{Array2, ArrayD, Axis, s};
use attnscope::{DType, Tensor};

/// A prompt, a single token, no queries, no keys, a few tokens, and nothing at all.
pub const QUERY_LENGTHS: [usize; 6] = [35, 1, 0, 7, 2, 0];
pub const KEY_LENGTHS: [usize; 6] = [77, 33, 9, 0, 64, 0];
/// The first two sequences start with so many equal keys.
const SHARED_KEYS: usize = 32;
const STORED: [&str; 4] = ["k", "v", "k_scale", "v_scale"];

/// Its keys fill whole pages of 1, 5 or 16.
pub fn batch() -> Shape {
    Shape::new(36, 80).batch(6).heads(4, 2)
}

/// Gives inputs of the shape [`batch`] their lengths and their shared keys.
pub fn ragged(mut inputs: Owned) -> Owned {
    edit_stored(&mut inputs, |mut values| {
        let shared = values.slice(s![0, .., ..SHARED_KEYS, ..]).to_owned();
        values.slice_mut(s![1, .., ..SHARED_KEYS, ..]).assign(&shared);
        values
    });
    inputs.query_lengths(integers(QUERY_LENGTHS)).key_lengths(integers(KEY_LENGTHS))
}

/// With `k` and `v` in i8 or fp8, and scales of these shapes that keep the values near unit size.
pub fn quantised(mut inputs: Owned, dtype: DType, [k_scale, v_scale]: [&[usize]; 2]) -> Owned {
    let size = if dtype == DType::I8 { 40.0 } else { 100.0 };
    for tensor in [&mut inputs.k, &mut inputs.v].into_iter().flatten() {
        *tensor = Tensor::from(tensor.to_f32().mapv(|x| x.clamp(-4.0, 4.0) * size)).cast(dtype);
    }
    let scale = |seed, shape| normal(seed, shape).mapv(|x| (1.0 + x.tanh() / 2.0) / size);
    inputs.k_scale(scale(30, k_scale)).v_scale(scale(31, v_scale))
}

/// A [`ragged`] batch in pools, with pages out of order and some shared. Unused slots hold NaN, or
/// the type's largest number, and unused entries lie outside the pool.
pub fn paged(mut inputs: Owned, page_size: usize) -> Owned {
    let width = batch().keys / page_size;
    let mut table = Array2::from_shape_fn((batch().batch, width), |(_, entry)| {
        [-1, i32::MAX, i32::MIN][entry % 3]
    });
    // The sequence and the first key of each page. The first page has none.
    let mut pages = vec![(KEY_LENGTHS.len() - 1, 0)];
    for entry in (0..width).rev() {
        for sequence in (0..batch().batch).filter(|&one| entry * page_size < KEY_LENGTHS[one]) {
            if sequence != 1 || (entry + 1) * page_size > SHARED_KEYS {
                pages.push((sequence, entry * page_size));
            }
            table[[sequence, entry]] = pages.len() as i32 - 1;
        }
    }
    edit_stored(&mut inputs, |dense| {
        let shape = [pages.len(), dense.shape()[1], page_size, dense.shape()[3]];
        ArrayD::from_shape_fn(&shape[..], |at| {
            let (sequence, first) = pages[at[0]];
            key_or_garbage(&dense, [sequence, at[1], first + at[2], at[3]])
        })
    });
    inputs.page_table(table)
}

/// The same tensors, with `k` and `v` stored `[pages, S, Hkv, D]`.
pub fn token_major(mut inputs: Owned) -> Owned {
    for tensor in [&mut inputs.k, &mut inputs.v].into_iter().flatten() {
        let stored =
            tensor.to_f32().permuted_axes(&[0, 2, 1, 3][..]).as_standard_layout().into_owned();
        *tensor = Tensor::from(stored).cast(tensor.dtype()).permute(&[0, 2, 1, 3]).unwrap();
    }
    inputs
}

/// For each packed row, its sequence and its row of the dense batch. The first sequence has a row
/// more than its length, and three rows lie past the last start.
pub fn packed_rows(mut lengths: [usize; 6]) -> Vec<(usize, usize)> {
    (lengths[0], lengths[5]) = (lengths[0] + 1, 3);
    (0..6).flat_map(|sequence| (0..lengths[sequence]).map(move |row| (sequence, row))).collect()
}

/// A [`ragged`] batch with its queries packed, and its keys too unless they are in pages. It loses
/// any `mask` and `bias`.
pub fn packed(mut inputs: Owned) -> Owned {
    let starts = |rows: &[(usize, usize)]| {
        integers((0..=6).map(|next| rows.iter().filter(|row| row.0 < next.min(5)).count()))
    };
    let (queries, keys) = (packed_rows(QUERY_LENGTHS), packed_rows(KEY_LENGTHS));
    for tensor in [&mut inputs.q, &mut inputs.temperature].into_iter().flatten() {
        let dense = tensor.to_f32();
        let rows = queries.iter().map(|&(sequence, row)| {
            dense.index_axis(Axis(0), sequence).index_axis_move(Axis(1), row)
        });
        let rows = attnscope::ndarray::stack(Axis(1), &rows.collect::<Vec<_>>()).unwrap();
        *tensor = Tensor::from(rows.as_standard_layout().into_owned()).cast(tensor.dtype());
    }
    if inputs.page_table.is_none() {
        edit_stored(&mut inputs, |dense| {
            ArrayD::from_shape_fn(&[dense.shape()[1], keys.len(), dense.shape()[3]][..], |at| {
                key_or_garbage(&dense, [keys[at[1]].0, at[0], keys[at[1]].1, at[2]])
            })
        });
        inputs = inputs.key_starts(starts(&keys));
    }
    (inputs.mask, inputs.bias) = (None, None);
    inputs.query_starts(starts(&queries))
}

fn key_or_garbage(dense: &ArrayD<f32>, at @ [sequence, _, key, _]: [usize; 4]) -> f32 {
    if key < KEY_LENGTHS[sequence] { dense[at] } else { f32::NAN }
}

/// Changes each tensor that has a row for each key.
fn edit_stored(inputs: &mut Owned, change: impl Fn(ArrayD<f32>) -> ArrayD<f32>) {
    for name in STORED {
        let field = inputs.field_mut(name).unwrap();
        if let Some(tensor) = field.as_mut().filter(|tensor| tensor.shape().len() == 4) {
            let mut values = change(tensor.to_f32());
            if tensor.dtype() == DType::I8 {
                values.mapv_inplace(|x| x.min(127.0));
            }
            *tensor = Tensor::from(values).cast(tensor.dtype());
        }
    }
}

fn integers(values: impl IntoIterator<Item = usize>) -> Vec<i32> {
    values.into_iter().map(|value| value as i32).collect()
}

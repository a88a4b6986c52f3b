//! A call's `k` or `v` with its scales, read where it lies.

use super::key_map::{KeyMap, KeyStore, Run};
use super::view::{Stored, View, broadcast, each_view};
use crate::cpu::simd::{Encoding, Matrix, Scales, StoredRows};
use crate::spec::{DType, Tensor};
use bytemuck::{NoUninit, cast_slice};
use ndarray::{ArrayView2, ArrayView4, Axis, Ix4};
use std::ops::Range;

pub struct KeyTensor<'a> {
    /// Pages or sequences, heads, slots and features.
    numbers: View<'a, Ix4>,
    scales: Option<View<'a, Ix4>>,
}

impl<'a> KeyTensor<'a> {
    pub fn new(numbers: &'a Tensor<'_>, scales: Option<&'a Tensor<'_>>) -> Self {
        Self { numbers: View::whole(numbers), scales: scales.map(View::whole) }
    }
}

impl KeyStore for KeyTensor<'_> {
    fn find(
        &self,
        head: usize,
        map: &KeyMap<'_>,
        keys: &Range<usize>,
        visit: &mut dyn FnMut(&StoredRows<'_>),
    ) {
        let gathered = self
            .scales
            .map(|scales| each_view!(scales, scales => gather_scales(scales, head, map, keys)));
        let scales = gathered.as_ref().map_or(Scales::None, |values| {
            Scales::Gathered(Matrix { values, stride: values.len() / keys.len() })
        });
        each_view!(self.numbers, numbers => find(numbers, scales, head, map, keys, visit));
    }
}

fn find<T: Stored + NoUninit>(
    tensor: ArrayView4<'_, T>,
    scales: Scales<'_>,
    head: usize,
    map: &KeyMap<'_>,
    keys: &Range<usize>,
    visit: &mut dyn FnMut(&StoredRows<'_>),
) {
    let (features, pages) = (tensor.len_of(Axis(3)), tensor.index_axis_move(Axis(1), head));
    let blocks = map.runs(keys).map(|Run { page, slots }| -> ArrayView2<'_, T> {
        pages.index_axis_move(Axis(0), page).slice_axis_move(Axis(0), slots.into())
    });
    let (mut copies, mut numbers) = (Vec::<T>::new(), Vec::<&[u8]>::with_capacity(keys.len()));
    if features == 1 || tensor.stride_of(Axis(3)) == 1 {
        for block in blocks {
            match block.to_slice() {
                Some(all) => numbers.extend(all.chunks_exact(features).map(cast_slice)),
                None => {
                    numbers.extend(block.into_outer_iter().map(|row| {
                        cast_slice(row.to_slice().expect("its features lie side by side"))
                    }))
                }
            }
        }
    } else {
        copies.reserve(keys.len() * features);
        for row in blocks.flat_map(ArrayView2::into_outer_iter) {
            copies.extend((0..features).map(|feature| row[feature]));
        }
        numbers.extend(copies.chunks_exact(features).map(cast_slice));
    }
    let encoding = match T::DTYPE {
        DType::F32 => Encoding::F32,
        DType::F16 => Encoding::F16,
        DType::BF16 => Encoding::BF16,
        DType::I8 => Encoding::I8,
        DType::FP8 => Encoding::FP8,
        DType::Bool | DType::I32 => unreachable!("no keys have this type"),
    };
    visit(&StoredRows { encoding, features, numbers: &numbers, scales });
}

/// Any that is not finite becomes NaN, so that all its values do.
fn gather_scales<T: Stored>(
    tensor: ArrayView4<'_, T>,
    head: usize,
    map: &KeyMap<'_>,
    keys: &Range<usize>,
) -> Vec<f32> {
    let (pages, heads, rows, blocks) = tensor.dim();
    let mut scales = Vec::with_capacity(keys.len() * blocks);
    for Run { page, slots } in map.runs(keys) {
        let (page, head) = (broadcast(page, pages), broadcast(head, heads));
        for slot in slots.map(|slot| broadcast(slot, rows)) {
            scales.extend((0..blocks).map(|block| tensor[[page, head, slot, block]].widen()));
        }
    }
    scales.iter_mut().for_each(|x| *x = if x.is_finite() { *x } else { f32::NAN });
    scales
}

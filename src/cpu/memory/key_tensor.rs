//! A call's `k` or `v` with its scales, read where it lies.

use super::key_map::{KeyMap, KeyStore, Pages, Run};
use super::view::{Stored, View, broadcast, each_view, footprint_of, rows_of};
use crate::cpu::simd::{Encoding, Footprint, Matrix, RowForm, Scales, StoredRows, StoredRun};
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

    pub fn footprint(&self, head: usize, Run { page, slots }: Run) -> Option<Footprint> {
        each_view!(self.numbers, all => {
            footprint_of(rows_of(&all.index_axis_move(Axis(0), page), head, slots))
        })
    }
}

impl KeyStore for KeyTensor<'_> {
    fn find(
        &self,
        head: usize,
        map: &KeyMap<'_>,
        keys: &Range<usize>,
        visit: &mut dyn FnMut(&mut StoredRows<'_>),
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
    visit: &mut dyn FnMut(&mut StoredRows<'_>),
) {
    let (features, pages) = (tensor.len_of(Axis(3)), tensor.index_axis_move(Axis(1), head));
    let page_of = |run: &Run| pages.index_axis_move(Axis(0), run.page);
    let rows_of = |run: Run| page_of(&run).slice_axis_move(Axis(0), run.slots.into());
    let (mut copies, mut runs, mut only_run) = (Vec::new(), Vec::new(), None);
    if pages.index_axis_move(Axis(0), 0).is_standard_layout() {
        let mut each = map.runs(keys).map(|run| {
            let page = page_of(&run).to_slice().expect("every page has the same strides");
            run_of(&page[run.slots.start * features..run.slots.end * features])
        });
        match map.pages {
            Pages::One(_) => only_run = each.next(),
            Pages::Listed { .. } => runs.extend(each),
        }
    } else if features == 1 || tensor.stride_of(Axis(3)) == 1 {
        for rows in map.runs(keys).map(rows_of) {
            runs.extend(
                rows.into_outer_iter()
                    .map(|row| run_of(row.to_slice().expect("its features lie side by side"))),
            );
        }
    } else {
        copies.reserve(keys.len() * features);
        for row in map.runs(keys).map(rows_of).flat_map(ArrayView2::into_outer_iter) {
            copies.extend((0..features).map(|feature| row[feature]));
        }
        runs.push(run_of(&copies));
    }
    let encoding = match T::DTYPE {
        DType::F32 => Encoding::F32,
        DType::F16 => Encoding::F16,
        DType::BF16 => Encoding::BF16,
        DType::I8 => Encoding::I8,
        DType::FP8 => Encoding::FP8,
        DType::Bool | DType::I32 => unreachable!("no keys have this type"),
    };
    let form = RowForm { encoding, features, bytes: features * size_of::<T>(), scales };
    visit(&mut StoredRows::new(form, only_run.as_ref().map_or(&runs, std::slice::from_ref)));
}

fn run_of<T: NoUninit>(rows: &[T]) -> StoredRun<'_> {
    StoredRun { numbers: cast_slice(rows), scales: &[] }
}

/// Any that is not finite becomes NaN, so that all its values do.
fn gather_scales<T: Stored>(
    tensor: ArrayView4<'_, T>,
    head: usize,
    map: &KeyMap<'_>,
    keys: &Range<usize>,
) -> Vec<f32> {
    let (pages, heads, rows, blocks) = tensor.dim();
    let mut stored = Vec::<T>::with_capacity(keys.len() * blocks);
    for Run { page, slots } in map.runs(keys) {
        let own = tensor.index_axis_move(Axis(0), broadcast(page, pages));
        let own = own.index_axis_move(Axis(0), broadcast(head, heads));
        match own.to_slice().filter(|_| rows > 1) {
            Some(all) => stored.extend_from_slice(&all[slots.start * blocks..slots.end * blocks]),
            None => slots.for_each(|slot| stored.extend(own.row(broadcast(slot, rows)))),
        }
    }
    let mut scales = vec![0.0; stored.len()];
    T::widen_all(&stored, &mut scales);
    scales.iter_mut().for_each(|x| *x = if x.is_finite() { *x } else { f32::NAN });
    scales
}

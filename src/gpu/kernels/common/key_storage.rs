//! What `shaders/common/key_storage.wgsl` takes.

use crate::gpu::dispatch::{BufferId, Input, Names, Operand, PackedView, Pass, interface};

interface! {
    /// How keys and values are stored.
    pub struct KeyStorage {
        constants {
            is_pooled: bool,
            pool_in_parts: bool,
            is_quantised: bool,
        }
        shared {
            pages: Option<Pages>,
            quantised: Option<Quantised>,
        }
    }
}

interface! {
    pub struct Pages {
        params {
            page_table: PackedView,
            /// How many of a sequence's keys in the pool come before the segment's.
            keys_before: usize,
            first_page: usize,
            bound_pages: usize,
        }
        constants {
            page_size: usize,
        }
    }
}

interface! {
    /// These take the place of `k` and `v`, if either is quantised.
    pub struct Quantised {
        bindings {
            k_numbers: Input,
            v_numbers: Option<Input>,
            k_scale: Option<Input>,
            v_scale: Option<Input>,
        }
        params {
            packed_k_scale: PackedView,
            packed_v_scale: PackedView,
        }
        constants {
            stored_tensors: Names,
            scales_are_packed: bool,
            has_nibbles: bool,
        }
    }
}

impl KeyStorage {
    pub fn new(pass: &Pass<'_>) -> Self {
        let pool = pass.call.pool.as_ref();
        let pages = pool.map(|pool| Pages {
            page_table: pass.of_sequences(pool.table),
            keys_before: pass.keys.start - pool.first_key,
            first_page: pass.pages.start,
            bound_pages: pass.pages.len(),
            page_size: pool.page_size,
        });
        let k = pass.call.k.filter(|_| pass.call.problem.is_quantised());
        Self {
            is_pooled: pool.is_some(),
            pool_in_parts: pool.is_some_and(|pool| pass.pages.len() < pool.pages),
            is_quantised: k.is_some(),
            pages,
            quantised: k.map(|k| Quantised::new(pass, k)),
        }
    }

    /// `k` or `v`, unless they are quantised.
    pub fn plain(pass: &Pass<'_>, tensor: Option<Operand>) -> Option<Input> {
        let plain = tensor.filter(|_| !pass.call.problem.is_quantised());
        plain.map(|tensor| pass.key_input(tensor).in_quads())
    }
}

impl Quantised {
    fn new(pass: &Pass<'_>, k: Operand) -> Self {
        let (v, scales) = (pass.call.v, pass.call.scales);
        let both = [scales.k, scales.v.filter(|_| v.is_some())];
        let are_packed = both.iter().flatten().any(|scale| scale.buffer == BufferId::PackedInputs);
        let [k_scale, v_scale] =
            both.map(|scale| scale.filter(|_| !are_packed).map(|scale| pass.key_input(scale)));
        let [packed_k_scale, packed_v_scale] = both
            .map(|scale| PackedView(scale.filter(|_| are_packed).map(|scale| pass.keys_of(scale))));
        Self {
            k_numbers: pass.key_input(k).in_quads(),
            v_numbers: v.map(|v| pass.key_input(v).in_quads()),
            k_scale,
            v_scale,
            packed_k_scale,
            packed_v_scale,
            stored_tensors: if v.is_some() { &["k", "v"] } else { &["k"] },
            scales_are_packed: are_packed,
            has_nibbles: scales.are_of_nibbles,
        }
    }
}

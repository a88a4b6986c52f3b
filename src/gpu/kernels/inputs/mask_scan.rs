//! Launches `shaders/inputs/mask_scan.wgsl`.

use crate::gpu::dispatch::{Dispatch, Grid, Input, Operand, Output, Pass, choices, interface};
use crate::gpu::kernels::common::{Text, Visibility};
use crate::gpu::shader::source;
use crate::spec::HIDING_GAP;

const THREAD_KEYS: usize = 64;

choices! {
    /// What it does to `findings`.
    pub enum Scan {
        Clear,
        /// Raises each row's to its bias cutoff.
        Cutoffs,
        /// Raises each sequence's to the number of keys after its left padding.
        Padding,
    }
}

interface! {
    struct MaskScan {
        bindings {
            scores: Option<Input>,
            findings: Output,
        }
        params {
            scan: Scan,
            lanes: usize,
            splits: usize,
        }
        constants {
            thread_keys: usize,
            hiding_gap: f32,
            has_score_function: bool,
        }
        shared {
            visibility: Visibility,
            counts_bias: Option<Text>,
        }
    }
}

/// No row has more than `looked_at` of the pass's keys to look at.
pub fn dispatch(pass: &Pass<'_>, scan: Scan, looked_at: usize, findings: Operand) -> Dispatch {
    let threads = Grid::THREADS;
    let lanes = looked_at.div_ceil(THREAD_KEYS).next_power_of_two().min(threads);
    let splits = looked_at.div_ceil(lanes * THREAD_KEYS).max(1);
    let mut visibility = Visibility::new(pass);
    // So that one shader serves the scans before the padding is known, and after.
    visibility.sequence.has_left_padding = true;
    let counts_bias = Text::of_counted_bias(pass.call);
    let kernel = MaskScan {
        scores: pass.call.scores.map(|scores| Input::of_pairs(pass.pairs_of(scores))),
        findings: Output::of_rows(pass.block.rows_of(findings)).atomic(),
        scan,
        lanes,
        splits,
        thread_keys: THREAD_KEYS,
        hiding_gap: HIDING_GAP,
        has_score_function: counts_bias.is_some(),
        visibility,
        counts_bias,
    };
    let groups = (pass.block.rows().div_ceil(threads / lanes) * splits) as u64;
    Dispatch::new(source!("inputs/mask_scan"), Grid { threads, groups }, &kernel)
}

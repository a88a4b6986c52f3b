//! Measures and temperatures of packed, paged and quantised calls.

use super::{packable, per_row, unpacked, widened};
use crate::errors::assert_names;
use crate::support::Owned;
use crate::support::backends::default_backends;
use crate::support::inputs::every_option;
use crate::support::runs::assert_close;
use crate::support::serving::{QUERY_LENGTHS, batch, packed, paged, quantised, ragged};
use attnscope::{DType, Mask, Measure, Reference};

fn in_i8(inputs: Owned) -> Owned {
    quantised(inputs, DType::I8, [&[6, 2, 80, 1], &[]])
}

fn variation() -> Measure {
    Measure::TotalVariation(every_option().mask(Mask::causal().window(8)))
}

#[test]
fn measures_read_through_pages_and_scales() {
    let dense = ragged(in_i8(batch().every_tensor()));
    for measure in [
        Measure::Weights { heads: 1..3, queries: 0..30 },
        Measure::PooledWeights { rows: 6, columns: 9 },
        variation(),
    ] {
        let exact = per_row().measure(&Reference, &widened(dense.clone()), &measure).unwrap();
        for served in [dense.clone(), paged(dense.clone(), 5)] {
            for (name, backend) in default_backends() {
                let found = per_row().measure(&*backend, &served, &measure).unwrap();
                let label = format!("{measure:?} on {name}");
                assert_close(&label, &found.into(), &exact.mapv(f64::from), 1e-5);
            }
        }
    }
}

#[test]
fn packed_rows_have_the_variation_and_temperatures_of_their_own_sequences() {
    let dense = packable(in_i8(batch().qkv()));
    let exact = per_row().measure(&Reference, &widened(dense.clone()), &variation()).unwrap();
    // The target is the entropy of the keys alone.
    let for_search = |mut inputs: Owned| {
        (inputs.temperature, inputs.sink) = (None, None);
        inputs
    };
    let plain = for_search(widened(dense.clone()));
    let solved = per_row().solve_temperature(&Reference, &plain, 1.5).unwrap();

    for served in [packed(dense.clone()), packed(paged(dense.clone(), 16))] {
        for (name, backend) in default_backends() {
            let found = per_row().measure(&*backend, &served, &variation()).unwrap();
            let found = unpacked(&found, QUERY_LENGTHS, exact.clone());
            assert_close(&name, &found.into(), &exact.mapv(f64::from), 1e-5);

            let found =
                per_row().solve_temperature(&*backend, &for_search(served.clone()), 1.5).unwrap();
            assert_eq!(found.unreached, solved.unreached, "{name}");
            let temperature =
                unpacked(&found.temperature, QUERY_LENGTHS, solved.temperature.clone());
            let output =
                per_row().run(&Reference, &plain.clone().temperature(temperature)).unwrap();
            let entropy = output.get("entropy").unwrap();
            assert_close(&name, &entropy, &solved.entropy.mapv(f64::from), 1e-3 / 1.5);
        }
    }
}

#[test]
fn packed_sequences_have_no_picture_of_their_weights() {
    let served = packed(packable(batch().qkv()));
    for measure in [
        Measure::Weights { heads: 0..1, queries: 0..1 },
        Measure::PooledWeights { rows: 2, columns: 2 },
    ] {
        let error = per_row().measure(&Reference, &served, &measure).unwrap_err();
        assert_names(&error, "query_starts", "packed");
    }
}

//! The entropy of given weights.

use crate::cpu::memory::{Buffer, Table};
use crate::cpu::simd::padded;
use crate::cpu::tiling::Call;

pub fn of_given_weights(call: &Call<'_>, tables: &mut [Table]) {
    let keys = call.problem.keys;
    call.tiles().run(tables, |region, parts| {
        let weights = call.view(&call.inputs.weights, region.sequence).expect("checked");
        let mut buffer = Buffer::new(1, call.chunk_keys());
        for (index, (head, row)) in region.each_row().enumerate() {
            let (mut lacking, mut entropy, mut used_bits) = (1.0, 0.0, 0u32);
            for first in (0..keys).step_by(buffer.len()) {
                let len = buffer.len().min(keys - first);
                weights.read(head, row, first, &mut buffer[..len]);
                buffer[len..padded(len)].fill(0.0);
                let [sum, terms] = call.arithmetic.entropy_sums(&buffer[..padded(len)]);
                (lacking, entropy) = (lacking - sum, entropy - terms);
                // One odd weight settles that the row was not widened.
                if used_bits & 1 == 0 {
                    used_bits = buffer[..len].iter().fold(used_bits, |bits, p| bits | p.to_bits());
                }
            }
            let slack = f64::from(call.problem.slack_of_row(used_bits.trailing_zeros()));
            if lacking > slack {
                entropy -= lacking * lacking.ln();
            }
            let is_valid = lacking >= -slack && !entropy.is_nan();
            parts.only().write(index, &[if is_valid { entropy.max(0.0) as f32 } else { f32::NAN }]);
        }
    });
}

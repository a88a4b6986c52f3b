//! From the gradients of a centred call to those of the caller's tensors.

use super::Centred;
use crate::cpu::View;
use crate::error::Result;
use crate::spec::{Output, Request};
use ndarray::{ArrayViewMut1, s};

impl Centred {
    /// Leaves the added features in `d_q` and `d_k`.
    pub(super) fn correct_gradients(
        &self,
        request: &Request<'_>,
        output: &mut Output,
    ) -> Result<()> {
        let Request { problem, inputs } = request;
        let place = |row: usize| {
            let head = row / problem.queries;
            [head / problem.heads, head % problem.heads, row % problem.queries]
        };
        let incoming = inputs.d_lse.as_ref().map(|tensor| View::new(tensor, &[], 0));
        // The gradients of all of a row's logits, before the temperature, sum to this with the sink's.
        let total = |row: usize| {
            let [batch, head, query] = place(row);
            let d_lse = incoming.map_or(0.0, |d_lse| d_lse.at(batch, head, query));
            f64::from(d_lse) / f64::from(self.rows[row].temperature)
        };

        output.edit("d_q", |d_q| {
            for (index, d_q) in d_q.rows_mut().into_iter().enumerate() {
                let Some(head) = self.rows[index].head else { continue };
                let centres = &self.centres[head].points;
                let known =
                    self.rows[index].main_centre.map(|main| (main, total(index) * problem.scale()));
                add_centres(d_q, centres, known);
            }
        })?;
        output.edit("d_temperature", |d_temperature| {
            let (shape, shifted) = (d_temperature.shape().to_vec(), self.rows.iter().enumerate());
            for (index, row) in shifted.filter(|(_, row)| row.shift.of_lse != 0.0) {
                let own = place(index).into_iter().skip(3 - shape.len());
                let at: Vec<_> = own.zip(&shape).map(|(index, len)| index % len).collect();
                d_temperature[&at[..]] -= (total(index) * row.shift.of_lse) as f32;
            }
        })
    }
}

/// Each added feature's gradient goes to `q` times its centre, which would magnify its rounding. So
/// where their sum is `known`, the largest share is taken from that.
fn add_centres(mut d_q: ArrayViewMut1<'_, f32>, centres: &[Vec<f32>], known: Option<(usize, f64)>) {
    let head_dim = centres[0].len();
    let mut shares = d_q.slice(s![head_dim..head_dim + centres.len()]).mapv(f64::from);
    if let Some((main, sum)) = known {
        shares[main] += sum - shares.sum();
    }
    for (feature, gradient) in d_q.iter_mut().take(head_dim).enumerate() {
        let terms =
            shares.iter().zip(centres).map(|(share, centre)| share * f64::from(centre[feature]));
        *gradient += terms.sum::<f64>() as f32;
    }
}

//! The least entropy that logits of a given size allow.

use crate::error::{Error, Result};

/// The least entropy of a softmax over `keys` logits whose 2-norm is at most `logit_norm`
/// (Zhai et al., 2023). One high logit among equal low ones, with a sum of 0, reaches it.
///
/// ```
/// let floor = attnscope::analysis::entropy_floor(8, 3.0)?;
/// assert!((floor - 0.957457).abs() < 1e-6);
/// # Ok::<(), attnscope::Error>(())
/// ```
pub fn entropy_floor(keys: usize, logit_norm: f32) -> Result<f32> {
    if keys == 0 {
        return Err(Error::argument("keys", keys, "at least 1"));
    }
    if !(0.0..=f32::MAX).contains(&logit_norm) {
        return Err(Error::argument("logit_norm", logit_norm, "a finite number, 0 or more"));
    }
    if keys == 1 {
        return Ok(0.0);
    }
    let low_keys = (keys - 1) as f64;
    let gap = f64::from(logit_norm) * (keys as f64 / low_keys).sqrt();
    // What the low keys weigh together, with the high one as 1.
    let rest = low_keys * (-gap).exp();
    Ok((rest.ln_1p() + gap * rest / (1.0 + rest)) as f32)
}

//! Errors that a caller can tell apart.

use attnscope::ndarray::{Array2, Array4};
use attnscope::{Attention, Cpu, Error, Gpu, Inputs, Mask, Stats};

/// Names each variant and field.
fn kind(error: &Error) -> (&'static str, &str) {
    match error {
        Error::Argument { name, .. } => ("argument", name),
        Error::Limit { limit, .. } => ("limit", limit),
        Error::NoAdapter { reason, .. } => ("no adapter", reason),
        Error::OutOfMemory { what, .. } => ("memory", what),
        Error::Device { message, .. } => ("device", message),
        _ => ("a later kind", ""),
    }
}

#[test]
fn a_bad_argument() {
    let (q, k) = (Array2::<f32>::zeros((1, 4)), Array2::<f32>::zeros((1, 5)));
    let error = Attention::new().forward(&Cpu, &q, &k, &k).unwrap_err();
    assert_eq!(kind(&error), ("argument", "k"));
    let Error::Argument { found, expected, .. } = &error else { unreachable!() };
    assert_ne!(found, expected);
}

#[test]
fn a_limit() {
    let far = Attention::new().mask(Mask::causal().query_offset(i64::MAX));
    let error = far.softmax(&Cpu, vec![0.0f32]).unwrap_err();
    assert_eq!(kind(&error), ("limit", "max_position"));
    let Error::Limit { what, needed, allowed, .. } = &error else { unreachable!() };
    assert!(what.contains("query_offset") && *needed == u64::MAX / 2 && allowed < needed);
}

#[test]
fn no_memory() {
    let one = Array4::<f32>::zeros((1, 1, 1, 1));
    let long = one.broadcast((1, 1, 1 << 28, 1)).unwrap();
    let result = Attention::new().stats(Stats::WEIGHTS).run(&Cpu, &Inputs::from_qk(long, long));
    assert_eq!(kind(&result.unwrap_err()).0, "memory");
}

#[test]
fn a_lost_device() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let gpu = Gpu::new()?;
    let tensor = gpu.upload(vec![1.0f32])?;
    gpu.device().destroy();
    assert_eq!(kind(&gpu.download(&tensor).unwrap_err()).0, "device");
    Ok(())
}

//! Backends that need no driver, and checks against the reference.

use crate::{LN_3, assert_near};
use attnscope::ndarray::array;
use attnscope::{
    Attention, Backend, Check, Cpu, Expected, Inputs, Reference, Result, SimdLevel, Tensor,
    Validation,
};

fn inputs() -> Inputs<Tensor<'static>> {
    Inputs::new(array![[1.0f32]], array![[0.0], [LN_3]], array![[4.0f32], [8.0]])
}

#[test]
fn a_backend_chosen_at_run_time() -> Result<()> {
    let backends: [(Box<dyn Backend>, _); 2] =
        [(Box::new(Cpu), "cpu"), (Box::new(Reference), "reference")];
    for (backend, name) in backends {
        let result = Attention::new().run(&*backend, &inputs())?;
        assert_eq!(result.backend(), name);
        assert_near(result.out::<f32>()?, &[7.0]);
    }
    for level in Cpu::levels() {
        let result = Attention::new().run(&level, &inputs())?;
        assert_eq!(result.kernel().parse::<SimdLevel>()?, level);
        assert_near(result.out::<f32>()?, &[7.0]);
    }
    Ok(())
}

#[test]
fn validation() -> Result<()> {
    let (attention, inputs) = (Attention::new(), inputs());
    assert!(attention.validate(&Cpu, &inputs)?.passed());
    assert!((Expected::new(&attention, &inputs)?.get("out").unwrap()[[0, 0]] - 7f64).abs() < 1e-6);

    let wrong = [("out", Tensor::from(array![[7.5f32]]))];
    let validation: Validation = Expected::strict(&attention, &inputs)?.check(wrong)?;
    let check: &Check = &validation.checks()[0];
    assert!(!validation.passed() && !check.passed());
    assert_eq!((check.name, &check.index[..]), ("out", &[0, 0][..]));
    let numbers = [check.error, check.found, check.expected, check.tolerance * 1e5];
    assert_near(&numbers.map(|x: f64| x as f32), &[0.5, 7.5, 7.0, 7.0]);
    assert!(validation.to_string().contains(&check.to_string()));
    Ok(())
}

//! Host tensors, layouts and sets of inputs.

use crate::assert_near;
use attnscope::half::{bf16, f16};
use attnscope::ndarray::{CowArray, array};
use attnscope::{Attention, Cpu, DType, Element, Float, Inputs, Layout, Result, Tensor};

#[test]
fn views_and_casts() -> Result<()> {
    let array = array![[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    let tensor = Tensor::from(&array);
    assert_eq!((tensor.dtype(), tensor.shape()), (DType::F32, &[2, 3][..]));
    assert_eq!(Tensor::from(array.view()), Tensor::from(&tensor));
    assert_eq!(Tensor::from(CowArray::from(&array)), tensor);

    let columns = tensor.view().permute(&[1, 0])?.slice(0, 1..3)?.into_owned();
    assert_near(columns.as_array::<f32>()?, &[2.0, 5.0, 3.0, 6.0]);
    assert_eq!(columns.cast(DType::I32).into_array::<i32>()?, array![[2, 5], [3, 6]].into_dyn());
    assert_near(&Tensor::from(&[true, false][..]).to_f32(), &[1.0, 0.0]);
    assert_eq!((bool::DTYPE, DType::Bool.size()), (DType::Bool, 1));
    Ok(())
}

#[test]
fn half_types() -> Result<()> {
    fn mean_of_one_and_three<T: Float>() -> Result<T> {
        let zeros = Tensor::from(array![[0.0f32], [0.0]]).cast(T::DTYPE);
        let v = Tensor::from(array![[1.0f32], [3.0]]).cast(T::DTYPE);
        Ok(Attention::new().forward(&Cpu, &zeros, &zeros, v)?.out::<T>()?[[0, 0]])
    }
    assert_eq!(mean_of_one_and_three::<f16>()?, f16::from_f32(2.0));
    assert_eq!(mean_of_one_and_three::<bf16>()?, bf16::from_f32(2.0));
    assert_eq!(format!("{} {}", DType::F16, DType::BF16), "f16 bf16");
    Ok(())
}

#[test]
fn layouts() -> Result<()> {
    let layout = Layout::new(DType::F16, &[2, 3]).permute(&[1, 0])?;
    assert_eq!(layout, Layout::strided(DType::F16, &[3, 2], &[1, 3])?);
    assert_eq!((layout.dtype(), layout.bytes()), (DType::F16, 12u64));
    assert_eq!([layout.shape(), layout.strides()], [[3, 2], [1, 3]]);
    Ok(())
}

#[test]
fn inputs_by_name() -> Result<()> {
    let mut inputs = Inputs::<Tensor>::default();
    inputs.scores = Some(vec![0.0f32; 2].into());
    *inputs.field_mut("mask").unwrap() = Some(vec![1, 0].into());
    assert!(inputs.q.is_none() && inputs.k.is_none() && inputs.v.is_none());
    assert!(inputs.iter().map(|(name, _)| name).eq(["scores", "mask"]));
    assert_eq!(inputs.map(Tensor::layout).get("mask"), Some(&Layout::new(DType::I32, &[2])));
    assert_eq!(inputs.try_map(|name, x| x.as_array::<f32>().map_err(|_| name)), Err("mask"));
    assert_near(Attention::new().run(&Cpu, &inputs)?.weights()?, &[1.0, 0.0]);
    Ok(())
}

//! Every option, optional tensor and statistic.

use crate::{ENTROPY, LN_3, assert_near};
use attnscope::ndarray::{Array2, Array3, array};
use attnscope::{Attention, Cpu, HeadSummary, Inputs, Mask, Result, Stats, Tensor};
use std::f32::consts::LN_2;

#[test]
fn statistics() -> Result<()> {
    let (q, k, v) = (array![[1.0f32]], array![[0.0], [LN_3]], array![[4.0f32], [8.0]]);
    let result = Attention::new().stats(Stats::all()).forward(&Cpu, &q, &k, &v)?;

    assert_near(result.entropy()?, &[ENTROPY]);
    assert_near(result.lse()?, &[2.0 * LN_2]);
    assert_near(result.max_weight()?, &[0.75]);
    assert_near(result.max_logit()?, &[LN_3]);
    assert_eq!(result.argmax()?[0], 1i32);
    assert_near(result.sink_mass()?, &[0.0]);
    assert_near(result.prefix_mass()?, &[0.25]);
    assert_near(result.visible_keys()?, &[2.0]);
    assert_near(result.weights()?, &[0.25, 0.75]);
    assert_near(result.key_mass()?, &[0.25, 0.75]);
    assert_near(result.visible_queries()?, &[1.0, 1.0]);
    assert_near(result.width_by_position()?, &[ENTROPY.exp()]);

    let head: HeadSummary = result.head_summaries()?[0];
    assert_eq!(head.queries, 1usize);
    let entropies = [head.mean_entropy, head.least_entropy, head.entropy_share, head.mean_width];
    assert_near(&entropies, &[ENTROPY, ENTROPY, ENTROPY / LN_2, ENTROPY.exp()]);
    assert_near(&[head.max_logit, head.sink_mass, head.prefix_mass], &[LN_3, 0.0, 0.25]);

    assert_eq!(result.get("head_summary").unwrap().shape(), [1, 8]);
    assert!(result.iter().any(|(name, tensor)| name == "out" && tensor.shape() == [1, 1]));
    assert_near(&result.into_out::<f32>()?, &[7.0]);
    Ok(())
}

#[test]
fn names_of_statistics() -> Result<()> {
    let per_row = Stats::ENTROPY | Stats::LSE | Stats::MAX_WEIGHT | Stats::MAX_LOGIT;
    let per_row = per_row | Stats::ARGMAX | Stats::SINK_MASS | Stats::PREFIX_MASS;
    let (per_row, per_key) =
        (per_row | Stats::VISIBLE_KEYS, Stats::KEY_MASS | Stats::VISIBLE_QUERIES);
    let all = per_row | per_key | Stats::WEIGHTS | Stats::HEAD_SUMMARY | Stats::WIDTH_BY_POSITION;
    let names = "entropy,lse,max_weight,max_logit,argmax,sink_mass,prefix_mass,visible_keys,\
                 weights,key_mass,visible_queries,head_summary,width_by_position";
    assert_eq!((names.parse::<Stats>()?, all.to_string()), (all, names.to_owned()));
    assert!(all.names().eq(names.split(',')));
    assert_eq!((all.per_row(), all.per_key()), (per_row, per_key));
    assert_eq!("none".parse::<Stats>()?, Stats::empty());
    Ok(())
}

#[test]
fn masks() -> Result<()> {
    let (q, k) = (Array2::<f32>::zeros((3, 1)), Array2::<f32>::zeros((5, 1)));
    for (mask, visible) in [
        (Mask::none(), [5.0, 5.0, 5.0]),
        (Mask::causal(), [3.0, 4.0, 5.0]),
        (Mask::causal().query_offset(0), [1.0, 2.0, 3.0]),
        (Mask::causal().window(2), [2.0, 2.0, 2.0]),
        (Mask::causal().window(2).keep_first(2), [3.0, 4.0, 4.0]),
        (Mask::default().lookahead(1), [4.0, 5.0, 5.0]),
    ] {
        let attention = Attention::new().mask(mask).stats(Stats::VISIBLE_KEYS);
        assert_near(attention.run(&Cpu, &Inputs::from_qk(&q, &k))?.visible_keys()?, &visible);
    }
    Ok(())
}

#[test]
fn options() -> Result<()> {
    for (attention, score, weights) in [
        (Attention::new().scale(2.0), LN_3, [0.1, 0.9]),
        (Attention::new().temperature(0.5), LN_3, [0.1, 0.9]),
        (Attention::new().softcap(LN_3), 100.0, [0.25, 0.75]),
        (Attention::new().softmax_1(), LN_3, [0.2, 0.6]),
    ] {
        assert_near(attention.softmax(&Cpu, vec![0.0, score])?.weights()?, &weights);
    }
    let first_three = Attention::new().prefix(3).stats(Stats::PREFIX_MASS);
    assert_near(first_three.softmax(&Cpu, vec![0.0f32; 4])?.prefix_mass()?, &[0.75]);
    Ok(())
}

#[test]
fn optional_tensors() -> Result<()> {
    let scores = || Inputs::<Tensor>::from_scores(array![[0.0, LN_3]]);
    for (inputs, weights) in [
        (scores().mask(vec![true, false]), [1.0, 0.0]),
        (scores().bias(vec![LN_3, 0.0]), [0.5, 0.5]),
        (scores().temperature(vec![0.5f32]), [0.1, 0.9]),
        (scores().sink(vec![2.0 * LN_2]), [0.125, 0.375]),
        (scores().alibi(vec![LN_3]), [0.1, 0.9]),
        (scores().key_lengths(vec![1]), [1.0, 0.0]),
        (scores().query_lengths(vec![0]), [0.0, 0.0]),
    ] {
        assert_near(Attention::new().run(&Cpu, &inputs)?.weights()?, &weights);
    }
    Ok(())
}

#[test]
fn consecutive_heads_share_keys_and_values() -> Result<()> {
    let (q, v) = (Array3::<f32>::zeros((4, 1, 1)), array![[[1.0f32]], [[2.0]]]);
    let result = Attention::new().forward(&Cpu, &q, &v, &v)?;
    assert_near(result.out::<f32>()?, &[1.0, 1.0, 2.0, 2.0]);
    Ok(())
}

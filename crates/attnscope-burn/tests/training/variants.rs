//! Learned biases, functions, documents, dropout and top keys, against plain operations.

use crate::common::*;
use crate::mha::{X, config, train};
use crate::plain::{Plain, Results, results};
use attnscope_burn::attnscope::functions::Table;
use attnscope_burn::attnscope::{Attention, Mask};
use attnscope_burn::{AttentionInput, MhaInput, MultiHeadAttention, attention};
use burn::module::Module;
use burn::tensor::{Device, Int, Tensor, TensorData};

const N: usize = X[1];

fn integers<const D: usize>(
    values: Vec<i32>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D, Int> {
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// `[1, 1, N, N]`, from each pair's query and key.
fn pairs<T>(of: impl Fn(usize, usize) -> T) -> Vec<T> {
    (0..N * N).map(|pair| of(pair / N, pair % N)).collect()
}

/// `out`, and the gradients of `x`, a bias `[1, 2, 1, N]`, two slopes and a table of `N`.
fn differentiate(
    device: &Device,
    attend: impl Fn(Tensor<4>, Tensor<4>, Tensor<1>, Tensor<1>) -> Results,
) -> Vec<(String, Values)> {
    let [x, bias] =
        [[1, 2, N, 8], [1, 2, 1, N]].map(|shape| random(shape, 1, device).require_grad());
    let [slopes, table] =
        [2, N].map(|len| (random([len], 2, device) * 0.2).detach().require_grad());
    let (out, entropy, _) = attend(x.clone(), bias.clone(), slopes.clone(), table.clone());
    let grads = (weighted_sum(out.clone(), 3) + weighted_sum(entropy, 4)).backward();
    let of_four = [x, bias].map(|x| values(&x.grad(&grads).unwrap()));
    let of_one = [slopes, table].map(|x| values(&x.grad(&grads).unwrap()));
    let all = [values(&out)].into_iter().chain(of_four).chain(of_one);
    ["out", "x", "bias", "slopes", "table"].map(String::from).into_iter().zip(all).collect()
}

#[test]
fn a_bias_slopes_and_a_table_are_learned_through_packed_sequences_and_dense_ones() {
    for is_packed in [false, true] {
        let found = differentiate(&gpu(), |x, bias, slopes, table| {
            let options = Attention::new()
                .mask(Mask::causal())
                .score_mod(|score, _, _, i, j| score + Table::floats(1).at([i - j]));
            let input = AttentionInput::new(x.clone(), x.clone(), x).alibi(slopes).table(1, table);
            let input = match is_packed {
                true => input.query_starts(integers(vec![0, 7, N as i32], [3], &gpu())),
                false => input.bias(bias.clone()),
            };
            let (out, entropy, lse) = results(attention(&options, input).unwrap());
            (out + bias.sum().unsqueeze() * 0.01, entropy, lse)
        });
        let expected = differentiate(&cpu(), |x, bias, slopes, table| {
            let behind = integers(pairs(|i, j| i.saturating_sub(j) as i32), [N * N], &cpu());
            let far = behind.clone().float().reshape([1, 1, N, N]) * slopes.reshape([1, 2, 1, 1]);
            let mut added = table.select(0, behind).reshape([1, 1, N, N]) - far;
            if !is_packed {
                added = added + bias.clone();
            }
            let hidden =
                mask([1, 1, N, N], &cpu(), |[.., i, j]| j > i || (is_packed && j < 7 && i >= 7));
            let plain = Plain { hidden: Some(hidden), bias: Some(added), ..Plain::default() };
            let (out, entropy, lse) = plain.attend(x.clone(), x.clone(), x);
            (out + bias.sum().unsqueeze() * 0.01, entropy, lse)
        });
        assert_all_close(&found, &expected, TOLERANCE);
    }
}

/// T5's bucket of a causal layer with 6 of them up to 12.
fn bucket(behind: usize) -> i32 {
    [1, 2, 3, 5, 8].iter().filter(|&&start| start <= behind).count() as i32
}

#[test]
fn a_layer_joins_its_relative_bias_and_documents_to_the_users_functions() {
    let config = config().with_causal(true).with_sink_tokens(1).with_relative_buckets(Some(6));
    let config = config.with_relative_max_distance(Some(12));
    let found = train(config.init(&gpu()).unwrap(), X, |layer, x| {
        let ids = integers((0..N).map(|token| i32::from(token >= 13)).collect(), [1, N], &gpu());
        let input = MhaInput::self_attn(x)
            .documents(ids)
            .mask_mod(|_, _, i, j| (i - j).ne(4))
            .score_mod(|score, _, h, _, _| score + Table::floats(0).at([h]))
            .table(0, random([2], 5, &gpu()));
        vec![layer.forward(input).unwrap().context]
    });
    let expected = train(config.init(&cpu()).unwrap(), X, |layer: &MultiHeadAttention, x| {
        let buckets = integers(pairs(|i, j| bucket(i.saturating_sub(j))), [N * N], &cpu());
        let relative = layer.relative_bias.as_ref().unwrap().val().select(0, buckets);
        let added = relative.transpose().reshape([1, 2, N, N]) + random([1, 2, 1, 1], 5, &cpu());
        let hidden = mask([1, 1, N, N + 1], &cpu(), |[.., i, key]| {
            key.checked_sub(1).is_some_and(|j| j > i || j + 4 == i || (i >= 13) != (j >= 13))
        });
        let bias = Tensor::cat(vec![Tensor::zeros([1, 2, N, 1], &cpu()), added], 3);
        let sink = layer.sink_tokens.as_ref().unwrap().tokens.val();
        let memory = Tensor::cat(vec![sink.unsqueeze::<3>().repeat_dim(0, 2), x.clone()], 1);
        let heads = |x: Tensor<3>| x.reshape([2, -1, 2, 8]).swap_dims(1, 2);
        let (out, ..) = Plain { hidden: Some(hidden), bias: Some(bias), ..Plain::default() }
            .attend(
                heads(layer.query.forward(x)),
                heads(layer.key.forward(memory.clone())),
                heads(layer.value.forward(memory)),
            );
        vec![layer.output.forward(out.swap_dims(1, 2).reshape(X))]
    });
    assert_all_close(&found, &expected, TOLERANCE);
}

#[test]
fn the_last_queries_alone_get_the_relative_bias_that_they_have_among_all() {
    let layer = config().with_causal(true).with_relative_buckets(Some(8)).init(&gpu()).unwrap();
    let (layer, x) = (seeded(layer, 0), random(X, 0, &gpu()));
    let all = layer.forward(MhaInput::self_attn(x.clone())).unwrap().context;
    let last = layer.forward(MhaInput::new(x.clone().narrow(1, 2, N - 2), x.clone(), x)).unwrap();
    assert_close("context", &values(&last.context), &values(&all.narrow(1, 2, N - 2)), TOLERANCE);
}

#[test]
fn dropout_differs_from_step_to_step_and_is_off_outside_training() {
    let [with, without] = [Some(0.5), None]
        .map(|dropout| seeded(config().with_dropout(dropout).init(&gpu()).unwrap(), 0));
    let x = random(X, 0, &gpu());
    let run = |layer: &MultiHeadAttention, x: &Tensor<3>| {
        values(&layer.forward(MhaInput::self_attn(x.clone())).unwrap().context)
    };
    assert_ne!(run(&with, &x), run(&with, &x));
    let plain = x.without_autodiff();
    assert_eq!(run(&with.valid(), &plain), run(&without.valid(), &plain));
    assert!(config().with_dropout(Some(1.0)).init(&gpu()).is_err());
}

/// `out` is linear in `v`, so its gradient gives the loss back only if both passes drop the same pairs.
#[test]
fn the_backward_pass_drops_the_same_pairs() {
    let [x, v] = [1, 2].map(|seed| random([1, 2, N, 8], seed, &gpu()).require_grad());
    let input =
        AttentionInput::new(x.clone(), x, v.clone()).seed(integers(vec![3, 4], [2], &gpu()));
    let loss = weighted_sum(attention(&Attention::new().dropout(0.5, 0), input).unwrap().out, 3);
    let again = (v.grad(&loss.backward()).unwrap() * v.without_autodiff()).sum();
    assert_close("the loss", &values(&again), &values(&loss), TOLERANCE);
}

#[test]
fn top_keys_follow_the_mask_and_their_weights_sum_to_one() {
    let input = MhaInput::self_attn(random(X, 0, &gpu())).mask_mod(|_, _, i, j| j.eq(i) | j.eq(0));
    let output = config().init(&gpu()).unwrap().forward(input.top_keys(3)).unwrap();
    let top = output.top.unwrap();
    let sums: Vec<i32> = top.keys.sum_dim(3).try_to_vec_as().unwrap();
    // Each query has its own key, the first, and -1.
    assert_eq!(
        sums,
        Vec::from_iter((0..4 * N as i32).map(|row| row % 20 - 1 - i32::from(row % 20 == 0)))
    );
    assert!(values(&top.weights.sum_dim(3)).values.iter().all(|sum| (sum - 1.0).abs() < 1e-5));
}

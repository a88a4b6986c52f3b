//! Each module gives the same bits after a round trip through a file.

use crate::common::*;
use crate::mha::{X, config};
use attnscope_burn::{
    LearnedTokensConfig, MhaInput, MultiHeadAttentionConfig, SigmaReparamLinearConfig,
};
use burn::config::Config;
use burn::module::Module;
use burn::nn::attention as burns;
use burn::tensor::{Device, Tensor};

fn check<M: Module>(
    device: &Device,
    make: impl Fn() -> M,
    run: impl Fn(&M, Tensor<3>) -> Tensor<3>,
) {
    let infer = |module: &M| values(&run(&module.valid(), random(X, 0, device).without_autodiff()));
    let saved = seeded(make(), 0);
    // A training step, whose effect on the power iteration must be saved too.
    run(&saved, random(X, 0, device));

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("module.bpk");
    saved.clone().save_file(&path).unwrap();
    assert_ne!(infer(&make()), infer(&saved));
    let loaded = make().try_load_file(&path).unwrap();
    assert_eq!(infer(&loaded), infer(&saved));

    let [resumed, continued] = [loaded, saved].map(|module| {
        let grads = weighted_sum(run(&module, random(X, 0, device)), 1).backward();
        parameter_gradients(&module, &grads)
    });
    assert!(!resumed.is_empty());
    assert_all_close(&resumed, &continued, TOLERANCE);
}

#[test]
fn multi_head_attention_loads() {
    let config = config()
        .with_learned_sink(true)
        .with_learned_temperature(true)
        .with_sink_tokens(2)
        .with_sigma_reparam(true);
    check(
        &gpu(),
        || config.init(&gpu()).unwrap(),
        |layer, x| layer.forward(MhaInput::self_attn(x)).unwrap().context,
    );
}

#[test]
fn records_pass_between_burns_layer_and_ours() {
    let theirs = || burns::MultiHeadAttentionConfig::new(16, 2).with_dropout(0.0).init(&cpu());
    let run = |layer: &burns::MultiHeadAttention| {
        values(&layer.forward(burns::MhaInput::self_attn(random(X, 0, &cpu()))).context)
    };
    let trained = seeded(theirs(), 0);
    let expected = run(&trained);

    let ours = config().init(&gpu()).unwrap().try_load_record(trained.into_record()).unwrap();
    let found = ours.forward(MhaInput::self_attn(random(X, 0, &gpu()))).unwrap().context;
    assert_close("context", &values(&found), &expected, TOLERANCE);
    assert_eq!(run(&theirs().try_load_record(ours.into_record()).unwrap()), expected);

    let with_sink = config().with_learned_sink(true).init(&cpu()).unwrap();
    let trained = seeded(theirs(), 0);
    let loaded = with_sink.load_record(trained.clone().into_record().allow_partial(true));
    assert_eq!(values(&loaded.key.fold().weight.val()), values(&trained.key.weight.val()));
}

#[test]
fn a_record_of_sigma_reparam_does_not_pass_for_a_plain_one() {
    let make = |on| config().with_sigma_reparam(on).init(&cpu()).unwrap();
    for on in [false, true] {
        assert!(make(on).try_load_record(make(!on).into_record()).is_err());
    }
}

#[test]
fn sigma_reparam_loads() {
    let make = || SigmaReparamLinearConfig::new(16, 8).init(&cpu()).unwrap();
    check(&cpu(), make, |layer, x| layer.forward(x));
}

#[test]
fn learned_tokens_load() {
    let make = || LearnedTokensConfig::new(3, 16).init(&cpu()).unwrap();
    check(&cpu(), make, |tokens, x| tokens.prepend(x).unwrap());
}

#[test]
fn settings_load() {
    let config = config().with_window(Some(7)).with_softcap(Some(30.0)).with_sink_tokens(1);
    let loaded = MultiHeadAttentionConfig::load_binary(config.to_string().as_bytes()).unwrap();
    assert_eq!((loaded.window, loaded.softcap, loaded.sink_tokens), (Some(7), Some(30.0), 1));
}

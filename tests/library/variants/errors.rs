//! Each mistake gets the same error from every backend, and the error names it.

use crate::support::backends::default_backends;
use crate::support::gradients::with_gradients;
use crate::support::inputs::{Shape, normal};
use attnscope::functions::Table;
use attnscope::{Attention, Cpu, Gradients, Stats};

#[test]
fn of_options_functions_and_tables() {
    let (new, qkv) = (Attention::new, || Shape::new(3, 5).qkv());
    let reading = |number| new().score_mod(|x, _, _, i, _| x + Table::floats(number).at([i]));
    let by_integers = new().mask_mod(|_, _, i, j| Table::integers(0).at([i]).lt(j));
    let tiles = by_integers.find_mask_tiles(&Shape::new(3, 6).qkv().table_0(vec![1])).unwrap();
    let long = new().score_mod(|x, _, _, _, _| (0..100_000).fold(x, |x, _| x.tanh()));
    let many_reads =
        new().score_mod(|x, _, _, i, _| (0..9).fold(x, |x, n| x + Table::floats(0).at([i + n])));
    let training = || with_gradients(qkv());
    for (attn, inputs, words) in [
        (new().dropout(1.0, 0), qkv(), "`dropout`"),
        (new().dropout(-0.1, 0), qkv(), "`dropout`"),
        (new().dropout(f32::NAN, 0), qkv(), "`dropout`"),
        (new().dropout(0.1, 0), qkv().seed(vec![1]), "`seed`"),
        (new().top(0), qkv(), "`top`"),
        (new().top(17), qkv(), "1 to 16"),
        (long, qkv(), "MOST_OPERATIONS"),
        (many_reads, qkv().table_0(vec![1f32]), "MOST_FLOAT_READS"),
        (reading(4), qkv(), "table 4"),
        (reading(2), qkv().table_0(vec![1f32]), "`table_2`"),
        (reading(0), qkv().table_0(vec![1]), "f32, f16 or bf16"),
        (reading(0), qkv().table_0(normal(1, &[2, 2])), "rank 1"),
        (reading(0), qkv().table_0(normal(1, &[0])), "no empty axis"),
        (by_integers.clone(), qkv().table_0(vec![1f32]), "i32 or bool"),
        (new().mask_tiles(tiles.clone()), qkv(), "`mask_mod`"),
        (by_integers.clone().mask_tiles(tiles), qkv().table_0(vec![1]), "`mask_tiles`"),
        (by_integers.gradients(Gradients::TABLE_0), training().table_0(vec![1]), "`table_0`"),
        (new().gradients(Gradients::BIAS), training(), "`bias`"),
    ] {
        for (name, backend) in default_backends() {
            let error = attn.run(&*backend, &inputs).unwrap_err().to_string();
            assert!(error.contains(words), "{name}: {error}");
        }
    }
}

#[test]
fn of_results_that_a_call_does_not_give() {
    let inputs = Shape::new(3, 5).qkv().bias(vec![0f32; 5]);
    let error = Attention::new().stats(Stats::TOP_KEYS).partial(&Cpu, &inputs, 0, 5).unwrap_err();
    assert!(error.to_string().contains("top_keys"), "{error}");
    let output = Attention::new().run(&Cpu, &with_gradients(inputs)).unwrap();
    assert!(output.d_bias().unwrap_err().to_string().contains("Attention::gradients"));
    assert!(output.d_table(4).unwrap_err().to_string().contains("0 to 3"));
}

#[test]
fn of_parts_with_different_seeds() {
    let part = |seed, first_key| {
        let inputs = Shape::new(3, 5).qkv().seed(vec![seed, 0]);
        Attention::new().dropout(0.5, 0).partial(&Cpu, &inputs, first_key, 10).unwrap()
    };
    attnscope::finish(&Cpu, &[part(1, 0), part(1, 5)]).unwrap();
    let error = attnscope::finish(&Cpu, &[part(1, 0), part(2, 5)]).unwrap_err();
    assert!(error.to_string().contains("other options"), "{error}");
}

#[test]
fn gradients_parse_from_their_names() {
    let gradients: Gradients = "alibi, BIAS,table-2".parse().unwrap();
    assert_eq!(gradients.to_string(), "bias,alibi,table_2");
    assert!("q".parse::<Gradients>().unwrap_err().to_string().contains("bias,alibi"));
}

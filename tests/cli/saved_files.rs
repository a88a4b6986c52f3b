//! Files as NumPy, safetensors and PyTorch write them, under names as people type them.

use crate::process::{attnscope, exits, fails};
use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{self, Tensor};
use safetensors::Dtype;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

const RUN: &str = "run --backend reference --out result.npz";
const SOFTMAX: &str = "softmax --backend reference --out result.npz";

pub fn saved(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/saved").join(file)
}

#[track_caller]
fn assert_gives_numpys_result(sandbox: &Sandbox, input: impl AsRef<OsStr>) {
    let expected = &tensors::load(&saved("expected.npz"))["out"];
    exits(0, attnscope(sandbox, RUN).arg(input));
    sandbox.load("result.npz")["out"].assert_is(&expected.shape, &expected.values, 1e-6);
}

/// Holds a `.npy` file of scores whose weights are 1/4 and 3/4.
fn with_scores(path: &Path) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save("row.npy", &[("", Tensor::f32(&[2], [0.0, 3f64.ln()]))]);
    let path = sandbox.path("").join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::rename(sandbox.path("row.npy"), path).unwrap();
    sandbox
}

#[track_caller]
fn assert_quarters(sandbox: &Sandbox) {
    sandbox.load("result.npz")["weights"].assert_is(&[2], &[0.25, 0.75], 1e-6);
}

#[test]
fn every_way_to_save_a_call_gives_the_same_result() {
    let files: Vec<_> = fs::read_dir(saved("same")).unwrap().map(|x| x.unwrap().path()).collect();
    assert_eq!(files.len(), 11);
    for file in files {
        println!("{}", file.display());
        assert_gives_numpys_result(&Sandbox::new(), file);
    }
}

#[test]
fn contents_decide_the_format_whatever_the_name() {
    for name in ["A.Npz", "a.SAFETENSORS", "a.npy", "a.pt", "a", "слой 5 注意.npz", "lr=0.1.npz"]
    {
        for original in ["same/clean.npz", "same/torch.safetensors"] {
            let sandbox = Sandbox::new();
            fs::copy(saved(original), sandbox.path(name)).unwrap();
            assert_gives_numpys_result(&sandbox, name);
        }
    }
}

#[test]
fn a_pair_takes_any_path() {
    let mut paths =
        Vec::from(["ROW.NPY", "my runs/слой 5.npy", "lr=0.1/a=b.npy"].map(PathBuf::from));
    // Other systems' disks take only Unicode.
    #[cfg(target_os = "linux")]
    paths.push(<OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(b"caf\xe9.npy").into());
    for path in paths {
        for start in ["", "scores=", "SCORES=", "scores=~/"] {
            let (sandbox, mut argument) = (with_scores(&path), OsStr::new(start).to_owned());
            argument.push(&path);
            let home = ["HOME", "USERPROFILE"].map(|name| (name, sandbox.path("")));
            exits(0, attnscope(&sandbox, SOFTMAX).arg(argument).envs(home));
            assert_quarters(&sandbox);
        }
    }
    Sandbox::new().refuses("run lr=0.1/absent.npz", &["lr=0.1/absent.npz"]);
}

#[test]
fn the_output_takes_any_path_and_letter_case() {
    for (name, usual) in [("итог 1.NPZ", "a.npz"), ("a=b.SafeTensors", "a.safetensors")] {
        let sandbox = with_scores("row.npy".as_ref());
        exits(0, attnscope(&sandbox, "softmax row.npy --backend reference --out").arg(name));
        fs::rename(sandbox.path(name), sandbox.path(usual)).unwrap();
        sandbox.load(usual)["weights"].assert_is(&[2], &[0.25, 0.75], 1e-6);
    }
}

#[test]
fn ambiguous_files_are_refused_with_their_name_and_the_cause() {
    let convert = &["pickle", "torch.load", "save_file", "np.savez"][..];
    let cases = [
        ("positional.npz", &["`arr_0`", "q=q, k=k"][..]),
        ("two_names.npz", &["twice", "`q`", "`Query`"]),
        ("float_mask.npz", &["`mask`", "f32", "`bias`"]),
        ("mask_255.npz", &["`mask`", "255", "1 for visible"]),
        ("bool_bias.npz", &["`bias`", "bool", "`mask`"]),
        ("negative_length.npz", &["`key_lengths`", "-1"]),
        ("huge_length.npz", &["`key_lengths`", "18446744073709551615"]),
        ("float_length.npz", &["`key_lengths`", "f64", "integer"]),
        ("bf16.npz", &["`q`", "bf16", ".safetensors", "astype"]),
        ("complex.npz", &["`q`", "<c8"]),
        ("records.npz", &["`q`", "records"]),
        ("dict.npy", &["pickled", "np.savez"]),
        ("new.pt", convert),
        ("old.bin", convert),
        ("protocol_0.pkl", convert),
        ("protocol_5.dat", convert),
        ("bzip2.npz", &["compression", "savez_compressed"]),
        ("appended.npz", &["same name"]),
        ("q.npy.gz", &["gzip"]),
    ];
    let sandbox = Sandbox::new();
    for (name, phrases) in cases {
        let file = saved(&format!("refused/{name}"));
        fails(attnscope(&sandbox, RUN).arg(file), &[phrases, &[name]].concat());
    }
    let file = saved("refused/two_arrays.npy");
    fails(attnscope(&sandbox, SOFTMAX).arg(file), &["two_arrays.npy", "several arrays"]);
    assert_eq!(sandbox.files(), [""; 0]);

    fs::write(sandbox.path("a.npz"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    sandbox.refuses("run a.npz", &["a.npz", "git lfs pull"]);
}

#[test]
fn python_integers_serve_as_a_length_and_a_temperature() {
    let sandbox = Sandbox::new();
    let scalar = |value| Tensor::new(Dtype::I64, &[], [value]);
    let scores = Tensor::f32(&[3], [0.0, 9f64.ln(), 50.0]);
    sandbox.save(
        "in.npz",
        &[("scores", scores), ("key_lengths", scalar(2.0)), ("temperature", scalar(2.0))],
    );
    sandbox.exits(0, &format!("{SOFTMAX} in.npz"));
    sandbox.load("result.npz")["weights"].assert_is(&[3], &[0.25, 0.75, 0.0], 1e-6);
}

#[test]
fn f64_past_the_range_of_f32_gets_a_note_unless_it_hides_a_key() {
    let sandbox = Sandbox::new();
    let stderr = |score| {
        sandbox.save("in.npy", &[("", Tensor::new(Dtype::F64, &[2], [0.0, score]))]);
        sandbox.exits(0, &format!("{SOFTMAX} in.npy")).stderr
    };
    assert_mentions(&stderr(1e300), &["note:", "in.npy", "1e300", "infinite"]);
    assert_eq!(stderr(f64::MIN), "");
    sandbox.load("result.npz")["weights"].assert_is(&[2], &[1.0, 0.0], 0.0);
}

#[test]
fn values_are_read_as_typed_or_pasted() {
    for list in [
        "-1.0986123,0,-inf",
        "-1.0986123 0 -inf",
        " -1.0986123 , +0,\t-Infinity, ",
        "\u{2212}1.0986123,\u{a0}0, \u{2013}∞",
        "[-1.0986123e+00  0.\r\n -1e300]",
        "(-1.0986123, 0, -inf,)",
        "[[-1.0986123, 0, -inf]]",
        "array([-1.0986123,  0.,  -inf], dtype=float32)",
        "tensor([[-1.0986123,  0.0000,    -inf]], device='cuda:0', grad_fn=<MmBackward0>)",
    ] {
        let sandbox = Sandbox::new();
        exits(0, attnscope(&sandbox, SOFTMAX).args(["--values", list]));
        sandbox.load("result.npz")["weights"].assert_is(&[3], &[0.25, 0.75, 0.0], 1e-6);
    }
}

#[test]
fn ambiguous_values_are_refused() {
    let sandbox = Sandbox::new();
    for (list, cause) in [
        ("1,5 2,5", "decimals with a point"),
        ("[[1, 2], [3, 4]]", "one row"),
        ("[1, 2", "brackets"),
        ("[1 2 ... 9]", "\"...\" is not a number"),
        ("1e39,0", "too large"),
        ("[]", "missing"),
    ] {
        let printed = exits(2, attnscope(&sandbox, SOFTMAX).args(["--values", list]));
        assert_mentions(&printed.stderr, &[cause]);
    }
    sandbox.refuses("softmax --values 1, 2, 3", &["quote"]);
    assert!(!sandbox.exits(2, "softmax --values 1,2 mask=absent.npy").stderr.contains("quote"));
}

#[test]
fn a_table_of_very_many_heads_is_cut_short() {
    let sandbox = Sandbox::new();
    sandbox.save("many.safetensors", &[("scores", Tensor::f32(&[1030, 1, 1], [0.0; 1030]))]);
    let printed = sandbox.exits(0, "softmax many.safetensors --backend reference").stdout;
    assert!(printed.contains("leaves out 6 more heads") && printed.lines().count() < 1040);
}

#[test]
fn one_of_a_thing_is_singular_in_a_reports_errors() {
    let sandbox = Sandbox::new();
    let layer = |keys| ["q", "k"].map(|name| (name, Tensor::f32(&[keys, 1], vec![0.0; keys])));
    sandbox.save("a.npz", &layer(2));
    sandbox.save("b.npz", &layer(1));
    sandbox.refuses("report a.npz b.npz --backend reference", &["it has 1 query, not 2"]);
    sandbox.save_capture("c.safetensors", &layer(1), &[("tokens", r#"["a", "b"]"#)]);
    sandbox.refuses("report c.safetensors --backend reference", &["1 key, but", "2 tokens"]);
}

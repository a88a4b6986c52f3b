//! What the modules for front ends offer beyond the command line, whose tests cover the rest.
#![cfg(all(feature = "report", feature = "bench"))]

use attnscope::bench::{Case, Operation};
use attnscope::files::{self, InputFiles, OutFile, ReadOptions};
use attnscope::front_end::{AnyBackend, ErrorKind, HeadTable, Options};
use attnscope::report::{LayerInMemory, Layers, Report, Settings};
use attnscope::{Cpu, Stats, Tensor};
use attnscope_test_support::gradients::with_gradients;
use attnscope_test_support::inputs::{Shape, plain};
use std::{fs, io};

const LAYER: &str = "assets/gpt2_layer5.safetensors";

#[test]
fn a_capture_gives_its_mask_and_says_so() {
    let mut notes = Vec::new();
    let options = Options { stats: Some(Stats::VISIBLE_KEYS), ..Options::default() };
    let (attention, inputs) = files::load(LAYER, options, |note| notes.push(note)).unwrap();
    let visible = attention.run(&Cpu, &inputs).unwrap().get("visible_keys").unwrap().to_f32();
    assert_eq!(Vec::from_iter(visible.into_iter().take(3)), [1.0, 2.0, 3.0]);
    assert!(notes[0].contains("metadata"), "{notes:?}");
}

#[test]
fn errors_tell_a_missing_file_from_a_damaged_one() {
    let missing = files::load("missing.npz", Options::default(), drop).unwrap_err();
    assert!(
        matches!(missing.kind(), ErrorKind::Io(error) if error.kind() == io::ErrorKind::NotFound)
    );
    assert!(missing.to_string().starts_with("missing.npz: "), "{missing}");

    let cut_short = fs::read(LAYER).unwrap()[..10_000].to_vec();
    let damaged =
        InputFiles::from_safetensors("part", cut_short, &ReadOptions::default()).err().unwrap();
    assert!(matches!(damaged.kind(), ErrorKind::Input(_)), "{damaged:?}");
}

#[test]
fn a_file_changes_only_when_its_draft_is_committed() {
    let folder = tempfile::tempdir().unwrap();
    let out = OutFile::for_tensors(folder.path().join("result.npz"), []).unwrap();
    let tensors = |value: f32| [("entropy", Tensor::from(vec![value]))];
    out.save_tensors(&tensors(1.0)).unwrap();
    out.begin().unwrap().write_tensors(&tensors(2.0)).unwrap();

    let mut saved = InputFiles::open(&[out.path()], &ReadOptions::default()).unwrap();
    assert_eq!(saved.read_floats("entropy").unwrap().to_f32()[0], 1.0);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn layers_in_memory_give_the_findings_of_their_files() {
    let findings = |layers, options| {
        let settings = Settings { options, ..Settings::default() };
        let found =
            Report::new(layers, &settings, &AnyBackend::cpu(), drop, |_, _| {}).unwrap().findings();
        Vec::from_iter(found.sinks.items.iter().map(|sink| (sink.head, sink.text[..5].to_owned())))
    };
    let from_file = findings(
        Layers::find(&[LAYER], &ReadOptions::default(), drop).unwrap(),
        Options::default(),
    );
    let (_, inputs) = files::load(LAYER, Options::default(), drop).unwrap();
    let causal = Options { causal: true, ..Options::default() };
    assert!(!from_file.is_empty());
    assert_eq!(
        findings(Layers::from_tensors([with_gradients(inputs)]).unwrap(), causal),
        from_file
    );

    assert!(Layers::from_tensors::<LayerInMemory>([]).is_err());
    assert!(Layers::from_tensors([Shape::new(2, 2).scores()]).is_err());
}

#[test]
fn every_per_row_statistic_has_a_column() {
    let inputs = Shape::new(3, 5).qk();
    for stat in Stats::all().per_row() {
        let attention = plain().stats(stat);
        let table =
            HeadTable::new(&attention, &inputs, &attention.run(&Cpu, &inputs).unwrap()).unwrap();
        assert!(table.titles.len() > 1 && table.lines[0].len() == table.titles.len(), "{stat}");
    }
}

#[test]
fn a_case_whose_fields_do_not_go_together_is_refused() {
    let [decode, stream] = ["decode", "stream"].map(|name| Case::named(name).unwrap());
    for case in [
        Case { queries: 0, ..decode },
        Case { streamed: true, ..decode },
        Case { keys: 64, ..stream },
        Case { ragged: true, backward: true, ..decode },
        Case { operation: Operation::Softmax, backward: true, ..decode },
    ] {
        let error = case.load(&AnyBackend::cpu()).err().unwrap_or_else(|| panic!("{case:?}"));
        assert!(matches!(error.kind(), ErrorKind::Input(_)), "{error:?}");
    }
    assert!(Case::named("decoder").unwrap_err().to_string().contains("decode-128k"));
}

//! Builds a model of `tests/data/tiny.json` in a temporary folder, and runs the program there.

use attnscope::half::{bf16, f16};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Map, Value, json};
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

pub struct Tiny {
    folder: TempDir,
    /// What transformers computed, which is also `expected.json` in the folder.
    pub case: Value,
}

impl Tiny {
    pub fn new(name: &str) -> Self {
        Self::stored(name, Dtype::F32, 1)
    }

    pub fn stored(name: &str, dtype: Dtype, shards: usize) -> Self {
        let cases: Value = serde_json::from_str(include_str!("../data/tiny.json")).unwrap();
        let tiny = Self { folder: TempDir::new().unwrap(), case: cases[name].clone() };
        std::fs::create_dir(tiny.path("model")).unwrap();
        tiny.write("expected.json", &tiny.case);
        tiny.write("model/config.json", &tiny.case["config"]);
        tiny.write("model/tokenizer.json", tokenizer());
        tiny.write_weights(dtype, shards);
        tiny
    }

    fn write_weights(&self, dtype: Dtype, shards: usize) {
        let tensors: Vec<_> = (self.case["tensors"].as_object().unwrap().iter())
            .map(|(name, entry)| {
                let (seed, shape): (u32, Vec<usize>) =
                    serde_json::from_value(entry.clone()).unwrap();
                (name, weights(name, seed, shape.iter().product(), dtype), shape)
            })
            .collect();
        let mut index = Map::new();
        for shard in 0..shards {
            let file = if shards == 1 {
                "model.safetensors".into()
            } else {
                format!("part-{shard}.safetensors")
            };
            let part = tensors.iter().skip(shard).step_by(shards);
            index.extend(part.clone().map(|(name, ..)| (name.to_string(), json!(file))));
            let views = part.map(|(name, bytes, shape)| {
                (name, TensorView::new(dtype, shape.clone(), bytes).unwrap())
            });
            safetensors::serialize_to_file(views, None, &self.path("model").join(file)).unwrap();
        }
        if shards > 1 {
            self.write("model/model.safetensors.index.json", json!({ "weight_map": index }));
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl ToString) {
        std::fs::write(self.path(name), text.to_string()).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn configure(&self, field: &str, value: Value) {
        let mut config = self.case["config"].clone();
        config[field] = value;
        self.write("model/config.json", config);
    }

    /// The first tokens as text.
    pub fn words(&self, count: usize) -> String {
        let tokens = &self.case["token_ids"].as_array().unwrap()[..count];
        tokens.iter().map(|token| format!("w{token}")).collect::<Vec<_>>().join(" ")
    }

    /// On this model and the reference backend, unless the arguments name others.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_attnscope-llama"));
        command.current_dir(&self.folder).args(arguments.split(' '));
        command
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.path("hf"))
            .env("HF_HUB_CACHE", self.path("hub"));
        for (flag, value) in [("--model", "model"), ("--backend", "reference")] {
            if !arguments.contains(flag) {
                command.args([flag, value]);
            }
        }
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        finish(&mut self.command(arguments), 0).0
    }

    #[track_caller]
    pub fn refuses(&self, arguments: &str, reason: &str) {
        let (stdout, stderr) = finish(&mut self.command(arguments), 2);
        assert!(stdout.is_empty() && stderr.contains(reason), "{arguments}: {stdout}{stderr}");
    }
}

/// Standard output and standard error.
#[track_caller]
pub fn finish(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{stdout}{stderr}");
    (stdout, stderr)
}

/// The generator of `tests/data/tiny.py`.
fn weights(name: &str, mut state: u32, count: usize, dtype: Dtype) -> Vec<u8> {
    let unit = if name.contains("norm") { 64.0 } else { 256.0 };
    let next = |_| {
        state = state.wrapping_mul(1664525).wrapping_add(1013904223);
        let value = ((state >> 24) as f32 - 128.0) / unit;
        match dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        }
    };
    (0..count).flat_map(next).collect()
}

/// Token 7 is the word `w7`. The program must pay no heed to the length limit.
fn tokenizer() -> Value {
    let vocab: Map<_, _> = (0..32).map(|token| (format!("w{token}"), json!(token))).collect();
    json!({
        "version": "1.0",
        "truncation": { "max_length": 3, "strategy": "LongestFirst", "stride": 0 },
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "w0" },
    })
}

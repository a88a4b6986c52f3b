//! A folder to run the binary in, and what a run printed.

use crate::tensors::{self, Tensor, Tensors};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub struct Sandbox(TempDir);

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Holds `qkv.safetensors`: three queries and keys whose scores are all 0, values 1, 2 and 3,
    /// and the `extra` tensors.
    pub fn with_qkv(extra: &[(&str, Tensor)]) -> Self {
        let zeros = Tensor::f32(&[3, 2], [0.0; 6]);
        let qkv =
            [("q", zeros.clone()), ("k", zeros), ("v", Tensor::f32(&[3, 1], [1.0, 2.0, 3.0]))];
        let sandbox = Self::new();
        sandbox.save("qkv.safetensors", &[&qkv, extra].concat());
        sandbox
    }

    /// Holds a copy of one of the repository's files, as `input.safetensors`.
    pub fn with_copy_of(file: &str) -> Self {
        let sandbox = Self::new();
        let original = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
        fs::copy(original, sandbox.path("input.safetensors")).expect(file);
        sandbox
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// Every name in the folder, sorted, hidden ones included.
    pub fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn save(&self, file: &str, tensors: &[(&str, Tensor)]) {
        tensors::save(&self.path(file), tensors);
    }

    /// A safetensors file with capture metadata, whose format is 1 unless `metadata` says otherwise.
    pub fn save_capture(&self, file: &str, tensors: &[(&str, Tensor)], metadata: &[(&str, &str)]) {
        let metadata = [&[("attnscope.format", "1")], metadata].concat();
        tensors::save_with_metadata(&self.path(file), tensors, &metadata);
    }

    pub fn load(&self, file: &str) -> Tensors {
        tensors::load(&self.path(file))
    }

    /// Runs the binary with the words of `line`, and requires this exit status.
    #[track_caller]
    pub fn exits(&self, status: i32, line: &str) -> Printed {
        self.finish(binary(), status, line)
    }

    /// Requires success with this variable set.
    #[track_caller]
    pub fn with_variable(&self, name: &str, value: &str, line: &str) -> Printed {
        let mut command = binary();
        command.env(name, value);
        self.finish(command, 0, line)
    }

    #[track_caller]
    pub fn exits_without_adapter(&self, status: i32, line: &str) -> Printed {
        self.finish(without_adapter(), status, line)
    }

    /// Requires success on the CPU backend, with this many threads and no adapter.
    #[track_caller]
    pub fn on_cpu(&self, threads: usize, line: &str) -> Printed {
        let mut command = without_adapter();
        command.env("RAYON_NUM_THREADS", threads.to_string());
        self.finish(command, 0, &format!("{line} --backend cpu"))
    }

    /// The CPU's line of `devices --json`.
    pub fn cpu(&self) -> Value {
        self.exits_without_adapter(0, "devices --json").json_lines().remove(0)
    }

    /// The CPU's SIMD levels, fastest first.
    pub fn levels(&self) -> Vec<String> {
        serde_json::from_value(self.cpu()["kernels"].take()).unwrap()
    }

    /// Requires success on the kernels, so that a machine with no adapter fails the test.
    #[track_caller]
    pub fn on_gpu(&self, line: &str) -> Printed {
        self.exits(0, &format!("{line} --backend gpu"))
    }

    /// The tensors that a successful run on the kernels writes.
    #[track_caller]
    pub fn results(&self, line: &str) -> Tensors {
        self.on_gpu(&format!("{line} --out result.safetensors"));
        self.load("result.safetensors")
    }

    /// Requires status 2, no results, and an error with each of `phrases`.
    #[track_caller]
    pub fn refuses(&self, line: &str, phrases: &[&str]) {
        let printed = self.exits(2, line);
        assert_eq!(printed.stdout, "", "`{line}` printed results");
        assert_mentions(&printed.stderr, &["error:"]);
        assert_mentions(&printed.stderr, phrases);
    }

    #[track_caller]
    fn finish(&self, mut command: Command, status: i32, line: &str) -> Printed {
        command.env("ATTNSCOPE_TUNING_DIR", self.path("tuning"));
        let output = command.args(line.split_whitespace()).current_dir(&self.0).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|x| String::from_utf8(x).unwrap());
        assert_eq!(output.status.code(), Some(status), "attnscope {line}\n{stdout}\n{stderr}");
        Printed { stdout, stderr }
    }
}

fn binary() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_attnscope"));
    command.env("NO_COLOR", "1");
    command
}

fn without_adapter() -> Command {
    let mut command = binary();
    command.env("WGPU_ADAPTER_NAME", "no such adapter");
    command
}

impl Printed {
    /// The other cells of the first table line that starts with `label`.
    #[track_caller]
    pub fn row(&self, label: &str) -> Vec<&str> {
        let mut lines = self.stdout.lines().map(|line| line.split_whitespace());
        let found = lines.find_map(|mut cells| (cells.next() == Some(label)).then_some(cells));
        found.unwrap_or_else(|| panic!("no line `{label}` in\n{}", self.stdout)).collect()
    }

    /// The number in one of the cells of `row(label)`.
    #[track_caller]
    pub fn number(&self, label: &str, cell: usize) -> f64 {
        self.row(label)[cell].parse().unwrap()
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in\n{text}");
    }
}

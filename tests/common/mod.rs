//! Running the binary as a user would, in a folder of its own.
#![allow(dead_code, reason = "each test file uses its own part")]

pub mod fuzz;
pub mod tiny;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use facekiln::data::{Framing, generated_faces};
use facekiln::tape::Shape;
use serde_json::Value;
use tempfile::TempDir;

/// The flags of a run that takes no time.
pub const QUICK: &str = "--device cpu --input 32x32x1";

/// The papers' parts that the defaults leave out.
pub const PAPER: &str = "--optimizer improved-adam --center-weight 8 --triplet-weight 6 --dropout 0.5";

pub struct Workspace(TempDir);

impl Workspace {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// One with a folder `faces` that holds `p0/0.pgm` and so on, as many for each person as `counts` says.
    pub fn with_faces(counts: &[usize]) -> Self {
        let workspace = Self::new();
        let most = *counts.iter().max().unwrap();
        let faces = generated_faces(counts.len(), most, Framing::exact(Shape::new(48, 40, 1)), 1);
        for (index, pixels) in faces.images().enumerate() {
            let (person, image) = (index / most, index % most);
            if image < counts[person] {
                workspace
                    .write(&format!("faces/p{person}/{image}.pgm"), [b"P5 40 48 255\n", pixels].concat());
            }
        }
        workspace
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        // Overwriting would make ext4 wait for the disk each time.
        _ = fs::remove_file(self.path(name));
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The lines of a run's metrics that record this kind of event.
    pub fn metrics(&self, run: &str, event: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap();
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line["event"] == event).collect()
    }

    /// The binary, with the words of `line` as its arguments.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_facekiln"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command.env("FACEKILN_CACHE", self.path("cache"));
        command
    }

    /// A program, from a shell that first runs `limits`, such as `ulimit -v 2000000 &&`.
    pub fn limited(&self, limits: &str, program: impl AsRef<Path>, line: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{limits} exec \"$0\" {line}")]).arg(program.as_ref());
        command.current_dir(self.0.path()).env("FACEKILN_CACHE", self.path("cache"));
        command
    }

    /// An ignored test of this test program, in a process of its own.
    pub fn own_test(&self, name: &str, limits: &str) -> Command {
        self.limited(
            limits,
            std::env::current_exe().unwrap(),
            &format!("--ignored --exact --nocapture {name}"),
        )
    }

    pub fn run(&self, line: &str) -> Finished {
        Finished::from(&mut self.command(line))
    }

    /// A quick `train --json` on the CPU.
    pub fn train(&self, line: &str) -> Finished {
        self.run(&format!("train {QUICK} --json {line}"))
    }
}

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<&mut Command> for Finished {
    fn from(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }
}

impl Finished {
    /// The one value that a successful command printed.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// For [`Workspace::own_test`], where a name that matches no test would succeed too.
    #[track_caller]
    pub fn assert_test_passed(&self) {
        assert!(
            self.status == Some(0) && self.stdout.contains(" 1 passed"),
            "{}{}",
            self.stdout,
            self.stderr
        );
    }

    /// Asserts the exit status, and that standard error has each of the phrases.
    #[track_caller]
    pub fn assert_ends(&self, status: i32, phrases: &[&str]) {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no {phrase:?} in:\n{}", self.stderr);
        }
    }
}

/// Gives the command a simulated card for its driver.
pub fn simulate(command: &mut Command, card: u32) -> &mut Command {
    let driver = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/simulator");
    assert!(driver.join("libcuda.so").exists(), "these tests need the simulator: run `make test`");
    command.env("LD_LIBRARY_PATH", driver).env("FACEKILN_SIM_ARCH", card.to_string())
}

/// Runs a script of `benches/pytorch`.
pub fn python(script: &str, files: &[&Path]) -> Output {
    let python = std::env::var_os("FACEKILN_PYTHON").expect("FACEKILN_PYTHON names a Python with PyTorch");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/pytorch").join(script);
    // The tests run side by side, and PyTorch's idle threads spin.
    Command::new(python)
        .env("OMP_NUM_THREADS", "1")
        .arg(script)
        .args(files)
        .output()
        .expect("FACEKILN_PYTHON can be run")
}

#[track_caller]
pub fn assert_success(output: &Output) {
    print!("{}", String::from_utf8_lossy(&output.stdout));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

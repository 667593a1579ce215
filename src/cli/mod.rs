//! The command line. Each command parses its flags, calls the library and prints.

mod align;
mod calibrate;
mod compare;
mod completions;
mod data;
mod doctor;
mod embed;
mod enroll;
mod eval;
mod export;
mod faces;
mod help;
mod identify;
mod import;
mod inspect;
mod memory_limit;
mod output;
mod pack;
mod pages;
mod profile;
mod progress;
mod ranks;
mod report;
mod reproduce;
mod resume;
mod signals;
mod summary;
mod train;
mod validate;

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use clap::{Args, FromArgMatches, Parser, Subcommand};
use facekiln::backend::{BUILT_WITH, Device, DeviceChoice, Kernels, Tuned, Tuner, serve_tuner};
use facekiln::tape::Precision;
use facekiln::train::{Idle, Settings};

use output::note;

const MAX_THREADS: u64 = 1024;

#[derive(Parser)]
#[command(version, about, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    /// Train a network on a set of faces, or on generated ones
    #[command(allow_negative_numbers = true)]
    Train(Box<train::Arguments>),
    /// Draw one page of several runs
    Report(report::Arguments),
    /// Show what a set of faces holds, and what is wrong with it
    Inspect(inspect::Arguments),
    /// Decode a large set once, into one file that trains fast
    Pack(pack::Arguments),
    /// Cut aligned faces from photos with landmarks
    Align(align::Arguments),
    /// Score a model: by naming a set's images, or on pairs
    Eval(eval::Arguments),
    /// Set a model's threshold, from people that it was not trained on
    Calibrate(calibrate::Arguments),
    /// Say how alike two faces are
    Compare(compare::Arguments),
    /// Add people to a gallery, list them or remove them
    #[command(alias = "enrol")]
    Enroll(enroll::Arguments),
    /// Name each face, from a gallery or from the people that the model was trained on
    Identify(identify::Arguments),
    /// Save an embedding of each image
    Embed(embed::Arguments),
    /// Make a model of a LightCNN's or a ResNet-18's weights from PyTorch
    Import(import::Arguments),
    /// Save a model as ONNX
    Export(export::Arguments),
    /// Time the passes of a training step, by batch size
    Profile(profile::Arguments),
    /// Repeat one of the papers' experiments, and judge its claims
    Reproduce(reproduce::Arguments),
    /// Check every kernel, and a whole step of each model, against the f64 reference
    Validate(validate::Arguments),
    /// Check the cards, the driver and this build, and say how to mend what is wrong
    Doctor,
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Arguments),
    #[command(name = Tuner::COMMAND, hide = true)]
    TryKernels,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    device: DeviceChoice,
    /// The type of activations [default: bf16 on a GPU that has it, else f32]
    #[arg(long, global = true)]
    precision: Option<Precision>,
    /// Forces one family of a GPU's convolution kernels [default: tuned for each layer]
    #[arg(long, global = true, value_name = "FAMILY")]
    kernels: Option<Kernels>,
    /// The CPU threads to use [default: all]
    #[arg(long, global = true, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS))]
    threads: Option<usize>,
    /// Print the result as one JSON value
    #[arg(long, global = true)]
    json: bool,
}

impl Global {
    /// Opens the device, and says which it is and in what precision it will compute.
    fn open_device(
        &self,
        asked: Option<Precision>,
        forced: Option<Kernels>,
        recorded: Option<&Tuned>,
    ) -> Result<(Device, Precision), Failure> {
        let device = self.open_untuned(forced)?;
        let precision = device.precision(asked).map_err(Failure::Usage)?;
        announce(&device, &[precision]);
        if forced.is_some() {
            return Ok((device, precision));
        }
        // A program that cannot be found makes tuning fail, which is reported and does not stop the run.
        let tuner = Tuner::new(env::current_exe().unwrap_or_default());
        Ok((
            device.tuned_by(Tuner { recorded: recorded.cloned(), report: |message| note(message), ..tuner }),
            precision,
        ))
    }

    fn open_untuned(&self, forced: Option<Kernels>) -> Result<Device, Failure> {
        let device = Device::open(self.device)?;
        // `cargo install` hides the build's own warning.
        if BUILT_WITH.is_none() && self.device == DeviceChoice::Auto {
            note("this build has no GPU kernels: `facekiln doctor` says how to get them");
        }
        match forced {
            // The family comes from a file, which may be that of a run on a GPU.
            Some(_) if device.is_cpu() && self.kernels.is_none() => Ok(device),
            Some(family) => device.forced_to(family).map_err(Failure::Usage),
            None => Ok(device),
        }
    }
}

fn announce(device: &Device, precisions: &[Precision]) {
    let precisions: Vec<String> = precisions.iter().map(Precision::to_string).collect();
    note(format!("device: {device}, precision: {}", precisions.join(" and ")));
}

fn note_idle(settings: &Settings) {
    for Idle { flag, needs } in &settings.idle {
        note(format!("ignoring --{flag}: it has an effect only with {needs}"));
    }
}

/// Why a command stopped, which decides the exit status.
enum Failure {
    Usage(anyhow::Error),
    Other(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

pub fn main() -> ExitCode {
    let parsed = Cli::from_arg_matches(&help::command().get_matches()).unwrap_or_else(|error| error.exit());
    let (error, status) = match run(parsed) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Other(error)) => (error, 1),
        Err(Failure::Usage(error)) => (error, 2),
    };
    note(format!("error: {error:#}").trim_end());
    ExitCode::from(status)
}

fn run(Cli { command, global }: Cli) -> Result<(), Failure> {
    if let Some(threads) = global.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().map_err(anyhow::Error::from)?;
    }
    match command {
        Command::Train(arguments) => train::run(*arguments, &global),
        Command::Report(arguments) => Ok(report::run(arguments, &global)?),
        Command::Inspect(arguments) => inspect::run(arguments, &global),
        Command::Pack(arguments) => pack::run(arguments, &global),
        Command::Align(arguments) => Ok(align::run(arguments, &global)?),
        Command::Eval(arguments) => eval::run(arguments, &global),
        Command::Calibrate(arguments) => calibrate::run(arguments, &global),
        Command::Compare(arguments) => compare::run(arguments, &global),
        Command::Enroll(arguments) => enroll::run(arguments, &global),
        Command::Identify(arguments) => identify::run(arguments, &global),
        Command::Embed(arguments) => embed::run(arguments, &global),
        Command::Import(arguments) => import::run(arguments, &global),
        Command::Export(arguments) => export::run(arguments, &global),
        Command::Profile(arguments) => profile::run(arguments, &global),
        Command::Reproduce(arguments) => reproduce::run(arguments, &global),
        Command::Validate(arguments) => validate::run(arguments, &global),
        Command::Doctor => Ok(doctor::run(&global)?),
        Command::Completions(arguments) => Ok(completions::run(arguments, &global)?),
        Command::TryKernels => Ok(serve_tuner(global.device)?),
    }
}

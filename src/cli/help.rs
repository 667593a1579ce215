//! The examples in each `--help`, and what `--version` says.

use clap::builder::styling::Styles;
use clap::{Command, CommandFactory};
use facekiln::backend::BUILT_WITH;

use super::Cli;

/// What follows `facekiln`, and what that does. The first word says whose help shows it.
#[rustfmt::skip]
const EXAMPLES: &[(&str, &str)] = &[
    ("train faces --out run", "Train on a folder that has a subfolder for each person"),
    ("train faces --out run --resume", "Go on after Ctrl-C or a crash"),
    ("train faces --out lmrn --model lmrn --holdout 2", "Train L-MRN, and score it on two images a person"),
    ("train family --out tuned --init run/model.safetensors", "Fine-tune a model on other people"),
    ("train emore.pack --out big --gpus 8 --batch-size 64 --warmup 1000", "Train on eight GPUs, 512 images a step"),
    ("report run lmrn --out both.html", "Lay two runs over each other"),
    ("inspect faces", "Count the people, the duplicates and the damaged files"),
    ("inspect faces --sheet samples.png", "Also draw what the network will see"),
    ("pack faces_emore/train.rec --model lmrn --out emore.pack", "Decode a large set once, for many runs"),
    ("align photos --landmarks points.txt --out crops", "Cut 112×112 crops, by five points a face"),
    ("eval run/model.safetensors faces", "Name each image, and count how often that is right"),
    ("eval run/model.safetensors lfw --pairs pairs.txt", "Score pairs of faces over ten folds"),
    ("calibrate run/model.safetensors others --far 0.01", "Let one stranger in a hundred pass"),
    ("compare run/model.safetensors a.jpg b.jpg", "Say whether two faces are one person"),
    ("enroll run/model.safetensors staff --gallery staff.gallery", "Add everyone in a folder"),
    ("enroll run/model.safetensors ann.jpg --name Ann --gallery staff.gallery", "Add one photo"),
    ("enroll run/model.safetensors --gallery staff.gallery --remove Ann", "Take a person out"),
    ("identify run/model.safetensors visitor.jpg --gallery staff.gallery", "Name a face from a gallery"),
    ("identify run/model.safetensors visitor.jpg", "Name it from the people that the model was trained on"),
    ("embed run/model.safetensors photos --out photos.npy", "Save a row of unit length for each image"),
    ("import lightcnn.pth.tar --out lightcnn.safetensors", "Convert a checkpoint of PyTorch"),
    ("export run/model.safetensors --out faces.onnx --embedding-only", "Export all but the classifier"),
    ("profile --model lmrn --batch-size 10,20,40", "Time each pass at three batch sizes"),
    ("profile --batch-size 1 --inference --layers", "Time each layer on one image"),
    ("reproduce optimizers faces --out study --seeds 3", "Compare the optimizers over three seeds"),
    ("validate", "Run every check, as the first thing to do on a new GPU"),
    ("validate --only f32/dropout", "Run only some checks"),
    ("doctor", "See why a GPU is not used"),
    ("completions bash > ~/.local/share/bash-completion/completions/facekiln", "Complete in bash"),
    ("completions fish > ~/.config/fish/completions/facekiln.fish", "Complete in fish"),
];

/// The commands whose first examples the main help shows.
const FIRST_STEPS: [&str; 3] = ["doctor", "train", "identify"];

pub fn command() -> Command {
    let kernels = BUILT_WITH.map_or("no GPU kernels".into(), |it| format!("GPU kernels from CUDA {it}"));
    // clap keeps only static text.
    let version: &str = format!("{}\n{kernels}", env!("CARGO_PKG_VERSION")).leak();
    let first_steps = FIRST_STEPS.into_iter().filter_map(|name| examples_of(name).next());
    Cli::command().long_version(version).after_help(section(first_steps)).mut_subcommands(|command| {
        let examples = section(examples_of(command.get_name()));
        command.after_help(examples)
    })
}

fn examples_of(command: &str) -> impl Iterator<Item = (&str, &str)> {
    EXAMPLES.iter().copied().filter(move |(line, _)| line.split(' ').next() == Some(command))
}

fn section<'a>(examples: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let heading = *Styles::default().get_header();
    let examples: String =
        examples.map(|(line, does)| format!("\n  # {does}\n  facekiln {line}\n")).collect();
    format!("{heading}Examples:{heading:#}{examples}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_declared_soundly() {
        command().debug_assert();
    }

    #[test]
    fn every_help_has_examples_and_each_parses() {
        for (line, _) in EXAMPLES {
            let words = ["facekiln"].into_iter().chain(line.split(' ').take_while(|&word| word != ">"));
            command().try_get_matches_from(words).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
        for shown in command().get_subcommands_mut().filter(|it| !it.is_hide_set()) {
            let example = format!("\n  facekiln {}", shown.get_name());
            assert!(shown.render_help().to_string().contains(&example), "EXAMPLES lacks{example}");
        }
    }
}

//! Mutated checkpoints, models and config files, read under limits on memory and on processor time.
#![cfg(target_os = "linux")]

mod common;

use std::{env, fs};

use common::tiny::{Tiny, sealed};
use common::{Finished, Workspace};
use facekiln::backend::Device;
use facekiln::random::{Purpose, Random};
use facekiln::train::{Checkpoint, Flags, Length, ModelFile, Pretrained, Settings};

const WORDS: [&str; 22] = [
    "0",
    "-1",
    "19",
    "4294967295",
    "18446744073709551615",
    "1e999",
    "nan",
    "null",
    "true",
    "\"",
    "'",
    "\\",
    "[",
    "]",
    "{",
    "}",
    "=",
    ",",
    "\n",
    "[]",
    "0,99999999999",
    "1979-05-27",
];

/// Changes a few places, as a rule whole words, so that most mutants get past the syntax.
fn mutated(original: &[u8], random: &mut Random) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..=random.below(2) {
        let start = random.below(bytes.len() + 1);
        let is_word = |byte: &&u8| byte.is_ascii_alphanumeric();
        let word = start - bytes[..start].iter().rev().take_while(is_word).count()
            ..start + bytes[start..].iter().take_while(is_word).count();
        let (range, other) =
            (start..bytes.len().min(start + random.below(40)), WORDS[random.below(WORDS.len())]);
        match random.below(12) {
            0 => bytes.truncate(start),
            1 => drop(bytes.drain(range)),
            2 => drop(bytes.splice(start..start, bytes[range].to_vec())),
            3 => drop(bytes.splice(word, [random.word() as u8])),
            4 => drop(bytes.splice(word, other.repeat(5000).bytes())),
            _ => drop(bytes.splice(word, other.bytes())),
        }
    }
    bytes
}

/// Changes the header of a safetensors file and mends its length, or else changes any byte.
fn mutated_tensors(file: &[u8], random: &mut Random) -> Vec<u8> {
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    if random.below(8) == 0 {
        let mut bytes = file.to_vec();
        bytes[random.below(file.len()) >> random.below(12)] = random.word() as u8;
        return bytes;
    }
    let header = mutated(header, random);
    [&(header.len() as u64).to_le_bytes(), &header[..], data].concat()
}

/// Both outcomes have to occur, or the mutants would not be reaching the reader.
fn fuzz(name: &str, mut read_mutant: impl FnMut(&mut Random) -> anyhow::Result<()>) {
    let rounds = env::var("FACEKILN_FUZZ_ROUNDS").map_or(1500, |rounds| rounds.parse().unwrap());
    let mut random = Random::new(1, Purpose::Validation, 0);
    let accepted = (0..rounds).filter(|_| read_mutant(&mut random).is_ok()).count();
    println!("{name}: {accepted} of {rounds} accepted");
    assert!((1..rounds).contains(&accepted));
}

#[test]
#[ignore = "the next test runs it, under limits"]
fn read_mutants() {
    let (workspace, mut tiny) = (Workspace::new(), Tiny::new());
    let path = workspace.path("mutant");
    let config = Settings::new(Flags::default()).unwrap().to_toml(None).unwrap()
        + "data = 'faces'\ninit = \"a/b\"\ntuned.card = 'x'\ntuned.choices.y = { kernel = 'z', parts = 1 }\n";
    fuzz("config", |random| {
        fs::write(&path, mutated(config.as_bytes(), random)).unwrap();
        let settings = Settings::new(Flags::default().over_file(&path)?)?;
        assert_eq!(settings.changes_to(&settings)?, [""; 0]);
        Ok(())
    });

    tiny.recipe.length = Length::Steps(9);
    let record = tiny.run(&Device::CPU, None, 7);
    fuzz("checkpoint", |random| {
        let Checkpoint { run, state } =
            Checkpoint::from_bytes(&sealed(mutated_tensors(&record.checkpoints[0], random)))?;
        run.read_settings()?;
        let mut trainer = tiny.trainer(&Device::CPU, None);
        trainer.restore(state)?;
        trainer.run(|_| Ok(())).map(drop)
    });

    let Tiny { network, data, .. } = &tiny;
    ModelFile { architecture: None, network, data, outcome: &record.outcome }
        .save(&workspace.path("model"))
        .unwrap();
    let model = workspace.read("model");
    fuzz("model", |random| {
        fs::write(&path, mutated_tensors(&model, random)).unwrap();
        Pretrained::read(&path)?.into_weights(network, &data.classes, 0).map(drop)
    });
}

#[test]
fn no_reader_panics_hangs_or_takes_2_gb() {
    let workspace = Workspace::new();
    let mut fuzzing = workspace.own_test("read_mutants", "ulimit -v 2000000 && ulimit -t 600 &&");
    // Each thread takes address space for its stack and its heap.
    let finished = Finished::from(fuzzing.env("RAYON_NUM_THREADS", "1"));
    finished.assert_test_passed();
    print!("{}", finished.stdout);
}

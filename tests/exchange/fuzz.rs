//! Mutated files of weights, and timm's config.
#![cfg(target_os = "linux")]

use facekiln::files::{ImportOptions, import};

use super::common::fuzz::{assert_passes_under_limits, fuzz, mutated, mutated_tensors};
use super::import::TIMM_CONFIG;
use super::*;

/// Mostly a pickle's instructions.
const TOKENS: [&[u8]; 14] = [
    b"(",
    b"t",
    b"R",
    b"Q",
    b"b",
    b"2",
    b"N",
    b"q\x01",
    b"h\x01",
    b"\x81",
    b"\x85",
    b"J\0\0\0\0",
    b"HalfStorage",
    b"module.",
];

#[test]
fn no_reader_panics_hangs_or_takes_2_gb() {
    assert_passes_under_limits("fuzz::read_mutants");
}

#[test]
#[ignore = "the test before runs it, under limits"]
fn read_mutants() {
    let workspace = Workspace::new();
    let read = |bytes: Vec<u8>| {
        workspace.write("mutant", bytes);
        import(&workspace.path("mutant"), &ImportOptions::default())
    };
    let network = small().network(3, 0.0).unwrap();
    let object = pickle::checkpoint(pickle::state_dict(&network, "module.", &[]));
    let (legacy, zip, plain) =
        (pickle::legacy(&object), pickle::zip(&object), safetensors(&state_dict(small())));
    fuzz("pickle", |random| read(pickle::zip(&mutated(&object, &TOKENS, random))));
    fuzz("legacy", |random| {
        let (pickles, storage) = legacy.split_at(object.len() + 100);
        read([&mutated(pickles, &TOKENS, random), storage].concat())
    });
    fuzz("zip", |random| {
        let (members, directory) = zip.split_at(zip.len() - 300);
        read([members, &mutated(directory, &[b"PK\x01\x02"], random)].concat())
    });
    fuzz("safetensors", |random| read(mutated_tensors(&plain, random)));

    // This ResNet lacks most tensors, which shows only once the config has been followed.
    let tensor = |dimensions: &[usize]| pickle::view(0, dimensions, &vec![0; dimensions.len()]);
    let (stem, classifier) = (tensor(&[64, 3, 7, 7]), tensor(&[3, 512]));
    let object = [("conv1.weight", stem), ("layer1.0.conv1.weight", tensor(&[1])), ("fc.weight", classifier)];
    let resnet = pickle::zip(&pickle::dict(object));
    fuzz("config", |random| {
        workspace.write("config.json", mutated(TIMM_CONFIG.as_bytes(), &[], random));
        let error = read(resnet.clone()).unwrap_err();
        if format!("{error:#}").contains("bn1.weight") { Ok(()) } else { Err(error) }
    });
}

//! Mutated checkpoints, models and config files, read under limits on memory and on processor time.
#![cfg(target_os = "linux")]

mod common;

use common::Workspace;
use common::fuzz::{assert_passes_under_limits, fuzz, mutated, mutated_tensors};
use common::tiny::{Tiny, sealed};
use facekiln::backend::Device;
use facekiln::train::{Checkpoint, Flags, Length, ModelFile, Pretrained, Settings};

#[test]
#[ignore = "the next test runs it, under limits"]
fn read_mutants() {
    let (workspace, mut tiny) = (Workspace::new(), Tiny::new());
    let path = workspace.path("mutant");
    let config = Settings::new(Flags::default()).unwrap().to_toml(None).unwrap()
        + "data = 'faces'\ninit = \"a/b\"\ntuned.card = 'x'\ntuned.choices.y = { kernel = 'z', parts = 1 }\n";
    fuzz("config", |random| {
        workspace.write("mutant", mutated(config.as_bytes(), &[b"1979-05-27"], random));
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
        workspace.write("mutant", mutated_tensors(&model, random));
        Pretrained::read(&path)?.into_weights(network, &data.classes, 0).map(drop)
    });
}

#[test]
fn no_reader_panics_hangs_or_takes_2_gb() {
    assert_passes_under_limits("read_mutants");
}

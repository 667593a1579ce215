//! What `train --resume` checks before it goes on.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use facekiln::data::{Dataset, Manifest, Split};
use facekiln::files::FileTensors;
use facekiln::tape::Rank;
use facekiln::train::{Checkpoint, Flags, RunFolder, Settings, Trainer};

use super::Failure;
use super::output::note;

/// A run that was started before, with settings that have not changed.
pub struct Earlier {
    pub folder: RunFolder,
    pub checkpoint: Option<Checkpoint<FileTensors>>,
}

impl Earlier {
    /// The run in `out` and its settings, if one was started there. The `given` flags may repeat them. Only rank 0
    /// locks the folder and reads the checkpoint.
    pub fn find(out: &Path, given: &Flags, rank: Rank) -> Result<Option<(Self, Settings)>, Failure> {
        let found = if rank.leads() {
            RunFolder::reopen(out, |message| note(message))?
        } else {
            RunFolder::visit(out)
        };
        let Some(folder) = found else {
            // With no setting at all, a slip in --out is likelier than a wish for generated faces.
            if (Flags { precision: None, kernels: None, ..given.clone() }) == Flags::default() {
                Err(anyhow!("{out:?} holds no run to resume: give its data and settings to start it"))?;
            }
            note(format!("{out:?} holds no run yet, so this one starts from the beginning"));
            return Ok(None);
        };
        let over_config = |flags: Flags| flags.over_file(&folder.config_path()).and_then(Settings::new);
        let saved = over_config(Flags::default())?;
        // It may also make up for another number of GPUs.
        let accumulate = given.accumulate.filter(|&each| each as usize * rank.count != saved.recipe.batches);
        let mut settings =
            over_config(Flags { tuned: None, accumulate, ..given.clone() }).map_err(Failure::Usage)?;
        check_settings(&saved, &settings, out, &folder)?;
        settings.keep_streaming();

        let checkpoint = if folder.is_finished() || !rank.leads() { None } else { folder.checkpoint()? };
        if let Some(Checkpoint { run, .. }) = &checkpoint {
            // Someone may have edited config.toml, or brought in another run's checkpoint.
            let trained =
                run.read_settings().with_context(|| format!("cannot use the checkpoint in {out:?}"))?;
            check_settings(&trained, &settings, out, &folder)?;
        }
        Ok(Some((Self { folder, checkpoint }, settings)))
    }

    pub fn check_images(&self, data: &Dataset, split: &Split) -> Result<()> {
        if let Some(change) = self.folder.changed_images(data, split)? {
            bail!("cannot resume, since the data has changed: {change}. Put it back, or give another --out");
        }
        let is_same = self
            .checkpoint
            .as_ref()
            .is_none_or(|it| it.run.data == Manifest::digest_of(Manifest::lines(data, split)));
        ensure!(is_same, "cannot resume, since the checkpoint was trained on other data");
        Ok(())
    }

    /// Brings a new trainer to where the run stopped.
    pub fn hand_over(self, trainer: &mut Trainer, engine: &str) -> Result<RunFolder> {
        let Some(Checkpoint { run, state }) = self.checkpoint else {
            note("the run has no checkpoint, so it starts again");
            return Ok(self.folder);
        };
        let path = self.folder.checkpoint_path().unwrap_or_default();
        trainer.restore(state).with_context(|| format!("cannot resume from {path:?}"))?;
        note(format!("resuming after step {} of {}", trainer.taken(), trainer.steps()));
        if run.engine != engine {
            note(format!(
                "the checkpoint is from {}, so the bits may differ from an unbroken run's",
                run.engine
            ));
        }
        Ok(self.folder)
    }
}

fn check_settings(before: &Settings, now: &Settings, out: &Path, folder: &RunFolder) -> Result<()> {
    let changes = before.changes_to(now)?;
    let weights = folder.is_finished().then(|| folder.model_path()).or_else(|| folder.checkpoint_path());
    let further = weights.map(|path| format!(", and --init {path:?} to train these weights further"));
    ensure!(
        changes.is_empty(),
        "cannot resume {out:?} with other settings: {}. For a new run give another --out without --resume{}",
        changes.join("; "),
        further.unwrap_or_default()
    );
    Ok(())
}

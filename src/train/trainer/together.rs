//! What the ranks of a run settle between them, and how they share its samples out.

use anyhow::{Result, ensure};

use super::Trainer;
use crate::backend::Team;
use crate::data::{Dataset, Manifest, Sampler, Split, Unreadable};
use crate::tape::{Precision, Sample, Share};
use crate::train::{Event, Recipe, RunIdentity, Settings, json_lines};

/// Fails on a rank whose release, precision, settings or data are not rank 0's. The others then wait for it for ever, so its
/// failure has to end them. It comes before the [`Trainer`], whose collectives depend on them.
pub fn check_ranks_agree(
    team: &Team,
    settings: &Settings,
    precision: Precision,
    data: &Dataset,
) -> Result<()> {
    if team.rank().count == 1 {
        return Ok(());
    }
    let split = Split::new(data, settings.recipe.holdout, settings.recipe.seed);
    let own = RunIdentity {
        settings: settings.to_toml(None)?,
        data: format!("{} {}", Manifest::digest_of(Manifest::lines(data, &split)), data.is_streamed()),
        classes: data.classes.clone(),
        engine: format!("facekiln {} in {precision}", env!("CARGO_PKG_VERSION")),
    };
    let first: RunIdentity = serde_json::from_slice(&team.broadcast(|| Ok(serde_json::to_vec(&own)?))?)?;
    ensure!(first.engine == own.engine, "it runs {}, and rank 0 {}", own.engine, first.engine);
    let changes = first.read_settings()?.changes_to(settings)?;
    ensure!(changes.is_empty(), "its settings are not rank 0's: {}", changes.join("; "));
    ensure!(
        (&first.data, &first.classes) == (&own.data, &own.classes),
        "its data is not rank 0's: all ranks need the same images under the same names, and the same --stream"
    );
    // No rank goes on until all have passed.
    team.gather(&[0_u8]).map(drop)
}

impl Trainer<'_> {
    /// Gives every rank the state of rank 0, which alone has to be restored or started from a model.
    pub fn follow_first_rank(&mut self) -> Result<()> {
        if self.team().rank().leads() {
            self.draw_weights()?;
        }
        self.session.follow_first_rank()?;
        let counts = self.team().broadcast(|| Ok(serde_json::to_vec(&(self.taken, self.tally))?))?;
        (self.taken, self.tally) = serde_json::from_slice(&counts)?;
        self.has_weights = true;
        Ok(())
    }

    /// Names the damaged images that any rank has met since the last call.
    pub(super) fn report_left_out(&mut self, report: &mut impl FnMut(Event) -> Result<()>) -> Result<()> {
        let Some(conveyor) = &self.conveyor else { return Ok(()) };
        let lines = self.team().concatenate(json_lines(conveyor.loader.left_out())?)?;
        let images = serde_json::Deserializer::from_slice(&lines).into_iter();
        let mut images: Vec<Unreadable> = images.collect::<Result<_, _>>()?;
        images.retain(|image| self.left_out.insert(image.clone()));
        if images.is_empty() { Ok(()) } else { report(Event::LeftOut(&images)) }
    }
}

/// It draws a whole step as one batch. A set that is smaller than that shrinks each of the step's batches alike.
pub(super) fn sampler(data: &Dataset, split: &Split, recipe: &Recipe) -> Result<Sampler> {
    let drawing = |images| Sampler::new(data, &split.train, recipe.augment, images, recipe.seed);
    let (batches, whole) = (recipe.batches, drawing(recipe.batches * recipe.batch)?);
    let batch = whole.batch() / batches;
    ensure!(batch > 0, "the set's {} images are too few for {batches} batches a step", split.train.len());
    if whole.batch() == batches * batch { Ok(whole) } else { drawing(batches * batch) }
}

/// The samples of this rank's passes, out of those of whole steps.
pub(super) fn own_samples(steps: Vec<Sample>, share: Share, batch: usize) -> Vec<Sample> {
    if share.passes() == share.batches && share.first() == 0 {
        return steps;
    }
    let passes = steps.chunks(share.batches * batch).flat_map(|step| {
        (0..share.passes()).flat_map(move |pass| &step[share.batch(pass) * batch..][..batch])
    });
    passes.copied().collect()
}

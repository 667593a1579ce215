//! From flags to a whole, checked set of settings, with each model's defaults.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::recipe::Range;
use super::{Flags, Length, LossKind, Recipe, StepFlags};
use crate::backend::{Kernels, Tuned};
use crate::data::{Dataset, Framing, Images, Preprocessing, Progress, are_many, generated_faces};
use crate::models::{Architecture, Model};
use crate::tape::{Loss, Network, Optimizer, OptimizerKind, Precision};

const LIGHTCNN_EPOCHS: u32 = 14;
const GENERATED_PEOPLE: usize = 16;
const GENERATED_IMAGES_EACH: usize = 8;

/// Everything that decides a run of a built-in model.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub architecture: Architecture,
    pub dropout: f64,
    pub recipe: Recipe,
    /// The settings that were given and dropped.
    pub idle: Vec<Idle>,
    /// The flags, with the default of each that applies filled in.
    pub(super) flags: Flags,
}

/// A setting that was given where it has no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Idle {
    pub flag: &'static str,
    pub needs: &'static str,
}

/// Collects the idle settings.
struct Sieve {
    /// Lets them override their defaults all the same, so that their ranges can be checked.
    keeps_values: bool,
    idle: Vec<Idle>,
}

impl Sieve {
    fn only(&mut self, holds: bool, needs: &'static str) -> Scope<'_> {
        Scope { holds: holds || self.keeps_values, needs, idle: &mut self.idle }
    }
}

/// A condition under which some flags apply.
struct Scope<'a> {
    holds: bool,
    needs: &'static str,
    idle: &'a mut Vec<Idle>,
}

impl Scope<'_> {
    /// Where the flag applies it overrides `value`, or else records that default. Elsewhere it is dropped.
    fn take<T: Copy>(&mut self, flag: &'static str, given: &mut Option<T>, value: &mut T) -> &mut Self {
        if self.holds {
            *value = *given.get_or_insert(*value);
        } else if given.take().is_some() {
            self.idle.push(Idle { flag, needs: self.needs });
        }
        self
    }
}

impl StepFlags {
    /// Dropping these levels would train another network than the one that was asked for.
    pub(super) fn asks_for_absent_shortcuts(&self) -> bool {
        self.model != Some(Model::Lmrn) && matches!(self.levels, Some(2..=4))
    }
}

impl Settings {
    /// Fails on a value that is out of range, idle or not, and on shortcuts for a model that has none.
    pub fn new(flags: Flags) -> Result<Self> {
        ensure!(!flags.step.asks_for_absent_shortcuts(), "--levels above 1 applies only with --model lmrn");
        ensure!(flags.root.is_none() || flags.data.is_some(), "--root applies only with a list as DATA");
        ensure!(flags.landmarks.is_none() || flags.data.is_some(), "--landmarks applies only with DATA");
        let paths = [&flags.verify_images, &flags.verify_landmarks];
        ensure!(
            !flags.verify.is_empty() || (flags.verify_every.is_none() && paths == [&None; 2]),
            "--verify-every, --verify-images and --verify-landmarks apply only with --verify"
        );
        let all = Self::resolve(flags.clone(), Sieve { keeps_values: true, idle: Vec::new() });
        all.architecture.check()?;
        Range::BelowOne.check("dropout", all.dropout)?;
        flags.scale.map_or(Ok(()), |scale| Range::Positive.check("scale", scale))?;
        all.recipe.check()?;
        Ok(Self::resolve(flags, Sieve { keeps_values: false, idle: Vec::new() }))
    }

    /// `None` stands for generated faces.
    pub fn folder(&self) -> Option<&Path> {
        self.flags.data.as_deref()
    }

    /// The model to fine-tune, if there is one.
    pub fn init(&self) -> Option<&Path> {
        self.flags.init.as_deref()
    }

    pub fn checkpoint_every(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new(self.flags.checkpoint_every? as usize)
    }

    /// Replaces the two settings that depend on the device.
    pub fn set_arithmetic(&mut self, precision: Option<Precision>, kernels: Option<Kernels>) {
        (self.recipe.precision, self.flags.precision, self.flags.kernels) = (precision, precision, kernels);
    }

    /// The family of kernels that is forced, if one is.
    pub fn kernels(&self) -> Option<Kernels> {
        self.flags.kernels
    }

    /// For a run on the CPU, which has no families of kernels.
    pub fn drop_kernels(&mut self) {
        if self.flags.kernels.take().is_some() {
            self.idle.push(Idle { flag: "kernels", needs: "a GPU" });
        }
    }

    /// The kernels of the run that is being repeated, if it recorded any.
    pub fn tuned(&self) -> Option<&Tuned> {
        self.flags.tuned.as_ref()
    }

    pub fn framing(&self) -> Framing {
        Framing { alignment: self.flags.template, ..self.architecture.framing() }
    }

    /// The set to train on. Its `ignored` lists what is left out of it.
    pub fn dataset(&self) -> Result<Dataset> {
        self.read_dataset(&|_, _| {})
    }

    pub fn read_dataset(&self, progress: Progress) -> Result<Dataset> {
        let (Some(images), Some(path), framing) = (self.images()?, self.folder(), self.framing()) else {
            return Ok(generated_faces(GENERATED_PEOPLE, GENERATED_IMAGES_EACH, self.framing(), 0));
        };
        let data = match self.flags.stream.unwrap_or(are_many(images.len(), framing)) {
            true => images.stream(framing, progress),
            false => images.read(framing, progress),
        };
        // A few damaged images are part of life. Where most are, it is the wrong set or the wrong root.
        let data = data.and_then(|data| data.check_unreadable(data.labels.len()).map(|()| data));
        Ok(data.with_context(|| format!("cannot train on {path:?}"))?.for_training())
    }

    /// The set's images, not yet decoded. `None` for generated faces.
    pub fn images(&self) -> Result<Option<Images>> {
        let Some(path) = self.folder() else { return Ok(None) };
        let images = Images::open(path, self.flags.root.as_deref())?;
        match &self.flags.landmarks {
            Some(source) => images.with_landmarks(source).map(Some),
            None => Ok(Some(images)),
        }
    }

    /// Streaming can move the split, so a run records it wherever there was a choice to speak of.
    pub fn record_streaming(&mut self, data: &Dataset) {
        let is_streamed = data.is_streamed();
        self.flags.stream = (is_streamed || are_many(data.labels.len(), data.framing)).then_some(is_streamed);
    }

    /// For the settings of a run that goes on: it is streamed only if it has recorded so.
    pub fn keep_streaming(&mut self) {
        self.flags.stream.get_or_insert(false);
    }

    /// The files of pairs to score, and the images and landmarks of those that are lists.
    pub fn verification(&self) -> (&[PathBuf], Option<&Path>, Option<&Path>) {
        let Flags { verify, verify_images, verify_landmarks, .. } = &self.flags;
        (verify, verify_images.as_deref(), verify_landmarks.as_deref())
    }

    pub fn verify_every(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new(self.flags.verify_every? as usize)
    }

    pub fn network(&self, classes: usize) -> Result<Network> {
        let network = self.architecture.network(classes, self.dropout)?;
        match self.recipe.loss.cosine_margin {
            Some(margin) => network.by_cosine(margin.scale),
            None => Ok(network),
        }
    }

    fn resolve(mut flags: Flags, mut sieve: Sieve) -> Self {
        let model = *flags.step.model.get_or_insert(Model::Resnet18New);
        let mut architecture = Architecture::new(model);
        architecture.input = *flags.step.input.get_or_insert(architecture.input);
        architecture.preprocessing = *flags.preprocessing.get_or_insert(Preprocessing::Stretch);
        flags.template = flags.template.or(flags.landmarks.as_ref().map(|_| architecture.template()));
        let mut lmrn = sieve.only(model == Model::Lmrn, "--model lmrn");
        lmrn.take("levels", &mut flags.step.levels, &mut architecture.levels);

        let usual = Recipe::default();
        let optimizer = optimizer(model, &mut flags, &mut sieve);
        let mut recipe = Recipe {
            loss: loss(&mut flags, &mut sieve),
            optimizer,
            rate: *flags.lr.get_or_insert(default_rate(model, optimizer.kind, flags.step.loss)),
            schedule: *flags.schedule.get_or_insert(usual.schedule),
            warmup: unless(0, &mut flags.warmup) as usize,
            length: length(model, &mut flags),
            batch: *flags.batch_size.get_or_insert(usual.batch as u32) as usize,
            batches: unless(1, &mut flags.accumulate) as usize * unless(1, &mut flags.as_gpus) as usize,
            augment: *flags.augment.get_or_insert(usual.augment),
            holdout: *flags.holdout.get_or_insert(usual.holdout as u32) as usize,
            seed: *flags.seed.get_or_insert(usual.seed),
            precision: flags.precision,
            ..usual
        };
        sieve
            .only(recipe.augment.noise, "noise in --augment")
            .take("noise-sigma", &mut flags.noise_sigma, &mut recipe.noise_sigma)
            .take("noise-fraction", &mut flags.noise_fraction, &mut recipe.noise_fraction);
        let dropout = *flags.dropout.get_or_insert(0.0);
        Self { architecture, dropout, recipe, idle: sieve.idle, flags }
    }
}

/// For a setting that is recorded only where it is not `plain`, so that its absence always means that.
fn unless<T: Copy + PartialEq>(plain: T, given: &mut Option<T>) -> T {
    given.take_if(|given| *given == plain);
    given.unwrap_or(plain)
}

/// Epochs that are given stand as they are, unless a floor is given too.
fn length(model: Model, flags: &mut Flags) -> Length {
    if let Some(steps) = flags.steps {
        (flags.epochs, flags.min_steps) = (None, None);
        return Length::Steps(steps as usize);
    }
    if flags.epochs.is_none() {
        flags.min_steps.get_or_insert(Recipe::USUAL_MIN_STEPS);
    }
    let usual = if model.is_resnet() { Recipe::USUAL_EPOCHS } else { LIGHTCNN_EPOCHS };
    let epochs = *flags.epochs.get_or_insert(usual) as usize;
    flags.min_steps.map_or(Length::Epochs(epochs), |steps| Length::AtLeast { epochs, steps: steps as usize })
}

fn loss(flags: &mut Flags, sieve: &mut Sieve) -> Loss {
    use LossKind::{Arcface, Center, Cosface, Joint, Softmax, Triplet};
    // A loss that is asked for by name is the paper's.
    let mut loss = match flags.step.loss {
        None => Recipe::default().loss,
        Some(Joint) => Loss::JOINT,
        Some(Softmax) => Loss::SOFTMAX,
        Some(Center) => Loss::CENTER,
        Some(Triplet) => Loss::TRIPLET,
        Some(Arcface) => Loss::ARCFACE,
        Some(Cosface) => Loss::COSFACE,
    };
    let kind = *flags.step.loss.get_or_insert(Joint);
    sieve
        .only(matches!(kind, Joint | Center), "--loss joint or center")
        .take("center-weight", &mut flags.center_weight, &mut loss.center_weight)
        .take("center-rate", &mut flags.center_rate, &mut loss.center_rate);
    sieve
        .only(kind == Joint, "--loss joint")
        .take("triplet-weight", &mut flags.triplet_weight, &mut loss.triplet_weight)
        .take("triplet-weight", &mut flags.triplet_weight, &mut loss.penalty_weight);
    let (margin, scale) = match &mut loss.cosine_margin {
        Some(own) => (&mut own.size, &mut own.scale),
        None => (&mut loss.margin, &mut 1.0),
    };
    let mut margins =
        sieve.only(!matches!(kind, Softmax | Center), "--loss joint, triplet, arcface or cosface");
    margins.take("margin", &mut flags.margin, margin);
    sieve.only(kind.is_by_cosine(), "--loss arcface or cosface").take("scale", &mut flags.scale, scale);
    let mut distances =
        sieve.only(matches!(kind, Joint | Center | Triplet), "--loss joint, center or triplet");
    distances.take("raw-features", &mut flags.raw_features, &mut loss.raw_features);
    loss
}

fn optimizer(model: Model, flags: &mut Flags, sieve: &mut Sieve) -> Optimizer {
    use OptimizerKind::{Adam, ImprovedAdam, Sgd};
    // ImageNet's weights are large, and need its longer steps.
    let usual = if model.is_resnet() && flags.init.is_some() { ImprovedAdam } else { Adam };
    let kind = *flags.step.optimizer.get_or_insert(usual);
    let mut optimizer = Optimizer::new(kind);
    optimizer.clip = Some(unless(0.0, &mut flags.clip)).filter(|&clip| clip != 0.0);
    optimizer.weight_decay = *flags.weight_decay.get_or_insert(optimizer.weight_decay);
    sieve
        .only(kind != Sgd, "--optimizer improved-adam or adam")
        .take("decay-rates", &mut flags.decay_rates, &mut optimizer.decay_rates)
        .take("delta", &mut flags.delta, &mut optimizer.delta);
    let mut with_momentum = sieve.only(kind != Adam, "--optimizer improved-adam or sgd");
    with_momentum.take("momentum", &mut flags.momentum, &mut optimizer.momentum);
    let mut improved = sieve.only(kind == ImprovedAdam, "--optimizer improved-adam");
    improved.take("rate-memory", &mut flags.rate_memory, &mut optimizer.rate_memory);
    optimizer
}

/// The LightCNN family has no batch norm, and needs lower rates than ResNet.
fn default_rate(model: Model, optimizer: OptimizerKind, loss: Option<LossKind>) -> f64 {
    let [resnet, lightcnn] = match optimizer {
        OptimizerKind::ImprovedAdam => [2e-4, 2e-5],
        OptimizerKind::Adam => [Recipe::default().rate, 2e-4],
        OptimizerKind::Sgd => [1e-2, 1e-3],
    };
    let is_halved = model.is_plain_lightcnn() && loss.is_some_and(LossKind::is_by_cosine);
    if model.is_resnet() { resnet } else { lightcnn * if is_halved { 0.5 } else { 1.0 } }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recipe(step: StepFlags, flags: Flags) -> Recipe {
        Settings::new(Flags { step, ..flags }).unwrap().recipe
    }

    #[test]
    fn each_model_brings_its_own_recipe() {
        let of = |model| recipe(StepFlags { model: Some(model), ..StepFlags::default() }, Flags::default());
        assert_eq!([of(Model::Resnet18New), of(Model::Resnet18)], [Recipe::default(); 2]);
        let named = StepFlags { loss: Some(LossKind::Joint), ..StepFlags::default() };
        assert_eq!(recipe(named, Flags::default()).loss, Loss::JOINT);
        let tuning = recipe(StepFlags::default(), Flags { init: Some("model".into()), ..Flags::default() });
        assert_eq!((tuning.optimizer.kind, tuning.rate), (OptimizerKind::ImprovedAdam, 2e-4));
        let length = Length::AtLeast { epochs: 14, steps: 400 };
        for model in Model::ALL.into_iter().filter(|model| !model.is_resnet()) {
            assert_eq!(of(model), Recipe { rate: 2e-4, length, ..Recipe::default() });
        }
    }

    #[test]
    fn the_triplet_weight_covers_the_penalty_of_the_joint_loss_alone() {
        let joint = recipe(StepFlags::default(), Flags { triplet_weight: Some(2.0), ..Flags::default() });
        assert_eq!(joint.loss, Loss { triplet_weight: 2.0, penalty_weight: 2.0, ..Recipe::default().loss });
        let triplet = StepFlags { loss: Some(LossKind::Triplet), ..StepFlags::default() };
        assert_eq!(recipe(triplet, Flags::default()).loss, Loss::TRIPLET);
    }
}

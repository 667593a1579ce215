//! `facekiln train`

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::Args;
use facekiln::backend::{Device, LiveTensors};
use facekiln::data::{Dataset, Manifest, Split};
use facekiln::eval::Tests;
use facekiln::report::Reporter;
use facekiln::tape::{Network, Precision, Weights};
use facekiln::train::{
    Checkpoint, Diverged, Event, Flags, Head, ModelFile, Occasion, Outcome, Pretrained, RunFolder,
    RunIdentity, Saving, Settings, Stopped, Trainer, TrainingState, check_ranks_agree,
};

use super::output::note;
use super::progress::Progress;
use super::ranks::{RankFlags, Ranks};
use super::resume::Earlier;
use super::signals::Signals;
use super::summary::{Figures, Summary, print_summary};
use super::{Failure, Global, note_idle};

#[derive(Args)]
pub struct Arguments {
    /// The folder for the run's settings, metrics, report and model
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
    /// A TOML file of settings, such as a run's config.toml; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Goes on with the run in --out, from its last checkpoint
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    ranks: RankFlags,
}

/// What a run starts from.
struct Start {
    settings: Settings,
    earlier: Option<Earlier>,
    pretrained: Option<Pretrained>,
}

pub fn run(arguments: Arguments, global: &Global) -> Result<(), Failure> {
    let (out, signals) = (arguments.out.clone(), Signals::default());
    let ranks = Ranks::start(arguments.ranks, global.device, &out)?;
    let ended = run_as(&ranks, arguments, global, &signals);
    let is_stopped = matches!(&ended, Err(Failure::Other(error)) if error.is::<Stopped>());
    if let (true, Err(Failure::Other(error))) = (is_stopped, &ended) {
        note(format!("{error}: --resume goes on with {out:?}"));
    }
    ranks.end(&ended);
    if is_stopped || ended.is_ok() {
        signals.obey();
    }
    ended
}

fn run_as(ranks: &Ranks, arguments: Arguments, global: &Global, signals: &Signals) -> Result<(), Failure> {
    let (Arguments { out, config, resume, flags, .. }, rank) = (arguments, ranks.rank);
    let global = &Global { device: ranks.device(global.device)?, ..*global };
    let mut given = Flags { precision: global.precision, kernels: global.kernels, ..flags };
    if let Some(path) = config {
        given = given.over_file(&path).map_err(Failure::Usage)?;
    }
    let mut start = match resume.then(|| Earlier::find(&out, &given, rank)).transpose()?.flatten() {
        Some((earlier, _)) if earlier.folder.is_finished() && !rank.leads() => return Ok(()),
        Some((earlier, settings)) if earlier.folder.is_finished() => {
            let summary = recall(&earlier, &settings, given.data.is_some())?;
            note(format!("the run in {out:?} has already finished"));
            return Ok(print_summary(&summary, global)?);
        }
        Some((earlier, settings)) => {
            let init = settings.init().filter(|_| earlier.folder.checkpoint_path().is_none());
            Start { pretrained: init.map(Pretrained::read).transpose()?, settings, earlier: Some(earlier) }
        }
        None => {
            let pretrained = given.init.as_deref().map(Pretrained::read).transpose()?;
            pretrained.iter().for_each(|model| model.fill(&mut given));
            given.as_gpus.get_or_insert(rank.count as u32);
            let settings = Settings::new(given).map_err(Failure::Usage)?;
            RunFolder::check_free(&out)?;
            Start { settings, earlier: None, pretrained }
        }
    };
    let (device, precision) = open_device(&mut start, global)?;
    ranks.join(&device)?;
    note_idle(&start.settings);
    let summary = train(start, &device, precision, &out, signals, ranks)?;
    Ok(summary.map_or(Ok(()), |summary| print_summary(&summary, global))?)
}

fn open_device(
    Start { settings, earlier, .. }: &mut Start,
    global: &Global,
) -> Result<(Device, Precision), Failure> {
    let open = |it: &Settings| global.open_device(it.recipe.precision, it.kernels(), it.tuned());
    let opened = match open(settings) {
        // A run goes on where the precision or the kernels that it began with are lacking.
        Err(Failure::Usage(_)) if earlier.is_some() => {
            settings.set_arithmetic(global.precision, global.kernels);
            open(settings)
        }
        opened => opened,
    }?;
    if opened.0.is_cpu() {
        settings.drop_kernels();
    }
    Ok(opened)
}

/// The result of a finished run. Its data may be gone or changed by now, but data that is given has to be the same.
fn recall(earlier: &Earlier, settings: &Settings, data_is_given: bool) -> Result<Summary> {
    let started = Instant::now();
    if data_is_given {
        let mut data = settings.dataset()?;
        mark_seen(&mut data, settings, Some(earlier))?;
        earlier.check_images(&data, &Split::new(&data, settings.recipe.holdout, settings.recipe.seed))?;
    }
    Ok(Summary::new(earlier.folder.result()?, started, &earlier.folder))
}

/// Only rank 0 writes the folder, and has a summary.
fn train(
    start: Start,
    device: &Device,
    precision: Precision,
    out: &Path,
    signals: &Signals,
    ranks: &Ranks,
) -> Result<Option<Summary>> {
    let (Start { mut settings, earlier, pretrained }, started) = (start, Instant::now());
    let tests = ranks.rank.leads().then(|| Tests::read(&settings)).transpose()?;
    let mut data = super::data::for_training(&settings)?;
    settings.record_streaming(&data);
    mark_seen(&mut data, &settings, earlier.as_ref())?;
    check_ranks_agree(&device.team(), &settings, precision, &data)?;
    let network = settings.network(data.classes.len())?;
    let weights = pretrained.map(|model| adapt(model, &settings, &network, &data)).transpose()?;
    let mut trainer = Trainer::new(device, &network, &data, &settings.recipe)?;
    weights.map_or(Ok(()), |weights| trainer.start_from(&weights))?;
    let Some(tests) = tests else {
        signals.catch()?;
        trainer.follow_first_rank()?;
        let saving = Saving { every: None, period: Duration::MAX, stop: &signals.stop };
        return trainer.run_saving(saving, |_| Ok(()), |_, _| Ok(())).map(|_| None);
    };
    earlier.iter().try_for_each(|earlier| earlier.check_images(&data, trainer.split()))?;
    if let Some(mut verifier) = tests.load(device, precision, &settings, &network, &data, |it| note(it))? {
        trainer.verify_with(settings.verify_every(), move |weights, step| verifier.score(weights, step));
    }
    describe(&settings, &data, &trainer);
    let (train_images, holdout_images) = (trainer.split().train.len(), trainer.split().holdout.len());
    let batch_size = trainer.batch();

    // Only now that nothing can refuse the run is anything written.
    let others =
        Some(ranks.rank.count - 1).filter(|&others| others > 0).map(|others| format!(" and {others} more"));
    let devices = format!("{device}{}", others.unwrap_or_default());
    let engine = format!("facekiln {} on {devices}, in {precision}", env!("CARGO_PKG_VERSION"));
    signals.catch()?;
    let folder = match earlier {
        Some(earlier) => earlier.hand_over(&mut trainer, &engine)?,
        None => {
            let config = format!("# {engine}\n{}", settings.to_toml(trainer.tuned())?);
            RunFolder::claim(out, &config, |message| note(message))?
        }
    };
    folder.record_images(&data, trainer.split())?;
    trainer.follow_first_rank()?;
    let identity = RunIdentity {
        settings: settings.to_toml(None)?,
        data: Manifest::digest_of(Manifest::lines(&data, trainer.split())),
        classes: data.classes.clone(),
        engine,
    };
    let outcome = take_steps(trainer, &data, &settings, &folder, &identity, signals, ranks)
        .map_err(|error| advise(error, out, &folder))?;

    let figures = Figures {
        device: device.to_string(),
        precision,
        model: settings.architecture.model,
        classes: data.classes.len(),
        train_images,
        holdout_images,
        batch_size,
        batches: Some(settings.recipe.batches).filter(|&batches| batches > 1),
        steps: outcome.steps,
        steps_without_triplets: outcome.steps_without_triplets,
        loss: outcome.loss,
        accuracy: outcome.accuracy,
        verification: outcome.verified.clone(),
    };
    let model = ModelFile {
        architecture: Some(settings.architecture),
        network: &network,
        data: &data,
        outcome: &outcome,
    };
    folder.finish(&figures, &model).map_err(|error| advise(error, out, &folder))?;
    Ok(Some(Summary::new(Some(figures), started, &folder)))
}

fn adapt(model: Pretrained, settings: &Settings, network: &Network, data: &Dataset) -> Result<Weights> {
    model.doubt(data).iter().for_each(|doubt| note(format!("warning: {doubt}")));
    let (weights, head) = model.into_weights(network, &data.classes, settings.recipe.seed)?;
    let kept = match head {
        Head::Kept => "the backbone and the head are kept, since the people are the same".into(),
        Head::New => format!("the backbone is kept, with a new head for {} people", data.classes.len()),
    };
    note(format!("starting from {:?}: {kept}", settings.init().unwrap_or("".as_ref())));
    Ok(weights)
}

/// Keeps what the model of `--init` was trained on out of the held-out images. Only a model that still lies in
/// its run's folder can tell. It may be gone when a run resumes, whose own record gives the same split.
fn mark_seen(data: &mut Dataset, settings: &Settings, earlier: Option<&Earlier>) -> Result<()> {
    let Some(model) = settings.init() else { return Ok(()) };
    if let Some(own) = earlier.map(|earlier| earlier.folder.images()).transpose()?.flatten() {
        own.mark_seen(data);
    } else if let Some(first) = RunFolder::images_in(&model.with_file_name(""))? {
        first.mark_seen(data);
        if let seen @ 1.. = data.origins.iter().filter(|origin| origin.seen).count() {
            note(format!(
                "the run of {model:?} trained on {seen} of these images, so none of those is held out"
            ));
        }
    }
    Ok(())
}

fn take_steps(
    trainer: Trainer,
    data: &Dataset,
    settings: &Settings,
    folder: &RunFolder,
    identity: &RunIdentity,
    signals: &Signals,
    ranks: &Ranks,
) -> Result<Outcome> {
    let metrics = folder.metrics(settings.recipe.loss, trainer.taken())?;
    let progress = Progress::new(&trainer)?;
    let warn = |message| progress.note(message);
    let mut reporter = Reporter::open(folder, &trainer, data, settings.recipe.loss, &warn);
    let report = |event: Event| {
        progress.show(event);
        metrics.record(event).map(|()| reporter.record(event))
    };
    let save = |state: TrainingState<LiveTensors>, occasion| {
        ranks.set_undisturbed(true);
        let saved = metrics.sync().and_then(|()| folder.save(&Checkpoint { run: identity.clone(), state }));
        ranks.set_undisturbed(false);
        match saved {
            // Stopping would lose just the work that this checkpoint was to protect.
            Err(error) if occasion == Occasion::Timer => {
                progress.note(format!("warning: going on without a new checkpoint: {error:#}"));
                Ok(())
            }
            saved => saved,
        }
    };
    let saving =
        Saving { every: settings.checkpoint_every(), period: Saving::USUAL_PERIOD, stop: &signals.stop };
    let ending =
        trainer.run_lending(saving, report, save).and_then(|outcome| metrics.sync().map(|()| outcome));
    // What is left needs no other rank.
    ranks.set_undisturbed(true);
    reporter.close(&ending);
    ending
}

/// Says how to go on after a failure.
fn advise(error: anyhow::Error, out: &Path, folder: &RunFolder) -> anyhow::Error {
    match (Diverged::explains(&error), folder.checkpoint_path()) {
        (true, None) => anyhow!("{error:#}, and give another --out, since {out:?} keeps this run's metrics"),
        (true, Some(path)) => {
            anyhow!(
                "{error:#}, and give another --out. The last checkpoint before that step is {path:?}, which --init takes"
            )
        }
        (false, Some(path)) if !error.is::<Stopped>() => anyhow!("{error:#}. --resume goes on from {path:?}"),
        (false, _) => error,
    }
}

fn describe(settings: &Settings, data: &Dataset, trainer: &Trainer) {
    let Settings { architecture, recipe, .. } = settings;
    let batch = trainer.batch();
    super::data::describe(settings, data, trainer.split());
    let (batches, ranks) = (recipe.batches, trainer.team().rank().count);
    let several = if batches > 1 { format!("{batches} × ") } else { String::new() };
    if batch < recipe.batch {
        note(format!(
            "the set is smaller than {several}a batch of {}, so the batch shrinks to {batch}",
            recipe.batch
        ));
    }
    note(format!(
        "model: {} at {}, {} steps of {several}{batch} images",
        architecture.model,
        architecture.input,
        trainer.steps()
    ));
    let busy = batches.div_ceil(batches.div_ceil(ranks));
    if busy < ranks {
        note(format!(
            "warning: steps of {several}{batch} images give work to only {busy} of the {ranks} GPUs"
        ));
    }
}

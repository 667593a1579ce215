//! A whole training step of each model, against the reference following the executor's choices.

use anyhow::{Context, Result, ensure};

use super::finding::Finding;
use super::optimizers::Updates;
use super::trial::label;
use super::{Bench, Suite};
use crate::backend::Session;
use crate::backend::reference::{Reference, flat};
use crate::data::{Dataset, Framing, generated_faces};
use crate::models::{Architecture, Model};
use crate::tape::{ImageSet, Job, Loss, Objective, Phase, Precision, Role, Sample, Shape};

const PEOPLE: usize = 12;
const DROPOUT: f64 = 0.5;

/// Model, levels, input and batch. ResNet's last batch norms need a few values a channel to be well posed.
const STEPS: [(Model, u8, Shape, usize); 8] = [
    (Model::Resnet18New, 3, Shape::new(32, 32, 1), 6),
    (Model::Resnet18, 3, Shape::new(64, 64, 1), 6),
    (Model::Lmrn, 3, Shape::new(32, 32, 1), 4),
    (Model::Lightcnn29, 3, Shape::new(16, 32, 1), 4),
    (Model::Lightcnn29v2, 3, Shape::new(16, 16, 1), 4),
    (Model::Lightcnn9, 3, Shape::new(32, 16, 1), 4),
    (Model::Lmrn, 2, Shape::new(16, 16, 3), 4),
    (Model::Lmrn, 4, Shape::new(16, 16, 1), 4),
];

/// The largest relative L2 error that any tensor may have.
pub fn bound(model: Model, precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 1e-4,
        Precision::Bf16 if model.is_resnet() => 0.12,
        Precision::Bf16 => 0.03,
    }
}

pub fn check(suite: &mut Suite) -> Result<()> {
    for (model, levels, input, batch) in STEPS {
        let variant = if levels == 3 { String::new() } else { format!("-levels{levels}") };
        // In bf16 the triplet term can take the other LightCNNs past their bound. See `docs/validation.md`.
        let joint = suite.bench.precision == Precision::F32
            || model.is_resnet()
            || (model, levels) == (Model::Lmrn, 3);
        let (loss, loss_name) = if joint { (Loss::JOINT, "joint") } else { (Loss::SOFTMAX, "softmax") };
        suite.case(
            &format!("step/{model}{variant}-{loss_name}"),
            ["forward", "choices", "gradients"],
            |bench| passes(bench, Architecture { levels, input, ..Architecture::new(model) }, loss, batch),
        )?;
    }
    let architecture = Architecture { input: Shape::new(16, 16, 1), ..Architecture::new(Model::Lightcnn9) };
    suite.case("step/lightcnn9-arcface", ["forward", "choices", "gradients"], |bench| {
        passes(bench, architecture, Loss::ARCFACE, 4)
    })?;
    for model in [Model::Resnet18New, Model::Lmrn] {
        suite.case(&format!("step/{model}"), ["update"], |bench| update(bench, model))?;
        suite.case(&format!("step/{model}"), ["inference"], |bench| inference(bench, model))?;
    }
    Ok(())
}

/// Two images of each person, lit hard from opposite sides, so that their embeddings lie apart.
fn side_lit_faces(shape: Shape) -> Dataset {
    let mut faces = generated_faces(PEOPLE, 2, Framing::exact(shape), 0);
    for (index, image) in faces.pixels.chunks_mut(shape.elements()).enumerate() {
        for (pixel, bytes) in image.chunks_mut(shape.channels).enumerate() {
            let x = (pixel % shape.width) as f64 / shape.width as f64 * 2.0 - 1.0;
            let y = (pixel / shape.width) as f64 / shape.height as f64 * 2.0 - 1.0;
            let light = (1.0 + 1.5 * [x, -x, y, -y][index % 4]).max(0.1);
            bytes.iter_mut().for_each(|byte| *byte = (f64::from(*byte) * light) as u8);
        }
    }
    faces
}

/// Both sides before their first step, and its batch: pairs of a person, augmented in every way.
fn prepare(
    bench: Bench,
    architecture: Architecture,
    objective: Objective,
    batch: usize,
) -> Result<(Session, Reference, Vec<Sample>)> {
    let faces = side_lit_faces(architecture.stored());
    let mut network = architecture.network(PEOPLE, DROPOUT)?;
    if let Objective::Loss(Loss { cosine_margin: Some(margin), .. }) = objective {
        network = network.by_cosine(margin.scale)?;
    }
    let images = Some(ImageSet::new(faces.labels.len(), architecture.stored()));
    let job = Job { images, ..bench.job(batch, objective) };
    let weights = network.starting_weights(job.seed);
    let augmented = |image: usize| Sample {
        shift_y: image as i16 % 3 - 1,
        noise: image as u16 % 3,
        mirror: image as u16 % 2,
        ..Sample::clean(image, faces.labels[image])
    };
    let session = Session::new(bench.device, &network, &job, &weights, &faces.pixels)?;
    let reference = Reference::new(&network, &job, &weights, &faces.pixels);
    Ok((session, reference, (0..batch).map(augmented).collect()))
}

/// The optimizer on millions of weights, as part of one whole step.
fn update(bench: Bench, model: Model) -> Result<[Finding; 1]> {
    let architecture = Architecture { input: Shape::new(16, 16, 1), ..Architecture::new(model) };
    let (mut session, mut reference, samples) =
        prepare(bench, architecture, Objective::Loss(Loss::JOINT), 4)?;
    let mut updates = Updates::default();
    updates.step(&mut session, &mut reference, &samples, 0.001)?;
    Ok([updates.finding])
}

/// A plan for inference alone.
fn inference(bench: Bench, model: Model) -> Result<[Finding; 1]> {
    let architecture = Architecture { input: Shape::new(16, 32, 1), ..Architecture::new(model) };
    let (mut session, reference, samples) = prepare(bench, architecture, Objective::Inference, 2)?;
    let (network, found) = (&reference.network, session.infer(&samples)?);
    let mut pass = reference.begin(&samples, &reference.weights, false);
    network.values().for_each(|value| _ = pass.advance(value, None));
    let mut finding = Finding::default();
    for (value, found) in [(network.embedding(), found.embeddings), (network.logits(), found.logits)] {
        finding.relative(
            &label(network, value),
            &found,
            flat(&pass.values[&value]),
            bound(model, bench.precision),
        );
    }
    Ok([finding])
}

fn passes(bench: Bench, architecture: Architecture, loss: Loss, batch: usize) -> Result<[Finding; 3]> {
    let (mut session, reference, samples) = prepare(bench, architecture, Objective::Loss(loss), batch)?;
    let network = &reference.network;
    session.queue(&samples, &[0.0])?;
    session.run(Phase::Forward)?;
    session.run(Phase::Backward)?;
    let expected = reference.differentiate(&samples, Some(&session.choices()?));
    let taken = expected.loss.as_ref().context("the job has a loss")?;
    ensure!(
        loss.triplet_weight == 0.0 || taken.terms.triplet > 0.0,
        "the batch leaves the triplet term idle"
    );
    let bound = bound(architecture.model, bench.precision);
    let [mut forward, mut choices, mut gradients] = [(); 3].map(|()| Finding::default());

    for value in network.values() {
        if let Some(found) = session.value(value)? {
            forward.relative(&label(network, value), &found, flat(&expected.values[&value]), bound);
        }
    }
    forward.relative("the loss", &[session.losses(1)?[0].total], &[taken.terms.total], bound);
    if let Some(centres) = session.centres()? {
        forward.relative("the centres", &centres, &taken.centres.rows.flatten().to_vec(), bound);
    }
    let weights = session.working_weights()?;
    for (index, statistic) in &expected.statistics {
        forward.relative(&network.parameters()[*index].name, &weights[*index], statistic, bound);
    }

    // A near-tie is a gap within the bound's share of the largest candidate, and distances are near 1.
    for (value, overruled) in expected.overruled.iter().filter(|(_, overruled)| !overruled.is_empty()) {
        let candidates = &expected.values[&network.op(*value).inputs()[0]];
        let largest = candidates.fold(0.0, |most: f64, it| most.max(it.abs()));
        choices.near_ties(&label(network, *value), overruled, |_| bound * largest);
    }
    choices.near_ties("the mining", &taken.overruled, |_| bound);

    for ((parameter, found), exact) in
        network.parameters().iter().zip(session.gradients()?).zip(&expected.gradients)
    {
        if parameter.role != Role::Statistic {
            gradients.relative(&parameter.name, &found, exact, bound);
        }
    }
    Ok([forward, choices, gradients])
}

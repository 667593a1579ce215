//! Steps of several batches: their noise, gradients, statistics, centres and losses, and the update after them.

use anyhow::{Context, Result};

use super::finding::Finding;
use super::optimizers::Updates;
use super::{Bench, Suite};
use crate::backend::Session;
use crate::backend::reference::Reference;
use crate::data::{Framing, generated_faces};
use crate::models::Model;
use crate::tape::{
    ImageSet, Job, Layer, Loss, Network, Objective, Optimizer, OptimizerKind, Phase, Role, Sample, Shape,
    Share, Tape, Window,
};

const INPUT: Shape = Shape::new(8, 8, 1);
const PEOPLE: usize = 5;
const BATCH: usize = 6;
const BATCHES: usize = 3;
/// The second finds what the first has left in the sums, and has centres to pull towards.
const STEPS: usize = 2;

pub fn check(suite: &mut Suite) -> Result<()> {
    for (name, clip) in [("accumulate", None), ("accumulate-clipped", Some(0.01))] {
        suite.case(&format!("optimizer/{name}"), ["passes", "weights"], |bench| steps(bench, clip))?;
    }
    Ok(())
}

fn network() -> Result<Network> {
    let mut tape = Tape::new();
    let mut x = tape.image(INPUT);
    x = tape.conv(x, Layer::new("conv", 5).without_bias(), Window::centred(3, 2));
    x = tape.batch_norm(x, "norm");
    x = tape.relu(x);
    x = tape.linear(x, Layer::new("embed", 19));
    tape.classify(x, 0.5, Layer::new("head", PEOPLE))
}

fn steps(bench: Bench, clip: Option<f64>) -> Result<[Finding; 2]> {
    let (network, faces) = (network()?, generated_faces(PEOPLE, 2, Framing::exact(INPUT), 0));
    let job = Job {
        images: Some(ImageSet { noise_sigma: 0.5, noise_fraction: 0.3, ..ImageSet::new(2 * PEOPLE, INPUT) }),
        // Its step is as long as the gradient, so a wrong scale shows.
        optimizer: Optimizer { clip, ..Optimizer::new(OptimizerKind::Sgd) },
        share: Share { batches: BATCHES, rank: None },
        ..bench.job(BATCH, Objective::Loss(Loss::JOINT))
    };
    let weights = network.starting_weights(job.seed);
    let mut session = Session::new(bench.device, &network, &job, &weights, &faces.pixels)?;
    let mut reference = Reference::new(&network, &job, &weights, &faces.pixels);
    // People come back in other batches.
    let sample = |at: usize| Sample { noise: at as u16 % 3, ..faces.sample(at % faces.labels.len()) };
    let samples: Vec<Sample> = (0..BATCHES * BATCH).map(sample).collect();

    // That of a whole step with batch norm.
    let bound = super::steps::bound(Model::Resnet18, bench.precision);
    let (mut finding, mut updates) = (Finding::default(), Updates::default());
    for step in 1..=STEPS {
        let (rate, mut choices) = (0.01, Vec::new());
        session.queue(&samples, &[rate])?;
        for batch in 1..=BATCHES {
            session.run(if batch < BATCHES { Phase::Pass } else { Phase::Step })?;
            choices.push(session.choices()?);
        }
        let expected = reference.differentiate_batches(&samples, &choices);
        let mut compare = |name: &str, found: &[f32], expected: &[f64]| {
            finding.relative(&format!("step {step}: {name}"), found, expected, bound)
        };
        let losses = expected.batches.iter().filter_map(|batch| Some(batch.loss.as_ref()?.terms.total));
        compare("the loss", &[session.losses(1)?[0].total], &[losses.sum::<f64>() / BATCHES as f64]);
        let centres = session.centres()?.context("the loss has centres")?;
        compare("the centres", &centres, &expected.centres.rows.flatten().to_vec());
        for ((parameter, sum), mean) in
            network.parameters().iter().zip(session.gradients()?).zip(&expected.gradients)
        {
            if parameter.role != Role::Statistic {
                let found: Vec<f32> = sum.iter().map(|sum| sum / BATCHES as f32).collect();
                compare(&format!("gradient by {}", parameter.name), &found, mean);
            }
        }
        let found = session.working_weights()?;
        for (index, statistic) in expected.statistics {
            compare(&network.parameters()[index].name, &found[index], &statistic);
            reference.weights[index] = statistic;
        }
        reference.centres = expected.centres;
        updates.follow(&mut session, &mut reference, rate)?;
    }
    Ok([finding, updates.finding])
}

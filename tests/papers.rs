//! Worked examples of the losses and of improved Adam, on the reference and on the CPU.

use facekiln::backend::reference::{Reference, Tensor, Terms, flat, widen};
use facekiln::backend::{Device, Session};
use facekiln::tape::{
    Job, Layer, Loss, Network, Objective, Optimizer, OptimizerKind, Placement, Precision, Sample, Shape,
    Share, Tape,
};

fn job(batch: usize, objective: Objective) -> Job {
    Job {
        batch,
        objective,
        precision: Precision::F32,
        optimizer: Optimizer::new(OptimizerKind::ImprovedAdam),
        images: None,
        seed: 0,
        placement: Placement::Separate,
        share: Share::WHOLE,
    }
}

fn both_sides(network: &Network, job: &Job, weights: Vec<Vec<f32>>) -> (Reference, Session) {
    let session = Session::new(&Device::CPU, network, job, &weights, &[]).unwrap();
    (Reference::new(network, job, &weights, &[]), session)
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    let close = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= tolerance);
    assert!(close && found.len() == expected.len(), "{found:?}, not {expected:?}");
}

struct LastStep {
    terms: Terms,
    gradient: Vec<f64>,
    centres: Vec<f64>,
}

/// Takes a step on each batch of embeddings and labels, among three classes. Returns what the last step left
/// on the reference and on the CPU.
fn run_loss<const WIDTH: usize>(loss: Loss, batches: &[&[([f32; WIDTH], usize)]]) -> [LastStep; 2] {
    let batch = batches[0].len();
    let mut tape = Tape::new();
    let embedding = tape.variable(Shape::new(1, 1, WIDTH));
    // Its weights are zero and stay so, which keeps the softmax term out of the embedding's gradient.
    let network = tape.classify(embedding, 0.0, Layer::new("classifier", 3).normal(0.0)).unwrap();
    let (mut reference, mut session) =
        both_sides(&network, &job(batch, Objective::Loss(loss)), network.starting_weights(0));
    let steps = batches.iter().map(|rows| {
        let values: Vec<f32> = rows.iter().flat_map(|(row, _)| *row).collect();
        let samples: Vec<Sample> = rows.iter().map(|&(_, label)| Sample::clean(0, label)).collect();
        reference
            .variables
            .insert(embedding, Tensor::from_shape_vec((batch, 1, 1, WIDTH), widen(&values)).unwrap());
        let outcome = reference.train(&samples, 0.0);
        session.set_variable(embedding, &values).unwrap();
        let found = session.train(&samples, &[0.0]).unwrap()[0];
        let [total, softmax, center, triplet, penalty] =
            [found.total, found.softmax, found.center, found.triplet, found.penalty].map(f64::from);
        [
            LastStep {
                terms: outcome.loss.unwrap().terms,
                gradient: flat(&outcome.value_gradients[&embedding]).to_vec(),
                centres: reference.centres.rows.flatten().to_vec(),
            },
            LastStep {
                terms: Terms { total, softmax, center, triplet, penalty, triplets: found.triplets as usize },
                gradient: widen(&session.value_gradient(embedding).unwrap().unwrap()),
                centres: widen(&session.centres().unwrap().unwrap()),
            },
        ]
    });
    steps.reduce(|_, next| next).unwrap()
}

const EXAMPLE: &[([f32; 2], usize)] = &[([1.0, 0.0], 0), ([0.0, 1.0], 0), ([0.6, 0.8], 1), ([-1.0, 0.0], 1)];

#[test]
fn the_joint_loss_gives_the_worked_example() {
    // The first batch moves the centres to (0.5, 0) and (0, 0.5).
    let first = &[([1.5, 0.0], 0), ([1.5, 0.0], 0), ([0.0, 1.5], 1), ([0.0, 1.5], 1)];
    for LastStep { terms, centres, .. } in
        run_loss(Loss { raw_features: true, ..Loss::JOINT }, &[first, EXAMPLE])
    {
        assert_close(&[terms.center, terms.triplet, terms.penalty], &[0.4, 1.9, 1.55], 1e-6);
        assert_close(&[terms.total], &[3_f64.ln() + 8.0 * 0.4 + 6.0 * (1.9 + 1.55)], 1e-5);
        assert_close(&centres, &[1.0 / 2.0, 1.0 / 6.0, -1.0 / 15.0, 7.0 / 15.0, 0.0, 0.0], 1e-6);
    }
}

#[test]
fn distances_ignore_the_length_of_an_embedding() {
    let longer: Vec<_> = EXAMPLE
        .iter()
        .zip([2.0, 0.5, 10.0, 3.0])
        .map(|(&(row, label), by)| (row.map(|it| it * by), label))
        .collect();
    for LastStep { terms, .. } in run_loss(Loss::JOINT, &[&longer]) {
        assert_close(&[terms.center, terms.triplet], &[0.5, 1.9], 1e-6);
    }
}

#[test]
fn the_penalty_leaves_out_a_class_whose_centre_has_never_moved() {
    let loss = Loss { raw_features: true, ..Loss::JOINT };
    for step in run_loss(loss, &[EXAMPLE]) {
        assert_eq!(step.terms.penalty, 0.0);
    }
    // Class 0 alone has moved, to (0.5, 0): S1 = 1.25, Smin = 0.25 and S2 = 0.8.
    let first = &[([1.5, 0.0], 0), ([1.5, 0.0], 0), ([0.0, 1.5], 2), ([0.0, 1.5], 2)];
    for step in run_loss(loss, &[first, EXAMPLE]) {
        assert_close(&[step.terms.penalty], &[1.45], 1e-6);
    }
}

#[test]
fn center_loss_moves_a_centre_whatever_its_weight_and_leaves_absent_classes() {
    for center_weight in [1.0, 0.01] {
        let loss = Loss { center_weight, raw_features: true, ..Loss::CENTER };
        for step in run_loss(loss, &[&[([6.0], 2), ([6.0], 2)], &[([2.0], 0), ([4.0], 0)]]) {
            assert_close(&[step.terms.center], &[5.0], 1e-6);
            assert_close(&step.gradient, &[center_weight, 2.0 * center_weight], 1e-6);
            assert_close(&step.centres, &[1.0, 0.0, 2.0], 1e-6);
        }
    }
}

#[test]
fn triplet_loss_on_identical_embeddings_is_the_margin() {
    for row in [[0.3, -2.0], [0.0, 0.0]] {
        for step in run_loss(Loss::TRIPLET, &[&[(row, 0), (row, 0), (row, 1), (row, 1)]]) {
            assert_close(&[step.terms.total], &[0.2], 1e-6);
            assert_eq!(step.terms.triplets, 4);
            assert_close(&step.gradient, &[0.0; 8], 1e-6);
        }
    }
}

#[test]
fn a_batch_with_nobody_twice_has_no_triplets() {
    for step in run_loss(Loss::TRIPLET, &[&[([1.0, 0.0], 0), ([0.0, 1.0], 1), ([0.6, 0.8], 2)]]) {
        assert_eq!((step.terms.total, step.terms.triplets), (0.0, 0));
        assert_eq!(step.gradient, [0.0; 6]);
    }
}

#[test]
fn improved_adam_gives_the_worked_example() {
    // With an input of 1, the one weight's gradient is the output's.
    let mut tape = Tape::new();
    let input = tape.variable(Shape::new(1, 1, 1));
    let output = tape.linear(input, Layer::new("layer", 1).without_bias());
    let network = tape.finish(output, output).unwrap();
    let (mut reference, mut session) =
        both_sides(&network, &job(1, Objective::GivenGradient), vec![vec![1.0]]);
    session.set_variable(input, &[1.0]).unwrap();
    for (gradient, expected) in
        [(1.0, [0.99683774, 0.99525661]), (-2.0, [0.99681240, 0.99679973]), (0.0, [0.99819994, 0.99889370])]
    {
        reference.update(&[vec![gradient]], 0.001);
        assert_close(&[reference.settled_weights()[0][0], reference.weights[0][0]], &expected, 5e-9);

        session.set_output_gradient(&[gradient as f32]).unwrap();
        session.train(&[Sample::default()], &[0.001]).unwrap();
        let found = [session.weights().unwrap()[0][0], session.working_weights().unwrap()[0][0]];
        assert_close(&widen(&found), &expected, 2e-7);
    }
}

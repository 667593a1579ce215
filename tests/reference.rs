//! The reference against finite differences and against figures worked out by hand.

use facekiln::backend::Choices;
use facekiln::backend::reference::{Overruled, Reference, Tensor, flat};
use facekiln::random::{Purpose, Random};
use facekiln::tape::{
    ImageSet, Job, Layer, Loss, Mined, Network, Objective, Op, Optimizer, OptimizerKind, Placement,
    Precision, Role, Sample, Shape, Share, Tape, Value, Window,
};

const MAP: Shape = Shape::new(5, 6, 4);
const LABELS: [usize; 9] = [0, 0, 1, 1, 0, 2, 3, 3, 3];

fn job(batch: usize, objective: Objective) -> Job {
    let optimizer = Optimizer::new(OptimizerKind::Sgd);
    let (precision, placement) = (Precision::F32, Placement::Separate);
    Job { batch, precision, objective, optimizer, images: None, seed: 7, placement, share: Share::WHOLE }
}

fn tensor(batch: usize, shape: Shape, element: impl FnMut() -> f64) -> Tensor {
    Tensor::from_shape_simple_fn((batch, shape.height, shape.width, shape.channels), element)
}

/// Every weight, variable, centre and given gradient is random. All centres but the second have moved.
fn randomised(network: &Network, job: &Job) -> Reference {
    let mut random = Random::new(1, Purpose::Validation, 0);
    let mut reference = Reference::new(network, job, &network.starting_weights(0), &[]);
    reference.weights.iter_mut().flatten().for_each(|weight| *weight += 0.3 * random.uniform());
    for variable in network.values().filter(|&value| network.op(value) == Op::Variable) {
        reference.variables.insert(variable, tensor(job.batch, network.shape(variable), || random.normal()));
    }
    reference.output_gradient = Some(tensor(job.batch, network.shape(network.logits()), || random.normal()));
    reference.centres.rows.mapv_inplace(|_| 0.3 * random.normal());
    reference.centres.moved.iter_mut().enumerate().for_each(|(class, moved)| *moved = class != 1);
    reference
}

/// Compares the gradient by every element of every variable and trained parameter with a central difference.
fn assert_gradients(reference: &Reference, samples: &[Sample]) {
    const NUDGE: f64 = 1e-6;
    let objective = |reference: &Reference| {
        let outcome = reference.differentiate(samples, None);
        let logits = &outcome.values[&reference.network.logits()];
        let projected = (logits * reference.output_gradient.as_ref().unwrap()).sum();
        outcome.loss.map_or(projected, |loss| loss.terms.total)
    };
    let assert_slope = |name: &str, gradient: f64, element: &dyn Fn(&mut Reference) -> &mut f64| {
        let [above, below] = [NUDGE, -NUDGE].map(|nudge| {
            let mut nudged = reference.clone();
            *element(&mut nudged) += nudge;
            objective(&nudged)
        });
        let slope = (above - below) / (2.0 * NUDGE);
        assert!((slope - gradient).abs() < 1e-6 * (1.0 + slope.abs()), "{name}: {gradient}, not {slope}");
    };
    let outcome = reference.differentiate(samples, None);
    for (variable, values) in &reference.variables {
        for (at, _) in values.indexed_iter() {
            let gradient = outcome.value_gradients.get(variable).map_or(0.0, |gradient| gradient[at]);
            let name = format!("{variable:?} at {at:?}");
            assert_slope(&name, gradient, &|it| &mut it.variables.get_mut(variable).unwrap()[at]);
        }
    }
    for (index, parameter) in reference.network.parameters().iter().enumerate() {
        for (at, &gradient) in outcome.gradients[index].iter().enumerate() {
            assert!(parameter.role != Role::Statistic || gradient == 0.0);
            assert_slope(&format!("{}[{at}]", parameter.name), gradient, &|it| &mut it.weights[index][at]);
        }
    }
    let reached = reference.variables.keys().filter_map(|variable| outcome.value_gradients.get(variable));
    assert!(reached.flatten().any(|gradient| gradient.abs() > 1e-3), "every gradient is zero");
}

fn network_of(shape: Shape, record: impl FnOnce(&mut Tape, Value) -> Value) -> (Network, Value) {
    let mut tape = Tape::new();
    let input = tape.variable(shape);
    let output = record(&mut tape, input);
    (tape.finish(output, output).unwrap(), input)
}

fn assert_operation(record: impl FnOnce(&mut Tape, Value) -> Value) {
    let (network, _) = network_of(MAP, record);
    assert_gradients(&randomised(&network, &job(2, Objective::GivenGradient)), &[Sample::default(); 2]);
}

#[test]
fn convolution_gradients_match_finite_differences() {
    for window in [Window::centred(3, 1), Window::centred(3, 2), Window::centred(1, 4), Window::centred(7, 2)]
    {
        assert_operation(|tape, x| tape.conv(x, Layer::new("conv", 3), window));
    }
    assert_operation(|tape, x| tape.conv(x, Layer::new("conv", 3).without_bias(), Window::HALVING));
    assert_operation(|tape, x| tape.linear(x, Layer::new("linear", 3)));
}

#[test]
fn selection_gradients_match_finite_differences() {
    assert_operation(Tape::mfm);
    assert_operation(Tape::relu);
    for window in [Window::HALVING, Window::centred(3, 2), Window::centred(3, 1)] {
        assert_operation(|tape, x| tape.max_pool(x, window));
        assert_operation(|tape, x| tape.max_plus_mean_pool(x, window));
    }
}

#[test]
fn the_other_operations_gradients_match_finite_differences() {
    assert_operation(Tape::average_pool);
    assert_operation(|tape, x| tape.batch_norm(x, "norm"));
    assert_operation(|tape, x| tape.dropout(x, 0.3));
    assert_operation(|tape, x| {
        let (doubled, passed) = (tape.add(x, x), tape.relu(x));
        tape.add(doubled, passed)
    });
}

fn loss_reference(loss: Loss) -> (Reference, [Sample; 9]) {
    let mut tape = Tape::new();
    let embedding = tape.variable(Shape::new(1, 1, 3));
    let mut network = tape.classify(embedding, 0.2, Layer::new("classifier", 5)).unwrap();
    if let Some(margin) = loss.cosine_margin {
        network = network.by_cosine(margin.scale).unwrap();
    }
    (randomised(&network, &job(LABELS.len(), Objective::Loss(loss))), LABELS.map(|it| Sample::clean(0, it)))
}

#[test]
fn loss_gradients_match_finite_differences() {
    let penalty = Loss { triplet_weight: 0.0, penalty_weight: 1.0, ..Loss::TRIPLET };
    for loss in
        [Loss::SOFTMAX, Loss::CENTER, Loss::TRIPLET, penalty, Loss::JOINT, Loss::ARCFACE, Loss::COSFACE]
    {
        for raw_features in [false, true] {
            let (reference, samples) = loss_reference(Loss { raw_features, ..loss });
            assert_gradients(&reference, &samples);
        }
    }
}

#[test]
fn mining_that_is_not_the_best_is_followed_and_reported() {
    let mut tape = Tape::new();
    let embedding = tape.variable(Shape::new(1, 1, 1));
    let network = tape.classify(embedding, 0.0, Layer::new("classifier", 2)).unwrap();
    let loss = Loss { raw_features: true, margin: 100.0, ..Loss::TRIPLET };
    let mut reference = randomised(&network, &job(4, Objective::Loss(loss)));
    reference.centres.moved.fill(false);
    reference
        .variables
        .insert(embedding, Tensor::from_shape_vec((4, 1, 1, 1), vec![0., 1., 3., 5.]).unwrap());
    let samples = [0, 0, 0, 1].map(|label| Sample::clean(0, label));
    let mined = |positive, negative, triplet_active| Mined {
        positive,
        negative,
        triplet_active,
        outermost: 0,
        innermost: 0,
        penalty_active: 0,
    };
    let follow = |first: Mined| {
        let mined = vec![first, mined(2, 3, 1), mined(0, 3, 1), mined(Mined::NONE, 2, 0)];
        reference.differentiate(&samples, Some(&Choices { mined, ..Choices::default() })).loss.unwrap()
    };
    let (best, nearer, stranger) = (follow(mined(2, 3, 1)), follow(mined(1, 3, 1)), follow(mined(3, 3, 1)));
    assert_eq!(best.overruled, []);
    assert_eq!(nearer.overruled, [Overruled { index: 0, gap: 8.0 }]);
    assert!((best.terms.triplet - nearer.terms.triplet - 8.0 / 3.0).abs() < 1e-12);
    assert_eq!(stranger.overruled, [Overruled { index: 0, gap: f64::INFINITY }]);
}

#[test]
fn a_tie_goes_to_the_first_candidate_unless_another_is_followed() {
    let (network, input) = network_of(Shape::new(2, 2, 1), |tape, x| tape.max_pool(x, Window::HALVING));
    let mut reference = randomised(&network, &job(1, Objective::GivenGradient));
    reference.variables.insert(input, Tensor::from_shape_vec((1, 2, 2, 1), vec![1., 4., 4., 3.]).unwrap());
    reference.output_gradient = Some(Tensor::ones((1, 1, 1, 1)));
    for (followed, gap, winner) in
        [(None, None, 1), (Some(1), None, 1), (Some(2), Some(0.0), 2), (Some(0), Some(3.0), 0)]
    {
        let choices = Choices { winners: [(network.logits(), vec![followed])].into(), mined: vec![] };
        let outcome = reference.differentiate(&[Sample::default()], Some(&choices));
        assert_eq!(outcome.overruled.iter().flat_map(|(_, it)| it).map(|it| it.gap).next(), gap);
        assert_eq!(flat(&outcome.value_gradients[&input]), [0, 1, 2, 3].map(|tap| f64::from(tap == winner)));
    }
}

#[test]
fn a_sample_is_centred_then_shifted_and_mirrored_with_edges_repeated() {
    let mut tape = Tape::new();
    let image = tape.image(Shape::new(2, 3, 1));
    let output = tape.linear(image, Layer::new("linear", 1));
    let network = tape.finish(output, output).unwrap();
    let job = Job { images: Some(ImageSet::new(2, Shape::new(3, 5, 1))), ..job(3, Objective::GivenGradient) };
    let reference = Reference::new(&network, &job, &network.starting_weights(0), &Vec::from_iter(0..30));
    let samples = [
        Sample::clean(1, 0),
        Sample { shift_y: 2, shift_x: -2, ..Sample::clean(0, 0) },
        Sample { shift_x: 2, mirror: 1, ..Sample::clean(0, 0) },
    ];
    let bytes: Vec<f64> = reference.infer(&samples)[&image].iter().map(|it| (it * 255.0).round()).collect();
    let expected = [[16, 17, 18, 21, 22, 23], [10, 10, 11, 10, 10, 11], [4, 4, 3, 9, 9, 8]];
    assert_eq!(bytes, expected.concat().into_iter().map(f64::from).collect::<Vec<_>>());
}

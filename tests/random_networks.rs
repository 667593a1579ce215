//! The CPU on small networks that no model has: odd sizes, branches, and every operation in any order.

use facekiln::backend::reference::{Reference, Tensor, flat, widen};
use facekiln::backend::{Device, Session};
use facekiln::random::{Purpose, Random};
use facekiln::tape::{
    ImageSet, Job, Layer, Loss, Network, Objective, Op, Optimizer, OptimizerKind, Phase, Placement,
    Precision, Role, Sample, Shape, Share, Tape, Value, Weights, Window,
};
use rayon::ThreadPoolBuilder;

const CASES: u64 = 200;
/// The error of a whole step, as a share of the length of what is expected.
const BOUND: f64 = 1e-4;
const RATE: f64 = 1e-3;

struct Recorder<'a> {
    tape: Tape,
    random: &'a mut Random,
    batch: usize,
    image: Value,
    /// What a later operation may read.
    values: Vec<Value>,
    /// The branches that were left, which meet again in the embedding.
    loose_ends: Vec<Value>,
    names: usize,
}

impl Recorder<'_> {
    fn chance(&mut self, one_in: usize) -> bool {
        self.random.below(one_in) == 0
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("layer{}", self.names)
    }

    fn window(&mut self, input: Value) -> Window {
        let size = 1 + self.random.below(4);
        let odd = Window { size, stride: 1 + self.random.below(3), padding: self.random.below(size) };
        let usual = [Window::centred(3, 1), Window::centred(3, 2), Window::POINT, Window::HALVING];
        let window = usual.get(self.random.below(6)).copied().unwrap_or(odd);
        if window.slide(self.tape.shape(input)).is_some() { window } else { Window::centred(3, 1) }
    }

    /// A convolution, or without a window a linear layer, perhaps with an MFM.
    fn layer(&mut self, input: Value, window: Option<Window>, channels: usize) -> Value {
        let paired = self.chance(3);
        let layer = Layer::new(self.name(), if paired { 2 * channels } else { channels });
        let layer = if self.chance(3) { layer.without_bias() } else { layer };
        let sums = match window {
            Some(window) => self.tape.conv(input, layer, window),
            None => self.tape.linear(input, layer),
        };
        if paired { self.tape.mfm(sums) } else { sums }
    }

    fn any_layer(&mut self, input: Value) -> Value {
        let (window, channels) = (self.window(input), 2 + self.random.below(40));
        let window = Some(window).filter(|_| !self.chance(8));
        self.layer(input, window, channels)
    }

    /// Over very few values a norm's gradient is all rounding.
    fn norm(&mut self, input: Value) -> Value {
        let name = self.name();
        let enough = self.batch * self.tape.shape(input).pixels() >= 5;
        if enough { self.tape.batch_norm(input, &name) } else { input }
    }

    /// An earlier value of the same shape, which may be this one.
    fn like(&mut self, value: Value) -> Value {
        let mut alike = self.values.clone();
        alike.retain(|&it| self.tape.shape(it) == self.tape.shape(value));
        if alike.is_empty() { value } else { alike[self.random.below(alike.len())] }
    }

    fn grow(&mut self) {
        let last = *self.values.last().unwrap();
        let input = if self.chance(4) { self.values[self.random.below(self.values.len())] } else { last };
        let (channels, kind) = (self.tape.shape(input).channels, self.random.below(12));
        if input != last || kind == 8 {
            self.loose_ends.push(last);
        }
        let mut x = match kind {
            0..3 => self.any_layer(input),
            3 | 4 => self.layer(input, Some(Window::centred(3, 1)), channels),
            5 | 6 => {
                let window = self.window(input);
                let pool = if kind == 6 && self.values.len().is_multiple_of(2) {
                    Tape::max_plus_mean_pool
                } else {
                    Tape::max_pool
                };
                pool(&mut self.tape, input, window)
            }
            7 => self.tape.dropout(input, 0.25),
            8 => self.any_layer(self.image),
            _ => input,
        };
        if self.chance(2) {
            x = self.norm(x);
        }
        if self.chance(3) {
            let other = self.like(x);
            x = if self.chance(2) { self.tape.add(x, other) } else { self.tape.add(other, x) };
        }
        if !self.chance(3) {
            x = self.tape.relu(x);
        }
        self.values.push(x);
    }

    fn vector(&mut self, input: Value, channels: usize) -> Value {
        let mut x = if self.chance(3) { self.tape.average_pool(input) } else { input };
        x = self.layer(x, None, channels);
        if self.chance(3) {
            x = self.norm(x);
            x = self.tape.relu(x);
        }
        x
    }

    fn finish(mut self) -> Network {
        let first = self.any_layer(self.image);
        self.values.push(first);
        for _ in 0..2 + self.random.below(7) {
            self.grow();
        }
        let (width, classes) = (8 + self.random.below(20), 3 + self.random.below(20));
        let mut embedding = self.vector(*self.values.last().unwrap(), width);
        for end in self.loose_ends.clone() {
            let branch = self.vector(end, width);
            embedding = self.tape.add(embedding, branch);
        }
        let logits = if self.chance(6) { embedding } else { self.vector(embedding, classes) };
        self.tape.finish(embedding, logits).unwrap()
    }
}

struct Case {
    seed: u64,
    device: Device,
    network: Network,
    job: Job,
    weights: Weights,
    pixels: Vec<u8>,
    samples: Vec<Sample>,
    /// The network's variable, if it reads that in place of an image.
    variable: Option<(Value, Vec<f32>)>,
}

impl Case {
    fn new(seed: u64) -> Self {
        let random = &mut Random::new(seed, Purpose::Validation, 0);
        let (batch, mut tape, has_image) = (1 + random.below(7), Tape::new(), random.below(4) > 0);
        let channels = if has_image { 1 + 2 * random.below(2) } else { 1 + random.below(20) };
        let shape = Shape::new(1 + random.below(14), 1 + random.below(14), channels);
        let image = if has_image { tape.image(shape) } else { tape.variable(shape) };
        let values = if has_image { vec![] } else { vec![image] };
        let network = Recorder { tape, random, batch, image, values, loose_ends: vec![], names: 0 }.finish();

        // Norms would otherwise all start with the same scale and shift.
        let mut weights = network.starting_weights(seed);
        for (values, _) in weights.iter_mut().zip(network.parameters()).filter(|it| it.1.role == Role::Vector)
        {
            values.iter_mut().for_each(|value| *value += 0.3 * random.normal() as f32);
        }
        let job = Job {
            batch,
            precision: Precision::F32,
            objective: Objective::Loss([Loss::JOINT, Loss::SOFTMAX, Loss::CENTER][random.below(3)]),
            optimizer: Optimizer::new(OptimizerKind::ImprovedAdam),
            images: has_image.then(|| ImageSet::new(batch, shape)),
            seed,
            placement: Placement::Separate,
            share: Share::WHOLE,
        };
        let mut devices: Vec<_> = Device::CPU.variants(job.precision).into_iter().map(|it| it.1).collect();
        devices.push(Device::CPU);
        let len = batch * shape.elements();
        Self {
            seed,
            device: devices.swap_remove(random.below(devices.len())),
            network,
            job,
            weights,
            pixels: (0..if has_image { len } else { 0 }).map(|_| random.word() as u8).collect(),
            samples: (0..batch).map(|index| Sample::clean(index, index % 3)).collect(),
            variable: (!has_image).then(|| (image, (0..len).map(|_| random.normal() as f32).collect())),
        }
    }

    fn session(&self, placement: Placement) -> Session {
        let job = Job { placement, ..self.job };
        let mut session =
            Session::new(&self.device, &self.network, &job, &self.weights, &self.pixels).unwrap();
        if let Some((variable, values)) = &self.variable {
            session.set_variable(*variable, values).unwrap();
        }
        session
    }

    fn reference(&self) -> Reference {
        let mut reference = Reference::new(&self.network, &self.job, &self.weights, &self.pixels);
        if let Some((variable, values)) = &self.variable {
            let Shape { height, width, channels } = self.network.shape(*variable);
            let tensor = Tensor::from_shape_vec((self.job.batch, height, width, channels), widen(values));
            reference.variables.insert(*variable, tensor.unwrap());
        }
        reference
    }

    #[track_caller]
    fn assert_near(&self, name: &str, found: &[f32], expected: &[f64]) {
        assert_eq!(found.len(), expected.len());
        let error: f64 = found.iter().zip(expected).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
        let length: f64 = expected.iter().map(|it| it * it).sum();
        let (error, length) = (error.sqrt(), length.sqrt());
        assert!(error <= BOUND * length, "seed {}: {name} is off by {error:e} of {length:e}", self.seed);
    }
}

#[test]
fn a_step_and_inference_match_the_reference() {
    for case in (0..CASES).map(Case::new) {
        let (mut session, reference) = (case.session(Placement::Separate), case.reference());
        let (inferred, expected) = (session.infer(&case.samples).unwrap(), reference.infer(&case.samples));
        case.assert_near("the embedding", &inferred.embeddings, flat(&expected[&case.network.embedding()]));
        case.assert_near("the logits", &inferred.logits, flat(&expected[&case.network.logits()]));

        session.queue(&case.samples, &[RATE]).unwrap();
        session.time(&[Phase::Forward, Phase::Backward]).unwrap();
        let expected = reference.differentiate(&case.samples, Some(&session.choices().unwrap()));
        for value in case.network.values() {
            if let Some(found) = session.value(value).unwrap() {
                case.assert_near(&format!("{value:?}"), &found, flat(&expected.values[&value]));
            }
        }
        // Taken together, since a bias before a norm has a gradient of nothing but rounding.
        let gradients = session.gradients().unwrap().concat();
        case.assert_near("the gradient", &gradients, &expected.gradients.concat());
    }
}

#[test]
fn threads_placement_and_separate_phases_change_no_bit() {
    let pools = [1, 2, 3, 7, 16, 64].map(|it| ThreadPoolBuilder::new().num_threads(it).build().unwrap());
    let mut deferred = 0;
    for case in (0..CASES).map(Case::new) {
        let run = |placement, step: &[Phase]| {
            let (mut session, mut numbers) = (case.session(placement), Vec::new());
            // Inference leaves its own tensors in the arena between the steps.
            for _ in 0..2 {
                session.queue(&case.samples, &[RATE]).unwrap();
                step.iter().for_each(|&phase| session.run(phase).unwrap());
                numbers.push(session.losses(1).unwrap()[0].total);
                numbers.extend(session.gradients().unwrap().concat());
                numbers.extend(session.infer(&case.samples).unwrap().logits);
            }
            numbers.extend(session.weights().unwrap().concat());
            assert!(numbers.iter().all(|it| it.is_finite()), "seed {}", case.seed);
            let defers = session.plan().instructions().iter().any(|it| it.normed().is_some());
            (defers, numbers.iter().map(|it| it.to_bits()).collect::<Vec<_>>())
        };
        let apart = [Phase::Forward, Phase::Backward, Phase::Update];
        let expected = pools[0].install(|| run(Placement::Separate, &[Phase::Step]));
        let pool = &pools[case.seed as usize % pools.len()];
        assert!(pool.install(|| run(Placement::Arena, &apart)) == expected, "seed {}", case.seed);
        deferred += u64::from(expected.0);
    }
    assert!(deferred > CASES / 4, "only {deferred} networks leave a norm to its readers");
}

/// Fills one filter, or one channel's scale, and says whether the loss of a step is then finite.
fn loss_survives(case: &mut Case, fault: f32) -> bool {
    let random = &mut Random::new(case.seed, Purpose::Validation, 1);
    let weight_of = |value| match case.network.op(value) {
        Op::Conv { weight, .. } | Op::Linear { weight, .. } => Some(weight.index()),
        Op::BatchNorm { parameters, .. } => Some(parameters.scale.index()),
        _ => None,
    };
    let candidates: Vec<_> = case.network.values().filter_map(weight_of).collect();
    let chosen = candidates[random.below(candidates.len())];
    let (filters, weight) = (case.network.parameters()[chosen].dimensions[0], &mut case.weights[chosen]);
    let len = weight.len() / filters;
    weight[random.below(filters) * len..][..len].fill(fault);

    let mut session = case.session(Placement::Arena);
    let failed = session.train(&case.samples, &[RATE]).is_err();
    let survives = session.losses(1).unwrap()[0].total.is_finite();
    assert!(survives || failed, "seed {}", case.seed);
    survives
}

#[test]
fn nan_in_any_layer_reaches_the_loss() {
    for mut case in (0..CASES).map(Case::new) {
        assert!(!loss_survives(&mut case, f32::NAN), "seed {}", case.seed);
    }
}

/// A maximum rightly drops a negative infinity.
#[test]
fn infinity_reaches_the_loss_wherever_it_does_in_the_reference() {
    let mut reached = 0;
    for mut case in (0..CASES).map(Case::new) {
        let survives = loss_survives(&mut case, f32::INFINITY);
        let expected = case.reference().differentiate(&case.samples, None).loss.unwrap().terms.total;
        assert!(expected.is_finite() || !survives, "seed {}", case.seed);
        reached += u64::from(!expected.is_finite());
    }
    assert!(reached > CASES / 4, "only {reached} losses are not finite");
}

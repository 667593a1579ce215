//! What the CPU executor promises beyond the checks of `validate`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use facekiln::backend::reference::{Reference, Tensor, flat, widen};
use facekiln::backend::{Device, Session};
use facekiln::models::{Architecture, Model};
use facekiln::random::{Purpose, Random};
use facekiln::tape::instruction::Activation::{self, Identity, Mfm, MfmPool};
use facekiln::tape::instruction::Instruction;
use facekiln::tape::{
    ImageSet, Job, Layer, Loss, Objective, Optimizer, OptimizerKind, Phase, Placement, Precision, Sample,
    Shape, Share, Tape, Window,
};
use rayon::ThreadPoolBuilder;

const IMAGES: usize = 14;
const MODELS: [Model; 2] = [Model::Resnet18New, Model::Lmrn];

fn job(batch: usize, objective: Objective, images: Option<ImageSet>) -> Job {
    let optimizer = Optimizer::new(OptimizerKind::ImprovedAdam);
    Job {
        batch,
        precision: Precision::F32,
        objective,
        optimizer,
        images,
        seed: 1,
        placement: Placement::Arena,
        share: Share::WHOLE,
    }
}

fn session(model: Model, batch: usize, placement: Placement) -> Session {
    session_for(Objective::Loss(Loss::JOINT), model, batch, placement)
}

fn session_for(objective: Objective, model: Model, batch: usize, placement: Placement) -> Session {
    let architecture = Architecture { input: Shape::new(48, 32, 1), ..Architecture::new(model) };
    let network = architecture.network(IMAGES / 2, 0.5).unwrap();
    let set = ImageSet::new(IMAGES, architecture.stored());
    let mut random = Random::new(1, Purpose::Validation, 0);
    let pixels: Vec<u8> = (0..IMAGES * set.stored.elements()).map(|_| random.word() as u8).collect();
    let job = Job { placement, ..job(batch, objective, Some(set)) };
    Session::new(&Device::CPU, &network, &job, &network.starting_weights(1), &pixels).unwrap()
}

fn samples(count: usize) -> Vec<Sample> {
    let sample = |index| Sample { noise: index as u16 % 3, ..Sample::clean(index, index / 2) };
    (0..IMAGES).map(sample).cycle().take(count).collect()
}

fn with_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn threads_and_placement_never_change_a_bit() {
    for model in MODELS {
        let train = |threads, placement| {
            with_threads(threads, || {
                let mut session = session(model, IMAGES, placement);
                let losses = session.train(&samples(2 * IMAGES), &[1e-4; 2]).unwrap();
                let logits = session.infer(&samples(3)).unwrap().logits;
                (losses, bits(&logits), bits(&session.weights().unwrap().concat()))
            })
        };
        let expected = train(1, Placement::Arena);
        assert!(train(16, Placement::Arena) == expected, "{model} on 16 threads");
        assert!(train(3, Placement::Separate) == expected, "{model} in separate allocations");
    }
}

#[test]
fn a_first_layer_that_is_computed_twice_changes_no_bit() {
    let mut tape = Tape::new();
    let (input, window) = (Shape::new(256, 256, 1), Window::centred(3, 1));
    let mut x = tape.image(input);
    for name in ["first", "second", "third"] {
        x = tape.conv(
            x,
            Layer::new(name, if name == "first" { 64 } else { 256 }),
            if name == "first" { window } else { Window::POINT },
        );
        x = tape.batch_norm(x, &format!("{name}-norm"));
        x = tape.relu(x);
        if name == "first" {
            x = tape.max_pool(x, Window::centred(3, 3));
        }
    }
    let x = tape.average_pool(x);
    let network = tape.classify(x, 0.0, Layer::new("classes", IMAGES)).unwrap();
    let pixels: Vec<u8> = (0..4 * input.elements()).map(|index| (index * index / 7) as u8).collect();
    let run = |placement| {
        let job = Job { placement, ..job(4, Objective::Loss(Loss::SOFTMAX), Some(ImageSet::new(4, input))) };
        let mut session =
            Session::new(&Device::CPU, &network, &job, &network.starting_weights(1), &pixels).unwrap();
        session.train(&samples(4), &[1e-4]).unwrap();
        let backward = &session.plan().instructions()[session.plan().span(Phase::Backward)];
        let repeats = backward.iter().any(|it| matches!(it, Instruction::Conv(_)));
        (repeats, bits(&session.gradients().unwrap().concat()))
    };
    let (arena, separate) = (run(Placement::Arena), run(Placement::Separate));
    assert!(arena.0 && !separate.0 && arena.1 == separate.1);
}

#[test]
fn a_job_for_inference_gives_the_same_bits_and_holds_little_but_the_weights() {
    for model in MODELS {
        let mut alone = session_for(Objective::Inference, model, 4, Placement::Arena);
        let inferred = alone.infer(&samples(9)).unwrap();
        assert!(inferred == session(model, 4, Placement::Separate).infer(&samples(9)).unwrap(), "{model}");

        let plan = alone.plan();
        assert!(plan.span(Phase::Step).is_empty());
        let bytes: usize = plan.allocations().iter().map(|it| it.bytes).sum();
        assert!(bytes < plan.weights.exact.bytes() * 11 / 10, "{model} holds {bytes} bytes");
        assert!(alone.train(&samples(4), &[0.1]).unwrap_err().to_string().contains("inference"));
        assert!(alone.gradients().unwrap_err().to_string().contains("inference"));
    }
}

#[test]
fn an_embedding_does_not_depend_on_its_position_in_the_batch() {
    for model in MODELS {
        // A prime, and more than one tile holds, so that tiles are ragged even on the smallest maps.
        let batch = 101;
        let samples: Vec<_> = (0..batch).map(|index| Sample::clean(index % 2, 0)).collect();
        let embeddings = bits(&session(model, batch, Placement::Arena).infer(&samples).unwrap().embeddings);
        let rows: Vec<_> = embeddings.chunks(embeddings.len() / batch).collect();
        assert_ne!(rows[0], rows[1]);
        assert!(rows.iter().enumerate().all(|(index, row)| *row == rows[index % 2]), "{model}");
    }
}

/// Runs a convolution's three passes on small integers, by each algorithm. Those that are exact must meet the
/// reference exactly, and the others must come nearest to the same integers.
fn assert_exact(batch: usize, input: Shape, filters: usize, window: Window, activation: Activation) {
    let mut tape = Tape::new();
    let variable = tape.variable(input);
    let mut output = tape.conv(variable, Layer::new("conv", filters), window);
    if activation != Identity {
        output = tape.mfm(output);
    }
    if activation == MfmPool {
        output = tape.max_pool(output, Window::HALVING);
    }
    let (network, job) = (tape.finish(output, output).unwrap(), job(batch, Objective::GivenGradient, None));
    let mut random = Random::new(2, Purpose::Validation, 0);
    let mut integers = |len| (0..len).map(|_| random.below(5) as f32 - 2.0).collect::<Vec<_>>();
    let weights = network.parameters().iter().map(|parameter| integers(parameter.elements())).collect();
    let [(values, variable_tensor), (gradient, gradient_tensor)] =
        [input, network.shape(output)].map(|shape| {
            let values = integers(batch * shape.elements());
            let tensor =
                Tensor::from_shape_vec((batch, shape.height, shape.width, shape.channels), widen(&values));
            (values, tensor.unwrap())
        });

    let mut reference = Reference::new(&network, &job, &weights, &[]);
    reference.variables.insert(variable, variable_tensor);
    reference.output_gradient = Some(gradient_tensor);

    for (algorithm, device) in Device::CPU.variants(Precision::F32) {
        let job = Job { placement: Placement::Separate, ..job };
        let mut session = Session::new(&device, &network, &job, &weights, &[]).unwrap();
        session.set_variable(variable, &values).unwrap();
        session.set_output_gradient(&gradient).unwrap();
        session.time(&[Phase::Forward, Phase::Backward]).unwrap();
        // Rounding breaks ties in its own way.
        let choices = (!device.is_exact()).then(|| session.choices().unwrap());
        let expected = reference.differentiate(&vec![Sample::default(); batch], choices.as_ref());
        assert!(expected.overruled.iter().flat_map(|it| &it.1).all(|it| it.gap == 0.0));
        let check = |name: &str, found: &[f32], expected: &[f64]| {
            let found = widen(found).into_iter().map(|it| if device.is_exact() { it } else { it.round() });
            assert!(
                found.eq(expected.iter().copied()),
                "{name}, {algorithm}: {batch} of {input}, {filters} filters, {window:?}, {activation:?}"
            );
        };
        check("output", &session.value(output).unwrap().unwrap(), flat(&expected.values[&output]));
        let data_gradient = session.value_gradient(variable).unwrap().unwrap();
        check("data gradient", &data_gradient, flat(&expected.value_gradients[&variable]));
        check("weight gradient", &session.gradients().unwrap().concat(), &expected.gradients.concat());
    }
}

#[test]
fn tiles_meet_exactly_under_any_window() {
    let mut random = Random::new(3, Purpose::Validation, 0);
    for case in 0..60 {
        let size = 1 + random.below(5);
        let window = Window { size, stride: 1 + random.below(4), padding: random.below(size) };
        let mut side = || size + window.stride + random.below(24);
        let input = Shape::new(side(), side(), 1 + random.below(20));
        let activation = [Identity, Mfm, MfmPool][case % 3];
        assert_exact(1 + random.below(6), input, 2 + 2 * random.below(20), window, activation);
    }
}

#[test]
fn winograd_covers_any_map() {
    let mut random = Random::new(4, Purpose::Validation, 0);
    for case in 0..60 {
        let input = Shape::new(3 + random.below(20), 3 + random.below(20), 1 + random.below(150));
        let (window, activation) = (Window::centred(3, 1 + case % 2), [Identity, Mfm, MfmPool][case % 3]);
        assert_exact(1 + random.below(3), input, 2 + 2 * random.below(100), window, activation);
    }
}

#[test]
fn a_handful_of_tiles_is_exact() {
    for (batch, side) in [(1, 2), (3, 2), (1, 4), (1, 3), (2, 4), (1, 7), (1, 8)] {
        assert_exact(batch, Shape::new(side, side, 80), 96, Window::centred(3, 1), MfmPool);
    }
}

/// The batches of `validate` are too small to get the largest tiles.
#[test]
fn the_largest_tiles_are_exact() {
    assert_exact(7, Shape::new(64, 64, 16), 32, Window::centred(3, 1), MfmPool);
    assert_exact(13, Shape::new(32, 32, 80), 224, Window::POINT, Mfm);
    assert_exact(9, Shape::new(14, 14, 208), 288, Window::centred(3, 1), Mfm);
    assert_exact(19, Shape::new(22, 23, 112), 80, Window::centred(3, 2), Identity);
    assert_exact(3, Shape::new(9, 9, 300), 560, Window::POINT, Identity);
}

#[test]
fn a_job_beyond_the_machine_is_refused_with_its_size() {
    // Each of these tensors is nearly 8 GiB, and all are kept for the backward pass.
    let mut tape = Tape::new();
    let mut x = tape.variable(Shape::new(1024, 1024, 16));
    for _ in 0..2000 {
        x = tape.relu(x);
    }
    let (network, job) = (tape.finish(x, x).unwrap(), job(127, Objective::GivenGradient, None));
    let error = Session::new(&Device::CPU, &network, &job, &network.starting_weights(0), &[])
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("needs 15.") && error.contains("TiB") && error.contains("smaller batch"),
        "{error}"
    );
}

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

fn count(change: isize) {
    let (now, most) = HELD.get();
    HELD.set((now + change, most.max(now + change)));
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_step_allocates_nothing() {
    for model in MODELS {
        let (kept, most) = with_threads(1, || {
            let mut session = session(model, IMAGES, Placement::Arena);
            session.train(&samples(IMAGES), &[1e-4]).unwrap();
            session.queue(&samples(IMAGES), &[1e-4]).unwrap();
            HELD.set((0, 0));
            session.run(Phase::Step).unwrap();
            HELD.get()
        });
        assert!(kept == 0 && most == 0, "{model} kept {kept} bytes and held {most}");
    }
}

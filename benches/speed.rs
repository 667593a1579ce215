//! Whole training steps and single convolution layers, on the GPU if there is one and else on the CPU.
//!
//! `cargo bench -- step/lmrn` runs a part. Throughput counts images for a step, and floating-point
//! operations for a layer.

use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, Throughput};
use facekiln::backend::{Device, DeviceChoice, Session};
use facekiln::models::{Architecture, Model};
use facekiln::random::{Purpose, Random};
use facekiln::tape::{
    FEED_SLOTS, ImageSet, Job, Layer, Loss, Objective, Optimizer, OptimizerKind, Phase, Placement, Sample,
    Shape, Share, Tape, Window,
};

const BATCH: usize = 20;
const CLASSES: usize = 40;

/// A name, the side and channels of the input, the filters, the window, and whether an MFM follows.
const LAYERS: [(&str, usize, usize, usize, Window, bool); 10] = [
    ("resnet-layer1", 32, 64, 64, Window::centred(3, 1), false),
    ("resnet-layer2-strided", 32, 64, 128, Window::centred(3, 2), false),
    ("resnet-layer3", 8, 256, 256, Window::centred(3, 1), false),
    ("resnet-layer4", 4, 512, 512, Window::centred(3, 1), false),
    ("lightcnn-block1", 64, 48, 96, Window::centred(3, 1), true),
    ("lightcnn-block2", 32, 96, 192, Window::centred(3, 1), true),
    ("lightcnn-block3", 16, 192, 384, Window::centred(3, 1), true),
    ("lightcnn-block4", 16, 128, 256, Window::centred(3, 1), true),
    ("lightcnn-mixer2", 32, 96, 192, Window::POINT, true),
    ("lightcnn-linear", 1, 8192, 512, Window::POINT, true),
];

fn job(device: &Device, objective: Objective, images: Option<ImageSet>) -> Job {
    Job {
        batch: BATCH,
        precision: device.precisions()[0],
        objective,
        optimizer: Optimizer::new(OptimizerKind::ImprovedAdam),
        images,
        seed: 0,
        placement: Placement::Arena,
        share: Share::WHOLE,
    }
}

fn step(device: &Device, model: Model, random: &mut Random) -> Session {
    let architecture = Architecture::new(model);
    let network = architecture.network(CLASSES, 0.5).unwrap();
    let set = ImageSet::new(BATCH, architecture.stored());
    let pixels: Vec<u8> = (0..BATCH * set.stored.elements()).map(|_| random.word() as u8).collect();
    let job = job(device, Objective::Loss(Loss::JOINT), Some(set));
    Session::new(device, &network, &job, &network.starting_weights(0), &pixels).unwrap()
}

fn layer(
    device: &Device,
    input: Shape,
    filters: usize,
    window: Window,
    mfm: bool,
    random: &mut Random,
) -> Session {
    let mut tape = Tape::new();
    let variable = tape.variable(input);
    let sums = tape.conv(variable, Layer::new("conv", filters), window);
    let output = if mfm { tape.mfm(sums) } else { sums };
    let network = tape.finish(output, output).unwrap();
    let job = job(device, Objective::GivenGradient, None);
    let mut session = Session::new(device, &network, &job, &network.starting_weights(0), &[]).unwrap();
    let mut batch =
        |shape: Shape| (0..BATCH * shape.elements()).map(|_| random.normal() as f32).collect::<Vec<_>>();
    session.set_variable(variable, &batch(input)).unwrap();
    session.set_output_gradient(&batch(network.shape(output))).unwrap();
    session
}

/// The device's own time for `count` runs of a phase.
fn time(session: &mut Session, phase: Phase, count: u64) -> Duration {
    let mut total = Duration::ZERO;
    for phases in vec![phase; count as usize].chunks(FEED_SLOTS) {
        if phase == Phase::Step {
            let pairs = (0..BATCH).map(|image| Sample::clean(image, image / 2)).cycle();
            let samples: Vec<_> = pairs.take(phases.len() * BATCH).collect();
            session.queue(&samples, &vec![1e-6; phases.len()]).unwrap();
        }
        total += session.time(phases).unwrap().iter().sum::<Duration>();
    }
    assert_eq!(session.state().unwrap().failed, 0, "a step skipped its update");
    total
}

fn group<'a>(criterion: &'a mut Criterion, name: &str) -> BenchmarkGroup<'a, WallTime> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    group
}

fn main() {
    let device = Device::open(DeviceChoice::Auto).unwrap();
    eprintln!("device: {device}, {}, batch {BATCH}", device.precisions()[0]);
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    let mut random = Random::new(0, Purpose::Validation, 0);

    // A session is made on first use, so that a filter skips its cost too.
    let mut steps = group(&mut criterion, "step");
    steps.throughput(Throughput::Elements(BATCH as u64));
    for model in Model::ALL {
        let mut session = None;
        steps.bench_function(model.to_string(), |bencher| {
            let session = session.get_or_insert_with(|| step(&device, model, &mut random));
            bencher.iter_custom(|count| time(session, Phase::Step, count));
        });
    }
    steps.finish();

    let mut layers = group(&mut criterion, "conv");
    for (name, side, channels, filters, window, mfm) in LAYERS {
        let input = Shape::new(side, side, channels);
        let products = BATCH * window.slide(input).unwrap().elements() * window.taps() * filters;
        for (pass, phase, convolutions) in [("forward", Phase::Forward, 1), ("backward", Phase::Backward, 2)]
        {
            let mut session = None;
            layers.throughput(Throughput::Elements((2 * convolutions * products) as u64));
            layers.bench_function(format!("{name}/{pass}"), |bencher| {
                let session =
                    session.get_or_insert_with(|| layer(&device, input, filters, window, mfm, &mut random));
                // The backward pass reads the winners.
                session.run(Phase::Forward).unwrap();
                bencher.iter_custom(|count| time(session, phase, count));
            });
        }
    }
    layers.finish();
    criterion.final_summary();
}

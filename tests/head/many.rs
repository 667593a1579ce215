//! Many classes.

use std::fs;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use facekiln::backend::{Device, DeviceChoice, LiveTensors, Session};
use facekiln::data::{Framing, generated_faces};
use facekiln::models::{Architecture, Model};
use facekiln::random::{Purpose, Random};
use facekiln::tape::{ImageSet, Job, Layer, Loss, Placement, Plan, Precision, Sample, Shape, Tape, Target};
use facekiln::train::{
    Checkpoint, Length, ModelFile, Recipe, RunFolder, RunIdentity, Saving, Trainer, TrainingState,
};

use super::common::{Finished, Workspace, simulate};
use super::job;

/// In bytes, as Linux counts it.
fn peak_memory() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    1024 * line.trim().trim_end_matches(" kB").parse::<usize>().unwrap()
}

#[test]
#[ignore = "the next test runs it, in a process of its own"]
fn train_save_and_resume() {
    const CLASSES: usize = 10_000;
    const WIDTH: usize = 1024;
    let (input, mut tape, workspace) = (Shape::new(4, 4, 1), Tape::new(), Workspace::new());
    let image = tape.image(input);
    let embedding = tape.linear(image, Layer::new("embed", WIDTH));
    let network = &tape.classify(embedding, 0.0, Layer::new("head", CLASSES)).unwrap();
    let data = &generated_faces(CLASSES, 2, Framing::exact(input), 0);
    let recipe = Recipe { length: Length::Steps(2), batch: 64, ..Recipe::default() };
    let folder = RunFolder::claim(&workspace.path("run"), "", |_| {}).unwrap();
    let trainer = || Trainer::new(&Device::CPU, network, data, &recipe).unwrap();
    let before = peak_memory();

    let stop = &AtomicBool::new(true);
    let saving = Saving { every: NonZeroUsize::new(1), period: Duration::MAX, stop };
    let save = |state: TrainingState<LiveTensors>, _| {
        folder.save(&Checkpoint { run: RunIdentity::default(), state })
    };
    trainer().run_lending(saving, |_| Ok(()), save).unwrap_err();
    let mut resumed = trainer();
    resumed.restore(folder.checkpoint().unwrap().unwrap().state).unwrap();
    let outcome = &resumed.run(|_| Ok(())).unwrap();
    assert!(outcome.accuracy.is_some());
    ModelFile { architecture: None, network, data, outcome }.save(&folder.model_path()).unwrap();

    // Weights, gradients, two moments and centres, and one copy. All held-out logits would be ten more.
    let copies = (peak_memory() - before) as f64 / (CLASSES * WIDTH * size_of::<f32>()) as f64;
    assert!((5.0..7.0).contains(&copies), "{copies}");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
fn a_run_holds_one_spare_copy_of_a_large_classifier_at_most() {
    let workspace = Workspace::new();
    let mut test = workspace.own_test("many::train_save_and_resume", "");
    // Each thread keeps some memory of its own.
    Finished::from(test.env("RAYON_NUM_THREADS", "2")).assert_test_passed();
}

#[test]
fn names_that_no_file_could_hold_are_refused_before_training() {
    let (input, mut tape) = (Shape::new(4, 4, 1), Tape::new());
    let image = tape.image(input);
    let embedding = tape.linear(image, Layer::new("embed", 4));
    let network = tape.classify(embedding, 0.0, Layer::new("head", 2)).unwrap();
    let mut data = generated_faces(2, 2, Framing::exact(input), 0);
    // Each takes four bytes in the header.
    data.classes[0] = "\"".repeat(25_000_000);
    let refusal = Trainer::new(&Device::CPU, &network, &data, &Recipe::default()).err().unwrap();
    assert!(refusal.to_string().contains("the names of the 2 people"), "{refusal}");
}

/// A step of a classifier alone: its loss, the gradients by the embedding and by the weights, and the scores.
fn head_step(
    device: &Device,
    precision: Precision,
    loss: Loss,
    [batch, width, classes]: [usize; 3],
) -> [Vec<f32>; 4] {
    let mut tape = Tape::new();
    let embedding = tape.variable(Shape::new(1, 1, width));
    let mut network = tape.classify(embedding, 0.0, Layer::new("head", classes)).unwrap();
    if let Some(margin) = loss.cosine_margin {
        network = network.by_cosine(margin.scale).unwrap();
    }
    let job = Job { precision, placement: Placement::Separate, ..job(batch, loss) };
    let mut session = Session::new(device, &network, &job, &network.starting_weights(0), &[]).unwrap();
    let mut random = Random::new(0, Purpose::Validation, 0);
    let values: Vec<f32> = (0..batch * width).map(|_| random.normal() as f32).collect();
    session.set_variable(embedding, &values).unwrap();
    let samples: Vec<Sample> =
        (0..batch).map(|index| Sample::clean(0, classes - 1 - index * (classes / batch))).collect();
    let total = session.train(&samples, &[0.0]).unwrap()[0].total;
    let gradients =
        [session.value_gradient(embedding).unwrap().unwrap(), session.gradients().unwrap().remove(0)];
    let [by_embedding, by_weights] = gradients;
    let scores = session.score(&samples).unwrap().scores.iter().map(|it| it.cross_entropy).collect();
    [vec![total], by_embedding, by_weights, scores]
}

fn assert_follows_the_cpu(loss: Loss, sizes: [usize; 3]) {
    let gpu = Device::open(DeviceChoice::Cuda(0)).unwrap().untuned();
    let (found, expected) =
        (head_step(&gpu, Precision::Bf16, loss, sizes), head_step(&Device::CPU, Precision::F32, loss, sizes));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let length = |values: &mut dyn Iterator<Item = f32>| {
            values.map(|it| f64::from(it).powi(2)).sum::<f64>().sqrt()
        };
        let error = length(&mut found.iter().zip(&expected).map(|(a, b)| a - b))
            / length(&mut expected.iter().copied());
        assert!(error < 0.03, "result {index} of {sizes:?} is off by {error}");
    }
}

#[test]
#[ignore = "the next test runs it, on the simulator"]
fn on_a_gpu() {
    assert_follows_the_cpu(Loss::SOFTMAX, [16, 64, 79_077]);
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn a_gpu_follows_the_cpu_at_79_077_classes() {
    let workspace = Workspace::new();
    Finished::from(simulate(&mut workspace.own_test("many::on_a_gpu", ""), 90)).assert_test_passed();
}

#[test]
#[ignore = "needs a GPU, or minutes and 16 GB on the simulator"]
fn a_gpu_follows_the_cpu_at_batch_512_and_a_million_classes() {
    assert_follows_the_cpu(Loss::ARCFACE, [512, 256, 79_077]);
    assert_follows_the_cpu(Loss::SOFTMAX, [512, 64, 1_000_000]);
}

/// What `docs/scaling.md` counts for each class. `--nocapture` prints the rest.
#[test]
fn a_class_costs_a_gpu_its_rows_of_the_state_and_at_most_two_logits_a_sample() {
    for (model, width) in [(Model::Lmrn, 256), (Model::Resnet18New, 512)] {
        for (loss, own) in [(Loss::SOFTMAX, 0), (Loss::JOINT, 4 * width + 1), (Loss::ARCFACE, 2 * width)] {
            let architecture = Architecture::new(model);
            let bytes = |classes: usize| -> usize {
                let mut network = architecture.network(classes, 0.0).unwrap();
                if let Some(margin) = loss.cosine_margin {
                    network = network.by_cosine(margin.scale).unwrap();
                }
                let images = Some(ImageSet::new(0, architecture.stored()));
                let job =
                    Job { precision: Precision::Bf16, placement: Placement::Arena, images, ..job(512, loss) };
                Plan::new(&network, &job, Target::Gpu).unwrap().allocations().iter().map(|it| it.bytes).sum()
            };
            let (few, many) = (bytes(16), bytes(1_000_016));
            println!("{model}, {own}: {few} bytes, and {many} with a million classes");
            let state = 18 * width + own;
            assert!(
                (state..=state + 18 + 4 * 512).contains(&((many - few) / 1_000_000)),
                "{model}: {loss:?}"
            );
        }
    }
}

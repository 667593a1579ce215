//! The choice of kernels and the two branches of a step, on the simulator.

mod common;

use std::env;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;

use common::{Finished, Workspace, simulate};
use facekiln::backend::{Device, DeviceChoice, Kernels, Session, Tuner};
use facekiln::random::{Purpose, Random};
use facekiln::tape::{
    ImageSet, Job, Layer, Loss, Network, Objective, Optimizer, OptimizerKind, Placement, Precision, Sample,
    Shape, Share, Tape, Window,
};

/// Batch norm over two values gives huge gradients, which a usual rate would not survive.
const SMALL: &str =
    "--model resnet18 --input 16x16x1 --batch-size 2 --holdout 0 --optimizer sgd --lr 1e-6 --loss softmax";
const TUNING: &str = "tuning the kernels";

fn train(workspace: &Workspace, line: &str, settings: &[(&str, &str)]) -> Finished {
    let mut command = workspace.command(&format!("train --device cuda {line}"));
    Finished::from(simulate(&mut command, 90).envs(settings.iter().copied()))
}

fn config(workspace: &Workspace, run: &str) -> String {
    String::from_utf8(workspace.read(&format!("{run}/config.toml"))).unwrap()
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn a_run_is_tuned_once_and_repeats_without_the_cache() {
    let workspace = Workspace::new();
    train(&workspace, &format!("{SMALL} --steps 1 --out first"), &[]).assert_ends(0, &[TUNING]);
    let recorded = config(&workspace, "first");
    assert!(recorded.contains("_sm90"), "{recorded}");

    let cached = train(&workspace, &format!("{SMALL} --steps 0 --out cached"), &[]);
    assert!(cached.status == Some(0) && !cached.stderr.contains("tuning"), "{cached:?}");
    assert_eq!(config(&workspace, "cached"), recorded.replace("steps = 1", "steps = 0"));

    fs::remove_dir_all(workspace.path("cache")).unwrap();
    let again = train(&workspace, "--config first/config.toml --out again", &[]);
    assert!(again.status == Some(0) && !again.stderr.contains("tuning"), "{again:?}");
    assert!(workspace.read("again/model.safetensors") == workspace.read("first/model.safetensors"));

    workspace.write("edited.toml", recorded.replacen("kernel = \"", "kernel = \"gone_", 1));
    train(&workspace, "--config edited.toml --steps 0 --out edited", &[])
        .assert_ends(0, &["ignoring the recorded kernel gone_", "of 1 passes"]);
    workspace
        .run("train --device cpu --config first/config.toml --steps 0 --out cpu")
        .assert_ends(0, &["ignoring the recorded kernels: they are for simulator"]);
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn a_forced_family_is_recorded_and_one_that_cannot_run_is_refused() {
    let workspace = Workspace::new();
    train(&workspace, &format!("{SMALL} --kernels wgmma --steps 0 --out run"), &[]).assert_ends(0, &[]);
    assert!(config(&workspace, "run").contains("kernels = \"wgmma\"\n") && !workspace.path("cache").exists());

    for (card, line, cause) in [
        (86, "train --config run/config.toml --out other", "cannot run --kernels wgmma: it has plain, mma"),
        (75, "validate --kernels mma", "cannot run --kernels mma: it has plain\n"),
        (90, "profile --kernels mma --precision f32", "--kernels mma cannot compute in f32"),
        (90, "validate --kernels plain --device cpu", "--kernels applies only to a GPU"),
    ] {
        Finished::from(simulate(&mut workspace.command(line), card)).assert_ends(2, &[cause]);
    }
}

/// Residual blocks of both kinds, with maps of one size so that the arena reuses them at once.
fn network() -> Network {
    let mut tape = Tape::new();
    let (image, window) = (tape.image(Shape::new(8, 8, 1)), Window::centred(3, 1));
    let mut x = tape.conv(image, Layer::new("stem", 64), window);
    for block in 0..3 {
        let wide = tape.conv(x, Layer::new(format!("wide{block}"), 128), window);
        let halved = tape.mfm(wide);
        let narrow = tape.conv(halved, Layer::new(format!("narrow{block}"), 64).without_bias(), window);
        let normal = tape.batch_norm(narrow, &format!("norm{block}"));
        let sum = tape.add(normal, x);
        x = tape.relu(sum);
    }
    let embedding = tape.average_pool(x);
    tape.classify(embedding, 0.5, Layer::new("classifier", 2)).unwrap()
}

/// The driver reads its settings once in a process, so each scenario gets one of its own.
#[test]
#[ignore = "the other tests run it, on the simulator"]
fn scenario() {
    let Ok(scenario) = env::var("SCENARIO") else { panic!("SCENARIO is not set") };
    let device = Device::open(DeviceChoice::Cuda(0)).unwrap();
    let (device, placement) = match scenario.as_str() {
        "separate" => (device, Placement::Separate),
        "arena" => (device, Placement::Arena),
        "plain" => (device.forced_to(Kernels::Plain).unwrap(), Placement::Arena),
        program => (device.tuned_by(Tuner::new(program.into())), Placement::Arena),
    };
    let (network, set) = (network(), ImageSet::new(2, Shape::new(8, 8, 1)));
    let job = Job {
        batch: 2,
        precision: Precision::Bf16,
        objective: Objective::Loss(Loss::SOFTMAX),
        optimizer: Optimizer::new(OptimizerKind::Sgd),
        images: Some(set),
        seed: 1,
        placement,
        share: Share::WHOLE,
    };
    let mut random = Random::new(1, Purpose::Validation, 0);
    let pixels: Vec<u8> = (0..2 * set.stored.elements()).map(|_| random.word() as u8).collect();
    let mut session = Session::new(&device, &network, &job, &network.starting_weights(1), &pixels).unwrap();
    let losses = session.train(&[0, 1, 1, 0].map(|image| Sample::clean(image, image)), &[0.01; 2]).unwrap();

    let mut hasher = DefaultHasher::new();
    session.weights().unwrap().iter().flatten().for_each(|weight| weight.to_bits().hash(&mut hasher));
    let kernels: Vec<_> =
        session.tuned().iter().flat_map(|it| it.choices.values()).map(|it| &it.kernel).collect();
    let result = serde_json::json!({"weights": hasher.finish(), "loss": losses[1].total, "kernels": kernels});
    fs::write("result.json", result.to_string()).unwrap();
}

#[derive(Debug, PartialEq, serde::Deserialize)]
struct Trained {
    weights: u64,
    /// Of the second step.
    loss: f32,
    kernels: Vec<String>,
}

const TUNED: &str = env!("CARGO_BIN_EXE_facekiln");

/// Returns the messages too.
fn run_scenario(workspace: &Workspace, scenario: &str, settings: &[(&str, &str)]) -> (Trained, String) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--ignored", "--exact", "--nocapture", "scenario"]).current_dir(workspace.path(""));
    command.env("SCENARIO", scenario).env("FACEKILN_CACHE", workspace.path("cache"));
    let finished = Finished::from(simulate(&mut command, 90).envs(settings.iter().copied()));
    finished.assert_ends(0, &[]);
    (serde_json::from_slice(&workspace.read("result.json")).unwrap(), finished.stderr)
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn the_pace_of_the_side_branch_never_changes_a_bit() {
    let run =
        |placement, pace| run_scenario(&Workspace::new(), placement, &[("FACEKILN_SIM_BRANCHES", pace)]).0;
    let in_order = run("separate", "early");
    assert_eq!(run("arena", "early"), in_order);
    assert_eq!(run("arena", "late"), in_order);
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn a_wrong_kernel_and_a_hanging_one_are_dropped_for_good() {
    let plain = run_scenario(&Workspace::new(), "plain", &[]).0;
    let sound = run_scenario(&Workspace::new(), TUNED, &[]).0;
    let victim = |pass: &str| sound.kernels.iter().find(|kernel| kernel.contains(pass)).unwrap().as_str();
    let (wrong, hanging) = (victim("forward"), victim("weight_gradient"));

    let workspace = Workspace::new();
    let (planted, messages) =
        run_scenario(&workspace, TUNED, &[("FACEKILN_SIM_CORRUPT", wrong), ("FACEKILN_SIM_HANG", hanging)]);
    for (kernel, cause) in [(wrong, "differs from the plain kernel's"), (hanging, "did not finish")] {
        let lines: Vec<&str> = messages.lines().filter(|line| line.contains(kernel)).collect();
        assert!(
            matches!(lines[..], [line] if line.starts_with("dropped") && line.contains(cause)),
            "{messages}"
        );
        assert!(!planted.kernels.iter().any(|used| used == kernel));
    }
    assert!((planted.loss / plain.loss - 1.0).abs() < 0.01, "{planted:?} against {plain:?}");
    // With the faults gone, the same kernels give the same bits.
    assert_eq!(run_scenario(&workspace, TUNED, &[]), (planted, String::new()));
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn a_run_whose_tuning_fails_takes_the_mma_defaults() {
    let workspace = Workspace::new();
    workspace.write("cache", "not a folder");
    let (untuned, messages) = run_scenario(&workspace, "./no-such-program", &[]);
    assert!(messages.contains("tuning failed") && messages.contains("no-such-program"), "{messages}");
    assert!(messages.contains("the tuning is not kept"), "{messages}");
    assert!(untuned.kernels.iter().all(|kernel| kernel.ends_with("_sm80")), "{untuned:?}");
    assert_eq!(untuned.weights, run_scenario(&workspace, "arena", &[]).0.weights);
}

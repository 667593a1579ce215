//! The simulator's counts for each 3×3 layer at full size, against the least that the layer needs.
//! `--nocapture` prints the worst ratios.

mod common;

use std::collections::HashMap;

use common::{Finished, Workspace, simulate};
use facekiln::models::{Architecture, Model};
use facekiln::tape::instruction::{ConvShape, Instruction};
use facekiln::tape::{
    Buffer, ImageSet, Job, Loss, Objective, Optimizer, OptimizerKind, Phase, Placement, Plan, Precision,
    Share,
};
use serde_json::Value;

const MAX_OPERATIONS: f64 = 1.1;
const MAX_BYTES: f64 = 1.3;
const PASSES: [&str; 3] = ["conv_forward", "conv_data_gradient", "conv_weight_gradient"];

/// One pass of one layer.
struct Needed {
    pass: &'static str,
    shape: ConvShape,
    /// Each operand and result once, and what a batch norm's sums in the epilogue have to read.
    bytes: f64,
}

fn needed(model: Model, batch: usize) -> Vec<Needed> {
    let architecture = Architecture::new(model);
    let job = Job {
        batch,
        precision: Precision::Bf16,
        objective: Objective::Loss(Loss::JOINT),
        optimizer: Optimizer::new(OptimizerKind::ImprovedAdam),
        images: Some(ImageSet::new(batch, architecture.stored())),
        seed: 0,
        placement: Placement::Arena,
        share: Share::WHOLE,
    };
    let plan = Plan::new(&architecture.network(2, 0.5).unwrap(), &job, facekiln::tape::Target::Gpu).unwrap();
    let of_pair = |pair: &[Instruction]| {
        let mut buffers = pair[0].buffers();
        let (pass, shape) = match (pair[0], pair[1]) {
            (Instruction::Conv(it), _) => (PASSES[0], it.shape),
            (Instruction::ConvDataGradient(it), next) => {
                if let Instruction::NormGradient(norm) = next
                    && norm.output_gradient == it.input_gradient
                {
                    buffers.extend([norm.input.buffer].into_iter().chain(norm.gate));
                }
                (PASSES[1], it.shape)
            }
            (Instruction::ConvWeightGradient(it), _) => (PASSES[2], it.shape),
            _ => return None,
        };
        Some(Needed { pass, shape, bytes: buffers.into_iter().map(Buffer::bytes).sum::<usize>() as f64 })
    };
    plan.instructions()[plan.span(Phase::Step)].windows(2).filter_map(of_pair).collect()
}

fn launched(model: Model, family: &str, batch: usize) -> Vec<Value> {
    let workspace = Workspace::with_faces(&[batch / 2; 2]);
    let flags = format!("--model {model} --kernels {family} --batch-size {batch} --steps 1 --holdout 0");
    let mut command = workspace.command(&format!("train faces {flags} --out run --json"));
    Finished::from(simulate(&mut command, 90).env("FACEKILN_SIM_COUNTS", workspace.path("counts"))).json();
    let counts = String::from_utf8(workspace.read("counts")).unwrap();
    counts.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Checks each launch, and returns the worst layer's ratio of bytes over its three passes.
///
/// A launch that splits its depth also writes partial sums, which only that last figure bounds.
fn check(model: Model, family: &str, batch: usize) -> f64 {
    let launches = launched(model, family, batch);
    let kernel = |launch: &Value| launch["kernel"].as_str().unwrap().to_owned();
    let mut queues: HashMap<_, _> =
        PASSES.map(|pass| (pass, launches.iter().filter(move |it| kernel(it).starts_with(pass)))).into();
    let mut layers: HashMap<ConvShape, (f64, f64)> = HashMap::new();
    let (mut worst_operations, mut worst_unsplit) = (0.0_f64, 0.0_f64);
    for Needed { pass, shape, bytes: least } in needed(model, batch) {
        let launch = queues.get_mut(pass).unwrap().next().unwrap();
        if shape.window.size != 3 {
            continue;
        }
        let count = |key: &str| launch[key].as_f64().unwrap();
        let skipped = if kernel(launch).contains("sparse") { 2 } else { 1 };
        let useful = batch * shape.sums.elements() * shape.depth() / skipped;
        let operations = count("tensor_multiplications") / useful as f64;
        assert!((1.0..=MAX_OPERATIONS).contains(&operations), "{operations} in {launch} for {shape:?}");
        assert_eq!(launch["loop_bank_conflicts"], 0, "{launch}");
        let bytes = count("global_bytes_read") + count("global_bytes_written");
        if launch["grid"][1] == 1 {
            assert!(bytes <= MAX_BYTES * least, "{} in {launch} for {shape:?}", bytes / least);
            worst_unsplit = worst_unsplit.max(bytes / least);
        }
        worst_operations = worst_operations.max(operations);
        let layer = layers.entry(shape).or_default();
        *layer = (layer.0 + bytes, layer.1 + least);
    }
    let worst_layer = layers.values().map(|(bytes, least)| bytes / least).fold(0.0, f64::max);
    println!(
        "{model}, {family}, batch {batch}: operations {worst_operations:.2}, bytes {worst_unsplit:.2} unsplit and {worst_layer:.2} in all"
    );
    worst_layer
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn no_kernel_wastes_much_at_batch_20() {
    check(Model::Lmrn, "sparse", 20);
    check(Model::Resnet18New, "wgmma", 20);
}

#[test]
#[ignore = "takes about 15 minutes"]
fn partial_sums_add_little_at_batch_512() {
    assert!(check(Model::Resnet18New, "wgmma", 512) <= MAX_BYTES);
    assert!(check(Model::Lmrn, "sparse", 512) <= MAX_BYTES);
}

//! The reference and the saved models against PyTorch. `make parity` runs these.

#[path = "../common/mod.rs"]
mod common;
mod exchange;

use std::collections::HashMap;
use std::process::Output;

use common::{assert_success, python};
use facekiln::backend::reference::{Reference, Tensor, flat};
use facekiln::data::{Framing, generated_faces};
use facekiln::models::{Architecture, Model};
use facekiln::random::dropout_keeps;
use facekiln::tape::{
    ImageSet, Job, Loss, MarginKind, Network, Noise, Objective, Op, Optimizer, OptimizerKind, Placement,
    Precision, RateMemory, Role, Sample, Shape, Share,
};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

const CLASSES: usize = 4;
const IMAGES_EACH: usize = 4;
const DROPOUT: f64 = 0.5;
const WEIGHT_DECAY: f64 = 0.01;
/// The last is below the remembered rate, and the others are above it.
const RATES: [f64; 3] = [1e-4, 2e-4, 1e-5];
/// Each step's images and labels. The second step has a class whose centre has not moved, and a class whose
/// lone sample has a noisy copy in another, which makes the penalty bind.
const BATCHES: [[(usize, usize); 6]; 3] = [
    [(0, 0), (1, 0), (4, 1), (5, 1), (8, 2), (9, 2)],
    [(2, 0), (3, 0), (6, 1), (6, 3), (12, 3), (10, 2)],
    [(10, 2), (11, 2), (14, 3), (15, 3), (7, 1), (4, 1)],
];

fn optimizer(name: &str) -> Optimizer {
    let optimizer = match name {
        "adam" => Optimizer::new(OptimizerKind::Adam),
        "sgd" => Optimizer::new(OptimizerKind::Sgd),
        _ => Optimizer::new(OptimizerKind::ImprovedAdam),
    };
    let rate_memory = if name.ends_with("per-weight") { RateMemory::PerWeight } else { RateMemory::Shared };
    Optimizer { rate_memory, weight_decay: WEIGHT_DECAY, ..optimizer }
}

/// What `benches/pytorch/parity.py` reads.
#[derive(Default)]
struct Record {
    tensors: HashMap<String, (Vec<usize>, Vec<f64>)>,
    metadata: HashMap<String, String>,
}

impl Record {
    fn of(architecture: Architecture, optimizers: &[&str]) -> Self {
        Self::with_loss(architecture, Loss::JOINT, optimizers)
    }

    fn with_loss(architecture: Architecture, loss: Loss, optimizers: &[&str]) -> Self {
        let margin = (loss.cosine_margin)
            .map(|it| json!({"kind": format!("{:?}", it.kind), "margin": it.size, "scale": it.scale}));
        let metadata = [
            ("model", architecture.model.to_string()),
            ("levels", architecture.levels.to_string()),
            ("input", architecture.input.to_string()),
            ("optimizers", optimizers.join(" ")),
            ("rates", format!("{RATES:?}")),
            ("margin", json!(margin).to_string()),
            ("weight_decay", WEIGHT_DECAY.to_string()),
        ];
        let mut record =
            Self { metadata: metadata.map(|(key, it)| (key.into(), it)).into(), ..Self::default() };
        let faces = generated_faces(CLASSES, IMAGES_EACH, Framing::exact(architecture.input), 0);
        let mut network = architecture.network(CLASSES, DROPOUT).unwrap();
        if let Some(margin) = loss.cosine_margin {
            network = network.by_cosine(margin.scale).unwrap();
        }
        let weights = network.starting_weights(0);
        for (position, &name) in optimizers.iter().enumerate() {
            let job = Job {
                batch: BATCHES[0].len(),
                precision: Precision::F32,
                objective: Objective::Loss(loss),
                optimizer: optimizer(name),
                images: Some(ImageSet::new(faces.labels.len(), architecture.input)),
                seed: 0,
                placement: Placement::Separate,
                share: Share::WHOLE,
            };
            record.train(Reference::new(&network, &job, &weights, &faces.pixels), name, position == 0);
        }
        record
    }

    fn train(&mut self, mut reference: Reference, name: &str, is_first: bool) {
        let network = reference.network.clone();
        let image = network.values().find(|&value| network.op(value) == Op::Image).unwrap();
        let outputs = [("embedding", network.embedding()), ("logits", network.logits())];
        let width = network.shape(network.embedding()).channels;
        let noisy = |(image, label)| Sample { noise: Noise::Gaussian as u16, ..Sample::clean(image, label) };
        let batches = BATCHES.map(|batch| batch.map(noisy));
        if is_first {
            self.parameters("start", &network, reference.weights.clone(), |_| true);
        }
        for (step, (samples, rate)) in batches.iter().zip(RATES).enumerate() {
            let outcome = reference.train(samples, rate);
            let images = &outcome.values[&image];
            self.add(format!("batch/{step}/images"), images.shape(), flat(images).to_vec());
            self.add(
                format!("batch/{step}/labels"),
                &[samples.len()],
                samples.map(|it| it.label.into()).into(),
            );
            let kept =
                |at| dropout_keeps(reference.job.seed, step as u32, 0, at / width, at % width, DROPOUT);
            let factors = (0..samples.len() * width).map(|at| f64::from(kept(at)) / (1.0 - DROPOUT));
            self.add(format!("batch/{step}/dropout"), &[samples.len(), width], factors.collect());

            for (output, value) in outputs {
                self.rows(format!("expected/{name}/{step}/{output}"), &outcome.values[&value]);
            }
            let it = outcome.loss.unwrap().terms;
            let terms = vec![it.total, it.softmax, it.center, it.triplet, it.penalty];
            if is_first && step == 1 {
                let used = if network.cosine_scale().is_some() { 2 } else { terms.len() };
                assert!(
                    terms[..used].iter().all(|&term| term > 0.0),
                    "a term adds nothing to the gradient: {it:?}"
                );
                self.parameters("expected/gradient", &network, outcome.gradients, |role| {
                    role != Role::Statistic
                });
            }
            self.add(format!("expected/{name}/{step}/loss"), &[terms.len()], terms);
        }
        self.parameters(&format!("expected/{name}/final"), &network, reference.settled_weights(), |_| true);
        self.add(
            format!("expected/{name}/centres"),
            &[CLASSES, width],
            reference.centres.rows.flatten().to_vec(),
        );
        let inferred = reference.infer(&batches[BATCHES.len() - 1]);
        self.add("unseen".into(), inferred[&image].shape(), flat(&inferred[&image]).to_vec());
        for (output, value) in outputs {
            self.rows(format!("expected/{name}/inferred/{output}"), &inferred[&value]);
        }
    }

    fn add(&mut self, name: String, dimensions: &[usize], values: Vec<f64>) {
        self.tensors.insert(name, (dimensions.to_vec(), values));
    }

    fn rows(&mut self, name: String, tensor: &Tensor) {
        self.add(name, &[tensor.dim().0, tensor.dim().3], flat(tensor).to_vec());
    }

    fn parameters(&mut self, prefix: &str, network: &Network, each: Vec<Vec<f64>>, wanted: fn(Role) -> bool) {
        for (parameter, values) in network.parameters().iter().zip(each).filter(|(it, _)| wanted(it.role)) {
            self.add(format!("{prefix}/{}", parameter.name), &parameter.dimensions, values);
        }
    }

    fn compare(&self) -> Output {
        let views = self.tensors.iter().map(|(name, (dimensions, values))| {
            (name, TensorView::new(Dtype::F64, dimensions.clone(), bytemuck::cast_slice(values)).unwrap())
        });
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record.safetensors");
        safetensors::serialize_to_file(views, Some(self.metadata.clone()), &path).unwrap();
        python("parity.py", &[&path])
    }
}

fn assert_parity(model: Model, levels: u8, input: Shape, optimizers: &[&str]) {
    assert_success(
        &Record::of(Architecture { levels, input, ..Architecture::new(model) }, optimizers).compare(),
    );
}

const OPTIMIZERS: [&str; 3] = ["improved-adam", "adam", "sgd"];

#[test]
#[ignore = "needs PyTorch: run `make parity`"]
fn both_resnets_agree_with_pytorch() {
    assert_parity(Model::Resnet18New, 3, Shape::new(16, 32, 1), &OPTIMIZERS);
    assert_parity(Model::Resnet18, 3, Shape::new(48, 32, 3), &OPTIMIZERS);
}

#[test]
#[ignore = "needs PyTorch: run `make parity`"]
fn lmrn_agrees_with_pytorch() {
    assert_parity(Model::Lmrn, 3, Shape::new(16, 32, 1), &OPTIMIZERS);
    assert_parity(Model::Lmrn, 4, Shape::new(16, 16, 3), &["improved-adam-per-weight"]);
}

#[test]
#[ignore = "needs PyTorch: run `make parity`"]
fn the_lightcnns_agree_with_pytorch() {
    assert_parity(Model::Lightcnn29, 3, Shape::new(16, 16, 1), &OPTIMIZERS);
    assert_parity(Model::Lightcnn29v2, 3, Shape::new(16, 16, 1), &["adam"]);
    assert_parity(Model::Lightcnn9, 3, Shape::new(32, 16, 1), &["adam"]);
}

#[test]
#[ignore = "needs PyTorch: run `make parity`"]
fn arcface_and_cosface_agree_with_pytorch() {
    // An untrained network's angles are near π / 2, so this margin takes some of them past π − m.
    let wide = Loss::with_margin(MarginKind::ArcFace, 1.57, 30.0);
    for (model, loss) in
        [(Model::Resnet18New, Loss::ARCFACE), (Model::Lightcnn9, Loss::COSFACE), (Model::Lightcnn9, wide)]
    {
        let architecture = Architecture { input: Shape::new(16, 32, 1), ..Architecture::new(model) };
        assert_success(&Record::with_loss(architecture, loss, &["sgd"]).compare());
    }
}

#[test]
#[ignore = "needs PyTorch: run `make parity`"]
fn pytorch_and_onnx_runtime_name_by_cosine_with_an_arcface_model() {
    let workspace = common::Workspace::new();
    workspace.train("--out run --loss arcface --steps 2 --dropout 0.5").json();
    workspace.run("export run/model.safetensors --out model.onnx").assert_ends(0, &[]);
    let files = ["run/model.safetensors", "model.onnx"].map(|name| workspace.path(name));
    assert_success(&python("cosine_model.py", &[&files[0], &files[1]]));
}

/// One run shows both that two levels agree and that the comparison can fail.
#[test]
#[ignore = "needs PyTorch: run `make parity`"]
fn only_a_spoiled_tensor_differs_from_pytorch_at_two_levels() {
    let architecture =
        Architecture { levels: 2, input: Shape::new(16, 16, 1), ..Architecture::new(Model::Lmrn) };
    let mut record = Record::of(architecture, &["sgd"]);
    let (_, gradient) = record.tensors.get_mut("expected/gradient/root.weight").unwrap();
    gradient.iter_mut().for_each(|element| *element *= 1.0 + 3e-9);
    let output = record.compare();
    assert!(!output.status.success());
    let errors = String::from_utf8_lossy(&output.stderr);
    let faults: Vec<&str> = errors.lines().filter(|line| line.contains(" differs by ")).collect();
    assert_eq!(faults, ["gradient/root.weight differs by 3.0e-09"], "{errors}");
}

#[test]
#[ignore = "needs PyTorch: run `make parity`"]
fn pytorch_loads_every_trained_model_strictly() {
    let workspace = common::Workspace::new();
    let runs = [
        "--model resnet18-new --input 32x32x1",
        "--model resnet18 --input 32x32x3",
        "--model lightcnn29 --input 16x32x3",
        "--model lightcnn29v2 --input 16x16x1",
        "--model lightcnn9 --input 32x16x3",
        "--model lmrn --input 32x16x1",
        "--model lmrn --input 16x16x1 --levels 1",
        "--model lmrn --input 16x16x1 --levels 2 --loss triplet",
        "--model lmrn --input 16x16x1 --levels 4",
    ];
    let files: Vec<_> = (runs.iter().enumerate())
        .map(|(index, flags)| {
            let line = format!("train --out run{index} --device cpu --steps 1 --batch-size 4 {flags}");
            workspace.run(&line).assert_ends(0, &[]);
            workspace.path(&format!("run{index}/model.safetensors"))
        })
        .collect();
    let output = python("load_model.py", &files.iter().map(|file| file.as_path()).collect::<Vec<_>>());
    assert_success(&output);
    assert_eq!(String::from_utf8_lossy(&output.stdout).lines().count(), runs.len());
}

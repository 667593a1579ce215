//! `import` and `export`, without Python. `tests/parity` compares both with PyTorch and ONNX Runtime.

#[path = "../common/mod.rs"]
mod common;
mod export;
mod fuzz;
mod import;
mod pickle;

use common::Workspace;
use facekiln::backend::NamedTensors;
use facekiln::files::SavedModel;
use facekiln::models::{Architecture, Model};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

fn architecture(model: Model, input: &str) -> Architecture {
    Architecture { input: input.parse().unwrap(), ..Architecture::new(model) }
}

/// The smallest that can be imported.
fn small() -> Architecture {
    architecture(Model::Lightcnn9, "16x16x1")
}

/// A tensor for each parameter, with three classes. Every value is positive, and exact in 16 bits.
fn state_dict(architecture: Architecture) -> NamedTensors {
    let mut tensors = NamedTensors::default();
    for (first, it) in architecture.network(3, 0.0).unwrap().parameters().iter().enumerate() {
        let values = (first..first + it.elements()).map(|index| (1 + index % 127) as f32 / 8192.0);
        tensors.insert(it.name.clone(), &it.dimensions, values.collect());
    }
    tensors
}

/// As another program saves them: with no metadata.
fn safetensors_as(tensors: &NamedTensors, kind: Dtype, encode: impl Fn(&[f32]) -> Vec<u8>) -> Vec<u8> {
    let bytes: Vec<_> = tensors.0.values().map(|tensor| encode(&tensor.values)).collect();
    let views = tensors.0.iter().zip(&bytes);
    let views =
        views.map(|((name, it), bytes)| (name, TensorView::new(kind, it.dimensions.clone(), bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

fn safetensors(tensors: &NamedTensors) -> Vec<u8> {
    safetensors_as(tensors, Dtype::F32, |values| bytemuck::cast_slice(values).into())
}

fn tensors_of(model: &SavedModel) -> NamedTensors {
    let mut tensors = NamedTensors::default();
    for (it, values) in model.network.parameters().iter().zip(&model.weights) {
        tensors.insert(it.name.clone(), &it.dimensions, values.clone());
    }
    tensors
}

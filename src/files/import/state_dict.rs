//! The named tensors of a PyTorch or safetensors file. None is read before it is wanted.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{Pod, pod_collect_to_vec, pod_read_unaligned};
use half::{bf16, f16};
use pytorch_reader::{DType, PytorchReader};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::recognise::HALLMARKS;
use crate::backend::NamedTensors;
use crate::files::BATCH_COUNTER;
use crate::tape::{Network, Weights};

/// What PyTorch's `DataParallel` and `compile` put before each name.
const WRAPPERS: [&str; 2] = ["module.", "_orig_mod."];
/// A view can repeat a few bytes without end. Real weights take at least two bytes each, and a file may claim
/// this many more than that allows.
const SPARE_WEIGHTS: usize = 1 << 25;

enum Stored<'a> {
    Pickled(pytorch_reader::Tensor),
    Plain(TensorView<'a>),
}

pub(super) struct StateDict<'a> {
    tensors: BTreeMap<String, Stored<'a>>,
    file_bytes: usize,
}

impl<'a> StateDict<'a> {
    /// `bytes` are the file's. Names are paths through the saved object, such as `state_dict.module.fc2.bias`.
    pub fn open(path: &Path, bytes: &'a [u8]) -> Result<Self> {
        // A safetensors file is the length of its header, as a u64, and then JSON.
        let tensors = if bytes.get(4..9) == Some(b"\0\0\0\0{") {
            let file = SafeTensors::deserialize(bytes).context("it is no whole safetensors file")?;
            file.tensors().into_iter().map(|(name, view)| (name, Stored::Plain(view))).collect()
        } else {
            // The reader's errors already quote their causes.
            let file = PytorchReader::new(path)
                .map_err(|error| anyhow::anyhow!("it is no whole PyTorch or safetensors file: {error}"))?;
            file.into_tensors().into_iter().map(|(name, tensor)| (name, Stored::Pickled(tensor))).collect()
        };
        Ok(Self { tensors, file_bytes: bytes.len() })
    }

    /// Keeps the tensors of the only network in the file, or of the `wanted` one, under the network's own names.
    /// What lies outside it, such as an optimizer's state, is dropped.
    pub fn of_one_network(self, wanted: Option<&str>) -> Result<Self> {
        let hallmarks = HALLMARKS.as_flattened();
        let prefixes =
            self.tensors.keys().filter_map(|name| hallmarks.iter().find_map(|it| name.strip_suffix(it)));
        let all = Vec::from_iter(BTreeSet::from_iter(prefixes));
        let prefix = match (&all[..], wanted) {
            ([], _) => match self.tensors.keys().next() {
                Some(name) => bail!("it holds no LightCNN and no ResNet-18: its first tensor is {name:?}"),
                None => bail!("it holds no tensors"),
            },
            (&[only], None) => only,
            (_, None) => bail!("it holds several networks: --prefix picks one of {all:?}"),
            (_, Some(wanted)) => {
                let is = |prefix: &str| prefix.trim_end_matches('.') == wanted.trim_end_matches('.');
                let found = all.iter().find(|it| is(it)).or(all.iter().find(|it| is(unwrapped(it))));
                found.with_context(|| format!("--prefix has to be one of {all:?}"))?
            }
        };
        let (prefix, is_alone) = (prefix.to_owned(), all.len() == 1);
        // A name that lacks only the wrappers is in the same state_dict, and must not vanish.
        let scope = unwrapped(&prefix);
        let mut tensors = BTreeMap::new();
        for (name, tensor) in self.tensors.into_iter().filter(|(name, _)| !name.ends_with(BATCH_COUNTER)) {
            match name.strip_prefix(&prefix) {
                Some(own) => drop(tensors.insert(own.into(), tensor)),
                None => ensure!(
                    !(is_alone && name.starts_with(scope)),
                    "the network has no use for its tensor {name:?}"
                ),
            }
        }
        Ok(Self { tensors, ..self })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn dimensions<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let found =
            self.tensors.get(name).with_context(|| format!("it has no tensor {name:?}"))?.dimensions();
        found
            .try_into()
            .ok()
            .with_context(|| format!("its tensor {name:?} is {found:?}, and needs {N} dimensions"))
    }

    /// Fails unless the tensors are the network's parameters, and nothing else.
    pub fn into_weights(self, network: &Network) -> Result<Weights> {
        let (mut tensors, mut room) = (NamedTensors::default(), self.file_bytes / 2 + SPARE_WEIGHTS);
        for (name, tensor) in self.tensors {
            let dimensions = tensor.dimensions();
            // Any other is about to be refused by its name or its dimensions.
            let fits = network.parameters().iter().any(|it| it.name == name && it.dimensions == dimensions);
            let mut values = Vec::new();
            if fits {
                room = room.checked_sub(dimensions.iter().product()).with_context(|| {
                    format!("its tensor {name:?} is {dimensions:?}, which is far more than the file holds")
                })?;
                values = tensor.values().with_context(|| format!("its tensor {name:?} cannot be read"))?;
            }
            let is_negative = name.ends_with("running_var") && values.iter().any(|&it| it < 0.0);
            ensure!(!is_negative, "its tensor {name:?} holds a negative variance");
            tensors.insert(name, dimensions, values);
        }
        let weights = network.parameters().iter().map(|it| tensors.take_finite(&it.name, &it.dimensions));
        let weights = weights.collect::<Result<_>>()?;
        tensors.finish().map(|()| weights)
    }
}

fn unwrapped(mut prefix: &str) -> &str {
    while let Some(outer) = WRAPPERS.iter().find_map(|wrapper| prefix.strip_suffix(wrapper)) {
        prefix = outer;
    }
    prefix
}

impl Stored<'_> {
    fn dimensions(&self) -> &[usize] {
        match self {
            Self::Pickled(tensor) => tensor.shape(),
            Self::Plain(view) => view.shape(),
        }
    }

    fn values(&self) -> Result<Vec<f32>> {
        let (kind, bytes) = match self {
            Self::Plain(view) => (view.dtype(), Cow::from(view.data())),
            Self::Pickled(tensor) => {
                let kind = match tensor.dtype() {
                    DType::F64 => Dtype::F64,
                    DType::F32 => Dtype::F32,
                    DType::F16 => Dtype::F16,
                    DType::BF16 => Dtype::BF16,
                    other => bail!("it is {other:?}, not floating point"),
                };
                (kind, tensor.read()?.into())
            }
        };
        fn converted<T: Pod>(bytes: &[u8], convert: fn(T) -> f32) -> Vec<f32> {
            bytes.chunks_exact(size_of::<T>()).map(pod_read_unaligned).map(convert).collect()
        }
        Ok(match kind {
            Dtype::F64 => converted(&bytes, |value: f64| value as f32),
            Dtype::F32 => pod_collect_to_vec(&bytes),
            Dtype::F16 => converted(&bytes, f16::to_f32),
            Dtype::BF16 => converted(&bytes, bf16::to_f32),
            other => bail!("it is {other}, not floating point of 16 bits or more"),
        })
    }
}

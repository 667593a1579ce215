//! Choosing the device that a job runs on.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use super::cpu::{Algorithm, Magnitudes};
use super::cuda::{CudaExecutor, Gpu, Kernels, Product, Tuned, Tuner, Variant};
use super::{Executor, cpu};
use crate::tape::instruction::Instruction;
use crate::tape::{Plan, Precision, Target, Value};

/// `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first NVIDIA GPU if the machine has one, and the CPU only if it has none.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda(0),
            _ => {
                let ordinal = text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                Self::Cuda(ordinal.context("a device is auto, cpu, cuda or cuda:N")?)
            }
        })
    }
}

/// An opened device. It displays as `cpu`, or as `cuda:N` with the card's name.
#[derive(Clone)]
pub struct Device {
    gpu: Option<Arc<Gpu>>,
    policy: Policy,
    /// What the CPU's convolutions are held to.
    algorithm: Option<Algorithm>,
}

/// How a GPU's convolution kernels are chosen.
#[derive(Clone)]
enum Policy {
    /// Among the `mma` kernels, which need no check on the card.
    Cautious,
    /// By the cost model, within a family if one is forced.
    Modelled(Option<Kernels>),
    Tuned(Arc<Tuner>),
    Held(Variant),
}

impl Device {
    pub const CPU: Self = Self { gpu: None, policy: Policy::Cautious, algorithm: None };

    /// Fails, naming the mend, where a GPU is asked for or present but cannot be used.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        let gpu = match choice {
            DeviceChoice::Cpu => None,
            DeviceChoice::Auto => Gpu::open(0)
                .context("an NVIDIA GPU is present but unusable (--device cpu runs without it)")?,
            DeviceChoice::Cuda(ordinal) => match Gpu::open(ordinal)? {
                None => {
                    bail!("no NVIDIA GPU with a driver was found: see `facekiln doctor`, or use --device cpu")
                }
                gpu => gpu,
            },
        };
        Ok(Self { gpu: gpu.map(Arc::new), ..Self::CPU })
    }

    /// Checks and times the candidate kernels for each job. The CPU has none.
    pub fn tuned_by(self, tuner: Tuner) -> Self {
        Self { policy: Policy::Tuned(Arc::new(tuner)), ..self }
    }

    /// Takes the kernels from one family, unchecked. Fails if the device lacks it.
    pub fn forced_to(self, family: Kernels) -> Result<Self> {
        ensure!(!self.is_cpu(), "--kernels applies only to a GPU");
        let present = self.families();
        let names: Vec<String> = present.iter().map(ToString::to_string).collect();
        ensure!(
            present.contains(&family),
            "{self} cannot run --kernels {family}: it has {}",
            names.join(", ")
        );
        Ok(Self { policy: Policy::Modelled(Some(family)), ..self })
    }

    /// The families of kernels that it can run in its default precision.
    pub(super) fn families(&self) -> Vec<Kernels> {
        let runs =
            |family: &Kernels| self.gpu().is_some_and(|gpu| gpu.has_family(*family, self.precisions()[0]));
        Kernels::value_variants().iter().copied().filter(runs).collect()
    }

    /// Takes the cost model's kernels from all families, unless one is forced. They are unchecked.
    pub fn untuned(&self) -> Self {
        match self.policy {
            Policy::Cautious | Policy::Tuned(_) => Self { policy: Policy::Modelled(None), ..self.clone() },
            Policy::Modelled(_) | Policy::Held(_) => self.clone(),
        }
    }

    pub(super) fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_deref()
    }

    /// The forced family, if it has no kernels in this precision.
    fn family_without(&self, precision: Precision) -> Option<Kernels> {
        let (Some(gpu), &Policy::Modelled(forced)) = (&self.gpu, &self.policy) else { return None };
        forced.filter(|&family| !gpu.has_family(family, precision))
    }

    pub fn target(&self) -> Target {
        if self.is_cpu() { Target::Cpu } else { Target::Gpu }
    }

    pub fn is_cpu(&self) -> bool {
        self.gpu.is_none()
    }

    /// A GPU's model, as the driver names it.
    pub fn card_name(&self) -> Option<&str> {
        self.gpu.as_deref().map(Gpu::name)
    }

    /// What tells a GPU from the machine's others, however they are numbered.
    pub fn card_uuid(&self) -> Option<[u8; 16]> {
        self.gpu.as_ref()?.uuid()
    }

    /// The precisions that it can compute in, the default first.
    pub fn precisions(&self) -> &'static [Precision] {
        match &self.gpu {
            _ if self.family_without(Precision::F32).is_some() => &[Precision::Bf16],
            Some(gpu) if gpu.has_bf16() => &[Precision::Bf16, Precision::F32],
            _ => &[Precision::F32],
        }
    }

    /// The precision that was asked for, if the device has it, or else the default.
    pub fn precision(&self, asked: Option<Precision>) -> Result<Precision> {
        let precision = asked.unwrap_or(self.precisions()[0]);
        if let Some(family) = self.family_without(precision) {
            bail!("--kernels {family} cannot compute in {precision}: use --kernels plain");
        }
        ensure!(
            self.precisions().contains(&precision),
            "{self} cannot compute in {precision}, which needs an NVIDIA GPU of compute capability 8.0 or later: \
             use --precision f32"
        );
        Ok(precision)
    }

    /// The same device held to each of its convolution kernels in turn, with a name for each. It would choose
    /// most of them only for large layers.
    pub fn variants(&self, precision: Precision) -> Vec<(String, Self)> {
        let Some(gpu) = &self.gpu else {
            let held = |it| (format!("{it:?}").to_lowercase(), Self { algorithm: Some(it), ..self.clone() });
            return Algorithm::ALL.map(held).to_vec();
        };
        let variants = Variant::all(gpu.card, precision).into_iter();
        let name = |Variant { tile, parts }| format!("tile{tile}-parts{parts}");
        variants
            .map(|variant| (name(variant), Self { policy: Policy::Held(variant), ..self.clone() }))
            .collect()
    }

    /// Whether convolutions of small integers come out exactly. Winograd's larger tiles round even those.
    pub fn is_exact(&self) -> bool {
        !self.is_cpu() || self.algorithm.is_some_and(|held| held != Algorithm::Tiles4)
    }

    /// The same device, held to direct convolutions unless it is exact.
    pub(crate) fn exact(&self) -> Self {
        Self {
            algorithm: if self.is_exact() { self.algorithm } else { Some(Algorithm::Direct) },
            ..self.clone()
        }
    }

    /// The convolutions of a plan that it takes through Winograd's transforms.
    pub(crate) fn winograd(&self, plan: &Plan) -> HashMap<Value, [Magnitudes; 2]> {
        let tables = |(index, instruction): (usize, &Instruction)| {
            let Instruction::Conv(conv) = instruction else { return None };
            let algorithm = Algorithm::choose(&conv.shape, plan.job.batch, self.algorithm);
            plan.origin(index).zip(algorithm.magnitudes(&conv.shape))
        };
        plan.instructions().iter().enumerate().filter(|_| self.is_cpu()).filter_map(tables).collect()
    }

    /// Returns the choice of kernels too, if it was tuned.
    pub(super) fn load(&self, plan: Arc<Plan>) -> Result<(Box<dyn Executor>, Option<Tuned>)> {
        self.precision(Some(plan.job.precision))?;
        let Some(gpu) = &self.gpu else {
            if let Policy::Tuned(tuner) = &self.policy {
                tuner.ignore_records("the CPU");
            }
            return Ok((Box::new(cpu::CpuExecutor::new(plan, self.algorithm)?), None));
        };
        let (mut card, precision, mut record) = (gpu.card, plan.job.precision, None);
        let modelled =
            |forced| Product::each_of(&plan, |product| product.choose(gpu.card, precision, forced));
        let choices = match &self.policy {
            Policy::Cautious => modelled(Some(Kernels::Mma)),
            Policy::Modelled(forced) => modelled(*forced),
            Policy::Held(variant) => {
                card.multiprocessors = Variant::MULTIPROCESSORS;
                Product::each_of(&plan, |product| variant.choose(product, gpu.card, precision))
            }
            Policy::Tuned(tuner) => {
                let (choices, tuned) = tuner.choose(gpu, &plan)?;
                record = Some(tuned);
                choices
            }
        };
        Ok((Box::new(CudaExecutor::new(gpu, card, plan, choices)?), record))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.gpu {
            Some(gpu) => gpu.fmt(f),
            None => f.write_str("cpu"),
        }
    }
}

crate::names::display_as_parsed!(Kernels);

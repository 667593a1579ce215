//! Opening a card, and loading the built-in kernels onto it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::CUdevice_attribute;
use cudarc::driver::{CudaContext, CudaFunction, CudaModule};
use cudarc::nvrtc::Ptx;

use super::product::{Pass, Product};
use super::tiles::Kernels;
use super::tuning::digest;
use super::{Link, driver};
use crate::tape::instruction::{Activation, ConvShape};
use crate::tape::{Precision, Shape, Window};

// `MODULES`: each file's name and code.
include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

const OLDEST_CAPABILITY: (i32, i32) = (7, 5);

/// Every family has a kernel for one of this layer's passes.
pub const TYPICAL_LAYER: ConvShape = ConvShape {
    input: Shape::new(32, 32, 96),
    unfolding: None,
    window: Window::centred(3, 1),
    sums: Shape::new(32, 32, 192),
    activation: Activation::Mfm,
};

/// What the choice of kernels depends on.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub capability: (i32, i32),
    pub multiprocessors: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
}

pub struct Gpu {
    pub(in crate::backend) context: Arc<CudaContext>,
    pub(in crate::backend) card: Card,
    /// The newest CUDA that the driver supports, as 1000 · major + 10 · minor.
    pub(super) driver: i32,
    /// Set once it has joined the other ranks of a run.
    pub(in crate::backend) link: OnceLock<Arc<Link>>,
    name: String,
    modules: HashMap<&'static str, Arc<CudaModule>>,
}

impl Gpu {
    /// `None` if the machine has no NVIDIA driver or no card. An error if it has one that cannot be used.
    pub fn open(ordinal: usize) -> Result<Option<Self>> {
        let Some(count @ 1..) = driver::cards()? else { return Ok(None) };
        ensure!(ordinal < count, "there is no cuda:{ordinal}: the last GPU is cuda:{}", count - 1);

        let context = CudaContext::new(ordinal).with_context(|| format!("cannot open cuda:{ordinal}"))?;
        // SAFETY: each executor uses its buffers on its own one stream, and orders the branches of its graphs itself.
        unsafe { context.disable_event_tracking() };
        let attribute = |attribute| context.attribute(attribute).map(|value| value as usize);
        let name = context.name()?;
        let card = Card {
            capability: context.compute_capability()?,
            multiprocessors: attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
        };
        let (major, minor) = card.capability;
        ensure!(
            card.capability >= OLDEST_CAPABILITY,
            "{name} has compute capability {major}.{minor}, and the kernels need 7.5 or later"
        );
        let driver = driver::version()?;
        driver::check(driver, card.capability)?;
        let load = |&(module, code): &(&'static str, &[u8])| {
            let loaded = context.load_module(Ptx::from_binary(code.to_vec()));
            Ok((
                module,
                loaded.with_context(|| format!("cannot load the kernels on {name}: update the driver"))?,
            ))
        };
        let modules = MODULES.iter().map(load).collect::<Result<_>>()?;
        Ok(Some(Self { context, card, driver, link: OnceLock::new(), name, modules }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn uuid(&self) -> Option<[u8; 16]> {
        Some(bytemuck::cast(self.context.uuid().ok()?.bytes))
    }

    pub fn has_bf16(&self) -> bool {
        self.card.capability.0 >= 8
    }

    pub fn has_family(&self, family: Kernels, precision: Precision) -> bool {
        let ranked = |pass| Product { pass, shape: TYPICAL_LAYER, batch: 32 }.ranked(self.card, precision);
        [Pass::Forward, Pass::DataGradient].into_iter().flat_map(ranked).any(|(it, _)| it == family)
    }

    /// All that the result of a kernel depends on. A slice of a card has fewer multiprocessors.
    pub(super) fn model_and_build(&self) -> String {
        let build = digest((env!("CARGO_PKG_VERSION"), MODULES));
        format!("{}, {} SMs, build {build}", self.name, self.card.multiprocessors)
    }

    pub(super) fn function(&self, module: &str, kernel: &str) -> Result<CudaFunction> {
        self.modules[module].load_function(kernel).with_context(|| format!("cannot load the kernel {kernel}"))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.context.ordinal(), self.name)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
    fn no_kernel_spills_uses_local_memory_or_serializes_wgmma() {
        let log = std::fs::read_to_string(concat!(env!("OUT_DIR"), "/ptxas.log")).unwrap();
        let lines: Vec<&str> = log.lines().collect();
        assert_eq!(lines.iter().find(|line| line.contains("Performance Loss")), None);
        let reports: Vec<_> = lines.windows(2).filter(|pair| pair[1].contains("spill stores")).collect();
        assert!(reports.len() > 100, "ptxas reported on only {} kernels", reports.len());
        for report in reports {
            assert_eq!(
                report[1].trim(),
                "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads",
                "{}",
                report[0]
            );
        }
    }
}

//! What this build and this machine can do, and how to mend what they cannot.

use std::env;

use anyhow::Result;
use cudarc::driver::sys::{CUcomputemode, CUdevice_attribute};
use indicatif::HumanBytes;
use serde::Serialize;

use super::cuda::driver::{self, BUILT_WITH, GET_KERNELS};
use super::{Device, DeviceChoice, nccl_release};
use crate::dispatch;
use crate::tape::Precision;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    /// Every command works, but something is missing or slower than it could be.
    Note,
    /// Commands fail for it.
    Problem,
}

/// One line of `facekiln doctor`.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// `kernels`, `cpu`, `driver`, `cuda:N` or `nccl`.
    pub topic: String,
    pub status: Health,
    /// What was found. Unless all is well, it goes on with the mend.
    pub detail: String,
}

/// Opens each card, and loads the kernels on it. It runs none of them, which [`crate::validate`] does.
pub fn checkup() -> Vec<Finding> {
    let mut findings = vec![finding("kernels", Ok(kernels())), finding("cpu", cpu())];
    let cards = driver::cards();
    let count = cards.as_ref().map_or(0, |count| count.unwrap_or(0));
    findings.push(finding("driver", cards.and_then(driver_of)));
    findings.extend((0..count).map(|ordinal| finding(&format!("cuda:{ordinal}"), card(ordinal))));
    findings.push(finding("nccl", Ok(nccl(count))));
    findings
}

fn finding(topic: &str, found: Result<(Health, String)>) -> Finding {
    let (status, detail) = found.unwrap_or_else(|error| (Health::Problem, format!("{error:#}")));
    Finding { topic: topic.into(), status, detail }
}

fn kernels() -> (Health, String) {
    match BUILT_WITH {
        Some(release) => {
            (Health::Ok, format!("built with CUDA {release}, for compute capability 7.5 and later"))
        }
        None => (Health::Note, format!("none, so this build runs on the CPU alone: {GET_KERNELS}")),
    }
}

fn cpu() -> Result<(Health, String)> {
    dispatch::check_cap()?;
    let cpu = format!("{}, {} threads", env::consts::ARCH, rayon::current_num_threads());
    Ok(match (dispatch::vectors(), dispatch::is_capped()) {
        (Some(vectors), false) => (Health::Ok, format!("{cpu}, {vectors}")),
        (vectors, true) => {
            let vectors = vectors.unwrap_or("no vectors");
            (Health::Note, format!("{cpu}, held to {vectors}: unset {} for full speed", dispatch::CAP))
        }
        (None, false) => (
            Health::Note,
            format!(
                "{cpu}, no AVX2 with FMA, which makes it slow: give a virtual machine the host's type of CPU"
            ),
        ),
    })
}

fn driver_of(cards: Option<usize>) -> Result<(Health, String)> {
    let Some(cards) = cards else {
        let mend = "for an NVIDIA GPU, install its driver, and start a container with --gpus all";
        return Ok((Health::Note, format!("none, so everything runs on the CPU: {mend}")));
    };
    let (major, minor) = driver::release(driver::version()?);
    let supports = format!("supports CUDA {major}.{minor}");
    let mend = match env::var_os("CUDA_VISIBLE_DEVICES") {
        _ if cards > 0 => return Ok((Health::Ok, supports)),
        Some(visible) => format!("CUDA_VISIBLE_DEVICES is {visible:?}, so unset it"),
        None => "check it with nvidia-smi, and start a container with --gpus all".into(),
    };
    Ok((Health::Note, format!("{supports} and shows no GPU, so everything runs on the CPU: {mend}")))
}

fn card(ordinal: usize) -> Result<(Health, String)> {
    let device = Device::open(DeviceChoice::Cuda(ordinal))?;
    let gpu = device.gpu().expect("a GPU was asked for");
    let ((major, minor), (free, total)) = (gpu.card.capability, gpu.context.mem_get_info()?);
    let [free, total] = [free, total].map(|bytes| HumanBytes(bytes as u64));
    let families: Vec<String> = device.families().iter().map(ToString::to_string).collect();
    let precisions: Vec<String> = device.precisions().iter().map(Precision::to_string).collect();
    let card = format!(
        "{}, compute capability {major}.{minor}, {free} of {total} free; {}; kernels {}",
        gpu.name(),
        precisions.join(" and "),
        families.join(", ")
    );
    let mode = gpu.context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
    Ok(match mode == Ok(CUcomputemode::CU_COMPUTEMODE_EXCLUSIVE_PROCESS as i32) {
        false => (Health::Ok, card),
        true => (
            Health::Note,
            format!(
                "{card}. It takes one process at a time, so kernels cannot be tuned: set the compute mode to DEFAULT, \
                 or give --kernels once `facekiln validate` has passed"
            ),
        ),
    })
}

fn nccl(cards: usize) -> (Health, String) {
    match nccl_release() {
        Ok(release) => (Health::Ok, release),
        Err(_) if cards < 2 => (Health::Ok, "not found, and only several GPUs need it".into()),
        Err(error) => (Health::Note, format!("a run takes only one GPU, since {error:#}")),
    }
}

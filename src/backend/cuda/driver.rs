//! Finding NVIDIA's driver, and whether it can run this build's kernels.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError};

/// The release of CUDA that compiled the kernels, such as `13.0`. `None` in a build for the CPU alone.
pub const BUILT_WITH: Option<&str> = option_env!("FACEKILN_BUILT_WITH");

pub const GET_KERNELS: &str =
    "take the prebuilt archive, or install again with NVCC set to an nvcc of CUDA 12.2 or later";

/// What a running kernel driver leaves, on Linux and under WSL.
const DEVICE_FILES: [&str; 2] = ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"];

/// How many cards this process may use. `None` if the machine has no driver.
pub fn cards() -> Result<Option<usize>> {
    // SAFETY: this opens NVIDIA's driver library, whose initialisers have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Ok(None);
    }
    count(CudaContext::device_count(), DEVICE_FILES.iter().any(|file| Path::new(file).exists()))
}

fn count(answer: Result<i32, DriverError>, has_driver: bool) -> Result<Option<usize>> {
    match answer {
        Ok(count) => Ok(Some(count as usize)),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(Some(0)),
        // The toolkit's stub is named `libcuda.so`, which is tried before the driver's `libcuda.so.1`.
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => {
            ensure!(
                !has_driver,
                "the CUDA toolkit's stub of libcuda.so hides the driver: take its `stubs` folder out of LD_LIBRARY_PATH"
            );
            Ok(None)
        }
        Err(error) => Err(error).context(
            "the NVIDIA driver does not start: check it with nvidia-smi, and reboot if it was just updated",
        ),
    }
}

/// The newest CUDA that the driver supports, as 1000 · major + 10 · minor. [`cards`] has to have found a driver.
pub fn version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the driver writes one int through the pointer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

pub fn release(version: i32) -> (i32, i32) {
    (version / 1000, version % 1000 / 10)
}

/// Fails, naming the mend, unless a driver of this version can load the kernels on such a card.
pub fn check(version: i32, capability: (i32, i32)) -> Result<()> {
    let built_with = BUILT_WITH.with_context(|| format!("this build has no GPU kernels: {GET_KERNELS}"))?;
    let (major, minor) = built_with.split_once('.').context("a release has two numbers")?;
    check_releases(release(version), (major.parse()?, minor.parse()?), capability)
}

/// Machine code runs on any driver of its major release. A card newer than Hopper compiles the PTX, which takes
/// a driver that knows its minor release too.
fn check_releases(driver: (i32, i32), built_with: (i32, i32), capability: (i32, i32)) -> Result<()> {
    let needed = if capability > (9, 0) { built_with } else { (built_with.0, 0) };
    let [has, needs] = [driver, needed].map(|(major, minor)| format!("{major}.{minor}"));
    let update = if needed <= (13, 0) { "update it to 580 or later" } else { "update it" };
    let build = match driver.0 {
        ..12 => String::new(),
        _ if capability > (9, 0) => format!(", or build again with NVCC set to an nvcc of CUDA {has}"),
        major => format!(", or build again with NVCC set to an nvcc of CUDA {major}"),
    };
    ensure!(
        driver >= needed,
        "the driver supports CUDA {has}, and the kernels need CUDA {needs}: {update}{build}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_is_refused_with_the_mend() {
        let message = check_releases(release(12_040), (13, 0), (8, 6)).unwrap_err().to_string();
        assert!(["CUDA 12.4", "580", "NVCC"].iter().all(|phrase| message.contains(phrase)), "{message}");
        assert!(check_releases((12, 0), (12, 9), (9, 0)).is_ok());
        assert!(check_releases((13, 0), (12, 9), (12, 0)).is_ok());
        let message = check_releases((12, 8), (12, 9), (12, 0)).unwrap_err().to_string();
        assert!(message.contains("need CUDA 12.9") && message.ends_with("nvcc of CUDA 12.8"), "{message}");
    }

    #[test]
    fn a_stub_counts_as_no_driver_only_where_there_is_none() {
        let stub = Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY));
        assert_eq!(count(stub, false).unwrap(), None);
        assert!(count(stub, true).unwrap_err().to_string().contains("LD_LIBRARY_PATH"));
        assert_eq!(count(Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)), true).unwrap(), Some(0));
    }
}

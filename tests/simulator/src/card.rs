//! The cards that can be simulated, and their limits.

use crate::error::{Result, Status};

/// Shared memory that a block may use without opting in to more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
pub const MAX_BLOCK_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_CLUSTER_BLOCKS: usize = 8;
/// The registers of a multiprocessor, and the most that a block can have.
pub const REGISTERS: u32 = 65536;
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

#[derive(Clone, Copy)]
pub struct Card {
    /// Compute capability, as in `sm_86`.
    pub arch: u32,
    pub model: &'static str,
    pub multiprocessors: u32,
    pub multiprocessor_threads: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
}

/// The machine's number for each card that a process can see.
pub fn visible_cards() -> Result<Vec<usize>> {
    let Ok(count) = std::env::var("FACEKILN_SIM_CARDS") else { return Ok(vec![0]) };
    let no_number = |_| Status::NoDevice.because(format!("FACEKILN_SIM_CARDS is {count:?}, not a number"));
    let count = count.parse().map_err(no_number)?;
    let Ok(listed) = std::env::var("CUDA_VISIBLE_DEVICES") else { return Ok((0..count).collect()) };
    Ok(listed.split(',').map_while(|card| card.parse().ok().filter(|&card| card < count)).collect())
}

impl Card {
    pub fn from_environment() -> Result<Self> {
        let arch = std::env::var_os("FACEKILN_SIM_ARCH").unwrap_or("90".into());
        let (arch, model, multiprocessors, multiprocessor_threads, shared_kb, memory_gb) = match arch.to_str()
        {
            Some("75") => (75, "T4", 40, 1024, 64, 16),
            Some("80") => (80, "A100", 108, 2048, 163, 40),
            Some("86") => (86, "RTX 3060", 28, 1536, 99, 12),
            Some("90") => (90, "H100", 132, 2048, 227, 80),
            Some("120") => (120, "RTX 5090", 170, 1536, 99, 32),
            _ => {
                let message = format!("FACEKILN_SIM_ARCH is {arch:?}, not 75, 80, 86, 90 or 120");
                return Err(Status::NoDevice.because(message));
            }
        };
        let (shared_bytes, memory_bytes) = (shared_kb << 10, memory_gb << 30);
        Ok(Self { arch, model, multiprocessors, multiprocessor_threads, shared_bytes, memory_bytes })
    }

    /// The value of a `CUdevice_attribute`.
    pub fn attribute(&self, attribute: u32) -> Option<u32> {
        let reserved_shared = if self.arch >= 80 { 1024 } else { 0 };
        Some(match attribute {
            1 => MAX_BLOCK_THREADS,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => DEFAULT_SHARED_BYTES as u32,
            10 => 32, // warp size
            12 | 82 => REGISTERS,
            16 => self.multiprocessors,
            20 => 0, // compute mode
            39 => self.multiprocessor_threads,
            75 => self.arch / 10,
            76 => self.arch % 10,
            81 => self.shared_bytes as u32 + reserved_shared, // of a multiprocessor
            97 => self.shared_bytes as u32,
            111 => reserved_shared,
            115 => 1,                              // memory pools
            120 | 127 => (self.arch >= 90).into(), // clusters, tensor maps
            _ => return None,
        })
    }
}

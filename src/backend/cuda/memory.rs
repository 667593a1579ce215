//! Allocations on a card, and the stream that orders all that is done to them.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DriverError, result};
use indicatif::HumanBytes;

use super::Gpu;
use super::upload::Uploader;
use crate::tape::{Allocation, Place};

pub struct Memory {
    pub stream: Arc<CudaStream>,
    /// Made when it is first needed, and dropped before the allocations that it writes to.
    uploader: Option<Uploader>,
    allocations: Vec<CudaSlice<u8>>,
}

impl Memory {
    pub fn new(gpu: &Gpu, stream: &Arc<CudaStream>, wanted: &[Allocation]) -> Result<Self> {
        let needed: usize = wanted.iter().map(|allocation| allocation.bytes).sum();
        let (free, _) = gpu.context.mem_get_info()?;
        let one = |allocation: &Allocation| {
            // The driver refuses to allocate nothing.
            let bytes = allocation.bytes.max(1);
            // SAFETY: any bytes are valid, and the plan writes each one of such an allocation before reading it.
            if allocation.zeroed { stream.alloc_zeros(bytes) } else { unsafe { stream.alloc(bytes) } }
        };
        let allocations = wanted.iter().map(one).collect::<Result<_, _>>().map_err(|error| match error {
            DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => anyhow!(
                "too little device memory: the job needs {}, and {gpu} has {} free: use a smaller --batch-size or --input",
                HumanBytes(needed as u64),
                HumanBytes(free as u64)
            ),
            other => other.into(),
        })?;
        Ok(Self { stream: Arc::clone(stream), uploader: None, allocations })
    }

    pub fn bytes(&self) -> usize {
        self.allocations.iter().map(CudaSlice::len).sum()
    }

    pub fn address(&self, place: Place) -> u64 {
        self.allocations[place.allocation].device_ptr(&self.stream).0 + place.offset as u64
    }

    pub fn write(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        let mut target =
            self.allocations[place.allocation].slice_mut(place.offset..place.offset + bytes.len());
        Ok(self.stream.memcpy_htod(bytes, &mut target)?)
    }

    /// Writes beside the queued work, which must not use the place.
    pub fn send(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        let target = self.allocations[place.allocation].slice(place.offset..place.offset + bytes.len());
        let uploader = match &mut self.uploader {
            Some(uploader) if uploader.capacity() >= bytes.len() => uploader,
            other => other
                .insert(Uploader::new(&self.stream, bytes.len()).context("cannot pin memory for the GPU")?),
        };
        // SAFETY: slicing showed that the bytes lie in an allocation, which outlives the uploader's work. The queued
        // work leaves the place alone, and any bytes are valid there.
        unsafe { uploader.send(bytes, target.device_ptr(&self.stream).0, &self.stream) }
    }

    /// Waits for everything before it.
    pub fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()> {
        let source = self.allocations[place.allocation].slice(place.offset..place.offset + bytes.len());
        self.stream
            .memcpy_dtoh(&source, bytes)
            .and_then(|()| self.stream.synchronize())
            .context("the GPU failed")
    }

    pub fn fill(&self, place: Place, bytes: usize, value: u8) -> Result<()> {
        let target = self.allocations[place.allocation].slice(place.offset..place.offset + bytes);
        self.stream.context().bind_to_thread()?;
        // SAFETY: slicing showed that the bytes lie in an allocation, and the stream orders the write.
        Ok(unsafe {
            result::memset_d8_async(target.device_ptr(&self.stream).0, value, bytes, self.stream.cu_stream())
        }?)
    }
}

impl Drop for Memory {
    /// The pool gives freed memory back to the card only at the next synchronisation.
    fn drop(&mut self) {
        self.uploader = None;
        self.allocations.clear();
        self.stream.context().record_err(self.stream.synchronize());
    }
}

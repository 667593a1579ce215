//! Copying to the card through pinned memory, beside the work that is running there.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaStream, PinnedHostSlice, result};

pub struct Uploader {
    stream: Arc<CudaStream>,
    pinned: PinnedHostSlice<u8>,
}

impl Uploader {
    /// It waits for `work`, on which the targets may still be being allocated and zeroed.
    pub fn new(work: &CudaStream, bytes: usize) -> Result<Self> {
        work.synchronize()?;
        // SAFETY: any bytes are valid, and only those that `send` has written are read.
        let pinned = unsafe { work.context().alloc_pinned(bytes) }?;
        Ok(Self { stream: work.context().new_stream()?, pinned })
    }

    pub fn capacity(&self) -> usize {
        self.pinned.len()
    }

    /// Starts the copy at once, and has what is queued on `work` from now on wait for it.
    ///
    /// # Safety
    /// `target` has room for the bytes, stays allocated until `work` has drained, and is used by nothing that is
    /// queued now.
    pub unsafe fn send(&mut self, bytes: &[u8], target: u64, work: &CudaStream) -> Result<()> {
        // The copy before this one may still be reading the pinned memory.
        self.stream.synchronize()?;
        let pinned = &mut self.pinned.as_mut_slice()?[..bytes.len()];
        pinned.copy_from_slice(bytes);
        // SAFETY: the caller vouches for the target. The source is not touched again before the stream has drained.
        unsafe { result::memcpy_htod_async(target, pinned, self.stream.cu_stream()) }?;
        Ok(work.wait(&self.stream.record_event(None)?)?)
    }
}

impl Drop for Uploader {
    fn drop(&mut self) {
        self.stream.context().record_err(self.stream.synchronize());
    }
}

//! A GPU's connection to those of the other ranks.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError, RwLock};
use std::{mem, ptr};

use anyhow::{Context, Result};
use cudarc::driver::CudaStream;
use cudarc::nccl::sys::ncclDataType_t::{ncclFloat32, ncclUint8, ncclUint32};
use cudarc::nccl::sys::ncclRedOp_t::{ncclMax, ncclSum};
use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclUniqueId};

use super::Gpu;
use super::memory::Memory;
use super::nccl::{Code, Nccl};
use crate::tape::instruction::Exchange;
use crate::tape::{Allocation, Place, Rank};

/// The host's messages cross in pieces of at most this size.
const STAGE_BYTES: usize = 16 << 20;
const STAGE: Place = Place { allocation: 0, offset: 0 };

struct Communicator(ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator, and one ask for its errors while another works with it.
unsafe impl Send for Communicator {}
// SAFETY: as above. The stage's lock keeps the host's collectives apart.
unsafe impl Sync for Communicator {}

/// Dropping it frees nothing of NCCL's, since that would wait for ranks that may be gone.
pub struct Link {
    pub rank: Rank,
    nccl: &'static Nccl,
    /// `None` once it is closed.
    communicator: RwLock<Option<Communicator>>,
    stage: Mutex<Memory>,
    messages: AtomicU64,
}

impl Link {
    /// What one rank makes, and all need to find each other.
    pub fn invitation() -> Result<Vec<u8>> {
        let (nccl, mut id) = (Nccl::get()?, ncclUniqueId { internal: [0; _] });
        // SAFETY: it fills the struct.
        nccl.outcome(unsafe { (nccl.unique_id)(&mut id) })?;
        Ok(bytemuck::bytes_of(&id.internal).into())
    }

    /// Waits for all ranks.
    pub fn new(gpu: &Gpu, rank: Rank, invitation: &[u8]) -> Result<Self> {
        let internal = bytemuck::try_pod_read_unaligned(invitation).ok().context("NCCL's id is damaged")?;
        let allocation = Allocation { bytes: STAGE_BYTES, zeroed: true };
        let stage = Memory::new(gpu, &gpu.context.new_stream()?, &[allocation])?;
        let (nccl, mut raw) = (Nccl::get()?, ptr::null_mut());
        gpu.context.bind_to_thread()?;
        // SAFETY: it writes one handle, for the device whose context is current.
        let code =
            unsafe { (nccl.join)(&mut raw, rank.count as i32, ncclUniqueId { internal }, rank.index as i32) };
        nccl.outcome(code).with_context(|| format!("{gpu} cannot join the other ranks"))?;
        let communicator = RwLock::new(Some(Communicator(raw)));
        Ok(Self { rank, nccl, communicator, stage: stage.into(), messages: 0.into() })
    }

    fn call(&self, function: impl FnOnce(ncclComm_t) -> Code) -> Result<()> {
        let communicator = self.communicator.read().unwrap_or_else(PoisonError::into_inner);
        self.nccl.outcome(function(communicator.as_ref().context("the ranks have parted")?.0))
    }

    fn queue(
        &self,
        stream: &CudaStream,
        function: impl FnOnce(ncclComm_t, cudaStream_t) -> Code,
    ) -> Result<()> {
        stream.context().bind_to_thread()?;
        self.call(|communicator| function(communicator, stream.cu_stream().cast()))
    }

    /// # Safety
    /// The exchange's buffer has to lie at `address` for as long as the work can run.
    pub unsafe fn exchange(&self, stream: &CudaStream, exchange: Exchange, address: u64) -> Result<()> {
        let (place, bytes) = (address as *mut c_void, exchange.buffer().bytes());
        let (kind, operation) = match exchange {
            Exchange::Sum(_) => (ncclFloat32, ncclSum),
            Exchange::Largest(_) => (ncclUint32, ncclMax),
            Exchange::Gather(_) => {
                // SAFETY: the conditions are the same.
                return unsafe { self.gather_at(stream, address, bytes / self.rank.count) };
            }
        };
        // SAFETY: the caller vouches for the bytes.
        self.queue(stream, |to, on| unsafe {
            (self.nccl.all_reduce)(place, place, bytes / 4, kind, operation, to, on)
        })
    }

    /// # Safety
    /// So many bytes for each rank have to lie at `address` for as long as the work can run.
    unsafe fn gather_at(&self, stream: &CudaStream, address: u64, each: usize) -> Result<()> {
        let [own, all] = [self.rank.index * each, 0].map(|offset| (address + offset as u64) as *mut c_void);
        // SAFETY: the caller vouches for the bytes.
        self.queue(stream, |to, on| unsafe { (self.nccl.all_gather)(own, all, each, ncclUint8, to, on) })
    }

    /// Each rank's bytes, of which all have to give as many.
    pub fn gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut stage = self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        let mut all = vec![Vec::new(); self.rank.count];
        for piece in own.chunks(STAGE_BYTES / self.rank.count) {
            stage.write(Place { offset: self.rank.index * piece.len(), ..STAGE }, piece)?;
            // SAFETY: the stage has room for a piece of each rank, and the read waits for the work.
            unsafe { self.gather_at(&stage.stream, stage.address(STAGE), piece.len()) }?;
            let mut pieces = vec![0; self.rank.count * piece.len()];
            stage.read(STAGE, &mut pieces)?;
            all.iter_mut().zip(pieces.chunks(piece.len())).for_each(|(all, piece)| all.extend(piece));
        }
        self.messages.fetch_add(1, Ordering::Relaxed);
        Ok(all)
    }

    /// Overwrites the bytes with rank 0's, which has to give as many.
    pub fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        let mut stage = self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        let place = stage.address(STAGE) as *mut c_void;
        for piece in bytes.chunks_mut(STAGE_BYTES) {
            if self.rank.leads() {
                stage.write(STAGE, piece)?;
            }
            // SAFETY: the stage has room for the piece, and the read waits for the work.
            self.queue(&stage.stream, |to, on| unsafe {
                (self.nccl.broadcast)(place, place, piece.len(), ncclUint8, 0, to, on)
            })?;
            stage.read(STAGE, piece)?;
        }
        Ok(())
    }

    /// A count that rises only while all ranks live. Fails once NCCL has met an error of its own.
    pub fn progress(&self) -> Result<u64> {
        let mut error = 0;
        // SAFETY: it writes one code.
        self.call(|communicator| unsafe { (self.nccl.async_error)(communicator, &mut error) })?;
        self.nccl.outcome(error).map(|()| self.messages.load(Ordering::Relaxed))
    }

    /// It waits for every graph with a collective to be dropped, and may wait for the other ranks to close.
    pub fn close(&self) -> Result<()> {
        // NCCL restores the thread's device afterwards, which on a new thread would open the first GPU.
        self.stage.lock().unwrap_or_else(PoisonError::into_inner).stream.context().bind_to_thread()?;
        let taken = mem::take(&mut *self.communicator.write().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: the handle is live, and nothing else has it now.
        taken.map_or(Ok(()), |communicator| self.nccl.outcome(unsafe { (self.nccl.destroy)(communicator.0) }))
    }
}

//! The ranks of a run, as the host sees them. Every rank has to make the same calls in the same order.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;

use super::cuda::{Gpu, Link, driver};
use super::{Device, Session};
use crate::tape::instruction::Instruction;
use crate::tape::{Rank, Share};

/// The elements of a buffer that the host holds at once.
const PIECE: usize = 1 << 22;

/// The default is a process on its own, to which each call gives back what it was given.
#[derive(Clone, Default)]
pub struct Team(Option<Arc<Link>>);

impl Device {
    /// Connects this GPU to the others over NCCL, and waits for them. One rank makes the [`Team::invitation`].
    pub fn join(&self, rank: Rank, invitation: &[u8]) -> Result<Team> {
        let gpu = self.gpu().context("only GPUs can train together")?;
        ensure!(gpu.link.get().is_none(), "{gpu} has already joined a run");
        _ = gpu.link.set(Link::new(gpu, rank, invitation)?.into());
        Ok(self.team())
    }

    /// How many GPUs this process can see.
    pub fn gpu_count() -> Result<usize> {
        Ok(driver::cards()?.unwrap_or(0))
    }

    /// The ranks that it has joined, if any.
    pub fn team(&self) -> Team {
        Team(self.gpu().and_then(|gpu| gpu.link.get().cloned()))
    }
}

impl Session {
    /// Replaces all that outlasts a step with rank 0's.
    pub fn follow_first_rank(&mut self) -> Result<()> {
        let Some(link) = self.team().0.clone().filter(|link| link.rank.count > 1) else { return Ok(()) };
        self.remembered_rate = self.team().gather(&[self.remembered_rate])?[0];
        let plan = Arc::clone(&self.plan);
        let updates = plan.instructions().iter().filter(|it| matches!(it, Instruction::Update(_)));
        let trained = updates.flat_map(Instruction::buffers).filter(|&buffer| buffer != plan.gradients);
        let centres = plan.distances.into_iter().flat_map(|it| [it.centres, it.moved]);
        for buffer in trained.chain(centres).chain([plan.statistics, plan.feed.state]) {
            for start in (0..buffer.len).step_by(PIECE) {
                let piece = buffer.slice(start..buffer.len.min(start + PIECE));
                let mut bytes = self.read::<u8>(piece)?;
                link.broadcast(&mut bytes)?;
                self.write(piece, &bytes)?;
            }
        }
        Ok(())
    }
}

impl Team {
    /// Those that share a job's steps.
    pub(super) fn sharing(gpu: Option<&Gpu>, share: Share) -> Self {
        Self(share.rank.and(gpu).and_then(|gpu| gpu.link.get().cloned()))
    }

    /// NCCL's id for a new run. Its maker has to live until all ranks have joined.
    pub fn invitation() -> Result<Vec<u8>> {
        Link::invitation()
    }

    pub fn rank(&self) -> Rank {
        self.0.as_ref().map_or(Rank::ONLY, |link| link.rank)
    }

    /// This rank's share of a step of so many batches.
    pub fn share(&self, batches: usize) -> Share {
        Share { batches, rank: self.0.as_ref().map(|link| link.rank) }
    }

    /// The values of all ranks in their order. Each has to give as many.
    pub fn gather<T: Pod>(&self, own: &[T]) -> Result<Vec<T>> {
        let Some(link) = &self.0 else { return Ok(own.into()) };
        Ok(bytemuck::pod_collect_to_vec(&link.gather(bytemuck::cast_slice(own))?.concat()))
    }

    /// The values of all ranks in their order, however many each gives.
    pub fn concatenate<T: Pod>(&self, mut own: Vec<T>) -> Result<Vec<T>> {
        let Some(link) = &self.0 else { return Ok(own) };
        let lengths = self.gather(&[own.len()])?;
        own.resize(lengths.iter().copied().fold(0, usize::max), T::zeroed());
        let all = link.gather(bytemuck::cast_slice(&own))?.into_iter().zip(lengths);
        Ok(all
            .flat_map(|(bytes, length)| {
                bytemuck::pod_collect_to_vec::<u8, T>(&bytes[..length * size_of::<T>()])
            })
            .collect())
    }

    /// The least of the ranks' numbers.
    pub fn least(&self, own: usize) -> Result<usize> {
        Ok(self.gather(&[own])?.into_iter().fold(own, usize::min))
    }

    /// Whether it holds on any rank.
    pub fn any(&self, holds: bool) -> Result<bool> {
        Ok(self.least((!holds).into())? == 0)
    }

    /// The bytes that `make` returns on rank 0, which alone calls it.
    pub fn broadcast(&self, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let mut bytes = if self.rank().leads() { make()? } else { Vec::new() };
        if let Some(link) = &self.0 {
            bytes.resize(self.gather(&[bytes.len()])?[0], 0);
            link.broadcast(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// For a thread that watches over the run: a count that rises only while all ranks live, or NCCL's error.
    pub fn progress(&self) -> Result<u64> {
        self.0.as_ref().map_or(Ok(0), |link| link.progress())
    }

    /// Ends a run in which all went well. It waits until each session is dropped, and for the other ranks.
    pub fn close(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |link| link.close())
    }
}

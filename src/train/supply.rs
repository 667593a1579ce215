//! Getting samples, and a streamed set's images, to the device in time.

use std::sync::Arc;

use anyhow::{Context, Result};

use crate::backend::Session;
use crate::data::{Chunk, Chunks, Loader};
use crate::tape::{FEED_SLOTS, Sample, Shape};

/// A chunk is long enough that the device seldom waits for the host, and short enough that a run starts at once.
const CHUNK_BYTES: usize = 32 << 20;
const CHUNK_IMAGES: usize = 2048;

/// A streamed set's way to the device. The job's images are two chunks: one is read while the other is filled.
#[derive(Clone)]
pub(super) struct Conveyor {
    pub loader: Arc<Loader>,
    /// The images in a chunk: whole steps.
    chunk: usize,
}

impl Conveyor {
    /// `per_step` counts the samples that this process takes in a step.
    pub fn new(loader: Loader, stored: Shape, per_step: usize) -> Self {
        let steps = (CHUNK_BYTES / stored.elements()).min(CHUNK_IMAGES) / per_step;
        Self { loader: Arc::new(loader), chunk: steps.clamp(1, FEED_SLOTS) * per_step }
    }

    pub fn images_on_device(&self) -> usize {
        2 * self.chunk
    }
}

/// A list of samples, which is handed out in order. A session has only one at a time.
pub(super) struct Supply {
    /// Those whose images are on the device, as the dataset names them.
    samples: Vec<Sample>,
    taken: usize,
    stream: Option<Stream>,
}

struct Stream {
    chunks: Chunks,
    chunk: usize,
    /// Where the images of the supply's samples start on the device.
    first: usize,
    /// The samples of the chunk that is on its way to the other half.
    coming: Option<Vec<Sample>>,
}

/// The same samples, twice.
pub(super) struct Taken<'a> {
    /// As the session has to get them.
    pub placed: Vec<Sample>,
    /// As the dataset names them. A damaged image has given way to another.
    pub named: &'a [Sample],
}

impl Supply {
    pub fn new(samples: Vec<Sample>, conveyor: Option<&Conveyor>) -> Result<Self> {
        let Some(&Conveyor { ref loader, chunk }) = conveyor else {
            return Ok(Self { samples, taken: 0, stream: None });
        };
        let stream = Stream { chunks: loader.start(samples, chunk)?, chunk, first: 0, coming: None };
        Ok(Self { samples: Vec::new(), taken: 0, stream: Some(stream) })
    }

    /// Waits for the next samples, of which one has to be left: at most `most`, and none past the end of a chunk.
    pub fn take(&mut self, session: &mut Session, most: usize) -> Result<Taken<'_>> {
        if let Some(stream) = self.stream.as_mut().filter(|_| self.taken == self.samples.len()) {
            if stream.coming.is_none() {
                let chunk =
                    stream.chunks.wait()?.context("the threads that decode the images have stopped")?;
                stream.send(session, chunk)?;
            }
            (self.samples, self.taken) = (stream.coming.take().unwrap_or_default(), 0);
            stream.first = stream.chunk - stream.first;
        }
        let start = self.taken;
        self.taken = self.samples.len().min(start.saturating_add(most));
        let named = &self.samples[start..self.taken];
        let mut placed = named.to_vec();
        if let Some(Stream { first, .. }) = self.stream {
            placed.iter_mut().zip(first + start..).for_each(|(sample, place)| sample.image = place as u32);
        }
        Ok(Taken { placed, named })
    }

    /// Sends the next chunk if it is decoded. The copy runs beside the steps that were just launched.
    pub fn send_ahead(&mut self, session: &mut Session) -> Result<()> {
        let Some(stream) = self.stream.as_mut().filter(|stream| stream.coming.is_none()) else {
            return Ok(());
        };
        stream.chunks.poll()?.map_or(Ok(()), |chunk| stream.send(session, chunk))
    }
}

impl Stream {
    fn send(&mut self, session: &mut Session, mut chunk: Chunk) -> Result<()> {
        session.send_images(self.chunk - self.first, &chunk.pixels)?;
        self.coming = Some(std::mem::take(&mut chunk.samples));
        self.chunks.give_back(chunk);
        Ok(())
    }
}

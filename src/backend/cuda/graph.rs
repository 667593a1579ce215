//! Capturing work as a graph, and timing it with events.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cudarc::driver::sys::{
    self, CUevent_flags, CUevent_record_flags, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode,
};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream, DriverError};

/// The graph of what `work` queues on the stream, and on those that it forks from it and joins again.
pub fn capture<E: Into<anyhow::Error>>(
    stream: &Arc<CudaStream>,
    work: impl FnOnce() -> Result<(), E>,
) -> Result<CudaGraph> {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let launched = work();
    // The capture has to end even if a launch failed, or the stream stays unusable.
    let graph = stream.end_capture(CUgraphInstantiate_flags(0));
    launched.map_err(Into::into).context("the driver refused a kernel launch")?;
    let graph = graph?.context("the driver captured no graph")?;
    graph.upload()?;
    Ok(graph)
}

/// The error of timing work on a device that has no clock, such as the simulator.
#[derive(Debug)]
pub struct Untimed;

impl fmt::Display for Untimed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("timing is not supported on this device")
    }
}

impl std::error::Error for Untimed {}

/// An event before the first lap, and one after each.
pub struct Stopwatch {
    stream: Arc<CudaStream>,
    events: Vec<CudaEvent>,
}

impl Stopwatch {
    /// The device's time for the work that `lap` queues on the stream, for each of so many laps.
    pub fn time(
        stream: &Arc<CudaStream>,
        laps: usize,
        mut lap: impl FnMut(usize) -> Result<()>,
    ) -> Result<Vec<Duration>> {
        let watch = Self::new(stream, laps)?;
        watch.events[0].record(stream)?;
        for (index, end) in watch.events[1..].iter().enumerate() {
            lap(index)?;
            end.record(stream)?;
        }
        watch.laps()
    }

    /// It does on every card, and not on the simulator.
    pub fn works(stream: &Arc<CudaStream>) -> Result<bool> {
        match Self::time(stream, 1, |_| Ok(())) {
            Err(error) if error.is::<Untimed>() => Ok(false),
            timed => timed.map(|_| true),
        }
    }

    fn new(stream: &Arc<CudaStream>, laps: usize) -> Result<Self> {
        let new_event = |_| stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        Ok(Self { stream: Arc::clone(stream), events: (0..=laps).map(new_event).collect::<Result<_, _>>()? })
    }

    fn laps(&self) -> Result<Vec<Duration>> {
        self.stream.synchronize().context("the GPU failed")?;
        let between = |pair: &[CudaEvent]| match pair[0].elapsed_ms(&pair[1]) {
            Ok(milliseconds) => Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1000.0)),
            Err(DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED)) => Err(Untimed.into()),
            Err(error) => Err(error).context("the GPU failed"),
        };
        self.events.windows(2).map(between).collect()
    }
}

/// A graph that holds the events between its laps as nodes, so that the host's launches are not timed.
pub struct TimedGraph {
    // Dropped before the events that it records.
    graph: CudaGraph,
    watch: Stopwatch,
}

impl TimedGraph {
    pub fn capture(
        stream: &Arc<CudaStream>,
        laps: usize,
        lap: impl Fn(usize) -> Result<(), DriverError>,
    ) -> Result<Self> {
        let watch = Stopwatch::new(stream, laps)?;
        // Without this flag a captured event only orders streams, and takes no time stamp.
        let as_node = CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        let record = |event: &CudaEvent| {
            // SAFETY: both handles are alive, and belong to the context that the capture made current.
            unsafe { sys::cuEventRecordWithFlags(event.cu_event(), stream.cu_stream(), as_node) }.result()
        };
        let graph = capture(stream, || {
            record(&watch.events[0])?;
            (0..laps).try_for_each(|index| lap(index).and_then(|()| record(&watch.events[index + 1])))
        })?;
        Ok(Self { graph, watch })
    }

    pub fn run(&self) -> Result<Vec<Duration>> {
        self.graph.launch().context("the GPU failed")?;
        self.watch.laps()
    }
}

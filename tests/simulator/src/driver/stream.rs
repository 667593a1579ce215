//! Streams, events, and the capture and replay of graphs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::collective::Collective;
use super::graph::{Node, schedule};
use super::{Context, Handle, Out, find, put, remove, report, with_context};
use crate::error::{Result, Status, ensure, fail};
use crate::machine::launch::Launch;

const GLOBAL_MODE: u32 = 0;
const THREAD_LOCAL_MODE: u32 = 1;

pub(super) enum Work {
    Launch(Launch),
    Fill { address: u64, value: u8, bytes: usize },
    Copy { to: u64, from: u64, bytes: usize },
    Collective(Collective),
}

pub(super) struct Capture {
    origin: Handle,
    thread: ThreadId,
    mode: u32,
    invalidated: bool,
    nodes: Vec<Node>,
}

impl Capture {
    /// Whether the capture's mode forbids this thread the calls that may synchronise.
    pub(super) fn binds_this_thread(&self) -> bool {
        self.mode == GLOBAL_MODE || (self.mode == THREAD_LOCAL_MODE && self.thread == thread::current().id())
    }
}

/// Where a stream or an event stands in a capture.
#[derive(Clone)]
struct Position {
    capture: Handle,
    /// The nodes that come before it.
    after: BTreeSet<usize>,
}

#[derive(Default)]
pub(super) struct Streams {
    streams: HashMap<Handle, Option<Position>>,
    events: HashMap<Handle, Option<Position>>,
    captures: HashMap<Handle, Capture>,
    /// Graphs, and their executable forms.
    graphs: HashMap<Handle, Arc<Vec<Work>>>,
}

impl Streams {
    pub(super) fn new() -> Self {
        // The null stream, and its names `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
        Self { streams: (0..3).map(|handle| (handle, None)).collect(), ..Self::default() }
    }

    /// Fails, and invalidates them, if any captures under way pass the test.
    pub(super) fn forbid_captures(&mut self, call: &str, test: impl Fn(&Capture) -> bool) -> Result {
        let broken = self
            .captures
            .values_mut()
            .filter(|capture| test(capture))
            .map(|capture| capture.invalidated = true);
        ensure!(broken.count() == 0, CaptureUnsupported, "{call} is not allowed during graph capture");
        Ok(())
    }

    pub(super) fn forbid_capture_of(&mut self, call: &str, stream: Handle) -> Result {
        let Some(position) = find(&mut self.streams, stream)? else { return Ok(()) };
        let origin = self.captures[&position.capture].origin;
        self.forbid_captures(call, |capture| capture.origin == origin)
    }

    pub(super) fn is_capturing(&mut self, stream: Handle) -> Result<bool> {
        Ok(find(&mut self.streams, stream)?.is_some())
    }

    fn invalidate(&mut self, capture: Handle, status: Status, message: &str) -> Result {
        self.captures.entry(capture).and_modify(|capture| capture.invalidated = true);
        Err(status.because(message))
    }

    fn wait(&mut self, stream: Handle, event: Handle) -> Result {
        let (event, stream) = (find(&mut self.events, event)?.clone(), find(&mut self.streams, stream)?);
        match (stream.as_mut(), event) {
            (None, None) => {}
            (_, Some(event)) if !self.captures.contains_key(&event.capture) => {
                fail!(InvalidValue, "a wait for an event of a capture that has ended")
            }
            (None, event) => *stream = event,
            (Some(own), Some(event)) if own.capture == event.capture => own.after.extend(event.after),
            (Some(&mut Position { capture, .. }), event) => {
                let status = if event.is_some() { Status::CaptureMerge } else { Status::CaptureIsolation };
                return self.invalidate(
                    capture,
                    status,
                    "a captured stream waits for an event from outside its capture",
                );
            }
        }
        Ok(())
    }

    fn end_capture(&mut self, stream: Handle) -> Result<Vec<Node>> {
        let Some(end) = find(&mut self.streams, stream)?.clone() else {
            fail!(IllegalState, "the stream is not capturing")
        };
        ensure!(
            self.captures[&end.capture].origin == stream,
            CaptureUnmatched,
            "the capture began on another stream"
        );
        for position in self.streams.values_mut() {
            position.take_if(|position| position.capture == end.capture);
        }
        let capture = self.captures.remove(&end.capture).expect("a capturing stream has a capture");
        ensure!(!capture.invalidated, CaptureInvalidated, "an illegal call invalidated the capture");
        ensure!(
            end.after.len() == capture.nodes.len(),
            CaptureUnjoined,
            "the capture ends with a forked stream not joined"
        );
        Ok(capture.nodes)
    }
}

impl Context {
    /// Runs the work, or records it if the stream is being captured.
    pub(super) fn submit(&mut self, stream: Handle, work: Work) -> Result {
        let Some(position) = find(&mut self.streams.streams, stream)? else { return self.run(&work) };
        let capture = find(&mut self.streams.captures, position.capture)?;
        ensure!(!capture.invalidated, CaptureInvalidated, "");
        capture.nodes.push(Node {
            work,
            after: position.after.clone(),
            is_on_branch: stream != capture.origin,
        });
        position.after.insert(capture.nodes.len() - 1);
        Ok(())
    }

    fn run(&mut self, work: &Work) -> Result {
        let outcome = match *work {
            _ if self.fault.is_some() => Ok(()),
            Work::Fill { bytes: 0, .. } | Work::Copy { bytes: 0, .. } => Ok(()),
            Work::Fill { address, value, bytes } => {
                self.memory.write(address, std::iter::repeat_n(value, bytes))
            }
            Work::Copy { to, from, bytes } => self.memory.copy(to, from, bytes),
            Work::Launch(ref launch) if self.settings.hangs(&launch.kernel.name) => loop {
                thread::park();
            },
            Work::Launch(ref launch) => {
                self.note_fault(launch.run(&self.memory, self.settings.counts_file.as_deref()))
            }
            Work::Collective(ref collective) => self.note_fault(collective.run(&self.memory)),
        };
        outcome.map_err(|error| Status::InvalidValue.because(error.message))
    }

    /// As on hardware, the launch succeeds and every later call reports the fault.
    fn note_fault(&mut self, outcome: Result) -> Result {
        self.fault = Some(report(outcome)).filter(|&status| status != Status::Success);
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<Handle>, _flags: u32) -> Status {
    with_context(|context| {
        let new = context.new_handle();
        context.streams.streams.insert(new, None);
        put(stream, new)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    with_context(|context| {
        context.streams.forbid_capture_of("cuStreamDestroy", stream)?;
        remove(&mut context.streams.streams, stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    with_context(|context| context.streams.forbid_capture_of("cuStreamSynchronize", stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    with_context(|context| context.streams.wait(stream, event))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<Handle>, _flags: u32) -> Status {
    with_context(|context| {
        let new = context.new_handle();
        context.streams.events.insert(new, None);
        put(event, new)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    with_context(|context| remove(&mut context.streams.events, event))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    with_context(|Context { streams, .. }| {
        *find(&mut streams.events, event)? = find(&mut streams.streams, stream)?.clone();
        Ok(())
    })
}

/// An external event is recorded by the graph's launch, so it is no captured event and the host may wait for it.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) -> Status {
    const EXTERNAL_FLAG: u32 = 1;
    if flags == 0 {
        return cuEventRecord(event, stream);
    }
    with_context(|Context { streams, .. }| {
        ensure!(flags == EXTERNAL_FLAG, InvalidValue, "unknown event flags {flags:#x}");
        let is_capturing = find(&mut streams.streams, stream)?.is_some();
        ensure!(is_capturing, IllegalState, "an external event can be recorded only during capture");
        *find(&mut streams.events, event)? = None;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    with_context(|Context { streams, .. }| match *find(&mut streams.events, event)? {
        Some(Position { capture, .. }) => {
            streams.invalidate(capture, Status::CapturedEvent, "the host waits for a captured event")
        }
        None => Ok(()),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: Handle) -> Status {
    cuEventSynchronize(event)
}

/// Never supported, so that no time from the simulator can pass for a GPU's.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime(_milliseconds: Out<f32>, _start: Handle, _end: Handle) -> Status {
    Status::NotSupported
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    with_context(|context| {
        ensure!(stream > 1, CaptureUnsupported, "the null stream cannot be captured");
        let (capture, thread) = (context.new_handle(), thread::current().id());
        let position = find(&mut context.streams.streams, stream)?;
        ensure!(position.is_none(), IllegalState, "the stream is already capturing");
        *position = Some(Position { capture, after: BTreeSet::new() });
        context
            .streams
            .captures
            .insert(capture, Capture { origin: stream, thread, mode, invalidated: false, nodes: Vec::new() });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> Status {
    with_context(|Context { streams, .. }| {
        let position = find(&mut streams.streams, stream)?.as_ref();
        put(
            status,
            position.map_or(0, |position| 1 + u32::from(streams.captures[&position.capture].invalidated)),
        )
    })
}

fn add_graph(context: &mut Context, nodes: Arc<Vec<Work>>, handle: Out<Handle>) -> Result {
    let new = context.new_handle();
    context.streams.graphs.insert(new, nodes);
    put(handle, new)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    with_context(|context| {
        let nodes = schedule(context.streams.end_capture(stream)?, context.settings.early_branches);
        add_graph(context, Arc::new(nodes), graph)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) -> Status {
    const UPLOAD_FLAG: u64 = 2;
    with_context(|context| {
        ensure!(
            flags & UPLOAD_FLAG == 0,
            InvalidValue,
            "the upload flag is only for cuGraphInstantiateWithParams"
        );
        let nodes = find(&mut context.streams.graphs, graph)?.clone();
        add_graph(context, nodes, executable)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    with_context(|Context { streams, .. }| {
        find(&mut streams.graphs, executable)?;
        streams.forbid_capture_of("cuGraphUpload", stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    with_context(|context| {
        context.streams.forbid_capture_of("cuGraphLaunch", stream)?;
        find(&mut context.streams.graphs, executable)?.clone().iter().try_for_each(|work| context.run(work))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    with_context(|context| remove(&mut context.streams.graphs, graph))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    cuGraphDestroy(executable)
}

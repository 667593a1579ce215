//! NCCL's C interface. A collective is work on a stream, so a graph can capture it.

use std::collections::HashSet;
use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs, process};

use super::collective::{Collective, Group, Operation};
use super::stream::Work;
use super::{Handle, Out, last_message, put, report, with_context};
use crate::error::{Result, Status, ensure};

const VERSION: i32 = 22_200;
const INVALID_USAGE: i32 = 5;
const REMOTE_ERROR: i32 = 6;
const UINT8: u32 = 1;
const UINT32: u32 = 3;
const FLOAT32: u32 = 7;
const SUM: u32 = 0;
const MAX: u32 = 2;

/// The name of a folder in the temporary one.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId([u8; 128]);

/// A communicator is one more than its position here. The driver's lock is held while a collective waits, so
/// these have their own.
static GROUPS: Mutex<Vec<Option<Arc<Group>>>> = Mutex::new(Vec::new());

fn with_group<T>(communicator: Handle, call: impl FnOnce(&mut Option<Arc<Group>>) -> Option<T>) -> Result<T> {
    let mut groups = GROUPS.lock().unwrap_or_else(PoisonError::into_inner);
    let found = groups.get_mut(communicator.wrapping_sub(1)).and_then(call);
    found.ok_or_else(|| Status::InvalidHandle.because("an unknown communicator"))
}

fn code(status: Status) -> i32 {
    if status == Status::Success { 0 } else { INVALID_USAGE }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(version: Out<i32>) -> i32 {
    let given = env::var("FACEKILN_SIM_NCCL_VERSION").ok().and_then(|version| version.parse().ok());
    code(report(put(version, given.unwrap_or(VERSION))))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    if code == REMOTE_ERROR { c"remote error" } else { c"invalid usage" }.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    CString::new(last_message()).unwrap_or_default().into_raw()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> i32 {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    let name = format!("facekiln-nccl-{}-{now}-{}", process::id(), MADE.fetch_add(1, Ordering::SeqCst));
    let mut bytes = [0; _];
    bytes[..name.len()].copy_from_slice(name.as_bytes());
    let made = fs::create_dir(env::temp_dir().join(name));
    code(report(
        made.map_err(|error| Status::OperatingSystem.because(error.to_string()))
            .and(put(id, UniqueId(bytes))),
    ))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRank(communicator: Out<Handle>, ranks: i32, id: UniqueId, rank: i32) -> i32 {
    code(with_context(|context| {
        context.streams.forbid_captures("ncclCommInitRank", |_| true)?;
        ensure!((0..ranks).contains(&rank), InvalidValue, "rank {rank} of {ranks}");
        let name = CStr::from_bytes_until_nul(&id.0).unwrap_or_default().to_string_lossy();
        let folder = env::temp_dir().join(&*name);
        let is_new = !name.is_empty() && fs::File::create_new(folder.join(format!("rank-{rank}"))).is_ok();
        ensure!(is_new, InvalidValue, "the id is unknown, or has had a rank {rank} before");
        let (connected, trades) = Default::default();
        let group = Group { folder, rank: rank as usize, ranks: ranks as usize, connected, trades };
        let cards = group.trade(&format!("Init of {ranks} ranks"), &context.card_number.to_le_bytes())?;
        ensure!(HashSet::<_>::from_iter(cards).len() == group.ranks, InvalidValue, "Duplicate GPU detected");
        let mut groups = GROUPS.lock().unwrap_or_else(PoisonError::into_inner);
        groups.push(Some(group.into()));
        put(communicator, groups.len())
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(communicator: Handle) -> i32 {
    code(report(with_group(communicator, Option::take).and_then(|group| {
        ensure!(Arc::strong_count(&group) == 1, IllegalState, "a graph still holds the communicator's work");
        group.trade("Destroy", &[])?;
        // Whoever comes last clears up.
        let has_left = |rank| !group.folder.join(format!("rank-{rank}")).exists();
        _ = fs::remove_file(group.folder.join(format!("rank-{}", group.rank)));
        if (0..group.ranks).all(has_left) {
            _ = fs::remove_dir_all(&group.folder);
        }
        Ok(())
    })))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(communicator: Handle, error: Out<i32>) -> i32 {
    let provoked = if env::var_os("FACEKILN_SIM_NCCL_ERROR").is_some() { REMOTE_ERROR } else { 0 };
    code(report(with_group(communicator, |group| group.as_ref().map(drop)).and(put(error, provoked))))
}

fn submit(
    operation: Operation,
    [from, to]: [u64; 2],
    bytes: usize,
    communicator: Handle,
    stream: Handle,
) -> i32 {
    code(with_context(|context| {
        let group = with_group(communicator, |group| group.clone())?;
        let (own, all) = if operation == Operation::Gather { (group.rank, group.ranks) } else { (0, 1) };
        let overlap = from < to + (all * bytes) as u64 && to < from + bytes as u64;
        let is_in_place = from == to + (own * bytes) as u64;
        ensure!(
            !overlap || is_in_place,
            InvalidValue,
            "the buffers of {operation:?} overlap, and not in place"
        );

        let is_captured = context.streams.is_capturing(stream)?;
        let is_new =
            group.connected.lock().unwrap_or_else(PoisonError::into_inner).insert((operation, bytes));
        ensure!(
            !(is_captured && is_new),
            CaptureUnsupported,
            "{operation:?} of {bytes} bytes is captured before it has run"
        );
        context
            .submit(stream, Work::Collective(Collective { group, operation, from, to, bytes, is_captured }))
    }))
}

fn unsupported(what: String) -> i32 {
    code(report(Err(Status::NotSupported.because(format!("{what} is not supported")))))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    kind: u32,
    reduction: u32,
    communicator: Handle,
    stream: Handle,
) -> i32 {
    match (kind, reduction) {
        (FLOAT32, SUM) => submit(Operation::SumOfF32, [from, to], 4 * count, communicator, stream),
        (UINT32, MAX) => submit(Operation::LargestOfU32, [from, to], 4 * count, communicator, stream),
        _ => unsupported(format!("reduction {reduction} of type {kind}")),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    kind: u32,
    communicator: Handle,
    stream: Handle,
) -> i32 {
    match kind {
        UINT8 => submit(Operation::Gather, [from, to], count, communicator, stream),
        _ => unsupported(format!("gathering type {kind}")),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    count: usize,
    kind: u32,
    root: i32,
    communicator: Handle,
    stream: Handle,
) -> i32 {
    match kind {
        UINT8 => {
            submit(Operation::Broadcast { root: root as usize }, [from, to], count, communicator, stream)
        }
        _ => unsupported(format!("broadcasting type {kind}")),
    }
}

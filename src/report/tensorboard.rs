//! TensorBoard's event files, with the field numbers of its `event.proto` and `summary.proto`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use prost::Message;

const PREFIX: &str = "events.out.tfevents.facekiln-";
/// `SessionLog.SessionStatus.START`
const START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(int64, tag = 2)]
    step: i64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
    #[prost(message, optional, tag = 7)]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    value: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = 1)]
    tag: String,
    /// Part of a `oneof`, so a zero is written too.
    #[prost(float, required, tag = 2)]
    simple_value: f32,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

pub struct Events {
    path: PathBuf,
    file: File,
    pending: Vec<u8>,
}

impl Events {
    /// Each process has a file of its own, as a TensorBoard that is watching never reads one again. Its opening
    /// tells TensorBoard to drop what earlier files have after step `taken`.
    pub fn create(folder: &Path, taken: usize) -> Result<Self> {
        // Files are read in the order of their names, which a clock could upset.
        let names = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name());
        let last = names.filter_map(|name| name.to_str()?.strip_prefix(PREFIX)?.parse::<u32>().ok()).max();
        let path = folder.join(format!("{PREFIX}{:06}", u64::from(last.unwrap_or(0)) + 1));
        let file = File::create_new(&path).with_context(|| format!("cannot write {path:?}"))?;
        let mut events = Self { path, file, pending: Vec::new() };
        events.push(0, Event { file_version: Some("brain.Event:2".into()), ..Event::default() });
        events.push(taken + 1, Event { session_log: Some(SessionLog { status: START }), ..Event::default() });
        events.flush().map(|()| events)
    }

    pub fn add(&mut self, step: usize, scalars: &[(&str, Option<f32>)]) {
        let value =
            |&(tag, value): &(&str, Option<f32>)| Some(Value { tag: tag.into(), simple_value: value? });
        let summary = Summary { value: scalars.iter().filter_map(value).collect() };
        self.push(step, Event { summary: Some(summary), ..Event::default() });
    }

    pub fn flush(&mut self) -> Result<()> {
        let written = self.file.write_all(&self.pending);
        self.pending.clear();
        written.with_context(|| format!("cannot write {:?}", self.path))
    }

    /// As a TFRecord: the length and the bytes, each with its checksum.
    fn push(&mut self, step: usize, event: Event) {
        let wall_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let bytes = Event { wall_time, step: step as i64, ..event }.encode_to_vec();
        for part in [&(bytes.len() as u64).to_le_bytes(), &bytes[..]] {
            let masked = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
            self.pending.extend(part.iter().chain(&masked.to_le_bytes()));
        }
    }
}

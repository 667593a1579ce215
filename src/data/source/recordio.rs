//! MXNet's RecordIO, as InsightFace's sets come: `train.rec`, and `train.idx` with the offset of each record.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;

use super::store::{MAX_FILE_BYTES, Mapped, Store};
use super::{Content, Entry, Labels, Layout, Listing, own_name, read_text};
use crate::data::Unreadable;

pub const MAGIC: [u8; 4] = 0xCED7_230A_u32.to_le_bytes();
const LENGTH_BITS: u32 = 29;
/// The kinds of chunk. A writer cuts a payload wherever it holds the magic number.
const WHOLE: u32 = 0;
const FIRST: u32 = 1;
const MIDDLE: u32 = 2;
const LAST: u32 = 3;
/// A count of labels, one label and two ids.
const HEADER_BYTES: usize = 24;
const CUT_SHORT: &str = "the file ends before the record does";

/// Where an image lies in a file of records.
pub struct Record {
    file: Mapped,
    at: usize,
}

impl Record {
    /// The encoded image.
    pub fn image(&self) -> Result<Cow<'_, [u8]>> {
        let (payload, _) = payload(self.file.bytes(), self.at)?;
        let start = Header::new(&payload)?.image_at;
        Ok(match payload {
            Cow::Borrowed(bytes) => Cow::Borrowed(&bytes[start..]),
            Cow::Owned(bytes) => Cow::Owned(bytes[start..].into()),
        })
    }
}

struct Header {
    label: f32,
    image_at: usize,
    /// InsightFace's first record and those of its people hold a range of keys, and no image.
    is_range: bool,
}

impl Header {
    fn new(payload: &[u8]) -> Result<Self> {
        let word = |at: usize| payload.get(at..).and_then(<[u8]>::first_chunk).copied();
        let labels = word(0).map_or(0, u32::from_le_bytes) as usize;
        let image_at = HEADER_BYTES + 4 * labels;
        let label = word(if labels == 0 { 4 } else { HEADER_BYTES }).filter(|_| image_at <= payload.len());
        let label = f32::from_le_bytes(label.context("the record is too short for its labels")?);
        Ok(Self { label, image_at, is_range: labels >= 2 && image_at == payload.len() })
    }
}

/// Also returns where the next record would start.
fn payload(file: &[u8], mut at: usize) -> Result<(Cow<'_, [u8]>, usize)> {
    let mut joined: Option<Vec<u8>> = None;
    loop {
        let (&[magic, word], rest) = file
            .get(at..)
            .and_then(|rest| Some((rest.as_chunks().0.first_chunk::<2>()?, &rest[8..])))
            .context(CUT_SHORT)?;
        ensure!(magic == MAGIC, "no record starts at byte {at}: the file is damaged, or has another's index");
        let word = u32::from_le_bytes(word);
        let part = rest.get(..(word % (1 << LENGTH_BITS)) as usize).context(CUT_SHORT)?;
        let next = at + 8 + part.len().next_multiple_of(4);
        match (word >> LENGTH_BITS, &mut joined) {
            (WHOLE, None) => return Ok((part.into(), next)),
            (FIRST, None) => joined = Some(part.into()),
            (kind @ (MIDDLE | LAST), Some(bytes)) => {
                bytes.extend(MAGIC.iter().chain(part));
                ensure!(
                    bytes.len() as u64 <= MAX_FILE_BYTES,
                    "it is past the limit of {MAX_FILE_BYTES} bytes"
                );
                if kind == LAST {
                    return Ok((std::mem::take(bytes).into(), next));
                }
            }
            _ => bail!("the parts of the record are out of order at byte {at}"),
        }
        at = next;
    }
}

/// Each record's key and offset, by key.
fn read_index(text: &str) -> Result<Vec<(u64, usize)>> {
    let mut index = Vec::new();
    for (line, number) in text.split('\n').zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let mut cells = line.split_whitespace();
        match (cells.next().map(str::parse), cells.next().map(str::parse), cells.next()) {
            (Some(Ok(key)), Some(Ok(at)), None) => index.push((key, at)),
            _ => bail!("line {number} is not a key and an offset, as two whole numbers"),
        }
    }
    ensure!(!index.is_empty(), "it is empty");
    index.sort_unstable();
    index.dedup();
    if let Some(pair) = index.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        bail!("it has two offsets for the key {}", pair[0].0);
    }
    Ok(index)
}

/// Reads the header of every record, and none of the images.
pub fn read(store: &Store, path: &Path, labels: Labels) -> Result<Listing> {
    let index_path = path.with_extension("idx");
    let index = read_text(store, &index_path).and_then(|text| read_index(&text));
    let index = index.with_context(|| format!("cannot read its index {index_path:?}"))?;
    let (file, file_name) = (store.map(path)?, own_name(path));
    let last = index.iter().map(|&(_, at)| at).max().unwrap_or(0);
    let end = match payload(file.bytes(), last) {
        Err(error) if error.downcast_ref() == Some(&CUT_SHORT) => {
            bail!("its {} bytes end before the last record of its index: it is cut short", file.bytes().len())
        }
        found => found.map_or(usize::MAX, |(_, end)| end),
    };
    // With leading zeros the names sort as the keys do.
    let digits = index.last().map_or(0, |(key, _)| key.to_string().len());
    let name = |key: u64| format!("{file_name}#{key:0digits$}");

    let header = |&(_, at): &(u64, usize)| {
        let Header { label, is_range, .. } = Header::new(&payload(file.bytes(), at)?.0)?;
        let is_usable = is_range || labels == Labels::Optional || label.fract() == 0.0;
        ensure!(is_usable, "its label {label} is no whole number");
        // Adding zero turns −0 into 0.
        Ok((!is_range).then_some(label + 0.0))
    };
    let headers: Vec<Result<Option<f32>>> = index.par_iter().map(header).collect();
    let mut listing = Listing::new(Layout::Recordio);
    listing.entries.reserve_exact(index.len());
    for ((key, at), header) in index.into_iter().zip(headers) {
        match header {
            Ok(Some(label)) => listing.entries.push(Entry {
                person: label.to_string(),
                ..Entry::unlabelled(name(key), Content::Record(Record { file: file.clone(), at }))
            }),
            Ok(None) => {}
            Err(error) => {
                listing.ignored.unreadable.push(Unreadable::new(
                    &path.with_file_name(name(key)),
                    None,
                    &error,
                ));
            }
        }
    }
    if let Some(unlisted @ 1..) = file.bytes().len().checked_sub(end) {
        let fault = anyhow!(
            "it lacks the records in the last {unlisted} bytes of {file_name:?}, and may be cut short"
        );
        listing.ignored.unreadable.push(Unreadable::new(&index_path, None, &fault));
    }
    listing.tables = vec![index_path, path.with_file_name("property")];
    Ok(listing)
}

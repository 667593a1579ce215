//! A pack: a set's images, decoded and aligned, in one file that is read in place. docs/formats.md has its layout.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use image::{DynamicImage, GrayImage, RgbImage};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::store::Mapped;
use super::{Content, Entry, Layout, Listing};
use crate::data::{Framing, Origin, Preprocessing, Template};
use crate::tape::Shape;

pub const MAGIC: [u8; 12] = *b"FACEKILNPACK";
const VERSION: u32 = 1;
const HEAD_BYTES: usize = MAGIC.len() + size_of::<u32>();
/// The pixels of a larger pack would take too long to check on opening. Each image is checked when it is read.
const MAX_CHECKED_BYTES: usize = 256 << 20;
const DAMAGED: &str = "the pack is truncated or damaged: make it again";

const HELD_OUT: u16 = 1;
const ALIGNED: u16 = 2;

/// What the index has for each image.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Row {
    at: u64,
    pixel_checksum: u64,
    checksum: u64,
    landmarks: u64,
    name_end: u64,
    person: u32,
    source_size: [u32; 2],
    size: [u32; 2],
    channels: u16,
    flags: u16,
}

impl Row {
    fn range(&self) -> Option<Range<usize>> {
        let [width, height] = self.size.map(|side| side as usize);
        let length = width.checked_mul(height)?.checked_mul(self.channels.into())?;
        Some(self.at as usize..length.checked_add(self.at as usize)?)
    }
}

/// The end of the file. It comes last, so that the images can be written as they are decoded.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Foot {
    rows_at: u64,
    names_at: u64,
    description_at: u64,
}

#[derive(Serialize, Deserialize)]
struct Description {
    people: Vec<String>,
    template: Option<Template>,
    fit: Option<Fit>,
}

/// What a pack's images were resized for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Fit {
    input: Shape,
    stored: Shape,
    preprocessing: Preprocessing,
}

impl From<Framing> for Fit {
    fn from(Framing { input, stored, preprocessing, .. }: Framing) -> Self {
        Self { input, stored, preprocessing }
    }
}

pub struct Pack {
    file: Mapped,
    rows_at: usize,
    /// What its images were aligned to as they were packed.
    pub template: Option<Template>,
    fit: Option<Fit>,
}

impl Pack {
    /// The one framing that it serves, if its images were resized.
    pub fn framing(&self) -> Option<Framing> {
        let Fit { input, stored, preprocessing } = self.fit?;
        Some(Framing { input, stored, preprocessing, alignment: self.template })
    }

    /// Whether its images are as they were found, so that their photos' landmarks still fit them.
    pub fn takes_landmarks(&self) -> bool {
        self.template.is_none() && self.fit.is_none()
    }

    fn is_small(&self) -> bool {
        self.file.bytes().len() <= MAX_CHECKED_BYTES
    }

    pub fn check_template(&self, wanted: Option<Template>) -> Result<()> {
        match self.template.zip(wanted) {
            Some((own, wanted)) if own != wanted => {
                bail!("the pack is aligned to {own}, not {wanted}: make one with --template {wanted}")
            }
            _ => Ok(()),
        }
    }

    pub fn check_framing(&self, wanted: Framing) -> Result<()> {
        match self.fit {
            Some(Fit { input, stored, .. }) if self.fit != Some(wanted.into()) => bail!(
                "the pack's images were resized to {stored} for an input of {input}, and here they have to be {} for \
                 {}: give the --model, --input and --preprocessing that `pack` had, or make a pack without them, \
                 which serves any model",
                wanted.stored,
                wanted.input
            ),
            _ => self.check_template(wanted.alignment),
        }
    }
}

/// An image in a pack.
pub struct Packed {
    pub pack: Arc<Pack>,
    number: usize,
}

impl Packed {
    fn row(&self) -> Row {
        let rows = &self.pack.file.bytes()[self.pack.rows_at..];
        pod_read_unaligned(&rows[self.number * size_of::<Row>()..][..size_of::<Row>()])
    }

    /// As it was in the set that was packed.
    pub fn origin(&self, name: String) -> Origin {
        let Row { checksum, landmarks, source_size, flags, .. } = self.row();
        let landmarks = (flags & ALIGNED != 0).then_some(landmarks);
        Origin {
            name,
            checksum,
            landmarks,
            size: source_size.into(),
            held_out: flags & HELD_OUT != 0,
            seen: false,
        }
    }

    pub fn pixel_checksum(&self) -> u64 {
        self.row().pixel_checksum
    }

    /// Fails if the pack was whole on opening and is no longer.
    pub fn check_unchanged(&self) -> Result<()> {
        ensure!(!self.pack.is_small() || self.pixels().is_ok(), "its pack has been written to");
        Ok(())
    }

    pub fn pixels(&self) -> Result<&[u8]> {
        let row = self.row();
        let pixels = self.pack.file.fetch(row.range().context(DAMAGED)?);
        ensure!(
            xxh3_64(pixels) == row.pixel_checksum,
            "its pixels in the pack are damaged: make the pack again"
        );
        Ok(pixels)
    }

    pub fn picture(&self) -> Result<DynamicImage> {
        let (Row { size: [width, height], channels, .. }, pixels) = (self.row(), self.pixels()?.to_vec());
        match channels {
            1 => GrayImage::from_raw(width, height, pixels).map(DynamicImage::from),
            _ => RgbImage::from_raw(width, height, pixels).map(DynamicImage::from),
        }
        .context(DAMAGED)
    }
}

pub fn read(file: Mapped) -> Result<Listing> {
    let bytes = file.bytes();
    let version = bytes.get(MAGIC.len()..HEAD_BYTES).map(pod_read_unaligned::<u32>).context(DAMAGED)?;
    ensure!(version == VERSION, "its format version is {version}, which needs a later facekiln");
    let (rows_at, [rows, names, description]) = index(bytes).context(DAMAGED)?;
    let Description { people, template, fit } = serde_json::from_slice(description).context(DAMAGED)?;
    let pack = Arc::new(Pack { file: file.clone(), rows_at, template, fit });

    let mut listing = Listing::new(Layout::Pack);
    listing.entries.reserve_exact(rows.len() / size_of::<Row>());
    let mut name_start = 0;
    for (number, row) in rows.chunks_exact(size_of::<Row>()).map(pod_read_unaligned::<Row>).enumerate() {
        let name = names.get(name_start..row.name_end as usize).and_then(|name| str::from_utf8(name).ok());
        name_start = row.name_end as usize;
        let shape = Shape::new(row.size[1] as usize, row.size[0] as usize, row.channels.into());
        let is_sound = row.range().is_some_and(|range| !range.is_empty() && range.end <= rows_at)
            && matches!(row.channels, 1 | 3)
            && fit.is_none_or(|fit| fit.stored == shape && is_within(fit.input, shape));
        let (name, person) =
            name.zip(people.get(row.person as usize)).filter(|_| is_sound).context(DAMAGED)?;
        listing.entries.push(Entry {
            name: name.into(),
            person: person.clone(),
            held_out: row.flags & HELD_OUT != 0,
            content: Content::Packed(Packed { pack: Arc::clone(&pack), number }),
        });
    }
    if pack.is_small() {
        let is_damaged =
            |entry: &&Entry| matches!(&entry.content, Content::Packed(it) if it.pixels().is_err());
        if let Some(Entry { name, .. }) = listing.entries.par_iter().find_first(is_damaged) {
            bail!("the pack is damaged in the pixels of {name:?}: make it again");
        }
    }
    file.expect_random_reads();
    Ok(listing)
}

fn is_within(input: Shape, stored: Shape) -> bool {
    (1..=stored.height).contains(&input.height)
        && (1..=stored.width).contains(&input.width)
        && input.channels == stored.channels
}

/// Where the index starts, and its rows, names and description. `None` unless they are as they were written.
fn index(bytes: &[u8]) -> Option<(usize, [&[u8]; 3])> {
    let (summed, &checksum) = bytes.split_last_chunk()?;
    let (body, foot) = summed.split_last_chunk::<{ size_of::<Foot>() }>()?;
    let Foot { rows_at, names_at, description_at } = pod_read_unaligned(foot);
    let [rows_at, names_at, description_at] = [rows_at, names_at, description_at].map(|at| at as usize);
    let parts =
        [body.get(rows_at..names_at)?, body.get(names_at..description_at)?, body.get(description_at..)?];
    (xxh3_64(&summed[rows_at..]) == u64::from_le_bytes(checksum)).then_some((rows_at, parts))
}

/// An image on its way into a pack.
pub struct Packable {
    pub origin: Origin,
    pub shape: Shape,
    pub pixels: Vec<u8>,
    pub pixel_checksum: u64,
}

/// Writes a pack from start to end. The images of one person have to come together.
pub struct PackWriter<W> {
    sink: W,
    written: u64,
    rows: Vec<u8>,
    names: Vec<u8>,
    description: Description,
}

impl<W: Write> PackWriter<W> {
    pub fn new(mut sink: W, template: Option<Template>, fit: Option<Framing>) -> Result<Self> {
        sink.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let description = Description { people: Vec::new(), template, fit: fit.map(Fit::from) };
        Ok(Self { sink, written: HEAD_BYTES as u64, rows: Vec::new(), names: Vec::new(), description })
    }

    pub fn add(
        &mut self,
        person: &str,
        Packable { origin, shape, pixels, pixel_checksum }: &Packable,
    ) -> Result<()> {
        let people = &mut self.description.people;
        if people.last().is_none_or(|last| last != person) {
            people.push(person.into());
        }
        self.names.extend(origin.name.as_bytes());
        self.rows.extend(bytes_of(&Row {
            at: self.written,
            pixel_checksum: *pixel_checksum,
            checksum: origin.checksum,
            landmarks: origin.landmarks.unwrap_or(0),
            name_end: self.names.len() as u64,
            person: people.len() as u32 - 1,
            source_size: origin.size.into(),
            size: [shape.width as u32, shape.height as u32],
            channels: shape.channels as u16,
            flags: HELD_OUT * u16::from(origin.held_out) + ALIGNED * u16::from(origin.landmarks.is_some()),
        }));
        self.written += pixels.len() as u64;
        Ok(self.sink.write_all(pixels)?)
    }

    /// Returns the number of people, and the bytes of the whole pack.
    pub fn finish(self) -> Result<(usize, u64)> {
        let Self { mut sink, written: rows_at, rows: mut index, names, description } = self;
        let names_at = rows_at + index.len() as u64;
        index.extend(&names);
        serde_json::to_writer(&mut index, &description)?;
        index.extend(bytes_of(&Foot { rows_at, names_at, description_at: names_at + names.len() as u64 }));
        index.extend(xxh3_64(&index).to_le_bytes());
        sink.write_all(&index)?;
        sink.flush()?;
        Ok((description.people.len(), rows_at + index.len() as u64))
    }
}

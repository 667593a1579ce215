//! Decoding a set once, into a pack.

use std::io::{BufWriter, Write};

use anyhow::Result;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::source::pack::{PackWriter, Packable};
use super::{Framing, Images, Template, Unreadable};
use crate::tape::Shape;

/// About this much is decoded while as much again is written.
const BLOCK_BYTES: usize = 8 << 20;
const MAX_BLOCK_IMAGES: usize = 4096;

/// What a pack's images are made ready for.
#[derive(Clone, Copy, Debug)]
pub enum Packing {
    /// They keep their size and colour. Those with landmarks are aligned to the template.
    AnyModel(Template),
    /// They are resized, so that training only copies them.
    For(Framing),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PackSummary {
    pub images: usize,
    pub classes: usize,
    pub bytes: u64,
    /// What the images are aligned to, and what they are resized for.
    pub template: Option<Template>,
    pub fit: Option<Framing>,
    /// They are left out.
    pub unreadable: Vec<Unreadable>,
}

impl Images {
    /// Writes a labelled set as a pack, which opens like any set. It fails if most images are unreadable, or if
    /// `go_on` does, which is told how many images are done.
    pub fn pack(
        &self,
        packing: Packing,
        sink: impl Write,
        go_on: impl Fn(usize) -> Result<()>,
    ) -> Result<PackSummary> {
        self.check_order()?;
        let (fit, wanted) = match packing {
            Packing::AnyModel(template) => (self.framing(), Some(template)),
            Packing::For(framing) => (Some(self.settle(framing)?), framing.alignment),
        };
        let template = self.template().or(wanted.filter(|_| self.has_landmarks()));
        let decode = |start: usize, count: usize| -> Vec<_> {
            let indices = (start..self.len().min(start + count)).into_par_iter();
            indices.map(|index| self.packable(index, template, fit)).collect()
        };

        let mut writer = PackWriter::new(BufWriter::with_capacity(1 << 20, sink), template, fit)?;
        let (mut done, mut images, mut unreadable) = (0, 0, self.ignored.unreadable.clone());
        let mut next = decode(0, rayon::current_num_threads());
        while !next.is_empty() {
            let block = std::mem::take(&mut next);
            let bytes: usize = block.iter().flatten().map(|image| image.pixels.len()).sum();
            let fitting = (BLOCK_BYTES * block.len() / bytes.max(1)).min(2 * block.len());
            let (start, end) = (done, done + block.len());
            rayon::in_place_scope(|scope| {
                let count = fitting.min(MAX_BLOCK_IMAGES).max(rayon::current_num_threads());
                let (next, decode) = (&mut next, &decode);
                scope.spawn(move |_| *next = decode(end, count));
                for (index, image) in (start..).zip(block) {
                    match image {
                        Ok(image) => writer.add(self.person(index), &image).map(|()| images += 1)?,
                        Err(image) => unreadable.push(image),
                    }
                }
                go_on(end)
            })?;
            done = end;
        }
        Unreadable::check(&unreadable, images, images)?;
        let (classes, bytes) = writer.finish()?;
        Ok(PackSummary { images, classes, bytes, template, fit, unreadable })
    }

    fn packable(
        &self,
        index: usize,
        template: Option<Template>,
        fit: Option<Framing>,
    ) -> Result<Packable, Unreadable> {
        let (origin, shape, pixels) = match fit {
            Some(framing) => {
                let mut pixels = vec![0; framing.stored.elements()];
                (self.frame(index, framing, &mut pixels)?, framing.stored, pixels)
            }
            None => {
                let (image, origin) = self.picture(index, template)?;
                let shape = Shape::new(image.height() as usize, image.width() as usize, 1);
                match image.color().has_color() {
                    true => (origin, shape.with_channels(3), image.into_rgb8().into_raw()),
                    false => (origin, shape, image.into_luma8().into_raw()),
                }
            }
        };
        Ok(Packable { origin, shape, pixel_checksum: xxh3_64(&pixels), pixels })
    }
}

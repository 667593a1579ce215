//! One image between its source and its pixels.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, GenericImageView};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::decode::{decode, format_or_cause};
use super::source::pack::Packed;
use super::source::{Content, Entry, Store};
use super::{Framing, Origin, Points, Template, provenance};

/// An image that has been read, and not decoded.
pub(super) struct Loaded<'a> {
    pub origin: Origin,
    form: Form<'a>,
    points: Option<&'a Points>,
}

enum Form<'a> {
    Encoded(Cow<'a, [u8]>),
    Decoded(&'a DynamicImage),
    Packed(&'a Packed),
}

impl<'a> Loaded<'a> {
    pub fn new(entry: &'a Entry, store: &Store, points: Option<&'a Points>) -> Result<Self> {
        let form = match &entry.content {
            Content::File(path) => Form::Encoded(store.read(path)?.into()),
            Content::Record(record) => Form::Encoded(record.image()?),
            Content::Encoded(bytes) => Form::Encoded(bytes.into()),
            Content::Pixels(image) => Form::Decoded(image),
            Content::Packed(packed) => packed.check_unchanged().map(|()| Form::Packed(packed))?,
        };
        let new_origin = |checksum: u64, photo: Option<u64>, size| Origin {
            name: entry.name.clone(),
            checksum: photo.unwrap_or(checksum),
            landmarks: photo.and(Some(checksum)),
            size,
            held_out: entry.held_out,
            seen: false,
        };
        let mut origin = match &form {
            Form::Encoded(bytes) => {
                new_origin(xxh3_64(bytes), provenance::photo_of(bytes), Origin::UNKNOWN_SIZE)
            }
            Form::Decoded(image) => new_origin(xxh3_64(image.as_bytes()), None, image.dimensions()),
            Form::Packed(packed) => packed.origin(entry.name.clone()),
        };
        if let Some(points) = points {
            origin.landmarks = Some(xxh3_64_with_seed(bytemuck::bytes_of(points), origin.identity()));
        }
        Ok(Self { origin, form, points })
    }

    /// Fails if its first bytes show that it is no image.
    pub fn check_start(&self) -> Result<()> {
        match &self.form {
            Form::Encoded(bytes) => format_or_cause(bytes).map(drop),
            _ => Ok(()),
        }
    }

    /// A hash that images share if they are known to be copies without decoding them.
    pub fn hash(&self) -> u64 {
        match (&self.form, self.points) {
            (Form::Packed(packed), None) => packed.pixel_checksum(),
            _ => self.origin.identity(),
        }
    }

    /// The image upright, and aligned to the template if it has landmarks.
    pub fn picture(self, template: Option<Template>) -> Result<(DynamicImage, Origin)> {
        let Self { mut origin, form, points } = self;
        let mut image = match form {
            Form::Encoded(bytes) => decode(&bytes).inspect(|image| origin.size = image.dimensions())?,
            Form::Decoded(image) => image.clone(),
            Form::Packed(packed) => {
                ensure!(
                    points.is_none() || packed.pack.takes_landmarks(),
                    "it has landmarks, and its pack has changed its size"
                );
                packed.pack.check_template(template)?;
                packed.picture()?
            }
        };
        if let Some(points) = points {
            image =
                template.context("it has landmarks, and no template to align to")?.align(image, points)?;
        }
        Ok((image, origin))
    }

    /// Fills `stored`, which has the framing's stored size, with what a network gets of the image.
    pub fn frame(self, framing: Framing, stored: &mut [u8]) -> Result<Origin> {
        if let (Form::Packed(packed), None) = (&self.form, self.points)
            && packed.pack.framing().is_some()
        {
            packed.pack.check_framing(framing)?;
            stored.copy_from_slice(packed.pixels()?);
            return Ok(self.origin);
        }
        let (image, origin) = self.picture(framing.alignment)?;
        framing.fit(image, stored);
        Ok(origin)
    }
}

//! Telling images from clutter, and decoding them.

mod jpeg;
mod progressive;
#[cfg(test)]
mod tests;
mod tiff;

use std::ffi::OsStr;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};

use super::fits_in_memory;

/// The most pixels in one image.
pub const MAX_PIXELS: u64 = 256_000_000;
/// Endings of photos that cannot be decoded. Ignoring them would drop a phone's pictures in silence.
const UNDECODABLE_ENDINGS: [&str; 5] = ["avif", "heic", "heif", "jp2", "jxl"];

/// An image as its file stores it, and what turns it upright.
type Stored = (DynamicImage, Orientation);

pub fn has_image_ending(path: impl AsRef<Path>) -> bool {
    let ending = path.as_ref().extension().and_then(OsStr::to_str).unwrap_or_default().to_ascii_lowercase();
    ImageFormat::from_extension(&ending).is_some_and(|format| format.reading_enabled())
        || UNDECODABLE_ENDINGS.contains(&ending.as_str())
}

/// Whether a file that begins with `head` holds an image.
pub fn starts_an_image(head: &[u8]) -> bool {
    match format_of(head) {
        // These signatures are two letters, with which a text may begin too.
        Some(format @ (ImageFormat::Bmp | ImageFormat::Pnm)) => open(head, format).is_ok(),
        format => format.is_some(),
    }
}

/// The upright image in a file, whatever its ending.
pub fn decode(bytes: &[u8]) -> Result<DynamicImage> {
    let (mut image, orientation) = match format_or_cause(bytes)? {
        ImageFormat::Jpeg => jpeg::decode(bytes)?,
        format => decode_as(bytes, format).or_else(|error| match (format, error.downcast_ref()) {
            (ImageFormat::Tiff, Some(ImageError::Unsupported(_))) => tiff::decode_first_channel(bytes),
            _ => Err(error),
        })?,
    };
    image.apply_orientation(orientation);
    Ok(image)
}

pub fn format_or_cause(bytes: &[u8]) -> Result<ImageFormat> {
    ensure!(!bytes.is_empty(), "the file is empty");
    format_of(bytes).context("it is no JPEG, PNG, PGM, GIF, BMP, TIFF or WebP image")
}

fn decode_as(bytes: &[u8], format: ImageFormat) -> Result<Stored> {
    let mut decoder = open(bytes, format)?;
    check_size(decoder.dimensions(), decoder.color_type().bytes_per_pixel())?;
    let orientation = decoder.orientation()?;
    Ok((DynamicImage::from_decoder(decoder)?, orientation))
}

fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled)
}

fn open(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder> {
    Ok(ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?)
}

fn check_size((width, height): (u32, u32), bytes_per_pixel: u8) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(
        (1..=MAX_PIXELS).contains(&pixels),
        "it has {width}×{height} pixels, and the limit is 1 to {MAX_PIXELS}"
    );
    // Some decoders keep two copies beside the picture.
    let bytes = 3 * pixels as usize * usize::from(bytes_per_pixel);
    ensure!(fits_in_memory(bytes), "its {width}×{height} pixels do not fit in memory");
    Ok(())
}

//! JPEG, read so that a file that was cut short is an error and never a picture padded with grey.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{Stored, check_size};

const BASELINE_FRAME: u8 = 0xC0;
const PROGRESSIVE_FRAME: u8 = 0xC2;
const END_OF_IMAGE: u8 = 0xD9;
const START_OF_SCAN: u8 = 0xDA;
/// A byte of set bits, as coded data spells it. No Huffman code is all ones.
const ONES: [u8; 2] = [0xFF, 0x00];
/// More than the refining bits that an encoder holds back behind one code.
const FENCE_BYTES: usize = 256;

/// The `image` crate runs this decoder in its lenient mode, which fills a truncated picture with grey.
pub fn decode(bytes: &[u8]) -> Result<Stored> {
    let fenced = fenced(bytes);
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    // Cameras leave harmless stray bytes between headers, so only the picture's data is read strictly.
    let stream = ZCursor::new(fenced.as_deref().unwrap_or(bytes));
    let mut decoder = JpegDecoder::new_with_options(stream, options.set_strict_mode(false));
    decoder.decode_headers().context("the JPEG's header is damaged")?;
    let info = decoder.info().context("the JPEG has no size")?;
    let (width, height) = (info.width.into(), info.height.into());
    check_size((width, height), info.components)?;
    ensure!(fenced.is_ok(), "the JPEG is truncated: {}", fenced.as_ref().unwrap_err());
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));

    let is_grey = decoder.input_colorspace() == Some(ColorSpace::Luma);
    let colours = if is_grey { ColorSpace::Luma } else { ColorSpace::RGB };
    decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(colours));
    let pixels = decoder.decode().context("the JPEG is truncated or damaged")?;
    let image = match is_grey {
        true => GrayImage::from_raw(width, height, pixels).map(DynamicImage::from),
        false => RgbImage::from_raw(width, height, pixels).map(DynamicImage::from),
    };
    Ok((image.context("the JPEG has too few pixels")?, orientation.unwrap_or(Orientation::NoTransforms)))
}

/// Catches what even the strict decoder lets pass: it takes any number of scans for a whole picture, and
/// makes up the rest of a progressive scan. So that it trips instead, invalid codes are put behind the last.
fn fenced(jpeg: &[u8]) -> Result<Cow<'_, [u8]>> {
    // For each component, one bit for each of the 64 coefficients that is still to be finished.
    let (mut unfinished, mut is_progressive) = (Vec::new(), false);
    let mut rest = jpeg;
    while let Some((marker, body)) = next_segment(&mut rest) {
        match (marker, body) {
            (BASELINE_FRAME..=PROGRESSIVE_FRAME, [_, _, _, _, _, _, components @ ..]) => {
                unfinished = components.iter().step_by(3).take(4).map(|&id| (id, u64::MAX)).collect();
                is_progressive = marker == PROGRESSIVE_FRAME;
            }
            (START_OF_SCAN, [_, components @ .., first, last, bits]) => {
                let finished = match (is_progressive, bits.trailing_zeros() >= 4) {
                    (false, _) => u64::MAX,
                    (true, false) => 0,
                    (true, true) => (*first..=*last.min(&63)).fold(0, |band, index| band | (1 << index)),
                };
                for (id, coefficients) in &mut unfinished {
                    if components.iter().step_by(2).any(|scanned| scanned == id) {
                        *coefficients &= !finished;
                    }
                }
                if unfinished.iter().all(|&(_, coefficients)| coefficients == 0) {
                    return close_last_scan(jpeg, rest, is_progressive);
                }
            }
            _ => {}
        }
    }
    bail!("it lacks some of its scans")
}

/// `scan` is the tail of `jpeg`, from the first coded byte of the last scan.
fn close_last_scan<'a>(jpeg: &'a [u8], scan: &[u8], is_progressive: bool) -> Result<Cow<'a, [u8]>> {
    match next_marker(scan) {
        Some(end) if is_progressive => {
            let whole = &jpeg[..jpeg.len() - scan.len() + end];
            Ok([whole, &ONES.repeat(FENCE_BYTES), &[0xFF, END_OF_IMAGE]].concat().into())
        }
        // A broken download leaves a file of the full length, and zeros decode as a pattern.
        None if scan.ends_with(&[0; 64]) => bail!("it ends in zeros"),
        _ => Ok(jpeg.into()),
    }
}

/// Looks past coded data, fill bytes and restart markers.
fn next_marker(bytes: &[u8]) -> Option<usize> {
    let is_marker = |code: &u8| !matches!(code, 0x00 | 0x01 | 0xD0..=0xD8 | 0xFF);
    memchr::memchr_iter(0xFF, bytes).find(|at| bytes.get(at + 1).is_some_and(is_marker))
}

/// The next marker before the end of the image, with its body.
fn next_segment<'a>(rest: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (&[_, marker], after) = rest[next_marker(rest)?..].split_first_chunk()?;
    if marker == END_OF_IMAGE {
        return None;
    }
    let (segment, after) = after.split_at_checked(u16::from_be_bytes(*after.first_chunk()?).into())?;
    *rest = after;
    Some((marker, segment.get(2..)?))
}

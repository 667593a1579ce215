//! JPEG, read so that a file that was cut short is an error and never a picture padded with grey.

use anyhow::{Context, Result, ensure};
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
const FIRST_RESTART: u8 = 0xD0;
/// A byte of set bits, as coded data spells it. No Huffman code is all ones.
const ONES: [u8; 2] = [0xFF, 0x00];

pub fn decode(bytes: &[u8]) -> Result<Stored> {
    let decoded = decode_strictly(bytes)?;
    // Even the strict decoder takes any number of scans for a whole picture.
    let (scan, is_progressive) =
        last_scan(bytes).context("the JPEG is truncated: it lacks some of its scans")?;
    match next_marker(scan) {
        // It also makes up the rest of a progressive scan from zeros. A whole one reads the same before ones.
        Some(end) if is_progressive => {
            let (ones, restart) = (ONES.repeat(16), next_restart(&scan[..end]));
            let coded = &bytes[..bytes.len() - scan.len() + end];
            let again =
                decode_strictly(&[coded, &ones, &[0xFF, restart], &ones, &[0xFF, END_OF_IMAGE]].concat());
            let is_whole = again.is_ok_and(|again| again.0.as_bytes() == decoded.0.as_bytes());
            ensure!(is_whole, "the JPEG is truncated in its last scan");
        }
        // A broken download leaves a file of the full length, and zeros decode as a pattern.
        None => ensure!(!scan.ends_with(&[0; 64]), "the JPEG is truncated: it ends in zeros"),
        Some(_) => {}
    }
    Ok(decoded)
}

/// The `image` crate runs this decoder in its lenient mode, which fills a truncated picture with grey.
fn decode_strictly(bytes: &[u8]) -> Result<Stored> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    // Cameras leave harmless stray bytes between headers, so only the picture's data is read strictly.
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers().context("the JPEG's header is damaged")?;
    let info = decoder.info().context("the JPEG has no size")?;
    let (width, height) = (info.width.into(), info.height.into());
    check_size((width, height), info.components)?;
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

/// The file from the first coded byte of the scan that completes the picture, and whether it is progressive.
fn last_scan(jpeg: &[u8]) -> Option<(&[u8], bool)> {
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
                    return Some((rest, is_progressive));
                }
            }
            _ => {}
        }
    }
    None
}

/// The restart marker that would follow those in `scan`. They count from 0 to 7 and round again.
fn next_restart(scan: &[u8]) -> u8 {
    let is_restart = |at: &usize| matches!(scan.get(at + 1), Some(0xD0..=0xD7));
    FIRST_RESTART + (memchr::memchr_iter(0xFF, scan).filter(is_restart).count() % 8) as u8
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

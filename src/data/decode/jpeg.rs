//! JPEG, read so that a file that was cut short is an error and never a picture padded with grey.

use anyhow::{Context, Result, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::progressive::{Frame, Scan};
use super::{Stored, check_size};

const BASELINE_FRAME: u8 = 0xC0;
const PROGRESSIVE_FRAME: u8 = 0xC2;
const HUFFMAN_TABLES: u8 = 0xC4;
const END_OF_IMAGE: u8 = 0xD9;
const START_OF_SCAN: u8 = 0xDA;
const RESTART_INTERVAL: u8 = 0xDD;

/// A file's headers, up to the scan that completes the picture.
struct Outline<'a> {
    /// `None` unless it is progressive.
    frame: Option<Frame>,
    scans: Vec<Scan<'a>>,
    /// The file's end, if no marker follows the last scan.
    open_end: &'a [u8],
}

pub fn decode(bytes: &[u8]) -> Result<Stored> {
    let decoded = decode_strictly(bytes)?;
    // Even the strict decoder takes any number of scans for a whole picture.
    let Outline { frame, scans, open_end } =
        outline(bytes).context("the JPEG is truncated: it lacks some of its scans")?;
    // A broken download leaves a file of the full length, and zeros decode as a pattern.
    ensure!(!open_end.ends_with(&[0; 64]), "the JPEG is truncated: it ends in zeros");
    let is_whole = frame.is_none_or(|frame| frame.check_last(&scans).is_some());
    ensure!(is_whole, "the JPEG is truncated or damaged in one of its scans");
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

fn outline(jpeg: &[u8]) -> Option<Outline<'_>> {
    // For each component, one bit for each of the 64 coefficients that is still to be finished.
    let mut unfinished = Vec::new();
    let (mut frame, mut scans, mut tables, mut interval) = (None, Vec::new(), [[&[][..]; 16]; 2], 0);
    let number = |high, low| usize::from(u16::from_be_bytes([high, low]));
    let nibbles = |byte: u8| [byte >> 4, byte & 15].map(usize::from);
    let mut rest = jpeg;
    while let Some((marker, mut body)) = next_segment(&mut rest) {
        match (marker, body) {
            (BASELINE_FRAME..=PROGRESSIVE_FRAME, &[_, tall, down, wide, across, _, ref components @ ..]) => {
                let components = components.as_chunks().0.iter().take(4);
                let components: Vec<_> =
                    components.map(|&[id, sampling, _]| (id, nibbles(sampling))).collect();
                unfinished = components.iter().map(|&(id, _)| (id, u64::MAX)).collect();
                let size = [number(wide, across), number(tall, down)];
                frame = (marker == PROGRESSIVE_FRAME).then_some(Frame { size, components });
            }
            (HUFFMAN_TABLES, _) => {
                while let Some((&[name, ref counts @ ..], after)) = body.split_first_chunk::<17>() {
                    let symbols: usize = counts.iter().copied().map(usize::from).sum();
                    let ([class, slot], symbols) = (nibbles(name), symbols.min(after.len()));
                    (tables[class % 2][slot], body) = body[1..].split_at(counts.len() + symbols);
                }
            }
            (RESTART_INTERVAL, &[high, low]) => interval = number(high, low),
            (START_OF_SCAN, &[_, ref components @ .., first, last, bits]) => {
                let band = (first..=last.min(63)).fold(0, |band, index| band | (1 << index));
                let ([known_bits, bits_to_come], class) = (nibbles(bits), usize::from(first > 0));
                let components = components.as_chunks().0.iter();
                let components: Vec<_> =
                    components.map(|&[id, slots]| (id, tables[class][nibbles(slots)[class]])).collect();
                for (id, coefficients) in &mut unfinished {
                    match (components.iter().any(|scanned| scanned.0 == *id), &frame) {
                        (true, None) => *coefficients = 0,
                        (true, Some(_)) if bits_to_come == 0 => *coefficients &= !band,
                        _ => {}
                    }
                }
                let coded;
                (coded, rest) = rest.split_at(next_marker(rest).unwrap_or(rest.len()));
                scans.push(Scan { components, band, refines: known_bits > 0, interval, coded });
                if unfinished.iter().all(|&(_, coefficients)| coefficients == 0) {
                    return Some(Outline {
                        frame,
                        scans,
                        open_end: if rest.is_empty() { coded } else { &[] },
                    });
                }
            }
            _ => {}
        }
    }
    None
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

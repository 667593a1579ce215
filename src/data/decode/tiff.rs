//! The kinds of TIFF that the `image` crate lacks: a palette, grey with alpha, and grey in 2 or 4 bits.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, RgbImage};
use tiff::ColorType;
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::{ByteOrder, PhotometricInterpretation, Tag};

use super::{Stored, check_size};

const UNSUPPORTED: &str = "this kind of TIFF file is not supported: convert it to PNG";

pub fn decode_first_channel(bytes: &[u8]) -> Result<Stored> {
    let mut decoder = Decoder::new(Cursor::new(bytes)).context(UNSUPPORTED)?;
    let (width, height) = decoder.dimensions()?;
    check_size((width, height), 4)?;
    let orientation = decoder.find_tag_unsigned(Tag::Orientation)?.and_then(Orientation::from_exif);
    let photometric = decoder.find_tag_unsigned(Tag::PhotometricInterpretation)?;

    let image = if photometric == Some(PhotometricInterpretation::RGBPalette.to_u16()) {
        // All the reds, then the greens, then the blues.
        let palette = decoder.get_tag_u16_vec(Tag::ColorMap)?;
        let (indices, count) = first_channel(&relabelled_as_grey(bytes, &mut decoder)?)?;
        ensure!(palette.len() == 3 * count, "the TIFF's palette does not have {count} colours");
        let colour = |&index| [0, 1, 2].map(|part| (palette[part * count + usize::from(index)] >> 8) as u8);
        RgbImage::from_raw(width, height, indices.iter().flat_map(colour).collect()).map(DynamicImage::from)
    } else {
        let (levels, count) = first_channel(bytes)?;
        let grey = |&level| ((usize::from(level) * 255 + count / 2) / (count - 1)) as u8;
        GrayImage::from_raw(width, height, levels.iter().map(grey).collect()).map(DynamicImage::from)
    };
    Ok((image.context("the TIFF has too few pixels")?, orientation.unwrap_or(Orientation::NoTransforms)))
}

/// The decoder refuses to unpack the indices into a palette, but unpacks the same numbers as levels of grey.
fn relabelled_as_grey(bytes: &[u8], decoder: &mut Decoder<Cursor<&[u8]>>) -> Result<Vec<u8>> {
    // The entry is tag 262 with one short, whose value is 3 for a palette and 1 for grey.
    let (entry, value): (&[u8], _) = match decoder.byte_order() {
        ByteOrder::LittleEndian => (&[6, 1, 3, 0, 1, 0, 0, 0, 3, 0], 8),
        ByteOrder::BigEndian => (&[1, 6, 0, 3, 0, 0, 0, 1, 0, 3], 9),
    };
    let directory = decoder.ifd_pointer().context(UNSUPPORTED)?.0 as usize;
    let found = bytes.get(directory..).and_then(|entries| memchr::memmem::find(entries, entry));
    let mut bytes = bytes.to_vec();
    bytes[directory + found.context(UNSUPPORTED)? + value] = 1;
    Ok(bytes)
}

/// Each pixel's first number, and how many different ones there can be.
fn first_channel(bytes: &[u8]) -> Result<(Vec<u16>, usize)> {
    let mut decoder = Decoder::new(Cursor::new(bytes))?;
    let (bits, channels) = match decoder.colortype().context(UNSUPPORTED)? {
        ColorType::Gray(bits) => (usize::from(bits), 1),
        ColorType::Multiband { bit_depth, num_samples: 2 } => (usize::from(bit_depth), 2),
        _ => bail!(UNSUPPORTED),
    };
    let width = decoder.dimensions()?.0 as usize;
    let mut numbers = DecodingResult::U8(Vec::new());
    let layout =
        decoder.read_image_to_buffer(&mut numbers).context("the TIFF is damaged or not supported")?;
    let step = if layout.planes > 1 { 1 } else { channels };
    let pixels = width * decoder.dimensions()?.1 as usize;
    let first = match (numbers, bits) {
        (DecodingResult::U16(numbers), 16) => numbers.into_iter().step_by(step).take(pixels).collect(),
        (DecodingResult::U8(packed), 1 | 2 | 4 | 8) => {
            let unpack = |row: &[u8], bit: usize| (row[bit / 8] << (bit % 8)) >> (8 - bits);
            let rows = packed.chunks_exact((width * step * bits).div_ceil(8));
            let rows = rows.map(|row| (0..width).map(move |x| u16::from(unpack(row, x * step * bits))));
            rows.flatten().take(pixels).collect()
        }
        _ => bail!(UNSUPPORTED),
    };
    Ok((first, 1 << bits))
}

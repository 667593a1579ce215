use image::codecs::jpeg::JpegEncoder;
use image::{ImageEncoder, RgbImage};

use super::*;

const FORMATS: [ImageFormat; 7] = {
    use ImageFormat::*;
    [Jpeg, Png, Pnm, Gif, Bmp, Tiff, WebP]
};

fn picture() -> DynamicImage {
    RgbImage::from_fn(48, 32, |x, y| [x as u8 / 4 * 20, y as u8 / 4 * 30, 90].into()).into()
}

fn encoded(format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    picture().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn assert_shows_picture(bytes: &[u8], case: impl std::fmt::Debug) {
    let decoded = decode(bytes).unwrap().into_rgb8();
    assert_eq!(decoded.dimensions(), (48, 32), "{case:?}");
    let worst = decoded.iter().zip(picture().as_bytes()).map(|(ours, &theirs)| ours.abs_diff(theirs)).max();
    assert!(worst < Some(20), "{case:?}: {worst:?}");
}

#[test]
fn every_format_is_known_by_its_content() {
    for format in FORMATS {
        assert!(starts_an_image(&encoded(format)), "{format:?}");
        assert_shows_picture(&encoded(format), format);
    }
}

#[test]
fn truncated_files_are_errors() {
    for format in FORMATS {
        let bytes = encoded(format);
        for tenths in [0, 1, 5, 8, 9] {
            let decoded = decode(&bytes[..bytes.len() * tenths / 10]);
            assert!(decoded.is_err(), "{format:?} at {tenths} tenths");
        }
    }
}

#[test]
fn stray_bytes_around_a_jpegs_picture_are_harmless() {
    let mut bytes = encoded(ImageFormat::Jpeg);
    let second_header = 4 + usize::from(bytes[5]);
    bytes.splice(second_header..second_header, [1, 2, 3, 4, 5]);
    bytes.extend(b"a motion photo's video");
    assert_shows_picture(&bytes, "stray bytes");
}

#[test]
fn all_eight_exif_orientations_come_out_upright() {
    let upright = picture();
    let as_stored = [
        upright.clone(),
        upright.fliph(),
        upright.rotate180(),
        upright.flipv(),
        upright.rotate90().fliph(),
        upright.rotate270(),
        upright.rotate270().fliph(),
        upright.rotate90(),
    ];
    for (tag, stored) in (1..).zip(as_stored) {
        let exif =
            [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[tag, 0, 0, 0, 0, 0, 0, 0]].concat();
        let mut bytes = Vec::new();
        let mut encoder = JpegEncoder::new_with_quality(&mut bytes, 95);
        encoder.set_exif_metadata(exif).unwrap();
        stored.write_with_encoder(encoder).unwrap();
        assert_shows_picture(&bytes, tag);
    }
}

#[test]
fn text_that_starts_like_an_image_is_none() {
    for text in ["", "notes", "BMI of each subject", "P1 wore glasses"] {
        assert!(!starts_an_image(text.as_bytes()), "{text}");
    }
    assert!(has_image_ending("face.JPG") && has_image_ending("IMG_1.HEIC"));
}

#[test]
fn an_image_past_the_pixel_limit_is_refused_from_its_header() {
    let error = decode(b"P5 20000 20000 255 ").unwrap_err();
    assert!(error.to_string().contains("20000×20000"), "{error}");
}

/// One grey block of three components. A scan is its components, its band and its bit positions.
fn progressive_jpeg(scans: &[(&[u8], [u8; 3])]) -> Vec<u8> {
    let segment = |marker: u8, body: &[u8]| [&[0xFF, marker, 0, body.len() as u8 + 2], body].concat();
    let one_code = |class: u8| segment(0xC4, &[&[class, 1][..], &[0; 16]].concat());
    let mut parts = vec![
        vec![0xFF, 0xD8],
        segment(0xFE, b"a thumbnail would end in \xFF\xD9"),
        segment(0xDB, &[&[0][..], &[1; 64]].concat()),
        segment(0xC2, &[8, 0, 8, 0, 8, 3, 1, 0x11, 0, 2, 0x11, 0, 3, 0x11, 0]),
        one_code(0x00),
        one_code(0x10),
    ];
    for (components, band) in scans {
        let selectors: Vec<u8> = components.iter().flat_map(|&id| [id, 0]).collect();
        parts.push(segment(0xDA, &[&[components.len() as u8][..], &selectors, band].concat()));
        parts.push(vec![0xFF >> components.len()]);
    }
    parts.push(vec![0xFF, 0xD9]);
    parts.concat()
}

#[test]
fn a_progressive_jpeg_needs_every_scan() {
    let scans: [(&[u8], _); 6] = [
        (&[1, 2, 3], [0, 0, 0x00]),
        (&[1], [1, 5, 0x00]),
        (&[1], [6, 63, 0x00]),
        (&[2], [1, 63, 0x00]),
        (&[3], [1, 63, 0x01]),
        (&[3], [1, 63, 0x10]),
    ];
    let whole = decode(&progressive_jpeg(&scans)).unwrap();
    assert_eq!(whole.as_bytes(), [128; 8 * 8 * 3]);
    for kept in 1..scans.len() {
        let error = decode(&progressive_jpeg(&scans[..kept])).unwrap_err();
        assert!(error.to_string().contains("lacks some of its scans"), "{kept}: {error}");
    }
}

#[test]
fn a_progressive_jpeg_that_is_cut_in_its_last_scan_and_closed_is_an_error() {
    let whole = progressive_jpeg(&[
        (&[1, 2, 3], [0, 0, 0]),
        (&[1], [1, 63, 0]),
        (&[2], [1, 63, 0]),
        (&[3], [1, 63, 0]),
    ]);
    let (start, [_coded, end @ ..]) = whole.split_last_chunk::<3>().unwrap();
    assert!(decode(&whole).is_ok());
    assert!(decode(&[start, end].concat()).unwrap_err().to_string().contains("truncated"));
}

#[test]
fn a_jpeg_that_is_closed_early_or_filled_up_with_zeros_is_an_error() {
    let bytes = encoded(ImageFormat::Jpeg);
    for tail in [&[0xFF, 0xD9][..], &[0; 200]] {
        assert!(decode(&[&bytes[..bytes.len() - 100], tail].concat()).is_err(), "{}", tail.len());
    }
}

/// One row of two pixels. A palette has black, red, and then more black.
fn tiff(bits: u16, photometric: u16, samples: u16, number_format: u16, row: [u8; 8]) -> Vec<u8> {
    let size = [[256, 2], [257, 1], [258, bits], [262, photometric], [273, 8], [277, samples], [278, 1]];
    let strip = [[279, (2 * bits * samples).div_ceil(8)], [339, number_format]];
    let mut entries: Vec<_> =
        size.into_iter().chain(strip).map(|[tag, value]| [tag, 3, 1, 0, value, 0]).collect();
    let mut palette = Vec::new();
    if photometric == 3 {
        palette = vec![0; 3 << bits];
        palette[1] = u16::MAX;
        entries.insert(8, [320, 3, palette.len() as u16, 0, 16 + 2 + 10 * 12 + 4, 0]);
    }
    let words = [&[entries.len() as u16][..], entries.as_flattened(), &[0, 0], &palette].concat();
    [b"II*\0\x10\0\0\0", &row[..], &words.into_iter().flat_map(u16::to_le_bytes).collect::<Vec<_>>()].concat()
}

#[test]
fn a_tiff_may_have_a_palette_or_grey_with_alpha() {
    let pixels = |tiff: Vec<u8>| decode(&tiff).unwrap().into_bytes();
    assert_eq!(pixels(tiff(8, 3, 1, 1, [1, 0, 0, 0, 0, 0, 0, 0])), [255, 0, 0, 0, 0, 0]);
    assert_eq!(pixels(tiff(4, 3, 1, 1, [0x01, 0, 0, 0, 0, 0, 0, 0])), [0, 0, 0, 255, 0, 0]);
    assert_eq!(pixels(tiff(8, 1, 2, 1, [7, 255, 9, 128, 0, 0, 0, 0])), [7, 9]);
    assert_eq!(pixels(tiff(16, 1, 2, 1, [7, 7, 0, 0, 9, 9, 0, 0])), [7, 9]);
    assert_eq!(pixels(tiff(4, 1, 1, 1, [0x1F, 0, 0, 0, 0, 0, 0, 0])), [17, 255]);
    let error = decode(&tiff(32, 1, 1, 3, [0; 8])).unwrap_err().to_string();
    assert!(error.ends_with("not supported: convert it to PNG"), "{error}");
}

//! MNIST and its relatives: a CSV with an image a row, or a pair of IDX files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::GrayImage;

use super::text::{Row, SAMPLE_ROWS, SEPARATORS, rows};
use super::{Content, Entry, Layout, Listing, own_name};
use crate::data::Unreadable;

const SIDE: u32 = 28;
const PIXELS: usize = (SIDE * SIDE) as usize;
/// The start of an IDX file of bytes. The number of its dimensions follows.
pub const IDX: [u8; 3] = [0, 0, 8];
/// The most images in an IDX file, whose images can be far smaller than what is kept for each.
const MAX_IDX_IMAGES: usize = 2_000_000;

fn entry(file: &Path, number: usize, label: String, image: GrayImage) -> Entry {
    let name = format!("{}#{number}", own_name(file));
    Entry { name, person: label, held_out: false, content: Content::Pixels(Box::new(image.into())) }
}

/// The file that holds the labels of an IDX file of images.
pub fn labels_of(images: &Path) -> Option<PathBuf> {
    let name = images.file_name()?.to_str().filter(|name| name.contains("images"))?;
    Some(images.with_file_name(name.replace("images", "labels").replace("idx3", "idx1")))
}

/// The sizes of an IDX file's dimensions, and its bytes.
fn idx<const DIMENSIONS: usize>(bytes: &[u8]) -> Result<([u32; DIMENSIONS], &[u8])> {
    let rest = bytes.strip_prefix(&IDX).and_then(|rest| rest.strip_prefix(&[DIMENSIONS as u8]));
    let rest =
        rest.context(if DIMENSIONS == 1 { "it holds no IDX labels" } else { "it holds no IDX images" })?;
    let (header, values) = rest.split_at_checked(4 * DIMENSIONS).context("it is truncated")?;
    let sizes: [u32; DIMENSIONS] =
        std::array::from_fn(|index| u32::from_be_bytes(header.as_chunks().0[index]));
    let promised: u128 = sizes.map(u128::from).iter().product();
    ensure!(promised > 0, "it is empty");
    ensure!(
        promised == values.len() as u128,
        "it is truncated or damaged: its header promises {promised} bytes, and it has {}",
        values.len()
    );
    Ok((sizes, values))
}

pub fn read_idx(file: &Path, bytes: &[u8], read: impl Fn(&Path) -> Result<Vec<u8>>) -> Result<Listing> {
    let ([count, height, width], pixels) = idx(bytes)?;
    ensure!(count as usize <= MAX_IDX_IMAGES, "its {count} images are past the limit of {MAX_IDX_IMAGES}");
    let labels_file =
        labels_of(file).context("its name needs \"images\" where that of its labels has \"labels\"")?;
    let cannot_read = || format!("cannot read its labels from {labels_file:?}");
    let labels = read(&labels_file).with_context(cannot_read)?;
    let ([labelled], labels) = idx(&labels).with_context(cannot_read)?;
    ensure!(labelled == count, "it has {count} images, and {labels_file:?} has {labelled} labels");

    let mut listing = Listing::new(Layout::Mnist);
    for ((pixels, label), number) in pixels.chunks_exact(pixels.len() / labels.len()).zip(labels).zip(1..) {
        let image = GrayImage::from_raw(width, height, pixels.into()).context("it has too few pixels")?;
        listing.entries.push(entry(file, number, label.to_string(), image));
    }
    listing.tables.push(labels_file);
    Ok(listing)
}

/// `None` if no separator cuts the text into rows as wide as an image.
pub fn read_csv(file: &Path, text: &str) -> Result<Option<Listing>> {
    let has_wide_rows = |&separator: &u8| {
        let mut lines = text.lines().take(SAMPLE_ROWS);
        lines.any(|line| memchr::memchr_iter(separator, line.as_bytes()).count() + 1 >= PIXELS)
            && rows(text, separator).take(SAMPLE_ROWS).flatten().any(|row| is_image(&row))
    };
    let Some(separator) = SEPARATORS.into_iter().chain([b' ']).find(has_wide_rows) else { return Ok(None) };
    let top: Vec<Row> = rows(text, separator).take(SAMPLE_ROWS).collect::<Result<_>>()?;
    let (above, images) = top.split_at(top.iter().position(is_image).unwrap_or(0));
    let header = above.iter().rfind(|row| row.width() >= PIXELS);
    // The rows may be sorted by their labels, so those at the top do not show what a column holds.
    let stride = text.lines().count() / SAMPLE_ROWS + 1;
    let spread: Vec<&str> = text.lines().step_by(stride).collect();
    let spread: Vec<Row> = rows(&spread.join("\n"), separator).flatten().filter(is_image).collect();
    let (label, first_pixel) = columns(header, &images[0], &spread)?;
    let width = header.map_or(0, Row::width).max(label + 1).max(first_pixel + PIXELS);
    // A damaged first row must not pass for a title.
    let first_line = above.iter().find(|row| row.width() > 1 && holds_levels(row)).unwrap_or(&images[0]).line;

    let mut listing = Listing::new(Layout::Mnist);
    let mut number = 0;
    for row in rows(text, separator) {
        let row = row?;
        if row.line < first_line || header.is_some_and(|header| header.is_like(&row)) {
            continue;
        }
        number += 1;
        let read = || {
            let is_whole = (first_pixel + PIXELS..=width).contains(&row.width());
            ensure!(is_whole, "it has {} cells, not {width}", row.width());
            let label = row.label(label).context("it has no label")?;
            let pixels = (first_pixel..first_pixel + PIXELS).map(|column| row.cell(column)).map(|cell| {
                level(cell).with_context(|| format!("the pixel {cell:?} is no whole number from 0 to 255"))
            });
            let image = GrayImage::from_raw(SIDE, SIDE, pixels.collect::<Result<_>>()?);
            Ok(entry(file, number, label, image.context("it has too few pixels")?))
        };
        match read() {
            Ok(entry) => listing.entries.push(entry),
            Err(error) => listing.ignored.unreadable.push(Unreadable::new(file, Some(row.line), &error)),
        }
    }
    Ok(Some(listing))
}

fn level(cell: &str) -> Option<u8> {
    let as_float = || cell.parse::<f64>().ok().filter(|&number| number == f64::from(number as u8));
    cell.parse().ok().or_else(|| as_float().map(|number| number as u8))
}

/// A header that numbers the columns has numbers too, but most are past 255.
fn holds_levels(row: &Row) -> bool {
    let is_level = |&column: &usize| row.cell(column).parse::<f64>().is_ok_and(|number| number <= 255.0);
    2 * row.filled().filter(is_level).count() > row.filled().count()
}

fn is_image(row: &Row) -> bool {
    row.width() >= PIXELS && holds_levels(row)
}

/// The column of the label, and that of the first pixel.
fn columns(header: Option<&Row>, top: &Row, images: &[Row]) -> Result<(usize, usize)> {
    let named = header.and_then(|header| header.label_column(header.filled()).map(|label| (header, label)));
    match named {
        Some((header, label)) if label + PIXELS < header.width() => return Ok((label, label + 1)),
        Some((_, label)) if label >= PIXELS => return Ok((label, label - PIXELS)),
        _ => {}
    }
    let first = match header {
        Some(header) => header.filled().next(),
        None => images.iter().filter_map(|row| row.filled().next()).min(),
    };
    let first = first.unwrap_or(0);
    let whole: Vec<&Row> = images.iter().filter(|row| row.width() == first + PIXELS + 1).collect();
    ensure!(
        !whole.is_empty(),
        "line {} has {} cells, where MNIST has {PIXELS} pixels and a label",
        top.line,
        top.filled().count()
    );
    // A corner of an image is nearly always background, and else reaches levels that no label does.
    let is_corner = |column| {
        let mut levels = whole.iter().map(|row| level(row.cell(column)));
        let zeros = levels.clone().filter(|&level| level == Some(0)).count();
        10 * zeros >= 9 * whole.len() || levels.any(|level| level >= Some(100))
    };
    match (is_corner(first), is_corner(first + PIXELS)) {
        (false, true) => Ok((first, first + 1)),
        (true, false) => Ok((first + PIXELS, first)),
        _ => bail!("the label may be the first or the last column: add a header that calls it \"label\""),
    }
}

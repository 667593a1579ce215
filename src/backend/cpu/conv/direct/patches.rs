//! Lays the windows behind some sums out as a matrix, with a row a window and `[tap][channel]` as columns.

use std::ops::Range;

use crate::backend::cpu::conv::source::Source;
use crate::backend::cpu::vector::{LANES, groups, store, vectorised};
use crate::tape::instruction::{ConvShape, Unfolding};
use crate::tape::{Shape, Window};

/// The most columns that are copied at once.
pub const MAX_COLUMNS: usize = 256;

#[derive(Clone, Copy)]
pub struct Pixel {
    pub image: usize,
    pub y: usize,
    pub x: usize,
}

/// Some pixels of a batch of maps. Each stands for a square of sums, whose `side` is 2 under a pool and else 1.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub map: Shape,
    pub pixels: &'a Range<usize>,
    pub side: usize,
}

/// Visits each sum of a run, with its row in the matrix.
#[inline(always)]
pub fn each_pixel(Run { map, pixels, side }: Run, mut visit: impl FnMut(usize, Pixel)) {
    let first = pixels.start;
    let (mut image, mut y, mut x) =
        (first / map.pixels(), first % map.pixels() / map.width, first % map.width);
    for index in 0..pixels.len() {
        for corner in 0..side * side {
            visit(
                index * side * side + corner,
                Pixel { image, y: y * side + corner / 2, x: x * side + corner % 2 },
            );
        }
        x += 1;
        if x == map.width {
            (x, y) = (0, y + 1);
            if y == map.height {
                (y, image) = (0, image + 1);
            }
        }
    }
}

/// The columns that are not padding.
pub fn depth(shape: &ConvShape) -> usize {
    shape.unfolding.map_or(shape.depth(), |it| it.height * it.width * it.image.channels)
}

/// Copies some columns of the rows that [`each_pixel`] counts. Returns the matrix's pitch.
/// A last group's columns past [`depth`] are left as they were.
pub fn copy(shape: &ConvShape, input: Source, run: Run, columns: Range<usize>, target: &mut [f32]) -> usize {
    let pitch = run.pixels.len() * run.side * run.side * LANES;
    if let Some(unfolding) = shape.unfolding {
        unfold(unfolding, input.values, run, columns, target, pitch);
        return pitch;
    }
    let (Shape { height, width, channels }, Window { size, stride, padding }) = (shape.input, shape.window);
    let mut column = columns.start;
    while column < columns.end {
        let (tap, channel) = (column / channels, column % channels);
        let (down, across, len) = (tap / size, tap % size, (channels - channel).min(columns.end - column));
        let target = &mut target[(column - columns.start) / LANES * pitch..];
        vectorised!(|simd| {
            each_pixel(
                run,
                #[inline(always)]
                |row, pixel| {
                    let y = (pixel.y * stride + down).wrapping_sub(padding);
                    let x = (pixel.x * stride + across).wrapping_sub(padding);
                    let target = &mut target[row * LANES..];
                    if y < height && x < width {
                        return input.copy(
                            simd,
                            pixel.image * height + y,
                            x,
                            &(channel..channel + len),
                            target,
                            pitch,
                        );
                    }
                    for at in groups(len) {
                        store(target, at / LANES * pitch, [0.0; LANES]);
                    }
                },
            );
        });
        column += len;
    }
    pitch
}

/// The image has too few channels for vectors, so each element is moved alone.
fn unfold(
    Unfolding { image, height, width, stride, padding }: Unfolding,
    input: &[f32],
    run: Run,
    columns: Range<usize>,
    target: &mut [f32],
    pitch: usize,
) {
    // For each column: its tap's row and column, and its distance from the window's first element.
    let mut places = [(0, 0, 0); MAX_COLUMNS];
    let places = &mut places[..columns.len()];
    for (place, column) in places.iter_mut().zip(columns) {
        let (down, along) = (column / (width * image.channels), column % (width * image.channels));
        *place = (down, along / image.channels, down * image.width * image.channels + along);
    }
    each_pixel(run, |row, pixel| {
        let [top, left] = [pixel.y, pixel.x].map(|it| (it * stride).wrapping_sub(padding));
        let first =
            (pixel.image * image.height).wrapping_add(top).wrapping_mul(image.width).wrapping_add(left);
        let first = first.wrapping_mul(image.channels);
        let whole =
            top < (image.height + 1).saturating_sub(height) && left < (image.width + 1).saturating_sub(width);
        for (group, places) in places.chunks(LANES).enumerate() {
            let values = target[group * pitch + row * LANES..][..LANES].iter_mut().zip(places);
            if whole {
                values.for_each(|(value, &(.., offset))| *value = input[first + offset]);
            } else {
                for (value, &(down, across, offset)) in values {
                    let inside =
                        top.wrapping_add(down) < image.height && left.wrapping_add(across) < image.width;
                    *value = if inside { input[first.wrapping_add(offset)] } else { 0.0 };
                }
            }
        }
    });
}

//! Antialiased resizing of 8-bit images.
//!
//! A general library works out its weights for each image, and filters across a row one pixel at a time. For a
//! face that takes half as long as decoding it. Here the weights are kept, and both passes add up whole rows.

use std::cell::RefCell;
use std::ops::Range;

use crate::dispatch::vectorised;

/// A sum of weighted bytes has to fit in 32 bits.
const MAX_SHIFT: u32 = 21;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Bilinear,
    /// Catmull and Rom's.
    Bicubic,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        match self {
            _ if distance >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - distance,
            Self::Bicubic if distance < 1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
            Self::Bicubic => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5,
        }
    }
}

/// One direction of a resize: `length` pixels from `start` on, of the `source` that there are, become `target`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub source: usize,
    pub start: f64,
    pub length: f64,
    pub target: usize,
    pub filter: Filter,
}

/// For each pixel of the target, the first source pixel that it reads and where its weights lie.
struct Taps {
    stretch: Stretch,
    spans: Vec<(usize, Range<usize>)>,
    /// In fixed point, with as many bits as the largest leaves room for.
    weights: Vec<i16>,
    shift: u32,
}

impl Taps {
    fn new(stretch: Stretch) -> Self {
        let Stretch { source, start, length, target, filter } = stretch;
        let scale = (start + length - start) / target as f64;
        let (reach, narrowing) = (filter.radius() * scale.max(1.0), scale.max(1.0).recip());
        let (mut spans, mut exact) = (Vec::new(), Vec::new());
        for pixel in 0..target {
            let middle = start + (pixel as f64 + 0.5) * scale;
            let weight = |at: usize| filter.at(((at as f64 - (middle - 0.5)) * narrowing).abs());
            let mut near = (middle - reach) as usize..source.min((middle + reach).ceil() as usize);
            near.start = near.clone().find(|&at| weight(at) != 0.0).unwrap_or(near.start);
            near.end = near.clone().rfind(|&at| weight(at) != 0.0).map_or(near.start, |last| last + 1);
            let total: f64 = near.clone().map(weight).sum();
            spans.push((near.start, exact.len()..exact.len() + near.len()));
            exact.extend(near.map(|at| weight(at) / total));
        }
        let fixed = |weight: f64, shift: u32| (weight * f64::from(1 << shift)).round();
        let largest = exact.iter().copied().fold(0.0, f64::max);
        let shift = (1..=MAX_SHIFT).rfind(|&shift| fixed(largest, shift) <= i16::MAX.into()).unwrap_or(1);
        Self { stretch, spans, weights: exact.into_iter().map(|it| fixed(it, shift) as i16).collect(), shift }
    }

    /// Resizes down the columns. A pixel is `channels` rows high.
    fn apply(&self, source: &[u8], width: usize, channels: usize, target: &mut [u8]) {
        vectorised!({
            match width {
                16.. => self.add_rows::<16>(source, width, channels, target),
                _ => self.add_rows::<1>(source, width, channels, target),
            }
        });
    }

    #[inline(always)]
    fn add_rows<const N: usize>(&self, source: &[u8], width: usize, channels: usize, target: &mut [u8]) {
        let pitch = channels * width;
        for ((first, span), rows) in self.spans.iter().zip(target.chunks_exact_mut(pitch)) {
            let weights = &self.weights[span.clone()];
            for at in blocks::<N>(pitch) {
                let mut sums = [1 << (self.shift - 1); N];
                for (row, &weight) in (*first..).zip(weights) {
                    for (sum, &level) in sums.iter_mut().zip(&source[row * pitch + at..][..N]) {
                        *sum += i32::from(level) * i32::from(weight);
                    }
                }
                for (level, sum) in rows[at..][..N].iter_mut().zip(sums) {
                    *level = (sum >> self.shift).clamp(0, 255) as u8;
                }
            }
        }
    }
}

/// The starts of blocks that cover `length`, which is at least one block. The last may overlap the one before it.
#[inline(always)]
fn blocks<const N: usize>(length: usize) -> impl Iterator<Item = usize> {
    (0..length.div_ceil(N)).map(move |block| (block * N).min(length - N))
}

/// Turns rows of `width` bytes into columns.
fn transpose(source: &[u8], width: usize, target: &mut [u8]) {
    const SIDE: usize = 16;
    let height = source.len() / width;
    if width.min(height) < SIDE {
        return (0..source.len()).for_each(|at| target[at % width * height + at / width] = source[at]);
    }
    vectorised!({
        for top in blocks::<SIDE>(height) {
            for left in blocks::<SIDE>(width) {
                let mut tile = [[0; SIDE * SIDE]; 2];
                for (row, bytes) in tile[0].chunks_exact_mut(SIDE).enumerate() {
                    bytes.copy_from_slice(&source[(top + row) * width + left..][..SIDE]);
                }
                // A riffle turns a byte's place by one bit, so four of them swap its row and its column.
                for _ in 0..2 {
                    let [even, odd] = &mut tile;
                    riffle(even, odd);
                    riffle(odd, even);
                }
                for (row, bytes) in tile[0].chunks_exact(SIDE).enumerate() {
                    target[(left + row) * height + top..][..SIDE].copy_from_slice(bytes);
                }
            }
        }
    });
}

#[inline(always)]
fn riffle<const N: usize>(source: &[u8; N], target: &mut [u8; N]) {
    for at in 0..N / 2 {
        (target[2 * at], target[2 * at + 1]) = (source[at], source[N / 2 + at]);
    }
}

/// What a thread keeps from one image to the next.
#[derive(Default)]
struct Kept {
    taps: [Option<Taps>; 2],
    between: [Vec<u8>; 2],
}

/// `source` and `target` hold `channels` bytes a pixel, row by row.
pub fn resize(source: &[u8], channels: usize, down: Stretch, across: Stretch, target: &mut [u8]) {
    thread_local!(static KEPT: RefCell<Kept> = RefCell::default());
    KEPT.with_borrow_mut(|Kept { taps: [vertical, horizontal], between: [rows, columns] }| {
        let [vertical, horizontal] = [(vertical, down), (horizontal, across)].map(|(taps, stretch)| {
            taps.take_if(|taps| taps.stretch != stretch);
            taps.get_or_insert_with(|| Taps::new(stretch))
        });
        let width = across.source * channels;
        rows.resize(down.target * width, 0);
        columns.resize(rows.len(), 0);
        vertical.apply(source, width, 1, rows);
        transpose(rows, width, columns);
        rows.resize(target.len(), 0);
        horizontal.apply(columns, down.target, channels, rows);
        transpose(rows, down.target, target);
    });
}

#[cfg(test)]
mod tests {
    use fast_image_resize::images::{TypedImage, TypedImageRef};
    use fast_image_resize::pixels::{U8, U8x3};
    use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
    use proptest::prelude::*;

    use super::super::testing::seeded;
    use super::*;
    use crate::random::{Purpose, Random};

    fn by_the_crate<P: PixelTrait>(source: &[u8], down: Stretch, across: Stretch, target: &mut [u8]) {
        let source =
            TypedImageRef::<P>::from_buffer(across.source as u32, down.source as u32, source).unwrap();
        let mut target = TypedImage::from_buffer(across.target as u32, down.target as u32, target).unwrap();
        let filter =
            if down.filter == Filter::Bicubic { FilterType::CatmullRom } else { FilterType::Bilinear };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let options = options.crop(across.start, down.start, across.length, down.length);
        Resizer::new().resize_typed(&source, &mut target, &options).unwrap();
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_byte_is_that_of_fast_image_resize(
            sources in proptest::array::uniform2(prop_oneof![1..40_usize, 1..600_usize, Just(112)]),
            targets in proptest::array::uniform2(prop_oneof![1..150_usize, Just(112)]),
            margin in prop_oneof![Just(0.0), 0.0..0.2],
            (is_colour, is_cubic, seed) in any::<(bool, bool, u64)>(),
        ) {
            let filter = if is_cubic { Filter::Bicubic } else { Filter::Bilinear };
            let [down, across] = [0, 1].map(|axis| {
                let (source, target) = (sources[axis], targets[axis]);
                let start = margin * source as f64;
                Stretch { source, start, length: source as f64 - 2.0 * start, target, filter }
            });
            let (channels, mut random) = (if is_colour { 3 } else { 1 }, Random::new(seed, Purpose::Validation, 0));
            let source: Vec<u8> = (0..channels * sources[0] * sources[1]).map(|_| random.word() as u8).collect();
            let mut results = [0; 2].map(|_| vec![0; channels * targets[0] * targets[1]]);
            resize(&source, channels, down, across, &mut results[0]);
            let expected = if is_colour { by_the_crate::<U8x3> } else { by_the_crate::<U8> };
            expected(&source, down, across, &mut results[1]);
            prop_assert!(results[0] == results[1]);
        }
    }
}

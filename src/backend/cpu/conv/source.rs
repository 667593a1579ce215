//! The maps that a pass reads, pixel by pixel.

use std::ops::Range;

use pulp::Simd;

use crate::backend::cpu::ahead::Lines;
use crate::backend::cpu::memory::Frame;
use crate::backend::cpu::norm::Affine;
use crate::backend::cpu::registers::{Mask, masked};
use crate::backend::cpu::vector::{LANES, barrier, groups, load, store, vectorised};
use crate::tape::instruction::{Activation, ConvShape, Normed};
use crate::tape::{Buffer, Shape};

/// The same bit in every lane.
#[inline(always)]
pub fn filled(bit: usize) -> Mask {
    if bit == 1 { Mask::MAX } else { 0 }
}

/// A batch of maps. Behind an activation it is the sums' gradient, which is stored only as the output's
/// gradient and winners.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub shape: Shape,
    pub values: &'a [f32],
    affine: Option<Affine<'a>>,
    activation: Activation,
    winners: &'a [u8],
}

impl<'a> Source<'a> {
    pub fn input(shape: &ConvShape, input: Buffer, normed: Option<Normed>, frame: &'a Frame) -> Self {
        let affine = normed.map(|it| Affine::new(it, frame));
        Self {
            shape: shape.input,
            values: frame.read(input),
            affine,
            activation: Activation::Identity,
            winners: &[],
        }
    }

    pub fn sums_gradient(
        shape: &ConvShape,
        output_gradient: Buffer,
        winners: Option<Buffer>,
        frame: &'a Frame,
    ) -> Self {
        let (values, winners) =
            (frame.read(output_gradient), winners.map(|it| frame.read(it)).unwrap_or_default());
        Self { shape: shape.sums, values, affine: None, activation: shape.activation, winners }
    }

    /// The cache lines behind some rows.
    pub fn lines(&self, rows: Range<usize>) -> Lines {
        Lines::new(self.values, super::stored(self.shape, self.activation, rows))
    }

    /// Some channels of a rectangle of pixels, with the distances between its rows and between its columns.
    /// They are written to `stage` unless they are stored. Rows count through the whole batch.
    pub fn rectangle<'b>(
        &'b self,
        [top, left]: [usize; 2],
        [rows, columns]: [usize; 2],
        channels: &Range<usize>,
        stage: &'b mut [f32],
    ) -> (&'b [f32], [usize; 2]) {
        let (by_column, by_row, len) =
            (self.shape.channels, self.shape.width * self.shape.channels, channels.len());
        let first = top * by_row + left * by_column + channels.start;
        if self.activation == Activation::Identity && self.affine.is_none() {
            return (&self.values[first..], [by_row, by_column]);
        }
        vectorised!(|simd| {
            let (source, channels, stage) = (*self, channels.clone(), &mut *stage);
            for y in 0..rows {
                let stage = &mut stage[y * columns * len..][..columns * len];
                if let Some(affine) = source.affine {
                    let raw = &source.values[first + y * by_row..];
                    for at in groups(len) {
                        let affine = affine.group(channels.start + at);
                        for x in 0..columns {
                            store(stage, x * len + at, affine.rectified(load(raw, x * by_column + at)));
                            barrier();
                        }
                    }
                    continue;
                }
                for x in 0..columns {
                    source.copy(simd, top + y, left + x, &channels, &mut stage[x * len..][..len], LANES);
                }
            }
        });
        (stage, [columns * len, len])
    }

    #[inline(always)]
    fn raw(&self, row: usize, x: usize, channels: &Range<usize>) -> &'a [f32] {
        let start = (row * self.shape.width + x) * self.shape.channels + channels.start;
        &self.values[start..start + channels.len()]
    }

    /// Writes some channels of a pixel, a group every `pitch`. An MFM's partners come together.
    #[inline(always)]
    pub fn copy(
        &self,
        simd: impl Simd,
        row: usize,
        x: usize,
        channels: &Range<usize>,
        target: &mut [f32],
        pitch: usize,
    ) {
        if self.activation == Activation::Identity {
            let raw = self.raw(row, x, channels);
            match self.affine.map(|it| it.part(channels.start, raw.len())) {
                Some(affine) => {
                    for at in groups(raw.len()) {
                        store(target, at / LANES * pitch, affine.group(at).rectified(load(raw, at)));
                    }
                }
                None => {
                    for at in groups(raw.len()) {
                        store::<_, LANES>(target, at / LANES * pitch, load(raw, at));
                    }
                }
            }
            return;
        }
        let pooled = self.activation == Activation::MfmPool;
        let pixel =
            if pooled { row / 2 * (self.shape.width / 2) + x / 2 } else { row * self.shape.width + x };
        let start = (pixel * self.shape.channels + channels.start) / 2;
        let gradient = &self.values[start..][..channels.len() / 2];
        for at in groups(gradient.len()) {
            let (half, here) = if pooled {
                let bytes: [u8; 8] = load(self.winners, (start + at) / 2);
                let plane = |plane: usize| Mask::from_le_bytes([bytes[plane], bytes[4 + plane]]);
                (plane(0), !(plane(1) ^ filled(x % 2) | plane(2) ^ filled(row % 2)))
            } else {
                (Mask::from_le_bytes(load(self.winners, (start + at) / 8)), Mask::MAX)
            };
            let gradient = load(gradient, at);
            store(target, 2 * at / LANES * pitch, masked(simd, gradient, here & !half));
            store(target, (2 * at / LANES + 1) * pitch, masked(simd, gradient, here & half));
        }
    }
}

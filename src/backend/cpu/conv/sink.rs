//! From sums to a pass's result, while they are in cache.

use std::ops::Range;

use pulp::Simd;

use super::source::filled;
use crate::backend::cpu::ahead::Lines;
use crate::backend::cpu::memory::Frame;
use crate::backend::cpu::parallel::Shared;
use crate::backend::cpu::pointwise::gated;
use crate::backend::cpu::registers::{Mask, contest};
use crate::backend::cpu::vector::{LANES, Lanes, groups, lanewise, load, store, vectorised};
use crate::tape::Shape;
use crate::tape::instruction::{Activation, Conv, ConvDataGradient};

/// The sums behind a run of output pixels, and the distances within them.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub values: &'a [f32],
    pub group: usize,
    /// To the next sum of a row. Under a pool that is within the window.
    pub right: usize,
    pub down: usize,
    /// Under a pool, to the next window.
    pub window: usize,
}

/// result = ReLU, if asked, of activation(sums · gain + bias) + residual.
pub struct Sink<'a> {
    /// Of the sums.
    pub shape: Shape,
    pub activation: Activation,
    gain: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    relu: bool,
    result: Shared<'a, f32>,
    /// Empty if none are kept.
    winners: Shared<'a, u8>,
}

impl<'a> Sink<'a> {
    pub fn output(it: &Conv, frame: &'a Frame) -> Self {
        let [gain, bias, residual] = [it.gain, it.bias, it.residual].map(|it| it.map(|it| frame.read(it)));
        let winners = Shared::new(it.winners.map(|winners| frame.write(winners)).unwrap_or_default());
        let (shape, activation, result) =
            (it.shape.sums, it.shape.activation, Shared::new(frame.write(it.output)));
        Self { shape, activation, gain, bias, residual, relu: it.relu, result, winners }
    }

    pub fn input_gradient(it: &ConvDataGradient, frame: &'a Frame) -> Self {
        Self {
            shape: it.shape.input,
            activation: Activation::Identity,
            gain: None,
            bias: None,
            residual: it.addend.map(|addend| frame.read(addend)),
            relu: false,
            result: Shared::new(frame.write(it.input_gradient)),
            winners: Shared::new(&mut []),
        }
    }

    /// The cache lines of the result and of the residual, behind some rows of sums.
    pub fn lines(&self, rows: Range<usize>) -> [Lines; 2] {
        let run = super::stored(self.shape, self.activation, rows);
        [
            Lines::new(self.result.address(), run.clone()),
            self.residual.map_or(Lines::NONE, |it| Lines::new(it, run)),
        ]
    }

    /// Finishes some filters of a run of the result's pixels, and of the runs below it in so many `rows`.
    ///
    /// # Safety
    /// No other task may finish the same filters of one of these pixels. `pixels` is not empty, and `filters`
    /// is whole groups of the result's channels.
    pub unsafe fn finish(&self, sums: Sums, pixels: Range<usize>, rows: usize, filters: Range<usize>) {
        vectorised!(|simd| {
            // SAFETY: the caller's promise is the same.
            unsafe {
                match self.activation {
                    Activation::Identity => {
                        self.finish_as(simd, Activation::Identity, sums, pixels, rows, filters)
                    }
                    Activation::Mfm => self.finish_as(simd, Activation::Mfm, sums, pixels, rows, filters),
                    Activation::MfmPool => {
                        self.finish_as(simd, Activation::MfmPool, sums, pixels, rows, filters)
                    }
                }
            }
        });
    }

    /// The activation is a constant in each copy of this.
    ///
    /// # Safety
    /// As for [`Self::finish`].
    #[inline(always)]
    unsafe fn finish_as(
        &self,
        simd: impl Simd,
        activation: Activation,
        sums: Sums,
        pixels: Range<usize>,
        rows: usize,
        filters: Range<usize>,
    ) {
        let partners = super::partners(activation);
        let step = if activation == Activation::MfmPool { sums.window } else { sums.right };
        let (len, bytes) = (filters.len() / partners, activation.winner_bytes());
        let (relu, residual, width) = (self.relu, self.residual, self.shape.channels);
        let terms = Terms {
            simd,
            sums,
            gain: self.gain.map(|it| &it[filters.start..][..len * partners]),
            bias: self.bias.map(|it| &it[filters.start..][..len * partners]),
        };
        let pool = super::pooling(activation);
        let (mut y, mut x, line, count) = (0, 0, self.shape.width / pool, pixels.len());
        while y < rows {
            let (own, start) = (
                y * pool * sums.down + x * step,
                ((pixels.start + y * line + x) * width + filters.start) / partners,
            );
            (y, x) = if x + 1 < count { (y, x + 1) } else { (y + 1, 0) };
            let residual = residual.map(|it| &it[start..][..len]);
            // SAFETY: these channels of this pixel are the caller's alone, and so are their winners.
            let (result, winners) = unsafe {
                let kept = if self.winners.is_empty() { 0 } else { bytes };
                (self.result.part(start, len), self.winners.part(start / 8 * kept, len / 8 * kept))
            };
            for at in groups(len) {
                let mut value = match activation {
                    Activation::Identity => terms.biased(own, at),
                    Activation::Mfm => {
                        let (best, half) = terms.mfm(own, at);
                        if !winners.is_empty() {
                            store(winners, at / 8, half.to_le_bytes());
                        }
                        best
                    }
                    Activation::MfmPool => {
                        let (best, planes) = terms.pooled(own, at);
                        if !winners.is_empty() {
                            store(winners, at / 2, planes);
                        }
                        best
                    }
                };
                if let Some(residual) = residual {
                    let residual: Lanes = load(residual, at);
                    value = lanewise(|lane| value[lane] + residual[lane]);
                }
                if relu {
                    value = lanewise(|lane| gated(value[lane], value[lane]));
                }
                store(result, at, value);
            }
        }
    }
}

/// A task's sums, with the gain and bias of its filters.
struct Terms<'a, S> {
    simd: S,
    sums: Sums<'a>,
    gain: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
}

impl<S: Simd> Terms<'_, S> {
    #[inline(always)]
    fn biased(&self, pixel: usize, filter: usize) -> Lanes {
        let mut value: Lanes = load(self.sums.values, pixel + filter / LANES * self.sums.group);
        if let Some(gain) = self.gain {
            let gain: Lanes = load(gain, filter);
            value = lanewise(|lane| value[lane] * gain[lane]);
        }
        if let Some(bias) = self.bias {
            let bias: Lanes = load(bias, filter);
            value = lanewise(|lane| value[lane] + bias[lane]);
        }
        value
    }

    #[inline(always)]
    fn mfm(&self, pixel: usize, channel: usize) -> (Lanes, Mask) {
        contest(self.simd, self.biased(pixel, 2 * channel), self.biased(pixel, 2 * channel + LANES))
    }

    /// Returns the winners too, in the layout of [`Activation::MfmPool`].
    #[inline(always)]
    fn pooled(&self, pixel: usize, channel: usize) -> (Lanes, [u8; 8]) {
        let (mut best, mut half) = self.mfm(pixel, channel);
        let (mut column, mut row) = (0, 0);
        for corner in 1..4 {
            let offset = corner % 2 * self.sums.right + corner / 2 * self.sums.down;
            let (candidate, its_half) = self.mfm(pixel + offset, channel);
            let won;
            (best, won) = contest(self.simd, best, candidate);
            half = half & !won | its_half & won;
            column = column & !won | won & filled(corner % 2);
            row = row & !won | won & filled(corner / 2);
        }
        let [half, column, row] = [half.to_le_bytes(), column.to_le_bytes(), row.to_le_bytes()];
        (best, [half[0], column[0], row[0], 0, half[1], column[1], row[1], 0])
    }
}

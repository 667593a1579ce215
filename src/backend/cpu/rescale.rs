//! Brings rows to one length. A bundle of filters has one row in each lane.

use rayon::prelude::*;

use super::memory::Frame;
use super::vector::{LANES, Lanes, groups, lanewise, load, store, vectorised};
use crate::tape::Loss;
use crate::tape::instruction::{Rescale, RescaleGradient, Rows};

const SMALLEST_LENGTH: f32 = Loss::SMALLEST_LENGTH as f32;

/// The elements of a row, or of a bundle of them.
fn span(rows: Rows) -> usize {
    if rows.are_filters { LANES * rows.width } else { rows.width }
}

/// For each lane, the dot product of the rows that it belongs to.
#[inline(always)]
fn dots(rows: Rows, left: &[f32], right: &[f32]) -> Lanes {
    let mut sums = [0.0; LANES];
    for at in groups(left.len()) {
        let (left, right): (Lanes, Lanes) = (load(left, at), load(right, at));
        sums = lanewise(|lane| sums[lane] + left[lane] * right[lane]);
    }
    if rows.are_filters { sums } else { [sums.iter().sum(); LANES] }
}

#[inline(always)]
fn factors(rows: Rows, squares: Lanes) -> Lanes {
    lanewise(|lane| rows.length as f32 / squares[lane].sqrt().max(SMALLEST_LENGTH))
}

pub fn forward(&Rescale { input: rows, output }: &Rescale, frame: &Frame) {
    let inputs = frame.read::<f32>(rows.values).par_chunks(span(rows));
    inputs.zip(frame.write::<f32>(output).par_chunks_mut(span(rows))).for_each(|(input, output)| {
        vectorised!({
            let factors = factors(rows, dots(rows, input, input));
            for at in groups(input.len()) {
                let run: Lanes = load(input, at);
                store(output, at, lanewise(|lane| run[lane] * factors[lane]));
            }
        });
    });
}

pub fn gradient(it: &RescaleGradient, frame: &Frame) {
    let (rows, gradients) = (it.input, frame.write::<f32>(it.input_gradient));
    if let Some(given) = it.output_gradient {
        gradients.copy_from_slice(frame.read(given));
    }
    let inputs = frame.read::<f32>(rows.values).par_chunks(span(rows));
    inputs.zip(gradients.par_chunks_mut(span(rows))).for_each(|(input, gradient)| {
        vectorised!({
            let (squares, along) = (dots(rows, input, input), dots(rows, input, gradient));
            // A row of fixed length cannot move along itself.
            let shares = lanewise(|lane| {
                if squares[lane].sqrt() > SMALLEST_LENGTH { along[lane] / squares[lane] } else { 0.0 }
            });
            let factors = factors(rows, squares);
            for at in groups(input.len()) {
                let (run, given): (Lanes, Lanes) = (load(input, at), load(gradient, at));
                store(
                    gradient,
                    at,
                    lanewise(|lane| (given[lane] - shares[lane] * run[lane]) * factors[lane]),
                );
            }
        });
    });
}

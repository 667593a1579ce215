//! Max-pooling, with or without each window's mean, and the mean over a map.

use std::ops::Range;

use pulp::Simd;
use rayon::prelude::*;

use super::memory::Frame;
use super::norm::Affine;
use super::parallel::with_optional;
use super::registers::challenge;
use super::vector::{LANES, Lanes, groups, lanewise, load, prefetch, store, vectorised};
use crate::tape::instruction::{AveragePool, MaxPool};
use crate::tape::{Shape, Window};

/// Along one axis, the taps of the window at `position` that lie on a map of that `side`.
#[inline(always)]
fn taps_inside(window: Window, position: usize, side: usize) -> Range<usize> {
    let start = position * window.stride;
    window.padding.saturating_sub(start)..window.size.min(side + window.padding - start)
}

/// Along one axis, the windows that cover a `position` of the map, of so many.
#[inline(always)]
fn covering(window: Window, position: usize, windows: usize) -> Range<usize> {
    let padded = position + window.padding;
    (padded + 1).saturating_sub(window.size).div_ceil(window.stride)..windows.min(padded / window.stride + 1)
}

pub fn max(it: &MaxPool, frame: &Frame) {
    let (input, line) = (frame.read(it.large.buffer), it.small.shape.width * it.small.shape.channels);
    let affine = it.normed.map(|it| Affine::new(it, frame));
    let winners = it.winners.map(|winners| frame.write(winners)).unwrap_or_default();
    with_optional(frame.write(it.small.buffer), winners, line, |row, output, winners| {
        vectorised!(|simd| { max_row(simd, *it, input, affine, row, output, winners) });
    });
}

#[inline(always)]
fn max_row(
    simd: impl Simd,
    it: MaxPool,
    input: &[f32],
    affine: Option<Affine>,
    row: usize,
    output: &mut [f32],
    winners: &mut [u8],
) {
    let (large @ Shape { channels, .. }, small, window) = (it.large.shape, it.small.shape, it.window);
    let (image, y) = (row / small.height, row % small.height);
    let (down, tap_share) = (taps_inside(window, y, large.height), (window.taps() as f32).recip());
    for x in 0..small.width {
        let across = taps_inside(window, x, large.width);
        for at in groups(channels) {
            let affine = affine.as_ref().map(
                #[inline(always)]
                |affine| affine.group(at),
            );
            let (mut best, mut sum) = ([f32::NEG_INFINITY; LANES], [0.0; LANES]);
            let mut taps = [(down.start * window.size + across.start) as u32; LANES];
            for tap_y in down.clone() {
                let line = (image * large.height + y * window.stride + tap_y - window.padding) * large.width;
                for tap_x in across.clone() {
                    let start = (line + x * window.stride + tap_x - window.padding) * channels + at;
                    prefetch(input.as_ptr().wrapping_add(start + window.stride * large.width * channels));
                    let mut candidate = load(input, start);
                    if let Some(affine) = affine {
                        candidate = affine.rectified(candidate);
                    }
                    challenge(simd, &mut best, &mut taps, candidate, (tap_y * window.size + tap_x) as u32);
                    sum = lanewise(|lane| sum[lane] + candidate[lane]);
                }
            }
            if it.plus_mean {
                best = lanewise(|lane| best[lane] + tap_share * sum[lane]);
            }
            store(output, x * channels + at, best);
            if !winners.is_empty() {
                store(winners, x * channels + at, lanewise(|lane| taps[lane] as u8));
            }
        }
    }
}

/// Each pixel of the large map collects from the windows that cover it, so no two tasks write one element.
pub fn max_gradient(it: &MaxPool, frame: &Frame) {
    let gradient = frame.read(it.small.buffer);
    let winners = frame.read(it.winners.expect("a training pass keeps the winners"));
    let rows = frame.write(it.large.buffer).par_chunks_mut(it.large.shape.width * it.large.shape.channels);
    rows.enumerate()
        .for_each(|(row, result)| vectorised!({ gradient_row(*it, gradient, winners, row, result) }));
}

#[inline(always)]
fn gradient_row(it: MaxPool, gradient: &[f32], winners: &[u8], row: usize, result: &mut [f32]) {
    let (Shape { height, width, channels }, window) = (it.small.shape, it.window);
    let (image, y) = (row / it.large.shape.height, row % it.large.shape.height);
    let tap = |position: usize, index: usize| position + window.padding - index * window.stride;
    let (down, tap_share) = (covering(window, y, height), (window.taps() as f32).recip());
    for (x, result) in result.chunks_exact_mut(channels).enumerate() {
        let across = covering(window, x, width);
        result.fill(0.0);
        for window_y in down.clone() {
            for window_x in across.clone() {
                let start = ((image * height + window_y) * width + window_x) * channels;
                let (gradient, winners) = (&gradient[start..][..channels], &winners[start..][..channels]);
                let tap = (tap(y, window_y) * window.size + tap(x, window_x)) as u8;
                for at in groups(channels) {
                    let (mut sum, gradient, winners): (Lanes, Lanes, Lanes<u8>) =
                        (load(result, at), load(gradient, at), load(winners, at));
                    if it.plus_mean {
                        sum = lanewise(|lane| sum[lane] + tap_share * gradient[lane]);
                    }
                    store(
                        result,
                        at,
                        lanewise(|lane| sum[lane] + if winners[lane] == tap { gradient[lane] } else { 0.0 }),
                    );
                }
            }
        }
    }
}

pub fn average(it: &AveragePool, frame: &Frame) {
    let map = it.large.shape;
    let input = frame.read::<f32>(it.large.buffer).par_chunks(map.elements());
    frame.write::<f32>(it.small.buffer).par_chunks_mut(map.channels).zip(input).for_each(|(means, input)| {
        for (channel, mean) in means.iter_mut().enumerate() {
            let sum: f64 = input[channel..].iter().step_by(map.channels).copied().map(f64::from).sum();
            *mean = (sum / map.pixels() as f64) as f32;
        }
    });
}

pub fn average_gradient(it: &AveragePool, frame: &Frame) {
    let map = it.large.shape;
    let gradient = frame.read::<f32>(it.small.buffer).par_chunks(map.channels);
    let results = frame.write::<f32>(it.large.buffer).par_chunks_mut(map.elements());
    results.zip(gradient).for_each(|(result, gradient)| {
        for pixel in result.chunks_mut(map.channels) {
            for (result, gradient) in pixel.iter_mut().zip(gradient) {
                *result = gradient / map.pixels() as f32;
            }
        }
    });
}

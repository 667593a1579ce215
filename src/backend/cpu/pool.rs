//! Max-pooling and the mean over a map.

use std::ops::Range;

use rayon::prelude::*;

use super::memory::Frame;
use super::norm::Affine;
use super::parallel::with_optional;
use super::vector::{Lanes, groups, lanewise, load, store, vectorised};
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
    let (large, small, window) = (it.large.shape, it.small.shape, it.window);
    let (input, channels) = (frame.read::<f32>(it.large.buffer), small.channels);
    let affine = it.normed.map(|it| Affine::new(it, frame));
    let winners = it.winners.map(|winners| frame.write(winners)).unwrap_or_default();
    with_optional(
        frame.write(it.small.buffer),
        winners,
        small.width * channels,
        |row, output: &mut [f32], winners| {
            vectorised!({
                let (input, window, channels, line) = (input, window, channels, large.width * channels);
                let (image, y) = (row / small.height, row % small.height);
                let down = taps_inside(window, y, large.height);
                let top = (image * large.height + y * window.stride + down.start - window.padding) * line;
                for x in 0..small.width {
                    let across = taps_inside(window, x, large.width);
                    let first = top + (x * window.stride + across.start - window.padding) * channels;
                    for at in groups(channels) {
                        let affine = affine.as_ref().map(
                            #[inline(always)]
                            |affine| affine.group(at),
                        );
                        let mut best: Lanes = [f32::NEG_INFINITY; _];
                        let mut taps: Lanes<u32> = [(down.start * window.size + across.start) as u32; _];
                        for tap_y in down.clone() {
                            let mut start = first + (tap_y - down.start) * line + at;
                            for tap_x in across.clone() {
                                let mut candidate = load(input, start);
                                if let Some(affine) = affine {
                                    candidate = affine.rectified(candidate);
                                }
                                challenge(
                                    &mut best,
                                    &mut taps,
                                    candidate,
                                    (tap_y * window.size + tap_x) as u32,
                                );
                                start += channels;
                            }
                        }
                        store(output, x * channels + at, best);
                        if !winners.is_empty() {
                            store(winners, x * channels + at, lanewise(|lane| taps[lane] as u8));
                        }
                    }
                }
            });
        },
    );
}

/// A later candidate loses a tie, and NaN always wins.
#[inline(always)]
fn challenge(best: &mut Lanes, taps: &mut Lanes<u32>, candidate: Lanes, tap: u32) {
    let wins = lanewise(|lane| (candidate[lane] > best[lane]) | candidate[lane].is_nan());
    *best = lanewise(|lane| if wins[lane] { candidate[lane] } else { best[lane] });
    *taps = lanewise(|lane| if wins[lane] { tap } else { taps[lane] });
}

/// Each pixel of the large map collects from the windows that cover it, so it is written once.
pub fn max_gradient(it: &MaxPool, frame: &Frame) {
    let (large, small, window) = (it.large.shape, it.small.shape, it.window);
    let gradient = frame.read::<f32>(it.small.buffer);
    let winners = frame.read::<u8>(it.winners.expect("a training pass keeps the winners"));
    let rows = frame.write::<f32>(it.large.buffer).par_chunks_mut(large.width * small.channels);
    rows.enumerate().for_each(|(row, result)| {
        vectorised!({
            let (gradient, winners, window, Shape { height, width, channels }) =
                (gradient, winners, window, small);
            let (image, y) = (row / large.height, row % large.height);
            let down = covering(window, y, height);
            for (x, result) in result.chunks_exact_mut(channels).enumerate() {
                let across = covering(window, x, width);
                for at in groups(channels) {
                    let mut sum: Lanes = [0.0; _];
                    for window_y in down.clone() {
                        for window_x in across.clone() {
                            let start = ((image * height + window_y) * width + window_x) * channels + at;
                            let [tap_y, tap_x] = [
                                y + window.padding - window_y * window.stride,
                                x + window.padding - window_x * window.stride,
                            ];
                            let (gradient, winners): (Lanes, Lanes<u8>) =
                                (load(gradient, start), load(winners, start));
                            let tap = (tap_y * window.size + tap_x) as u8;
                            sum = lanewise(|lane| {
                                sum[lane] + if winners[lane] == tap { gradient[lane] } else { 0.0 }
                            });
                        }
                    }
                    store(result, at, sum);
                }
            }
        });
    });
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

//! Element-by-element operations.

use rayon::prelude::*;

use super::TASK_ELEMENTS;
use super::memory::Frame;
use super::vector::vectorised;
use crate::random::dropout_keeps;
use crate::tape::instruction::{Binary, Dropout};

/// NaN in `gate` lets the value pass, so that a ReLU cannot hide it.
#[inline(always)]
pub fn gated(value: f32, gate: f32) -> f32 {
    if gate <= 0.0 { 0.0 } else { value }
}

pub fn add(it: &Binary, frame: &Frame) {
    combine([it.left, it.right].map(|it| frame.read(it)), frame.write(it.output), |left, right| left + right);
}

pub fn gate(it: &Binary, frame: &Frame) {
    combine([it.left, it.right].map(|it| frame.read(it)), frame.write(it.output), gated);
}

pub fn combine(inputs: [&[f32]; 2], output: &mut [f32], function: impl Fn(f32, f32) -> f32 + Sync) {
    let [left, right] = inputs.map(|input| input.par_chunks(TASK_ELEMENTS));
    let output = output.par_chunks_mut(TASK_ELEMENTS);
    (output, left, right).into_par_iter().for_each(|(output, left, right)| {
        vectorised!({
            for ((output, &left), &right) in output.iter_mut().zip(left).zip(right) {
                *output = function(left, right);
            }
        });
    });
}

pub fn dropout(it: &Dropout, frame: &Frame) {
    let (seed, state, channels) = (frame.job().seed, *frame.state(), it.input.shape.channels);
    let (step, earlier) = (state.step, frame.first_sample(state) * it.input.shape.pixels());
    let scale = (1.0 - it.rate).recip() as f32;
    let input = frame.read::<f32>(it.input.buffer).par_chunks(channels);
    let output = frame.write::<f32>(it.output).par_chunks_mut(channels);
    output.zip(input).enumerate().for_each(|(pixel, (output, input))| {
        let pixel = earlier + pixel;
        for (channel, (output, input)) in output.iter_mut().zip(input).enumerate() {
            // A product, so that a dropped NaN still shows.
            *output =
                input * if dropout_keeps(seed, step, it.site, pixel, channel, it.rate) { scale } else { 0.0 };
        }
    });
}

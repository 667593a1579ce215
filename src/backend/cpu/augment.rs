//! Cuts a batch from the stored images, adds its noise and normalises it.

use rayon::prelude::*;

use super::memory::Frame;
use crate::random::{noise_words, normal_pair, unit_interval};
use crate::tape::instruction::Gather;
use crate::tape::{ImageSet, Noise, Normalisation};

pub fn gather(it: &Gather, frame: &Frame) {
    let (state, seed) = (*frame.state(), frame.job().seed);
    let (samples, images) = (frame.samples(state), frame.read::<u8>(it.images));
    let (stored, shape) = (it.set.stored, it.output.shape);
    let earlier = frame.first_sample(state) * shape.pixels();
    let source = |position: usize, shift: i16, side: usize, stored_side: usize| {
        ((stored_side - side) / 2 + position).saturating_add_signed(shift.into()).min(stored_side - 1)
    };
    let rows = frame.write::<f32>(it.output.buffer).par_chunks_mut(shape.width * shape.channels);
    rows.enumerate().for_each(|(index, row)| {
        let sample = samples[index / shape.height];
        let y = source(index % shape.height, sample.shift_y, shape.height, stored.height);
        let line = &images[(sample.image as usize * stored.height + y) * stored.width * stored.channels..];
        for (x, pixel) in row.chunks_mut(shape.channels).enumerate() {
            let column = if sample.mirror == 0 { x } else { shape.width - 1 - x };
            let bytes = &line[source(column, sample.shift_x, shape.width, stored.width) * stored.channels..];
            for (value, &byte) in pixel.iter_mut().zip(bytes) {
                *value = f32::from(byte) / 255.0;
            }
            let words = || noise_words(seed, state.step, earlier + index * shape.width + x);
            match sample.noise() {
                Noise::Clean => {}
                Noise::Gaussian => add_gaussian(pixel, words(), &it.set),
                Noise::SaltAndPepper => add_salt_and_pepper(pixel, words(), &it.set),
            }
        }
        if it.normalisation != Normalisation::NONE {
            normalise(row, shape.channels, it.normalisation);
        }
    });
}

fn normalise(row: &mut [f32], channels: usize, Normalisation { mean, deviation }: Normalisation) {
    for pixel in row.chunks_exact_mut(channels) {
        for ((value, mean), deviation) in pixel.iter_mut().zip(mean).zip(deviation) {
            *value = (*value - mean as f32) / deviation as f32;
        }
    }
}

fn add_gaussian(pixel: &mut [f32], words: [u32; 4], set: &ImageSet) {
    for (values, words) in pixel.chunks_mut(2).zip(words.chunks(2)) {
        for (value, normal) in values.iter_mut().zip(normal_pair(words[0], words[1])) {
            *value = (f64::from(*value) + set.noise_sigma * normal).clamp(0.0, 1.0) as f32;
        }
    }
}

fn add_salt_and_pepper(pixel: &mut [f32], words: [u32; 4], set: &ImageSet) {
    let (draw, fraction) = (unit_interval(words[0]), set.noise_fraction as f32);
    if draw < fraction {
        pixel.fill(if draw < fraction / 2.0 { 0.0 } else { 1.0 });
    }
}

//! Cuts a batch from the stored images and augments it.

use super::Tensor;
use crate::random::{noise_words, normal_pair, unit_interval};
use crate::tape::{ImageSet, Noise, Sample, Shape};

pub fn gather(
    images: &[u8],
    set: &ImageSet,
    input: Shape,
    samples: &[Sample],
    seed: u64,
    step: u32,
    first_sample: usize,
) -> Tensor {
    let stored = set.stored;
    let source = |position: usize, shift: i16, side: usize, stored_side: usize| {
        (position + (stored_side - side) / 2).saturating_add_signed(shift.into()).min(stored_side - 1)
    };
    Tensor::from_shape_fn((samples.len(), input.height, input.width, input.channels), |(n, y, x, c)| {
        let sample = samples[n];
        let mirrored = if sample.mirror == 1 { input.width - 1 - x } else { x };
        let row = source(y, sample.shift_y, input.height, stored.height);
        let column = source(mirrored, sample.shift_x, input.width, stored.width);
        let pixel = (sample.image as usize * stored.height + row) * stored.width + column;
        let clean = f64::from(images[pixel * stored.channels + c]) / 255.0;

        let words = noise_words(seed, step, ((first_sample + n) * input.height + y) * input.width + x);
        match sample.noise() {
            Noise::Clean => clean,
            Noise::Gaussian => {
                let normal = normal_pair(words[c / 2 * 2], words[c / 2 * 2 + 1])[c % 2];
                (clean + set.noise_sigma * normal).clamp(0.0, 1.0)
            }
            Noise::SaltAndPepper => match f64::from(unit_interval(words[0])) {
                draw if draw < set.noise_fraction / 2.0 => 0.0,
                draw if draw < set.noise_fraction => 1.0,
                _ => clean,
            },
        }
    })
}

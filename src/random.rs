//! Counter-based random numbers (Philox4x32-10). `kernels/random.cuh` draws the same ones on a GPU.

use std::f64::consts::TAU;

/// What a random number is for. Each purpose has its own counters, so none disturbs another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Weights,
    Noise,
    Dropout,
    Split,
    Sampling,
    GeneratedFaces,
    Validation,
}

impl Purpose {
    /// The last word of the counter, for the `site`th user with this purpose.
    pub fn stream(self, site: u32) -> u32 {
        (self as u32) << 28 | site
    }
}

/// Four random words that depend only on the seed and the counter.
#[inline]
pub fn philox(seed: u64, mut counter: [u32; 4]) -> [u32; 4] {
    let mut key = [seed as u32, (seed >> 32) as u32];
    for _ in 0..10 {
        let first = 0xD251_1F53 * u64::from(counter[0]);
        let second = 0xCD9E_8D57 * u64::from(counter[2]);
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

/// A number strictly between 0 and 1 that f32 holds exactly.
#[inline]
pub fn unit_interval(word: u32) -> f32 {
    ((word >> 9) as f32 + 0.5) / (1 << 23) as f32
}

/// Two standard normal numbers, by the Box-Muller method.
#[inline]
pub fn normal_pair(radius_word: u32, angle_word: u32) -> [f64; 2] {
    let radius = (-2.0 * f64::from(unit_interval(radius_word)).ln()).sqrt();
    let (sine, cosine) = (TAU * f64::from(unit_interval(angle_word))).sin_cos();
    [radius * cosine, radius * sine]
}

/// The words behind the noise on one input pixel, counted row by row through all batches of the step.
///
/// Gaussian noise on channel `c` is element `c % 2` of the [`normal_pair`] of words `c / 2 * 2` and the
/// next. Salt and pepper takes the [`unit_interval`] of word 0: below half the fraction the pixel turns
/// black, and from there to the fraction white.
#[inline]
pub fn noise_words(seed: u64, step: u32, pixel: usize) -> [u32; 4] {
    philox(seed, [pixel as u32, 0, step, Purpose::Noise.stream(0)])
}

/// Whether the `site`th dropout of a network keeps one element. `pixel` counts through the whole step.
#[inline]
pub fn dropout_keeps(seed: u64, step: u32, site: u32, pixel: usize, channel: usize, rate: f64) -> bool {
    let words = philox(seed, [pixel as u32, channel as u32 / 4, step, Purpose::Dropout.stream(site)]);
    unit_interval(words[channel % 4]) >= rate as f32
}

/// A sequence of random numbers for the host's own choices.
pub struct Random {
    seed: u64,
    counter: [u32; 4],
    words: [u32; 4],
    used: usize,
}

impl Random {
    /// The `index`th sequence for this seed and purpose.
    pub fn new(seed: u64, purpose: Purpose, index: u64) -> Self {
        let counter = [0, index as u32, (index >> 32) as u32, purpose.stream(0)];
        Self { seed, counter, words: [0; 4], used: 4 }
    }

    pub fn word(&mut self) -> u32 {
        if self.used == 4 {
            self.words = philox(self.seed, self.counter);
            self.counter[0] = self.counter[0].wrapping_add(1);
            self.used = 0;
        }
        self.used += 1;
        self.words[self.used - 1]
    }

    /// A whole number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        let wide = u64::from(self.word()) << 32 | u64::from(self.word());
        ((u128::from(wide) * bound as u128) >> 64) as usize
    }

    /// A number strictly between 0 and 1.
    pub fn uniform(&mut self) -> f64 {
        unit_interval(self.word()).into()
    }

    pub fn normal(&mut self) -> f64 {
        normal_pair(self.word(), self.word())[0]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The known answers published with Random123.
    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(philox(0, [0; 4]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(philox(u64::MAX, [u32::MAX; 4]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }

    #[test]
    fn normal_numbers_have_unit_variance() {
        let mut random = Random::new(1, Purpose::Validation, 0);
        let draws: Vec<f64> = (0..40_000).map(|_| random.normal()).collect();
        let mean = draws.iter().sum::<f64>() / 40_000.0;
        let variance = draws.iter().map(|draw| draw * draw).sum::<f64>() / 40_000.0;
        assert!(mean.abs() < 0.02 && (variance - 1.0).abs() < 0.03, "{mean} {variance}");
    }

    #[test]
    fn dropout_keeps_its_share_and_changes_with_the_step() {
        let mask = |step| (0..10_000).map(|i| dropout_keeps(3, step, 0, i / 100, i % 100, 0.3)).collect();
        let (first, second): (Vec<bool>, Vec<bool>) = (mask(0), mask(1));
        assert!((6_850..7_150).contains(&first.iter().filter(|&&kept| kept).count()));
        assert_ne!(first, second);
    }
}

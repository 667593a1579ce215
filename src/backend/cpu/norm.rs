//! Batch norm. Its sums are taken in f64, from those of a few pixels at a time.

use rayon::prelude::*;

use super::TASK_ELEMENTS;
use super::memory::Frame;
use super::parallel::{Shared, runs};
use super::pointwise::gated;
use super::scratch::{Needs, PerThread, Scratch};
use super::vector::{Lanes, groups, lanewise, load, store, vectorised};
use crate::tape::instruction::{Fold, Norm, NormGradient, Normed, Tensor};
use crate::tape::{NORM_EPSILON, NORM_MOMENTUM};

/// Bounds the partial sums that one thread adds up.
const MAX_TASKS: usize = 128;

/// The pixels whose sums are taken in f32.
const RUN: usize = 32;

/// Each channel's way from a norm's input to its output.
#[derive(Clone, Copy)]
pub struct Affine<'a> {
    mean: &'a [f32],
    /// Of the deviation.
    inverse: &'a [f32],
    scale: &'a [f32],
    shift: &'a [f32],
}

impl<'a> Affine<'a> {
    pub fn new(it: Normed, frame: &'a Frame) -> Self {
        let (mean, inverse) = frame.read(it.moments).split_at(it.scale.len);
        Self { mean, inverse, scale: frame.read(it.scale), shift: frame.read(it.shift) }
    }

    #[inline(always)]
    pub fn part(self, start: usize, len: usize) -> Self {
        Self {
            mean: &self.mean[start..][..len],
            inverse: &self.inverse[start..][..len],
            scale: &self.scale[start..][..len],
            shift: &self.shift[start..][..len],
        }
    }

    /// For the group of channels that starts at `c`.
    #[inline(always)]
    pub fn group(&self, c: usize) -> GroupAffine {
        let [inverse, scale]: [Lanes; 2] = [load(self.inverse, c), load(self.scale, c)];
        GroupAffine {
            mean: load(self.mean, c),
            gain: lanewise(|i| inverse[i] * scale[i]),
            shift: load(self.shift, c),
        }
    }
}

#[derive(Clone, Copy)]
pub struct GroupAffine {
    mean: Lanes,
    gain: Lanes,
    shift: Lanes,
}

impl GroupAffine {
    #[inline(always)]
    fn apply(self, x: Lanes) -> Lanes {
        lanewise(|i| (x[i] - self.mean[i]) * self.gain[i] + self.shift[i])
    }

    #[inline(always)]
    pub fn rectified(self, x: Lanes) -> Lanes {
        let y = self.apply(x);
        lanewise(|i| gated(y[i], y[i]))
    }
}

/// The elements of one task, which are whole pixels.
fn task_len(tensor: Tensor) -> usize {
    TASK_ELEMENTS.max(tensor.buffer.len.div_ceil(MAX_TASKS)).next_multiple_of(tensor.shape.channels)
}

pub fn needs(tensor: Tensor) -> Needs {
    let channels = tensor.shape.channels;
    Needs { shared: 3 * channels, wide: MAX_TASKS * 2 * channels, per_thread: 2 * channels }
}

/// For each channel, the sum of the first of two terms, and the sum of their product. `terms` takes the index
/// of a group's first element, and its channel.
fn channel_sums<'a>(
    tensor: Tensor,
    space: &'a mut [f64],
    per_thread: &PerThread,
    terms: impl Fn(usize, usize) -> [Lanes; 2] + Copy + Sync,
) -> (&'a [f64], &'a [f64]) {
    let (len, channels, task) = (tensor.buffer.len, tensor.shape.channels, task_len(tensor));
    let partial = &mut space[..len.div_ceil(task) * 2 * channels];
    partial.par_chunks_mut(2 * channels).enumerate().for_each(|(index, sums)| {
        sums.fill(0.0);
        let own = &mut per_thread.mine()[..2 * channels];
        let (sums, products) = sums.split_at_mut(channels);
        vectorised!({
            // A copy in locals, which the compiler need not read again after each store.
            let (terms, channels) = (terms, channels);
            for run in runs(index * task..len.min((index + 1) * task), RUN * channels) {
                own.fill(0.0);
                let (firsts, both) = own[..2 * channels].split_at_mut(channels);
                let both = &mut both[..channels];
                for pixel in run.step_by(channels) {
                    for c in groups(channels) {
                        let [first, second] = terms(pixel + c, c);
                        let (sum, product): (Lanes, Lanes) = (load(firsts, c), load(both, c));
                        store(firsts, c, lanewise(|i| sum[i] + first[i]));
                        store(both, c, lanewise(|i| product[i] + first[i] * second[i]));
                    }
                }
                for c in groups(channels) {
                    let (firsts, both): (Lanes, Lanes) = (load(firsts, c), load(both, c));
                    let (sum, product): (Lanes<f64>, Lanes<f64>) = (load(sums, c), load(products, c));
                    store(sums, c, lanewise(|i| sum[i] + f64::from(firsts[i])));
                    store(products, c, lanewise(|i| product[i] + f64::from(both[i])));
                }
            }
        });
    });
    let (totals, rest) = partial.split_at_mut(2 * channels);
    for sums in rest.chunks(2 * channels) {
        totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
    totals.split_at(channels)
}

/// Fills `output` from `group`, which takes the index of a group's first element, and its channel.
fn fill(tensor: Tensor, output: &mut [f32], group: impl Fn(usize, usize) -> Lanes + Copy + Sync) {
    let (channels, task) = (tensor.shape.channels, task_len(tensor));
    output.par_chunks_mut(task).enumerate().for_each(|(index, output)| {
        vectorised!({
            let (group, channels) = (group, channels);
            for (pixel, output) in output.chunks_exact_mut(channels).enumerate() {
                for c in groups(channels) {
                    store(output, c, group(index * task + pixel * channels + c, c));
                }
            }
        });
    });
}

#[inline(always)]
fn centred(input: &[f32], at: usize, centre: &[f32], c: usize) -> Lanes {
    let (x, centre): (Lanes, Lanes) = (load(input, at), load(centre, c));
    lanewise(|i| x[i] - centre[i])
}

/// A norm's gradient, and the ReLU that it may have come through.
#[derive(Clone, Copy)]
struct Gated<'a> {
    gradient: &'a [f32],
    input: &'a [f32],
    gate: Option<&'a [f32]>,
    affine: Option<Affine<'a>>,
}

impl Gated<'_> {
    #[inline(always)]
    fn passed(&self, at: usize, c: usize) -> Lanes {
        let gradient: Lanes = load(self.gradient, at);
        let gate = match (self.gate, &self.affine) {
            (Some(gate), _) => load(gate, at),
            (_, Some(affine)) => affine.group(c).apply(load(self.input, at)),
            _ => return gradient,
        };
        lanewise(|i| gated(gradient[i], gate[i]))
    }
}

pub fn forward(it: &Norm, frame: &Frame, scratch: &mut Scratch) {
    let (input, channels) = (frame.read::<f32>(it.input.buffer), it.input.shape.channels);
    let [running_mean, running_variance] =
        [it.running_mean, it.running_variance].map(|it| frame.write::<f32>(it));
    let moments = it.moments.map_or(&mut scratch.shared[..2 * channels], |moments| frame.write(moments));
    let (mean, inverse) = moments.split_at_mut(channels);
    let invert = |variance: f64| (variance + NORM_EPSILON).sqrt().recip() as f32;
    if it.moments.is_some() {
        // Measured from the first pixel, a large mean does not cancel the variance's digits.
        let origin = &input[..channels];
        let (sums, squares) = channel_sums(
            it.input,
            &mut scratch.wide,
            &scratch.per_thread,
            #[inline(always)]
            move |at, c| [centred(input, at, origin, c); 2],
        );
        let count = (input.len() / channels) as f64;
        let follow = |running: &mut f32, value: f64| {
            *running = ((1.0 - NORM_MOMENTUM) * f64::from(*running) + NORM_MOMENTUM * value) as f32;
        };
        for channel in 0..channels {
            let offset = sums[channel] / count;
            let (average, variance) =
                (f64::from(origin[channel]) + offset, squares[channel] / count - offset * offset);
            (mean[channel], inverse[channel]) = (average as f32, invert(variance));
            follow(&mut running_mean[channel], average);
            follow(&mut running_variance[channel], variance * count / (count - 1.0).max(1.0));
        }
    } else {
        for channel in 0..channels {
            (mean[channel], inverse[channel]) =
                (running_mean[channel], invert(running_variance[channel].into()));
        }
    }

    // Its readers apply it themselves.
    if it.output.len == 0 {
        return;
    }
    let affine = Affine { mean, inverse, scale: frame.read(it.scale), shift: frame.read(it.shift) };
    let residual = it.residual.map(|residual| frame.read::<f32>(residual));
    fill(
        it.input,
        frame.write(it.output),
        #[inline(always)]
        move |at, c| {
            let normed = affine.group(c).apply(load(input, at));
            let residual = if let Some(residual) = residual { load(residual, at) } else { Lanes::default() };
            let y = lanewise(|i| normed[i] + residual[i]);
            if it.relu { lanewise(|i| gated(y[i], y[i])) } else { y }
        },
    );
}

pub fn fold(it: &Fold, frame: &Frame) {
    let [scale, shift, mean, variance] =
        [it.scale, it.shift, it.running_mean, it.running_variance].map(|it| frame.read::<f32>(it));
    let own_bias = it.own_bias.map(|bias| frame.read::<f32>(bias));
    let [gain, bias] = [it.gain, it.bias].map(|it| frame.write::<f32>(it));
    for c in 0..gain.len() {
        gain[c] = (f64::from(scale[c]) / (f64::from(variance[c]) + NORM_EPSILON).sqrt()) as f32;
        bias[c] = (own_bias.map_or(0.0, |own| own[c]) - mean[c]) * gain[c] + shift[c];
    }
}

pub fn gradient(it: &NormGradient, frame: &Frame, scratch: &mut Scratch) {
    let (input, channels) = (frame.read::<f32>(it.input.buffer), it.input.shape.channels);
    let (mean, inverse) = frame.read::<f32>(it.moments).split_at(channels);
    let (gate, affine) = (it.gate.map(|it| frame.read(it)), it.normed.map(|it| Affine::new(it, frame)));
    let mut gated = Gated { gradient: frame.read(it.output_gradient), input, gate, affine };
    let kept = it.gated_gradient.map(|kept| frame.write(kept)).unwrap_or_default();
    let parts = &Shared::new(kept);
    let (sums, products) = channel_sums(
        it.input,
        &mut scratch.wide,
        &scratch.per_thread,
        #[inline(always)]
        move |at, c| {
            let passed = gated.passed(at, c);
            if !parts.is_empty() {
                // SAFETY: `channel_sums` visits each group once, in one task.
                store(unsafe { parts.part(at, passed.len()) }, 0, passed);
            }
            [passed, centred(input, at, mean, c)]
        },
    );
    if !kept.is_empty() {
        gated = Gated { gradient: kept, gate: None, affine: None, input };
    }

    let count = (input.len() / channels) as f64;
    let scale = frame.read::<f32>(it.scale);
    let [scale_gradient, shift_gradient] =
        [it.scale_gradient, it.shift_gradient].map(|it| frame.write::<f32>(it));
    let (offset, rest) = scratch.shared.split_at_mut(channels);
    let (slope, gain) = rest.split_at_mut(channels);
    for c in 0..channels {
        let inverse_deviation = f64::from(inverse[c]);
        (shift_gradient[c], scale_gradient[c]) = (sums[c] as f32, (products[c] * inverse_deviation) as f32);
        offset[c] = (sums[c] / count) as f32;
        slope[c] = (products[c] * inverse_deviation.powi(2) / count) as f32;
        gain[c] = scale[c] * inverse[c];
    }
    let [offset, slope, gain] = [&*offset, slope, gain];
    fill(
        it.input,
        frame.write(it.input_gradient),
        #[inline(always)]
        move |at, c| {
            let (gradient, x) = (gated.passed(at, c), centred(input, at, mean, c));
            let [offset, slope, gain]: [Lanes; 3] = [load(offset, c), load(slope, c), load(gain, c)];
            lanewise(|i| (gradient[i] - offset[i] - x[i] * slope[i]) * gain[i])
        },
    );
}

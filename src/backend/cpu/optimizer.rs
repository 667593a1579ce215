//! The optimizers, each one pass over the flat buffers.

use rayon::prelude::*;

use super::memory::Frame;
use super::pointwise::combine;
use super::vector::vectorised;
use super::{TASK_ELEMENTS, fail};
use crate::tape::instruction::{Settle, Update};
use crate::tape::{Buffer, CHANNEL_MULTIPLE, Optimizer, OptimizerKind, StepRates};

/// Without a gradient the state decays into denormal numbers, which many CPUs multiply very slowly. This is
/// far enough above them that its product with a rate is not one either.
const NEGLIGIBLE: f32 = 1e-30;

#[inline(always)]
fn flushed(value: f32, smallest: f32) -> f32 {
    if value.abs() < smallest { 0.0 } else { value }
}

/// A moving average. The share of the new value is rounded from f64: 1 − 0.999 is poor in f32.
#[derive(Clone, Copy)]
struct Average {
    old: f32,
    new: f32,
}

impl Average {
    #[inline(always)]
    fn follow(self, average: &mut f32, value: f32, smallest: f32) -> f32 {
        *average = flushed(self.old * *average + self.new * value, smallest);
        *average
    }
}

pub fn update(it: &Update, frame: &Frame) {
    let state = frame.state();
    let gradients = frame.read::<f32>(it.gradients);
    match factor(gradients, frame.job().share.batches, it.optimizer.clip) {
        Some(factor) if state.failed == 0 => apply(it, frame, gradients, factor, frame.rates(*state)),
        _ => fail(state),
    }
    state.step += 1;
    state.slot += 1;
}

/// What turns the sum of the batches' gradients into their clipped mean. `None` if that is not finite.
fn factor(gradients: &[f32], batches: usize, clip: Option<f64>) -> Option<f32> {
    let scale = (batches as f64).recip();
    let Some(limit) = clip else {
        let finite = |part: &[f32]| vectorised!({ part.iter().fold(true, |all, it| all & it.is_finite()) });
        return gradients.par_chunks(TASK_ELEMENTS).all(finite).then_some(scale as f32);
    };
    let squares = sum_of_squares(gradients);
    let clipped = scale * (limit / (scale * squares.sqrt() + Optimizer::CLIP_EPSILON)).min(1.0);
    (squares as f32).is_finite().then_some(clipped as f32)
}

/// The order depends on the length alone.
fn sum_of_squares(values: &[f32]) -> f64 {
    if values.len() > TASK_ELEMENTS {
        let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
        let (left, right) = rayon::join(|| sum_of_squares(left), || sum_of_squares(right));
        return left + right;
    }
    vectorised!({
        let mut lanes = [0.0; CHANNEL_MULTIPLE];
        for run in values.as_chunks::<CHANNEL_MULTIPLE>().0 {
            lanes.iter_mut().zip(run).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
        }
        lanes.iter().sum()
    })
}

fn apply(it: &Update, frame: &Frame, gradients: &[f32], factor: f32, rates: StepRates) {
    let StepRates { rate, first_correction, second_correction } = rates;
    let [first, second, memory] =
        it.optimizer.decay_rates.map(|decay| Average { old: decay as f32, new: (1.0 - decay) as f32 });
    let (delta, momentum) = (it.optimizer.delta as f32, it.optimizer.momentum as f32);
    let state = |buffer: Option<Buffer>| frame.write(buffer.expect("the plan has the optimizer's state"));
    let flat = Flat {
        weights: frame.write(it.weights),
        gradients,
        factor,
        decayed: it.decayed,
        decay: it.optimizer.weight_decay as f32,
    };
    // Improved Adam, around the choice of each weight's own rate.
    let adaptive_rate = move |gradient: f32, r: &mut f32, peak: &mut f32| {
        *peak = peak.max(second.follow(r, gradient * gradient, f32::MIN_POSITIVE));
        rate / (*peak + delta).sqrt()
    };
    let look_ahead = move |gradient: f32, rate: f32, s: &mut f32, velocity: &mut f32| {
        let step = -rate * first_correction * first.follow(s, gradient, NEGLIGIBLE);
        *velocity = flushed(momentum * *velocity + step, NEGLIGIBLE);
        step + momentum * *velocity
    };
    match (it.optimizer.kind, it.rate_memory) {
        (OptimizerKind::Sgd, _) => flat.sweep([Some(it.first)].map(state), move |gradient, [velocity]| {
            *velocity = flushed(momentum * *velocity + gradient, NEGLIGIBLE);
            -rate * *velocity
        }),
        (OptimizerKind::Adam, _) => {
            flat.sweep([Some(it.first), it.second].map(state), move |gradient, [s, r]| {
                let mean = first.follow(s, gradient, NEGLIGIBLE) * first_correction;
                let square = second.follow(r, gradient * gradient, f32::MIN_POSITIVE) * second_correction;
                -rate * mean / (square.sqrt() + delta)
            })
        }
        (OptimizerKind::ImprovedAdam, None) => {
            let state = [Some(it.first), it.second, it.peak, it.velocity].map(state);
            flat.sweep(state, move |gradient, [s, r, peak, velocity]| {
                look_ahead(gradient, adaptive_rate(gradient, r, peak), s, velocity)
            });
        }
        (OptimizerKind::ImprovedAdam, Some(_)) => {
            let state = [Some(it.first), it.second, it.peak, it.velocity, it.rate_memory].map(state);
            flat.sweep(state, move |gradient, [s, r, peak, velocity, q]| {
                let own = adaptive_rate(gradient, r, peak);
                look_ahead(gradient, own.min(memory.follow(q, own, NEGLIGIBLE)), s, velocity)
            });
        }
    }
}

/// A run of weights, of which the first `decayed` decay.
struct Flat<'a> {
    weights: &'a mut [f32],
    gradients: &'a [f32],
    factor: f32,
    decayed: usize,
    decay: f32,
}

impl Flat<'_> {
    /// Adds to each weight what `rule` makes of its gradient and its N numbers of state.
    fn sweep<const N: usize>(
        self,
        mut state: [&mut [f32]; N],
        rule: impl Fn(f32, [&mut f32; N]) -> f32 + Copy + Sync,
    ) {
        let Self { weights, gradients, factor, decayed, decay } = self;
        let len = weights.len();
        if len > TASK_ELEMENTS || (1..len).contains(&decayed) {
            let at = if (1..len).contains(&decayed) { decayed } else { len.next_power_of_two() / 2 };
            let (weights, gradients) = (weights.split_at_mut(at), gradients.split_at(at));
            let later =
                state.each_mut().map(|part| part.split_off_mut(at..).expect("as long as the weights"));
            let rest = Flat {
                weights: weights.1,
                gradients: gradients.1,
                factor,
                decayed: decayed.saturating_sub(at),
                decay,
            };
            rayon::join(
                || {
                    Flat { weights: weights.0, gradients: gradients.0, factor, decayed, decay }
                        .sweep(state, rule)
                },
                || rest.sweep(later, rule),
            );
            return;
        }
        let decay = if decayed == 0 { 0.0 } else { decay };
        vectorised!({
            // Copies in locals, which the compiler need not read again after each store.
            let (rule, factor, decay, len) = (rule, factor, decay, weights.len());
            let (gradients, mut state) = (&gradients[..len], state.map(|part| &mut part[..len]));
            for (index, weight) in weights.iter_mut().enumerate() {
                let own = state.each_mut().map(|part| &mut part[index]);
                *weight += rule(gradients[index] * factor + decay * *weight, own);
            }
        });
    }
}

pub fn settle(it: &Settle, frame: &Frame) {
    let (inputs, momentum) = ([it.weights, it.velocity].map(|it| frame.read(it)), it.momentum as f32);
    combine(inputs, frame.write(it.settled), |weight, velocity| weight - momentum * velocity);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_average_without_gradients_reaches_zero_and_is_never_denormal() {
        for (old, smallest) in [(0.9, NEGLIGIBLE), (0.999, f32::MIN_POSITIVE)] {
            let mut average = 1.0;
            for _ in 0..100_000 {
                assert!(!Average { old, new: 1.0 - old }.follow(&mut average, 0.0, smallest).is_subnormal());
            }
            assert_eq!(average, 0.0);
        }
    }
}

//! How far rounding may move each result of an operation. `docs/validation.md` explains the bounds.

use std::collections::HashMap;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis};

use super::inputs::Numbers;
use super::winograd::{TRANSFORM_ROUNDINGS, Winograd};
use crate::backend::Magnitudes;
use crate::backend::reference::{Moments, Partials, Pass, Tensor, rescale, rows};
use crate::tape::{NORM_EPSILON, NormParameters, Normalisation, Op, Precision, Value};

/// The spacing of f32 numbers at 1. It is twice the error of rounding, since tensor cores truncate.
pub const ULP: f64 = f32::EPSILON as f64;

/// The error of an f32 sum of products, as a share of the sum of their magnitudes. Independent roundings
/// grow with the root of their number.
pub fn sum_error(terms: usize) -> f64 {
    ((terms as f64).sqrt() + 2.0) * ULP
}

/// The same for a sum at Winograd's points, with the transforms around it.
fn winograd_error(terms: usize) -> f64 {
    sum_error(terms + TRANSFORM_ROUNDINGS)
}

/// The largest relative error of rounding to nearest in this precision.
pub fn store_error(precision: Precision) -> f64 {
    match precision {
        Precision::Bf16 => half::bf16::EPSILON.to_f64() / 2.0,
        Precision::F32 => ULP / 2.0,
    }
}

/// Works out bounds by running the reference's own operations on magnitudes.
pub struct Rounding<'a> {
    /// The convolutions that take Winograd's way, with its forward and its backward tables.
    winograd: &'a HashMap<Value, [Magnitudes; 2]>,
    numbers: Numbers,
    precision: Precision,
    noise_sigma: f64,
    weight_magnitudes: Vec<Vec<f64>>,
}

impl<'a> Rounding<'a> {
    pub fn new(
        numbers: Numbers,
        precision: Precision,
        noise_sigma: f64,
        weights: &[Vec<f64>],
        winograd: &'a HashMap<Value, [Magnitudes; 2]>,
    ) -> Self {
        let weight_magnitudes = weights.iter().map(|it| it.iter().map(|it| it.abs()).collect()).collect();
        Self { winograd, numbers, precision, noise_sigma, weight_magnitudes }
    }

    /// The bounds of a value that `pass` has computed, from `inherited`, the bounds of its inputs.
    pub fn forward(&self, pass: &Pass, value: Value, inherited: impl Fn(Value) -> Tensor) -> Tensor {
        let (op, exact) = (pass.network.op(value), &pass.values[&value]);
        if self.numbers == Numbers::Integers || op == Op::Variable {
            return Tensor::zeros(exact.dim());
        }
        let apply = |operand: &dyn Fn(Value) -> Tensor| {
            let mut magnitudes = pass.with_weights(&self.weight_magnitudes);
            magnitudes.values.extend(op.inputs().into_iter().map(|input| (input, operand(input))));
            magnitudes.advance(value, None);
            magnitudes.values.remove(&value).expect("it was just computed")
        };
        let linear = |terms: usize| {
            let share = sum_error(terms);
            apply(&|input| pass.values[&input].abs() + inherited(input) / share) * share
        };
        let unrounded = match op {
            Op::MaxPool { window, plus_mean: true, .. } => linear(window.taps() + 1),
            // A maximum moves no further than the candidate that moves most.
            Op::Mfm { .. } | Op::MaxPool { .. } | Op::Relu { .. } => return apply(&inherited),
            Op::Image => {
                let Normalisation { mean, deviation } = pass.network.normalisation();
                // The pixel is at most this far from `exact`, in the same units. Both it and the mean are rounded.
                let offset: Array1<f64> = (0..exact.dim().3).map(|c| mean[c].abs() / deviation[c]).collect();
                // A normal draw comes from f32's logarithm, root and sine, on a radius of up to 6.
                let noise =
                    self.noise_sigma * 128.0 * ULP / deviation.into_iter().fold(f64::INFINITY, f64::min);
                (exact.abs() + offset * 2.0) * 2.0 * ULP + noise
            }
            Op::Conv { input, weight, window, .. } => {
                let channels = pass.network.shape(input).channels;
                let direct = linear(window.taps() * channels);
                let Some([tables, _]) = self.winograd.get(&value) else { return self.stored(exact, direct) };
                let (input, weight) =
                    (pass.values[&input].abs() + inherited(input), &self.weight_magnitudes[weight.index()]);
                direct + Winograd(tables).correlate(&input, weight, false, exact) * winograd_error(channels)
            }
            Op::Linear { input, unit_rows, .. } => {
                let terms = pass.network.shape(input).elements();
                linear(terms)
                    * (1.0 + if unit_rows { self.unit_error(terms) / sum_error(terms) } else { 0.0 })
            }
            Op::Rescale { input, length } => {
                let moved = through_unit_rows(rows(&pass.values[&input]), rows(&inherited(input))) * length;
                exact.abs() * sum_error(exact.dim().3) + as_vectors(moved)
            }
            Op::AveragePool { input } => linear(pass.network.shape(input).pixels()),
            Op::BatchNorm { input, parameters } => {
                let norm = NormErrors::new(pass, input, parameters);
                let shift = ArrayView1::from(pass.parameter(parameters.shift)).abs();
                (norm.standard_error + inherited(input) / norm.deviation) * norm.scale + shift * norm.share
            }
            Op::Add { .. } | Op::Dropout { .. } | Op::Variable => linear(1),
        };
        self.stored(exact, unrounded)
    }

    /// The bounds of `exact`, which is what a value's operation passes back from `gradient`.
    pub fn backward(&self, pass: &Pass, value: Value, gradient: &Tensor, exact: &Partials) -> Partials {
        let op = pass.network.op(value);
        let (input_share, parameter_share) = match op {
            _ if self.numbers == Numbers::Integers => return scaled(exact, 0.0, 0.0),
            Op::Image | Op::Variable | Op::Add { .. } | Op::Mfm { .. } | Op::Relu { .. } => {
                return scaled(exact, 0.0, 0.0);
            }
            Op::MaxPool { window, plus_mean: true, .. } => (sum_error(2 * window.taps()), 0.0),
            Op::MaxPool { window, .. } if window.stride >= window.size => return scaled(exact, 0.0, 0.0),
            Op::MaxPool { window, .. } => (sum_error(window.taps()), 0.0),
            Op::Conv { window, .. } => {
                (sum_error(window.taps() * gradient.dim().3), sum_error(rows(gradient).nrows()))
            }
            Op::Linear { input, unit_rows: true, .. } => {
                (sum_error(gradient.dim().3) + self.unit_error(pass.network.shape(input).channels), 0.0)
            }
            Op::Linear { .. } => (sum_error(gradient.dim().3), sum_error(gradient.dim().0)),
            Op::Rescale { .. } => (0.0, 0.0),
            Op::AveragePool { .. } | Op::Dropout { .. } | Op::BatchNorm { .. } => (sum_error(1), 0.0),
        };
        let mut bounds = match op {
            Op::BatchNorm { input, parameters } => {
                NormErrors::new(pass, input, parameters).backward(input, parameters, &gradient.abs())
            }
            _ => {
                let mut magnitudes = pass.with_weights(&self.weight_magnitudes);
                magnitudes.values.values_mut().for_each(|tensor| tensor.mapv_inplace(f64::abs));
                scaled(&magnitudes.differentiate(value, &gradient.abs()), input_share, parameter_share)
            }
        };
        match op {
            Op::Rescale { input, length } => {
                let reach = through_unit_rows(rows(&pass.values[&input]), rows(&gradient.abs()));
                bounds.inputs[0].1 = as_vectors(reach * length * 2.0 * sum_error(gradient.dim().3));
            }
            Op::Linear { input, weight, unit_rows: true, .. } => {
                let by_unit = rows(gradient).abs().t().dot(&rows(&pass.values[&input]).abs());
                let share = sum_error(gradient.dim().0) + 2.0 * sum_error(by_unit.ncols());
                let reach = through_unit_rows(pass.matrix(weight), by_unit.view());
                bounds.parameters[0].1 = (reach * share).flatten().to_vec();
            }
            _ => {}
        }
        if let (Op::Conv { input, weight, .. }, Some([forward, backward])) = (op, self.winograd.get(&value)) {
            let (input, gradient) = (pass.values[&input].abs(), gradient.abs());
            let by_input = Winograd(backward).correlate(
                &gradient,
                &self.weight_magnitudes[weight.index()],
                true,
                &input,
            );
            bounds.inputs[0].1.scaled_add(winograd_error(gradient.dim().3), &by_input);
            let share = winograd_error(rows(&gradient).nrows() / forward.output.ncols().pow(2));
            let own = bounds.parameters.iter_mut().filter(|(index, _)| *index == weight.index());
            for (bound, magnitude) in
                own.flat_map(|it| &mut it.1).zip(Winograd(forward).weight_gradient(&input, &gradient))
            {
                *bound += magnitude * share;
            }
        }
        for ((_, bound), (_, exact)) in bounds.inputs.iter_mut().zip(&exact.inputs) {
            *bound = self.stored(exact, bound.clone());
        }
        bounds
    }

    /// The bounds of a batch norm's running mean and variance after the batch.
    pub fn statistics(&self, pass: &Pass, value: Value) -> Vec<Vec<f64>> {
        let Op::BatchNorm { input, parameters } = pass.network.op(value) else { return vec![] };
        let input = &pass.values[&input];
        let share = sum_error(rows(input).nrows());
        [(parameters.running_mean, input.abs()), (parameters.running_variance, input.pow2())]
            .map(|(running, terms)| {
                let old = ArrayView1::from(pass.parameter(running)).abs();
                (old * sum_error(1) + Moments::channel_mean(&terms) * share).to_vec()
            })
            .to_vec()
    }

    /// The relative error of a filter of this width that was brought to unit length, and stored.
    fn unit_error(&self, width: usize) -> f64 {
        sum_error(width) + store_error(self.precision)
    }

    /// The bounds of a result that was within `unrounded` of `exact` before it was stored.
    pub fn stored(&self, exact: &Tensor, unrounded: Tensor) -> Tensor {
        match self.numbers {
            Numbers::Integers => unrounded,
            Numbers::Reals => (exact.abs() + &unrounded) * store_error(self.precision) + unrounded,
        }
    }
}

/// The most that changes of these magnitudes amount to on the other side of scaling rows to unit length, in
/// either direction.
fn through_unit_rows(rows: ArrayView2<f64>, magnitudes: ArrayView2<f64>) -> Array2<f64> {
    let unit = rescale::unit(rows).abs();
    let along = (&unit * &magnitudes).sum_axis(Axis(1)).insert_axis(Axis(1));
    (unit * along + magnitudes) / rescale::lengths(rows).insert_axis(Axis(1))
}

fn as_vectors(rows: Array2<f64>) -> Tensor {
    rows.insert_axis(Axis(1)).insert_axis(Axis(1))
}

fn scaled(partials: &Partials, input_share: f64, parameter_share: f64) -> Partials {
    let scale = |values: &[f64]| values.iter().map(|it| it.abs() * parameter_share).collect();
    Partials {
        inputs: partials.inputs.iter().map(|(input, it)| (*input, it.abs() * input_share)).collect(),
        parameters: partials.parameters.iter().map(|(index, it)| (*index, scale(it))).collect(),
    }
}

/// The first-order errors of batch norm's intermediate results.
struct NormErrors {
    /// Of a sum over one channel.
    share: f64,
    scale: Array1<f64>,
    deviation: Array1<f64>,
    /// Relative. It allows for a variance taken as the mean square less the squared mean.
    deviation_error: Array1<f64>,
    standard: Tensor,
    standard_error: Tensor,
}

impl NormErrors {
    fn new(pass: &Pass, input: Value, parameters: NormParameters) -> Self {
        let (moments, input) = (pass.moments(input, parameters), &pass.values[&input]);
        let share = sum_error(if pass.training { rows(input).nrows() } else { 1 });
        let (deviation, standard) = (moments.deviation(), moments.standardise(input).abs());
        let mean_square = moments.mean.pow2() + &moments.variance + NORM_EPSILON;
        let deviation_error = &mean_square / deviation.pow2() * share;
        let standard_error =
            (input.abs() + mean_square.sqrt()) / &deviation * share + &standard * &deviation_error;
        let scale = ArrayView1::from(pass.parameter(parameters.scale)).abs();
        Self { share, scale, deviation, deviation_error, standard, standard_error }
    }

    /// `gradient` holds magnitudes.
    fn backward(self, input: Value, parameters: NormParameters, gradient: &Tensor) -> Partials {
        let count = rows(gradient).nrows() as f64;
        let sum = |tensor: &Tensor| rows(tensor).sum_axis(Axis(0));
        let (by_shift, by_scale) = (sum(gradient), sum(&(gradient * &self.standard)));
        let shift_error = &by_shift * self.share;
        let scale_error = &by_scale * self.share + sum(&(gradient * &self.standard_error));
        let magnitude = gradient + (&self.standard * &by_scale + by_shift) / count;
        let through_sums =
            (self.standard * &scale_error + self.standard_error * by_scale + &shift_error) / count;
        let by_input = (magnitude * self.deviation_error + through_sums) * self.scale / self.deviation;
        Partials {
            inputs: vec![(input, by_input)],
            parameters: vec![
                (parameters.scale.index(), scale_error.to_vec()),
                (parameters.shift.index(), shift_error.to_vec()),
            ],
        }
    }
}

//! Each operation of the tape, forward and backward.

use std::borrow::Cow;
use std::collections::HashMap;

use ndarray::{ArrayView2, Axis};

use super::select::{Overruled, Route};
use super::{Moments, Tensor, conv, mean, norm, rescale};
use crate::backend::Choices;
use crate::random::dropout_keeps;
use crate::tape::{NORM_MOMENTUM, Network, NormParameters, Op, ParameterId, Value, Window};

/// One batch on its way through a network.
#[derive(Clone)]
pub struct Pass<'a> {
    pub network: &'a Network,
    pub weights: &'a [Vec<f64>],
    pub training: bool,
    pub values: HashMap<Value, Tensor>,
    pub(super) seed: u64,
    pub(super) step: u32,
    pub(super) first_sample: usize,
    pub(super) routes: HashMap<Value, Route>,
}

/// What one operation passes back: to its inputs, and to its parameters by their indices.
#[derive(Default)]
pub struct Partials {
    pub inputs: Vec<(Value, Tensor)>,
    pub parameters: Vec<(usize, Vec<f64>)>,
}

impl<'a> Pass<'a> {
    /// The same pass, from here on with other weights.
    pub fn with_weights(&self, weights: &'a [Vec<f64>]) -> Self {
        Self { weights, ..self.clone() }
    }

    /// Computes a value from its inputs. Returns where `choices` overruled the reference's own.
    pub fn advance(&mut self, value: Value, choices: Option<&Choices>) -> Vec<Overruled> {
        let (op, shape) = (self.network.op(value), self.network.shape(value));
        let mut overruled = Vec::new();
        let result = match op {
            Op::Image | Op::Variable => return overruled,
            Op::Conv { input, weight, bias, .. } | Op::Linear { input, weight, bias, .. } => {
                let bias = bias.map(|bias| self.parameter(bias));
                self.geometry(value, input).forward(&self.values[&input], &self.filters(op, weight), bias)
            }
            Op::Rescale { input, length } => {
                super::from_rows(rescale::unit(super::rows(&self.values[&input])) * length)
            }
            Op::Mfm { input } | Op::MaxPool { input, .. } | Op::Relu { input } => {
                let input = &self.values[&input];
                let followed = choices.and_then(|choices| choices.winners.get(&value));
                let route = Route::choose(op, input, shape, followed.map(|it| &it[..]), &mut overruled);
                let mut result = route.forward(input);
                if let Op::MaxPool { window, plus_mean: true, .. } = op {
                    mean::forward(window, input, &mut result);
                }
                self.routes.insert(value, route);
                result
            }
            Op::Add { left, right } => &self.values[&left] + &self.values[&right],
            Op::AveragePool { input } => {
                let sums = self.values[&input].sum_axis(Axis(1)).sum_axis(Axis(1));
                super::from_rows(sums / self.network.shape(input).pixels() as f64)
            }
            Op::BatchNorm { input, parameters } => {
                let [scale, shift] = [parameters.scale, parameters.shift].map(|it| self.parameter(it));
                norm::forward(&self.values[&input], &self.moments(input, parameters), scale, shift)
            }
            Op::Dropout { input, .. } if !self.training => self.values[&input].clone(),
            Op::Dropout { input, rate, site } => self.dropout(&self.values[&input], rate, site),
        };
        self.values.insert(value, result);
        overruled
    }

    /// Passes a value's gradient back through its operation, in training.
    pub fn differentiate(&self, value: Value, gradient: &Tensor) -> Partials {
        let mut parameters = Vec::new();
        let op = self.network.op(value);
        let inputs = match op {
            Op::Image | Op::Variable => vec![],
            Op::Conv { input, weight, bias, .. } | Op::Linear { input, weight, bias, .. } => {
                let (by_input, mut by_weight) = self.geometry(value, input).backward(
                    &self.values[&input],
                    &self.filters(op, weight),
                    gradient,
                );
                if let Op::Linear { unit_rows: true, .. } = op {
                    let rows = self.matrix(weight);
                    let by_unit =
                        ArrayView2::from_shape(rows.dim(), &by_weight).expect("it has the weight's size");
                    by_weight = rescale::backward(rows, by_unit).flatten().to_vec();
                }
                parameters.push((weight.index(), by_weight));
                parameters
                    .extend(bias.map(|it| (it.index(), super::rows(gradient).sum_axis(Axis(0)).to_vec())));
                vec![(input, by_input)]
            }
            Op::Mfm { input } | Op::MaxPool { input, .. } | Op::Relu { input } => {
                let mut by_input = self.routes[&value].backward(&self.values[&input], gradient);
                if let Op::MaxPool { window, plus_mean: true, .. } = self.network.op(value) {
                    mean::backward(window, gradient, &mut by_input);
                }
                vec![(input, by_input)]
            }
            Op::Rescale { input, length } => {
                let by_input = rescale::backward(super::rows(&self.values[&input]), super::rows(gradient));
                vec![(input, super::from_rows(by_input * length))]
            }
            Op::Add { left, right } => vec![(left, gradient.clone()), (right, gradient.clone())],
            Op::AveragePool { input } => {
                let pixels = self.network.shape(input).pixels() as f64;
                let share = |(n, _, _, c)| gradient[[n, 0, 0, c]] / pixels;
                vec![(input, Tensor::from_shape_fn(self.values[&input].dim(), share))]
            }
            Op::BatchNorm { input, parameters: NormParameters { scale, shift, .. } } => {
                let (by_input, by_scale, by_shift) =
                    norm::backward(&self.values[&input], self.parameter(scale), gradient);
                parameters.extend([(scale.index(), by_scale), (shift.index(), by_shift)]);
                vec![(input, by_input)]
            }
            Op::Dropout { input, rate, site } => vec![(input, self.dropout(gradient, rate, site))],
        };
        Partials { inputs, parameters }
    }

    /// If the value is a batch norm: its running mean and variance after this batch, with their indices.
    pub fn moved_statistics(&self, value: Value) -> Vec<(usize, Vec<f64>)> {
        let Op::BatchNorm { input, parameters } = self.network.op(value) else { return vec![] };
        let input = &self.values[&input];
        let Moments { mean, variance } = Moments::of(input);
        let count = super::rows(input).nrows() as f64;
        let unbiased = variance * count / (count - 1.0).max(1.0);
        let moved = |running: ParameterId, batch| {
            let blend = |(old, new): (&f64, f64)| (1.0 - NORM_MOMENTUM) * old + NORM_MOMENTUM * new;
            (running.index(), self.parameter(running).iter().zip(batch).map(blend).collect())
        };
        vec![moved(parameters.running_mean, mean), moved(parameters.running_variance, unbiased)]
    }

    /// What a batch norm standardises with: the batch's own moments, or in inference the running ones.
    pub fn moments(&self, input: Value, parameters: NormParameters) -> Moments {
        if self.training {
            return Moments::of(&self.values[&input]);
        }
        let [mean, variance] = [parameters.running_mean, parameters.running_variance]
            .map(|it| self.parameter(it).to_vec().into());
        Moments { mean, variance }
    }

    pub fn parameter(&self, parameter: ParameterId) -> &'a [f64] {
        &self.weights[parameter.index()]
    }

    /// A linear layer's weight, with a row an output.
    pub fn matrix(&self, weight: ParameterId) -> ArrayView2<'a, f64> {
        let (values, rows) =
            (self.parameter(weight), self.network.parameters()[weight.index()].dimensions[0]);
        ArrayView2::from_shape((rows, values.len() / rows), values).expect("the rows are whole")
    }

    /// What a layer multiplies by.
    fn filters(&self, op: Op, weight: ParameterId) -> Cow<'a, [f64]> {
        match op {
            Op::Linear { unit_rows: true, .. } => {
                rescale::unit(self.matrix(weight)).flatten().to_vec().into()
            }
            _ => self.parameter(weight).into(),
        }
    }

    /// A linear layer that flattens channel first is a convolution whose window is the whole map.
    fn geometry(&self, value: Value, input: Value) -> conv::Geometry {
        let (input, output) = (self.network.shape(input), self.network.shape(value));
        match self.network.op(value) {
            Op::Conv { window: Window { size, stride, padding }, .. } => {
                conv::Geometry { input, output, window: (size, size), stride, padding }
            }
            _ => conv::Geometry { input, output, window: (input.height, input.width), stride: 1, padding: 0 },
        }
    }

    fn dropout(&self, input: &Tensor, rate: f64, site: u32) -> Tensor {
        let (_, height, width, _) = input.dim();
        Tensor::from_shape_fn(input.dim(), |(n, y, x, c)| {
            let pixel = ((self.first_sample + n) * height + y) * width + x;
            let kept = dropout_keeps(self.seed, self.step, site, pixel, c, rate);
            if kept { input[[n, y, x, c]] / (1.0 - rate) } else { 0.0 }
        })
    }
}

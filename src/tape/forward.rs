//! Turns chains into the instructions of a forward pass.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::fusion::Chain;
use super::instruction::{
    Activation, AveragePool, Binary, Conv, ConvShape, Dropout, Fold, Gather, Instruction, MaxPool, Norm,
    Rescale, Rows, Tensor, Unfolding,
};
use super::layout::padded;
use super::plan::{Builder, WeightSet};
use super::{Buffer, Element, Op, ParameterId, Shape, Value, Window};

/// Where a step leaves the choices that it made between candidates.
#[derive(Clone, Copy, Debug)]
pub enum Selection {
    /// In the layout of [`Activation::Mfm`], or with a pool of [`Activation::MfmPool`].
    Mfm { mfm: Value, pool: Option<Value>, winners: Buffer },
    /// In the layout of [`MaxPool::winners`].
    Pool { pool: Value, winners: Buffer },
    /// A ReLU passed wherever its own output is above zero.
    Relu { relu: Value },
}

/// A forward pass, with what its backward pass needs to know.
#[derive(Default)]
pub(super) struct Forward {
    pub tensors: HashMap<Value, Tensor>,
    /// Each chain that computes something, with its instruction.
    pub steps: Vec<(Chain, Instruction)>,
    pub selections: Vec<Selection>,
    /// For each layer with unit rows, the filters that those were made from.
    pub raw_filters: HashMap<Value, Rows>,
}

impl Builder<'_> {
    pub fn forward(&mut self, chains: &[Chain], weights: WeightSet, training: bool) -> Result<Forward> {
        let mut pass = Forward::default();
        for &chain in chains {
            self.origin = Some(chain.head);
            let op = self.network.op(chain.head);
            let given = match op {
                Op::Image => Some(self.gather(self.network.shape(chain.head))?),
                Op::Variable => Some(self.variables[&chain.head]),
                Op::Dropout { input, .. } if !training => Some(pass.tensors[&input]),
                _ => None,
            };
            let output = given.unwrap_or_else(|| self.tensor(self.padded_shape(chain.output)));
            pass.tensors.insert(chain.output, output);
            if given.is_none() {
                let instruction = self.lower(chain, &mut pass, weights, training)?;
                pass.steps.push((chain, instruction));
                self.emit(instruction);
            }
        }
        self.origin = None;
        Ok(pass)
    }

    /// The instruction that prepares a chain's gain and bias, if it has a norm.
    pub fn fold(&self, chain: Chain, weights: WeightSet) -> Option<Fold> {
        let (Op::Conv { bias, .. } | Op::Linear { bias, .. }, Op::BatchNorm { parameters, .. }) =
            (self.network.op(chain.head), self.network.op(chain.norm?))
        else {
            return None;
        };
        Some(Fold {
            scale: self.part(weights.exact, parameters.scale),
            shift: self.part(weights.exact, parameters.shift),
            running_mean: self.part(self.statistics, parameters.running_mean),
            running_variance: self.part(self.statistics, parameters.running_variance),
            own_bias: bias.map(|bias| self.part(weights.exact, bias)),
            gain: self.part(self.folded, parameters.running_variance),
            bias: self.part(self.folded, parameters.running_mean),
        })
    }

    fn lower(
        &mut self,
        chain: Chain,
        pass: &mut Forward,
        weights: WeightSet,
        training: bool,
    ) -> Result<Instruction> {
        let Forward { tensors, selections, raw_filters, .. } = pass;
        let output = tensors[&chain.output];
        let residual = chain.residual.map(|residual| tensors[&residual].buffer);
        let op = self.network.op(chain.head);
        Ok(match op {
            Op::Conv { input, weight, bias, .. } | Op::Linear { input, weight, bias, .. } => {
                let shape = self.conv_shape(chain, input, tensors[&input].shape, weight);
                let input = tensors[&input].buffer;
                let winner_bytes = output.buffer.len / 8 * shape.activation.winner_bytes();
                let winners = chain.mfm.filter(|_| training).map(|mfm| {
                    let winners = self.storages.transient(Element::Byte, winner_bytes);
                    selections.push(Selection::Mfm { mfm, pool: chain.pool, winners });
                    winners
                });
                let unit = self.unit_filters(chain.head, weights);
                // For inference they are made once, as the weights settle.
                if let Some(unit) = unit.filter(|_| training) {
                    raw_filters.insert(chain.head, unit.input);
                    self.emit(Instruction::Rescale(unit));
                }
                let filters = unit.map_or(self.part(weights.operands(), weight), |unit| unit.output);
                let fold = self.fold(chain, weights);
                let bias = fold.map(|it| it.bias).or(bias.map(|bias| self.part(weights.exact, bias)));
                Instruction::Conv(Conv {
                    shape,
                    input,
                    normed: None,
                    filters,
                    gain: fold.map(|it| it.gain),
                    bias,
                    residual,
                    relu: chain.relu.is_some(),
                    output: output.buffer,
                    winners,
                })
            }
            Op::BatchNorm { input, parameters } => {
                selections.extend(chain.relu.map(|relu| Selection::Relu { relu }));
                Instruction::Norm(Norm {
                    input: tensors[&input],
                    scale: self.part(weights.exact, parameters.scale),
                    shift: self.part(weights.exact, parameters.shift),
                    running_mean: self.part(self.statistics, parameters.running_mean),
                    running_variance: self.part(self.statistics, parameters.running_variance),
                    moments: training
                        .then(|| self.storages.transient(Element::F32, 2 * output.shape.channels)),
                    residual,
                    relu: chain.relu.is_some(),
                    output: output.buffer,
                })
            }
            Op::MaxPool { input, window, plus_mean } => {
                let winners = training.then(|| self.storages.transient(Element::Byte, output.buffer.len));
                selections.extend(winners.map(|winners| Selection::Pool { pool: chain.head, winners }));
                Instruction::MaxPool(MaxPool {
                    large: tensors[&input],
                    normed: None,
                    small: output,
                    window,
                    plus_mean,
                    winners,
                })
            }
            Op::AveragePool { input } => {
                Instruction::AveragePool(AveragePool { large: tensors[&input], small: output })
            }
            Op::Add { left, right } => Instruction::Add(Binary {
                left: tensors[&left].buffer,
                right: tensors[&right].buffer,
                output: output.buffer,
            }),
            Op::Relu { input } => {
                selections.push(Selection::Relu { relu: chain.head });
                let input = tensors[&input].buffer;
                Instruction::Gate(Binary { left: input, right: input, output: output.buffer })
            }
            Op::Dropout { input, rate, site } => {
                Instruction::Dropout(Dropout { input: tensors[&input], rate, site, output: output.buffer })
            }
            Op::Rescale { input, length } => {
                let (values, width) = (tensors[&input].buffer, output.shape.channels);
                let input = Rows { values, width, are_filters: false, length };
                Instruction::Rescale(Rescale { input, output: output.buffer })
            }
            Op::Mfm { .. } => bail!("an MFM must be the only reader of a convolution or a linear layer"),
            Op::Image | Op::Variable => unreachable!("inputs are given, not computed"),
        })
    }

    fn gather(&mut self, shape: Shape) -> Result<Tensor> {
        let set = self.job.images.context("the network takes images, but the job has none")?;
        let Shape { height, width, channels } = set.stored;
        ensure!(
            height >= shape.height && width >= shape.width && channels == shape.channels,
            "an input of {shape} cannot be cut from images of {}",
            set.stored
        );
        let output = self.tensor(shape);
        let normalisation = self.network.normalisation();
        self.emit(Instruction::Gather(Gather { images: self.images, set, normalisation, output }));
        Ok(output)
    }

    /// Brings a layer into the one form that backends know: a convolution over padded channels.
    fn conv_shape(&self, chain: Chain, source: Value, input: Shape, weight: ParameterId) -> ConvShape {
        let sums = self.network.shape(chain.head).with_channels(self.layouts.of(weight).padded_filters());
        let activation = match (chain.mfm, chain.pool) {
            (None, _) => Activation::Identity,
            (Some(_), None) => Activation::Mfm,
            (Some(_), Some(_)) => Activation::MfmPool,
        };
        let window = match self.network.op(chain.head) {
            Op::Conv { window, .. } => Some(window),
            _ => None,
        };
        let shape = ConvShape { input, unfolding: None, window: Window::POINT, sums, activation };
        match (self.network.op(source), window) {
            (Op::Image, _) => {
                let (height, width) = window.map_or((input.height, input.width), |it| (it.size, it.size));
                let Window { stride, padding, .. } = window.unwrap_or(Window::POINT);
                let unfolding = Some(Unfolding { image: input, height, width, stride, padding });
                ConvShape {
                    input: sums.with_channels(padded(height * width * input.channels)),
                    unfolding,
                    ..shape
                }
            }
            (_, Some(window)) => ConvShape { window, ..shape },
            (_, None) => ConvShape { input: Shape::new(1, 1, input.elements()), ..shape },
        }
    }
}

//! Derives the backward pass from the instructions of a forward pass.

use std::collections::HashMap;

use super::forward::Forward;
use super::fusion::Chain;
use super::instruction::{
    AveragePool, Binary, ConvDataGradient, ConvWeightGradient, Dropout, Instruction, MaxPool, NormGradient,
    RescaleGradient, Tensor,
};
use super::plan::Builder;
use super::{Op, Value};

/// For each value, the sum of what its readers have passed back so far.
pub(super) type Gradients = HashMap<Value, Tensor>;

impl Builder<'_> {
    pub fn backward(&mut self, forward: &Forward, gradients: &mut Gradients) {
        for &(chain, instruction) in forward.steps.iter().rev() {
            self.origin = Some(chain.head);
            self.reverse(chain, instruction, gradients);
            if let (Some(&input), Op::Linear { weight, .. }) =
                (forward.raw_filters.get(&chain.head), self.network.op(chain.head))
            {
                let input_gradient = self.part(self.gradients, weight);
                let in_place = RescaleGradient { input, output_gradient: None, input_gradient };
                self.emit(Instruction::RescaleGradient(in_place));
            }
        }
        self.origin = None;
    }

    fn reverse(&mut self, chain: Chain, instruction: Instruction, gradients: &mut Gradients) {
        let gradient = gradients[&chain.output];
        let op = self.network.op(chain.head);
        let source = op.inputs()[0];
        let mut residual_gradient = gradient;
        let source_gradient = match (op, instruction) {
            (Op::Conv { weight, bias, .. } | Op::Linear { weight, bias, .. }, Instruction::Conv(conv)) => {
                let (shape, output_gradient, winners) = (conv.shape, gradient.buffer, conv.winners);
                self.emit(Instruction::ConvWeightGradient(ConvWeightGradient {
                    shape,
                    input: conv.input,
                    normed: None,
                    output_gradient,
                    winners,
                    filter_gradient: self.part(self.gradients, weight),
                    bias_gradient: bias.map(|bias| self.part(self.gradients, bias)),
                }));
                (self.network.op(source) != Op::Image).then(|| {
                    let result = self.tensor(self.padded_shape(source));
                    self.emit(Instruction::ConvDataGradient(ConvDataGradient {
                        shape,
                        output_gradient,
                        winners,
                        filters: conv.filters,
                        addend: gradients.remove(&source).map(|earlier| earlier.buffer),
                        input_gradient: result.buffer,
                    }));
                    result
                })
            }
            (Op::BatchNorm { parameters, .. }, Instruction::Norm(norm)) => {
                let result = self.tensor(gradient.shape);
                let gated = (norm.relu && norm.residual.is_some()).then(|| self.tensor(gradient.shape));
                residual_gradient = gated.unwrap_or(gradient);
                self.emit(Instruction::NormGradient(NormGradient {
                    input: norm.input,
                    scale: norm.scale,
                    moments: norm.moments.expect("a training pass keeps the moments"),
                    output_gradient: gradient.buffer,
                    gate: norm.relu.then_some(norm.output),
                    normed: None,
                    gated_gradient: gated.map(|gated| gated.buffer),
                    input_gradient: result.buffer,
                    scale_gradient: self.part(self.gradients, parameters.scale),
                    shift_gradient: self.part(self.gradients, parameters.shift),
                }));
                Some(result)
            }
            (Op::Add { right, .. }, _) => {
                self.accumulate(gradients, right, gradient);
                Some(gradient)
            }
            _ => {
                let result = self.tensor(self.padded_shape(source));
                self.emit(reverse_unary(instruction, gradient, result));
                Some(result)
            }
        };
        if let Some(source_gradient) = source_gradient {
            self.accumulate(gradients, source, source_gradient);
        }
        if let Some(residual) = chain.residual {
            self.accumulate(gradients, residual, residual_gradient);
        }
    }

    /// A value's first gradient is taken as it is, so a shortcut costs no copy.
    pub fn accumulate(&mut self, gradients: &mut Gradients, value: Value, gradient: Tensor) {
        if let Some(earlier) = gradients.insert(value, gradient) {
            let sum = self.tensor(gradient.shape);
            self.emit(Instruction::Add(Binary {
                left: earlier.buffer,
                right: gradient.buffer,
                output: sum.buffer,
            }));
            gradients.insert(value, sum);
        }
    }
}

/// The gradient of an instruction with one input and no parameters.
fn reverse_unary(instruction: Instruction, gradient: Tensor, result: Tensor) -> Instruction {
    match instruction {
        Instruction::MaxPool(pool) => {
            Instruction::MaxPoolGradient(MaxPool { large: result, small: gradient, ..pool })
        }
        Instruction::AveragePool(_) => {
            Instruction::AveragePoolGradient(AveragePool { large: result, small: gradient })
        }
        Instruction::Gate(relu) => {
            Instruction::Gate(Binary { left: gradient.buffer, right: relu.output, output: result.buffer })
        }
        Instruction::Dropout(dropout) => {
            Instruction::Dropout(Dropout { input: gradient, output: result.buffer, ..dropout })
        }
        Instruction::Rescale(rescale) => Instruction::RescaleGradient(RescaleGradient {
            input: rescale.input,
            output_gradient: Some(gradient.buffer),
            input_gradient: result.buffer,
        }),
        other => unreachable!("{other:?} is not a step of a forward pass"),
    }
}

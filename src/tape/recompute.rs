//! Tensors that a plan for the CPU works out again, so that it need not keep them.

use std::collections::HashMap;

use super::instruction::{ConvShape, Instruction, Normed, Tensor};
use super::plan::Builder;
use super::{Buffer, Placement, Value};

/// A first layer's output of at least this many bytes is computed again for the backward pass.
const LARGE: usize = 64 << 20;

impl Builder<'_> {
    /// Leaves a batch norm and its ReLU to the readers, where each of them can apply both as it loads.
    pub fn defer_norms(&mut self, tensors: &mut HashMap<Value, Tensor>) {
        for index in 0..self.instructions.len() {
            let (Instruction::Norm(norm), later) =
                self.instructions[index..].split_first_mut().expect("it exists")
            else {
                continue;
            };
            let Some(moments) = norm.moments.filter(|_| norm.relu && norm.residual.is_none()) else {
                continue;
            };
            let (output, normed) = (norm.output, Normed { moments, scale: norm.scale, shift: norm.shift });
            let deferring: Vec<_> =
                later.iter().map(|&it| applying(it, output, norm.input.buffer, normed)).collect();
            if deferring.iter().all(|it| !it.buffers().contains(&output)) {
                later.copy_from_slice(&deferring);
                // A caller who asked for separate tensors wants to look at this one.
                if self.job.placement == Placement::Arena {
                    norm.output = output.slice(0..0);
                    tensors.retain(|_, tensor| tensor.buffer != output);
                }
            }
        }
    }

    /// Computes the first layer again just before its norm's gradient. It has few inputs, so it costs little, and
    /// its output is the largest tensor and the last needed.
    pub fn repeat_first_layer(&mut self, backward_start: usize) {
        let (forward, backward) = self.instructions.split_at(backward_start);
        let first_layer = forward.iter().enumerate().find_map(|(index, it)| match *it {
            Instruction::Conv(conv) if conv.shape.unfolding.is_some() => Some((index, conv)),
            _ => None,
        });
        let Some((index, conv)) = first_layer else { return };
        if conv.output.bytes() < LARGE || self.job.placement != Placement::Arena {
            return;
        }
        let Some(reader) = backward.iter().position(|it| it.buffers().contains(&conv.output)) else { return };
        if matches!(backward[reader], Instruction::NormGradient(it) if it.input.buffer == conv.output) {
            // The planner frees a convolution's output between its last use and the next time it is written.
            self.instructions.insert(backward_start + reader, Instruction::Conv(conv));
            self.origins.insert(backward_start + reader, self.origins[index]);
        }
    }
}

/// The instruction with `raw` in place of `output`, if it can apply the norm that lies between them.
fn applying(mut instruction: Instruction, output: Buffer, raw: Buffer, normed: Normed) -> Instruction {
    // A linear layer sees a whole map as one pixel's channels.
    let has_its_channels = |shape: ConvShape| shape.input.channels == normed.scale.len;
    match &mut instruction {
        Instruction::Conv(it) if it.input == output && has_its_channels(it.shape) => {
            (it.input, it.normed) = (raw, Some(normed))
        }
        Instruction::ConvWeightGradient(it) if it.input == output => {
            (it.input, it.normed) = (raw, Some(normed))
        }
        Instruction::MaxPool(it) if it.large.buffer == output => {
            (it.large.buffer, it.normed) = (raw, Some(normed))
        }
        Instruction::NormGradient(it) if it.gate == Some(output) => {
            (it.gate, it.normed) = (None, Some(normed))
        }
        _ => {}
    }
    instruction
}

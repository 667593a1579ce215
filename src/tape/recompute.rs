//! Tensors that a plan for the CPU works out again, so that it need not keep them.

use std::collections::HashMap;

use super::instruction::{ConvShape, Instruction, Normed, Tensor};
use super::plan::Builder;
use super::{Buffer, Placement, Value};

/// A first layer's output of this many bytes is computed again for the backward pass.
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

    /// The first layer has few inputs, so it costs little. Its output is the largest tensor and the last needed.
    pub fn repeat_first_layer(&mut self, backward_start: usize) {
        let is_first =
            |it: &Instruction| matches!(it, Instruction::Conv(conv) if conv.shape.unfolding.is_some());
        let Some(index) = self.instructions[..backward_start].iter().position(is_first) else { return };
        let Instruction::Conv(conv) = self.instructions[index] else { return };
        let needs_it =
            |it: &Instruction| matches!(it, Instruction::NormGradient(it) if it.input.buffer == conv.output);
        let reader =
            self.instructions[backward_start..].iter().position(|it| it.buffers().contains(&conv.output));
        let reader = reader.map(|it| backward_start + it).filter(|&it| needs_it(&self.instructions[it]));
        if let Some(reader) =
            reader.filter(|_| conv.output.bytes() >= LARGE && self.job.placement == Placement::Arena)
        {
            self.instructions.insert(reader, Instruction::Conv(conv));
            self.origins.insert(reader, self.origins[index]);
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

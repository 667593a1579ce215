//! The tasks of a weight gradient. Each owns some filters over a share of the batch, and the shares' results
//! are added in order.

use std::ops::Range;

use rayon::prelude::*;

use crate::backend::cpu::TASK_ELEMENTS;
use crate::backend::cpu::memory::Frame;
use crate::backend::cpu::parallel::{Cut, Shared, each_pair};
use crate::backend::cpu::scratch::{Needs, Scratch};
use crate::backend::cpu::vector::{add_to, vectorised};
use crate::tape::instruction::{ConvShape, ConvWeightGradient};

/// With the cut of the filters, this keeps some dozens of cores busy.
const MAX_SHARES: usize = 32;
/// The shares' results together, which should stay in cache.
const MAX_ELEMENTS: usize = 2 << 20;

/// Cuts a batch of so many pixels or tiles. A share has at least `shortest`, to be worth a result of its own.
pub fn cut(shape: &ConvShape, len: usize, shortest: usize) -> Cut {
    let most = (len / shortest).min(MAX_ELEMENTS / (shape.sums.channels * shape.depth()));
    Cut::new(len, 1, len.div_ceil(1 << most.clamp(1, MAX_SHARES).ilog2()))
}

pub fn needs(shape: &ConvShape, shares: Cut, per_thread: usize) -> Needs {
    let filters = shape.sums.channels;
    Needs { shared: (shares.parts - 1) * filters * shape.depth(), wide: shares.parts * filters, per_thread }
}

pub struct Task<'a> {
    pub share: Range<usize>,
    pub filters: Range<usize>,
    /// The gradient of those filters, to be overwritten.
    pub result: &'a mut [f32],
    /// The gradient of their biases, to be added to. `None` where there are none.
    pub bias: Option<&'a mut [f64]>,
    pub space: &'a mut [f32],
}

pub fn run(
    it: &ConvWeightGradient,
    frame: &Frame,
    scratch: &mut Scratch,
    [shares, filters]: [Cut; 2],
    task: impl Fn(Task) + Sync,
) {
    let (width, depth) = (it.shape.sums.channels, it.shape.depth());
    let result = frame.write::<f32>(it.filter_gradient);
    let len = result.len();
    let later = &mut scratch.shared[..(shares.parts - 1) * len];
    let biases = &mut scratch.wide[..shares.parts * width];
    biases.fill(0.0);

    let (first_parts, later_parts, bias_parts) =
        (Shared::new(result), Shared::new(later), Shared::new(biases));
    each_pair(Cut::new(shares.parts, 1, 1), filters, |index, filters| {
        let index = index.start;
        let (parts, start) = if index == 0 { (&first_parts, 0) } else { (&later_parts, (index - 1) * len) };
        // SAFETY: no other task has both this share and one of these filters.
        let (result, bias) = unsafe {
            let result = parts.part(start + filters.start * depth, filters.len() * depth);
            (result, bias_parts.part(index * width + filters.start, filters.len()))
        };
        let (bias, space) = (it.bias_gradient.map(|_| bias), &mut scratch.per_thread.mine());
        task(Task { share: shares.part(index), filters, result, bias, space });
    });

    if !later.is_empty() {
        let part = TASK_ELEMENTS / 4;
        result.par_chunks_mut(part).enumerate().for_each(|(index, total)| {
            vectorised!({
                for share in later.chunks_exact(len) {
                    add_to(total, &share[index * part..][..total.len()]);
                }
            });
        });
    }
    if let Some(bias_gradient) = it.bias_gradient {
        for (filter, total) in frame.write::<f32>(bias_gradient).iter_mut().enumerate() {
            *total = biases[filter..].iter().step_by(width).sum::<f64>() as f32;
        }
    }
}

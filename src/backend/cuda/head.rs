//! The launches of `kernels/softmax.cu` and `kernels/rescale.cu`.

use super::launch::{BLOCK, Field, Launch, fields};
use super::lower::Lowering;
use crate::tape::instruction::{LossInput, Rescale, RescaleGradient, Rows, Scoring, Tensor};
use crate::tape::{Buffer, CosineMargin, Element, Loss, MarginKind};

/// The logits that one block takes.
const PART: usize = 4 * 8 * BLOCK;
const SUMMARY_BYTES: usize = 3 * size_of::<f32>();
const NO_MARGIN: CosineMargin = CosineMargin { kind: MarginKind::CosFace, size: 0.0, scale: 1.0 };

impl Lowering {
    /// They leave each sample's cross-entropy at the start of the scratch memory.
    pub fn cross_entropy(&self, logits: LossInput, classes: usize, loss: &Loss) -> Vec<Launch> {
        let first = self.softmax_parts(logits.values, classes, loss, [Some(logits.gradient), None]);
        let second = Launch { kernel: self.typed("softmax_gradient"), ..first.clone() };
        if first.grid[0] == 1 { vec![second] } else { vec![first, second] }
    }

    pub fn scoring(&self, Scoring { logits, classes, scores }: Scoring) -> Vec<Launch> {
        let first = self.softmax_parts(logits, classes, &Loss::SOFTMAX, [None, Some(scores)]);
        let second =
            Launch { kernel: self.typed("softmax_score"), grid: [1, self.job.batch, 1], ..first.clone() };
        vec![first, second]
    }

    fn softmax_parts(
        &self,
        logits: Tensor,
        classes: usize,
        loss: &Loss,
        [gradient, scores]: [Option<Buffer>; 2],
    ) -> Launch {
        let (batch, pitch) = (self.job.batch, logits.shape.channels);
        let (parts, summaries) = (pitch.div_ceil(PART), batch * size_of::<f32>());
        let margin = loss.cosine_margin.unwrap_or(NO_MARGIN);
        let fields = fields![
            fields![self.feed, logits.buffer, gradient, Field::Scratch(summaries), Field::Scratch(0), scores],
            fields![batch, classes, pitch, parts, loss.softmax_weight / batch as f64],
            fields![margin.scale, margin.threshold(), margin.shift(), margin.size.cos(), margin.size.sin()],
            CosineMargin::SMALLEST_SQUARED_SINE,
        ];
        Launch {
            grid: [parts, batch, 1],
            scratch_bytes: summaries + batch * parts * SUMMARY_BYTES,
            ..Launch::new("softmax", self.typed("softmax_parts"), parts, fields)
        }
    }

    pub fn rescale(&self, Rescale { input, output }: Rescale) -> Launch {
        let kernel = self.typed(if input.are_filters { "rescale_filters" } else { "rescale" });
        self.by_rows(kernel, input, None, output)
    }

    pub fn rescale_gradient(&self, it: RescaleGradient) -> Launch {
        let element = if it.input.values.element == Element::Bf16 { "bf16" } else { "f32" };
        let given = it.output_gradient.or(Some(it.input_gradient));
        self.by_rows(format!("rescale_gradient_{element}"), it.input, given, it.input_gradient)
    }

    fn by_rows(
        &self,
        kernel: String,
        input: Rows,
        output_gradient: Option<Buffer>,
        result: Buffer,
    ) -> Launch {
        let rows = input.values.len / input.width;
        let sizes = fields![rows, input.width, input.length, Loss::SMALLEST_LENGTH];
        let fields = fields![self.feed.state, input.values, output_gradient, result, sizes];
        Launch::new("rescale", kernel, rows.div_ceil(BLOCK / 32), fields)
    }
}

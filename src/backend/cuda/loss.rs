//! The launches of `kernels/loss.cu` and `kernels/centres.cu`.

use super::launch::{BLOCK, Field, Launch, fields};
use super::lower::Lowering;
use crate::tape::Loss;
use crate::tape::instruction::{Losses, MoveCentres};

/// The sizes of the kernels' own records.
const SAMPLE_TERMS_BYTES: usize = 6 * size_of::<f32>();
const HINGE_WEIGHTS_BYTES: usize = 2 * size_of::<f32>();
const LINK_BYTES: usize = 2 * size_of::<u32>();

impl Lowering {
    pub fn losses(&self, Losses { loss, classes, logits, distances }: Losses) -> Vec<Launch> {
        let batch = self.job.batch;
        let embedding = distances.map(|it| it.embedding);
        let width = embedding.map_or(0, |it| it.values.shape.channels);

        let rows = batch * width * size_of::<f32>();
        // The samples' cross-entropies come first.
        let mut scratch_bytes = (batch * size_of::<f32>()).next_multiple_of(16);
        let scratch = [rows, rows, rows, batch * SAMPLE_TERMS_BYTES, HINGE_WEIGHTS_BYTES].map(|bytes| {
            scratch_bytes += bytes;
            Field::Scratch(scratch_bytes - bytes)
        });
        let fields = fields![
            fields![self.feed, logits.map_or(Field::Null, |_| Field::Scratch(0))],
            fields![embedding.map(|it| it.values.buffer), embedding.map(|it| it.gradient)],
            fields![
                distances.map(|it| it.centres),
                distances.map(|it| it.moved),
                distances.map(|it| it.mined),
                distances.map(|it| it.rows)
            ],
            fields![scratch.to_vec(), batch, width],
            fields![loss.softmax_weight, loss.center_weight, loss.triplet_weight, loss.penalty_weight],
            fields![loss.margin, Loss::SMALLEST_LENGTH, loss.raw_features],
        ];
        let kernels = [
            ("scale_features", batch, distances.is_some()),
            ("mine", batch, distances.is_some()),
            ("loss_tally", 1, true),
            ("distance_gradient", batch, distances.is_some()),
        ];
        let launch = |kernel, blocks| Launch {
            scratch_bytes,
            ..Launch::new("loss", self.typed(kernel), blocks, fields.clone())
        };
        let own = kernels
            .into_iter()
            .filter(|&(.., needed)| needed)
            .map(|(kernel, blocks, _)| launch(kernel, blocks));
        logits.into_iter().flat_map(|logits| self.cross_entropy(logits, classes, &loss)).chain(own).collect()
    }
}

pub fn move_centres(it: MoveCentres) -> Vec<Launch> {
    let fields = fields![it.centres, it.moved, Field::Scratch(0), it.rows, it.width, it.count(), it.rate];
    let launch = |(kernel, blocks)| Launch {
        scratch_bytes: it.count() * LINK_BYTES,
        ..Launch::new("centres", kernel, blocks, fields.clone())
    };
    [("link_rows", it.count().div_ceil(BLOCK)), ("move_centres", it.count())].map(launch).into()
}

//! The launches of `kernels/optimizer.cu`.

use super::launch::{BLOCK, Field, Launch, fields, partials};
use super::lower::Lowering;
use crate::tape::instruction::{Settle, Update};
use crate::tape::{Buffer, Optimizer};

/// The same on every card, so that the ranks of a run all find the same norm.
const CLIP_BLOCKS: usize = 512;
const FACTOR: Field = Field::Scratch(CLIP_BLOCKS * size_of::<f32>());

impl Lowering {
    pub fn update(&self, update: Update) -> Vec<Launch> {
        let Update { optimizer, weights, gradients, decayed, rounded, .. } = update;
        let [first_share, second_share, memory_share] = optimizer.decay_rates.map(|decay| 1.0 - decay);
        let scale = (self.job.share.batches as f64).recip();
        let fields = fields![
            fields![self.feed, Field::Arrivals, gradients, weights, rounded],
            fields![update.first, update.second, update.peak, update.velocity, update.rate_memory],
            fields![weights.len, decayed, first_share, second_share, memory_share],
            fields![optimizer.delta, optimizer.momentum, optimizer.weight_decay],
            fields![optimizer.clip.map_or(Field::Null, |_| FACTOR), scale],
        ];
        let blocks = weights.len.div_ceil(4 * BLOCK).clamp(1, self.resident_blocks());
        let update = Launch { arrival_counters: 1, ..Launch::new("optimizer", "update", blocks, fields) };
        optimizer.clip.map(|limit| self.clip(gradients, scale, limit)).into_iter().chain([update]).collect()
    }

    fn clip(&self, gradients: Buffer, scale: f64, limit: f64) -> Launch {
        let sizes = fields![gradients.len, scale, limit, Optimizer::CLIP_EPSILON];
        let fields = fields![self.feed.state, partials(0), gradients, FACTOR, sizes];
        let blocks = gradients.len.div_ceil(4 * BLOCK).clamp(1, CLIP_BLOCKS);
        Launch {
            arrival_counters: 1,
            scratch_bytes: (CLIP_BLOCKS + 1) * size_of::<f32>(),
            ..Launch::new("optimizer", "clip", blocks, fields)
        }
    }
}

pub fn settle(Settle { weights, velocity, momentum, settled, rounded }: Settle) -> Launch {
    let fields = fields![weights, velocity, settled, rounded, weights.len, momentum];
    Launch::new("optimizer", "settle", weights.len.div_ceil(4 * BLOCK), fields)
}

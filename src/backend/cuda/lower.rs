//! The launches of each instruction. Every list of fields follows a struct in the module that it names.

use std::collections::HashMap;

use super::gpu::Card;
use super::launch::{BLOCK, Field, Launch, fields};
use super::loss::move_centres;
use super::norm::{WarpSums, fold};
use super::optimizer::settle;
use super::product::{Choice, Product};
use crate::random::Purpose;
use crate::tape::instruction::{AveragePool, Binary, Combine, Dropout, Feed, Gather, Instruction, MaxPool};
use crate::tape::{Buffer, Job, Window};

/// Enough resident blocks to keep a multiprocessor's memory accesses in flight.
const BLOCKS_A_MULTIPROCESSOR: usize = 4;

pub struct Lowering {
    pub job: Job,
    pub feed: Feed,
    pub card: Card,
    /// One for each convolution that is lowered.
    pub choices: HashMap<Product, Choice>,
}

impl Lowering {
    /// For each instruction. They have to run in this order, as a convolution may leave sums for the next.
    pub fn launches(&self, instructions: &[Instruction]) -> Vec<Vec<Launch>> {
        let sums_after =
            |index: usize| self.warp_sums(instructions.get(index)?, instructions.get(index + 1)?);
        let shared_sums = |index: usize| sums_after(index).or_else(|| sums_after(index.checked_sub(1)?));
        instructions.iter().enumerate().map(|(index, it)| self.lower(it, shared_sums(index))).collect()
    }

    fn lower(&self, instruction: &Instruction, sums: Option<WarpSums>) -> Vec<Launch> {
        let mut launches = match *instruction {
            Instruction::Gather(gather) => vec![self.gather(gather)],
            Instruction::Conv(conv) => vec![self.conv(conv, sums)],
            Instruction::ConvDataGradient(gradient) => vec![self.conv_data_gradient(gradient, sums)],
            Instruction::ConvWeightGradient(gradient) => self.conv_weight_gradient(gradient),
            Instruction::Norm(norm) => self.norm(norm, sums),
            Instruction::NormGradient(gradient) => self.norm_gradient(gradient, sums),
            Instruction::MaxPool(pool) => vec![self.pool("max_pool", pool, pool.small.buffer)],
            Instruction::MaxPoolGradient(pool) => {
                vec![self.pool("max_pool_gradient", pool, pool.large.buffer)]
            }
            Instruction::AveragePool(pool) => {
                vec![self.average_pool("average_pool", pool, pool.small.buffer)]
            }
            Instruction::AveragePoolGradient(pool) => {
                vec![self.average_pool("average_pool_gradient", pool, pool.large.buffer)]
            }
            Instruction::Add(binary) => vec![self.binary("add", binary)],
            Instruction::Gate(binary) => vec![self.binary("gate", binary)],
            Instruction::Dropout(dropout) => vec![self.dropout(dropout)],
            Instruction::Rescale(it) => vec![self.rescale(it)],
            Instruction::RescaleGradient(it) => vec![self.rescale_gradient(it)],
            Instruction::Scoring(it) => self.scoring(it),
            Instruction::Losses(losses) => self.losses(losses),
            Instruction::MoveCentres(it) => move_centres(it),
            Instruction::Update(update) => self.update(update),
            Instruction::Combine(it) => vec![self.combine(it)],
            Instruction::Exchange(_) => Vec::new(),
            Instruction::Settle(it) => vec![settle(it)],
            Instruction::Fold(it) => vec![fold(it)],
        };
        launches.retain(|launch| launch.grid[0] > 0);
        launches
    }

    /// The name of a kernel that exists in each precision.
    pub fn typed(&self, kernel: &str) -> String {
        format!("{kernel}_{}", self.job.precision)
    }

    /// The blocks of a kernel that loops over its data.
    pub fn resident_blocks(&self) -> usize {
        BLOCKS_A_MULTIPROCESSOR * self.card.multiprocessors
    }

    /// A launch with one thread for each 8 elements of `result`.
    fn by_runs(&self, module: &'static str, kernel: &str, result: Buffer, fields: Vec<Field>) -> Launch {
        Launch::new(module, self.typed(kernel), result.len.div_ceil(8 * BLOCK), fields)
    }

    /// A `RandomStream`, and the `Share` that places the batch in it.
    fn random_stream(&self, purpose: Purpose, site: u32) -> Vec<Field> {
        fields![self.job.seed as u32, (self.job.seed >> 32) as u32, purpose.stream(site), self.job.share]
    }

    fn gather(&self, Gather { images, set, normalisation, output }: Gather) -> Launch {
        let noise = fields![self.random_stream(Purpose::Noise, 0), set.noise_sigma, set.noise_fraction];
        let fields = fields![
            fields![self.feed, images, output.buffer, self.job.batch, set.stored, output.shape],
            fields![noise, normalisation.mean, normalisation.deviation]
        ];
        Launch::new(
            "augment",
            self.typed("gather"),
            (self.job.batch * output.shape.pixels()).div_ceil(BLOCK),
            fields,
        )
    }

    fn pool(
        &self,
        kernel: &str,
        MaxPool { large, small, window, plus_mean, winners, .. }: MaxPool,
        result: Buffer,
    ) -> Launch {
        let tap_share = if plus_mean { (window.taps() as f64).recip() } else { 0.0 };
        let sizes = fields![self.job.batch, large.shape, small.shape, window];
        let fields = fields![large.buffer, small.buffer, winners, sizes, tap_share];
        self.by_runs("pool", kernel, result, fields)
    }

    fn average_pool(
        &self,
        kernel: &str,
        AveragePool { large, small }: AveragePool,
        result: Buffer,
    ) -> Launch {
        self.pool(
            kernel,
            MaxPool { large, normed: None, small, window: Window::POINT, plus_mean: false, winners: None },
            result,
        )
    }

    fn binary(&self, kernel: &str, Binary { left, right, output }: Binary) -> Launch {
        self.by_runs("pointwise", kernel, output, fields![left, right, output, output.len])
    }

    fn dropout(&self, Dropout { input, rate, site, output }: Dropout) -> Launch {
        let mask = fields![self.random_stream(Purpose::Dropout, site), rate, 1.0 / (1.0 - rate)];
        let fields = fields![self.feed.state, input.buffer, output, output.len, input.shape.channels, mask];
        self.by_runs("pointwise", "dropout", output, fields)
    }

    fn combine(&self, combine: Combine) -> Launch {
        let (kernel, own, lasting, weight) = match combine {
            Combine::Rewind { values, kept } => ("rewind_pass", Some(values), Some(kept), 1.0),
            Combine::Add { values, sums, weight } => ("add_pass", Some(values), Some(sums), weight),
            Combine::File { own, all } => ("file_pass", Some(own), Some(all), 1.0),
            Combine::Next => ("next_pass", None, None, 1.0),
        };
        let elements = own.map_or(1, |own| own.len);
        let fields = fields![self.feed.state, self.job.share, own, lasting, elements, weight];
        Launch::new("combine", kernel, elements.div_ceil(4 * BLOCK), fields)
    }
}

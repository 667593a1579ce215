//! A whole job as one list of instructions over placed buffers.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::backward::Gradients;
use super::forward::Forward;
use super::fusion::fuse;
use super::instruction::{Distances, Feed, Instruction, Settle, Tensor, Update};
use super::layout::{Layouts, padded};
use super::memory::{MemoryMap, Storages};
use super::{
    Allocation, Buffer, Element, Job, LossTerms, MAX_BATCHES, Network, Objective, Op, OptimizerKind,
    ParameterId, ParameterLayout, Place, Precision, RateMemory, Sample, Selection, Shape, Share, StepRates,
    StepState, Value,
};

/// Kernels index a tensor with 32 bits.
const MAX_ELEMENTS: usize = i32::MAX as usize;
/// Mining compares every pair of samples.
pub const MAX_BATCH: usize = 16_384;

/// A weight gradient's operands outlive it by this many instructions, which a GPU can run beside it.
const OVERLAP: usize = 3;

/// The kind of executor that a plan is laid out for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Gpu,
    Cpu,
}

/// A run of instructions that a backend executes as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// From the images to the loss and its first gradients.
    Forward,
    /// In an arena it uses up what [`Self::Forward`] left, so it runs once, straight after that.
    Backward,
    Update,
    /// The three above in one.
    Step,
    /// The first two without their exchanges: each pass of a step but its last, which is a [`Self::Step`].
    Pass,
    /// Prepares the weights for inference. They hold until the next training phase.
    Settle,
    Infer,
    /// [`Self::Infer`] as far as the embedding.
    Embed,
    /// [`Self::Infer`], and then each sample's score.
    Score,
}

/// All trained parameters, flat.
#[derive(Clone, Copy, Debug)]
pub struct WeightSet {
    pub exact: Buffer,
    /// The same in bf16, where that is the precision.
    pub rounded: Option<Buffer>,
}

impl WeightSet {
    pub(super) fn operands(self) -> Buffer {
        self.rounded.unwrap_or(self.exact)
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub job: Job,
    pub feed: Feed,
    pub images: Buffer,
    /// The weights that training works on.
    pub weights: WeightSet,
    /// The weights that inference uses, after [`Phase::Settle`].
    pub settled: Buffer,
    pub gradients: Buffer,
    pub statistics: Buffer,
    pub distances: Option<Distances>,
    /// The training pass's tensors and their gradients. In an arena only variables outlive their readers.
    pub tensors: HashMap<Value, Tensor>,
    pub tensor_gradients: HashMap<Value, Tensor>,
    pub selections: Vec<Selection>,
    /// The embedding and the logits that [`Phase::Infer`] leaves.
    pub inferred: [Tensor; 2],
    /// The [`super::Score`]s that [`Phase::Score`] leaves, unless the logits are a map.
    pub scores: Option<Buffer>,
    /// Where [`Phase::Embed`] and [`Phase::Infer`] end.
    inference_ends: [usize; 2],
    instructions: Vec<Instruction>,
    origins: Vec<Option<Value>>,
    /// Where the backward pass, the update, settling and inference start.
    starts: [usize; 4],
    layouts: Layouts,
    memory: MemoryMap,
}

impl Plan {
    pub fn new(network: &Network, job: &Job, target: Target) -> Result<Self> {
        ensure!(
            (1..=MAX_BATCH).contains(&job.batch),
            "a batch holds 1 to {MAX_BATCH} images, not {}",
            job.batch
        );
        let Share { batches, rank } = job.share;
        ensure!((1..=MAX_BATCHES).contains(&batches), "a step has 1 to {MAX_BATCHES} batches, not {batches}");
        ensure!(rank.is_none() || target == Target::Gpu, "only GPUs can share a step out");
        let outputs = [network.embedding(), network.logits()];
        let mut builder = Builder::new(network, job, target);
        let feed = builder.feed();
        let weights = builder.weight_set(Storages::persistent);

        let mut tensor_gradients = Gradients::new();
        let (mut forward, distances) = match job.objective {
            Objective::Loss(loss) => {
                let used = outputs.into_iter().zip([loss.uses_embedding(), loss.uses_logits()]);
                let roots: Vec<Value> = used.filter_map(|(it, used)| used.then_some(it)).collect();
                ensure!(!roots.is_empty(), "every term of the loss has a weight of zero");
                let forward = builder.forward(&fuse(network, &roots, true), weights, true)?;
                let distances = builder.losses(loss, &forward, &mut tensor_gradients)?;
                (forward, distances)
            }
            Objective::GivenGradient => {
                let forward = builder.forward(&fuse(network, &[network.logits()], true), weights, true)?;
                tensor_gradients.insert(network.logits(), builder.persistent_tensor(network.logits()));
                (forward, None)
            }
            Objective::Inference => {
                (Forward { tensors: builder.variables.clone(), ..Forward::default() }, None)
            }
        };

        let backward_start = builder.instructions.len();
        builder.backward(&forward, &mut tensor_gradients);
        if target == Target::Cpu {
            builder.defer_norms(&mut forward.tensors);
            builder.repeat_first_layer(backward_start);
        }
        let [backward_start, update_start] = builder.share_step(backward_start, feed.state);
        let velocity = if job.trains() { builder.update(weights) } else { None };
        let settle_start = builder.instructions.len();
        let settled = velocity.map_or(weights, |velocity| builder.settle(weights, velocity));
        let chains = fuse(network, &outputs, false);
        let folds: Vec<_> = chains.iter().filter_map(|&chain| builder.fold(chain, settled)).collect();
        folds.into_iter().for_each(|fold| builder.emit(Instruction::Fold(fold)));
        if let Some(unit) = builder.unit_filters(network.logits(), settled) {
            builder.emit(Instruction::Rescale(unit));
        }
        let infer_start = builder.instructions.len();
        let inference = builder.forward(&chains, settled, false)?;
        let inferred = outputs.map(|output| inference.tensors[&output]);
        let embedding = builder.origins[infer_start..].iter().take_while(|&&it| it <= Some(outputs[0]));
        let inference_ends = [infer_start + embedding.count(), builder.instructions.len()];
        let scores = builder.scoring(inferred[1]);

        let Builder { mut storages, instructions, origins, layouts, images, gradients, statistics, .. } =
            builder;
        for (index, instruction) in instructions.iter().enumerate() {
            let stored =
                instruction.buffers().into_iter().filter(|&buffer| buffer != images).map(|buffer| buffer.len);
            // An unfolded image is indexed like a tensor, though it is never stored.
            let unfolded = match instruction {
                Instruction::Conv(conv) => job.batch * conv.shape.input.elements(),
                _ => 0,
            };
            let largest = stored.fold(unfolded, usize::max);
            ensure!(
                largest <= MAX_ELEMENTS,
                "a tensor of {largest} elements is past the limit of {MAX_ELEMENTS}: use a smaller batch or input"
            );
            if let Instruction::Conv(conv) = instruction {
                storages.start_afresh(conv.output, index);
            }
            for buffer in instruction.buffers() {
                storages.mark_use(buffer, index);
            }
            let overlap = if target == Target::Gpu { OVERLAP } else { 0 };
            for earlier in &instructions[index.saturating_sub(overlap)..index] {
                if matches!(earlier, Instruction::ConvWeightGradient(_)) && index < update_start {
                    earlier.buffers().into_iter().for_each(|buffer| storages.mark_use(buffer, index));
                }
            }
        }
        for buffer in [settled.exact, settled.operands(), inferred[0].buffer, inferred[1].buffer] {
            storages.mark_use(buffer, instructions.len());
        }
        Ok(Self {
            job: *job,
            feed,
            images,
            weights,
            settled: settled.exact,
            gradients,
            statistics,
            distances,
            tensors: forward.tensors,
            tensor_gradients,
            selections: forward.selections,
            inferred,
            scores,
            inference_ends,
            instructions,
            origins,
            starts: [backward_start, update_start, settle_start, infer_start],
            layouts,
            memory: storages.place(job.placement),
        })
    }

    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// The first of the operations that an instruction computes or differentiates. The loss and the work on
    /// the weights have none.
    pub fn origin(&self, instruction: usize) -> Option<Value> {
        self.origins[instruction]
    }

    /// The positions of a phase's instructions.
    pub fn span(&self, phase: Phase) -> Range<usize> {
        let [backward, update, settle, infer] = self.starts;
        match phase {
            Phase::Forward => 0..backward,
            Phase::Backward => backward..update,
            Phase::Update => update..settle,
            Phase::Step => 0..settle,
            Phase::Pass => 0..update,
            Phase::Settle => settle..infer,
            Phase::Embed => infer..self.inference_ends[0],
            Phase::Infer => infer..self.inference_ends[1],
            Phase::Score => infer..self.instructions.len(),
        }
    }

    /// The instructions that a phase runs, each with its position.
    pub fn work(&self, phase: Phase) -> impl Iterator<Item = (usize, &Instruction)> {
        let all = self.span(phase).zip(&self.instructions[self.span(phase)]);
        all.filter(move |(_, it)| phase != Phase::Pass || !matches!(it, Instruction::Exchange(_)))
    }

    /// Some may be empty.
    pub fn allocations(&self) -> &[Allocation] {
        &self.memory.allocations
    }

    pub fn place(&self, buffer: Buffer) -> Place {
        self.memory.place(buffer)
    }

    /// One for each of the network's parameters.
    pub fn layouts(&self) -> &[ParameterLayout] {
        self.layouts.all()
    }
}

/// Collects a plan's instructions and buffers.
pub(super) struct Builder<'a> {
    pub network: &'a Network,
    pub job: &'a Job,
    pub layouts: Layouts,
    pub storages: Storages,
    pub images: Buffer,
    pub gradients: Buffer,
    pub statistics: Buffer,
    /// Each folded batch norm's bias and gain, laid out as its statistics are.
    pub folded: Buffer,
    /// The filters of each layer with unit rows, in the job's precision.
    pub unit: HashMap<ParameterId, Buffer>,
    pub variables: HashMap<Value, Tensor>,
    /// The origin of the instructions that are emitted now.
    pub origin: Option<Value>,
    pub instructions: Vec<Instruction>,
    pub origins: Vec<Option<Value>>,
}

impl<'a> Builder<'a> {
    fn new(network: &'a Network, job: &'a Job, target: Target) -> Self {
        let layouts = Layouts::new(network, target);
        let mut storages = Storages::default();
        let mut builder = Self {
            network,
            job,
            images: storages
                .persistent(Element::Byte, job.images.map_or(0, |set| set.count * set.stored.elements())),
            gradients: storages.persistent(Element::F32, if job.trains() { layouts.trained_len } else { 0 }),
            statistics: storages.persistent(Element::F32, layouts.statistics_len),
            folded: storages.persistent(Element::F32, layouts.statistics_len),
            layouts,
            storages,
            unit: HashMap::new(),
            variables: HashMap::new(),
            origin: None,
            instructions: Vec::new(),
            origins: Vec::new(),
        };
        for value in network.values().filter(|&value| network.op(value) == Op::Variable) {
            let tensor = builder.persistent_tensor(value);
            builder.variables.insert(value, tensor);
        }
        builder
    }

    pub fn emit(&mut self, instruction: Instruction) {
        self.instructions.push(instruction);
        self.origins.push(self.origin);
    }

    pub fn padded_shape(&self, value: Value) -> Shape {
        let shape = self.network.shape(value);
        shape.with_channels(padded(shape.channels))
    }

    pub fn tensor(&mut self, shape: Shape) -> Tensor {
        Tensor {
            buffer: self.storages.transient(self.job.precision.element(), self.job.batch * shape.elements()),
            shape,
        }
    }

    /// A parameter's share of a flat buffer.
    pub fn part(&self, flat: Buffer, parameter: ParameterId) -> Buffer {
        flat.slice(self.layouts.of(parameter).range())
    }

    fn persistent_tensor(&mut self, value: Value) -> Tensor {
        let shape = self.padded_shape(value);
        Tensor {
            buffer: self.storages.persistent(self.job.precision.element(), self.job.batch * shape.elements()),
            shape,
        }
    }

    fn feed(&mut self) -> Feed {
        let slots = if self.job.trains() { self.job.share.slots() } else { 1 };
        let mut records = |bytes| self.storages.persistent(Element::Byte, bytes);
        Feed {
            state: records(size_of::<StepState>()),
            samples: records(slots * self.job.batch * size_of::<Sample>()),
            rates: records(slots * size_of::<StepRates>()),
            losses: records(slots * size_of::<LossTerms>()),
        }
    }

    fn weight_set(&mut self, allocate: fn(&mut Storages, Element, usize) -> Buffer) -> WeightSet {
        let mut flat = |element| allocate(&mut self.storages, element, self.layouts.trained_len);
        WeightSet {
            exact: flat(Element::F32),
            rounded: (self.job.precision == Precision::Bf16).then(|| flat(Element::Bf16)),
        }
    }

    /// Returns the velocity, if the optimizer looks ahead.
    fn update(&mut self, weights: WeightSet) -> Option<Buffer> {
        let optimizer = self.job.optimizer;
        let improved = optimizer.kind == OptimizerKind::ImprovedAdam;
        let mut state = || self.storages.persistent(Element::F32, self.layouts.trained_len);
        let update = Update {
            optimizer,
            weights: weights.exact,
            gradients: self.gradients,
            decayed: self.layouts.filters_len,
            rounded: weights.rounded,
            first: state(),
            second: (optimizer.kind != OptimizerKind::Sgd).then(&mut state),
            peak: improved.then(&mut state),
            velocity: improved.then(&mut state),
            rate_memory: (improved && optimizer.rate_memory == RateMemory::PerWeight).then(&mut state),
        };
        self.emit(Instruction::Update(update));
        update.velocity
    }

    fn settle(&mut self, weights: WeightSet, velocity: Buffer) -> WeightSet {
        let settled = self.weight_set(Storages::transient);
        self.emit(Instruction::Settle(Settle {
            weights: weights.exact,
            velocity,
            momentum: self.job.optimizer.momentum,
            settled: settled.exact,
            rounded: settled.rounded,
        }));
        settled
    }
}

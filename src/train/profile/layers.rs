//! Each instruction's name and useful work.

use serde::Serialize;

use super::Limits;
use super::rounds::Figure;
use crate::tape::instruction::{Activation, Conv, ConvShape, Instruction};
use crate::tape::{Buffer, Network, Op, Phase, Plan, Value, Window};

/// A convolution as the network states it, without padding channels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Convolution {
    /// `HxWxC`.
    pub input: String,
    pub filters: usize,
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LayerTiming {
    /// Work that has no weights goes by the last layer before it.
    pub layer: String,
    /// `forward`, `data-gradient`, `weight-gradient`, `backward` or `update`.
    pub pass: &'static str,
    /// What is fused, as in `conv+mfm+add`.
    pub operation: String,
    pub convolution: Option<Convolution>,
    pub ms: f64,
    pub spread_ms: f64,
    /// Two for each product of a convolution or a linear layer. Other arithmetic is not counted.
    pub flops: usize,
    /// The least that has to be read and written.
    pub bytes: usize,
    pub tflops: f64,
    pub gigabytes_per_second: f64,
    pub share_of_limit: Option<f64>,
}

impl LayerTiming {
    pub(super) fn new(
        network: &Network,
        plan: &Plan,
        index: usize,
        time: Figure,
        limits: Option<Limits>,
    ) -> Self {
        let (instruction, origin) = (plan.instructions()[index], plan.origin(index));
        let pass = match instruction {
            Instruction::ConvDataGradient(_) => "data-gradient",
            Instruction::ConvWeightGradient(_) => "weight-gradient",
            _ if plan.span(Phase::Backward).contains(&index) => "backward",
            _ if plan.span(Phase::Update).contains(&index) => "update",
            _ => "forward",
        };
        // A sum of gradients has a layer as its origin too, and does none of its products.
        let product = origin.filter(|_| conv_shape(instruction).is_some());
        let convolution = product.and_then(|value| convolution(network, value));
        let flops = product.map_or(0, |value| 2 * plan.job.batch * products(network, value));
        let bytes = bytes(instruction);
        let (tflops, gigabytes_per_second) = (flops as f64 / time.ms / 1e9, bytes as f64 / time.ms / 1e6);
        let unnamed = if pass == "update" { "optimizer" } else { "loss" };
        Self {
            layer: origin.map_or(unnamed, |value| layer_name(network, value)).to_owned(),
            pass,
            operation: operation(instruction, if convolution.is_some() { "conv" } else { "linear" }),
            convolution,
            ms: time.ms,
            spread_ms: time.spread_ms,
            flops,
            bytes,
            tflops,
            gigabytes_per_second,
            share_of_limit: limits.map(|limits| limits.share(tflops, gigabytes_per_second)),
        }
    }
}

fn layer_name(network: &Network, value: Value) -> &str {
    let weight = |earlier| match network.op(earlier) {
        Op::Conv { weight, .. } | Op::Linear { weight, .. } => Some(weight),
        Op::BatchNorm { parameters, .. } => Some(parameters.scale),
        _ => None,
    };
    let last = network.values().take(value.index() + 1).rev().find_map(weight);
    last.map_or("input", |weight| network.parameters()[weight.index()].name.trim_end_matches(".weight"))
}

fn convolution(network: &Network, value: Value) -> Option<Convolution> {
    let Op::Conv { input, window: Window { size, stride, padding }, .. } = network.op(value) else {
        return None;
    };
    let (input, filters) = (network.shape(input).to_string(), network.shape(value).channels);
    Some(Convolution { input, filters, size, stride, padding })
}

/// For one image, in any of the three passes.
fn products(network: &Network, value: Value) -> usize {
    let (Op::Conv { weight, .. } | Op::Linear { weight, .. }) = network.op(value) else { return 0 };
    network.shape(value).pixels() * network.parameters()[weight.index()].elements()
}

fn conv_shape(instruction: Instruction) -> Option<ConvShape> {
    match instruction {
        Instruction::Conv(it) => Some(it.shape),
        Instruction::ConvDataGradient(it) => Some(it.shape),
        Instruction::ConvWeightGradient(it) => Some(it.shape),
        _ => None,
    }
}

fn operation(instruction: Instruction, product: &str) -> String {
    let (head, ending) = match instruction {
        Instruction::Conv(Conv { gain, residual, relu, .. }) => {
            (product, [gain.is_some(), residual.is_some(), relu])
        }
        Instruction::ConvDataGradient(it) => (product, [false, it.addend.is_some(), false]),
        Instruction::Norm(it) => ("norm", [false, it.residual.is_some(), it.relu]),
        Instruction::NormGradient(it) => ("norm", [false, false, it.gate.is_some()]),
        Instruction::ConvWeightGradient(_) => (product, [false; 3]),
        Instruction::Gather(_) => return "augment".into(),
        Instruction::MaxPool(_) | Instruction::MaxPoolGradient(_) => return "max-pool".into(),
        Instruction::AveragePool(_) | Instruction::AveragePoolGradient(_) => return "average-pool".into(),
        Instruction::Add(_) => return "add".into(),
        Instruction::Gate(_) => return "relu".into(),
        Instruction::Dropout(_) => return "dropout".into(),
        Instruction::Rescale(_) | Instruction::RescaleGradient(_) => return "rescale".into(),
        Instruction::Scoring(_) => return "score".into(),
        Instruction::Losses(_) => return "loss".into(),
        Instruction::MoveCentres(_) => return "centres".into(),
        Instruction::Combine(_) | Instruction::Exchange(_) => return "combine".into(),
        Instruction::Update(_) => return "update".into(),
        Instruction::Settle(_) | Instruction::Fold(_) => return "settle".into(),
    };
    let activation = match conv_shape(instruction).map(|shape| shape.activation) {
        Some(Activation::Mfm) => "+mfm",
        Some(Activation::MfmPool) => "+mfm+pool",
        Some(Activation::Identity) | None => "",
    };
    let ending =
        ["+norm", "+add", "+relu"].into_iter().zip(ending).filter_map(|(name, has)| has.then_some(name));
    [head, activation].into_iter().chain(ending).collect()
}

/// Each buffer once, except where only a part of one is needed, or one is both read and written.
fn bytes(instruction: Instruction) -> usize {
    let mut buffers = instruction.buffers();
    buffers.dedup();
    let all: usize = buffers.iter().map(|buffer| buffer.bytes()).sum();
    // A window that is smaller than its stride steps over pixels.
    let skipped = |input: Buffer, shape: ConvShape| {
        let read = shape.input.pixels().min(shape.sums.pixels() * shape.window.taps());
        input.bytes() * (shape.input.pixels() - read) / shape.input.pixels()
    };
    match instruction {
        Instruction::Gather(it) => it.output.buffer.len + it.output.buffer.bytes(),
        Instruction::Conv(it) => all - skipped(it.input, it.shape),
        Instruction::ConvWeightGradient(it) => all - skipped(it.input, it.shape),
        Instruction::Losses(it) => all - it.distances.map_or(0, |it| it.centres.bytes() + it.moved.bytes()),
        Instruction::MoveCentres(it) => 3 * it.rows.bytes(),
        Instruction::Update(it) => 2 * all - it.gradients.bytes() - it.rounded.map_or(0, Buffer::bytes),
        _ => all,
    }
}

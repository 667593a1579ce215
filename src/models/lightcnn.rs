//! The LightCNNs under their authors' names, and L-MRN, which adds level-wise shortcuts to LightCNN-29.

use anyhow::Result;

use crate::tape::{Layer, Network, Shape, Tape, Value, Window};

const EMBEDDING: usize = 256;
/// How much smaller the last layer of each block starts, and the classifier.
const DAMPING: f64 = 0.1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Nine,
    TwentyNine,
    TwentyNineV2,
    Lmrn { levels: u8 },
}

pub fn network(input: Shape, variant: Variant, classes: usize, dropout: f64) -> Result<Network> {
    let mut net = Recorder { tape: Tape::new(), variant };
    let image = net.tape.image(input);
    let features = if variant == Variant::Nine { net.nine_layers(image) } else { net.residual_layers(image) };
    let fan_in = net.tape.shape(features).elements();
    let classifier = net.layer("fc2".into(), classes, EMBEDDING, DAMPING);
    if variant == Variant::TwentyNineV2 {
        let embedding = net.tape.linear(features, net.layer("fc".into(), EMBEDDING, fan_in, 1.0));
        return net.tape.classify(embedding, dropout, classifier.without_bias());
    }
    let name = if variant == Variant::Nine { "fc1.filter" } else { "fc.filter" };
    let sums = net.tape.linear(features, net.layer(name.into(), 2 * EMBEDDING, fan_in, 1.0));
    let embedding = net.tape.mfm(sums);
    net.tape.classify(embedding, dropout, classifier)
}

struct Recorder {
    tape: Tape,
    variant: Variant,
}

impl Recorder {
    fn nine_layers(&mut self, image: Value) -> Value {
        let stem = self.conv_mfm(image, "features.0", 48, 5, 1.0);
        let mut x = self.pool(stem);
        for parts in [&[(2, 96)][..], &[(4, 192)], &[(6, 128), (7, 128)]] {
            for &(position, channels) in parts {
                x = self.group(x, &format!("features.{position}"), channels, 1.0);
            }
            x = self.pool(x);
        }
        x
    }

    fn residual_layers(&mut self, image: Value) -> Value {
        // A pool that adds the mean about doubles the signal.
        let before_pool = if self.variant == Variant::TwentyNineV2 { 0.5 } else { 1.0 };
        let stem = self.conv_mfm(image, "conv1", 48, 5, before_pool);
        let p1 = self.pool(stem);
        let mut x = p1;
        for (stage, parts) in [&[(1, 96)][..], &[(2, 192)], &[(3, 128), (4, 128)]].into_iter().enumerate() {
            let stage_input = x;
            for (index, &(number, channels)) in parts.iter().enumerate() {
                let gain = if index + 1 == parts.len() { before_pool } else { 1.0 };
                x = self.blocks(x, number);
                x = self.group(x, &format!("group{number}"), channels, gain);
            }
            x = self.pool(x);
            if self.has_level(3) {
                x = self.add_projection(x, stage_input, format!("stage.{stage}"), 2);
            }
        }
        if self.has_level(2) { self.add_projection(x, p1, "root".into(), 8) } else { x }
    }

    fn has_level(&self, level: u8) -> bool {
        matches!(self.variant, Variant::Lmrn { levels } if levels >= level)
    }

    fn pool(&mut self, input: Value) -> Value {
        match self.variant {
            Variant::TwentyNineV2 => self.tape.max_plus_mean_pool(input, Window::HALVING),
            _ => self.tape.max_pool(input, Window::HALVING),
        }
    }

    /// The `number`th run of residual blocks, which also has that many.
    fn blocks(&mut self, input: Value, number: usize) -> Value {
        let channels = self.tape.shape(input).channels;
        let mut x = input;
        for block in 0..number {
            let inner = self.conv_mfm(x, &format!("block{number}.{block}.conv1"), channels, 3, 1.0);
            let outer = self.conv_mfm(inner, &format!("block{number}.{block}.conv2"), channels, 3, DAMPING);
            x = self.tape.add(outer, x);
        }
        if self.has_level(4) { self.add_projection(x, input, format!("skip.{}", number - 1), 1) } else { x }
    }

    fn group(&mut self, input: Value, name: &str, channels: usize, gain: f64) -> Value {
        let mixed = self.conv_mfm(input, &format!("{name}.conv_a"), self.tape.shape(input).channels, 1, 1.0);
        self.conv_mfm(mixed, &format!("{name}.conv"), channels, 3, gain)
    }

    fn add_projection(&mut self, x: Value, source: Value, name: String, stride: usize) -> Value {
        let layer = self.layer(name, self.tape.shape(x).channels, self.tape.shape(source).channels, 1.0);
        let projected = self.tape.conv(source, layer.without_bias(), Window::centred(1, stride));
        self.tape.add(x, projected)
    }

    fn conv_mfm(&mut self, input: Value, name: &str, channels: usize, size: usize, gain: f64) -> Value {
        let fan_in = self.tape.shape(input).channels * size * size;
        let layer = self.layer(format!("{name}.filter"), 2 * channels, fan_in, gain);
        let sums = self.tape.conv(input, layer, Window::centred(size, 1));
        self.tape.mfm(sums)
    }

    /// L-MRN starts as PyTorch's layers do. Without its shortcuts, learning stalls for about ten epochs from
    /// there, so the others start from normal weights that keep the signal's size.
    fn layer(&self, name: String, outputs: usize, fan_in: usize, gain: f64) -> Layer {
        match self.variant {
            Variant::Lmrn { .. } => Layer::new(name, outputs),
            _ => Layer::new(name, outputs).normal(gain / (fan_in as f64).sqrt()),
        }
    }
}

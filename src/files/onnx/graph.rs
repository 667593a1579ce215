//! A tape as an ONNX graph. Its maps are NCHW, so the weights keep PyTorch's layouts.

use anyhow::{Context, Result, bail, ensure};

use super::messages::{Attribute, Graph, Node, Tensor, ValueInfo};
use crate::tape::{Loss, NORM_EPSILON, Network, Normalisation, Op, ParameterId, Value, Window};

const INPUT: &str = "images";

pub fn graph(network: &Network, weights: &[Vec<f32>], outputs: &[(&str, Value)]) -> Result<Graph> {
    let image = network.input().context("the network takes no image")?;
    let initializer = network.parameters().iter().zip(weights);
    let graph = Graph {
        name: env!("CARGO_PKG_NAME").into(),
        initializer: initializer.map(|(it, values)| Tensor::new(&it.name, &it.dimensions, values)).collect(),
        input: vec![ValueInfo::batch(INPUT, &[image.channels, image.height, image.width])],
        ..Graph::default()
    };
    let mut writer = Writer { network, graph, names: Vec::new() };
    for value in network.values() {
        let name = writer.translate(value)?;
        writer.names.push(name);
    }
    for &(name, value) in outputs {
        let shape = network.shape(value);
        ensure!(shape.pixels() == 1, "the network's {name} must be a vector, not a map of {shape}");
        writer.push("Flatten", vec![writer.name(value)], vec![name.into()], &[]);
        writer.graph.output.push(ValueInfo::batch(name, &[shape.channels]));
    }
    // A classifier by cosine has no use for its bias.
    let Graph { initializer, node, .. } = &mut writer.graph;
    initializer.retain(|tensor| node.iter().any(|node| node.input.contains(&tensor.name)));
    Ok(writer.graph)
}

struct Writer<'a> {
    network: &'a Network,
    graph: Graph,
    /// Of each value so far. Each has four dimensions, as a vector is a map of one pixel.
    names: Vec<String>,
}

impl Writer<'_> {
    fn translate(&mut self, value: Value) -> Result<String> {
        Ok(match self.network.op(value) {
            Op::Image => self.normalised(self.network.shape(value).channels),
            Op::Variable => bail!("the network reads a variable, and an export takes only the image"),
            Op::Conv { input, weight, bias, window } => {
                let inputs = self.with_parameters(self.name(input), [weight].into_iter().chain(bias));
                self.node("Conv", inputs, &sliding(window))
            }
            Op::Rescale { input, length } => {
                let name = format!("length_{}", self.graph.node.len());
                self.graph.initializer.push(Tensor::new(&name, &[], &[length as f32]));
                let unit = self.unit_rows(self.name(input));
                self.node("Mul", vec![unit, name], &[])
            }
            Op::Linear { input, weight, bias, unit_rows } => {
                let rows = self.node("Flatten", vec![self.name(input)], &[]);
                let mut inputs = self.with_parameters(rows, [weight].into_iter().chain(bias));
                if unit_rows {
                    inputs[1] = self.unit_rows(inputs[1].clone());
                }
                let sums = self.node("Gemm", inputs, &[Attribute::integer("transB", 1)]);
                self.node("Unsqueeze", vec![sums], &[Attribute::integers("axes", &[2, 3])])
            }
            Op::Mfm { input } => {
                let halves = ["first", "second"].map(|half| format!("{half}_half_{}", self.graph.node.len()));
                self.push("Split", vec![self.name(input)], halves.to_vec(), &[Attribute::integer("axis", 1)]);
                self.node("Max", halves.into(), &[])
            }
            Op::Add { left, right } => self.node("Add", vec![self.name(left), self.name(right)], &[]),
            Op::MaxPool { input, window, plus_mean } => {
                let largest = self.node("MaxPool", vec![self.name(input)], &sliding(window));
                if !plus_mean {
                    return Ok(largest);
                }
                let attributes =
                    [&sliding(window)[..], &[Attribute::integer("count_include_pad", 1)]].concat();
                let mean = self.node("AveragePool", vec![self.name(input)], &attributes);
                self.node("Add", vec![largest, mean], &[])
            }
            Op::AveragePool { input } => self.node("GlobalAveragePool", vec![self.name(input)], &[]),
            Op::BatchNorm { input, parameters: it } => {
                let parts = [it.scale, it.shift, it.running_mean, it.running_variance];
                let inputs = self.with_parameters(self.name(input), parts);
                self.node("BatchNormalization", inputs, &[Attribute::float("epsilon", NORM_EPSILON)])
            }
            Op::Relu { input } => self.node("Relu", vec![self.name(input)], &[]),
            Op::Dropout { input, .. } => self.name(input),
        })
    }

    fn normalised(&mut self, channels: usize) -> String {
        let (normalisation, mut pixels) = (self.network.normalisation(), INPUT.to_owned());
        if normalisation != Normalisation::NONE {
            let Normalisation { mean, deviation } = normalisation;
            for (operator, name, values) in [("Sub", "mean", mean), ("Div", "deviation", deviation)] {
                let values = values.map(|value| value as f32);
                self.graph.initializer.push(Tensor::new(name, &[1, channels, 1, 1], &values[..channels]));
                pixels = self.node(operator, vec![pixels, name.into()], &[]);
            }
        }
        pixels
    }

    /// `LpNormalization` would do, but few runtimes have it.
    fn unit_rows(&mut self, rows: String) -> String {
        let floor = format!("smallest_length_{}", self.graph.node.len());
        self.graph.initializer.push(Tensor::new(&floor, &[], &[Loss::SMALLEST_LENGTH as f32]));
        let lengths = self.node("ReduceL2", vec![rows.clone()], &[Attribute::integers("axes", &[1])]);
        let lengths = self.node("Max", vec![lengths, floor], &[]);
        self.node("Div", vec![rows, lengths], &[])
    }

    fn name(&self, value: Value) -> String {
        self.names[value.index()].clone()
    }

    fn with_parameters(
        &self,
        input: String,
        parameters: impl IntoIterator<Item = ParameterId>,
    ) -> Vec<String> {
        let names = parameters.into_iter().map(|id| self.network.parameters()[id.index()].name.clone());
        [input].into_iter().chain(names).collect()
    }

    /// Returns the name of its one output. Only parameters have a dot in theirs.
    fn node(&mut self, operator: &str, inputs: Vec<String>, attributes: &[Attribute]) -> String {
        let output = format!("{}_{}", operator.to_lowercase(), self.graph.node.len());
        self.push(operator, inputs, vec![output.clone()], attributes);
        output
    }

    fn push(&mut self, operator: &str, input: Vec<String>, output: Vec<String>, attributes: &[Attribute]) {
        let name = format!("{operator}_{}", self.graph.node.len());
        self.graph.node.push(Node {
            input,
            output,
            name,
            op_type: operator.into(),
            attribute: attributes.into(),
        });
    }
}

fn sliding(Window { size, stride, padding }: Window) -> [Attribute; 3] {
    [
        Attribute::integers("kernel_shape", &[size; 2]),
        Attribute::integers("strides", &[stride; 2]),
        Attribute::integers("pads", &[padding; 4]),
    ]
}

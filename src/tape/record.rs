//! Recording a network.

use anyhow::{Result, bail, ensure};

use super::{
    Node, NormParameters, Normalisation, Op, Parameter, ParameterId, Role, Shape, Start, Value, Weights,
    Window,
};

/// The largest side and stride of a window: the position of a pool's winner has to fit in a byte.
const MAX_WINDOW: usize = 16;

/// The weights of a convolution or linear layer. They start as PyTorch's do unless told otherwise.
#[derive(Clone, Debug)]
pub struct Layer {
    name: String,
    outputs: usize,
    has_bias: bool,
    deviation: Option<f64>,
}

impl Layer {
    /// A layer with the parameters `name.weight` and `name.bias`.
    pub fn new(name: impl Into<String>, outputs: usize) -> Self {
        Self { name: name.into(), outputs, has_bias: true, deviation: None }
    }

    pub fn without_bias(self) -> Self {
        Self { has_bias: false, ..self }
    }

    /// Starts from normal weights of this deviation, and a zero bias.
    pub fn normal(self, deviation: f64) -> Self {
        Self { deviation: Some(deviation), ..self }
    }
}

/// Records operations in the order of the forward pass. The first mistake is reported by [`Tape::finish`].
#[derive(Default)]
pub struct Tape {
    nodes: Vec<Node>,
    parameters: Vec<Parameter>,
    normalisation: Normalisation,
    mistake: Option<String>,
}

impl Tape {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.nodes[value.0].shape
    }

    /// The batch of images. Only convolutions and linear layers may read it.
    pub fn image(&mut self, shape: Shape) -> Value {
        self.require(matches!(shape.channels, 1 | 3), || format!("the input {shape} needs 1 or 3 channels"));
        let first = self.nodes.iter().all(|node| node.op != Op::Image);
        self.require(first, || "a network takes one image".into());
        self.push(Op::Image, shape)
    }

    /// The same, with a mean and a deviation taken out after the augmentation.
    pub fn normalised_image(&mut self, shape: Shape, normalisation: Normalisation) -> Value {
        let Normalisation { mean, deviation } = normalisation;
        let sound =
            mean.iter().all(|it| it.is_finite()) && deviation.iter().all(|&it| it.is_finite() && it > 0.0);
        self.require(sound, || format!("{normalisation:?} needs finite numbers, and deviations above zero"));
        self.normalisation = normalisation;
        self.image(shape)
    }

    pub fn variable(&mut self, shape: Shape) -> Value {
        self.push(Op::Variable, shape)
    }

    pub fn conv(&mut self, input: Value, layer: Layer, window: Window) -> Value {
        let shape = self.slide(input, window).with_channels(layer.outputs);
        let (weight, bias) = self.layer(layer, &[self.shape(input).channels, window.size, window.size]);
        self.push(Op::Conv { input, weight, bias, window }, shape)
    }

    pub fn linear(&mut self, input: Value, layer: Layer) -> Value {
        let shape = Shape::new(1, 1, layer.outputs);
        let (weight, bias) = self.layer(layer, &[self.shape(input).elements()]);
        self.push(Op::Linear { input, weight, bias, unit_rows: false }, shape)
    }

    /// Max-feature-map. It must be the only reader of a convolution or linear layer.
    pub fn mfm(&mut self, input: Value) -> Value {
        let shape = self.shape(input);
        self.require(shape.channels.is_multiple_of(2), || {
            format!("MFM cannot halve the channels of {shape}")
        });
        self.push(Op::Mfm { input }, shape.with_channels(shape.channels / 2))
    }

    pub fn add(&mut self, left: Value, right: Value) -> Value {
        let shapes = [self.shape(left), self.shape(right)];
        self.require(shapes[0] == shapes[1], || format!("cannot add {} and {}", shapes[0], shapes[1]));
        self.push(Op::Add { left, right }, shapes[0])
    }

    pub fn max_pool(&mut self, input: Value, window: Window) -> Value {
        let shape = self.slide(input, window);
        self.push(Op::MaxPool { input, window, plus_mean: false }, shape)
    }

    /// Each window's maximum plus its mean.
    pub fn max_plus_mean_pool(&mut self, input: Value, window: Window) -> Value {
        let shape = self.slide(input, window);
        self.push(Op::MaxPool { input, window, plus_mean: true }, shape)
    }

    pub fn average_pool(&mut self, input: Value) -> Value {
        self.push(Op::AveragePool { input }, Shape::new(1, 1, self.shape(input).channels))
    }

    pub fn batch_norm(&mut self, input: Value, name: &str) -> Value {
        let shape = self.shape(input);
        let mut vector = |part, role, value| {
            self.parameter(format!("{name}.{part}"), vec![shape.channels], role, Start::Constant(value))
        };
        let parameters = NormParameters {
            scale: vector("weight", Role::Vector, 1.0),
            shift: vector("bias", Role::Vector, 0.0),
            running_mean: vector("running_mean", Role::Statistic, 0.0),
            running_variance: vector("running_var", Role::Statistic, 1.0),
        };
        self.push(Op::BatchNorm { input, parameters }, shape)
    }

    pub fn relu(&mut self, input: Value) -> Value {
        self.push(Op::Relu { input }, self.shape(input))
    }

    pub fn dropout(&mut self, input: Value, rate: f64) -> Value {
        self.require((0.0..1.0).contains(&rate), || {
            format!("dropout must be at least 0 and below 1, not {rate}")
        });
        if rate == 0.0 {
            return input;
        }
        let site = self.nodes.iter().filter(|node| matches!(node.op, Op::Dropout { .. })).count() as u32;
        self.push(Op::Dropout { input, rate, site }, self.shape(input))
    }

    /// Ends a network in the usual way: dropout on the embedding, then a linear classifier.
    pub fn classify(mut self, embedding: Value, dropout: f64, classifier: Layer) -> Result<Network> {
        let kept = self.dropout(embedding, dropout);
        let logits = self.linear(kept, classifier);
        self.finish(embedding, logits)
    }

    pub fn finish(self, embedding: Value, logits: Value) -> Result<Network> {
        if let Some(mistake) = self.mistake {
            bail!("the network cannot be built: {mistake}");
        }
        let Self { nodes, parameters, normalisation, .. } = self;
        let network = Network { nodes, parameters, normalisation, embedding, logits };
        let reads_pixels = [embedding, logits].iter().any(|&output| network.op(output) == Op::Image);
        ensure!(!reads_pixels, "the network cannot be built: its output is the image itself");
        Ok(network)
    }

    fn require(&mut self, holds: bool, mistake: impl FnOnce() -> String) {
        if !holds && self.mistake.is_none() {
            self.mistake = Some(mistake());
        }
    }

    fn slide(&mut self, input: Value, window: Window) -> Shape {
        let shape = self.shape(input);
        self.require(window.size.max(window.stride) <= MAX_WINDOW, || {
            format!("a window's size and stride are at most {MAX_WINDOW}")
        });
        let output = window.slide(shape);
        self.require(output.is_some(), || format!("{window:?} does not fit a map of {shape}"));
        output.unwrap_or(shape)
    }

    fn push(&mut self, op: Op, shape: Shape) -> Value {
        self.require(shape.elements() > 0, || format!("a tensor of {shape} is empty"));
        let reads_image = op.inputs().iter().any(|input| self.nodes[input.0].op == Op::Image);
        self.require(!reads_image || matches!(op, Op::Conv { .. } | Op::Linear { .. }), || {
            "only a convolution or a linear layer may read the image".into()
        });
        self.nodes.push(Node { op, shape });
        Value(self.nodes.len() - 1)
    }

    fn layer(&mut self, layer: Layer, inputs: &[usize]) -> (ParameterId, Option<ParameterId>) {
        let fan_in = inputs.iter().product::<usize>() as f64;
        let [weight_start, bias_start] = match layer.deviation {
            Some(deviation) => [Start::Normal { deviation }, Start::Constant(0.0)],
            None => [Start::Uniform { bound: fan_in.sqrt().recip() }; 2],
        };
        let Layer { name, outputs, has_bias, .. } = layer;
        let dimensions = [&[outputs], inputs].concat();
        let weight = self.parameter(format!("{name}.weight"), dimensions, Role::Filter, weight_start);
        let bias =
            has_bias.then(|| self.parameter(format!("{name}.bias"), vec![outputs], Role::Vector, bias_start));
        (weight, bias)
    }

    fn parameter(&mut self, name: String, dimensions: Vec<usize>, role: Role, start: Start) -> ParameterId {
        let fresh = self.parameters.iter().all(|parameter| parameter.name != name);
        self.require(fresh, || format!("two parameters are named {name}"));
        self.parameters.push(Parameter { name, dimensions, role, start });
        ParameterId(self.parameters.len() - 1)
    }
}

/// A finished tape.
#[derive(Clone, Debug)]
pub struct Network {
    nodes: Vec<Node>,
    parameters: Vec<Parameter>,
    normalisation: Normalisation,
    embedding: Value,
    logits: Value,
}

impl Network {
    /// Every value, in the order of the forward pass.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + ExactSizeIterator + use<> {
        (0..self.nodes.len()).map(Value)
    }

    pub fn op(&self, value: Value) -> Op {
        self.nodes[value.0].op
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.nodes[value.0].shape
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    pub fn embedding(&self) -> Value {
        self.embedding
    }

    pub fn logits(&self) -> Value {
        self.logits
    }

    pub fn classes(&self) -> usize {
        self.shape(self.logits).channels
    }

    /// The weight and bias of the one linear layer between the embedding and the logits, dropout aside.
    pub fn classifier(&self) -> Option<(ParameterId, Option<ParameterId>)> {
        let Op::Linear { input, weight, bias, .. } = self.op(self.logits) else { return None };
        let input = if let Op::Rescale { input, .. } = self.op(input) { input } else { input };
        let is_dropped = matches!(self.op(input), Op::Dropout { input, .. } if input == self.embedding);
        (input == self.embedding || is_dropped).then_some((weight, bias))
    }

    /// The same network, whose logits are `scale` times the cosines between the embedding and each row of the
    /// classifier. The parameters stay the same, so both load the same files: a bias is unused, and reads as zeros.
    pub fn by_cosine(mut self, scale: f64) -> Result<Self> {
        ensure!(scale.is_finite() && scale > 0.0, "the scale of the cosines must be above 0, not {scale}");
        let is_last = self.logits.0 + 1 == self.nodes.len();
        let fits = is_last && self.classifier().is_some() && self.shape(self.embedding).pixels() == 1;
        let (Node { op: Op::Linear { mut input, weight, bias, .. }, shape }, true) =
            (self.nodes[self.logits.0], fits)
        else {
            bail!("cosines need a network that ends in one linear layer on an embedding that is a vector");
        };
        self.nodes.pop();
        if let Op::Rescale { input: unscaled, .. } = self.op(input) {
            input = unscaled;
            self.nodes.pop();
        }
        bias.into_iter().for_each(|bias| self.parameters[bias.0].start = Start::Constant(0.0));
        // Short rows turn so fast that all of them flee to the far side of the embeddings, where ArcFace's margin
        // costs least, and nothing is learnt there.
        if let Start::Normal { deviation } = &mut self.parameters[weight.0].start {
            *deviation = (self.nodes[input.0].shape.channels as f64).sqrt().recip();
        }
        let rescaled = Value(self.nodes.len());
        self.nodes.push(Node { op: Op::Rescale { input, length: scale }, shape: self.shape(input) });
        self.nodes
            .push(Node { op: Op::Linear { input: rescaled, weight, bias: None, unit_rows: true }, shape });
        Ok(Self { logits: Value(rescaled.0 + 1), ..self })
    }

    /// What [`Self::by_cosine`] was given.
    pub fn cosine_scale(&self) -> Option<f64> {
        let Op::Linear { input, .. } = self.op(self.logits) else { return None };
        if let Op::Rescale { length, .. } = self.op(input) { Some(length) } else { None }
    }

    /// The network up to its embedding, which is its logits too. Its parameters are the first of these.
    pub fn backbone(&self) -> Self {
        let mut backbone = Self { logits: self.embedding, ..self.clone() };
        let first_parameter = |node: Node| match node.op {
            Op::Conv { weight, .. } | Op::Linear { weight, .. } => Some(weight),
            Op::BatchNorm { parameters, .. } => Some(parameters.scale),
            _ => None,
        };
        if let Some(first) =
            backbone.nodes.split_off(self.embedding.0 + 1).into_iter().find_map(first_parameter)
        {
            backbone.parameters.truncate(first.0);
        }
        backbone
    }

    /// The shape of the image, for a network that takes one.
    pub fn input(&self) -> Option<Shape> {
        self.nodes.iter().find(|node| node.op == Op::Image).map(|node| node.shape)
    }

    pub fn normalisation(&self) -> Normalisation {
        self.normalisation
    }

    pub fn starting_weights(&self, seed: u64) -> Weights {
        self.parameters.iter().map(|parameter| parameter.starting_values(seed)).collect()
    }
}

//! ResNet-18, with torchvision's names and starting weights.

use anyhow::Result;

use crate::tape::{Layer, Network, Normalisation, Shape, Tape, Value, Window};

pub const ORIGINAL_STEM: Window = Window::centred(7, 2);
/// Keeps the detail of small faces.
pub const FINE_STEM: Window = Window::centred(3, 1);

pub fn network(
    input: Shape,
    normalisation: Normalisation,
    stem: Window,
    classes: usize,
    dropout: f64,
) -> Result<Network> {
    let mut tape = Tape::new();
    let mut x = tape.normalised_image(input, normalisation);
    x = conv_norm(&mut tape, x, ["conv1".into(), "bn1".into()], 64, stem);
    x = tape.relu(x);
    x = tape.max_pool(x, Window::centred(3, 2));
    for (layer, channels, stride) in [(1, 64, 1), (2, 128, 2), (3, 256, 2), (4, 512, 2)] {
        x = block(&mut tape, x, &format!("layer{layer}.0"), channels, stride);
        x = block(&mut tape, x, &format!("layer{layer}.1"), channels, 1);
    }
    let embedding = tape.average_pool(x);
    tape.classify(embedding, dropout, Layer::new("fc", classes))
}

fn block(tape: &mut Tape, input: Value, name: &str, channels: usize, stride: usize) -> Value {
    let names = |parts: [&str; 2]| parts.map(|part| format!("{name}.{part}"));
    let mut x = conv_norm(tape, input, names(["conv1", "bn1"]), channels, Window::centred(3, stride));
    x = tape.relu(x);
    x = conv_norm(tape, x, names(["conv2", "bn2"]), channels, Window::centred(3, 1));
    let shortcut = match stride {
        1 => input,
        _ => conv_norm(
            tape,
            input,
            names(["downsample.0", "downsample.1"]),
            channels,
            Window::centred(1, stride),
        ),
    };
    x = tape.add(x, shortcut);
    tape.relu(x)
}

fn conv_norm(
    tape: &mut Tape,
    input: Value,
    [conv, norm]: [String; 2],
    channels: usize,
    window: Window,
) -> Value {
    let fan_out = (channels * window.taps()) as f64;
    let sums =
        tape.conv(input, Layer::new(conv, channels).without_bias().normal((2.0 / fan_out).sqrt()), window);
    tape.batch_norm(sums, &norm)
}

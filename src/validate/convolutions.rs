//! The three passes of convolutions, linear layers and the stems that read the image.

use anyhow::Result;

use super::inputs::Numbers;
use super::trial::Trial;
use super::{Bench, Suite};
use crate::tape::instruction::Activation::{self, Identity, Mfm, MfmPool};
use crate::tape::{Layer, Shape, Tape, Value, Window};
use Extra::{Bias, Both, Plain, Residual};

/// What a layer has beside its filters. Each has all that those before it have.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Extra {
    Plain,
    Bias,
    Residual,
    /// A projection also reads the input, which gives the data gradient an addend.
    Both,
}

/// Batch; height, width and channels of the input; filters; size and stride of the window; what follows.
type Row = (usize, [usize; 3], usize, [usize; 2], Activation, Extra);

/// As a window: the whole map, which makes a linear layer.
const WHOLE: [usize; 2] = [0, 0];

#[rustfmt::skip]
const CONVOLUTIONS: &[Row] = &[
    // LightCNN's pairs of channels.
    (2, [14, 14,  48],  96, [3, 1], Mfm,      Both),
    (1, [16, 32,  48],  96, [3, 1], Mfm,      Bias),
    (3, [14, 14,  48], 192, [3, 1], MfmPool,  Both),
    (3, [ 7,  7,  96], 192, [3, 1], Mfm,      Both),
    (1, [16, 16,  96], 384, [3, 1], MfmPool,  Bias),
    (2, [ 7,  7, 192], 384, [3, 1], Mfm,      Residual),
    (1, [ 8,  8, 192], 256, [3, 1], Mfm,      Bias),
    (3, [ 4,  6, 128], 256, [3, 1], Mfm,      Both),
    (5, [ 2,  2, 128], 256, [3, 1], MfmPool,  Residual),
    (2, [14, 14,  48],  96, [1, 1], Mfm,      Bias),
    (3, [ 7,  7, 192], 384, [1, 1], Mfm,      Both),
    // L-MRN's shortcuts.
    (3, [14, 14,  48],  96, [1, 2], Identity, Both),
    (1, [ 7,  7, 192], 128, [1, 2], Identity, Plain),
    (3, [16, 24,  48], 128, [1, 8], Identity, Both),
    (2, [ 7,  7,  96],  96, [1, 1], Identity, Residual),
    // ResNet's.
    (3, [14, 14,  64],  64, [3, 1], Identity, Both),
    (1, [32, 16,  64],  64, [3, 1], Identity, Plain),
    (3, [ 7,  7, 128], 128, [3, 1], Identity, Plain),
    (1, [ 7,  7, 256], 256, [3, 1], Identity, Both),
    (3, [ 2,  2, 512], 512, [3, 1], Identity, Plain),
    (3, [14, 14,  64], 128, [3, 2], Identity, Both),
    (1, [ 7,  7, 128], 256, [3, 2], Identity, Plain),
    (2, [ 4,  4, 256], 512, [1, 2], Identity, Plain),
    // Maps that are all border, long and thin, or ragged against every tile.
    (1, [ 1,  1,  16],  16, [3, 1], Identity, Bias),
    (7, [ 1,  1,  64],  64, [3, 1], Identity, Both),
    (2, [ 1, 37,  16],  32, [3, 1], Mfm,      Bias),
    (2, [37,  1,  32],  16, [3, 1], Identity, Bias),
    (3, [17, 19,  32],  64, [3, 1], Mfm,      Both),
    (1, [ 6, 70,  16],  96, [3, 1], MfmPool,  Both),
    (1, [ 2, 260, 16],  32, [3, 1], MfmPool,  Bias),
    (37, [ 3, 3,  16],  48, [3, 1], Identity, Residual),
    // Channels that need padding, and windows that no built-in model has.
    (3, [ 5,  9,   5],   7, [3, 1], Identity, Both),
    (2, [ 7,  7,  20],  42, [3, 1], Mfm,      Both),
    (3, [ 6, 10,  33],  10, [3, 1], MfmPool,  Both),
    (1, [ 9,  5,  80], 144, [3, 1], Identity, Bias),
    (2, [ 9,  8,  16],  32, [5, 1], Mfm,      Bias),
    (3, [11, 12,  24],  40, [3, 2], MfmPool,  Both),
    (2, [10,  7,  16],  16, [5, 3], Identity, Residual),
    (2, [ 6,  4,  16],  32, [1, 1], MfmPool,  Bias),
    // Linear layers.
    (4,  [ 2, 2, 128],  512, WHOLE, Mfm,      Bias),
    (3,  [ 8, 8, 128],   64, WHOLE, Mfm,      Bias),
    (1,  [ 1, 1, 256],   40, WHOLE, Identity, Bias),
    (20, [ 1, 1, 512],    2, WHOLE, Identity, Plain),
    (35, [ 1, 1,  64], 1001, WHOLE, Identity, Both),
    (5,  [ 3, 2,  10],    6, WHOLE, Mfm,      Both),
];

/// These read the image, and unfold its windows.
#[rustfmt::skip]
const STEMS: &[Row] = &[
    (3, [16, 16, 1], 96, [5, 1], MfmPool,  Bias),
    (1, [14, 18, 3], 96, [5, 1], MfmPool,  Bias),
    (3, [14, 14, 1], 64, [7, 2], Identity, Plain),
    (1, [15, 32, 3], 64, [7, 2], Identity, Plain),
    (1, [ 7,  7, 1], 64, [3, 1], Identity, Plain),
    (2, [16,  9, 3], 64, [3, 1], Identity, Plain),
    (3, [ 5,  4, 3], 20, WHOLE,  Mfm,      Bias),
];

/// Each of these runs on every tile. They are ragged against all tiles, span several in each direction, and
/// are deep enough to go round the pipeline.
#[rustfmt::skip]
const FOR_EVERY_TILE: &[Row] = &[
    (3, [14, 14,  80], 160, [3, 1], MfmPool,  Both),
    (5, [ 7,  7, 112], 224, [3, 1], Mfm,      Residual),
    (2, [ 9, 35,  80], 112, [3, 1], Identity, Both),
    (3, [15, 14,  48],  80, [3, 2], Identity, Both),
    (3, [12, 14, 112], 160, [1, 1], MfmPool,  Bias),
];

#[rustfmt::skip]
const STEMS_FOR_EVERY_TILE: &[Row] = &[
    (3, [14, 18, 3], 160, [5, 1], MfmPool,  Bias),
    (3, [27, 22, 3],  80, [7, 2], Identity, Plain),
];

pub fn check(suite: &mut Suite) -> Result<()> {
    for (table, stem) in [(CONVOLUTIONS, false), (STEMS, true)] {
        for &row in table {
            Trial::new(row.0, |tape| record(tape, row, stem))?
                .check_rounded_and_exact(suite, &name(row, stem))?;
        }
    }
    for (variant, device) in suite.bench.device.variants(suite.bench.precision) {
        let bench = Bench { device: &device, ..suite.bench };
        let stems = STEMS_FOR_EVERY_TILE.iter().map(|&row| (row, true));
        for (row, stem) in FOR_EVERY_TILE.iter().map(|&row| (row, false)).chain(stems) {
            let trial = Trial::new(row.0, |tape| record(tape, row, stem))?;
            let name = format!("{}-{variant}", name(row, stem));
            if device.is_exact() {
                suite.case(&name, ["exact"], |_| trial.exact(bench))?;
            } else {
                suite.case(&name, ["forward", "backward"], |_| trial.run(bench, Numbers::Reals))?;
            }
        }
    }
    Ok(())
}

fn record(tape: &mut Tape, row: Row, stem: bool) -> Value {
    let (_, [height, width, channels], filters, window, activation, extra) = row;
    let shape = Shape::new(height, width, channels);
    let input = if stem { tape.image(shape) } else { tape.variable(shape) };
    let apply = |tape: &mut Tape, layer: Layer, [size, stride]: [usize; 2]| match window {
        WHOLE => tape.linear(input, layer),
        _ => tape.conv(input, layer, Window::centred(size, stride)),
    };
    let [halves, pooling] = [activation != Identity, activation == MfmPool].map(|it| 1 + usize::from(it));
    let side = |side: usize| if window == WHOLE { 1 } else { side.div_ceil(window[1]) / pooling };
    // The residual comes first on the tape, so that its sum joins the layer's own instruction.
    let residual =
        (extra >= Residual).then(|| tape.variable(Shape::new(side(height), side(width), filters / halves)));

    let layer = Layer::new("layer", filters);
    let mut x = apply(tape, if extra >= Bias { layer } else { layer.without_bias() }, window);
    if activation != Identity {
        x = tape.mfm(x);
    }
    if activation == MfmPool {
        x = tape.max_pool(x, Window::HALVING);
    }
    if let Some(residual) = residual {
        x = tape.add(x, residual);
    }
    if extra == Both {
        let projection = Layer::new("projection", filters / halves).without_bias();
        let projected = apply(tape, projection, [1, window[1] * pooling]);
        x = tape.add(x, projected);
    }
    x
}

/// As in `conv/2x14x14x48-96-k3s1-mfm-addend`.
fn name((batch, [height, width, channels], filters, window, activation, extra): Row, stem: bool) -> String {
    let (family, window) = match window {
        WHOLE => ("linear", String::new()),
        [size, stride] => ("conv", format!("-k{size}s{stride}")),
    };
    let family = if stem { "stem" } else { family };
    let activation = match activation {
        Identity => "",
        Mfm => "-mfm",
        MfmPool => "-mfm-pool",
    };
    let extra = match extra {
        Plain => "",
        Bias => "-bias",
        Residual => "-residual",
        Both => "-addend",
    };
    format!("{family}/{batch}x{height}x{width}x{channels}-{filters}{window}{activation}{extra}")
}

//! Where each parameter lies in the flat buffers, and in what order.
//!
//! A device holds filters in bundles, as `[bundle][tap][channel][filter]`, and the two partners of an MFM lie
//! in neighbouring bundles. On a GPU a bundle is one filter. On the CPU it fills a vector register.
//! Filters and channels are padded with zeros, which no step changes: their gradient is always zero.

use std::ops::Range;

use super::{Network, Op, ParameterId, Role, Shape, Target};

/// Every tensor but the image has a multiple of this many channels, so no kernel meets a ragged channel.
pub const CHANNEL_MULTIPLE: usize = 16;

const PIECE_ELEMENTS: usize = 1 << 18;

pub(super) fn padded(channels: usize) -> usize {
    channels.next_multiple_of(CHANNEL_MULTIPLE)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ParameterLayout {
    offset: usize,
    filters: usize,
    channels: usize,
    taps: usize,
    paired: bool,
    bundle: usize,
    tap_pitch: usize,
    filter_pitch: usize,
}

impl ParameterLayout {
    fn vector(filters: usize, paired: bool, bundle: usize) -> Self {
        Self { offset: 0, filters, channels: 1, taps: 1, paired, bundle, tap_pitch: 1, filter_pitch: 1 }
    }

    pub(super) fn padded_filters(&self) -> usize {
        if self.paired { 2 * padded(self.filters / 2) } else { padded(self.filters) }
    }

    /// Its elements in the flat buffer, padding included.
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.padded_filters() * self.filter_pitch
    }

    /// The parameter in runs of whole bundles, so that a large one can be moved through little memory.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> + use<> {
        let (layout, outputs) = (*self, self.filters / self.partners());
        let each = padded((PIECE_ELEMENTS / (self.partners() * self.filter_pitch).max(1)).max(1));
        (0..outputs)
            .step_by(each)
            .map(move |first| Piece { layout, outputs: first..outputs.min(first + each) })
    }

    /// Calls `visit` with each element's index in PyTorch's layout and in the flat buffer.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        for piece in self.pieces() {
            let start = piece.range().start;
            piece.for_each(|index, position| visit(index, start + position));
        }
    }

    fn partners(&self) -> usize {
        if self.paired { 2 } else { 1 }
    }
}

/// The filters behind some of a layer's output channels.
pub struct Piece {
    layout: ParameterLayout,
    outputs: Range<usize>,
}

impl Piece {
    /// Its elements in the flat buffer, padding included.
    pub fn range(&self) -> Range<usize> {
        let start = |output| self.layout.offset + output * self.layout.partners() * self.layout.filter_pitch;
        start(self.outputs.start)..start(padded(self.outputs.end))
    }

    /// Calls `visit` with each element's index in PyTorch's layout of the whole parameter, and within the range.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        let ParameterLayout { filters, channels, taps, bundle, tap_pitch, filter_pitch, .. } = self.layout;
        let partners = self.layout.partners();
        for (within, output) in self.outputs.clone().enumerate() {
            for partner in 0..partners {
                let filter = partner * filters / partners + output;
                for tap in 0..taps {
                    let row = (within / bundle * partners + partner) * filter_pitch + tap * tap_pitch;
                    let start = row * bundle + within % bundle;
                    for channel in 0..channels {
                        visit((filter * channels + channel) * taps + tap, start + channel * bundle);
                    }
                }
            }
        }
    }
}

/// The layouts of all parameters, which is empty for one that no operation reads. Filters come first, so that weight decay covers one range.
#[derive(Clone, Debug)]
pub(super) struct Layouts {
    each: Vec<ParameterLayout>,
    pub filters_len: usize,
    pub trained_len: usize,
    /// Running statistics have a flat buffer of their own.
    pub statistics_len: usize,
}

impl Layouts {
    pub fn new(network: &Network, target: Target) -> Self {
        let bundle = if target == Target::Cpu { CHANNEL_MULTIPLE } else { 1 };
        let mut each = vec![ParameterLayout::default(); network.parameters().len()];
        for value in network.values() {
            let paired = network.values().any(|reader| network.op(reader) == Op::Mfm { input: value });
            let vector = ParameterLayout::vector(network.shape(value).channels, paired, bundle);
            let (input, weight, bias, taps) = match network.op(value) {
                Op::Conv { input, weight, bias, window } => (input, weight, bias, window.taps()),
                Op::Linear { input, weight, bias, .. } => {
                    (input, weight, bias, network.shape(input).pixels())
                }
                Op::BatchNorm { parameters: norm, .. } => {
                    for part in [norm.scale, norm.shift, norm.running_mean, norm.running_variance] {
                        each[part.0] = vector;
                    }
                    continue;
                }
                _ => continue,
            };
            let Shape { channels, .. } = network.shape(input);
            // The image is unfolded, and its few channels are padded once for all taps.
            let tap_pitch = if network.op(input) == Op::Image { channels } else { padded(channels) };
            let filter_pitch = padded(taps * tap_pitch);
            each[weight.0] = ParameterLayout { channels, taps, tap_pitch, filter_pitch, ..vector };
            if let Some(bias) = bias {
                each[bias.0] = vector;
            }
        }
        let mut lay_out = |role: Role, mut end: usize| {
            for (layout, _) in
                each.iter_mut().zip(network.parameters()).filter(|(_, found)| found.role == role)
            {
                layout.offset = end;
                end = layout.range().end;
            }
            end
        };
        let filters_len = lay_out(Role::Filter, 0);
        let trained_len = lay_out(Role::Vector, filters_len);
        let statistics_len = lay_out(Role::Statistic, 0);
        Self { each, filters_len, trained_len, statistics_len }
    }

    pub fn of(&self, parameter: ParameterId) -> &ParameterLayout {
        &self.each[parameter.0]
    }

    pub fn all(&self) -> &[ParameterLayout] {
        &self.each
    }
}

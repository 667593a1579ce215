//! The three passes of a convolution, each by the algorithm that costs least for its shape.
//!
//! Each pass is a `needs` and a `run`, which work out the same tiling. The number of threads decides only
//! which task takes which results, never the order of a sum.

mod direct;
mod shares;
mod sink;
mod source;
mod winograd;

use std::ops::Range;

use super::memory::Frame;
use super::scratch::{Needs, Scratch};
use super::vector::LANES;
use crate::tape::Shape;
use crate::tape::instruction::{Activation, Conv, ConvDataGradient, ConvShape, ConvWeightGradient};
use sink::Sink;
use source::Source;
pub use winograd::{Algorithm, Magnitudes};
use winograd::{Correlation, Schemes};

/// What a tiling depends on, beside the layer.
#[derive(Clone, Copy)]
pub struct Setting {
    pub batch: usize,
    pub threads: usize,
    pub held: Option<Algorithm>,
}

impl Setting {
    fn schemes(self, shape: &ConvShape) -> Option<&'static Schemes> {
        Algorithm::choose(shape, self.batch, self.held).schemes(shape)
    }
}

/// How many of so many columns a product takes at once: whole blocks of registers, and whole MFM pairs.
fn panel(columns: usize) -> usize {
    if !columns.is_multiple_of(8 * LANES) && columns.is_multiple_of(6 * LANES) {
        6 * LANES
    } else {
        columns.min(4 * LANES)
    }
}

/// The side of the window of sums behind one output pixel.
fn pooling(activation: Activation) -> usize {
    if activation == Activation::MfmPool { 2 } else { 1 }
}

/// The filters behind one output channel.
#[inline(always)]
fn partners(activation: Activation) -> usize {
    if activation == Activation::Identity { 1 } else { 2 }
}

/// The elements that are stored for some rows of a batch of sums.
fn stored(sums: Shape, activation: Activation, rows: Range<usize>) -> Range<usize> {
    let row = sums.width * sums.channels / (partners(activation) * pooling(activation).pow(2));
    rows.start * row..rows.end * row
}

pub fn forward_needs(shape: &ConvShape, setting: Setting) -> Needs {
    match setting.schemes(shape) {
        Some(schemes) => Correlation::forward(shape, schemes, setting).needs(),
        None => direct::forward::needs(shape, setting),
    }
}

pub fn forward(it: &Conv, frame: &Frame, scratch: &mut Scratch, setting: Setting) {
    let (shape, sink) = (&it.shape, Sink::output(it, frame));
    let (input, filters) = (Source::input(shape, it.input, it.normed, frame), frame.read(it.filters));
    match setting.schemes(shape) {
        Some(schemes) => Correlation::forward(shape, schemes, setting).run(input, filters, sink, scratch),
        None => direct::forward::run(shape, input, filters, sink, scratch, setting),
    }
}

pub fn data_gradient_needs(shape: &ConvShape, setting: Setting) -> Needs {
    match setting.schemes(shape) {
        Some(schemes) => Correlation::backward(shape, schemes, setting).needs(),
        None => direct::data_gradient::needs(shape, setting),
    }
}

pub fn data_gradient(it: &ConvDataGradient, frame: &Frame, scratch: &mut Scratch, setting: Setting) {
    let (shape, filters, sink) = (&it.shape, frame.read(it.filters), Sink::input_gradient(it, frame));
    let gradient = Source::sums_gradient(shape, it.output_gradient, it.winners, frame);
    match setting.schemes(shape) {
        Some(schemes) => Correlation::backward(shape, schemes, setting).run(gradient, filters, sink, scratch),
        None => direct::data_gradient::run(shape, gradient, filters, sink, scratch, setting),
    }
}

pub fn weight_gradient_needs(shape: &ConvShape, setting: Setting) -> Needs {
    match setting.schemes(shape) {
        Some(schemes) => winograd::weight_gradient::needs(shape, &schemes.forward, setting),
        None => direct::weight_gradient::needs(shape, setting),
    }
}

pub fn weight_gradient(it: &ConvWeightGradient, frame: &Frame, scratch: &mut Scratch, setting: Setting) {
    let gradient = Source::sums_gradient(&it.shape, it.output_gradient, it.winners, frame);
    match setting.schemes(&it.shape) {
        Some(schemes) => {
            winograd::weight_gradient::run(it, &schemes.forward, gradient, frame, scratch, setting)
        }
        None => direct::weight_gradient::run(it, gradient, frame, scratch, setting),
    }
}

//! filter gradient = patchesᵀ · the sums' gradient.

use super::patches::{self, MAX_COLUMNS, Run, each_pixel};
use crate::backend::cpu::ahead::{Ahead, Lines};
use crate::backend::cpu::conv::shares::{self, Task};
use crate::backend::cpu::conv::source::Source;
use crate::backend::cpu::conv::{Setting, panel};
use crate::backend::cpu::matrix::{Matrix, Product};
use crate::backend::cpu::memory::Frame;
use crate::backend::cpu::parallel::{Cut, runs};
use crate::backend::cpu::scratch::{Needs, Scratch};
use crate::backend::cpu::vector::{LANES, add_rows, vectorised};
use crate::tape::instruction::{ConvShape, ConvWeightGradient};

/// The rows of sums in one product.
const ROWS: usize = 128;
const MAX_FILTERS: usize = 384;

fn tiling(shape: &ConvShape, setting: Setting) -> [Cut; 2] {
    let shares = shares::cut(shape, setting.batch * shape.sums.pixels(), 4 * ROWS);
    let filters = Cut::new(shape.sums.channels, panel(shape.sums.channels), MAX_FILTERS);
    [shares, filters.evened(shares.parts, setting.threads)]
}

pub fn needs(shape: &ConvShape, setting: Setting) -> Needs {
    let [shares, filters] = tiling(shape, setting);
    shares::needs(shape, shares, ROWS * (filters.longest() + MAX_COLUMNS))
}

pub fn run(
    it: &ConvWeightGradient,
    gradient: Source,
    frame: &Frame,
    scratch: &mut Scratch,
    setting: Setting,
) {
    let (shape, input) = (&it.shape, Source::input(&it.shape, it.input, it.normed, frame));
    let (depth, bundle) = (patches::depth(shape), shape.depth() * LANES);
    shares::run(
        it,
        frame,
        scratch,
        tiling(shape, setting),
        |Task { share, filters, result, mut bias, space }| {
            let (gradients, space) = space.split_at_mut(ROWS * filters.len());
            result.chunks_mut(bundle).for_each(|bundle| bundle[depth * LANES..].fill(0.0));
            for part in Cut::new(share.len(), 1, ROWS).iter() {
                let (pixels, pitch) = (share.start + part.start..share.start + part.end, part.len() * LANES);
                let run = Run { map: shape.sums, pixels: &pixels, side: 1 };
                vectorised!(|simd| {
                    each_pixel(
                        run,
                        #[inline(always)]
                        |row, pixel| {
                            let y = pixel.image * shape.sums.height + pixel.y;
                            gradient.copy(simd, y, pixel.x, &filters, &mut gradients[row * LANES..], pitch);
                        },
                    );
                    for (totals, group) in
                        bias.iter_mut().flat_map(|it| it.chunks_mut(LANES)).zip(gradients.chunks(pitch))
                    {
                        add_rows(totals, group.chunks_exact(LANES), 0);
                    }
                });
                for columns in runs(0..depth, MAX_COLUMNS) {
                    patches::copy(shape, input, run, columns.clone(), space);
                    for panel in runs(0..filters.len(), panel(shape.sums.channels)) {
                        let product = Product {
                            rows: columns.len(),
                            depth: pixels.len(),
                            columns: panel.len(),
                            left: Matrix::new(space, pitch),
                            transposed: true,
                            right: Matrix::new(&gradients[panel.start * pixels.len()..], pitch),
                        };
                        let result = &mut result[panel.start / LANES * bundle + columns.start * LANES..];
                        product.write(
                            Matrix::new(result, bundle),
                            part.start > 0,
                            &mut Ahead::new(Lines::NONE),
                        );
                    }
                }
            }
        },
    );
}

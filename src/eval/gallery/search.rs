//! An exact search that reads most rows only as bytes.
//!
//! A product of rounded vectors is off by no more than the lengths of what rounding took from them. A row is read
//! in full only if, with that added, it could beat the best so far.

use bytemuck::{Pod, Zeroable};
use ndarray::ArrayView1;
use rayon::prelude::*;

use super::file::Columns;
use crate::dispatch::vectorised;
use crate::eval::cosine;

/// The bytes of the rows that every query meets before the next ones, which then come from the nearest cache.
const BLOCK_BYTES: usize = 32 << 10;
/// What a query of unit length is multiplied by. Its products with bytes fit an i32 up to a million numbers.
const QUERY_SCALE: f32 = 16_384.0;
/// Covers the rounding of the f32 arithmetic on both sides of the comparison.
const SPARE: f32 = 1e-4;

/// How a row's whole numbers stand for it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Rounding {
    step: f32,
    /// The length of the row less its whole numbers times the step.
    error: f32,
}

fn round<T>(exact: &[f32], step: f32, whole: &mut [T], narrow: impl Fn(f32) -> T) -> Rounding {
    let mut squares = 0.0;
    for (&value, whole) in exact.iter().zip(whole) {
        let steps = (value / step + 0.5_f32.copysign(value)) as i32 as f32;
        squares += (value - steps * step).powi(2);
        *whole = narrow(steps);
    }
    Rounding { step, error: squares.sqrt() }
}

pub fn round_row(exact: &[f32], coarse: &mut [i8]) -> Rounding {
    let largest = exact.iter().fold(f32::EPSILON, |largest, value| largest.max(value.abs()));
    round(exact, largest / f32::from(i8::MAX), coarse, |steps| steps as i8)
}

struct Query<'a> {
    exact: ArrayView1<'a, f32>,
    coarse: Vec<i16>,
    rounding: Rounding,
}

/// A row's position, and its cosine.
type Best = (usize, f32);

fn better(first: Best, second: Best) -> Best {
    if second.1 > first.1 || (second.1 == first.1 && second.0 < first.0) { second } else { first }
}

/// The best row for each of the queries, which have unit length.
pub fn nearest(columns: &Columns, queries: &[f32]) -> Vec<Best> {
    let query = |exact| {
        let mut coarse = vec![0; columns.width];
        let rounding = round(exact, QUERY_SCALE.recip(), &mut coarse, |steps| steps as i16);
        Query { exact: exact.into(), coarse, rounding }
    };
    let queries: Vec<Query> = queries.chunks_exact(columns.width).map(query).collect();
    let none = || vec![(0, f32::NEG_INFINITY); queries.len()];
    let block = BLOCK_BYTES.div_ceil(columns.width);
    let scan_block = |mut bests: Vec<Best>, start: usize| {
        for (query, best) in queries.iter().zip(&mut bests) {
            *best = vectorised!({ scan(columns, start..columns.len().min(start + block), query, *best) });
        }
        bests
    };
    let merge = |first: Vec<Best>, second| first.into_iter().zip(second).map(|(a, b)| better(a, b)).collect();
    (0..columns.len()).into_par_iter().step_by(block).fold(none, scan_block).reduce(none, merge)
}

#[inline(always)]
fn scan(columns: &Columns, rows: std::ops::Range<usize>, query: &Query, mut best: Best) -> Best {
    let width = columns.width;
    for index in rows {
        let (row, Rounding { step, error }) =
            (&columns.coarse[index * width..][..width], columns.roundings[index]);
        let mut product = 0_i32;
        for (&a, &b) in row.iter().zip(&query.coarse) {
            product = product.wrapping_add(i32::from(a) * i32::from(b));
        }
        let slack = error + (1.0 + error) * query.rounding.error + SPARE;
        if product as f32 * step * query.rounding.step + slack >= best.1 {
            best = better(
                best,
                (index, cosine(query.exact, columns.embeddings[index * width..][..width].into())),
            );
        }
    }
    best
}

//! The move of the class centres, and the rows that it takes from the loss.

use super::Buffer;
use super::instruction::{Distances, Instruction};
use super::plan::Builder;

/// Moves the centre of each class that has a row: by `rate` times the sum of (feature − centre) over its rows
/// in their order, over one more than their number. It touches no other class.
#[derive(Clone, Copy, Debug)]
pub struct MoveCentres {
    /// Any number of rows of [`Self::pitch`] words, which may come from several batches. A row's first word is
    /// its label. The rest of its header has what its embedding is divided by to give the feature, in the
    /// executor's own float type. The embedding follows in f32.
    pub rows: Buffer,
    /// Of an embedding and of a centre, with their padding.
    pub width: usize,
    pub rate: f64,
    /// As in [`Distances`].
    pub centres: Buffer,
    pub moved: Buffer,
}

impl MoveCentres {
    /// The words of a row before its embedding.
    pub const HEADER: usize = 4;
    /// The label of a row to skip.
    pub const NONE: u32 = u32::MAX;

    pub const fn pitch(&self) -> usize {
        Self::HEADER + self.width
    }

    pub const fn count(&self) -> usize {
        self.rows.len / self.pitch()
    }
}

impl Builder<'_> {
    pub(super) fn move_centres(&mut self, distances: Distances, rate: f64) {
        let Distances { embedding, centres, moved, rows, .. } = distances;
        let width = embedding.values.shape.channels;
        self.emit(Instruction::MoveCentres(MoveCentres { rows, width, rate, centres, moved }));
    }
}

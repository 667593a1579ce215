//! Bringing rows to one length.

use ndarray::{Array1, Array2, ArrayView2, Axis};

use crate::tape::Loss;

/// What each row is divided by.
pub fn lengths(rows: ArrayView2<f64>) -> Array1<f64> {
    rows.map_axis(Axis(1), |row| row.dot(&row).sqrt().max(Loss::SMALLEST_LENGTH))
}

pub fn unit(rows: ArrayView2<f64>) -> Array2<f64> {
    &rows / &lengths(rows).insert_axis(Axis(1))
}

/// The gradient by the rows, from that by [`unit`] of them. It loses its part along each row.
pub fn backward(rows: ArrayView2<f64>, gradient: ArrayView2<f64>) -> Array2<f64> {
    let (lengths, unit) = (lengths(rows), unit(rows));
    let is_unit = lengths.mapv(|length| f64::from(length > Loss::SMALLEST_LENGTH));
    let along = (&unit * &gradient).sum_axis(Axis(1)) * is_unit;
    (&gradient - unit * along.insert_axis(Axis(1))) / lengths.insert_axis(Axis(1))
}

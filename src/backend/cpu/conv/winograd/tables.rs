//! The matrices of each scheme, along one axis. Each has a row a point and a column a position.
//!
//! A correlation is outputᵀ · ((filter · g) ⊙ (input · d)), and both gradients use the same matrices
//! transposed. For the points ±p, the two rows hold the even and the odd terms: the points' values are the
//! sum and the difference of what those give, which halves the arithmetic.

/// The most points or positions along an axis.
pub const MOST: usize = 9;

#[derive(Clone, Copy)]
pub struct Table {
    pub points: usize,
    pub positions: usize,
    /// Points 1 and 2 are a pair, as are 3 and 4 if there are two.
    pub pairs: usize,
    pub rows: [[f32; MOST]; MOST],
}

impl Table {
    const fn new<const POINTS: usize, const POSITIONS: usize>(values: [[f64; POSITIONS]; POINTS]) -> Self {
        let (mut rows, mut index) = ([[0.0; MOST]; MOST], 0);
        while index < POINTS * POSITIONS {
            rows[index / POSITIONS][index % POSITIONS] = values[index / POSITIONS][index % POSITIONS] as f32;
            index += 1;
        }
        Self { points: POINTS, positions: POSITIONS, pairs: (POINTS - 1) / 2, rows }
    }

    /// A stride of 2 splits a row into two phases. One meets two taps, which takes the five finite points of
    /// this table, with its columns moved to `outer`. The other meets the middle tap, at `middle`.
    const fn two_phases(self, outer: &[usize], middle: &[usize]) -> Self {
        const FINITE: usize = 5;
        let (mut rows, mut positions, mut index) = ([[0.0; MOST]; MOST], 0, 0);
        while index < FINITE * outer.len() {
            let (point, column) = (index / outer.len(), index % outer.len());
            rows[point][outer[column]] = self.rows[point][column];
            (positions, index) = (outer[column] + 1, index + 1);
        }
        index = 0;
        while index < middle.len() {
            rows[FINITE + index][middle[index]] = 1.0;
            index += 1;
        }
        Self { points: FINITE + middle.len(), positions, rows, ..self }
    }

    /// The size of a position's part in a point.
    pub fn magnitude(&self, point: usize, position: usize) -> f64 {
        let rows = if (1..=2 * self.pairs).contains(&point) {
            (point - 1) | 1..point.next_multiple_of(2) + 1
        } else {
            point..point + 1
        };
        self.rows[rows].iter().map(|row| f64::from(row[position].abs())).sum()
    }

    /// The columns and values of a row's entries that are not zero, and their number. A 1 comes first, where
    /// it needs no multiplication.
    pub const fn terms(&self, transposed: bool, row: usize) -> ([(usize, f32); MOST], usize) {
        let (mut terms, mut count, mut column) = ([(0, 0.0); MOST], 0, 0);
        while column < MOST {
            let value = if transposed { self.rows[column][row] } else { self.rows[row][column] };
            if value != 0.0 {
                terms[count] = (column, value);
                if value == 1.0 {
                    terms.swap(0, count);
                }
                count += 1;
            }
            column += 1;
        }
        (terms, count)
    }
}

// F(2, 3), on the points 0, ±1 and ∞.
pub const TWO_INPUT: Table =
    Table::new([[1.0, 0.0, -1.0, 0.0], [0.0, 0.0, 1.0, 0.0], [0.0, 1.0, 0.0, 0.0], [0.0, -1.0, 0.0, 1.0]]);
pub const TWO_FILTER: Table =
    Table::new([[1.0, 0.0, 0.0], [0.5, 0.0, 0.5], [0.0, 0.5, 0.0], [0.0, 0.0, 1.0]]);
pub const TWO_OUTPUT: Table = Table::new([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]);

// F(4, 3), on the points 0, ±A, ±B and ∞. These lie nearer to 1 than the usual ±1 and ±2, to limit rounding.
const A: f64 = 0.625;
const B: f64 = 1.5;
const AA: f64 = A * A;
const BB: f64 = B * B;
/// One over the product of a point's distances from the other finite ones.
const AT_A: f64 = 1.0 / (2.0 * AA * (AA - BB));
const AT_B: f64 = 1.0 / (2.0 * BB * (BB - AA));

#[rustfmt::skip]
pub const FOUR_INPUT: Table = Table::new([
    [AA * BB, 0.0,     -AA - BB, 0.0,      1.0, 0.0],
    [0.0,     0.0,     -BB,      0.0,      1.0, 0.0],
    [0.0,     -A * BB, 0.0,      A,        0.0, 0.0],
    [0.0,     0.0,     -AA,      0.0,      1.0, 0.0],
    [0.0,     -B * AA, 0.0,      B,        0.0, 0.0],
    [0.0,     AA * BB, 0.0,      -AA - BB, 0.0, 1.0],
]);

#[rustfmt::skip]
pub const FOUR_FILTER: Table = Table::new([
    [1.0 / (AA * BB), 0.0,      0.0],
    [AT_A,            0.0,      AT_A * AA],
    [0.0,             AT_A * A, 0.0],
    [AT_B,            0.0,      AT_B * BB],
    [0.0,             AT_B * B, 0.0],
    [0.0,             0.0,      1.0],
]);

#[rustfmt::skip]
pub const FOUR_OUTPUT: Table = Table::new([
    [1.0, 0.0, 0.0, 0.0],
    [1.0, 0.0, AA,  0.0],
    [0.0, A,   0.0, A * AA],
    [1.0, 0.0, BB,  0.0],
    [0.0, B,   0.0, B * BB],
    [0.0, 0.0, 0.0, 1.0],
]);

// Four outputs at a stride of 2, in 9 products where 12 are direct. The last four share a point of the filter.
pub const STRIDED_INPUT: Table = FOUR_INPUT.two_phases(&[0, 2, 4, 6, 8], &[1, 3, 5, 7]);
pub const STRIDED_FILTER: Table = FOUR_FILTER.two_phases(&[0, 2], &[1]);
pub const STRIDED_OUTPUT: Table = FOUR_OUTPUT.two_phases(&[0, 1, 2, 3], &[0, 1, 2, 3]);

// Its data gradient, which spreads five sums over eight pixels.
pub const SPREAD_INPUT: Table = FOUR_INPUT.two_phases(&[0, 1, 2, 3, 4], &[0, 1, 2, 3]);
pub const SPREAD_OUTPUT: Table = FOUR_OUTPUT.two_phases(&[1, 3, 5, 7], &[0, 2, 4, 6]);

//! Five points a face, from text.

use anyhow::{Context, Result, bail, ensure};

use crate::data::align::{Points, misfit};
use crate::data::decode::has_image_ending;
use crate::data::source::text::{Row, SAMPLE_ROWS, best_separator, cut};

const NUMBERS: usize = 10;
/// An index, a label, a box and a score may stand beside the points.
const OTHER_NUMBERS: usize = 7;
/// Frontal faces have about 0.1 and profiles 0.4. Numbers in another order have 0.7 or more.
const MAX_MISFIT: f64 = 0.55;

pub struct Table {
    pub lines: Vec<Line>,
    columns: Columns,
}

pub struct Line {
    pub number: usize,
    /// With forward slashes, and none at the start.
    pub path: String,
    values: Vec<f64>,
}

/// Where the points are among a line's numbers.
#[derive(Clone, Copy)]
struct Columns {
    first: usize,
    /// Five x and then five y, in place of pairs.
    planar: bool,
}

/// A `.5pt` file.
pub fn read_one(text: &str) -> Result<Points> {
    let words =
        text.split(|letter: char| letter.is_whitespace() || letter == ',').filter(|it| !it.is_empty());
    let values: Option<Vec<f64>> = words.map(number).collect();
    let values =
        values.filter(|values| values.len() == NUMBERS).context("it is not five pairs of numbers")?;
    Ok(Columns { first: 0, planar: false }.points(&values))
}

impl Table {
    pub fn read(text: &str) -> Result<Self> {
        let cut = |separator| {
            cut(text, separator, |text, line| Row { line, record: text.split_whitespace().collect() })
        };
        let is_whole =
            |row: &Row, separator| Line::of(row, separator).is_some_and(|line| line.values.len() >= NUMBERS);
        let separator = best_separator(cut, |row, separator| is_whole(row, separator).into());
        let mut lines = Vec::new();
        for row in cut(separator) {
            // Titles, and images in which no face was found, have few numbers or none.
            lines.extend(Line::of(&row?, separator).filter(|line| line.values.len() > OTHER_NUMBERS));
        }
        let usual = lines.iter().find(|line| line.values.len() >= NUMBERS);
        let usual = usual.context("no line has an image's path and ten numbers")?;
        let count = usual.values.len();
        ensure!(
            count <= NUMBERS + OTHER_NUMBERS,
            "line {} has {count} numbers, where five points make ten",
            usual.number
        );
        if let Some(odd) = lines.iter().find(|line| line.values.len() != count) {
            bail!(
                "line {} has {} numbers, and line {} has {count}",
                odd.number,
                odd.values.len(),
                usual.number
            );
        }
        Ok(Self { columns: Columns::find(&lines)?, lines })
    }

    pub fn points(&self, line: &Line) -> Points {
        self.columns.points(&line.values)
    }
}

impl Line {
    fn of(row: &Row, separator: Option<u8>) -> Option<Self> {
        let cells: Vec<&str> = row.filled().map(|column| row.cell(column)).collect();
        let first = cells.iter().position(|cell| number(cell).is_none())?;
        let last = cells[first..].iter().position(|cell| has_image_ending(cell.trim_matches('"')));
        let last = first + last.unwrap_or(0);
        // Where spaces part the cells, they have also cut up the path.
        let first = if separator.is_none() { first } else { last };
        let typed = cells[first..=last].join(" ").replace('\\', "/");
        let parts = typed.trim_matches('"').split('/').filter(|part| !matches!(*part, "" | "." | ".."));
        let values =
            cells[..first].iter().chain(&cells[last + 1..]).filter_map(|cell| number(cell)).collect();
        (!typed.starts_with('#')).then(|| Self {
            number: row.line,
            path: parts.collect::<Vec<_>>().join("/"),
            values,
        })
    }
}

impl Columns {
    /// No format says which numbers are the points, but only one choice of them looks like a face.
    fn find(lines: &[Line]) -> Result<Self> {
        let median_misfit = |columns: Self| {
            let sample = lines.iter().step_by(lines.len().div_ceil(SAMPLE_ROWS));
            let mut misfits: Vec<f64> = sample.map(|line| misfit(&columns.points(&line.values))).collect();
            misfits.sort_by(f64::total_cmp);
            (misfits[(misfits.len() - 1) / 2], columns)
        };
        let choices = (0..=lines[0].values.len() - NUMBERS)
            .flat_map(|first| [false, true].map(|planar| Self { first, planar }));
        let best =
            choices.map(median_misfit).min_by(|a, b| a.0.total_cmp(&b.0)).filter(|best| best.0 <= MAX_MISFIT);
        best.map(|(_, columns)| columns).context(
            "its numbers do not form faces: give x and y of the eyes, the nose and the mouth's corners, \
             with the picture's left first",
        )
    }

    fn points(self, values: &[f64]) -> Points {
        let values = &values[self.first..];
        let (step, to_y) = if self.planar { (1, NUMBERS / 2) } else { (2, 1) };
        std::array::from_fn(|point| [values[point * step], values[point * step + to_y]])
    }
}

/// A decimal comma stays in a cell only where commas do not part the cells.
fn number(cell: &str) -> Option<f64> {
    cell.replacen(',', ".", 1).parse().ok().filter(|value: &f64| value.is_finite())
}

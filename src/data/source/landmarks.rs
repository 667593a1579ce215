//! Files of five points a face, and which image each belongs to.

use std::collections::HashMap;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;

use super::text::{Row, SAMPLE_ROWS, SEPARATORS, rows};
use super::{Store, name_below, read_text};
use crate::data::align::{Points, misfit};
use crate::data::decode::has_image_ending;

const NUMBERS: usize = 10;
/// An index, a label, a box and a score may stand beside the points.
const OTHER_NUMBERS: usize = 7;
/// Frontal faces have about 0.1 and profiles 0.4. Numbers in another order have 0.7 or more.
const MAX_MISFIT: f64 = 0.55;
/// LightCNN keeps each image's points in a file of their own.
const OWN_FILE_ENDING: &str = "5pt";

/// An image's points, or why it has none.
pub type Found = Result<Points>;

/// An image whose points are wanted.
pub struct Wanted<'a> {
    pub path: &'a Path,
    /// Its path within its set.
    pub name: &'a str,
}

struct Line {
    number: usize,
    /// With forward slashes.
    path: String,
    values: Vec<f64>,
}

/// Where the points are among a line's numbers.
#[derive(Clone, Copy)]
struct Columns {
    first: usize,
    /// Five x and then five y, in place of pairs.
    planar: bool,
}

/// `source` is a table of many images' points, a folder of `.5pt` files, or one of those.
pub fn find(source: &Path, images: &[Wanted]) -> Result<Vec<Found>> {
    let find = || {
        let store = Store::open(source)?;
        if source.extension().is_some_and(|ending| ending == OWN_FILE_ENDING) {
            let points = read_own(&store, source)?;
            let is_meant = |image: &Wanted| images.len() == 1 || image.path.file_stem() == source.file_stem();
            ensure!(
                images.iter().filter(|it| is_meant(it)).count() == 1,
                "it has the points of only one image"
            );
            return Ok(images
                .iter()
                .map(|it| is_meant(it).then_some(points).with_context(|| lacks(source)))
                .collect());
        }
        if store.is_file(source) {
            return Table::read(source, &read_text(&store, source)?)?.find(images);
        }
        store.walk(source)?;
        Ok(images.par_iter().map(|image| in_folder(&store, source, image)).collect())
    };
    find().with_context(|| format!("cannot use the landmarks in {source:?}"))
}

fn lacks(source: &Path) -> String {
    format!("{source:?} has no landmarks for it")
}

/// The longest end of the image's path that leads to a file in the folder.
fn in_folder(store: &Store, folder: &Path, image: &Wanted) -> Found {
    let path = full_name(image.path);
    let files = ends(&path).flat_map(|end| {
        [folder.join(end).with_extension(OWN_FILE_ENDING), folder.join(format!("{end}.{OWN_FILE_ENDING}"))]
    });
    // A shorter end could be that of another person's image, unless the file lies beside this one.
    let depth = folder.iter().count() + Path::new(image.name).iter().count();
    let is_its_own = |file: &PathBuf| file.iter().count() >= depth || Path::new(image.name) == image.path;
    let file = files.filter(is_its_own).find(|file| store.is_file(file)).with_context(|| lacks(folder))?;
    read_own(store, &file).with_context(|| format!("cannot use {file:?}"))
}

fn read_own(store: &Store, path: &Path) -> Found {
    let text = read_text(store, path)?;
    let words =
        text.split(|letter: char| letter.is_whitespace() || letter == ',').filter(|it| !it.is_empty());
    let values: Option<Vec<f64>> = words.map(number).collect();
    let values =
        values.filter(|values| values.len() == NUMBERS).context("it is not five pairs of numbers")?;
    Ok(Columns { first: 0, planar: false }.points(&values))
}

struct Table<'a> {
    source: &'a Path,
    lines: Vec<Line>,
    columns: Columns,
}

impl<'a> Table<'a> {
    fn read(source: &'a Path, text: &str) -> Result<Self> {
        let cut = |separator: Option<u8>| -> Box<dyn Iterator<Item = Result<Row>>> {
            let spaced =
                |(text, line): (&str, _)| Ok(Row { line, record: text.split_whitespace().collect() });
            match separator {
                Some(separator) => Box::new(rows(text, separator)),
                None => Box::new(text.lines().zip(1..).map(spaced)),
            }
        };
        let whole_lines = |&separator: &Option<u8>| {
            let sample = cut(separator).take(SAMPLE_ROWS).map_while(Result::ok);
            sample
                .filter_map(|row| Line::of(&row, separator))
                .filter(|line| line.values.len() >= NUMBERS)
                .count()
        };
        let separator = [None].into_iter().chain(SEPARATORS.map(Some)).max_by_key(whole_lines).flatten();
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
        Ok(Self { source, columns: Columns::find(&lines)?, lines })
    }

    /// A line is an image's if its path is the end of the image's, or else if it ends in the image's name.
    fn find(&self, images: &[Wanted]) -> Result<Vec<Found>> {
        let mut whole: HashMap<&str, Vec<&Line>> = HashMap::new();
        self.lines.iter().for_each(|line| whole.entry(&line.path).or_default().push(line));
        let paths: Vec<String> = images.par_iter().map(|image| full_name(image.path)).collect();
        let mut found: Vec<Vec<&Line>> = paths
            .iter()
            .map(|path| ends(path).find_map(|end| whole.get(end)).cloned().unwrap_or_default())
            .collect();

        let mut lacking: HashMap<&str, Vec<usize>> = HashMap::new();
        for index in (0..images.len()).filter(|&index| found[index].is_empty()) {
            lacking.entry(images[index].name).or_default().push(index);
        }
        for line in self.lines.iter().filter(|_| !lacking.is_empty()) {
            let images = ends(&line.path).find_map(|end| lacking.get(end));
            // A path that leads to a file here is that file's, however it ends.
            let images = images.filter(|_| !self.source.with_file_name("").join(&line.path).exists());
            images.into_iter().flatten().for_each(|&index| found[index].push(line));
        }

        let mut owners = HashMap::new();
        for (path, line) in paths.iter().zip(&found).filter_map(|(path, lines)| Some((path, lines.first()?)))
        {
            let other = *owners.entry(line.number).or_insert(path);
            ensure!(
                other == path,
                "line {} fits both {other:?} and {path:?}: give more of each image's path",
                line.number
            );
        }
        Ok(found.iter().map(|lines| self.only(lines)).collect())
    }

    fn only(&self, lines: &[&Line]) -> Found {
        let points = |line: &Line| self.columns.points(&line.values);
        let first = lines.first().with_context(|| lacks(self.source))?;
        match lines.iter().find(|line| points(line) != points(first)) {
            None => Ok(points(first)),
            Some(other) => Err(anyhow!(
                "{:?} has two faces for it, in lines {} and {}",
                self.source,
                first.number,
                other.number
            )),
        }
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

/// From the root of the file system, without its slash.
fn full_name(path: &Path) -> String {
    name_below("/".as_ref(), &path::absolute(path).unwrap_or_else(|_| path.into()))
}

/// The path, and then what follows each of its slashes.
fn ends(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.match_indices('/').map(|(at, _)| &path[at + 1..]))
}

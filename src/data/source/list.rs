//! Paths with their labels: a `path label` list, or a CSV.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::store::Store;
use super::text::{Row, SAMPLE_ROWS, best_separator, cut};
use super::{Content, Entry, Labels, Layout, Listing, is_held_out, name_below};
use crate::data::Unreadable;
use crate::data::decode::has_image_ending;

/// What a header may call the column that says `train`, `val` or `test`.
const SIDE_NAMES: [&str; 4] = ["split", "subset", "partition", "set"];

/// The error of a text that names no image.
#[derive(Debug)]
pub struct NoList(String);

impl fmt::Display for NoList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it is no list of images with labels, nor MNIST, nor an archive; {}", self.0)
    }
}

/// Where a list's paths start from.
#[derive(Clone, Copy)]
pub struct Root<'a> {
    pub store: &'a Store,
    pub folder: &'a Path,
}

impl Root<'_> {
    /// The file that a cell names, or else where it should have been.
    fn find(self, cell: &str) -> Result<PathBuf, PathBuf> {
        let typed = cell.replace('\\', "/");
        // LightCNN's lists start their relative paths with a slash.
        let below: PathBuf = self.folder.join(typed.trim_start_matches('/')).components().collect();
        let candidates = [below.clone(), self.folder.join(cell)];
        candidates.into_iter().find(|path| self.store.is_file(path)).ok_or(below)
    }

    /// How surely a cell is the path of an image, from 0 to 2.
    fn evidence(self, cell: &str) -> usize {
        match self.find(cell) {
            Ok(path) if self.store.is_image(&path) => 2,
            _ => usize::from(has_image_ending(cell)),
        }
    }

    /// The evidence of the row's likeliest path, and its column.
    fn path_column(self, row: &Row) -> Option<(usize, usize)> {
        let columns = row.filled().map(|column| (self.evidence(row.cell(column)), column));
        columns.rev().max_by_key(|&(evidence, _)| evidence).filter(|&(evidence, _)| evidence > 0)
    }

    /// The same whether the list spells the path from the root or in full.
    fn name(self, image: &Path) -> String {
        match image.starts_with(self.folder) && image.is_absolute() == self.folder.is_absolute() {
            true => name_below(self.folder, image),
            false => name_below(&path::absolute(self.folder.join(".")).unwrap_or_default(), image),
        }
    }

    fn lacks(self, path: &Path) -> String {
        format!("there is no file {path:?}; {}", self.hint())
    }

    fn hint(self) -> String {
        let folder = if self.folder == Path::new("") { ".".as_ref() } else { self.folder };
        format!("paths start from {folder:?}, which --root changes")
    }
}

struct Columns {
    path: usize,
    label: usize,
    side: Option<usize>,
    width: usize,
    header: Option<Row>,
    /// The line of the first image. Above it are titles and the header.
    first_line: usize,
}

/// `None` unless the lines are paths alone.
pub fn read_unlabelled(list: &Path, text: &str, root: Root) -> Option<Listing> {
    let lines = text.lines().zip(1..).map(|(text, line)| Row { line, record: [text].into_iter().collect() });
    let lines = lines
        .filter(|row| row.width() > 0 && (!row.cell(0).starts_with('#') || root.find(row.cell(0)).is_ok()));
    let is_path = |row: &Row| match root.evidence(row.cell(0)) {
        // A missing file may have a label in front of it.
        1 => !row.cell(0).contains(|letter: char| letter.is_whitespace() || ",;|".contains(letter)),
        evidence => evidence == 2,
    };
    let top: Vec<bool> = lines.clone().take(SAMPLE_ROWS).map(|row| is_path(&row)).collect();
    let first = top.iter().position(|&is_path| is_path)?;
    if 2 * top.iter().filter(|&&is_path| is_path).count() < top.len() - first {
        return None;
    }
    let mut listing = Listing::new(Layout::List);
    for row in lines.skip(first) {
        match root.find(row.cell(0)) {
            Ok(path) => listing.entries.push(Entry::file(root.name(&path), path)),
            Err(path) => listing.ignored.unreadable.push(Unreadable {
                path: list.into(),
                line: Some(row.line),
                cause: root.lacks(&path),
            }),
        }
    }
    Some(listing)
}

pub fn read(list: &Path, text: &str, root: Root, labels: Labels) -> Result<Listing> {
    let is_comment = |row: &Row| row.cell(0).starts_with('#') && root.find(row.cell(0)).is_err();
    let cut = |separator| cut(text, separator, spaced_row).filter(|row| !row.as_ref().is_ok_and(is_comment));
    let separator = best_separator(cut, |row, _| {
        let labelled = (row.filled().count() > 1).then(|| root.path_column(row)).flatten();
        labelled.map_or(0, |(evidence, _)| evidence)
    });
    let top: Vec<Row> = cut(separator).take(SAMPLE_ROWS).collect::<Result<_>>()?;
    let columns = Columns::find(&top, root, labels, list.extension().is_some_and(|ending| ending == "lst"))?;

    let mut listing = Listing::new(Layout::List);
    for row in cut(separator) {
        let row = row?;
        if row.line < columns.first_line || columns.header.as_ref().is_some_and(|header| header.is_like(&row))
        {
            continue;
        }
        let held_out = columns.check(&row)?;
        let typed = row.cell(columns.path);
        let cause = match (root.find(typed), row.label(columns.label)) {
            _ if typed.is_empty() => "it has no path".into(),
            (_, None) => format!("{typed:?} has no label"),
            (Err(path), _) => root.lacks(&path),
            (Ok(path), Some(person)) => {
                let name = root.name(&path);
                listing.entries.push(Entry { name, person, held_out, content: Content::File(path) });
                continue;
            }
        };
        listing.ignored.unreadable.push(Unreadable { path: list.into(), line: Some(row.line), cause });
    }
    // In a folder's order, so that the order of the lines changes nothing.
    listing.entries.sort_by(|a, b| a.name.split('/').cmp(b.name.split('/')));
    Ok(listing)
}

impl Columns {
    /// `is_lst` allows the layouts of InsightFace and `im2rec`, which have more columns and no header.
    fn find(top: &[Row], root: Root, labels: Labels, is_lst: bool) -> Result<Self> {
        let paths = top.iter().enumerate().filter_map(|(index, row)| Some((index, root.path_column(row)?)));
        let paths: Vec<(usize, (usize, usize))> = paths.collect();
        // A title may end like an image too, but has no label beside it.
        let labelled = paths.iter().find(|&&(index, _)| top[index].filled().count() > 1);
        let &(first, (_, path)) = labelled.or(paths.first()).with_context(|| NoList(root.hint()))?;
        let (above, images) = top.split_at(first);
        let images = || images.iter().filter(|row| root.evidence(row.cell(path)) > 0);
        let others: BTreeSet<usize> =
            images().flat_map(Row::filled).filter(|&column| column != path).collect();

        let names_labels = |row: &Row| row.label_column(others.iter().copied());
        let header = above.iter().rfind(|row| names_labels(row).is_some()).or(above.last());
        let names_sides = |&column: &usize| {
            let Some(header) = header else { return false };
            let title = header.cell(column).to_lowercase();
            let is_side = |row: &Row| is_held_out(row.cell(column)).is_some();
            match names_labels(header) {
                // To pass over a split would train on the images that it holds out.
                Some(label) if label != column && images().all(is_side) => true,
                Some(_) if matches!(&*title, "split" | "partition") => true,
                _ => SIDE_NAMES.contains(&&*title) && images().any(is_side),
            }
        };
        let side = others.iter().copied().find(names_sides);
        let is_unnamed =
            others.len() > 1 + usize::from(side.is_some()) && header.and_then(names_labels).is_none();
        let is_whole =
            |column| images().all(|row| row.cell(column).parse::<f64>().is_ok_and(|it| it.fract() == 0.0));
        let assumed = match (labels, is_lst, path) {
            _ if !is_unnamed => None,
            (Labels::Optional, ..) => Some(path),
            (_, true, 1) => Some(2).filter(|&label| is_whole(label)),
            (_, true, 2) => Some(1).filter(|&label| is_whole(label)),
            _ => None,
        };
        let label = match others.iter().filter(|&&column| Some(column) != side).collect::<Vec<_>>()[..] {
            [] => bail!("line {} has a path but no label beside it", top[first].line),
            [&only] => only,
            [_, &second, ..] => assumed.or(header.and_then(names_labels)).with_context(|| {
                let line = images().find(|row| !row.cell(second).is_empty()).map_or(0, |row| row.line);
                format!(
                    "line {line} has more than a path and a label: add a header that calls one column \"label\", \
                     or put a label that holds the separator in quotes"
                )
            })?,
        };

        // A first image that is missing, and has no image's ending, must not pass for a title.
        let is_image_row = |row: &&Row| {
            !row.cell(path).is_empty()
                && images().any(|it| it.cell(label) == row.cell(label) && it.width() > 1)
        };
        let first_line = above.iter().find(is_image_row).unwrap_or(&top[first]).line;
        let header = header.filter(|header| header.line < first_line).cloned();
        let width = match &header {
            _ if assumed.is_some() => usize::MAX,
            Some(header) if names_labels(header).is_some() => header.width().max(path + 1),
            _ => path.max(label).max(side.unwrap_or(0)) + 1,
        };
        Ok(Self { path, label, side, width, header, first_line })
    }

    /// Whether the row is held out. Fails where its cells could mean more than one thing.
    fn check(&self, row: &Row) -> Result<bool> {
        let line = row.line;
        ensure!(
            row.width() <= self.width,
            "line {line} has {} cells, not {}: put a path or a label that holds the separator in quotes",
            row.width(),
            self.width
        );
        // A note may run over several lines, but one that takes in the rows after it lacks its closing quote.
        let is_broken = row.filled().filter(|&column| row.cell(column).contains('\n')).any(|column| {
            let mut parts =
                row.cell(column).split(|letter: char| letter.is_whitespace() || ",;|\"".contains(letter));
            column == self.path || column == self.label || parts.any(has_image_ending)
        });
        ensure!(!is_broken, "line {line} opens a quote that is not closed");
        let Some(side) = self.side.map(|column| row.cell(column)) else { return Ok(false) };
        is_held_out(side)
            .with_context(|| format!("line {line} has {side:?} where train, val or test belongs"))
    }
}

/// Cuts a line at its spaces, except those inside a path or a name.
fn spaced_row(text: &str, line: usize) -> Row {
    let text = text.trim();
    let words: Vec<&str> = text.split_whitespace().collect();
    let is_path_end = |word: &str| has_image_ending(word.trim_matches('"'));
    let plain = Row { line, record: words.iter().collect() };
    let path_words = match words.iter().position(|word| is_path_end(word)) {
        None if !text.contains(['/', '\\']) && plain.label_column(0..words.len()).is_some() => {
            return plain;
        }
        Some(last) if last + 1 < words.len() => last + 1,
        // The label comes first.
        Some(_) => 1,
        None => (words.len() - 1).max(1),
    };
    let mut rest = text;
    for word in &words[..path_words] {
        rest = rest[word.len()..].trim_start();
    }
    let path = &text[..text.len() - rest.len()];
    let rest = rest.split_once(" #").map_or(rest, |(label, _comment)| label);

    // Val and Dev are names too, so only a lower-case word is a side of a split.
    let is_side = |word: &str| is_held_out(word).is_some() && word == word.to_lowercase();
    let is_own_cell = |word: &str| word.parse::<f64>().is_ok_and(f64::is_finite) || is_side(word);
    let is_one_cell = rest.starts_with('"')
        || (!is_path_end(path.trim_end()) && is_path_end(rest))
        || !rest.split_whitespace().any(|word| is_own_cell(word) || is_path_end(word));
    let cells = if is_one_cell { vec![rest] } else { rest.split_whitespace().collect() };
    Row { line, record: [path].into_iter().chain(cells).collect() }
}

//! Rows of cells, from text as editors and spreadsheets save it.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord};

use crate::data::fits_in_memory;

const MAX_LINE_BYTES: usize = 1 << 16;
/// About what is kept for an image, besides its pixels and its name.
const BYTES_A_LINE: usize = 512;
pub const SEPARATORS: [u8; 4] = *b"\t,;|";
/// How many rows from the top decide how a file is laid out.
pub const SAMPLE_ROWS: usize = 200;
/// What a header may call the column of labels. The earlier wins, since `id` may also number the rows.
const LABEL_NAMES: [&str; 9] =
    ["label", "person", "identity", "subject", "class", "name", "target", "category", "id"];

/// UTF-8, or UTF-16 behind its byte-order mark, with `\n` at the end of each line.
pub fn text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (mut text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n").into();
    }
    let lines = memchr::memchr_iter(b'\n', text.as_bytes()).count();
    ensure!(fits_in_memory(2 * text.len() + lines * BYTES_A_LINE), "its {lines} lines do not fit in memory");
    for (line, number) in text.lines().zip(1..) {
        ensure!(
            !(line.contains('\0') || (is_malformed && line.contains(char::REPLACEMENT_CHARACTER))),
            "line {number} is not UTF-8 text: save a list or a CSV as UTF-8"
        );
        ensure!(line.len() <= MAX_LINE_BYTES, "line {number} is past the limit of {MAX_LINE_BYTES} bytes");
    }
    Ok(text)
}

#[derive(Clone, Debug)]
pub struct Row {
    pub line: usize,
    pub record: StringRecord,
}

impl Row {
    /// Empty past the end of the row.
    pub fn cell(&self, column: usize) -> &str {
        let cell = self.record.get(column).unwrap_or_default().trim();
        // The CSV reader leaves quotes that come after a space.
        cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).map_or(cell, str::trim)
    }

    /// `None` for an empty cell, or for what a spreadsheet puts where it has no value.
    pub fn label(&self, column: usize) -> Option<String> {
        let cell = self.cell(column);
        let is_missing = matches!(cell, "" | "NaN" | "n/a" | "N/A" | "#N/A")
            || (cell.starts_with('#') && cell.ends_with(['!', '?']));
        // Names that differ only in their spaces look the same to whoever typed them.
        (!is_missing).then(|| cell.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// The columns whose cells are not empty.
    pub fn filled(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.record.len()).filter(|&column| !self.cell(column).is_empty())
    }

    /// Without the empty cells at the end.
    pub fn width(&self) -> usize {
        self.filled().next_back().map_or(0, |last| last + 1)
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.width() == other.width()
            && (0..self.width()).all(|column| self.cell(column) == other.cell(column))
    }

    /// Which of `columns` this row, as a header, calls the labels: `Person`, `class_id`, `labels` and the like.
    pub fn label_column(&self, columns: impl Iterator<Item = usize>) -> Option<usize> {
        let rank = |column| {
            let title = self.cell(column).to_lowercase().replace(|letter: char| !letter.is_alphabetic(), "");
            let is_meant = |name: &&str| {
                title.strip_prefix(name).is_some_and(|rest| matches!(rest, "" | "s" | "id" | "name"))
            };
            Some((LABEL_NAMES.iter().position(is_meant)?, column))
        };
        columns.filter_map(rank).min().map(|(_, column)| column)
    }
}

/// The rows that are not empty. Cells may be in quotes.
pub fn rows(text: &str, separator: u8) -> impl Iterator<Item = Result<Row>> {
    let reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let row = move |record: csv::Result<StringRecord>| {
        let record = record?;
        let (line, start) = record.position().map_or((1, 0), |at| (at.line() as usize, at.byte() as usize));
        // A record's position is that of the empty lines before it.
        let rest = text.as_bytes()[start..].trim_ascii_start();
        let line =
            line + memchr::memchr_iter(b'\n', &text.as_bytes()[start..text.len() - rest.len()]).count();
        if record.as_slice().contains('\n') {
            let quotes = memchr::memchr_iter(b'"', rest).take(2).count();
            if quotes < 2 || record.as_slice().len() > MAX_LINE_BYTES {
                bail!("line {line} opens a quote that is not closed");
            }
        }
        Ok(Row { line, record })
    };
    reader.into_records().map(row).filter(|row| !row.as_ref().is_ok_and(|row| row.width() == 0))
}

/// The same by a separator, or for `None` by `at_spaces`, which gets each line and its number.
pub fn cut<'a>(
    text: &'a str,
    separator: Option<u8>,
    at_spaces: fn(&str, usize) -> Row,
) -> Box<dyn Iterator<Item = Result<Row>> + 'a> {
    let lines = text.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty());
    match separator {
        Some(separator) => Box::new(rows(text, separator)),
        None => Box::new(lines.map(move |(text, line)| Ok(at_spaces(text, line)))),
    }
}

/// The separator whose first rows have the most `evidence` of being right. Spaces, which are `None`, win only where
/// nothing else explains as much.
pub fn best_separator<I: Iterator<Item = Result<Row>>>(
    cut: impl Fn(Option<u8>) -> I,
    evidence: impl Fn(&Row, Option<u8>) -> usize,
) -> Option<u8> {
    let total = |&separator: &Option<u8>| -> usize {
        cut(separator).take(SAMPLE_ROWS).map_while(Result::ok).map(|row| evidence(&row, separator)).sum()
    };
    [None].into_iter().chain(SEPARATORS.map(Some)).max_by_key(total).flatten()
}

//! CSV files in which text stays text when a spreadsheet opens them.

use anyhow::Result;

/// Made with `into()` from text, a number, or an `Option` of either.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cell(String);

impl From<&str> for Cell {
    /// An apostrophe keeps a spreadsheet from running what looks like a formula.
    fn from(text: &str) -> Self {
        let formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
        Self(if formula { format!("'{text}") } else { text.into() })
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<f64> for Cell {
    fn from(number: f64) -> Self {
        if number.is_finite() { Self(number.to_string()) } else { Self::default() }
    }
}

impl From<u64> for Cell {
    fn from(number: u64) -> Self {
        Self(number.to_string())
    }
}

impl From<usize> for Cell {
    fn from(number: usize) -> Self {
        Self(number.to_string())
    }
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map(Into::into).unwrap_or_default()
    }
}

/// The whole file. Every row has a cell for each heading.
pub fn file(headings: &[impl AsRef<str>], rows: impl IntoIterator<Item = Vec<Cell>>) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let headings = headings.iter().map(|heading| heading.as_ref().into()).collect();
    for row in [headings].into_iter().chain(rows) {
        writer.write_record(row.iter().map(|cell| &cell.0))?;
    }
    Ok(writer.into_inner()?)
}

#[test]
fn formulas_stay_text_and_numbers_stay_numbers() {
    let rows = [
        vec!["=1+1".into(), (-0.5).into()],
        vec![" @a,b".into(), f64::NAN.into()],
        vec!["a=b".into(), Some(3usize).into()],
    ];
    assert_eq!(file(&["name", "-x"], rows).unwrap(), b"name,'-x\n'=1+1,-0.5\n\"' @a,b\",\na=b,3\n");
}

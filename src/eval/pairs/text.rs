//! LFW's `pairs.txt`, and lists of `path path 0|1`.

use anyhow::{Context, Result, bail, ensure};

use super::MAX_PAIRS;
use crate::data::has_image_ending;
use crate::data::text::{Row, SAMPLE_ROWS, best_separator, rows};

const SAME: [&str; 4] = ["true", "yes", "same", "match"];
const DIFFERENT: [&str; 6] = ["-1", "false", "no", "different", "diff", "mismatch"];
/// As evidence of a separator, one pair outweighs any number of paths.
const A_PAIR: usize = 2 * SAMPLE_ROWS + 1;
const FORMS: &str = "a pair is `path path 0|1`, or as in LFW `name 1 2` or `name 1 name 2`";

/// How a list names an image.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Named {
    Path(String),
    /// LFW's `Name_0001`, in any folder and with any ending.
    Stem(String),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Line {
    pub number: usize,
    pub images: [Named; 2],
    pub same: bool,
}

/// A row's number and its cells that are not empty.
type Cells = (usize, Vec<String>);

pub fn parse(text: &str) -> Result<Vec<Line>> {
    let spaced = text.replace(|letter: char| letter.is_whitespace() && letter != '\n', " ");
    let cut = |separator: Option<u8>| rows(separator.map_or(&spaced, |_| text), separator.unwrap_or(b' '));
    let content =
        |row: &Row, separator| Some((row.line, cells(row, separator))).filter(|it| !is_comment(&it.1));
    let separator = best_separator(cut, |row, separator| match content(row, separator) {
        Some(row) if pair(&row).is_some() => A_PAIR,
        // Finding the paths at least lets the error name a line.
        row => row.iter().flat_map(|row| &row.1).filter(|cell| has_image_ending(cell)).take(2).count(),
    });

    let (mut lines, mut above) = (Vec::new(), Vec::<Cells>::new());
    for row in cut(separator) {
        let Some(row) = content(&row?, separator) else { continue };
        let (number, cells) = &row;
        // A first pair with a slip in it must not pass for a title.
        let paths = || {
            cells
                .iter()
                .filter(|cell| has_image_ending(cell) || (cell.contains('/') && cell.contains('.')))
                .count()
        };
        let may_be_title = || above.len() < SAMPLE_ROWS && paths() < 2;
        match pair(&row) {
            Some(line) => lines.push(line),
            None if lines.is_empty() && may_be_title() => above.push(row),
            None if counts(cells).is_none() && above.iter().any(|(_, title)| title == cells) => {}
            None => bail!("line {number} is no pair: {FORMS}"),
        }
        ensure!(lines.len() <= MAX_PAIRS, "it is past the limit of {MAX_PAIRS} pairs");
    }
    ensure!(!lines.is_empty(), "it has no pairs: {FORMS}");
    above.iter().try_for_each(|row| check_count(row, lines.len()))?;
    Ok(lines)
}

fn cells(row: &Row, separator: Option<u8>) -> Vec<String> {
    let filled = row.filled().map(|column| row.cell(column));
    let mut cells: Vec<String> = filled.take_while(|&cell| cell != "#").map(String::from).collect();
    // Without quotes, a path with spaces still ends where its ending is.
    let ends: Vec<usize> = (0..cells.len()).filter(|&at| has_image_ending(&cells[at])).collect();
    if let (None, &[first, second]) = (separator, &ends[..]) {
        let start = usize::from(second + 1 == cells.len() && first > 0);
        let paths = [cells[start..=first].join(" "), cells[first + 1..=second].join(" ")];
        cells.splice(start..=second, paths);
    }
    cells
}

fn is_comment(cells: &[String]) -> bool {
    cells.first().is_none_or(|first| first.starts_with('#') && !(has_image_ending(first) && cells.len() == 3))
}

/// A spreadsheet may write 4 as `4.0`, and NumPy as `4.000e+00`.
fn whole_number(cell: &str) -> Option<usize> {
    let number: f64 = cell.parse().ok()?;
    (number >= 0.0 && number.fract() == 0.0).then_some(number as usize)
}

fn verdict(cell: &str) -> Option<bool> {
    let is_among = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(cell));
    match whole_number(cell) {
        Some(number) => (number < 2).then_some(number == 1),
        None => is_among(&SAME).then_some(true).or(is_among(&DIFFERENT).then_some(false)),
    }
}

fn pair((number, cells): &Cells) -> Option<Line> {
    let stem = |name: &str, image: &str| {
        Some(Named::Stem(format!("{name}_{:04}", whole_number(image)?))).filter(|_| !has_image_ending(name))
    };
    let path = |cell: &str| {
        let is_path = cell.contains(['/', '\\', '.']) && cell.parse::<f64>().is_err() && !cell.contains('\n');
        is_path.then(|| Named::Path(cell.replace('\\', "/")))
    };
    let of_paths = |a, b, same| Some(([path(a)?, path(b)?], verdict(same)?));
    let (images, same) = match cells.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [a, b, c] => stem(a, b)
            .zip(stem(a, c))
            .map(|both| (both.into(), true))
            .or(of_paths(a, b, c))
            .or(of_paths(b, c, a)),
        ref wider => {
            let mismatch = match *wider {
                [a, b, c, d] => stem(a, b).zip(stem(c, d)).map(|both| (both.into(), a == c)),
                _ => None,
            };
            // A table may number its rows, and have other columns as long as none could be the verdict too.
            let is_numbered = wider.first().is_some_and(|first| whole_number(first).is_some());
            let rest = &wider[usize::from(is_numbered)..];
            let is_clear = rest.iter().filter(|cell| verdict(cell).is_some()).count() == 1
                && rest.iter().filter(|cell| has_image_ending(cell)).count() <= 2;
            let among_others = || rest.windows(3).find_map(|three| of_paths(three[0], three[1], three[2]));
            mismatch.or_else(|| among_others().filter(|_| is_clear))
        }
    }?;
    Some(Line { number: *number, images, same })
}

/// The one or two numbers that LFW's files open with.
fn counts(cells: &[String]) -> Option<Vec<usize>> {
    let words = cells.iter().flat_map(|cell| cell.split_whitespace());
    words.map(whole_number).collect::<Option<Vec<_>>>().filter(|numbers| numbers.len() <= 2)
}

/// Folds are cut by position, so a lost line would move them.
fn check_count((number, cells): &Cells, pairs: usize) -> Result<()> {
    let Some(numbers) = counts(cells) else { return Ok(()) };
    let promised = numbers.iter().try_fold(2, |product: usize, &factor| product.checked_mul(factor));
    let promised =
        promised.with_context(|| format!("line {number} promises more pairs than there can be"))?;
    ensure!(
        promised == pairs || numbers == [pairs],
        "line {number} promises {promised} pairs, and {pairs} follow: restore them, or delete that line to score \
         these as they are"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(text: &str) -> Vec<String> {
        let shown = |Line { images, same, .. }| {
            let [a, b] = images.map(|(Named::Path(name) | Named::Stem(name))| name);
            format!("{a}|{b}|{same}")
        };
        parse(text).unwrap().into_iter().map(shown).collect()
    }

    #[test]
    fn lfw_reads_the_same_however_it_is_saved() {
        for text in [
            "1\t1\nAl_B\t1\t12\nAl_B\t2\tCy\t3\n",
            "1\nAl_B 1 12\n\nAl_B  2\tCy 3",
            "name,imagenum1,imagenum2,\nAl_B,1,12.0,\nAl_B,2,Cy,3\n",
            "My pairs\n1;1;;\n# matches\n\"Al_B\";1;12;\nAl_B;2;Cy;3\n;;;\n",
        ] {
            assert_eq!(pairs(text), ["Al_B_0001|Al_B_0012|true", "Al_B_0002|Cy_0003|false"], "{text}");
        }
    }

    #[test]
    fn paths_read_the_same_however_they_are_saved() {
        for text in [
            "a b/1.jpg c/2.png 1\nc/2.png d/s.sad 0\n",
            "\"a b/1.jpg\"  c\\2.png\tTRUE # twins\nc/2.png d/s.sad -1\n",
            ",first,second,same\n0,a b/1.jpg,c/2.png,True\n1,c/2.png,d/s.sad,False\n",
            "a;b;same;note\na b/1.jpg;c/2.png;1.0e+00;old photo\nc/2.png;d/s.sad;0;\n",
            "2\n1 a b/1.jpg c/2.png\n0 c/2.png d/s.sad\n",
        ] {
            assert_eq!(pairs(text), ["a b/1.jpg|c/2.png|true", "c/2.png|d/s.sad|false"], "{text}");
        }
    }

    #[test]
    fn a_line_that_is_lost_or_damaged_is_named() {
        for (text, cause) in [
            ("10 300\nAl 1 2\n", "line 1 promises 6000 pairs, and 1 follow"),
            ("a.jpg b.jpg\na.jpg b.jpg 1\n", "line 1 is no pair"),
            ("a.jpg b.jpg 1\n\na.jpg b.jpg 2\n", "line 3 is no pair"),
            ("a,b,fold,same\na.jpg,b.jpg,1,0\n", "line 2 is no pair"),
            ("Al 1 2\nAl 1\n", "line 2 is no pair"),
            ("a.jpg 1\nb.jpg 2\n", "it has no pairs"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.starts_with(cause), "{error}");
        }
    }
}

//! What every HTML page is made of. A page is one file with no script, and it loads nothing.
//!
//! Every function here takes plain text and escapes it, and so does [`html!`].

mod chart;
pub mod csv;
mod number;
mod picture;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use chart::{Axis, Chart};
use maud::{DOCTYPE, PreEscaped};
pub use maud::{Markup, html};
pub use number::{duration, number, percent};
pub use picture::Picture;

/// How every page begins.
const OPENING: &str = r#"<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><meta name="generator" content="facekiln">"#;
/// A second guard behind the escaping: the browser itself runs and fetches nothing.
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'";

/// The whole file.
pub fn document(title: &str, subtitle: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="generator" content="facekiln";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { header { h1 { (title) } p { (subtitle) } } main { (body) } }
        }
    };
    page.into_string()
}

/// Whether the file is a page from [`document`], and so may be drawn again.
pub fn is_page(path: &Path) -> bool {
    let mut opening = [0; OPENING.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut opening)).is_ok()
        && opening == OPENING.as_bytes()
}

pub fn section(title: &str, body: Markup) -> Markup {
    html! { section { h2 { (title) } (body) } }
}

/// Something that the reader must not miss.
pub fn warning(text: &str) -> Markup {
    html! { p.warning { (text) } }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Good,
    Bad,
    Neutral,
}

/// A word or two on a coloured ground, such as a verdict.
pub fn badge(text: &str, tone: Tone) -> Markup {
    html! { span.badge.good[tone == Tone::Good].bad[tone == Tone::Bad] { (text) } }
}

/// Headline figures, each a label and a value.
pub fn tiles<'a>(figures: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    html! { dl.tiles { @for (label, value) in figures { div { dt { (label) } dd { (value) } } } } }
}

/// Cells are text or [`Markup`]. A table that is wider than the screen scrolls by itself.
pub fn table<Row: IntoIterator<Item: maud::Render>>(
    headings: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = Row>,
) -> Markup {
    html! {
        div.table {
            table {
                thead { tr { @for heading in headings { th { (heading.as_ref()) } } } }
                tbody { @for row in rows { tr { @for cell in row { td { (cell) } } } } }
            }
        }
    }
}

/// Side by side, as many as fit.
pub fn charts(charts: impl IntoIterator<Item = Chart>) -> Markup {
    html! { div.charts { @for chart in charts { figure { (PreEscaped(chart.svg())) } } } }
}

/// Some faces that belong together, with lines of text below them. The first line stands out.
#[derive(Clone, Debug)]
pub struct Card {
    pub pictures: Vec<Picture>,
    pub lines: Vec<String>,
}

pub fn cards(cards: &[Card]) -> Markup {
    html! {
        div.cards.pairs[cards.iter().any(|card| card.pictures.len() > 1)] {
            @for card in cards {
                figure {
                    div { @for picture in &card.pictures { img src=(picture.address()) alt="A face"; } }
                    figcaption { @for line in &card.lines { p { (line) } } }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_name_stays_text_everywhere() {
        let name = "<script>alert(1)</script>";
        let chart = Chart::new(name, name, name).note(name).line(name, [(0.0, 1.0)]).mark_x(name, 0.0);
        let body = html! {
            (warning(name)) (badge(name, Tone::Bad)) (tiles([(name, name.into())])) (table(&[name], [[name]]))
            (charts([chart, Chart::rows(name, name).estimate(name, name, 1.0, None)]))
            (cards(&[Card { pictures: vec![], lines: vec![name.into()] }]))
        };
        let page = document(name, name, section(name, body));
        assert!(!page.contains("<script") && !page.contains("</script"));
        assert!(page.contains("<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>"));
    }

    #[test]
    fn only_our_own_pages_are_recognised() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("page.html");
        assert!(!is_page(&path) && !is_page(folder.path()));
        std::fs::write(&path, "<!DOCTYPE html><title>Mine</title>".repeat(9)).unwrap();
        assert!(!is_page(&path));
        std::fs::write(&path, document("a", "b", html! {})).unwrap();
        assert!(is_page(&path));
    }
}

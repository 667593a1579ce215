//! The page of one run, or of several laid over each other.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::Run;
use super::run::{Curves, Mistakes};
use super::trace::Trace;
use crate::page::{self, Axis, Card, Chart, Markup, duration, html, number, percent};

type Curve = fn(&Curves) -> &Trace;

const FIGURES: [&str; 8] = [
    "Held-out accuracy",
    "Training loss",
    "Held-out loss",
    "Epochs",
    "Steps",
    "Time",
    "Images a second",
    "Wait for input",
];

/// The whole file.
pub fn page(runs: &[Run]) -> String {
    let (title, subtitle, summary) = match runs {
        [run] => (run.name.clone(), run.state.clone(), page::tiles(FIGURES.into_iter().zip(figures(run)))),
        _ => {
            let rows = runs
                .iter()
                .map(|run| [run.name.clone()].into_iter().chain(figures(run)).chain([run.state.clone()]));
            let table = page::table(&[&["Run"][..], &FIGURES, &["State"]].concat(), rows);
            (format!("{} runs", runs.len()), "Each has its own colour in every chart".into(), table)
        }
    };
    let body = html! {
        (summary)
        @for warning in runs.iter().flat_map(Run::warnings) { (page::warning(warning)) }
        (page::charts(charts(runs)))
        @if runs.iter().any(|run| run.mistakes.is_some()) {
            (page::section("Misnamed faces", html! {
                @for run in runs {
                    @match &run.mistakes {
                        Some(mistakes) if runs.len() == 1 => (misnamed(mistakes)),
                        Some(mistakes) => details { summary { (run.name) } (misnamed(mistakes)) },
                        None => {}
                    }
                }
            }))
        }
        (page::section("Settings", settings(runs)))
    };
    page::document(&title, &subtitle, body)
}

/// In the order of [`FIGURES`].
fn figures(Run { curves, spent, steps, epochs, .. }: &Run) -> [String; 8] {
    let last = |trace: &Trace| trace.last().unwrap_or(f64::NAN);
    [
        percent(last(&curves.accuracy)),
        number(last(&curves.epoch_loss)),
        number(last(&curves.holdout_loss)),
        epochs.to_string(),
        steps.to_string(),
        duration(if spent.images > 0 { spent.seconds } else { f64::NAN }),
        number(spent.images_per_second()),
        percent(spent.share_waiting()),
    ]
}

/// Only those that some run has a curve for.
fn charts(runs: &[Run]) -> Vec<Chart> {
    let chart = |title: &str, across: &str, up: Axis, name: &str, curve: &dyn Fn(&Curves) -> &Trace| {
        let empty = Chart::new(title, Axis::new(across).whole(), up);
        let add = |chart: Chart, run: &Run| match (runs.len(), curve(&run.curves)) {
            (1, trace) => chart.band(name, trace.spans()).line(name, trace.means()),
            (_, trace) => chart.line(&run.name, trace.means()),
        };
        runs.iter().any(|run| curve(&run.curves).last().is_some()).then(|| runs.iter().fold(empty, add))
    };
    // A logarithmic axis would hide a loss of zero.
    let loss =
        |curve: Curve| match runs.iter().all(|run| curve(&run.curves).means().all(|(_, loss)| loss > 0.0)) {
            true => Axis::new("Loss").log(),
            false => Axis::new("Loss"),
        };
    let from_zero = |label: &str| Axis::new(label).including(0.0);
    let term = |title: &str, curve: Curve| chart(title, "Step", from_zero("Before its weight"), "", &curve);
    let with_held_out = |chart: Chart| match runs {
        [run] => chart.line("Held out", run.curves.holdout_loss.means()),
        _ => {
            runs.iter().fold(chart.note("Solid in training, dashed on the held-out images"), |chart, run| {
                chart.dashed(&run.name, run.curves.holdout_loss.means())
            })
        }
    };
    let charts = [
        chart("Held-out accuracy", "Epoch", Axis::new("Top-1").percent(), "", &|it| &it.accuracy),
        chart("Training loss, all terms", "Step", loss(|it| &it.loss), "", &|it| &it.loss),
        chart("Softmax term and held-out loss", "Step", loss(|it| &it.softmax), "Training", &|it| {
            &it.softmax
        })
        .map(with_held_out),
        term("Center term", |it| &it.center),
        term("Triplet term", |it| &it.triplet),
        term("Penalty term", |it| &it.penalty),
        chart("Learning rate", "Step", from_zero("Rate"), "", &|it| &it.rate),
        chart("Speed, scoring included", "Epoch", from_zero("Images a second"), "", &|it| &it.speed),
        chart(
            "Wait for input",
            "Epoch",
            from_zero("Share of the time").percent().including(0.01),
            "",
            &|it| &it.waiting,
        ),
    ];
    let sets: BTreeSet<&String> = runs.iter().flat_map(|run| run.curves.verified.keys()).collect();
    let verified = sets.into_iter().map(|set| {
        static NONE: LazyLock<Trace> = LazyLock::new(Trace::default);
        let up = Axis::new("Accuracy").percent();
        chart(&format!("Pairs of {set}"), "Step", up, "", &|it| it.verified.get(set).unwrap_or(&NONE))
    });
    verified.chain(charts).flatten().collect()
}

fn misnamed(Mistakes { epoch, misnamed, held_out, faces, .. }: &Mistakes) -> Markup {
    let cards = faces.iter().map(|face| Card {
        pictures: vec![face.jpeg.clone()],
        lines: vec![face.person.clone(), format!("taken for {}", face.named), face.name.clone()],
    });
    html! {
        p {
            (misnamed) " of the " (held_out) " held-out images, after epoch " (epoch) "."
            @if faces.len() < *misnamed { " Here are " (faces.len()) " from across the set." }
        }
        (page::cards(&cards.collect::<Vec<_>>()))
    }
}

/// First those in which the runs differ.
fn settings(runs: &[Run]) -> Markup {
    fn value<'a>(run: &'a Run, key: &str) -> &'a str {
        run.settings.get(key).map_or("–", String::as_str)
    }
    let keys: BTreeSet<&str> = runs.iter().flat_map(|run| run.settings.keys().map(String::as_str)).collect();
    let (shared, differing): (Vec<&str>, Vec<&str>) =
        keys.into_iter().partition(|key| runs.iter().all(|run| value(run, key) == value(&runs[0], key)));
    let rows =
        runs.iter().map(|run| [&*run.name].into_iter().chain(differing.iter().map(|key| value(run, key))));
    let headings = if runs.len() > 1 { ["Setting", "In all runs"] } else { ["Setting", "Value"] };
    html! {
        @if !differing.is_empty() { (page::table(&[&["Run"], &differing[..]].concat(), rows)) }
        (page::table(&headings, shared.iter().map(|&key| [key, value(&runs[0], key)])))
    }
}

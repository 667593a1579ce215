//! A study's page.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::claim::NOT_ASKED;
use super::folder::{Folder, PLOTS, REPORT};
use super::{ArmFindings, Findings, Judgement, Measure, Study, Verdict, plots};
use crate::page::{self, Markup, Tone, html, section};

const MISTAKES_LISTED: usize = 10;

pub fn write(study: &Study, findings: &Findings, folder: &Folder) -> Result<()> {
    let Study { table, options, .. } = study;
    let own = match study.epochs {
        Some(_) => [plots::planes(study, findings), plots::curves(study, findings)].concat(),
        None => plots::by_batch(study, findings),
    };
    let charts = [own, plots::differences(findings)].concat();
    for (name, chart) in &charts {
        folder.write(&format!("{PLOTS}/{name}"), chart.svg())?;
    }
    let count =
        |verdict| findings.claims.iter().filter(|it| it.verdict == verdict && it.paper != NOT_ASKED).count();
    let verdicts = [Verdict::Supported, Verdict::Contradicted, Verdict::NotResolved, Verdict::Unmeasured];
    let body = html! {
        @if findings.runs_left > 0 {
            (page::warning(&format!("Unfinished, so the verdicts may change. Runs to come: {}.", findings.runs_left)))
        }
        @if !findings.departures.is_empty() {
            (page::warning(&format!("Measured with {}. The verdicts hold for that alone.", findings.departures.join("; "))))
        }
        p { "Of the paper's own claims:" }
        (page::tiles(verdicts.map(|verdict| (verdict.name(), count(verdict).to_string()))))
        (section("Claims", claims(&findings.claims)))
        @if !charts.is_empty() { (section("Plots", page::charts(charts.into_iter().map(|(_, chart)| chart)))) }
        (section("Arms", arms(table.columns, &findings.arms)))
        (rates(study, findings, folder))
        (mistakes(study, findings))
        (section("Method", method(study, findings)))
    };
    let set = options.data.as_ref().map_or("generated faces".into(), |path| {
        path.file_name().unwrap_or(path.as_os_str()).to_string_lossy()
    });
    let epochs = findings.epochs.map(|epochs| format!(" · epochs: {epochs}")).unwrap_or_default();
    let subtitle =
        format!("{set} · seeds: {}{epochs} · {} in {}", findings.seeds, findings.device, findings.precision);
    folder.write(REPORT, page::document(table.title, &subtitle, body))
}

fn claims(claims: &[Judgement]) -> Markup {
    let row = |it: &Judgement| {
        let tone = match it.verdict {
            Verdict::Supported => Tone::Good,
            Verdict::Contradicted => Tone::Bad,
            Verdict::NotResolved | Verdict::Unmeasured => Tone::Neutral,
        };
        let what = it.baseline.as_ref().map_or(it.arm.clone(), |baseline| plots::contrast(&it.arm, baseline));
        [
            html! { (it.claim) br; (page::badge(it.verdict.name(), tone)) " " small { (it.reason) } },
            html! { (it.paper) },
            html! { b { (it.figure()) } br; small { (it.measure.describe().0) ": " (what) } },
        ]
    };
    page::table(&["Claim", "The paper", "Ours, with its 95% interval"], claims.iter().map(row))
}

fn arms(columns: &[Measure], arms: &[ArmFindings]) -> Markup {
    let headings = ["arm", "runs"].into_iter().chain(columns.iter().map(|it| it.describe().0));
    let row = |arm: &ArmFindings| {
        let runs = match arm.diverged {
            0 => arm.runs.len().to_string(),
            diverged => format!("{}, of which {diverged} diverged", arm.runs.len()),
        };
        let cell = |measure: &Measure| match arm.measures[measure] {
            None if arm.diverged > 0 || arm.runs.is_empty() => "–".into(),
            estimate => measure.show(estimate, false).replace(' ', "\u{a0}"),
        };
        [arm.name.clone(), runs].into_iter().chain(columns.iter().map(cell)).collect::<Vec<_>>()
    };
    html! {
        p { "The mean over the seeds, and the reach of its 95% interval." }
        (page::table(&headings.collect::<Vec<_>>(), arms.iter().map(row)))
    }
}

fn rates(study: &Study, findings: &Findings, folder: &Folder) -> Markup {
    let tuned: Vec<_> =
        study.table.arms.iter().zip(&findings.arms).filter(|(arm, _)| !arm.rates.is_empty()).collect();
    let Some((first, _)) = tuned.first() else { return html! {} };
    let rows = tuned.iter().map(|(arm, found)| {
        let cells = arm.rates.iter().map(|&rate| {
            let accuracy =
                study.tried(arm, rate, folder).map_or("–".into(), |tried| page::percent(tried.0));
            html! { @if found.best_rate == Some(rate) { b { (accuracy) } } @else { (accuracy) } }
        });
        [html! { (arm.name) }].into_iter().chain(cells).collect::<Vec<_>>()
    });
    let seeds: Vec<String> = folder.tuning_seeds().map(|seed| seed.to_string()).collect();
    let body = html! {
        p {
            "The accuracy at each rate, on seeds that no verdict rests on (" (seeds.join(", ")) "). The best is in "
            "bold, and the lower held-out loss breaks a tie. Where it is the first or last, a better one may lie beyond. "
            "Splits that are drawn with different seeds share images. A set's own held-out images are never used here."
        }
        (page::table(&[&["arm"], first.rates].concat(), rows))
    };
    section("Rates tried", body)
}

fn mistakes(study: &Study, findings: &Findings) -> Markup {
    let mut counts = BTreeMap::<[&str; 2], usize>::new();
    let misnamed = findings.arms.iter().flat_map(|arm| &arm.runs).flat_map(|run| &run.misnamed);
    for [_, person, named] in misnamed.filter_map(|&pair| study.names(pair)) {
        *counts.entry([person, named]).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let rows = counts
        .iter()
        .take(MISTAKES_LISTED)
        .map(|([person, named], count)| [*person, *named, &count.to_string()].map(String::from));
    let body = html! {
        p { "Over all arms and seeds, after the last epoch. misnamed.csv has every image." }
        (page::table(&["person", "taken for", "times"], rows))
    };
    html! { @if !counts.is_empty() { (section("The commonest mistakes", body)) } }
}

fn method(Study { table, .. }: &Study, findings: &Findings) -> Markup {
    let measures: BTreeSet<Measure> =
        table.claims.iter().map(|it| it.measure).chain(table.columns.iter().copied()).collect();
    let words: Vec<Vec<&str>> = findings
        .arms
        .iter()
        .map(|arm| arm.flags.split(' ').filter(|it| *it != "--seed=0").collect())
        .collect();
    let flags = |own: &[&str], shared: bool| {
        let chosen = own.iter().filter(|flag| words.iter().all(|other| other.contains(flag)) == shared);
        html! { @for flag in chosen { code style="white-space: nowrap" { (flag) } " " } }
    };
    let own = findings.arms.iter().zip(&words).map(|(arm, own)| {
        [html! { (arm.name) }, html! { (flags(own, false)) (arm.network.unwrap_or_default()) }]
    });
    html! {
        p { "The claims are from " (table.paper) ". That paper used " (table.paper_sets) "." }
        @if findings.epochs.is_some() {
            p {
                "This set has " (findings.classes) " classes, with " (findings.train_images) " images to train on and "
                (findings.holdout_images) " held out. A seed gives every arm the same split. A run that diverges "
                "scores as a guess from then on, and has no loss."
            }
        }
        p { (table.method) }
        p {
            "Each difference is taken seed by seed, and its interval is Student's. For accuracy, the deviation is "
            "taken as at least one held-out image. A claim is supported if the "
            "interval lies on the paper's side of zero. It is contradicted if the interval lies on the other side, or "
            "includes zero and falls short of the paper's figure. The intervals cover the choice of seed on this set "
            "alone, and are not widened for the number of claims."
        }
        (page::table(&["measure", "definition"], measures.iter().map(|it| <[&str; 2]>::from(it.describe()))))
        (page::table(&["arm", "flags of train"], [[html! { "all" }, flags(&words[0], true)]].into_iter().chain(own)))
    }
}

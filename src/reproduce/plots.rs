//! A study's charts. Each has a name, under which it is also saved as a file.

use std::collections::BTreeSet;

use super::record::Record;
use super::table::settings;
use super::{ArmFindings, Estimate, Findings, Measure, Study};
use crate::page::{Axis, Chart};

pub type Named = (String, Chart);

/// More points than this hide one another.
const MOST_IN_THE_PLANE: usize = 500;

/// For each measure, the differences that claims rest on.
pub fn differences(findings: &Findings) -> Vec<Named> {
    let paired =
        || findings.claims.iter().filter(|it| it.baseline.is_some() && it.measure != Measure::Parameters);
    let measures: BTreeSet<Measure> = paired().filter(|it| it.ours.is_some()).map(|it| it.measure).collect();
    let chart = |measure: Measure| {
        let (scale, unit) = measure.unit();
        let axis = label("difference", if unit == "%" { "points" } else { unit });
        let title = format!("Paired differences in {}", measure.describe().0);
        let mut chart = Chart::rows(&title, axis.as_str()).note("Mean and 95% interval").mark_x("", 0.0);
        for it in paired().filter(|it| it.measure == measure) {
            if let Some((Estimate { mean, interval, .. }, baseline)) = it.ours.zip(it.baseline.as_ref()) {
                let interval = interval.map(|[low, high]| (low * scale, high * scale));
                chart = chart.estimate(&contrast(&it.arm, baseline), "", mean * scale, interval);
            }
        }
        (file_name(&["difference", &measure.key()]), chart)
    };
    measures.into_iter().map(chart).collect()
}

/// "a minus b", with what follows a comma in both said once.
pub fn contrast(arm: &str, baseline: &str) -> String {
    match [arm, baseline].map(|name| name.split_once(", ")) {
        [Some((own, rest)), Some((_, same))] if rest == same => format!("{own} minus {baseline}"),
        _ => format!("{arm} minus {baseline}"),
    }
}

/// For each group of arms, the table's measures by epoch.
pub fn curves(study: &Study, findings: &Findings) -> Vec<Named> {
    let mut charts = Vec::new();
    for &measures in study.table.charts {
        for (group, arms) in groups(study, findings) {
            let is_loss = measures[0] != Measure::Accuracy;
            let name = if measures.len() > 1 { "cross-entropy" } else { measures[0].describe().0 };
            let (scale, unit) = measures[0].unit();
            let y = Axis::from(label(name, unit).as_str());
            let title = title(name, group);
            let mut chart =
                Chart::new(&title, Axis::from("epoch").whole(), if is_loss { y.log() } else { y });
            chart = chart.note(match measures.len() {
                1 => "Mean and range of the seeds",
                _ => "Mean and range of the seeds. Solid: held out. Dashed: training",
            });
            for arm in arms {
                let name = arm.name.strip_suffix(&format!(", {group}")).unwrap_or(&arm.name);
                for (index, &measure) in measures.iter().enumerate() {
                    let spans = by_epoch(arm, measure, scale);
                    let means = spans.iter().map(|&[epoch, _, mean, _]| (epoch, mean));
                    chart = match index == 0 {
                        true => chart
                            .band(name, spans.iter().map(|&[x, low, _, high]| (x, low, high)))
                            .line(name, means),
                        false => chart.dashed(name, means),
                    };
                }
            }
            charts.push((file_name(&[name, group]), chart));
        }
    }
    charts
}

/// The epoch, and the least, mean and greatest value, for as long as no seed has diverged.
fn by_epoch(arm: &ArmFindings, measure: Measure, scale: f64) -> Vec<[f64; 4]> {
    let span = |epoch: usize| {
        let values = arm.runs.iter().map(|run| Some(measure.at(run.epochs.get(epoch)?)? * scale));
        let values: Vec<f64> = values.collect::<Option<_>>()?;
        let [low, high] = [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick));
        Some([(epoch + 1) as f64, low?, Estimate::of(&values)?.mean, high?])
    };
    (0..).map_while(span).collect()
}

/// The table's measures by batch size, with a line for each group. What is unmeasured gets no chart.
pub fn by_batch(study: &Study, findings: &Findings) -> Vec<Named> {
    let chart = |&measure: &Measure| {
        let name = measure.describe().0;
        let unit = if measure == Measure::Watts { "W" } else { "ms an image" };
        let mut chart =
            Chart::new(&title(name, ""), Axis::from("batch size").whole(), label(name, unit).as_str());
        for (group, arms) in groups(study, findings) {
            let point = |arm: &&ArmFindings| {
                let Estimate { mean, interval, .. } = (*arm.measures.get(&measure)?)?;
                let [low, high] = interval.unwrap_or([mean; 2]);
                Some((settings(&arm.flags).ok()?.recipe.batch as f64, mean, low, high))
            };
            let points: Vec<_> = arms.iter().map(point).collect::<Option<_>>()?;
            chart = chart.line(group, points.iter().map(|point| (point.0, point.1))).whiskers(group, points);
        }
        Some((file_name(&[name]), chart.note("Mean and 95% interval")))
    };
    study.table.charts.iter().copied().flatten().filter_map(chart).collect()
}

/// The held-out embeddings of each arm's first seed, where they lie in the plane.
pub fn planes(study: &Study, findings: &Findings) -> Vec<Named> {
    let chart = |arm: &ArmFindings| {
        let Record { plane, .. } = arm.runs.first().filter(|run| !run.plane.is_empty())?;
        let mut chart = Chart::new(&title(&arm.name, ""), "first coordinate", "second coordinate");
        let shown = || plane.iter().step_by(plane.len().div_ceil(MOST_IN_THE_PLANE));
        for (class, name) in study.data.classes.iter().enumerate() {
            let own = shown().filter(|point| point.0 == class);
            chart = chart.scatter(name, own.map(|&(_, [x, y])| (x.into(), y.into())));
        }
        Some((file_name(&["plane", &arm.name]), chart.note("Held-out embeddings, seed 0")))
    };
    findings.arms.iter().filter_map(chart).collect()
}

fn groups<'a>(study: &'a Study, findings: &'a Findings) -> Vec<(&'a str, Vec<&'a ArmFindings>)> {
    let mut groups = Vec::<(&str, Vec<_>)>::new();
    for (arm, found) in study.table.arms.iter().zip(&findings.arms) {
        match groups.iter_mut().find(|(name, _)| *name == arm.group) {
            Some((_, arms)) => arms.push(found),
            None => groups.push((&arm.group, vec![found])),
        }
    }
    groups
}

fn label(name: &str, unit: &str) -> String {
    if unit.is_empty() { name.into() } else { format!("{name} ({})", unit.trim()) }
}

fn title(name: &str, group: &str) -> String {
    let mut letters = name.chars();
    let name: String =
        letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters).collect();
    if group.is_empty() { name } else { format!("{name}, {group}") }
}

/// From the table's own words, and never from the set's.
fn file_name(parts: &[&str]) -> String {
    let text = parts.join(" ").replace('\'', "").to_lowercase();
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    format!("{}.svg", words.collect::<Vec<_>>().join("-"))
}

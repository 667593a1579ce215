//! The pages that show an evaluation.

use super::{Identification, Method, Pairs, Verification};
use crate::data::{Images, Template};
use crate::page::{self, Axis, Card, Chart, Markup, Picture, html, number, percent};

/// The mistakes of each kind that are shown as pictures.
const MOST_MISTAKES: usize = 18;
const MOST_WRONG_PAIRS: usize = 10;
const MOST_CONFUSIONS: usize = 10;
const MOST_PLACES: usize = 20;

/// What both pages take.
pub struct Sheet<'a> {
    /// Says which model was scored on what.
    pub subtitle: &'a str,
    pub warnings: &'a [String],
    /// What images with landmarks were aligned to.
    pub template: Template,
}

impl Sheet<'_> {
    pub fn identification(&self, result: &Identification, images: &Images) -> String {
        let mut figures = vec![("Top-1", percent(result.top(1))), ("Top-5", percent(result.top(5)))];
        if let (Some(1..), Some(unseen)) = (result.overlap.images(), result.unseen_accuracy()) {
            figures.push(("Top-1, not trained on", percent(unseen)));
        }
        let candidates = if result.method == Method::Classifier { "Classes" } else { "First images" };
        let counts =
            [("Images", result.answers.len()), ("People", result.people()), (candidates, result.candidates)];
        figures.extend(counts.map(|(label, count)| (label, count.to_string())));

        let places =
            (1..=result.candidates.min(MOST_PLACES)).map(|places| (places as f64, result.top(places)));
        let share = Axis::new("Images named").percent().including(1.0);
        let by_place = Chart::new("Top-k accuracy", Axis::new("k, the names tried").whole(), share);
        let confusions = result.confusions().into_iter().take(MOST_CONFUSIONS);
        let confusions = confusions.map(|it| [it.person.into(), it.named.into(), it.images.to_string()]);
        let mistakes = result.mistakes();
        let worst = mistakes.iter().take(MOST_MISTAKES).map(|it| Card {
            pictures: self.pictures(images, [it.image]),
            lines: vec![
                it.person.into(),
                format!("taken for {}", it.named),
                format!("right name in place {}", it.rank),
                images.name(it.image).into(),
            ],
        });
        let body = html! {
            (page::charts([by_place.line("", places)]))
            @if !mistakes.is_empty() {
                (page::section("Most often confused", page::table(&["Person", "Taken for", "Images"], confusions)))
            }
            (gallery("Misnamed faces", mistakes.len(), worst.collect()))
        };
        self.document("Identification", figures, body)
    }

    pub fn verification(&self, result: &Verification, pairs: &Pairs) -> String {
        let of_roc = |figure: fn(&super::Roc) -> f64| result.roc.as_ref().map_or(f64::NAN, figure);
        let figures = vec![
            ("Accuracy", percent(result.accuracy())),
            ("Deviation of the folds", percent(result.deviation())),
            ("Equal error rate", percent(of_roc(super::Roc::equal_error_rate))),
            ("Area under the curve", number(of_roc(super::Roc::area))),
            ("Pairs", result.scored().count().to_string()),
        ];
        let rates = result
            .true_accepts()
            .map(|(far, rate)| [percent(far), rate.map_or("too small to measure".into(), percent)]);
        let folds = result.folds.iter().map(|it| {
            [
                it.number.to_string(),
                it.pairs.to_string(),
                format!("{:.3}", it.threshold),
                percent(it.accuracy),
            ]
        });
        let body = html! {
            (page::charts(verification_charts(result)))
            (self.wrong_pairs("Different people who were accepted", result, pairs, false))
            (self.wrong_pairs("The same person, rejected", result, pairs, true))
            (page::section("True accepts", page::table(&["False-accept rate", "True accepts"], rates)))
            (page::section("Folds", html! {
                p { "Each fold is scored at the threshold that is best on the others." }
                (page::table(&["Fold", "Pairs", "Cosine", "Accuracy"], folds))
            }))
        };
        self.document("Verification", figures, body)
    }

    fn wrong_pairs(&self, title: &str, result: &Verification, pairs: &Pairs, same: bool) -> Markup {
        let mistakes = result.folds.iter().flat_map(|fold| &fold.mistakes);
        let mut wrong: Vec<_> = mistakes
            .filter_map(|&at| Some((at, result.pairs[at].filter(|it| it.same == same)?.similarity())))
            .collect();
        wrong.sort_by(|a, b| if same { a.1.total_cmp(&b.1) } else { b.1.total_cmp(&a.1) });
        let worst = wrong.iter().take(MOST_WRONG_PAIRS).map(|&(at, similarity)| {
            let both = pairs.pairs[at].images.into_iter().flatten();
            let names = both.clone().map(|image| pairs.images.name(image).into());
            let lines = [format!("Pair {}: {similarity:.3}", at + 1)].into_iter().chain(names).collect();
            Card { pictures: self.pictures(&pairs.images, both), lines }
        });
        gallery(title, wrong.len(), worst.collect())
    }

    /// An image that has gone since it was scored is left out.
    fn pictures(&self, images: &Images, shown: impl IntoIterator<Item = usize>) -> Vec<Picture> {
        let picture =
            |image| Picture::of(images.picture(image, Some(self.template)).ok()?.0.into_rgb8()).ok();
        shown.into_iter().filter_map(picture).collect()
    }

    fn document(&self, title: &str, figures: Vec<(&str, String)>, body: Markup) -> String {
        let body = html! { (page::tiles(figures)) @for warning in self.warnings { (page::warning(warning)) } (body) };
        page::document(title, self.subtitle, body)
    }
}

fn gallery(title: &str, count: usize, worst: Vec<Card>) -> Markup {
    let body = html! {
        p { @if count == 0 { "None." } @else { "The worst " (worst.len()) " of " (count) "." } }
        (page::cards(&worst))
    };
    page::section(title, body)
}

fn verification_charts(result: &Verification) -> [Chart; 3] {
    let points = || result.roc.iter().flat_map(super::Roc::points);
    let (false_accepts, true_accepts) =
        (Axis::new("False accepts").percent(), Axis::new("True accepts").percent());
    let equal = result.roc.iter().map(|roc| roc.equal_error_rate()).map(|rate| (rate, 1.0 - rate));
    let cosines = |same: bool| result.scored().filter(move |it| it.same == same).map(|it| it.similarity());
    [
        Chart::new("ROC curve", false_accepts.clone(), true_accepts.clone())
            .line("The model", points())
            .scatter("Equal errors", equal),
        Chart::new("ROC curve, at small rates", false_accepts.log(), true_accepts)
            .line("The model", points()),
        Chart::new("Similarity of the pairs", "Cosine", Axis::new("Share of the pairs").percent())
            .histogram("Same", cosines(true))
            .histogram("Different", cosines(false))
            .mark_x("Threshold", result.threshold()),
    ]
}

//! Setting a model's threshold from people that it was not trained on.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, ensure};
use ndarray::{Axis, s};
use rayon::prelude::*;

use super::roc::allowed_accepts;
use super::tail::tail;
use super::{Embedded, Trained, class_threshold, scale_to_unit_length};
use crate::data::Images;
use crate::files::{SavedModel, Threshold};

/// These give twelve million pairs, whose cosines take 50 MB.
const MOST_IMAGES: usize = 5000;
const ROWS_AT_ONCE: usize = 128;

/// The images of a set that a threshold can be measured on.
pub struct Strangers {
    pub images: Images,
    /// How many there were to choose from.
    pub found: usize,
    /// The people who are left out by their names.
    trained: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Calibration {
    pub threshold: Threshold,
    pub people: usize,
    pub images: usize,
    pub different_pairs: usize,
    pub same_pairs: usize,
    /// The shares of those pairs that the threshold accepts.
    pub false_accepts: f64,
    pub true_accepts: Option<f64>,
    /// The people who were left out, since the model was trained on them.
    pub trained: BTreeSet<String>,
}

impl Strangers {
    /// Takes a labelled set. Of a large one it keeps an even sample, so the work has a bound.
    pub fn choose(images: Images, trained: &Trained, far: f64) -> Result<Self> {
        ensure!(far > 0.0 && far < 1.0, "a false-accept rate lies between 0 and 1");
        let all: Vec<usize> = (0..images.len()).collect();
        let people = all.chunk_by(|&a, &b| images.person(a) == images.person(b));
        let (known, others): (Vec<_>, Vec<_>) =
            people.partition(|own| trained.knows_name(images.person(own[0])));
        let trained = known.iter().map(|own| images.person(own[0]).into()).collect();
        let kept = sample(&others, MOST_IMAGES);
        check_measurable(kept.iter().map(Vec::len), &trained, far)?;
        let found = others.iter().map(|own| own.len()).sum();
        Ok(Self { images: images.select(kept.concat()), found, trained })
    }

    /// The threshold that accepts at most the share `far` of the pairs of different people. `embedded` has the
    /// plain, raw embeddings of [`Self::images`].
    pub fn calibrate(
        &self,
        model: &SavedModel,
        trained: &Trained,
        embedded: &Embedded,
        far: f64,
    ) -> Result<Calibration> {
        let person = |row: usize| self.images.person(embedded.indices[row]);
        let all = 0..embedded.indices.len();
        // Under another name, a person is still known by their images.
        let renamed = all.clone().filter(|&row| trained.knows_image(&embedded.origins[row]));
        let numbered = trained.by_numbers(model, &self.images, embedded);
        let trained: BTreeSet<String> =
            renamed.map(person).chain(numbered).map(String::from).chain(self.trained.clone()).collect();
        let mut pictures = HashSet::new();
        let is_new =
            |&row: &usize| !trained.contains(person(row)) && pictures.insert(embedded.origins[row].checksum);
        let rows: Vec<usize> = all.filter(is_new).collect();
        let counts: Vec<usize> = rows.chunk_by(|&a, &b| person(a) == person(b)).map(<[_]>::len).collect();
        check_measurable(counts.iter().copied(), &trained, far)?;

        let mut faces = embedded.rows.select(Axis(0), &rows);
        let class_similarity = class_threshold(model, faces.view(), far);
        faces.rows_mut().into_iter().for_each(scale_to_unit_length);
        let people: Vec<usize> =
            counts.iter().enumerate().flat_map(|(person, &own)| vec![person; own]).collect();
        let from = |start: usize| {
            let (block, later) = (start..rows.len().min(start + ROWS_AT_ONCE), faces.slice(s![start.., ..]));
            let cosines = faces.slice(s![block, ..]).dot(&later.t());
            let mut kinds = [Vec::new(), Vec::new()];
            for ((a, b), &cosine) in cosines.indexed_iter().filter(|((a, b), _)| a < b) {
                kinds[usize::from(people[start + a] == people[start + b])].push(cosine);
            }
            let [different, same] = kinds;
            (different, same)
        };
        let (different, same): (Vec<_>, Vec<_>) =
            (0..rows.len()).into_par_iter().step_by(ROWS_AT_ONCE).map(from).unzip();
        let (mut different, same) = (different.concat(), same.concat());

        let similarity = cut(&mut different, far).context(
            "more than that share of the pairs of different people have the very highest similarity, so no \
             threshold has that rate: the model does not tell them apart, or the same pictures are filed under both",
        )?;
        let threshold = Threshold { similarity, class_similarity, far, tail: Some(tail(&mut different)) };
        let accepted =
            |all: &[f32]| all.iter().filter(|&&it| threshold.accepts(it)).count() as f64 / all.len() as f64;
        Ok(Calibration {
            threshold,
            people: counts.len(),
            images: rows.len(),
            different_pairs: different.len(),
            same_pairs: same.len(),
            false_accepts: accepted(&different),
            true_accepts: (!same.is_empty()).then(|| accepted(&same)),
            trained,
        })
    }
}

/// Midway between the first cosine that has to be refused and the next above it, so that rounding in another
/// command moves neither across.
fn cut(cosines: &mut [f32], far: f64) -> Option<f32> {
    let allowed = allowed_accepts(far, cosines.len()).min(cosines.len() - 1);
    let (above, &mut refused, _) = cosines.select_nth_unstable_by(allowed, |a, b| b.total_cmp(a));
    let accepted = above.iter().copied().filter(|&cosine| cosine > refused).reduce(f32::min)?;
    Some(refused.midpoint(accepted).max(refused.next_up())).filter(|&cosine| cosine <= 1.0)
}

/// At most `most` images, of as many people as can have two each.
fn sample(people: &[&[usize]], most: usize) -> Vec<Vec<usize>> {
    fn spread<T: Copy>(items: &[T], most: usize) -> Vec<T> {
        let count = items.len().min(most);
        (0..count).map(|place| items[place * items.len() / count]).collect()
    }
    let total =
        |people: &[&[usize]], each: usize| people.iter().map(|own| own.len().min(each)).sum::<usize>();
    let people = spread(people, if total(people, 2) > most { most / 2 } else { most });
    let each = (2..=most).take_while(|&each| total(&people, each) <= most).last().unwrap_or(2);
    people.iter().map(|own| spread(own, each)).collect()
}

/// `counts` has each person's number of images.
fn check_measurable(counts: impl Iterator<Item = usize>, trained: &BTreeSet<String>, far: f64) -> Result<()> {
    let (people, images, pairs) = counts
        .fold((0, 0, 0), |(people, images, pairs), own| (people + 1, images + own, pairs + images * own));
    let left_out = trained.first().map(|first| {
        format!(
            ". The model was trained on {} of its people, such as {first:?}, who do not count. If they are others who \
             share those names, rename them",
            trained.len()
        )
    });
    let left_out = left_out.unwrap_or_default();
    ensure!(
        people > 1,
        "it takes at least two people that the model was not trained on, and it has {people}{left_out}"
    );
    ensure!(
        allowed_accepts(far, pairs) > 0,
        "a false-accept rate of {far} is too small to measure: it takes {} pairs of different people, and {images} \
         images of {people} people give {pairs}. Give a larger --far, or more images (up to {MOST_IMAGES} count){left_out}",
        (1.0 / far).ceil()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cut_accepts_no_more_than_the_rate_even_among_ties() {
        assert_eq!(cut(&mut [0.0, 0.75, 0.25, 0.5], 0.5), Some(0.375));
        assert_eq!(cut(&mut [0.5, 0.75, 0.25, 0.5], 0.5), Some(0.625));
        assert_eq!(cut(&mut [0.5, 0.5f32.next_up()], 0.5), Some(0.5f32.next_up()));
        assert_eq!(cut(&mut [0.5; 4], 0.5), None);
    }

    #[test]
    fn a_sample_is_bounded_and_even() {
        let all: Vec<usize> = (0..100).collect();
        assert_eq!(sample(&[&all[..1], &all[1..4], &all[4..]], 8), [&[0][..], &[1, 2, 3], &[4, 28, 52, 76]]);
        assert_eq!(sample(&all.chunks(4).collect::<Vec<_>>(), 4), [[0, 2], [48, 50]]);
        assert_eq!(sample(&all.chunks(4).collect::<Vec<_>>(), 100).concat(), all);
    }
}

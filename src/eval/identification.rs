//! Naming each image of a labelled set, and counting how often the name is right.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Result, ensure};
use ndarray::Axis;
use rayon::prelude::*;
use serde::Serialize;

use super::ranking::{FACES_AT_ONCE, Ranking, rank};
use super::{Embedded, Overlap, Trained, scale_to_unit_length};
use crate::data::Images;
use crate::files::{LinearClassifier, SavedModel};

/// What names an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Classifier,
    /// The model has a class for none of the people. The first image of each stands for them, and the others are
    /// named by their cosines to those.
    FirstImages,
}

/// How one image was named.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer<'a> {
    /// Its position among the images.
    pub image: usize,
    pub person: &'a str,
    pub named: &'a str,
    /// The place of its person, from 1. A tie goes to the earlier class.
    pub rank: usize,
    /// By how much the highest score is above its person's.
    pub deficit: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Confusion<'a> {
    pub person: &'a str,
    pub named: &'a str,
    pub images: usize,
}

#[derive(Clone, Debug)]
pub struct Identification<'a> {
    pub method: Method,
    /// How many people there are to choose from.
    pub candidates: usize,
    /// Never empty.
    pub answers: Vec<Answer<'a>>,
    /// Those whom the classifier has no class for, with their numbers of images. They are left out.
    pub strangers: BTreeMap<&'a str, usize>,
    /// Of the answers' images.
    pub overlap: Overlap,
}

impl<'a> Identification<'a> {
    /// `embedded` has the raw embeddings of `images`.
    pub fn new(
        model: &'a SavedModel,
        trained: &Trained,
        images: &'a Images,
        embedded: &Embedded,
    ) -> Result<Self> {
        let person = |row: usize| images.person(embedded.indices[row]);
        let places = |names: &[&'a str]| -> HashMap<&str, usize> { names.iter().copied().zip(0..).collect() };
        let mut names: Vec<&str> = model.classes.iter().map(String::as_str).collect();
        let (classes, numbered) = (places(&names), trained.by_numbers(model, images, embedded));
        let has_class =
            |name| classes.contains_key(name) && (trained.knows_name(name) || numbered.contains(name));
        let (mut asked, others): (Vec<usize>, Vec<usize>) =
            (0..embedded.indices.len()).partition(|&row| has_class(person(row)));

        let (mut strangers, mut firsts) = (BTreeMap::new(), None);
        if asked.is_empty() {
            let (mut people, mut pictures, mut rows) = (HashSet::new(), HashSet::new(), Vec::new());
            for row in others {
                // A copy of a first image would be sure to find it.
                let is_copy = !pictures.insert((person(row), embedded.origins[row].checksum));
                if !is_copy {
                    if people.insert(person(row)) { rows.push(row) } else { asked.push(row) }
                }
            }
            ensure!(
                rows.len() > 1 && !asked.is_empty(),
                "the model has a class for none of its people, and naming them by their first images takes two \
                 people, and a second image of one"
            );
            names = rows.iter().map(|&row| person(row)).collect();
            let weight = firsts.insert(embedded.rows.select(Axis(0), &rows));
            weight.rows_mut().into_iter().for_each(scale_to_unit_length);
        } else {
            others.into_iter().for_each(|row| *strangers.entry(person(row)).or_default() += 1);
        }
        let (method, classifier) = match &firsts {
            Some(weight) => (Method::FirstImages, LinearClassifier { weight: weight.view(), bias: None }),
            None => (Method::Classifier, model.classifier()?),
        };

        let classes = places(&names);
        let answer = |rows: &[usize]| -> Vec<Answer> {
            let mut faces = embedded.rows.select(Axis(0), rows);
            if method == Method::FirstImages {
                faces.rows_mut().into_iter().for_each(scale_to_unit_length);
            }
            let own: Vec<usize> = rows.iter().map(|&row| classes[person(row)]).collect();
            let each = rows.iter().zip(rank(&classifier, faces.view(), &own));
            let each = each.map(|(&row, Ranking { best, rank, deficit })| Answer {
                image: embedded.indices[row],
                person: person(row),
                named: names[best],
                rank,
                deficit,
            });
            each.collect()
        };
        let answers: Vec<Answer> = asked.par_chunks(FACES_AT_ONCE).flat_map_iter(answer).collect();
        ensure!(answers.iter().all(|answer| answer.deficit.is_finite()), "the model's scores overflow");
        let overlap = trained.overlap(asked.iter().map(|&row| (&embedded.origins[row], person(row))));
        Ok(Self { method, candidates: names.len(), answers, strangers, overlap })
    }

    /// The share of the images whose person is among the `places` likeliest.
    pub fn top(&self, places: usize) -> f64 {
        self.answers.iter().filter(|answer| answer.rank <= places).count() as f64 / self.answers.len() as f64
    }

    /// Top-1 on the images that were not trained on, if it is known which those are and there are any.
    pub fn unseen_accuracy(&self) -> Option<f64> {
        let unseen = self.answers.iter().zip(self.overlap.seen.as_ref()?).filter(|(_, seen)| !**seen);
        let (count, right) = (unseen.clone().count(), unseen.filter(|(answer, _)| answer.rank == 1).count());
        (count > 0).then(|| right as f64 / count as f64)
    }

    pub fn people(&self) -> usize {
        self.answers.iter().map(|answer| answer.person).collect::<BTreeSet<_>>().len()
    }

    /// The worst first.
    pub fn mistakes(&self) -> Vec<Answer<'a>> {
        let mut mistakes: Vec<Answer> = self.answers.iter().filter(|it| it.rank > 1).copied().collect();
        mistakes.sort_by(|a, b| b.deficit.total_cmp(&a.deficit));
        mistakes
    }

    /// The most frequent first.
    pub fn confusions(&self) -> Vec<Confusion<'a>> {
        let mut counts = BTreeMap::new();
        self.mistakes().iter().for_each(|it| *counts.entry((it.person, it.named)).or_insert(0) += 1);
        let mut confusions: Vec<Confusion> =
            counts.into_iter().map(|((person, named), images)| Confusion { person, named, images }).collect();
        confusions.sort_by_key(|confusion| std::cmp::Reverse(confusion.images));
        confusions
    }

    /// What a reader has to know to judge the figures.
    pub fn warnings(&self) -> Vec<String> {
        if self.method == Method::FirstImages {
            let method = "the model has a class for none of these people, so each image is named by the nearest of \
                          their first images";
            return [method.into()].into_iter().chain(self.overlap.warning()).collect();
        }
        let strangers = self.strangers.keys().next().map(|first| {
            let (people, images) = (self.strangers.len(), self.strangers.values().sum::<usize>());
            format!(
                "the model has no class for {people} of the people, such as {first:?}: their {images} images are left out"
            )
        });
        let seen = match self.overlap.images() {
            None => Some(
                "no record of its run lies beside the model, so it may have been trained on these images"
                    .into(),
            ),
            Some(0) => None,
            Some(seen) => Some(format!(
                "the model was trained on {seen} of these {} images: this overlap makes the scores better than on new ones",
                self.answers.len()
            )),
        };
        let are_numbers = self.answers.iter().all(|answer| answer.person.parse::<f64>().is_ok());
        let numbers = (are_numbers && self.overlap.images() == Some(0) && self.top(1) < 0.5).then(|| {
            "only their numbers say that these are the model's people: if they are others, give them other labels".into()
        });
        strangers.into_iter().chain(seen).chain(numbers).collect()
    }
}

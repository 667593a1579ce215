//! Which of the people and images in a test the model has been trained on.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::data::{Listed, Manifest, Origin};
use crate::files::SavedModel;

/// What is known of a model's training set.
pub struct Trained<'a> {
    names: HashSet<&'a str>,
    /// By checksum, so that a renamed copy is known too.
    images: Option<HashMap<u64, &'a Listed>>,
}

/// What a test shares with the training set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overlap {
    pub people: BTreeSet<String>,
    /// For each image, whether it was trained on. `None` without a record of the run's images.
    pub seen: Option<Vec<bool>>,
}

impl<'a> Trained<'a> {
    /// `record` counts only if it has the model's people, since any model may be put into a run's folder.
    pub fn new(model: &'a SavedModel, record: Option<&'a Manifest>) -> Self {
        let mut names: HashSet<&str> = model.classes.iter().map(String::as_str).collect();
        let record = record.filter(|it| names == it.images.iter().map(|image| &*image.person).collect());
        // An import numbers its classes for lack of names, and those numbers stand for nobody.
        if record.is_none() && model.classes.iter().enumerate().all(|(row, name)| *name == row.to_string()) {
            names.clear();
        }
        let keyed = |image: &'a Listed| Some((u64::from_str_radix(&image.checksum, 16).ok()?, image));
        let images = record.map(|record| {
            // Of two copies the last counts, which has to be one that was trained on.
            let (held_out, trained): (Vec<_>, Vec<_>) =
                record.images.iter().partition(|image| image.held_out);
            held_out.into_iter().chain(trained).filter_map(keyed).collect()
        });
        Self { names, images }
    }

    pub fn knows_name(&self, person: &str) -> bool {
        self.names.contains(person)
    }

    /// Whether it was in the run's set, on either side of the split.
    pub fn knows_image(&self, origin: &Origin) -> bool {
        self.listed(origin).is_some()
    }

    /// Takes each image of a test, with the name of its person.
    pub fn overlap<'b>(&self, test: impl IntoIterator<Item = (&'b Origin, &'b str)>) -> Overlap {
        let (mut people, mut seen) = (BTreeSet::new(), Vec::new());
        for (origin, person) in test {
            let listed = self.listed(origin);
            let name = Some(person).filter(|name| self.knows_name(name)).or(listed.map(|it| &*it.person));
            people.extend(name.map(String::from));
            seen.push(listed.is_some_and(|image| !image.held_out));
        }
        Overlap { people, seen: self.images.is_some().then_some(seen) }
    }

    fn listed(&self, origin: &Origin) -> Option<&'a Listed> {
        self.images.as_ref()?.get(&origin.checksum).copied()
    }
}

impl Overlap {
    pub fn images(&self) -> Option<usize> {
        self.seen.as_ref().map(|seen| seen.iter().filter(|&&seen| seen).count())
    }

    /// For a test that is meant to be of strangers.
    pub fn warning(&self) -> Option<String> {
        let first = self.people.first()?;
        let images = self.images().map(|count| format!(", and on {count} of these very images"));
        Some(format!(
            "the model was trained on {} of these people, such as {first:?}{}: this overlap makes the scores \
             better than on strangers",
            self.people.len(),
            images.unwrap_or_default()
        ))
    }
}

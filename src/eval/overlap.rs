//! Which of the people and images in a test the model has been trained on.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use ndarray::Axis;

use super::{Embedded, nearest_classes};
use crate::data::{Dataset, Images, Origin};
use crate::files::SavedModel;
use crate::train::RunFolder;

/// How far back `--init` is followed. It also ends a chain that has become a ring.
const MOST_EARLIER_RUNS: usize = 100;
/// An even sample of this many images shows whether most have their own number.
const MOST_ASKED: usize = 512;

/// What is known of the sets that a model was trained on.
#[derive(Default)]
pub struct Trained {
    names: HashSet<Arc<str>>,
    /// By checksum, so that a renamed copy is known too: its person, and whether it was trained on.
    images: HashMap<u64, (Arc<str>, bool)>,
    /// Whether those include the images of its own run.
    has_record: bool,
}

/// What a test shares with the training set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overlap {
    pub people: BTreeSet<String>,
    /// For each image, whether it was trained on. `None` without a record of the run's images.
    pub seen: Option<Vec<bool>>,
}

impl Trained {
    /// From the run that the model at `path` lies in, and the runs that that one was started from.
    pub fn beside(path: &Path, model: &SavedModel) -> Result<Self> {
        let folder_of =
            |model: &Path| -> PathBuf { model.canonicalize().unwrap_or(model.into()).with_file_name("") };
        let (mut trained, mut folder) = (Self::default(), folder_of(path));
        trained.has_record = trained.add_record(&folder)?;
        let people: HashSet<&str> = model.classes.iter().map(String::as_str).collect();
        if !trained.has_record {
            trained = Self::by_names(model);
        } else if people != trained.names.iter().map(|name| &**name).collect() {
            // Any model may be put into a run's folder.
            return Ok(Self::by_names(model));
        }
        for _ in 0..MOST_EARLIER_RUNS {
            let Some(earlier) = RunFolder::init_in(&folder) else { break };
            folder = folder_of(&earlier);
            if !trained.add_record(&folder)? {
                trained
                    .names
                    .extend(SavedModel::read(&earlier).iter().flat_map(|it| Self::by_names(it).names));
            }
        }
        Ok(trained)
    }

    /// From the model's classes alone.
    pub fn by_names(model: &SavedModel) -> Self {
        // An import numbers its classes for lack of names, and such a number alone stands for nobody.
        let are_numbers = model.classes.iter().enumerate().all(|(row, name)| *name == row.to_string());
        let names = model.classes.iter().filter(|_| !are_numbers).map(|name| name.as_str().into());
        Self { names: names.collect(), ..Self::default() }
    }

    /// From the set of a run that is under way.
    pub(super) fn on(data: &Dataset) -> Self {
        let names: Vec<Arc<str>> = data.classes.iter().map(|name| name.as_str().into()).collect();
        let images = data.origins.iter().zip(&data.labels);
        let images =
            images.map(|(origin, &label)| (origin.checksum, (Arc::clone(&names[label]), true))).collect();
        Self { names: names.into_iter().collect(), images, has_record: false }
    }

    /// Returns whether the run in `folder` has a record of its images.
    fn add_record(&mut self, folder: &Path) -> Result<bool> {
        let Some(images) = RunFolder::each_image_in(folder)? else { return Ok(false) };
        for image in images {
            let image = image?;
            let person = self.names.get(&*image.person).cloned().unwrap_or_else(|| image.person.into());
            self.names.insert(Arc::clone(&person));
            let Ok(checksum) = u64::from_str_radix(&image.checksum, 16) else { continue };
            // Of several copies, one that was trained on counts.
            if !self.images.get(&checksum).is_some_and(|&(_, was_trained_on)| was_trained_on) {
                self.images.insert(checksum, (person, !image.held_out));
            }
        }
        Ok(true)
    }

    pub fn knows_name(&self, person: &str) -> bool {
        self.names.contains(person)
    }

    /// The people of a test who only share a number with a class, if the classifier bears that out by giving most
    /// of their images their own number.
    pub fn by_numbers<'a>(
        &self,
        model: &SavedModel,
        images: &'a Images,
        embedded: &Embedded,
    ) -> HashSet<&'a str> {
        let person = |row: usize| images.person(embedded.indices[row]);
        let numbers: HashSet<&str> =
            model.classes.iter().map(String::as_str).filter(|it| !self.knows_name(it)).collect();
        let rows: Vec<usize> =
            (0..embedded.indices.len()).filter(|&row| numbers.contains(person(row))).collect();
        let asked: Vec<usize> =
            rows.iter().copied().step_by(rows.len().div_ceil(MOST_ASKED).max(1)).collect();
        let named = nearest_classes(model, embedded.rows.select(Axis(0), &asked).view()).unwrap_or_default();
        let right = asked.iter().zip(named).filter(|(row, found)| person(**row) == found.name).count();
        rows.iter().filter(|_| 2 * right > asked.len()).map(|&row| person(row)).collect()
    }

    /// Whether it was in a run's set, on either side of the split.
    pub fn knows_image(&self, origin: &Origin) -> bool {
        self.images.contains_key(&origin.checksum)
    }

    /// Takes each image of a test, with the name of its person.
    pub fn overlap<'a>(&self, test: impl IntoIterator<Item = (&'a Origin, &'a str)>) -> Overlap {
        let (mut people, mut seen) = (BTreeSet::new(), Vec::new());
        for (origin, person) in test {
            let listed = self.images.get(&origin.checksum);
            let name = Some(person).filter(|name| self.knows_name(name)).or(listed.map(|it| &*it.0));
            people.extend(name.map(String::from));
            seen.push(listed.is_some_and(|&(_, was_trained_on)| was_trained_on));
        }
        Overlap { people, seen: self.has_record.then_some(seen) }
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

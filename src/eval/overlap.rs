//! Which of the people and images in a test the model has been trained on.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use ndarray::Axis;

use super::{Embedded, nearest_classes};
use crate::data::{Images, Listed, Manifest, Origin};
use crate::files::SavedModel;
use crate::train::RunFolder;

/// How far back `--init` is followed. It also ends a chain that has become a ring.
const MOST_EARLIER_RUNS: usize = 100;

/// What is known of the sets that a model was trained on.
#[derive(Default)]
pub struct Trained {
    names: HashSet<String>,
    /// By checksum, so that a renamed copy is known too.
    images: HashMap<u64, Listed>,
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
        let people: HashSet<&str> = model.classes.iter().map(String::as_str).collect();
        match RunFolder::images_in(&folder)? {
            Some(record) if people == record.images.iter().map(|image| &*image.person).collect() => {
                trained.add_record(record);
                trained.has_record = true;
            }
            // Any model may be put into a run's folder.
            Some(_) => return Ok(Self::by_names(model)),
            None => trained = Self::by_names(model),
        }
        for _ in 0..MOST_EARLIER_RUNS {
            let Some(earlier) = RunFolder::init_in(&folder) else { break };
            folder = folder_of(&earlier);
            match RunFolder::images_in(&folder)? {
                Some(record) => trained.add_record(record),
                None => trained
                    .names
                    .extend(SavedModel::read(&earlier).iter().flat_map(|it| Self::by_names(it).names)),
            }
        }
        Ok(trained)
    }

    /// From the model's classes alone.
    pub fn by_names(model: &SavedModel) -> Self {
        // An import numbers its classes for lack of names, and such a number alone stands for nobody.
        let are_numbers = model.classes.iter().enumerate().all(|(row, name)| *name == row.to_string());
        Self { names: model.classes.iter().filter(|_| !are_numbers).cloned().collect(), ..Self::default() }
    }

    fn add_record(&mut self, record: Manifest) {
        for image in record.images {
            self.names.insert(image.person.clone());
            let Ok(checksum) = u64::from_str_radix(&image.checksum, 16) else { continue };
            // Of several copies, one that was trained on counts.
            if self.images.get(&checksum).is_none_or(|known| known.held_out) {
                self.images.insert(checksum, image);
            }
        }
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
        let named = nearest_classes(model, embedded.rows.select(Axis(0), &rows).view()).unwrap_or_default();
        let right = rows.iter().zip(named).filter(|(row, found)| person(**row) == found.name).count();
        rows.iter().filter(|_| 2 * right > rows.len()).map(|&row| person(row)).collect()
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
            let name = Some(person).filter(|name| self.knows_name(name)).or(listed.map(|it| &*it.person));
            people.extend(name.map(String::from));
            seen.push(listed.is_some_and(|image| !image.held_out));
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

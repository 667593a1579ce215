//! How a folder, or an archive's contents, says who is in each image.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::list::{NoList, Root};
use super::mnist::labels_of;
use super::store::{Found, Kind, Store};
use super::{
    Content, Entry, Labels, Layout, Listing, has_ending, is_held_out, name_below, own_name, read_table,
};
use crate::data::Unreadable;
use crate::data::decode::has_image_ending;

const TABLE_ENDINGS: [&str; 6] = ["csv", "tsv", "txt", "lst", "list", "rec"];
/// What may follow the name of a side in a folder's name, as in `test_set`.
const SIDE_ENDINGS: [&str; 4] = ["dataset", "set", "data", "images"];

/// A folder, with everything below it in the order of the paths.
#[derive(Clone, Copy)]
struct Folder<'a> {
    path: &'a Path,
    found: &'a [Found],
}

/// Yale's images are named like `subject01.happy`.
fn before_the_dot(path: &Path) -> String {
    own_name(path).split('.').next().unwrap_or_default().into()
}

impl<'a> Folder<'a> {
    /// `None` unless it is named for a side of a split.
    fn is_held_out(self) -> Option<bool> {
        let name = own_name(self.path).to_lowercase();
        let side = SIDE_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending));
        is_held_out(side.map_or(&name, |side| side.trim_end_matches(['_', '-', ' '])))
    }

    fn subfolders(self) -> Vec<Self> {
        let depth = self.path.iter().count();
        let subfolder = |found: &'a Found| match found.path.iter().count() - depth - 1 {
            0 if found.kind != Kind::Folder => None,
            below => found.path.ancestors().nth(below),
        };
        let (mut subfolders, mut rest) = (Vec::new(), self.found);
        while let [first, others @ ..] = rest {
            let Some(path) = subfolder(first) else {
                rest = others;
                continue;
            };
            let (found, after) = rest.split_at(rest.partition_point(|found| found.path.starts_with(path)));
            subfolders.push(Self { path, found });
            rest = after;
        }
        subfolders
    }

    fn all(self, kind: Kind) -> impl Iterator<Item = &'a Path> {
        self.found.iter().filter(move |found| found.kind == kind).map(|found| found.path.as_path())
    }

    /// The files that are in no subfolder.
    fn own(self, kind: Kind) -> impl Iterator<Item = &'a Path> {
        let depth = self.path.iter().count();
        self.all(kind).filter(move |path| path.iter().count() == depth + 1)
    }

    fn has_records(self) -> bool {
        self.own(Kind::Other).any(|path| has_ending(path, "rec"))
    }

    fn subfolders_with(self, kind: Kind) -> Vec<Self> {
        self.subfolders().into_iter().filter(|folder| folder.all(kind).next().is_some()).collect()
    }

    fn layout(self) -> Layout {
        let has_shared_names = || {
            let mut counts = HashMap::new();
            self.own(Kind::Image).for_each(|image| *counts.entry(before_the_dot(image)).or_insert(0) += 1);
            // Neither `1.jpg` beside `1.png`, nor `IMG.1.jpg` beside `IMG.2.jpg`, names a person.
            let has_plain_names = || {
                self.own(Kind::Image)
                    .all(|image| own_name(image).matches('.').count() == 1 && has_image_ending(image))
            };
            counts.len() > 1 && counts.values().any(|&count| count > 1) && !has_plain_names()
        };
        match self.subfolders_with(Kind::Image).len() {
            0 | 1 if has_shared_names() => Layout::Flat,
            0 => Layout::OnePerson,
            _ => Layout::Folders,
        }
    }

    /// The images, named by their paths below `base`.
    fn entries(self, layout: Layout, base: &Path, held_out: bool) -> Vec<Entry> {
        let entry = |image: &Path, person| Entry {
            name: name_below(base, image),
            person,
            held_out,
            content: Content::File(image.into()),
        };
        let of_one =
            |folder: Self| folder.all(Kind::Image).map(move |image| entry(image, own_name(folder.path)));
        match layout {
            Layout::Folders => self.subfolders().into_iter().flat_map(of_one).collect(),
            Layout::Flat => self.own(Kind::Image).map(|image| entry(image, before_the_dot(image))).collect(),
            _ => of_one(self).collect(),
        }
    }
}

/// Every image below the folder, whoever is in it, or else its records.
pub fn read_unlabelled(store: &Store, path: &Path) -> Result<Listing> {
    let (mut listing, found) = (Listing::new(Layout::OnePerson), store.walk(path)?);
    if (Folder { path, found: &found }).has_records() {
        return read(store, path);
    }
    for found in found {
        match found.kind {
            Kind::Image => listing.entries.push(Entry::file(name_below(path, &found.path), found.path)),
            Kind::Other => listing.ignored.files.push(found.path),
            Kind::Folder => {}
        }
    }
    Ok(listing)
}

pub fn read(store: &Store, path: &Path) -> Result<Listing> {
    let found = store.walk(path)?;
    let (mut listing, folder) = list(store, Folder { path, found: &found }, store.is_archive_at(path))?;

    let images = listing.entries.iter().filter_map(|entry| match &entry.content {
        Content::File(path) => Some(path),
        _ => None,
    });
    let used: HashSet<&Path> = images.chain(&listing.tables).map(PathBuf::as_path).collect();
    let is_unused = |found: &&Found| found.kind != Kind::Folder && !used.contains(&*found.path);
    for Found { path, kind } in found.iter().filter(is_unused) {
        // Beside the subfolders, what cannot be read may have been a person.
        let is_suspect = *kind == Kind::Image && path.parent() == Some(folder.path) && !store.is_file(path);
        match is_suspect.then(|| store.read(path)) {
            Some(Err(error)) => listing.ignored.unreadable.push(Unreadable::new(path, None, &error)),
            _ => listing.ignored.files.push(path.clone()),
        }
    }
    listing.ignored.files.sort_by_key(|file| file.parent() == Some(folder.path));
    let is_bare =
        |folder: &Folder| folder.found.iter().all(|it| it.kind != Kind::Image && !used.contains(&*it.path));
    listing.ignored.folders =
        folder.subfolders().into_iter().filter(is_bare).map(|it| it.path.into()).collect();
    Ok(listing)
}

/// Also returns the folder that turned out to hold the set. An archive is apt to wrap it in others.
fn list<'a>(store: &Store, folder: Folder<'a>, may_be_wrapped: bool) -> Result<(Listing, Folder<'a>)> {
    let subfolders = folder.subfolders_with(Kind::Image);
    let side = |&folder: &Folder<'a>| Some((folder, folder.is_held_out()?));
    let sides: Vec<(Folder, bool)> = subfolders.iter().filter_map(side).collect();
    let training = sides.iter().find(|(_, held_out)| !held_out).map(|(folder, _)| folder.layout());
    if let (Some(layout @ (Layout::Folders | Layout::Flat)), 2..) = (training, sides.len()) {
        let entries = sides.iter().flat_map(|&(side, held_out)| side.entries(layout, folder.path, held_out));
        return Ok((Listing { entries: entries.collect(), ..Listing::new(layout) }, folder));
    }

    if let (Some(Layout::Folders), Some(other)) = (training, subfolders.iter().find(|it| side(it).is_none()))
    {
        bail!(
            "{:?} holds people, and {:?} beside it is no test or val folder: pass the first, or rename the second",
            sides[0].0.path,
            other.path
        );
    }

    let has_only_sides = sides.len() == subfolders.len()
        && (training.is_some() || sides.iter().all(|(side, _)| side.layout() == Layout::Folders));
    let layout = folder.layout();
    let mut faults = Vec::new();
    if subfolders.len() < 2 || has_only_sides {
        if let Some(listing) = read_tables(store, folder, &mut faults)? {
            return Ok((listing, folder));
        }
        match (&subfolders[..], &folder.subfolders_with(Kind::Other)[..]) {
            ([_, _, ..], _) => {
                bail!("it holds the splits of a set, but no train folder with a subfolder a person")
            }
            (&[only], _) if layout != Layout::Flat && (may_be_wrapped || training.is_some()) => {
                return list(store, only, may_be_wrapped)
                    .map(|(inner, set)| (inner.explained_by(faults), set));
            }
            ([], &[only]) if folder.all(Kind::Image).next().is_none() && faults.is_empty() => {
                return list(store, only, may_be_wrapped);
            }
            _ => {}
        }
    }
    let listing = Listing { entries: folder.entries(layout, folder.path, false), ..Listing::new(layout) };
    Ok((listing.explained_by(faults), folder))
}

impl Listing {
    /// Where there are no two people, a list that could not be read is the likely cause.
    fn explained_by(mut self, faults: Vec<Unreadable>) -> Self {
        if self.entries.iter().all(|entry| entry.person == self.entries[0].person) {
            self.name_tables(faults);
        }
        self
    }

    fn name_tables(&mut self, faults: Vec<Unreadable>) {
        self.tables.extend(faults.iter().map(|fault| fault.path.clone()));
        self.ignored.unreadable.extend(faults);
    }
}

/// `None` unless a word of the file's name is that of a side of a split.
fn side_of_table(path: &Path) -> Option<bool> {
    own_name(path).split(|letter: char| !letter.is_alphanumeric()).find_map(is_held_out)
}

/// The folder's one list, RecordIO or MNIST file, or those that are named for the sides of a split.
fn read_tables(store: &Store, folder: Folder, faults: &mut Vec<Unreadable>) -> Result<Option<Listing>> {
    let mut tables: Vec<(String, &Path, Listing)> = Vec::new();
    // The list that records were made from often lies beside them, and its images do not.
    let has_records = folder.has_records();
    for path in folder.own(Kind::Other).filter(|path| !has_records || has_ending(path, "rec")) {
        let name = own_name(path).to_lowercase();
        let name = [".gz", ".xz", ".bz2"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(&name);
        let is_table = name.rsplit_once('.').is_some_and(|(_, ending)| TABLE_ENDINGS.contains(&ending))
            || (name.contains("idx") && labels_of(path).is_some());
        let is_prose = ["readme", "licen"].iter().any(|start| name.starts_with(start));
        // Downloaders keep the compressed file beside the unpacked one.
        if !is_table || is_prose || tables.iter().any(|(earlier, ..)| earlier == name) {
            continue;
        }
        match read_table(store, path, Root { store, folder: folder.path }, Labels::Needed) {
            Ok(listing) if listing.entries.is_empty() => faults.extend(listing.ignored.unreadable),
            Ok(listing) => tables.push((name.into(), path, listing)),
            // Most text files are prose.
            Err(error) if name.ends_with(".txt") && error.is::<NoList>() => {}
            Err(error) => faults.push(Unreadable::new(path, None, &error)),
        }
    }
    if let (true, Some(fault)) = (has_records && tables.is_empty(), faults.first()) {
        bail!("{fault}");
    }
    if tables.is_empty() {
        return Ok(None);
    }
    // One side of a split must not go missing in silence, and least of all stand in for the other.
    let side_faults = faults.iter().filter(|fault| side_of_table(&fault.path).is_some());
    let has_training = tables.iter().any(|(_, path, _)| side_of_table(path) != Some(true));
    if let Some(fault) =
        side_faults.clone().find(|it| !has_training && side_of_table(&it.path) == Some(false))
    {
        bail!("{fault}");
    }
    let is_mnist = tables[0].2.layout == Layout::Mnist;
    let named = if is_mnist { faults.clone() } else { side_faults.cloned().collect() };
    tables[0].2.name_tables(named);
    if tables.len() == 1 {
        return Ok(tables.pop().map(|(.., listing)| listing));
    }

    let sides: Option<Vec<bool>> = tables.iter().map(|(_, path, _)| side_of_table(path)).collect();
    let Some(sides) = sides.filter(|sides| sides.iter().filter(|&&held_out| !held_out).count() == 1) else {
        bail!("{:?} and {:?} both label images: pass the one that you mean", tables[0].1, tables[1].1);
    };
    let mut joined = Listing::new(tables[0].2.layout);
    for ((.., listing), held_out) in tables.into_iter().zip(sides) {
        joined
            .entries
            .extend(listing.entries.into_iter().map(|it| Entry { held_out: held_out || it.held_out, ..it }));
        joined.tables.extend(listing.tables);
        joined.ignored.unreadable.extend(listing.ignored.unreadable);
    }
    Ok(Some(joined))
}

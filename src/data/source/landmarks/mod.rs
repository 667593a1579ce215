//! Which five points belong to which image.

mod table;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::{Store, name_below, read_text};
use crate::data::Points;
use table::{Line, Table};

/// LightCNN keeps each image's points in a file of their own.
const OWN_FILE_ENDING: &str = "5pt";
/// Of the lines that end like an image, no more than these are looked at. Two make it ambiguous.
const MAX_CANDIDATES: usize = 8;

/// An image's points, or why it has none.
pub type Found = Result<Points>;

/// An image whose points are wanted.
struct Wanted<'a> {
    path: &'a Path,
    /// Its path from the root of the file system, without that slash.
    full: String,
    /// How many parts of that it takes to tell it from the others.
    depth: usize,
}

impl Wanted<'_> {
    /// The ends of its path that have at least so many parts, the longest first.
    fn ends(&self, least: usize) -> impl Iterator<Item = &str> {
        ends(&self.full).take_while(move |end| end.split('/').count() >= least)
    }
}

/// `source` is a table of many images' points, a folder of `.5pt` files, or one of those.
pub fn find(source: &Path, images: &[&Path]) -> Result<Vec<Found>> {
    let find = || {
        let (store, images) = (Store::open(source)?, wanted(images));
        if source.extension().is_some_and(|ending| ending == OWN_FILE_ENDING) {
            let points = table::read_one(&read_text(&store, source)?)?;
            let is_meant = |image: &Wanted| images.len() == 1 || image.path.file_stem() == source.file_stem();
            ensure!(
                images.iter().filter(|it| is_meant(it)).count() == 1,
                "it has the points of only one image"
            );
            return Ok(images
                .iter()
                .map(|it| is_meant(it).then_some(points).with_context(|| lacks(source)))
                .collect());
        }
        if store.is_file(source) {
            return in_table(source, &Table::read(&read_text(&store, source)?)?, &images);
        }
        store.walk(source)?;
        Ok(images.par_iter().map(|image| in_folder(&store, source, image)).collect())
    };
    find().with_context(|| format!("cannot use the landmarks in {source:?}"))
}

fn wanted<'a>(images: &[&'a Path]) -> Vec<Wanted<'a>> {
    let full =
        |&path: &&Path| name_below("/".as_ref(), &path::absolute(path).unwrap_or_else(|_| path.into()));
    let paths: Vec<String> = images.par_iter().map(full).collect();
    let shared = |path: &String| path.split('/').zip(paths[0].split('/')).take_while(|(a, b)| a == b).count();
    let shared = paths.iter().map(shared).min().unwrap_or(0);
    let wanted = |(&path, full): (&&'a Path, String)| Wanted {
        path,
        depth: (full.split('/').count() - shared).max(1),
        full,
    };
    images.iter().zip(paths).map(wanted).collect()
}

fn lacks(source: &Path) -> String {
    format!("{source:?} has no landmarks for it")
}

fn in_folder(store: &Store, folder: &Path, image: &Wanted) -> Found {
    let mut files = image.ends(image.depth).flat_map(|end| {
        [folder.join(end).with_extension(OWN_FILE_ENDING), folder.join(format!("{end}.{OWN_FILE_ENDING}"))]
    });
    let file = files.find(|file| store.is_file(file)).with_context(|| lacks(folder))?;
    read_text(store, &file)
        .and_then(|text| table::read_one(&text))
        .with_context(|| format!("cannot use {file:?}"))
}

fn in_table(source: &Path, table: &Table, images: &[Wanted]) -> Result<Vec<Found>> {
    let whole = by_key(table.lines.iter().map(|line| (&*line.path, line)));
    let own_lines =
        |image: &Wanted| image.ends(1).find_map(|end| whole.get(end)).cloned().unwrap_or_default();
    let mut found: Vec<Vec<&Line>> = images.par_iter().map(own_lines).collect();

    // Paths from another machine only end like the images' own.
    if found.iter().any(Vec::is_empty) {
        let taken: HashSet<usize> = found.iter().flatten().map(|line| line.number).collect();
        let free = table.lines.iter().filter(|line| !taken.contains(&line.number));
        let tails = by_key(free.flat_map(|line| ends(&line.path).skip(1).map(move |end| (end, line))));
        found.par_iter_mut().zip(images).filter(|(lines, _)| lines.is_empty()).for_each(|(lines, image)| {
            let alike = image.ends(image.depth.max(2)).find_map(|end| tails.get(end)).into_iter().flatten();
            lines.extend(alike.take(MAX_CANDIDATES).filter(|line| !is_of_another_file(line, source, image)));
        });
    }

    let mut owners = HashMap::new();
    for (Wanted { full, .. }, line) in
        images.iter().zip(&found).filter_map(|(it, lines)| Some((it, lines.first()?)))
    {
        let other = *owners.entry(line.number).or_insert(full);
        ensure!(
            other == full,
            "line {} fits both {other:?} and {full:?}: give more of each image's path",
            line.number
        );
    }
    let only = |lines: &Vec<&Line>| {
        let first = lines.first().with_context(|| lacks(source))?;
        if let Some(other) = lines.iter().find(|line| table.points(line) != table.points(first)) {
            bail!("{source:?} has two faces for it, in lines {} and {}", first.number, other.number);
        }
        Ok(table.points(first))
    };
    Ok(found.iter().map(only).collect())
}

fn by_key<'a>(lines: impl Iterator<Item = (&'a str, &'a Line)>) -> HashMap<&'a str, Vec<&'a Line>> {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    lines.for_each(|(key, line)| groups.entry(key).or_default().push(line));
    groups
}

/// Whether the line's path leads to a file here that is not the image, nor a copy of it.
fn is_of_another_file(line: &Line, source: &Path, image: &Wanted) -> bool {
    let (beside, full) = (source.with_file_name(""), PathBuf::from(format!("/{}", image.full)));
    let mut files = [&*beside].into_iter().chain(full.ancestors()).map(|folder| folder.join(&line.path));
    files.find(|file| file.is_file()).is_some_and(|file| fs::read(file).ok() != fs::read(image.path).ok())
}

/// The path, and then what follows each of its slashes.
fn ends(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.match_indices('/').map(|(at, _)| &path[at + 1..]))
}

//! Reading a set with a progress bar, and saying what became of it.

use std::time::Duration;

use anyhow::Result;
use facekiln::data::{Dataset, Ignored, Progress, Split, Unreadable};
use facekiln::train::Settings;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output::{is_hushed, note};

pub const DATA_HELP: &str =
    "A folder of faces, a list or CSV of paths and labels, RecordIO, a pack, MNIST, or a zip or tar of one";
/// How many of the images that are left out are named at once.
const IMAGES_NAMED: usize = 1000;
/// How many people the line about the data names.
const PEOPLE_NAMED: usize = 3;

/// Hands `read` a callback that moves a bar, which shows in a terminal alone.
pub fn with_bar<T>(verb: &str, read: impl FnOnce(Progress) -> Result<T>) -> Result<T> {
    if is_hushed() {
        return read(&|_, _| {});
    }
    let counting = ProgressStyle::with_template(&format!("{verb} {{wide_bar}} {{pos}}/{{len}}"))?;
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{spinner} finding the images")?)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    read(&|done, total| {
        if bar.length().is_none() {
            bar.set_length(total as u64);
            bar.set_style(counting.clone());
        }
        bar.set_position(bar.position().max(done as u64));
    })
}

/// The set to train on. Whatever is left out of it is named.
pub fn for_training(settings: &Settings) -> Result<Dataset> {
    let data = with_bar("reading", |progress| settings.read_dataset(progress))?;
    let Ignored { unreadable, leaks, strangers, .. } = &data.ignored;
    note_clutter(&data.ignored);
    note_left_out(unreadable);
    if let Some(leaks) = counted(leaks, "image", "images") {
        note(format!("leaving out {leaks}, since the same pixels are on the other side of the set's split"));
    }
    if let Some(strangers) = counted(strangers, "person", "people") {
        note(format!("leaving out {strangers}, whom the set's split gives no image to train on"));
    }
    Ok(data)
}

pub fn note_clutter(ignored: &Ignored) {
    clutter(ignored).iter().for_each(|clutter| note(format!("ignoring {clutter}")));
}

pub fn note_left_out(unreadable: &[Unreadable]) {
    unreadable.iter().take(IMAGES_NAMED).for_each(|image| note(format!("leaving out {image}")));
    if let Some(more @ 1..) = unreadable.len().checked_sub(IMAGES_NAMED) {
        note(format!("leaving out {more} more images, which `facekiln inspect` names"));
    }
}

pub fn clutter(Ignored { files, folders, .. }: &Ignored) -> Option<String> {
    let files = counted(files, "file", "files");
    let folders = counted(folders, "subfolder without images", "subfolders without images");
    [files, folders].into_iter().flatten().reduce(|files, folders| format!("{files} and {folders}"))
}

fn counted(items: &[impl std::fmt::Debug], one: &str, many: &str) -> Option<String> {
    match items {
        [] => None,
        [only] => Some(format!("1 {one} ({only:?})")),
        [first, ..] => Some(format!("{} {many} (such as {first:?})", items.len())),
    }
}

pub fn describe(settings: &Settings, data: &Dataset, split: &Split) {
    let people = data.classes.len();
    let source = settings.folder().map_or("generated faces".into(), |folder| format!("{folder:?}"));
    let names: Vec<String> = data.classes.iter().take(PEOPLE_NAMED).map(|name| format!("{name:?}")).collect();
    let names = names.join(", ") + if people > PEOPLE_NAMED { ", ..." } else { "" };
    note(format!(
        "data: {source}, {people} people ({names}), {} images to train on and {} held out",
        split.train.len(),
        split.holdout.len()
    ));
    if data.is_streamed() {
        note(
            "the set is streamed: an image is decoded when a step needs it, and named then if it is damaged",
        );
    }
    if data.has_own_split() {
        note("the set brings its own split, so --holdout has no effect");
    }
    if split.people_with_too_few > 0 {
        note(format!(
            "{} of {people} people have too few different images to hold out {}: all of theirs are trained on",
            split.people_with_too_few, settings.recipe.holdout
        ));
    }
}

//! People's data as it comes: every source, through the library and through the commands.

mod archives;
#[path = "../common/mod.rs"]
mod common;
mod folders;
mod fuzz;
mod inspect;
mod lists;
mod mnist;
mod packs;
mod recordio;
mod streaming;

use std::io::{Cursor, Write};

use anyhow::Result;
use common::Workspace;
use facekiln::data::{Dataset, Framing, read_set};
use facekiln::tape::Shape;

/// An image of one pixel, by whose level a test knows it.
fn dot(level: u8) -> Vec<u8> {
    [b"P5 1 1 255 ", &[level][..]].concat()
}

/// A workspace with a dot in each file, of levels 1, 2, 3 and so on.
fn with_dots(names: &[&str]) -> Workspace {
    let workspace = Workspace::new();
    names.iter().zip(1..).for_each(|(name, level)| workspace.write(name, dot(level)));
    workspace
}

fn read_from(workspace: &Workspace, name: &str, root: Option<&str>) -> Result<Dataset> {
    let root = root.map(|root| workspace.path(root));
    read_set(&workspace.path(name), root.as_deref(), Framing::exact(Shape::new(1, 1, 1)), &|_, _| {})
}

#[track_caller]
fn read(workspace: &Workspace, name: &str) -> Dataset {
    read_from(workspace, name, None).unwrap()
}

#[track_caller]
fn assert_refused(workspace: &Workspace, name: &str, cause: &str) {
    let error = format!("{:#}", read_from(workspace, name, None).map(|data| summary(&data)).unwrap_err());
    assert!(error.contains(name) && error.contains(cause), "no {cause:?} in: {error}");
}

/// Each dot as `person=level`, with a star if the set holds it out.
fn summary(data: &Dataset) -> String {
    let images = data.labels.iter().zip(&data.pixels).zip(&data.origins).map(|((&label, level), origin)| {
        format!("{}={level}{}", data.classes[label], if origin.held_out { "*" } else { "" })
    });
    images.collect::<Vec<_>>().join(" ")
}

type Members<'a> = [(&'a str, Vec<u8>)];

/// Names go into the headers as they are, which the builder's own setter would refuse for some.
fn tar(members: &Members) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        let (name, target) =
            name.split_once(" -> ").or(name.split_once(" == ")).map_or((*name, None), |(own, target)| {
                header.set_entry_type(if name.contains("->") {
                    tar::EntryType::Symlink
                } else {
                    tar::EntryType::Link
                });
                (own, Some(target))
            });
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target.unwrap_or_default()).unwrap();
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        builder.append(&header, &bytes[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

fn zip(members: &Members) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        writer.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn idx(sizes: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes: Vec<[u8; 4]> = sizes.iter().map(|size| size.to_be_bytes()).collect();
    [&[0, 0, 8, sizes.len() as u8], sizes.as_flattened(), values].concat()
}

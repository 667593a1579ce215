//! What a set holds, and what is wrong with it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::{Dataset, Layout, Unreadable};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Inspection {
    pub layout: Layout,
    /// The readable ones, duplicates included.
    pub images: usize,
    pub classes: usize,
    /// Those that the set's own split holds out.
    pub held_out_images: usize,
    /// The images that repeat an earlier one: the sum of the next two.
    pub duplicates: usize,
    pub duplicates_within_people: usize,
    pub duplicates_across_people: usize,
    pub unreadable: usize,
    pub ignored_files: usize,
    pub people: Vec<Person>,
    /// The commonest first.
    pub sizes: Vec<Size>,
    pub duplicate_groups: Vec<Copies>,
    pub unreadable_files: Vec<Unreadable>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Person {
    pub name: String,
    pub images: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Size {
    pub width: u32,
    pub height: u32,
    pub images: usize,
}

/// Images with the same pixels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Copies {
    pub images: Vec<String>,
    pub people: Vec<String>,
    /// Whether the set's own split has them on both sides.
    pub crosses_split: bool,
}

impl Inspection {
    pub fn new(data: &Dataset) -> Self {
        let groups = data.copies().into_iter().filter(|same| same.len() > 1);
        let groups: Vec<Copies> = groups.map(|same| Copies::new(data, &same)).collect();
        let duplicates = groups.iter().map(|group| group.images.len() - 1).sum();
        let across = groups.iter().map(|group| group.people.len() - 1).sum();

        let mut sizes = BTreeMap::new();
        data.origins.iter().for_each(|origin| *sizes.entry(origin.size).or_insert(0) += 1);
        let mut sizes: Vec<Size> =
            sizes.into_iter().map(|((width, height), images)| Size { width, height, images }).collect();
        sizes.sort_by_key(|size| Reverse(size.images));

        let people = data.classes.iter().zip(data.by_person(0..data.labels.len()));
        Self {
            layout: data.layout,
            images: data.labels.len(),
            classes: data.classes.len(),
            held_out_images: data.origins.iter().filter(|origin| origin.held_out).count(),
            duplicates,
            duplicates_within_people: duplicates - across,
            duplicates_across_people: across,
            unreadable: data.ignored.unreadable.len(),
            ignored_files: data.ignored.files.len(),
            people: people.map(|(name, own)| Person { name: name.clone(), images: own.len() }).collect(),
            sizes,
            duplicate_groups: groups,
            unreadable_files: data.ignored.unreadable.clone(),
        }
    }
}

impl Copies {
    fn new(data: &Dataset, same: &[usize]) -> Self {
        let mut labels: Vec<usize> = same.iter().map(|&index| data.labels[index]).collect();
        labels.sort_unstable();
        labels.dedup();
        Self {
            images: same.iter().map(|&index| data.origins[index].name.clone()).collect(),
            people: labels.into_iter().map(|label| data.classes[label].clone()).collect(),
            crosses_split: same
                .iter()
                .any(|&index| data.origins[index].held_out != data.origins[same[0]].held_out),
        }
    }
}

//! A record of a set and its split, by which a run knows its data again.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{Dataset, Split};

/// Every image of a set, in the order of the set. It does not depend on where the set lies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Manifest {
    pub images: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    pub person: String,
    /// In hexadecimal, since not every reader of JSON keeps 64 bits of a number.
    pub checksum: String,
    /// For an aligned image, what tells it from other crops of its photo.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub landmarks: Option<String>,
    pub held_out: bool,
}

impl Manifest {
    pub fn new(data: &Dataset, split: &Split) -> Self {
        Self { images: Self::lines(data, split).collect() }
    }

    /// Its images one at a time, for a set that is too large to list twice in memory.
    pub fn lines<'a>(data: &'a Dataset, split: &'a Split) -> impl Iterator<Item = Listed> + 'a {
        data.origins.iter().enumerate().map(|(index, origin)| Listed {
            name: origin.name.clone(),
            person: data.classes[data.labels[index]].clone(),
            checksum: hexadecimal(origin.checksum),
            landmarks: origin.landmarks.map(hexadecimal),
            held_out: split.train.binary_search(&index).is_err(),
        })
    }

    /// 32 hexadecimal digits, which are the same only for equal manifests.
    pub fn digest(&self) -> String {
        Self::digest_of(&self.images)
    }

    pub fn digest_of(images: impl IntoIterator<Item: Borrow<Listed>>) -> String {
        let mut hasher = Xxh3::new();
        for image in images {
            let Listed { name, person, checksum, landmarks, held_out } = image.borrow();
            for text in [name, person, checksum].into_iter().chain(landmarks) {
                hasher.update(&(text.len() as u64).to_le_bytes());
                hasher.update(text.as_bytes());
            }
            hasher.update(&[u8::from(*held_out)]);
        }
        format!("{:032x}", hasher.digest128())
    }

    /// What has changed between this record and `now`, with the first image of each kind of change.
    pub fn difference(&self, now: &Self) -> Option<String> {
        if self == now {
            return None;
        }
        let before: HashMap<&str, &Listed> = self.images.iter().map(|image| (&*image.name, image)).collect();
        let present: HashSet<&str> = now.images.iter().map(|image| &*image.name).collect();
        let differing = |differs: fn(&Listed, &Listed) -> bool| {
            now.those(|image| before.get(&*image.name).is_some_and(|old| differs(old, image)))
        };
        let causes = [
            (self.those(|image| !present.contains(&*image.name)), "gone"),
            (now.those(|image| !before.contains_key(&*image.name)), "new"),
            (differing(|old, new| old.checksum != new.checksum), "changed"),
            (differing(|old, new| old.landmarks != new.landmarks), "aligned by other landmarks"),
            (differing(|old, new| old.person != new.person), "filed under another person"),
        ];
        let causes: Vec<String> = causes.iter().filter_map(|(names, change)| tell(names, change)).collect();
        if !causes.is_empty() {
            return Some(causes.join("; "));
        }
        // Any of those changes moves the split too, which would only bury the cause.
        let moved = differing(|old, new| old.held_out != new.held_out);
        tell(&moved, "on the other side of the split").or(Some("the images come in another order".into()))
    }

    /// Marks the images of `data` that this record's run trained on, under whatever name.
    pub fn mark_seen(&self, data: &mut Dataset) {
        let trained = self.images.iter().filter(|image| !image.held_out);
        let trained: HashSet<&str> = trained.map(|image| &*image.checksum).collect();
        for origin in &mut data.origins {
            origin.seen |= trained.contains(&*hexadecimal(origin.checksum));
        }
    }

    fn those(&self, is_meant: impl Fn(&Listed) -> bool) -> Vec<&str> {
        self.images.iter().filter(|image| is_meant(image)).map(|image| &*image.name).collect()
    }
}

fn hexadecimal(checksum: u64) -> String {
    format!("{checksum:016x}")
}

fn tell(names: &[&str], change: &str) -> Option<String> {
    match names {
        [] => None,
        [only] => Some(format!("the image {only:?} is {change}")),
        [first, ..] => Some(format!("{} images are {change}, such as {first:?}", names.len())),
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::flat_images;
    use super::*;

    #[test]
    fn each_kind_of_change_is_named_and_moves_the_digest() {
        let data = flat_images(&[vec![1, 2, 3], vec![4, 5]]);
        let recorded = Manifest::new(&data, &Split::new(&data, 1, 0));
        assert_eq!(recorded.images.iter().filter(|image| image.held_out).count(), 2);
        assert_eq!(recorded.difference(&recorded), None);

        let changed = |change: fn(&mut Vec<Listed>)| {
            let mut now = recorded.clone();
            change(&mut now.images);
            assert_ne!(now.digest(), recorded.digest());
            recorded.difference(&now).unwrap()
        };
        assert_eq!(changed(|images| images.truncate(3)), "2 images are gone, such as \"1/4\"");
        assert_eq!(
            changed(|images| images[0].name = "x".into()),
            "the image \"0/1\" is gone; the image \"x\" is new"
        );
        assert_eq!(changed(|images| images[1].checksum.clear()), "the image \"0/2\" is changed");
        assert!(changed(|images| images[1].person = "1".into()).ends_with("under another person"));
        assert!(changed(|images| images[1].held_out ^= true).ends_with("other side of the split"));
        assert!(changed(|images| images.swap(0, 1)).ends_with("another order"));
    }
}

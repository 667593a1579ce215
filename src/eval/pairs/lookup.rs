//! Finding the images that a list of pairs names.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail};

use super::text::{Line, Named};
use super::{Pair, Pairs};
use crate::data::{Images, Unreadable};

/// Keeps only the images that the lines name, in the order in which they first do.
pub fn resolve(lines: &[Line], list: &Path, data: &Path, all: Images) -> Result<Pairs> {
    let (index, folder) = (Index::new(&all), data.canonicalize().ok());
    let (mut looked_up, mut places) = (HashMap::new(), HashMap::new());
    let (mut used, mut missing, mut pairs) = (Vec::new(), Vec::new(), Vec::new());
    for Line { number, images, same } in lines {
        for named in images {
            if looked_up.contains_key(named) {
                continue;
            }
            let (Named::Path(typed) | Named::Stem(typed)) = named;
            let place = match index.find(named, list, folder.as_deref())[..] {
                [] => {
                    let cause = format!("the image {typed:?} is missing from {data:?}");
                    missing.push(Unreadable { path: list.into(), line: Some(*number), cause });
                    None
                }
                [image] => Some(*places.entry(image).or_insert_with(|| {
                    used.push(image);
                    used.len() - 1
                })),
                [first, second, ..] => bail!(
                    "{typed:?} in line {number} of {list:?} may be {:?} or {:?}: give a folder that has only one of them",
                    all.path(first),
                    all.path(second)
                ),
            };
            looked_up.insert(named, place);
        }
        pairs.push(Pair { images: images.each_ref().map(|named| looked_up[named]), same: *same });
    }
    let mut images = all.select(used);
    images.ignored.unreadable = missing;
    Ok(Pairs { images, pairs })
}

/// For each way to name an image, how many folders it leaves out, and the images that need no more.
type Nearest<'a> = HashMap<&'a str, (usize, Vec<usize>)>;

/// An archive, or a folder above the one that was meant, puts more folders in front of every name.
#[derive(Default)]
struct Index<'a> {
    by_tail: Nearest<'a>,
    by_stem: Nearest<'a>,
}

impl<'a> Index<'a> {
    fn new(images: &'a Images) -> Self {
        fn offer<'a>(nearest: &mut Nearest<'a>, key: &'a str, depth: usize, image: usize) {
            let best = nearest.entry(key).or_insert((depth, Vec::new()));
            if depth < best.0 {
                *best = (depth, Vec::new());
            }
            if depth == best.0 && best.1.len() < 2 {
                best.1.push(image);
            }
        }
        let mut index = Self::default();
        for image in 0..images.len() {
            let name = images.name(image);
            let tails = [name].into_iter().chain(name.match_indices('/').map(|(at, _)| &name[at + 1..]));
            for (depth, tail) in tails.enumerate() {
                offer(&mut index.by_tail, tail, depth, image);
                if !tail.contains('/') {
                    offer(
                        &mut index.by_stem,
                        tail.rsplit_once('.').map_or(tail, |(stem, _)| stem),
                        depth,
                        image,
                    );
                }
            }
        }
        index
    }

    /// A path starts from the folder of the images, or else leads into it from the list's folder or from here.
    fn find(&self, named: &Named, list: &Path, folder: Option<&Path>) -> Vec<usize> {
        let found = match named {
            Named::Stem(stem) => self.by_stem.get(stem.as_str()),
            Named::Path(typed) => {
                let parts: Vec<&str> = typed.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
                let within = |path: &Path| {
                    // The file itself may be a link that leads elsewhere.
                    let whole = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
                    self.by_tail.get(whole.strip_prefix(folder?).ok()?.to_str()?).filter(|found| found.0 == 0)
                };
                let from_list = || within(&list.parent()?.join(".").join(typed));
                let from_here = || within(&Path::new(".").join(typed));
                self.by_tail.get(parts.join("/").as_str()).or_else(from_list).or_else(from_here)
            }
        };
        found.map(|(_, images)| images.clone()).unwrap_or_default()
    }
}

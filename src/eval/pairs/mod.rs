//! The pairs of a verification test, from any of their files.

mod lookup;
mod pickle;
mod text;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::{Embedded, Overlap, Scored, Trained, Verification};
use crate::data::{Images, Store, Unreadable};

const MAX_PAIRS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    /// Positions among the images. `None` for one that is missing.
    pub images: [Option<usize>; 2],
    pub same: bool,
}

pub struct Pairs {
    /// Each once, however many pairs it is in. Those that are missing are among its unreadable ones.
    pub images: Images,
    pub pairs: Vec<Pair>,
}

impl Pairs {
    /// Whether the file brings its own images, as InsightFace's `.bin` does.
    pub fn are_packed_in(path: &Path) -> bool {
        path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("bin"))
    }

    /// Reads InsightFace's `.bin`. It is a pickle, which is read as data: nothing in it runs.
    pub fn unpack(path: &Path) -> Result<Self> {
        let read = || pickle::pairs(&Store::open(path)?.read(path)?);
        read().with_context(|| format!("cannot read the pairs in {path:?}"))
    }

    /// Reads LFW's `pairs.txt`, or lines of `path path 0|1`. `data` is the folder or archive of the images.
    pub fn read(list: &Path, data: &Path, root: Option<&Path>) -> Result<Self> {
        let read = || text::parse(&crate::data::read_text(&Store::open(list)?, list)?);
        let lines = read().with_context(|| format!("cannot read the pairs in {list:?}"))?;
        let pairs = lookup::resolve(&lines, list, data, Images::unlabelled(data, root)?)?;
        let whole = pairs.pairs.iter().filter(|pair| !pair.images.contains(&None)).count();
        pairs.check_enough(whole, &pairs.images.ignored.unreadable)?;
        Ok(pairs)
    }

    /// The protocol has `embedded` made with [`Views::WithMirror`](super::Views).
    pub fn verify(&self, embedded: &Embedded) -> Result<Verification> {
        let row =
            |image: Option<usize>| Some(embedded.rows.row(embedded.indices.binary_search(&image?).ok()?));
        let score = |&Pair { images: [a, b], same }: &Pair| Some(Scored::new(row(a)?, row(b)?, same));
        let scored: Vec<Option<Scored>> = self.pairs.par_iter().map(score).collect();
        self.check_enough(scored.iter().flatten().count(), &embedded.unreadable)?;
        Verification::new(scored)
    }

    /// An image's person is taken to be its folder.
    pub fn overlap(&self, trained: &Trained, embedded: &Embedded) -> Overlap {
        let folder = |&image: &usize| self.images.path(image).parent()?.file_name()?.to_str();
        let people = embedded.indices.iter().map(|image| folder(image).unwrap_or_default());
        trained.overlap(embedded.origins.iter().zip(people))
    }

    /// A score on a small part of a test would pass for the test's.
    fn check_enough(&self, whole: usize, unreadable: &[Unreadable]) -> Result<()> {
        let all = self.pairs.len();
        let first = unreadable.first().map(Unreadable::to_string).unwrap_or_default();
        ensure!(
            2 * whole >= all,
            "only {whole} of the {all} pairs have both their images, which is too few to score. The first that \
             cannot be read is {first}"
        );
        Ok(())
    }
}

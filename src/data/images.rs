//! Images that have been found, and are decoded only when they are wanted.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use image::DynamicImage;

use super::align::Points;
use super::decode::has_image_ending;
use super::loaded::Loaded;
use super::source::pack::Pack;
use super::source::{self, Content, Entry, Labels, Layout, Listing, Store, landmarks};
use super::{Framing, Ignored, Origin, Template, Unreadable};

pub struct Images {
    pub layout: Layout,
    /// What the source holds besides them.
    pub ignored: Ignored,
    items: Vec<Item>,
    stores: Vec<Store>,
    /// The crops are aligned, whatever their size.
    are_aligned: bool,
}

struct Item {
    entry: Entry,
    store: usize,
    landmarks: Option<Box<landmarks::Found>>,
}

impl Images {
    /// A labelled set, person by person: a folder, a list, RecordIO, a pack, MNIST or an archive. `root` is where a list's paths
    /// start, if not at its own folder.
    pub fn open(path: &Path, root: Option<&Path>) -> Result<Self> {
        source::open(path, root, Labels::Needed).map(Self::new)
    }

    /// Every image that `path` holds, lists or is, in the byte order of their names. Their people may be empty.
    pub fn unlabelled(path: &Path, root: Option<&Path>) -> Result<Self> {
        let mut images = Self::new(source::open(path, root, Labels::Optional)?);
        images.items.sort_by(|a, b| a.entry.name.cmp(&b.entry.name));
        Ok(images)
    }

    /// The images of each path in turn, named by their whole paths. A file is taken for an image unless it is an
    /// archive, so one that is missing or damaged keeps its place, and is unreadable.
    pub fn at(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut all = Self::new((Listing::new(Layout::OnePerson), Store::Disk));
        for path in paths {
            let Self { items, stores, ignored, .. } = Self::new(source::at(path.as_ref())?);
            all.items.extend(items.into_iter().map(|item| Item { store: all.stores.len(), ..item }));
            all.stores.extend(stores);
            all.ignored.files.extend(ignored.files);
            all.ignored.unreadable.extend(ignored.unreadable);
        }
        Ok(all)
    }

    /// Files that are in memory, each with a name.
    pub fn encoded(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        Self::in_memory(files.into_iter().map(|(name, bytes)| (name, Content::Encoded(bytes))))
    }

    /// Upright pictures that are in memory, each with a name.
    pub fn decoded(pictures: impl IntoIterator<Item = (String, DynamicImage)>) -> Self {
        Self::in_memory(pictures.into_iter().map(|(name, picture)| (name, Content::Pixels(picture.into()))))
    }

    fn in_memory(contents: impl Iterator<Item = (String, Content)>) -> Self {
        let mut listing = Listing::new(Layout::Memory);
        listing.entries = contents.map(|(name, content)| Entry::unlabelled(name, content)).collect();
        Self::new((listing, Store::Disk))
    }

    fn new((Listing { layout, entries, ignored, .. }, store): (Listing, Store)) -> Self {
        let items = entries.into_iter().map(|entry| Item { entry, store: 0, landmarks: None }).collect();
        Self { layout, ignored, items, stores: vec![store], are_aligned: false }
    }

    /// Keeps the images at these positions, in this order. None may come twice.
    pub fn select(mut self, indices: impl IntoIterator<Item = usize>) -> Self {
        let mut items: Vec<Option<Item>> = self.items.into_iter().map(Some).collect();
        self.items = indices.into_iter().map(|index| items[index].take().expect("each comes once")).collect();
        self
    }

    /// Takes each image's five points from a table, or from a folder of `.5pt` files. An image that has none there
    /// is unreadable.
    pub fn with_landmarks(mut self, source: &Path) -> Result<Self> {
        if !self.pack_of_first().is_none_or(Pack::takes_landmarks) {
            bail!("the pack's images are aligned or resized already: give --landmarks to `pack` instead");
        }
        let found =
            landmarks::find(source, &(0..self.len()).map(|index| self.path(index)).collect::<Vec<_>>())?;
        if let (Some(Err(first)), false) = (found.first(), found.iter().any(Result::is_ok)) {
            bail!("none of the images has landmarks, such as {:?}: {first:#}", self.path(0));
        }
        self.items.iter_mut().zip(found).for_each(|(item, found)| item.landmarks = Some(found.into()));
        Ok(self)
    }

    /// Gives each image its five points, as a detector found them.
    pub fn with_points(mut self, points: impl IntoIterator<Item = Points>) -> Self {
        let mut points = points.into_iter();
        for item in &mut self.items {
            item.landmarks = Some(points.next().context("it was given no landmarks").into());
        }
        self
    }

    /// Vouches that they are aligned as the model's training images were, though they have another size.
    pub fn aligned(self) -> Self {
        Self { are_aligned: true, ..self }
    }

    pub fn has_landmarks(&self) -> bool {
        self.items.first().is_some_and(|item| item.landmarks.is_some()) || self.template().is_some()
    }

    /// Whether their size says nothing of their alignment.
    pub fn are_aligned(&self) -> bool {
        self.are_aligned || self.has_landmarks()
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Its path within the source, or its number in a file of many.
    pub fn name(&self, index: usize) -> &str {
        &self.items[index].entry.name
    }

    pub fn person(&self, index: usize) -> &str {
        &self.items[index].entry.person
    }

    /// For a folder without labels, the folder's name, if the files are numbered alike, as one person's tend to be.
    pub fn only_person(&self) -> Option<String> {
        let folder = self.items.first().map(|_| self.path(0).with_file_name("."))?;
        let folder = folder.canonicalize().unwrap_or(folder).file_name()?.to_string_lossy().into_owned();
        let stems =
            (0..self.len()).map(|index| self.path(index).file_stem().unwrap_or_default().to_string_lossy());
        let words: HashSet<String> =
            stems.map(|stem| stem.replace(|it: char| it.is_ascii_digit(), "")).collect();
        let is_numbered = self.len() > 1 || self.name(0).contains(|it: char| it.is_ascii_digit());
        (words.len() == 1 && is_numbered).then_some(folder)
    }

    /// Where it lies, or else its name.
    pub fn path(&self, index: usize) -> &Path {
        let entry = &self.items[index].entry;
        match &entry.content {
            Content::File(path) => path,
            _ => entry.name.as_ref(),
        }
    }

    /// Where it goes in a tree of outputs: its name, without any part that would lead out of the tree. `ending`
    /// replaces an image's ending, and follows any other.
    pub fn place(&self, index: usize, ending: Option<&str>) -> PathBuf {
        let parts = Path::new(self.name(index)).components();
        let mut place: PathBuf = parts.filter(|part| matches!(part, Component::Normal(_))).collect();
        match ending {
            Some(ending) if has_image_ending(&place) => _ = place.set_extension(ending),
            Some(ending) => place.as_mut_os_string().push(format!(".{ending}")),
            None => {}
        }
        place
    }

    /// What they were aligned to when they were packed.
    pub fn template(&self) -> Option<Template> {
        self.pack_of_first()?.template
    }

    /// The only framing that they take, if they were resized when they were packed.
    pub fn framing(&self) -> Option<Framing> {
        self.pack_of_first()?.framing()
    }

    /// Fails if their pack cannot serve `framing`, and else gives that the pack's alignment.
    pub(crate) fn settle(&self, framing: Framing) -> Result<Framing> {
        self.pack_of_first().map_or(Ok(()), |pack| pack.check_framing(framing))?;
        Ok(Framing { alignment: framing.alignment.or(self.template()), ..framing })
    }

    fn pack_of_first(&self) -> Option<&Pack> {
        match &self.items.first()?.entry.content {
            Content::Packed(packed) => Some(&packed.pack),
            _ => None,
        }
    }

    /// The image upright, and aligned to the template if it has landmarks.
    pub fn picture(
        &self,
        index: usize,
        template: Option<Template>,
    ) -> Result<(DynamicImage, Origin), Unreadable> {
        self.load(index).and_then(|it| it.picture(template)).map_err(|error| self.unreadable(index, &error))
    }

    /// Fills `stored`, which has the framing's stored size, with what a network gets of the image.
    pub fn frame(&self, index: usize, framing: Framing, stored: &mut [u8]) -> Result<Origin, Unreadable> {
        self.load(index)
            .and_then(|it| it.frame(framing, stored))
            .map_err(|error| self.unreadable(index, &error))
    }

    pub(super) fn load(&self, index: usize) -> Result<Loaded<'_>> {
        let Item { entry, store, landmarks } = &self.items[index];
        let points =
            landmarks.as_deref().map(Result::as_ref).transpose().map_err(|cause| anyhow!("{cause:#}"))?;
        Loaded::new(entry, &self.stores[*store], points)
    }

    pub(super) fn unreadable(&self, index: usize, error: &anyhow::Error) -> Unreadable {
        Unreadable::new(self.path(index), None, error)
    }
}

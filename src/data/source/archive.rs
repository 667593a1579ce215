//! Zip and tar files. A member's name is only ever a key: no file is made by it, and no link leaves the archive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom};
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;
use zip::ZipArchive;

use super::compression::{Limit, decompressor};
use super::escaped;
use super::store::read_up_to;

const MAX_NAME_BYTES: usize = 4096;
const MAX_DEPTH: usize = 64;
const MAX_LINKS: usize = 8;
const TAR_BLOCK: u64 = 512;
const DAMAGED: &str = "the archive is truncated or damaged";

pub struct Archive {
    pub path: PathBuf,
    /// By `path` joined with the member's name. Of two with one name the later counts, as in unpacking.
    members: BTreeMap<PathBuf, Member>,
    bytes: Mutex<Bytes>,
}

#[derive(Clone)]
enum Member {
    /// `at` is a tar's offset, or a zip's index.
    File {
        at: u64,
        length: u64,
    },
    Link(PathBuf),
}

enum Bytes {
    /// The tar itself, or for a compressed one a nameless temporary file, which goes with the process.
    Tar(File),
    Zip(ZipArchive<BufReader<File>>),
}

/// The members so far, and the bytes that they unpack to.
struct Index<'a> {
    path: &'a Path,
    members: BTreeMap<PathBuf, Member>,
    unpacked: u64,
    limit: Limit,
}

impl Archive {
    /// `None` for a file of another kind.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let mut file = File::open(path)?;
        let limit = Limit::of(file.metadata()?.len());
        let mut index = Index { path, members: BTreeMap::new(), unpacked: 0, limit };
        let head = read_up_to(&file, TAR_BLOCK)?;
        file.rewind()?;
        let bytes = match &head[..] {
            _ if is_tar(&head) => Bytes::Tar(index.plain_tar(file)?),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Bytes::Zip(index.zip(file)?),
            [0x28, 0xB5, 0x2F, 0xFD, ..]
            | [b'7', b'z', 0xBC, 0xAF, ..]
            | [b'R', b'a', b'r', b'!', 0x1A, ..] => {
                bail!("zstd, 7z and RAR files are not supported: unpack it first")
            }
            _ => {
                let Some(mut stream) = decompressor(BufReader::new(file))? else { return Ok(None) };
                let head = read_up_to(&mut stream, TAR_BLOCK).context(DAMAGED)?;
                if !is_tar(&head) {
                    return Ok(None);
                }
                Bytes::Tar(index.compressed_tar(head.chain(stream))?)
            }
        };
        Ok(Some(Self { path: path.into(), members: index.members, bytes: Mutex::new(bytes) }))
    }

    pub fn has_file(&self, path: &Path) -> bool {
        self.find(path).is_some()
    }

    pub fn missing_target(&self, path: &Path) -> Option<PathBuf> {
        match self.members.get(path)? {
            Member::Link(target) if !self.has_file(path) => Some(target.clone()),
            _ => None,
        }
    }

    pub fn below<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a Path> {
        let after = self.members.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        after.map(|(path, _)| path.as_path()).take_while(move |path| path.starts_with(folder))
    }

    /// Hands `read` the member and its length.
    pub fn with_file<T>(&self, path: &Path, read: impl FnOnce(&mut dyn Read, u64) -> Result<T>) -> Result<T> {
        let (at, length) = self.find(path).context("the archive has no such file")?;
        match &mut *self.bytes.lock().unwrap_or_else(PoisonError::into_inner) {
            Bytes::Tar(file) => {
                file.seek(SeekFrom::Start(at))?;
                read(&mut file.take(length), length)
            }
            Bytes::Zip(zip) => read(&mut zip.by_index(at as usize)?, length),
        }
    }

    fn find(&self, path: &Path) -> Option<(u64, u64)> {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            let name = within(path.strip_prefix(&self.path).ok()?)?;
            path = self.path.join(name);
            match self.members.get(&path)? {
                &Member::File { at, length } => return Some((at, length)),
                Member::Link(target) => path = path.with_file_name("").join(target),
            }
        }
        None
    }
}

impl Index<'_> {
    fn zip(&mut self, file: File) -> Result<ZipArchive<BufReader<File>>> {
        let mut zip = ZipArchive::new(BufReader::new(file)).context(DAMAGED)?;
        for at in 0..zip.len() {
            let entry = zip.by_index_data(at)?;
            ensure!(!entry.encrypted(), "the archive has a password: unpack it first");
            // Some of Windows's own tools write backslashes.
            let (name, length) = (entry.name()?.replace('\\', "/"), entry.size());
            self.count(length)?;
            let member = if name.ends_with('/') {
                continue;
            } else if entry.is_symlink() {
                Member::Link(escaped(&read_up_to(zip.by_index(at)?, MAX_NAME_BYTES as u64)?).into())
            } else {
                Member::File { at: at as u64, length }
            };
            self.members.insert(self.key(name.as_bytes())?, member);
        }
        Ok(zip)
    }

    fn plain_tar(&mut self, file: File) -> Result<File> {
        let mut tar = tar::Archive::new(&file);
        let mut end = 0;
        for entry in tar.entries_with_seek()? {
            let entry = entry.context(DAMAGED)?;
            self.add_to_tar(&entry, entry.raw_file_position())?;
            end = entry.raw_file_position() + entry.size().next_multiple_of(TAR_BLOCK);
        }
        // Without the empty block that closes it, a tar may have lost whole members.
        ensure!(end + TAR_BLOCK <= file.metadata()?.len(), DAMAGED);
        Ok(file)
    }

    fn compressed_tar(&mut self, stream: impl Read) -> Result<File> {
        let cannot_unpack = || format!("cannot unpack it into {:?}, which TMPDIR sets", std::env::temp_dir());
        let mut spool = BufWriter::new(tempfile::tempfile().with_context(cannot_unpack)?);
        let mut tar = tar::Archive::new(stream.take(self.limit.0 + 1));
        let mut at = 0;
        let mut copy_members = || -> Result<()> {
            for entry in tar.entries()? {
                let mut entry = entry.context(DAMAGED)?;
                self.add_to_tar(&entry, at)?;
                let copied = io::copy(&mut entry, &mut spool).map_err(|error| match error.kind() {
                    io::ErrorKind::StorageFull => anyhow::Error::new(error).context(cannot_unpack()),
                    _ => anyhow::Error::new(error).context(DAMAGED),
                })?;
                ensure!(copied == entry.size(), DAMAGED);
                at += copied;
            }
            Ok(())
        };
        let copied = copy_members();
        let mut rest = tar.into_inner();
        // The stream's checksum comes last.
        let checked = copied.and_then(|()| io::copy(&mut rest, &mut io::sink()).context(DAMAGED));
        self.limit.check(self.limit.0 + 1 - rest.limit())?;
        checked?;
        spool.into_inner().with_context(cannot_unpack)
    }

    fn add_to_tar(&mut self, entry: &tar::Entry<impl Read>, at: u64) -> Result<()> {
        self.count(entry.size())?;
        let (name, target) = (entry.path_bytes(), entry.link_name_bytes().unwrap_or_default());
        let member = match entry.header().entry_type() {
            _ if name.ends_with(b"/") => return Ok(()),
            EntryType::Regular | EntryType::Continuous => Member::File { at, length: entry.size() },
            EntryType::Symlink => Member::Link(escaped(&target[..target.len().min(MAX_NAME_BYTES)]).into()),
            EntryType::Link => match self.members.get(&self.key(&target)?) {
                Some(earlier) => earlier.clone(),
                None => bail!("{DAMAGED}: {:?} is a link to a member that is not there", escaped(&name)),
            },
            EntryType::GNUSparse => bail!("{:?} is stored as a sparse file: unpack it first", escaped(&name)),
            _ => return Ok(()),
        };
        self.members.insert(self.key(&name)?, member);
        Ok(())
    }

    fn count(&mut self, bytes: u64) -> Result<()> {
        self.unpacked = self.unpacked.saturating_add(bytes);
        self.limit.check(self.unpacked)
    }

    fn key(&self, name: &[u8]) -> Result<PathBuf> {
        ensure!(name.len() <= MAX_NAME_BYTES, "a member's name is past the limit of {MAX_NAME_BYTES} bytes");
        let name = escaped(name);
        let inner =
            within(name.as_ref()).with_context(|| format!("the member {name:?} leads out of the archive"))?;
        ensure!(inner.iter().count() <= MAX_DEPTH, "{name:?} is past the limit of {MAX_DEPTH} folders deep");
        Ok(self.path.join(inner))
    }
}

/// The name without a leading slash and without dots, unless they climb out.
fn within(name: &Path) -> Option<PathBuf> {
    let mut inner = PathBuf::new();
    for component in name.components() {
        match component {
            Component::Normal(part) => inner.push(part),
            Component::ParentDir if !inner.pop() => return None,
            _ => {}
        }
    }
    Some(inner)
}

/// By the checksum of its first header, since the oldest kind has no signature.
fn is_tar(head: &[u8]) -> bool {
    head.len() as u64 == TAR_BLOCK && {
        let mut header = tar::Header::from_byte_slice(head).clone();
        let recorded = header.cksum().ok();
        header.set_cksum();
        recorded == header.cksum().ok()
    }
}

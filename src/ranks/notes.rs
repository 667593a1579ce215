//! The files through which the ranks hear of each other: a note and a lock each, in the run's folder.
//!
//! Rank 0 reads every note, and the others read only its own. A note counts once it quotes the reader's random
//! token, which none from an earlier launch can.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::tape::Rank;

const FOLDER: &str = ".ranks";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Note {
    token: u64,
    /// The tokens of the notes that its writer has read.
    heard: Vec<u64>,
    ranks: usize,
    /// Rises for as long as its writer lives.
    pub beat: u64,
    pub invitation: Option<Vec<u8>>,
    /// Set once its writer has finished, or with the message of its failure.
    pub end: Option<Result<(), String>>,
}

/// What is known of another rank.
#[derive(Default)]
pub struct Peer {
    pub index: usize,
    /// Its latest note of this launch.
    pub note: Option<Note>,
    /// The reader's own beat when that last changed.
    pub changed: u64,
    /// Whether its lock shows here. On some file systems a lock holds only on its own machine.
    shows_lock: bool,
    /// Its process has ended.
    pub is_dead: bool,
    /// It has taken its note away.
    pub has_left: bool,
}

impl Peer {
    pub fn end(&self) -> Option<&Result<(), String>> {
        self.note.as_ref()?.end.as_ref()
    }
}

pub struct Notes {
    pub folder: PathBuf,
    pub rank: Rank,
    pub own: Note,
    pub peers: Vec<Peer>,
    written: Option<Note>,
    _lock: File,
}

impl Notes {
    pub fn open(run: &Path, rank: Rank) -> Result<Self> {
        let (folder, cannot_write) = (run.join(FOLDER), || format!("cannot write to {run:?}"));
        fs::create_dir_all(&folder).with_context(cannot_write)?;
        let lock = File::create(lock_path(&folder, rank.index)).with_context(cannot_write)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another process is rank {} in {run:?}: wait for that run, or stop it", rank.index);
        }
        let others = if rank.leads() { 1..rank.count } else { 0..1 };
        let peers: Vec<Peer> = others.map(|index| Peer { index, ..Peer::default() }).collect();
        let token = RandomState::new().hash_one(rank.index);
        let own = Note { token, heard: vec![0; peers.len()], ranks: rank.count, ..Note::default() };
        let mut notes = Self { folder, rank, own, peers, written: None, _lock: lock };
        notes.write().with_context(cannot_write)?;
        Ok(notes)
    }

    /// Only if the note has changed.
    pub fn write(&mut self) -> Result<()> {
        if self.written.as_ref() != Some(&self.own) {
            let path = note_path(&self.folder, self.rank.index);
            let draft = path.with_extension("draft");
            fs::write(&draft, serde_json::to_vec(&self.own)?)?;
            fs::rename(draft, path)?;
            self.written = Some(self.own.clone());
        }
        Ok(())
    }

    /// A file that cannot be read is no news.
    pub fn read(&mut self) {
        let token = self.own.token;
        for (peer, heard) in self.peers.iter_mut().zip(&mut self.own.heard) {
            // Only for a rank that has answered. Any other may be about to take its lock, and this would be in its way.
            let probe = || File::open(lock_path(&self.folder, peer.index)).map(|file| file.try_lock_shared());
            // Before the note, which then has the last words of a rank that is found dead.
            peer.is_dead |= peer.shows_lock && matches!(probe(), Ok(Ok(())));
            let bytes = fs::read(note_path(&self.folder, peer.index));
            peer.has_left = *heard != 0 && bytes.is_err();
            let Some(note) = bytes.ok().and_then(|it| serde_json::from_slice::<Note>(&it).ok()) else {
                continue;
            };
            *heard = note.token;
            let is_its_own = peer.note.as_ref().is_none_or(|earlier| earlier.token == note.token);
            if note.heard.contains(&token) && is_its_own && peer.note.as_ref() != Some(&note) {
                peer.shows_lock = peer.shows_lock || matches!(probe(), Ok(Err(TryLockError::WouldBlock)));
                (peer.note, peer.changed) = (Some(note), self.own.beat);
            }
        }
    }

    /// A rank that counts another number of ranks, with that number.
    pub fn miscount(&self) -> Option<(usize, usize)> {
        let counts = self.peers.iter().filter_map(|peer| Some((peer.index, peer.note.as_ref()?.ranks)));
        counts.into_iter().find(|&(_, ranks)| ranks != self.rank.count)
    }

    /// Rank 0 leaves last, and takes what any other has left behind.
    pub fn clear(&self) {
        if self.rank.leads() {
            _ = fs::remove_dir_all(&self.folder);
        } else {
            _ = fs::remove_file(note_path(&self.folder, self.rank.index));
        }
    }
}

fn note_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("{rank}.json"))
}

fn lock_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("{rank}.lock"))
}

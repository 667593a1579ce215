//! How the ranks of a run find each other, notice that one is lost, and part.
//!
//! NCCL does none of that: it needs its id passed round, and a collective waits for ever for a dead rank.

use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::notes::{Notes, Peer};
use crate::tape::Rank;

/// The waits below are counted in this rank's own beats, so they stand still while the file system does, or while
/// the whole job is suspended.
const BEAT: Duration = Duration::from_secs(1);
/// How often the notes are read when a rank begins to wait for one.
const GLANCE: Duration = Duration::from_millis(25);
const BEATS_TO_COME: u64 = 120;
const BEATS_OF_SILENCE: u64 = 30;
/// How long a rank that is ending waits for the others to learn of it.
const FAREWELL: Duration = Duration::from_secs(10);

/// A count that rises only while all ranks live, or an error that ends the run.
type Probe = Box<dyn FnMut() -> Result<u64> + Send>;

struct State {
    notes: Notes,
    last_beat: Instant,
    probe: Probe,
    /// The probe's last count, and the beat at which it rose to that.
    progress: (u64, u64),
    is_undisturbed: bool,
}

/// A rank's part in a run. Its clones are the same part.
#[derive(Clone)]
pub struct Meeting(Arc<(Mutex<State>, Condvar)>);

impl Meeting {
    /// Starts a thread that keeps in touch through the folder of the `run`, which all ranks have to see. If the run
    /// cannot go on, that thread calls `alarm`, which has to end the process: its main thread may be stuck.
    pub fn open(
        run: &Path,
        rank: Rank,
        alarm: impl FnOnce(&Self, anyhow::Error) + Send + 'static,
    ) -> Result<Self> {
        let state = State {
            notes: Notes::open(run, rank)?,
            last_beat: Instant::now(),
            probe: Box::new(|| Ok(0)),
            progress: (0, 0),
            is_undisturbed: false,
        };
        let meeting = Self(Arc::new((state.into(), Condvar::new())));
        let watcher = meeting.clone();
        thread::Builder::new().spawn(move || watcher.watch().map_err(|trouble| alarm(&watcher, trouble)))?;
        Ok(meeting)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Until this rank ends.
    fn watch(&self) -> Result<()> {
        let (started, mut state) = (Instant::now(), self.state());
        while state.notes.own.end.is_none() {
            state.refresh();
            if !state.is_undisturbed {
                state.check()?;
            }
            let has_met = state.notes.peers.iter().all(|peer| peer.note.is_some());
            let pause = if has_met { BEAT } else { pause(started) };
            state = self.0.1.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
        }
        Ok(())
    }

    fn glance_until<T>(&self, found: impl Fn(&State) -> Option<T>) -> T {
        let started = Instant::now();
        loop {
            let mut state = self.state();
            state.refresh();
            if let Some(found) = found(&state) {
                return found;
            }
            drop(state);
            thread::sleep(pause(started));
        }
    }

    /// What `make` returns on rank 0, which alone calls it.
    pub fn invitation(&self, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        if self.state().notes.rank.leads() {
            let invitation = make()?;
            let notes = &mut self.state().notes;
            notes.own.invitation = Some(invitation.clone());
            return notes.write().map(|()| invitation);
        }
        Ok(self.glance_until(|state| state.notes.peers[0].note.as_ref()?.invitation.clone()))
    }

    /// The watching thread calls `probe` on each beat. It returns a count that rises only while all ranks live, or
    /// an error that ends the run.
    pub fn watch_also(&self, probe: impl FnMut() -> Result<u64> + Send + 'static) {
        self.state().probe = Box::new(probe);
    }

    /// While this is set the alarm waits, so that rank 0 can finish a file.
    pub fn set_undisturbed(&self, is_undisturbed: bool) {
        self.state().is_undisturbed = is_undisturbed;
    }

    /// Tells the others how this rank has ended, and stays until they know: a launcher may kill them all as soon as
    /// one exits. A rank that did well stays until rank 0 has ended, and fails if that one does.
    pub fn part(&self, end: Result<(), String>) -> Result<()> {
        let (started, leads, has_failed) = (Instant::now(), self.state().notes.rank.leads(), end.is_err());
        self.state().notes.own.end.get_or_insert(end);
        self.0.1.notify_all();
        let outcome = self.glance_until(|state| {
            let (peers, is_late) = (&state.notes.peers, started.elapsed() > FAREWELL);
            if leads {
                let is_gone = |peer: &Peer| peer.has_left || state.check_alive(peer).is_err();
                // One that is slow to finish would take the missing note for a death.
                return (peers.iter().all(is_gone) || (is_late && has_failed)).then_some(Ok(()));
            }
            match state.check_peer(&peers[0]) {
                Ok(()) if peers[0].end().is_none() && !(is_late && has_failed) => None,
                outcome => Some(outcome),
            }
        });
        self.state().notes.clear();
        if has_failed { Ok(()) } else { outcome }
    }
}

/// It grows, so that a long wait does not load the file system.
fn pause(waiting_since: Instant) -> Duration {
    (waiting_since.elapsed() / 10).clamp(GLANCE, BEAT)
}

impl State {
    fn refresh(&mut self) {
        self.notes.read();
        let is_due = self.last_beat.elapsed() >= BEAT;
        self.notes.own.beat += u64::from(is_due);
        // The others cannot be expected to write where this rank cannot.
        if self.notes.write().is_err() {
            self.notes.own.beat -= u64::from(is_due);
        }
        if is_due {
            self.last_beat = Instant::now();
        }
    }

    fn check(&mut self) -> Result<()> {
        if let Some((rank, ranks)) = self.notes.miscount() {
            bail!(
                "rank {rank} was started as one of {ranks}, and this one as one of {}",
                self.notes.rank.count
            );
        }
        let probed = (self.probe)();
        if let Some(&count) = probed.as_ref().ok().filter(|&&count| count != self.progress.0) {
            self.progress = (count, self.notes.own.beat);
        }
        // What the notes tell comes first, since it may be the cause of the probe's error.
        self.notes.peers.iter().try_for_each(|peer| self.check_peer(peer)).and(probed.map(drop))
    }

    fn check_peer(&self, peer: &Peer) -> Result<()> {
        match peer.end() {
            // It names the rank at fault itself.
            Some(Err(message)) if peer.index == 0 && message.starts_with("rank ") => {
                Err(anyhow!("{message}"))
            }
            Some(Err(message)) => bail!("rank {} failed: {message}", peer.index),
            Some(Ok(())) => Ok(()),
            None => self.check_alive(peer),
        }
    }

    fn check_alive(&self, peer: &Peer) -> Result<()> {
        let (rank, beat) = (peer.index, self.notes.own.beat);
        if peer.note.is_none() {
            ensure!(
                beat < BEATS_TO_COME,
                "rank {rank} has not come to {:?} within {BEATS_TO_COME} s: all ranks need the same --out, on a \
                 file system that they share. For separate runs under one launcher, give --alone",
                self.notes.folder
            );
            return Ok(());
        }
        ensure!(!peer.is_dead, "rank {rank} has died");
        let silence = beat.saturating_sub(peer.changed.max(self.progress.1));
        ensure!(silence < BEATS_OF_SILENCE, "rank {rank} has given no sign of life for {BEATS_OF_SILENCE} s");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Receiver};

    use super::*;

    fn open(run: &Path, index: usize, count: usize) -> (Meeting, Receiver<String>) {
        let (sender, alarms) = mpsc::channel();
        let alarm = move |_: &Meeting, error: anyhow::Error| _ = sender.send(error.to_string());
        (Meeting::open(run, Rank { index, count }, alarm).unwrap(), alarms)
    }

    fn notes(run: &Path, index: usize) -> Notes {
        Notes::open(run, Rank { index, count: 2 }).unwrap()
    }

    /// Both ranks, once each has taken the other's note.
    fn met(run: &Path) -> [Notes; 2] {
        let mut both = [0, 1].map(|index| notes(run, index));
        for turn in 0..4 {
            both[turn % 2].read();
            both[turn % 2].write().unwrap();
        }
        both
    }

    #[test]
    fn the_files_of_a_killed_launch_are_not_taken_and_none_is_left() {
        let run = tempfile::tempdir().unwrap();
        let [mut leader, mut follower] = met(run.path());
        leader.own.invitation = Some(b"old".into());
        follower.own.end = Some(Err("old".into()));
        [leader, follower].into_iter().for_each(|mut notes| notes.write().unwrap());

        let (follower, _) = open(run.path(), 1, 2);
        follower.state().refresh();
        assert!(follower.state().notes.peers[0].note.is_none());
        let (leader, alarms) = open(run.path(), 0, 2);
        leader.invitation(|| Ok(b"new".into())).unwrap();
        assert_eq!(follower.invitation(|| unreachable!()).unwrap(), b"new");
        thread::scope(|scope| {
            scope.spawn(|| follower.part(Ok(())).unwrap());
            leader.part(Ok(())).unwrap();
        });
        assert!(alarms.recv().is_err() && run.path().read_dir().unwrap().next().is_none());
    }

    #[test]
    fn a_rank_is_taken_once_and_all_have_to_count_alike() {
        let run = tempfile::tempdir().unwrap();
        let ((_, alarms), _other) = (open(run.path(), 0, 2), open(run.path(), 1, 3));
        let again = Notes::open(run.path(), Rank { index: 1, count: 2 }).err().unwrap();
        assert!(again.to_string().contains("another process is rank 1"), "{again}");
        assert_eq!(alarms.recv().unwrap(), "rank 1 was started as one of 3, and this one as one of 2");
    }

    #[test]
    fn a_rank_that_is_absent_or_silent_is_given_up_unless_the_run_goes_on() {
        let run = tempfile::tempdir().unwrap();
        let after = |notes: Notes, beats: u64, progress: u64| {
            let probe: Probe = Box::new(move || Ok(progress));
            let mut state =
                State { notes, last_beat: Instant::now(), probe, progress: (0, 0), is_undisturbed: false };
            state.notes.own.beat = beats;
            state.check().map_err(|error| error.to_string())
        };
        assert_eq!(after(notes(run.path(), 0), BEATS_TO_COME - 1, 0), Ok(()));
        assert!(after(notes(run.path(), 0), BEATS_TO_COME, 0).unwrap_err().contains("rank 1 has not come"));
        for (beats, progress, lives) in
            [(BEATS_OF_SILENCE - 1, 0, true), (BEATS_OF_SILENCE, 0, false), (999, 1, true)]
        {
            let [leader, _follower] = met(run.path());
            assert_eq!(after(leader, beats, progress).is_ok(), lives);
        }
    }
}

//! `train` as one of several processes: starting them, joining them, and ending with them.

use std::env;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use facekiln::backend::{Device, DeviceChoice, Team, nccl_release};
use facekiln::ranks::{Launched, Meeting};
use facekiln::tape::{MAX_BATCHES, Rank};
use facekiln::train::{Diverged, RunFolder, Stopped};
use signal_hook::low_level;

use super::Failure;
use super::output::{hush, note, tell};

const HEADING: &str = "Several GPUs";
/// Tells a process that `--gpus` started which rank it is.
const CHILD_RANK: &str = "FACEKILN_CHILD_RANK";
/// NCCL's teardown may wait for a rank that is gone, and by then the run is saved.
const CLOSING: Duration = Duration::from_secs(10);

#[derive(Args, Clone, Copy)]
pub struct RankFlags {
    /// Trains on this many of the machine's GPUs, with a process for each
    #[arg(long, value_name = "N", help_heading = HEADING, conflicts_with = "alone")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_BATCHES as u64))]
    gpus: Option<usize>,
    /// Trains on its own, though torchrun, mpirun or srun started it as one of several
    #[arg(long, help_heading = HEADING)]
    alone: bool,
}

/// Who made this process a rank.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Nobody,
    Launcher,
    /// It was given `--gpus`, and is rank 0.
    Flag,
    /// It is one of the others.
    Parent,
}

pub struct Ranks {
    pub rank: Rank,
    origin: Origin,
    local: usize,
    /// `None` for a process that is the only one.
    meeting: Option<Meeting>,
    children: Children,
    team: OnceLock<Team>,
}

/// Those that `--gpus` started, from rank 1 on.
#[derive(Clone, Default)]
struct Children(Arc<Mutex<Vec<Child>>>);

/// Held by whichever thread ends the process.
static ENDING: Mutex<()> = Mutex::new(());

impl Ranks {
    /// From here on, a rank that fails or dies ends the others.
    pub fn start(
        RankFlags { gpus, alone }: RankFlags,
        device: DeviceChoice,
        out: &Path,
    ) -> Result<Self, Failure> {
        let launched = if alone { None } else { Launched::find().map_err(Failure::Usage)? };
        let (origin, rank, local) = identify(gpus, launched).map_err(Failure::Usage)?;
        let mut ranks =
            Self { rank, origin, local, meeting: None, children: Children::default(), team: OnceLock::new() };
        if device == DeviceChoice::Cpu && ranks.needs_nccl() {
            return Err(Failure::Usage(anyhow!("--device cpu cannot be shared out: {}", ranks.needs_gpus())));
        }
        let defaults = [
            // Registering a graph's buffers can hang where tiny collectives follow large ones, as a step's do.
            ("NCCL_GRAPH_REGISTER", "0", origin != Origin::Nobody),
            ("NCCL_SOCKET_IFNAME", "lo", origin == Origin::Flag),
        ];
        for (name, value, _) in
            defaults.into_iter().filter(|&(name, _, applies)| applies && env::var_os(name).is_none())
        {
            // SAFETY: the driver has not started, so the only other threads are idle workers, which do not read the
            // environment.
            unsafe { env::set_var(name, value) };
        }
        if origin == Origin::Flag {
            ranks.gpu_of(rank.count - 1, device)?;
        }
        if rank.count == 1 {
            return Ok(ranks);
        }
        if !rank.leads() {
            hush();
        }
        if origin == Origin::Parent {
            // The pipe closes when the parent ends, however it does.
            thread::spawn(|| {
                _ = io::stdin().read(&mut [0]);
                low_level::exit(1)
            });
        }
        let (children, folder) = (ranks.children.clone(), out.to_owned());
        let alarm = move |meeting: &Meeting, error: anyhow::Error| {
            let _ending = ENDING.lock();
            let has_begun = rank.leads() && RunFolder::is_begun(&folder);
            let advice =
                if has_begun { format!(". --resume goes on with {folder:?}") } else { String::new() };
            say_and_exit(meeting, &children, origin, format!("{error:#}{advice}"), 1)
        };
        let meeting = ranks.meeting.insert(Meeting::open(out, rank, alarm)?).clone();
        ranks.watch(Team::default());
        if let Some(Err(error)) = (origin == Origin::Flag).then(|| ranks.children.start(rank.count)) {
            say_and_exit(&meeting, &ranks.children, origin, format!("{error:#}"), 1);
        }
        Ok(ranks)
    }

    fn needs_nccl(&self) -> bool {
        self.rank.count > 1 || self.origin == Origin::Flag
    }

    fn needs_gpus(&self) -> String {
        let Rank { index, count } = self.rank;
        let mend = match self.origin {
            Origin::Launcher => format!(
                "A launcher's variables, such as RANK and WORLD_SIZE, make this rank {index} of {count}: --alone ignores them"
            ),
            _ => "On the CPU, leave --gpus out".into(),
        };
        format!("ranks need an NVIDIA GPU each. {mend}, and --accumulate takes the same steps in one process")
    }

    /// This rank's GPU. The ranks of a machine count on from the one that was `asked` for.
    pub fn device(&self, asked: DeviceChoice) -> Result<DeviceChoice> {
        if self.needs_nccl() { self.gpu_of(self.local, asked) } else { Ok(asked) }
    }

    fn gpu_of(&self, local: usize, asked: DeviceChoice) -> Result<DeviceChoice> {
        let own = local + if let DeviceChoice::Cuda(first) = asked { first } else { 0 };
        match Device::gpu_count()? {
            0 => bail!("no GPU was found, and {}", self.needs_gpus()),
            // The launcher may show each rank only its own.
            1 if self.origin == Origin::Launcher && own == local => Ok(DeviceChoice::Cuda(0)),
            count if own < count => Ok(DeviceChoice::Cuda(own)),
            count => bail!(
                "each rank needs a GPU of its own, up to cuda:{own}, and the last is cuda:{}",
                count - 1
            ),
        }
    }

    /// Connects the GPU to those of the other ranks. A launcher's only rank does so too, where it can.
    pub fn join(&self, device: &Device) -> Result<()> {
        if self.origin == Origin::Nobody || device.is_cpu() {
            return Ok(());
        }
        match self.connect(device) {
            Ok(team) => self.watch(self.team.get_or_init(|| team).clone()),
            Err(error) if !self.needs_nccl() => {
                note(format!("the only rank goes on without NCCL: {error:#}"))
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn connect(&self, device: &Device) -> Result<Team> {
        note(format!("ranks: {}, over NCCL {}", self.rank.count, nccl_release()?));
        let invitation = match &self.meeting {
            Some(meeting) => meeting.invitation(Team::invitation),
            None => Team::invitation(),
        };
        let may_share = self.local > 0 && Device::gpu_count()? == 1;
        match device.join(self.rank, &invitation?) {
            Err(error) if may_share => bail!("{error:#}. It sees one GPU, and each rank needs its own"),
            joined => joined,
        }
    }

    fn watch(&self, team: Team) {
        let children = self.children.clone();
        if let Some(meeting) = &self.meeting {
            meeting.watch_also(move || children.check().and_then(|()| team.progress()));
        }
    }

    /// While this is set, the loss of another rank does not end this one.
    pub fn set_undisturbed(&self, is_undisturbed: bool) {
        self.meeting.iter().for_each(|meeting| meeting.set_undisturbed(is_undisturbed));
    }

    /// Parts from the others. Where there are any and the run has failed, it says why and ends the process.
    pub fn end(&self, ended: &Result<(), Failure>) {
        let _ending = ENDING.lock();
        if let Some(meeting) = &self.meeting {
            let fail = |message, status| say_and_exit(meeting, &self.children, self.origin, message, status);
            let parted = match ended {
                Ok(()) => meeting.part(Ok(())),
                // All ranks come to these together, and rank 0 has the last word.
                Err(Failure::Other(error))
                    if error.is::<Stopped>() || (Diverged::explains(error) && !self.rank.leads()) =>
                {
                    meeting.part(Ok(()))
                }
                Err(Failure::Other(error)) => fail(format!("{error:#}"), 1),
                Err(Failure::Usage(error)) => fail(format!("{error:#}"), 2),
            };
            if let Err(error) = parted {
                say_and_exit(meeting, &self.children, self.origin, format!("{error:#}"), 1);
            }
        }
        if let Some(team) = self.team.get().filter(|_| ended.is_ok()).cloned() {
            let (sender, closed) = mpsc::channel();
            thread::spawn(move || sender.send(team.close()));
            if let Ok(Err(error)) = closed.recv_timeout(CLOSING) {
                note(format!("warning: {error:#}"));
            }
        }
        self.children.end(if ended.is_ok() { CLOSING } else { Duration::ZERO });
    }
}

fn identify(gpus: Option<usize>, launched: Option<Launched>) -> Result<(Origin, Rank, usize)> {
    Ok(match (gpus, launched, env::var(CHILD_RANK)) {
        (Some(_), Some(Launched { by, rank: Rank { count: count @ 2.., .. }, .. }), _) => {
            bail!("{by} has started {count} ranks, and --gpus would start more: leave one of the two out")
        }
        (Some(count), _, Ok(index)) => {
            let index = index.parse().ok().filter(|index| (1..count).contains(index));
            let index = index.with_context(|| format!("{CHILD_RANK} is for --gpus to set"))?;
            (Origin::Parent, Rank { index, count }, index)
        }
        (Some(count), ..) => (Origin::Flag, Rank { index: 0, count }, 0),
        (None, Some(Launched { rank, local, .. }), _) => (Origin::Launcher, rank, local),
        (None, None, _) => (Origin::Nobody, Rank::ONLY, 0),
    })
}

/// It runs no exit handlers: CUDA's would wait for a collective that never ends.
fn say_and_exit(meeting: &Meeting, children: &Children, origin: Origin, message: String, status: i32) -> ! {
    // A child shares its parent's terminal, where rank 0 says it.
    if origin != Origin::Parent {
        tell(format!("error: {message}"));
    }
    _ = meeting.part(Err(message));
    children.end(Duration::ZERO);
    low_level::exit(status)
}

impl Children {
    fn lock(&self) -> MutexGuard<'_, Vec<Child>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&self, ranks: usize) -> Result<()> {
        for rank in 1..ranks {
            let mut command = Command::new(env::current_exe()?);
            command.args(env::args_os().skip(1)).env(CHILD_RANK, rank.to_string()).stdin(Stdio::piped());
            self.lock().push(command.spawn().with_context(|| format!("cannot start rank {rank}"))?);
        }
        Ok(())
    }

    /// Finds one that died too early to leave a note.
    fn check(&self) -> Result<()> {
        for (child, rank) in self.lock().iter_mut().zip(1..) {
            if let Some(status) = child.try_wait()?.filter(|status| !status.success()) {
                bail!("rank {rank} has died ({status})");
            }
        }
        Ok(())
    }

    /// Gives them so long to end by themselves. Their GPUs are free once it returns.
    fn end(&self, grace: Duration) {
        let deadline = Instant::now() + grace;
        for mut child in self.lock().drain(..) {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(10));
            }
            _ = child.kill();
            _ = child.wait();
        }
    }
}

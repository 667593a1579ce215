//! A process's rank, from the variables that its launcher sets.

use std::env;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};

use crate::tape::{MAX_BATCHES, Rank};

const SRUN: &str = "srun";

/// Each launcher's variables for the rank, the number of ranks, and the rank on its own machine. One that may
/// run inside another comes before it.
const LAUNCHERS: [(&str, [&str; 3]); 4] = [
    ("torchrun", ["RANK", "WORLD_SIZE", "LOCAL_RANK"]),
    ("mpirun", ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"]),
    ("mpirun", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"]),
    // The script of an sbatch job has the other two, and SLURM_NTASKS, though it runs only once.
    (SRUN, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launched {
    pub by: &'static str,
    pub rank: Rank,
    /// Among the ranks on its machine.
    pub local: usize,
}

impl Launched {
    /// `None` for a process that no launcher started as a rank.
    pub fn find() -> Result<Option<Self>> {
        Self::among(|name| env::var(name).ok(), io::stdin().is_terminal())
    }

    fn among(variable: impl Fn(&str) -> Option<String>, is_typed: bool) -> Result<Option<Self>> {
        let is_set = |name: &&str| variable(name).is_some_and(|value| !value.is_empty());
        let Some((by, names)) = LAUNCHERS.into_iter().find(|(_, names)| names.iter().all(is_set)) else {
            return Ok(None);
        };
        let [index, count, local] = names.map(|name| {
            let value = variable(name).unwrap_or_default();
            value
                .trim()
                .parse::<usize>()
                .ok()
                .with_context(|| format!("{name} is {value:?}, not a whole number"))
        });
        let (index, count, local) = (index?, count?, local?);
        ensure!(index < count, "{} is {index}, which is not below {}, {count}", names[0], names[1]);
        ensure!(local <= index, "{} is {local}, which is above {}, {index}", names[2], names[0]);
        ensure!(count <= MAX_BATCHES, "{} is {count}, past the limit of {MAX_BATCHES} ranks", names[1]);
        // srun starts any program on a cluster, and with --pty a shell in which only one task has a user.
        let is_plain = by == SRUN && (count == 1 || (is_typed && is_set(&"SLURM_PTY_PORT")));
        Ok((!is_plain).then_some(Self { by, rank: Rank { index, count }, local }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SBATCH: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0";
    const STEP: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1";

    fn find(variables: &str, is_typed: bool) -> Result<Option<(&'static str, [usize; 3])>> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        let found = Launched::among(|name| pairs().find(|it| it.0 == name).map(|it| it.1.into()), is_typed)?;
        Ok(found.map(|Launched { by, rank, local }| (by, [rank.index, rank.count, local])))
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        for (variables, expected) in [
            ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", ("torchrun", [3, 4, 1])),
            ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", ("torchrun", [0, 1, 0])),
            (
                "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0",
                ("mpirun", [2, 3, 0]),
            ),
            ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1", ("mpirun", [1, 2, 1])),
            ("PMI_RANK=5 PMI_SIZE=8", ("srun", [5, 8, 1])),
            ("RANK=0 WORLD_SIZE=8 SLURM_PTY_PORT=4000", ("srun", [5, 8, 1])),
        ] {
            assert_eq!(find(&format!("{variables} {STEP}"), false).unwrap(), Some(expected), "{variables}");
        }
    }

    #[test]
    fn a_plain_command_on_a_cluster_is_no_rank() {
        for variables in [
            SBATCH,
            &format!("{SBATCH} SLURM_ARRAY_TASK_ID=3 SLURM_ARRAY_TASK_COUNT=10"),
            &format!("{SBATCH} SLURM_STEP_NUM_TASKS=1"),
            &format!("{SBATCH} SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=4000"),
            "RANK= WORLD_SIZE= LOCAL_RANK=",
        ] {
            assert_eq!(find(variables, true).unwrap(), None, "{variables}");
        }
    }

    #[test]
    fn a_faulty_variable_is_named() {
        for (variables, cause) in [
            ("RANK=-1 WORLD_SIZE=2 LOCAL_RANK=0", "RANK is \"-1\""),
            ("RANK=2 WORLD_SIZE=2 LOCAL_RANK=0", "not below WORLD_SIZE"),
            ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=1", "LOCAL_RANK is 1"),
            ("RANK=0 WORLD_SIZE=99999 LOCAL_RANK=0", "past the limit"),
        ] {
            let error = find(variables, false).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}

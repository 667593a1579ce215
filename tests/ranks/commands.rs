//! `facekiln train` on several simulated GPUs.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::common::{Finished, Workspace};
use crate::{gap, on_cards};

/// The smallest of the built-in models.
const TRAIN: &str = "train faces --json --out run --model lightcnn9 --input 16x16x1 --optimizer sgd --batch-size 2 --kernels mma";
const TORCHRUN: [&str; 3] = ["RANK", "LOCAL_RANK", "WORLD_SIZE"];
const OPEN_MPI: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"];
const MPICH: [&str; 3] = ["PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"];
const SRUN: [&str; 3] = ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"];

fn workspace() -> Workspace {
    Workspace::with_faces(&[3, 3, 5])
}

fn command(workspace: &Workspace, line: &str) -> Command {
    let mut command = workspace.command(line);
    on_cards(&mut command, workspace, 2);
    command
}

fn run(workspace: &Workspace, line: &str) -> Finished {
    Finished::from(&mut command(workspace, line))
}

/// Two ranks, as a launcher with these variables starts them.
fn launched(workspace: &Workspace, [rank, local, count]: [&str; 3], flags: [&str; 2]) -> [Command; 2] {
    [0, 1].map(|index| {
        let mut command = command(workspace, &format!("{TRAIN} {}", flags[index]));
        command.env(rank, index.to_string()).env(local, index.to_string()).env(count, "2");
        command
    })
}

fn finish(commands: [Command; 2]) -> [Finished; 2] {
    thread::scope(|scope| {
        commands.map(|mut it| scope.spawn(move || Finished::from(&mut it))).map(|it| it.join().unwrap())
    })
}

/// Ends its process, whatever becomes of the test.
struct Running(Child);

impl Running {
    fn start(workspace: &Workspace, mut command: Command, log: &str) -> Self {
        Self(
            command
                .stdout(Stdio::piped())
                .stderr(File::create(workspace.path(log)).unwrap())
                .spawn()
                .unwrap(),
        )
    }

    fn wait_for(&mut self, workspace: &Workspace, file: &str) {
        while !workspace.path(file).exists() {
            assert_eq!(self.0.try_wait().unwrap(), None, "{}", text(workspace, "log"));
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Its output ends only once every process that shares it has.
    fn wait_for_all(&mut self) -> std::process::ExitStatus {
        std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        self.0.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn text(workspace: &Workspace, file: &str) -> String {
    String::from_utf8_lossy(&workspace.read(file)).into()
}

simulated! {
    fn two_ranks_give_the_weights_of_one_with_twice_the_batch() {
        let workspace = workspace();
        let train = "train faces --json --model lmrn --input 16x16x1 --loss softmax --optimizer sgd --lr 0.01 \
                     --dropout 0.5 --augment noise,crop,mirror --holdout 0";
        workspace.run(&format!("{train} --out start --steps 0 --device cpu")).json();
        let train = format!("{train} --steps 2 --kernels mma");
        let shared = run(&workspace, &format!("{train} --out two --gpus 2 --batch-size 2"));
        shared.assert_ends(0, &["ranks: 2, over NCCL", "2 steps of 2 × 2 images"]);
        let alone = run(&workspace, &format!("{train} --out one --batch-size 4"));
        assert!(!alone.stderr.contains("NCCL") && !workspace.path("two/.ranks").exists());
        let [shared, alone] = [shared, alone].map(|it| it.json()["loss"].as_f64().unwrap());
        let gap = gap(&workspace, ["two", "one", "start"]);
        println!("gap {gap:e}, losses {shared} {alone}");
        assert!(gap < 1e-4 && (shared / alone - 1.0).abs() < 1e-5, "{gap} {shared} {alone}");
    }

    fn a_killed_rank_stops_the_other_and_the_run_resumes_on_one_gpu_or_the_cpu() {
        let (workspace, flags) = (workspace(), "--steps 3 --checkpoint-every 1 --precision f32 --kernels plain --stream");
        let [leader, mut follower] = launched(&workspace, SRUN, [flags; 2]);
        // So the run cannot finish before the kill.
        follower.env("FACEKILN_SIM_HANG", "score");
        let [mut leader, mut follower] =
            [(leader, "log"), (follower, "other log")].map(|(it, log)| Running::start(&workspace, it, log));
        leader.wait_for(&workspace, "run/checkpoint.safetensors");
        follower.0.kill().unwrap();
        assert_eq!(leader.wait_for_all().code(), Some(1));
        let log = text(&workspace, "log");
        assert!(log.contains("error: rank 1 has died. --resume goes on"), "{log}");

        fs::create_dir(workspace.path("copy")).unwrap();
        for name in ["config.toml", "checkpoint.safetensors", "metrics.jsonl"] {
            workspace.write(&format!("copy/{name}"), workspace.read(&format!("run/{name}")));
        }
        let cpu = "train faces --device cpu --json --config run/config.toml --out";
        workspace.run(&format!("{cpu} start --steps 0")).json();
        workspace.run(&format!("{cpu} unbroken")).json();
        for (run, flags) in [("run", "--gpus 1 --accumulate 2"), ("copy", "--device cpu")] {
            self::run(&workspace, &format!("train --out {run} --resume {flags}")).assert_ends(0, &["resuming after step"]);
            let gap = gap(&workspace, [run, "unbroken", "start"]);
            assert!(gap < 1e-3 && workspace.metrics(run, "step").len() == 3, "{run}: {gap}");
        }
    }

    fn a_run_of_one_process_resumes_on_two_ranks_and_a_signal_stops_both() {
        let workspace = workspace();
        let flags = "--steps 9 --accumulate 2 --checkpoint-every 1 --device cpu";
        workspace.run(&format!("{} {flags}", TRAIN.replace("--kernels mma", ""))).json();
        fs::remove_file(workspace.path("run/model.safetensors")).unwrap();
        let checkpoint = workspace.read("run/checkpoint.safetensors");
        let resume = "train --out run --resume --gpus 2 --kernels mma";
        run(&workspace, resume).assert_ends(0, &["resuming after step 8"]);
        run(&workspace, resume).assert_ends(0, &["has already finished"]);
        assert!(workspace.read("run/checkpoint.safetensors") == checkpoint);

        let line = format!("{TRAIN} --gpus 2 --steps 1000 --out long");
        let mut running = Running::start(&workspace, command(&workspace, &line), "log");
        running.wait_for(&workspace, "long/config.toml");
        assert!(Command::new("sh").args(["-c", &format!("kill {}", running.0.id())]).status().unwrap().success());
        assert_eq!(running.wait_for_all().signal(), Some(15), "{}", text(&workspace, "log"));
        assert!(workspace.path("long/checkpoint.safetensors").exists() && !workspace.path("long/.ranks").exists());
    }

    fn a_parent_that_is_killed_leaves_no_rank_behind() {
        let workspace = workspace();
        let mut command = command(&workspace, &format!("{TRAIN} --gpus 2"));
        command.env("FACEKILN_SIM_HANG", "gather");
        let mut running = Running::start(&workspace, command, "log");
        running.wait_for(&workspace, "run/config.toml");
        running.0.kill().unwrap();
        assert_eq!(running.wait_for_all().signal(), Some(9));
    }

    fn an_error_of_nccl_ends_a_run_that_is_stuck() {
        let workspace = workspace();
        let mut command = command(&workspace, &format!("{TRAIN} --gpus 2"));
        command.env("FACEKILN_SIM_HANG", "gather").env("FACEKILN_SIM_NCCL_ERROR", "1");
        Finished::from(&mut command).assert_ends(1, &["NCCL failed with remote error"]);
    }

    fn ranks_that_differ_or_fail_to_start_end_each_other() {
        let workspace = workspace();
        for (launcher, other, status, cause) in [
            (TORCHRUN, "--lr 0.5", 1, "its settings are not rank 0's: --lr was 0.001 and is now 0.5"),
            (OPEN_MPI, "--stream", 1, "its data is not rank 0's"),
            (MPICH, "--device cuda:5", 1, "up to cuda:6, and the last is cuda:1"),
            (SRUN, "--config absent.toml", 2, "absent.toml"),
        ] {
            let [leader, follower] = finish(launched(&workspace, launcher, ["", other]));
            leader.assert_ends(1, &["error: rank 1 failed: ", cause]);
            follower.assert_ends(status, &[cause]);
            assert!(fs::read_dir(workspace.path("run")).unwrap().next().is_none(), "{cause}");
        }
    }

    fn each_rank_may_see_only_its_own_gpu_and_one_prints() {
        let workspace = workspace();
        let seeing = |cards: [&str; 2]| {
            let mut commands = launched(&workspace, SRUN, ["--steps 0"; 2]);
            commands.iter_mut().zip(cards).for_each(|(it, card)| _ = it.env("CUDA_VISIBLE_DEVICES", card));
            finish(commands)
        };
        seeing(["1", "1"])[1].assert_ends(1, &["Duplicate GPU", "each rank needs its own"]);
        let [leader, follower] = seeing(["0", "1"]);
        assert_eq!(leader.json()["batches"], 2);
        assert_eq!((follower.status, &*follower.stdout, &*follower.stderr), (Some(0), "", ""));
    }

    fn nccl_is_found_where_pip_puts_it_and_a_missing_or_old_one_is_named() {
        let workspace = workspace();
        let simulator = concat!(env!("CARGO_MANIFEST_DIR"), "/target/simulator/libcuda.so");
        let link = |name: &str| {
            fs::create_dir_all(workspace.path(name).with_file_name("")).unwrap();
            std::os::unix::fs::symlink(simulator, workspace.path(name)).unwrap();
        };
        link("driver/libcuda.so");
        let line = format!("{TRAIN} --steps 0 --holdout 0 --gpus 1");
        let attempt = |version: &str| {
            let mut command = command(&workspace, &line);
            command.env("LD_LIBRARY_PATH", workspace.path("driver")).env("PATH", workspace.path("venv/bin"));
            Finished::from(command.env("FACEKILN_SIM_NCCL_VERSION", version))
        };
        if facekiln::backend::nccl_release().is_ok() {
            // The system's own comes first, and cannot work with the simulator.
            return attempt("22200").assert_ends(1, &["NCCL"]);
        }
        attempt("22200").assert_ends(1, &["NCCL (libnccl.so.2) was not found", "LD_LIBRARY_PATH"]);
        link("venv/lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2");
        attempt("21005").assert_ends(1, &["older than NCCL 2.14", "site-packages"]);
        attempt("22200").assert_ends(0, &["ranks: 1, over NCCL 2.22.0"]);
        run(&workspace, &format!("{TRAIN} --gpus 3 --out other")).assert_ends(1, &["up to cuda:2"]);
    }
}

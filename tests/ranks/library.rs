//! A tiny network with batch norm, dropout, noise and centres, on ranks that each save their own state.

use std::ops::Range;
use std::path::Path;
use std::{env, fs, thread};

use facekiln::backend::{Device, DeviceChoice, NonFinite, Session, Team};
use facekiln::models::{Architecture, Model};
use facekiln::ranks::{Launched, Meeting};
use facekiln::tape::instruction::Instruction;
use facekiln::tape::{ImageSet, Phase, Plan, Sample, Shape, Share, Tape, Target};
use facekiln::tape::{Job, Layer, Loss, Objective, Optimizer, OptimizerKind, Placement, Precision, Rank};
use facekiln::train::{Checkpoint, Length, RunIdentity};

use crate::common::tiny::Tiny;
use crate::common::{Finished, Workspace};
use crate::on_cards;

const STEPS: usize = 5;

fn tiny(batches: usize) -> Tiny {
    let mut tiny = Tiny::new();
    tiny.recipe.optimizer.clip = Some(1.0);
    (tiny.recipe.batches, tiny.recipe.length) = (batches, Length::Steps(STEPS));
    tiny.recipe.precision = Some(Precision::F32);
    tiny
}

fn job(share: Share) -> Job {
    Job {
        batch: 1,
        precision: Precision::F32,
        objective: Objective::Loss(Loss::CENTER),
        optimizer: Optimizer::new(OptimizerKind::Sgd),
        images: None,
        seed: 0,
        placement: Placement::Arena,
        share,
    }
}

/// Runs `part` as each rank, in the folder `run`.
fn launch(workspace: &Workspace, part: &str, ranks: usize, variables: &[(&str, &str)]) {
    let run = |rank: usize| {
        let mut command = workspace.own_test(&format!("library::{part}"), "");
        command.envs(
            [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", ranks)].map(|(k, v)| (k, v.to_string())),
        );
        Finished::from(on_cards(&mut command, workspace, ranks).envs(variables.iter().copied()))
            .assert_test_passed();
    };
    thread::scope(|scope| (0..ranks).for_each(|rank| _ = scope.spawn(move || run(rank))));
}

fn as_a_rank(work: impl FnOnce(&Device, Rank)) {
    let Launched { rank, local, .. } = Launched::find().unwrap().expect("another test launches this one");
    let alarm = |_: &Meeting, error: anyhow::Error| {
        eprintln!("{error:#}");
        std::process::exit(1)
    };
    let meeting = Meeting::open(Path::new("run"), rank, alarm).unwrap();
    let device = Device::open(DeviceChoice::Cuda(local)).unwrap();
    let team = device.join(rank, &meeting.invitation(Team::invitation).unwrap()).unwrap();
    work(&device, rank);
    meeting.part(Ok(())).and_then(|()| team.close()).unwrap();
}

#[test]
#[ignore = "a part of another test"]
fn train_and_save() {
    as_a_rank(|device, rank| {
        let tiny = tiny(env::var("BATCHES").unwrap().parse().unwrap());
        let mut trainer = tiny.trainer(device, None);
        trainer.run_to(STEPS - 1, |_| Ok(())).unwrap();
        let checkpoint = Checkpoint { run: RunIdentity::default(), state: trainer.state().unwrap() };
        let name = format!("{}-of-{}", rank.index, rank.count);
        fs::write(format!("{name}.state"), checkpoint.to_bytes().unwrap()).unwrap();
        fs::write(format!("{name}.outcome"), format!("{:?}", trainer.run(|_| Ok(())).unwrap())).unwrap();
    });
}

/// Only the last rank's loss is not finite, and every gradient is.
#[test]
#[ignore = "a part of another test"]
fn fail_on_one_rank() {
    as_a_rank(|device, rank| {
        let (mut tape, shape) = (Tape::new(), Shape::new(1, 1, 2));
        let (input, logits) = (tape.variable(shape), tape.variable(shape));
        let embedding = tape.linear(input, Layer::new("layer", 2));
        let network = tape.finish(embedding, logits).unwrap();
        let job = job(device.team().share(rank.count));
        let start = network.starting_weights(0);
        let mut session = Session::new(device, &network, &job, &start, &[]).unwrap();
        session.set_variable(input, &[1.0, 2.0]).unwrap();
        session.set_variable(logits, &[if rank.leads() { 0.0 } else { f32::NAN }; 2]).unwrap();
        let error = session.train(&[Sample::default(); 2], &[0.1; 2]).unwrap_err();
        assert_eq!(error.downcast_ref(), Some(&NonFinite { step: 1 }));
        assert_eq!(session.weights().unwrap(), start);
    });
}

#[test]
#[ignore = "a part of another test"]
fn trade_and_then_differ() {
    as_a_rank(|device, rank| {
        let team = device.team();
        // More than one piece from rank 0, and nothing from rank 1.
        let long: Vec<u32> = (0..3 << 20).collect();
        assert!(team.concatenate(if rank.leads() { long.clone() } else { Vec::new() }).unwrap() == long);
        assert_eq!(team.broadcast(|| Ok(vec![7; 3])).unwrap(), [7; 3]);
        assert!(team.any(!rank.leads()).unwrap() && !team.any(false).unwrap());
        assert!(team.gather(&vec![0_u8; 1 + rank.index]).is_err());
    });
}

#[track_caller]
fn assert_close(found: &[u8], expected: &[u8]) {
    let [found, expected] =
        [found, expected].map(|it| Checkpoint::from_bytes(it).unwrap().state.session.tensors.0);
    assert!(found.keys().eq(expected.keys()) && expected["centres"].values.iter().any(|&it| it != 0.0));
    for ((name, found), expected) in found.iter().zip(expected.values()) {
        let largest = expected.values.iter().fold(0.0_f32, |most, it| most.max(it.abs()));
        let is_close = |(found, expected): (&f32, &f32)| (found - expected).abs() <= 1e-3 * largest + 1e-7;
        assert!(found.values.iter().zip(&expected.values).all(is_close), "{name}: {found:?} {expected:?}");
    }
}

/// `--nocapture` shows the buckets.
#[test]
fn each_gradient_of_each_model_is_in_one_bucket_that_follows_its_last_use() {
    for (model, loss) in
        Model::ALL.into_iter().flat_map(|model| [(model, Loss::JOINT), (model, Loss::TRIPLET)])
    {
        let architecture = Architecture::new(model);
        let job = Job {
            objective: Objective::Loss(loss),
            images: Some(ImageSet::new(1, architecture.stored())),
            ..job(Share { batches: 2, rank: Some(Rank { index: 0, count: 2 }) })
        };
        let plan = Plan::new(&architecture.network(79_077, 0.0).unwrap(), &job, Target::Gpu).unwrap();
        let (mut unsent, mut buckets) = (Vec::new(), Vec::<Range<usize>>::new());
        for instruction in &plan.instructions()[plan.span(Phase::Pass)] {
            for part in instruction.buffers().into_iter().filter_map(|it| it.range_in(plan.gradients)) {
                assert!(
                    buckets.iter().all(|sent| sent.end <= part.start || part.end <= sent.start),
                    "{model}"
                );
                if matches!(instruction, Instruction::Exchange(_)) {
                    unsent.retain(|it: &Range<usize>| it.start < part.start || part.end < it.end);
                    buckets.push(part);
                } else {
                    unsent.push(part);
                }
            }
        }
        assert!(unsent.is_empty() && buckets.len() > 2, "{model}");
        let bytes: Vec<usize> = buckets.iter().map(|it| 4 * it.len()).collect();
        println!(
            "{model}, classifier {}: {bytes:?}, statistics {}",
            loss.uses_logits(),
            plan.statistics.bytes()
        );
    }
}

simulated! {
    fn two_ranks_keep_the_same_centres_and_give_the_bits_of_one_that_accumulates() {
        let workspace = Workspace::new();
        launch(&workspace, "train_and_save", 1, &[("BATCHES", "2")]);
        for pace in ["early", "late"] {
            launch(&workspace, "train_and_save", 2, &[("BATCHES", "2"), ("FACEKILN_SIM_BRANCHES", pace)]);
            for (rank, file) in [0, 1].into_iter().flat_map(|rank| [(rank, "state"), (rank, "outcome")]) {
                let [own, alone] = [format!("{rank}-of-2.{file}"), format!("0-of-1.{file}")];
                assert!(workspace.read(&own) == workspace.read(&alone), "{pace}: {own}");
            }
        }
    }

    fn ranks_with_little_or_nothing_to_do_follow_the_cpu() {
        for (batches, ranks) in [(3, 2), (4, 3), (1, 2)] {
            let workspace = Workspace::new();
            launch(&workspace, "train_and_save", ranks, &[("BATCHES", &batches.to_string())]);
            let state = |rank: usize| workspace.read(&format!("{rank}-of-{ranks}.state"));
            assert!(state(0) == state(ranks - 1));
            assert_close(&state(0), &tiny(batches).run(&Device::CPU, None, STEPS - 1).checkpoints[0]);
        }
    }

    fn messages_of_any_length_cross_and_the_stand_in_refuses_calls_that_differ() {
        launch(&Workspace::new(), "trade_and_then_differ", 2, &[]);
    }

    fn a_loss_that_is_not_finite_on_one_rank_blocks_the_update_on_all() {
        launch(&Workspace::new(), "fail_on_one_rank", 2, &[]);
    }
}

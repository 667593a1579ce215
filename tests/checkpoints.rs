//! Saving a run and going on with it, through the library.

mod common;

use std::fs;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use common::tiny::Tiny;
use common::{Finished, Workspace, simulate};
use facekiln::backend::{Device, DeviceChoice, NonFinite};
use facekiln::tape::{Loss, Optimizer, OptimizerKind, Precision, RateMemory};
use facekiln::train::{Checkpoint, Event, Length, Occasion, RunFolder, Saving, Stopped};
use safetensors::SafeTensors;

const CPU: &Device = &Device::CPU;

/// With every kind of state that an optimizer has.
fn with_all_state() -> Tiny {
    let mut tiny = Tiny::new();
    tiny.recipe.optimizer.rate_memory = RateMemory::PerWeight;
    tiny
}

/// Later checkpoints hold the optimizer, the centres and the statistics, so their bytes show all of those.
fn assert_resumes_to_the_bit(tiny: &Tiny, device: &Device, breaks: &[usize]) {
    let unbroken = tiny.run(device, None, 1);
    assert_eq!(tiny.run(device, None, 0).outcome, unbroken.outcome);
    for &step in breaks {
        let resumed = tiny.run(device, Some(&unbroken.checkpoints[step - 1]), 1);
        assert_eq!(resumed.steps, unbroken.steps[step..]);
        assert!(resumed.epochs.iter().eq(unbroken.epochs.iter().filter(|epoch| epoch.steps > step)));
        assert!(
            resumed.checkpoints == unbroken.checkpoints[step..],
            "after step {step} of {:?}",
            tiny.recipe
        );
        assert_eq!(resumed.outcome, unbroken.outcome);
    }
}

/// Loads a checkpoint and saves it again, which has to give the same bytes.
fn assert_loads_whole(tiny: &Tiny, device: &Device, bytes: &[u8]) {
    let state = tiny.trainer(device, Some(bytes)).state().unwrap();
    assert_eq!(
        Checkpoint { state, ..Checkpoint::from_bytes(bytes).unwrap() },
        Checkpoint::from_bytes(bytes).unwrap()
    );
}

#[test]
fn twenty_steps_give_the_same_bits_wherever_they_are_broken() {
    let breaks: Vec<usize> = (1..20).collect();
    assert_resumes_to_the_bit(&with_all_state(), CPU, &breaks);
    for (loss, optimizer, batch) in [
        (Loss::JOINT, OptimizerKind::ImprovedAdam, 4),
        (Loss::CENTER, OptimizerKind::Adam, 5),
        (Loss::SOFTMAX, OptimizerKind::Sgd, 4),
        (Loss::TRIPLET, OptimizerKind::ImprovedAdam, 3),
    ] {
        let mut tiny = Tiny::new();
        (tiny.recipe.loss, tiny.recipe.batch) = (loss, batch);
        tiny.recipe.optimizer = Optimizer { weight_decay: 1e-3, ..Optimizer::new(optimizer) };
        assert_resumes_to_the_bit(&tiny, CPU, &breaks);
    }
}

#[test]
#[ignore = "the next test runs it, on the simulator"]
fn on_a_gpu() {
    let gpu = &Device::open(DeviceChoice::Cuda(0)).unwrap();
    for (mut tiny, precision, tolerance) in
        [(with_all_state(), Precision::F32, 1e-4), (Tiny::new(), Precision::Bf16, 0.05)]
    {
        tiny.recipe.length = Length::Steps(11);
        let on_cpu = tiny.run(CPU, None, 7);
        tiny.recipe.precision = Some(precision);
        assert_resumes_to_the_bit(&tiny, gpu, &[7]);
        assert_loads_whole(&tiny, gpu, &on_cpu.checkpoints[0]);
        let on_gpu = tiny.run(gpu, Some(&on_cpu.checkpoints[0]), 1);
        tiny.recipe.precision = None;
        assert_loads_whole(&tiny, CPU, &on_gpu.checkpoints[0]);
        let back = tiny.run(CPU, Some(&on_gpu.checkpoints[0]), 0);
        for step in on_gpu.steps.iter().chain(&back.steps) {
            let expected = on_cpu.steps[step.step - 1].terms.total;
            assert!(
                (step.terms.total / expected - 1.0).abs() < tolerance,
                "{precision}: {step:?}, not {expected}"
            );
        }
    }
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn a_gpu_resumes_to_the_bit_and_trades_checkpoints_with_the_cpu() {
    let workspace = Workspace::new();
    Finished::from(simulate(&mut workspace.own_test("on_a_gpu", ""), 90)).assert_test_passed();
}

#[test]
fn a_checkpoint_holds_parameters_as_pytorch_does() {
    let mut tiny = Tiny::new();
    (tiny.recipe.optimizer, tiny.recipe.rate) = (Optimizer::new(OptimizerKind::Sgd), 0.5);
    let bytes = tiny.run(CPU, None, 1).checkpoints.remove(0);
    let file = SafeTensors::deserialize(&bytes).unwrap();
    for (parameter, start) in tiny.network.parameters().iter().zip(tiny.network.starting_weights(0)) {
        let Ok(momentum) = file.tensor(&format!("first.{}", parameter.name)) else {
            assert!(parameter.name.contains("running"), "{}", parameter.name);
            continue;
        };
        let weights = file.tensor(&format!("weights.{}", parameter.name)).unwrap();
        assert_eq!([weights.shape(), momentum.shape()], [&parameter.dimensions[..]; 2]);
        let [weights, momentum] =
            [weights, momentum].map(|it| bytemuck::pod_collect_to_vec::<_, f32>(it.data()));
        let expected = start.iter().zip(momentum).map(|(start, momentum)| start - 0.5 * momentum);
        assert!(expected.eq(weights), "{}", parameter.name);
    }
}

#[test]
fn a_checkpoint_of_version_1_opens_whole_and_goes_on() {
    let (tiny, bytes) = (with_all_state(), include_bytes!("fixtures/checkpoint-version-1.safetensors"));
    assert_loads_whole(&tiny, CPU, bytes);
    // The file is of step 7 of this same run, so only rounding may part the two.
    let (resumed, unbroken) = (tiny.run(CPU, Some(bytes), 0), tiny.run(CPU, None, 0));
    assert_eq!(resumed.steps.len(), 13);
    for (found, expected) in resumed.epochs.iter().zip(&unbroken.epochs) {
        assert!((found.loss / expected.loss - 1.0).abs() < 1e-4, "{found:?}, not {expected:?}");
    }
    let run = Checkpoint::from_bytes(bytes).unwrap().run;
    assert_eq!(run.read_settings().unwrap().recipe.optimizer, tiny.recipe.optimizer);
}

#[test]
fn every_flipped_byte_and_every_cut_is_found() {
    let mut bytes = Tiny::new().run(CPU, None, 7).checkpoints.remove(0);
    let is_named = |bytes: &[u8]| Checkpoint::from_bytes(bytes).unwrap_err().to_string().contains("damaged");
    for index in 0..bytes.len() {
        bytes[index] ^= 1 << (index % 8);
        assert!(is_named(&bytes), "{index}");
        bytes[index] ^= 1 << (index % 8);
        assert!(is_named(&bytes[..index]), "{index}");
    }
}

#[test]
fn the_checkpoint_before_a_damaged_one_takes_its_place_but_not_that_of_a_later_version() {
    let (workspace, saved) = (Workspace::new(), Tiny::new().run(CPU, None, 6).checkpoints);
    let [latest, previous] = ["run/checkpoint.safetensors", "run/checkpoint-previous.safetensors"];
    let folder = RunFolder::claim(&workspace.path("run"), "", |_| {}).unwrap();
    let save = |index: usize| folder.save(&Checkpoint::from_bytes(&saved[index]).unwrap()).unwrap();
    let step = || {
        folder.checkpoint().map(|found| found.map(|it| it.state.session.step)).map_err(|it| format!("{it:#}"))
    };
    assert_eq!(step(), Ok(None));
    [0, 1].into_iter().for_each(save);
    assert_eq!(step(), Ok(Some(12)));

    let mut later = saved[1].clone();
    let version = br#""format_version":"1"#;
    let at = later.windows(version.len()).position(|window| window == version).unwrap();
    later[at + version.len() - 1] = b'2';
    workspace.write(latest, common::tiny::sealed(later));
    assert!(step().unwrap_err().contains("its format version is \"2\", which needs a later facekiln"));

    workspace.write(latest, &saved[1][..100]);
    assert_eq!(step(), Ok(Some(6)));
    save(2);
    assert!([workspace.read(previous), workspace.read(latest)] == [&saved[0][..], &saved[2]]);

    // As a kill between the two renames leaves it.
    fs::remove_file(workspace.path(latest)).unwrap();
    assert_eq!(step(), Ok(Some(6)));
    workspace.write(previous, "");
    assert!(step().unwrap_err().contains("checkpoint-previous.safetensors\": it is damaged"));
}

#[test]
fn a_state_of_another_job_is_refused() {
    let saved = Checkpoint::from_bytes(&Tiny::new().run(CPU, None, 7).checkpoints[0]).unwrap().state;
    let refusal = |change: fn(&mut Tiny)| {
        let mut other = Tiny::new();
        change(&mut other);
        other.trainer(CPU, None).restore(saved.clone()).unwrap_err().to_string()
    };
    assert!(refusal(|it| *it = with_all_state()).contains("no tensor \"rate_memory.stem.weight\""));
    assert!(refusal(|it| it.recipe.loss = Loss::SOFTMAX).contains("no use for its tensor \"centres\""));
    assert!(refusal(|it| it.recipe.length = Length::Steps(7)).contains("has taken 7 steps"));
}

#[test]
fn the_timer_the_step_count_and_a_stop_each_save() {
    let (tiny, stop, mut occasions) = (Tiny::new(), AtomicBool::new(false), Vec::new());
    let saving = Saving { every: NonZeroUsize::new(2), period: Duration::ZERO, stop: &stop };
    let report = |event: Event| {
        stop.fetch_or(matches!(event, Event::Epoch(_)), Ordering::Relaxed);
        Ok(())
    };
    let error = tiny.trainer(CPU, None).run_saving(saving, report, |state, occasion| {
        occasions.push((state.session.step, occasion));
        Ok(())
    });
    assert_eq!(error.unwrap_err().downcast::<Stopped>().unwrap().step, 9);
    assert_eq!(occasions[..2], [(1, Occasion::Timer), (2, Occasion::Steps)]);
    assert!(occasions.ends_with(&[(8, Occasion::Steps), (9, Occasion::Stop)]), "{occasions:?}");
}

#[test]
fn weights_that_have_overflowed_are_never_saved() {
    let mut tiny = Tiny::new();
    tiny.recipe.optimizer = Optimizer { weight_decay: 1e30, ..Optimizer::new(OptimizerKind::Sgd) };
    tiny.recipe.rate = 1e30;
    let saving = Saving { every: NonZeroUsize::new(1), period: Duration::MAX, stop: &AtomicBool::new(false) };
    let error = tiny.trainer(CPU, None).run_saving(saving, |_| Ok(()), |_, _| panic!("it was saved"));
    assert_eq!(error.unwrap_err().downcast::<NonFinite>().unwrap().step, 1);
}

#[test]
fn a_short_run_keeps_no_share_of_the_starting_statistics_unless_they_were_given() {
    // With no update and black images, every batch has the same statistics.
    let mut tiny = Tiny::new();
    tiny.data.pixels.fill(0);
    (tiny.recipe.rate, tiny.recipe.augment) = (0.0, "none".parse().unwrap());
    let at = tiny.network.parameters().iter().position(|it| it.name == "norm.running_var").unwrap();
    let mut variance = |steps, start: f32| {
        tiny.recipe.length = Length::Steps(steps);
        let (mut trainer, mut weights) = (tiny.trainer(CPU, None), tiny.network.starting_weights(0));
        weights[at].fill(start);
        trainer.start_from(&weights).unwrap();
        trainer.run(|_| Ok(())).unwrap().weights[at][0]
    };
    let truth = variance(300, 1.0);
    let by_pytorch = |steps: i32, start: f32| truth + 0.9_f32.powi(steps) * (start - truth);
    for (steps, start, expected) in
        [(11, 1.0, truth), (10, 1.0, by_pytorch(10, 1.0)), (11, 2.0, by_pytorch(11, 2.0))]
    {
        let found = variance(steps, start);
        assert!((found - expected).abs() < 1e-5, "{found}, not {expected}, after {steps} steps from {start}");
    }
}

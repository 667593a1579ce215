//! What only a look into the executor's memory shows.

use super::*;
use crate::random::{Purpose, Random};
use crate::tape::{
    Job, Layer, Network, Objective, Optimizer, OptimizerKind, ParameterLayout, Placement, Precision, Role,
    Shape, Share, Tape, Target, Window,
};

const MOST_THREADS: usize = 64;

/// A norm that its reader applies, and a convolution of any kind.
fn network(random: &mut Random) -> Network {
    let size = 1 + random.below(4);
    let odd = Window { size, stride: 1 + random.below(4), padding: random.below(size) };
    let window = [Window::centred(3, 1), Window::centred(3, 2), Window::POINT, odd][random.below(4)];
    // Either many tiles, or enough channels and filters to be cut.
    let (side, channels) = [(30, 40), (4, 300)][random.below(2)];
    let mut tape = Tape::new();
    let shape = Shape::new(4 + random.below(side), 4 + random.below(side), 1 + random.below(channels));
    let mut x = tape.variable(shape);
    if random.below(2) == 0 {
        x = tape.batch_norm(x, "norm");
        x = tape.relu(x);
    }
    x = tape.conv(x, Layer::new("conv", 2 + 2 * random.below(channels)), window);
    if random.below(2) == 0 {
        x = tape.mfm(x);
        if Window::HALVING.slide(tape.shape(x)).is_some() {
            x = tape.max_pool(x, Window::HALVING);
        }
    }
    tape.finish(x, x).unwrap()
}

fn job(batch: usize) -> Job {
    Job {
        batch,
        precision: Precision::F32,
        objective: Objective::GivenGradient,
        optimizer: Optimizer::new(OptimizerKind::Sgd),
        images: None,
        seed: 0,
        placement: Placement::Separate,
        share: Share::WHOLE,
    }
}

/// With random inputs, weights and output gradients, whose padding is zeros.
fn executor(network: &Network, held: Algorithm, random: &mut Random) -> CpuExecutor {
    let job = job(1 + random.below(6));
    let plan = Arc::new(Plan::new(network, &job, Target::Cpu).unwrap());
    let mut executor = CpuExecutor::new(Arc::clone(&plan), Some(held)).unwrap();
    let frame = executor.memory.frame();
    let weights = frame.write(plan.weights.exact);
    for layout in trained_layouts(network, &plan) {
        layout.for_each(|_, position| weights[position] = random.uniform() as f32 - 0.5);
    }
    let (input, output) = (network.values().next().unwrap(), network.logits());
    for (value, tensor) in [(input, plan.tensors[&input]), (output, plan.tensor_gradients[&output])] {
        for pixel in frame.write(tensor.buffer).chunks_mut(tensor.shape.channels) {
            pixel[..network.shape(value).channels].fill_with(|| random.uniform() as f32 - 0.5);
        }
    }
    executor
}

fn trained_layouts<'a>(network: &'a Network, plan: &'a Plan) -> impl Iterator<Item = &'a ParameterLayout> {
    let all = network.parameters().iter().zip(plan.layouts());
    all.filter(|(parameter, _)| parameter.role != Role::Statistic).map(|(_, layout)| layout)
}

/// Runs both passes as cut for so many threads, and returns the bits of the output and of the gradients. Each
/// instruction gets just the scratch that it asks for, full of NaN.
fn passes(network: &Network, executor: &mut CpuExecutor, threads: usize) -> Vec<u32> {
    let (plan, setting) = (&executor.plan, conv::Setting { threads, ..executor.setting });
    for instruction in &plan.instructions()[..plan.span(Phase::Backward).end] {
        let mut scratch = Scratch::new(needs(instruction, setting)).unwrap();
        scratch.shared.fill(f32::NAN);
        scratch.wide.fill(f64::NAN);
        scratch.per_thread.mine().fill(f32::NAN);
        execute(instruction, &executor.memory.frame(), &mut scratch, setting);
    }
    let (input, output) = (network.values().next().unwrap(), network.logits());
    let mut bits = Vec::new();
    for buffer in [plan.tensors[&output].buffer, plan.tensor_gradients[&input].buffer, plan.gradients] {
        let frame = executor.memory.frame();
        assert!(frame.read::<f32>(buffer).iter().all(|it| it.is_finite()));
        bits.extend(frame.read::<u32>(buffer));
    }
    bits
}

fn assert_padding_is_zero(network: &Network, executor: &mut CpuExecutor) {
    let plan = &executor.plan;
    for (&value, tensor) in plan.tensors.iter().chain(&plan.tensor_gradients) {
        let frame = executor.memory.frame();
        for pixel in frame.read::<f32>(tensor.buffer).chunks(tensor.shape.channels) {
            assert!(pixel[network.shape(value).channels..].iter().all(|&it| it == 0.0), "{value:?}");
        }
    }
    let mut gradients = executor.memory.frame().read::<f32>(plan.gradients).to_vec();
    trained_layouts(network, plan).for_each(|layout| layout.for_each(|_, at| gradients[at] = 0.0));
    assert!(gradients.iter().all(|&it| it == 0.0));
}

#[test]
fn any_cut_fits_its_scratch_changes_no_bit_and_leaves_the_padding_zero() {
    // The tasks do not depend on the threads that really run them, and one thread has one scratch to spoil.
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        for case in 0..MOST_THREADS * Algorithm::ALL.len() {
            let random = &mut Random::new(case as u64, Purpose::Validation, 0);
            let network = &network(random);
            let executor = &mut executor(network, Algorithm::ALL[case / MOST_THREADS], random);
            let expected = passes(network, executor, 1);
            assert_padding_is_zero(network, executor);
            for threads in [2 + case % 3, 1 + case % MOST_THREADS] {
                assert!(passes(network, executor, threads) == expected, "case {case} on {threads} threads");
            }
        }
    });
}

#[test]
fn every_3x3_layer_of_every_model_takes_winograds_way_at_112x112x3() {
    use crate::models::{Architecture, Model};
    use crate::tape::ImageSet;
    for model in Model::ALL {
        let architecture = Architecture { input: Shape::new(112, 112, 3), ..Architecture::new(model) };
        let images = Some(ImageSet::new(1, architecture.stored()));
        let job = Job { objective: Objective::Inference, images, ..job(1) };
        let plan = Plan::new(&architecture.network(2, 0.0).unwrap(), &job, Target::Cpu).unwrap();
        for instruction in plan.instructions() {
            let Instruction::Conv(conv) = instruction else { continue };
            for batch in [20, 512].into_iter().filter(|_| conv.shape.window.size == 3) {
                assert_eq!(
                    Algorithm::choose(&conv.shape, batch, None),
                    Algorithm::Tiles4,
                    "{model}: {:?}",
                    conv.shape
                );
            }
        }
    }
}

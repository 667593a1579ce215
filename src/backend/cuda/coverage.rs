//! Tests that the sizes of large runs get good kernels. `--nocapture` prints the choices.

use super::gpu::Card;
use super::product::{Pass, Product};
use super::tiles::{Engine, Kernels};
use super::tiling::Tiling;
use crate::models::{Architecture, Model};
use crate::tape::{
    ImageSet, Job, Loss, Objective, Optimizer, OptimizerKind, Placement, Plan, Precision, Shape, Share,
    Target,
};

const H100: Card = Card { capability: (9, 0), multiprocessors: 132, shared_bytes: 227 << 10 };
const A100: Card = Card { capability: (8, 0), multiprocessors: 108, shared_bytes: 163 << 10 };
const RTX_3060: Card = Card { capability: (8, 6), multiprocessors: 28, shared_bytes: 99 << 10 };

/// Each product of a step at 112×112×3, with the cost model's choice and with that of a device that does not tune.
fn tilings(card: Card, model: Model, classes: usize, batch: usize) -> Vec<[Tiling; 2]> {
    let architecture = Architecture { input: Shape::new(112, 112, 3), ..Architecture::new(model) };
    let job = Job {
        batch,
        precision: Precision::Bf16,
        objective: Objective::Loss(Loss::JOINT),
        optimizer: Optimizer::new(OptimizerKind::Adam),
        images: Some(ImageSet::new(batch, architecture.stored())),
        seed: 0,
        placement: Placement::Arena,
        share: Share::WHOLE,
    };
    let plan = Plan::new(&architecture.network(classes, 0.0).unwrap(), &job, Target::Gpu).unwrap();
    let choices = Product::each_of(&plan, |product| product.choose(card, job.precision, Some(Kernels::Mma)));
    let both = |(product, untuned): (Product, _)| {
        let best = product.ranked(card, job.precision).remove(0).1;
        [best, untuned].map(|choice| product.tiling(card, job.precision, &choice).unwrap())
    };
    choices.into_iter().map(both).collect()
}

fn show(tiling: &Tiling, card: Card) -> String {
    let (kernel, grid, padding) = (tiling.tile.kernel(), tiling.grid(card), tiling.padding());
    format!(
        "{}: {kernel}, grid {grid:?}, padding {padding:.2}, {:.0} clocks",
        tiling.product,
        tiling.clocks(card)
    )
}

#[test]
fn every_layer_of_every_model_is_on_tensor_cores_at_112x112x3() {
    for (card, batch) in [(H100, 20), (H100, 512), (A100, 256), (RTX_3060, 64)] {
        for model in Model::ALL {
            for tiling in tilings(card, model, 1000, batch).as_flattened() {
                println!("{:?} {model} {}", card.capability, show(tiling, card));
                assert!(tiling.tile.engine != Engine::Scalar, "{model}: {}", show(tiling, card));
            }
        }
    }
}

#[test]
fn a_large_classifier_fills_the_card_with_little_padding() {
    for (card, model) in [(H100, Model::Lmrn), (H100, Model::Resnet18), (A100, Model::Lmrn)] {
        for classes in [79_077, 1_000_000] {
            let all = tilings(card, model, classes, 512);
            let own: Vec<_> =
                all.as_flattened().iter().filter(|it| it.product.shape.sums.channels >= classes).collect();
            assert_eq!(own.len(), 6);
            for tiling in own {
                let ([across, parts, _], shown) = (tiling.grid(card), show(tiling, card));
                println!("{:?} {shown}", card.capability);
                assert!(tiling.tile.engine != Engine::Scalar && tiling.padding() < 1.15, "{shown}");
                assert!(
                    10 * across * parts >= 8 * card.multiprocessors && parts <= u16::MAX.into(),
                    "{shown}"
                );
                assert_eq!(parts > 1, tiling.product.pass == Pass::DataGradient, "{shown}");
            }
        }
    }
}

//! Prints the memory that a step's plan takes on a GPU, as Markdown. It runs nothing, and needs no GPU.

use anyhow::Result;
use facekiln::models::{Architecture, Model};
use facekiln::tape::{
    ImageSet, Job, Loss, Objective, Optimizer, OptimizerKind, Placement, Plan, Precision, Share, Target,
};

const CLASSES: [usize; 4] = [40, 79_077, 360_232, 1_000_000];

fn main() -> Result<()> {
    let recipes = [
        ("`lmrn`, softmax, SGD", Model::Lmrn, "128x128x1", Loss::SOFTMAX, OptimizerKind::Sgd),
        ("`lmrn`, joint, Adam", Model::Lmrn, "128x128x1", Loss::JOINT, OptimizerKind::Adam),
        (
            "`resnet18-new` at 112x112x3, ArcFace, SGD",
            Model::Resnet18New,
            "112x112x3",
            Loss::ARCFACE,
            OptimizerKind::Sgd,
        ),
    ];
    println!("| Recipe | Batch | {} |", CLASSES.map(|classes| classes.to_string()).join(" | "));
    for (name, model, input, loss, optimizer) in recipes {
        let architecture = Architecture { input: input.parse()?, ..Architecture::new(model) };
        for batch in [128, 512] {
            let job = Job {
                batch,
                precision: Precision::Bf16,
                objective: Objective::Loss(loss),
                optimizer: Optimizer::new(optimizer),
                images: Some(ImageSet::new(2 * batch, architecture.stored())),
                seed: 0,
                placement: Placement::Arena,
                share: Share::WHOLE,
            };
            let mut cells = Vec::new();
            for classes in CLASSES {
                let mut network = architecture.network(classes, 0.0)?;
                if loss.cosine_margin.is_some() {
                    network = network.by_cosine(64.0)?;
                }
                let plan = Plan::new(&network, &job, Target::Gpu)?;
                let bytes: usize = plan.allocations().iter().map(|allocation| allocation.bytes).sum();
                cells.push(format!("{:.2}", bytes as f64 / 1e9));
            }
            println!("| {name} | {batch} | {} |", cells.join(" | "));
        }
    }
    Ok(())
}

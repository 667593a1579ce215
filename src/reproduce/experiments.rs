//! The six experiments, each as its paper has it.

use clap::ValueEnum;
use serde::Serialize;

use super::Measure::{self, *};
use super::claim::Expect::{self, Higher, HigherBy, Lower, Untestable, Within};
use super::claim::{Claim, NOT_ASKED};
use super::table::{Arm, Build, Table};

const RESNET_PAPER: &str = "Tang, Wang, Hou, Han and Huang, “Research on Face Recognition Algorithm Based on \
    Improved Residual Neural Network”, 2021";
const LMRN_PAPER: &str =
    "Singla and Mohod, “Light CNN For Deep Face Representation Using Multilevel Residual Networks”";

const ORIGINAL: &str = "--model resnet18 --input 64x64x1 --loss softmax --optimizer adam --lr 1e-3 \
    --schedule constant --weight-decay 0 --batch-size 20 --augment none --dropout 0";
const JOINT: &str = "--loss joint --center-weight 8 --triplet-weight 6";
const CHANGES: [(&str, &str); 5] = [
    ("3×3 first convolution", "--model resnet18-new"),
    ("noise", "--augment noise"),
    ("dropout", "--dropout 0.5"),
    ("joint loss", JOINT),
    ("improved Adam", "--optimizer improved-adam"),
];
const BATCHES: [u32; 3] = [10, 20, 40];
const RATES: [&str; 4] = ["4e-5", "2e-4", "1e-3", "5e-3"];
/// One point of accuracy.
const POINT: f64 = 0.01;
/// The papers' plots come without numbers.
const PLOT_ONLY: &str = "a plot";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Experiment {
    /// Training and held-out loss, without and with noise and dropout
    Overfitting,
    /// 2-D embeddings under softmax, center, triplet and joint loss
    Losses,
    /// Adam and improved Adam at batch 10, 20 and 40, at the same rate and each at its own best
    Optimizers,
    /// The original and the improved ResNet-18, and each change alone
    Improved,
    /// Forward time, backward time and power by batch size
    Cost,
    /// LightCNN-29 and L-MRN by epoch, with 1 to 4 levels
    Levels,
}

crate::names::display_as_parsed!(Experiment);

impl Experiment {
    pub(super) fn table(self) -> Table {
        match self {
            Self::Overfitting => overfitting(),
            Self::Losses => losses(),
            Self::Optimizers => optimizers(),
            Self::Improved => improved(),
            Self::Cost => cost(),
            Self::Levels => levels(),
        }
    }
}

fn all_changes() -> String {
    CHANGES.map(|(_, flags)| flags).join(" ")
}

/// That `measure` of the first arm, less that of the second, is as expected.
fn claim(
    text: &str,
    paper: &'static str,
    measure: Measure,
    [arm, baseline]: [&str; 2],
    expect: Expect,
) -> Claim {
    Claim {
        text: text.into(),
        paper,
        measure,
        arm: arm.into(),
        baseline: Some(baseline.into()),
        expect,
        premise: None,
    }
}

/// The same for one arm's own value.
fn own_claim(text: &str, paper: &'static str, measure: Measure, arm: &str, expect: Expect) -> Claim {
    Claim { baseline: None, ..claim(text, paper, measure, [arm; 2], expect) }
}

fn overfitting() -> Table {
    let pair @ [with, plain] = ["noise and dropout", "plain"];
    Table {
        title: "Overfitting, without and with noise and dropout",
        paper: RESNET_PAPER,
        paper_sets: "ORL and Yale",
        method: "With noise an epoch has three times the steps. The training loss is taken as the network \
            learns, with noise and dropout, and the held-out loss on clean images without dropout.",
        shared: ORIGINAL.into(),
        epochs: Some(100),
        held_out: 0.25,
        arms: vec![Arm::new(plain, ""), Arm::new(with, "--augment noise --dropout 0.5")],
        claims: vec![
            own_claim("The plain network's held-out loss rises as it trains", PLOT_ONLY, Rise, plain, Higher),
            Claim {
                premise: Some(0),
                ..claim("Noise and dropout curb that rise", PLOT_ONLY, Rise, pair, Lower)
            },
            claim("They bring the held-out loss nearer the training loss", PLOT_ONLY, Gap, pair, Lower),
            claim("They raise the accuracy", "no figure", Accuracy, pair, Higher),
        ],
        columns: &[Accuracy, Softmax, HoldoutLoss, Gap, Rise],
        charts: &[&[HoldoutLoss, Softmax], &[Accuracy]],
    }
}

fn losses() -> Table {
    let arm = |(name, flags)| Arm { build: Build::Plane, ..Arm::new(name, flags) };
    let plotted = |text, measure, pair, expect| claim(text, PLOT_ONLY, measure, pair, expect);
    Table {
        title: "Embeddings in the plane, under four losses",
        paper: RESNET_PAPER,
        paper_sets: "MNIST",
        method: "The paper names no network for this and judges by eye. Here three convolutions of 16, 32 and 64 \
            channels, each with batch norm, ReLU and a pool, lead to an embedding of two numbers. Distances are raw. \
            At the paper's weights the joint loss then keeps the cloud small, and its classifier learns slowly: see its \
            accuracy. Before the last epoch, triplet loss is scored by the means of only two images a class.",
        shared: format!("{ORIGINAL} --input 32x32x1 --raw-features true"),
        epochs: Some(100),
        held_out: 1.0 / 7.0,
        arms: [("softmax", ""), ("center", "--loss center"), ("triplet", "--loss triplet"), ("joint", JOINT)]
            .map(arm)
            .into(),
        claims: vec![
            plotted("Center loss makes classes tighter than softmax", Spread, ["center", "softmax"], Lower),
            plotted(
                "Triplet loss parts classes more than center loss",
                Separation,
                ["triplet", "center"],
                Higher,
            ),
            plotted("The joint loss makes classes tighter than softmax", Spread, ["joint", "softmax"], Lower),
            claim(
                "The joint loss makes classes tighter than triplet loss",
                NOT_ASKED,
                Spread,
                ["joint", "triplet"],
                Lower,
            ),
            plotted(
                "The joint loss parts classes more than softmax",
                Separation,
                ["joint", "softmax"],
                Higher,
            ),
            plotted(
                "The joint loss parts classes more than center loss",
                Separation,
                ["joint", "center"],
                Higher,
            ),
        ],
        columns: &[Accuracy, Spread, Separation],
        charts: &[&[Accuracy]],
    }
}

fn optimizers() -> Table {
    let (mut arms, mut claims) = (Vec::new(), Vec::new());
    for (rule, rates) in [("same rate", &[][..]), ("best rate", &RATES)] {
        for batch in BATCHES {
            let pair = [("improved Adam", "improved-adam"), ("Adam", "adam")].map(|(name, optimizer)| {
                let flags = format!("--optimizer {optimizer} --batch-size {batch}");
                Arm { rates, ..Arm::new(format!("{name}, {rule}, batch {batch}"), flags) }
                    .within(format!("batch {batch}"))
            });
            let names = pair.each_ref().map(|arm| arm.name.as_str());
            let text = |what| format!("Improved Adam {what} ({rule}, batch {batch})");
            let figure = "about +1 on ORL, +2 on Yale; judged against +1";
            claims.push(claim(&text("is more accurate"), figure, Accuracy, names, HigherBy(POINT)));
            claims.push(claim(&text("ends at a lower loss"), PLOT_ONLY, Loss, names, Lower));
            claims.push(claim(&text("converges faster"), PLOT_ONLY, MeanLoss, names, Lower));
            arms.extend(pair);
        }
    }
    Table {
        title: "Adam and improved Adam",
        paper: RESNET_PAPER,
        paper_sets: "ORL and Yale",
        method: "The paper gives both optimizers the same rate, at which improved Adam takes much longer steps. \
            So each also runs at its own best rate.",
        shared: format!("{ORIGINAL} {}", all_changes()),
        epochs: Some(100),
        held_out: 0.25,
        arms,
        claims,
        columns: &[Accuracy, Loss, HoldoutLoss],
        charts: &[&[Accuracy], &[Loss]],
    }
}

fn improved() -> Table {
    let pair @ [improved, original] = ["improved", "original"];
    let mut arms = vec![Arm::new(original, ""), Arm::new(improved, all_changes())];
    let mut claims = vec![
        claim("The improved network is more accurate", "nearly +1", Accuracy, pair, HigherBy(POINT)),
        claim("Its softmax loss ends lower", PLOT_ONLY, Softmax, pair, Lower),
    ];
    for (change, flags) in CHANGES {
        let name = format!("{change} alone");
        claims.push(claim(
            &format!("Accuracy gains from {name}"),
            NOT_ASKED,
            Accuracy,
            [&name, original],
            Higher,
        ));
        arms.push(Arm::new(name, flags));
    }
    Table {
        title: "The original and the improved ResNet-18",
        paper: RESNET_PAPER,
        paper_sets: "2,200 images of CMU PIE",
        method: "The improved network has all five of the paper's changes. With noise an epoch has three times \
            the steps. The two train on different losses, so only their softmax terms compare.",
        shared: ORIGINAL.into(),
        epochs: Some(100),
        held_out: 1.0 / 11.0,
        arms,
        claims,
        columns: &[Accuracy, Softmax, HoldoutLoss],
        charts: &[&[Accuracy], &[Softmax]],
    }
}

fn cost() -> Table {
    let (mut arms, mut claims) = (Vec::new(), Vec::new());
    let name = |network, batch| format!("{network}, batch {batch}");
    for batch in BATCHES {
        for (network, flags) in [("original", String::new()), ("improved", all_changes())] {
            arms.push(
                Arm::new(name(network, batch), format!("{flags} --batch-size {batch}")).within(network),
            );
        }
        for (what, measure, expect) in [
            ("has a faster forward pass", Forward, Lower),
            ("has a slower backward pass", Backward, Higher),
            ("takes longer in all", Step, Higher),
            ("draws more power", Watts, Higher),
        ] {
            let text = format!("The improved network {what} (batch {batch})");
            claims.push(claim(
                &text,
                PLOT_ONLY,
                measure,
                [&name("improved", batch), &name("original", batch)],
                expect,
            ));
        }
    }
    for network in ["original", "improved"] {
        let text = format!("A larger batch takes less time an image ({network} network)");
        claims.push(claim(&text, PLOT_ONLY, Step, [&name(network, 40), &name(network, 10)], Lower));
    }
    Table {
        title: "The cost of the improved ResNet-18",
        paper: RESNET_PAPER,
        paper_sets: "2,200 images of CMU PIE, with TensorFlow on a GeForce 820M",
        method: "Each seed is one measurement, as by the profile command, and the two networks take turns. As in \
            the paper, the backward pass includes the update. Only an NVIDIA card reports its power.",
        shared: ORIGINAL.into(),
        epochs: None,
        held_out: 0.0,
        arms,
        claims,
        columns: &[Forward, Backward, Step, Watts],
        charts: &[&[Forward], &[Backward], &[Watts]],
    }
}

fn levels() -> Table {
    let [one, two, three, four] = ["LightCNN-29 (m = 1)", "m = 2", "L-MRN (m = 3)", "m = 4"];
    let damped @ [damped_three, damped_one] = ["L-MRN, damped start", "LightCNN-29, damped start"];
    let arm = |name, levels: u8| Arm::new(name, format!("--levels {levels}")).within("PyTorch's start");
    let damp = |arm: Arm| Arm { build: Build::DampedStart, ..arm.within("damped start") };
    Table {
        title: "LightCNN-29 and L-MRN",
        paper: LMRN_PAPER,
        paper_sets: "MS-Celeb-1M, which has been withdrawn",
        method: "The paper gives no recipe or length. The layers that two compared networks share start from the \
            same weights: PyTorch's defaults, or the damped ones of the lightcnn29 model. “Much the same” is \
            read as within one point.",
        shared:
            "--model lmrn --input 128x128x1 --loss softmax --optimizer adam --lr 1e-4 --schedule constant \
            --weight-decay 0 --batch-size 20 --augment crop --dropout 0.5"
                .into(),
        epochs: Some(30),
        held_out: 0.0,
        arms: vec![
            arm(one, 1),
            arm(two, 2),
            arm(three, 3),
            arm(four, 4),
            damp(arm(damped_one, 1)),
            damp(arm(damped_three, 3)),
        ],
        claims: vec![
            claim("L-MRN converges faster than LightCNN-29", PLOT_ONLY, MeanAccuracy, [three, one], Higher),
            claim("L-MRN ends more accurate", "slightly better", Accuracy, [three, one], Higher),
            claim(
                "L-MRN converges faster from the damped start too",
                NOT_ASKED,
                MeanAccuracy,
                damped,
                Higher,
            ),
            claim("L-MRN ends more accurate from the damped start too", NOT_ASKED, Accuracy, damped, Higher),
            claim("m = 2 does much the same as m = 1", "no figure", Accuracy, [two, one], Within(POINT)),
            claim("m = 3 beats m = 2", "no figure", Accuracy, [three, two], Higher),
            claim("m = 4 does much the same as m = 3", "no figure", Accuracy, [four, three], Within(POINT)),
            claim("L-MRN adds no parameters", "0", Parameters, [three, one], Within(0.0)),
            own_claim(
                "L-MRN reaches 99.25% on MS-Celeb-1M (ours is on this set)",
                "99.25%",
                Accuracy,
                three,
                Untestable,
            ),
        ],
        columns: &[Accuracy, MeanAccuracy, HoldoutLoss, Parameters],
        charts: &[&[Accuracy], &[Softmax]],
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::{merge, settings};
    use super::*;
    use crate::tape::Loss as Terms;

    #[test]
    fn claims_name_arms_and_arms_pin_what_has_a_default_by_model() {
        for experiment in Experiment::value_variants() {
            let Table { shared, arms, claims, .. } = experiment.table();
            for name in claims.iter().flat_map(|claim| claim.baseline.iter().chain([&claim.arm])) {
                assert_eq!(arms.iter().filter(|arm| arm.name == *name).count(), 1, "{name}");
            }
            for line in arms.iter().map(|arm| merge(&[&shared, &arm.flags])) {
                let loss = settings(&line).unwrap().recipe.loss;
                let papers = [Terms::SOFTMAX, Terms::CENTER, Terms::TRIPLET, Terms::JOINT];
                assert!(papers.contains(&Terms { raw_features: false, ..loss }), "{line}");
                for flag in
                    ["input", "loss", "optimizer", "lr", "schedule", "augment", "dropout", "weight-decay"]
                {
                    assert!(line.contains(&format!("--{flag}=")), "{line}");
                }
            }
        }
    }
}

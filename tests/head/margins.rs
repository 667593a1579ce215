//! ArcFace and CosFace, from a worked example to the saved model.

use facekiln::backend::reference::{Reference, Tensor, flat, target_logit, widen};
use facekiln::backend::{Device, Session};
use facekiln::files::SavedModel;
use facekiln::tape::{Layer, Loss, Network, Sample, Shape, Tape};

use super::common::Workspace;
use super::job;

fn two_classes() -> Network {
    let mut tape = Tape::new();
    let embedding = tape.variable(Shape::new(1, 1, 2));
    tape.classify(embedding, 0.0, Layer::new("classifier", 2)).unwrap()
}

/// The loss of a sample of the first class, and then every gradient: on the reference and on the CPU.
fn step(loss: Loss, embedding: [f32; 2], classes: [[f32; 2]; 2]) -> [Vec<f64>; 2] {
    let (network, job) = (two_classes().by_cosine(64.0).unwrap(), job(1, loss));
    let (weights, samples) = (vec![classes.concat(), vec![5.0, -5.0]], [Sample::clean(0, 0)]);
    let variable = network.embedding();
    let mut reference = Reference::new(&network, &job, &weights, &[]);
    reference.variables.insert(variable, Tensor::from_shape_vec((1, 1, 1, 2), widen(&embedding)).unwrap());
    let exact = reference.train(&samples, 1e-3);
    let mut session = Session::new(&Device::CPU, &network, &job, &weights, &[]).unwrap();
    session.set_variable(variable, &embedding).unwrap();
    let total = session.train(&samples, &[1e-3]).unwrap()[0].total;
    let found = [
        vec![total],
        session.value_gradient(variable).unwrap().unwrap(),
        session.gradients().unwrap().concat(),
    ];
    let total = [exact.loss.unwrap().terms.total];
    [
        [&total, flat(&exact.value_gradients[&variable]), &exact.gradients.concat()].concat(),
        widen(&found.concat()),
    ]
}

#[test]
fn a_cosine_of_four_fifths_gives_the_published_logit_and_the_true_derivative() {
    let (logit, slope) = target_logit(Loss::ARCFACE.cosine_margin.unwrap(), 64.0 * 0.8);
    assert!((logit - 26.5223).abs() < 5e-5 && (64.0 * slope - 97.076).abs() < 5e-4, "{logit}, {slope}");
    // The other class has a cosine of 1, so the loss is 64 less the target's logit, and its slope that logit's.
    for (loss, logit, slope) in [(Loss::ARCFACE, 26.5223, 97.076), (Loss::COSFACE, 25.6, 64.0)] {
        for found in step(loss, [0.0, 2.0], [[3.0, 4.0], [0.0, 0.1]]) {
            assert!((64.0 - found[0] - logit).abs() < 1e-4, "{found:?}");
            assert!((found[1] + slope * 0.6 / 2.0).abs() < 1e-3, "{found:?}");
        }
    }
}

#[test]
fn an_embedding_that_is_equal_or_opposite_to_its_class_or_zero_stays_finite() {
    for loss in [Loss::ARCFACE, Loss::COSFACE] {
        for own in [[0.6, 0.8], [1.0, 0.0], [0.1, 0.7], [0.0, 0.0]] {
            for embedding in [own, own.map(|it| -it), [0.0; 2], [1.0, 1.0]] {
                let [exact, found] = step(loss, embedding, [own, [0.8, 0.6]]);
                assert!(exact.iter().chain(&found).all(|it| it.is_finite()), "{embedding:?}: {found:?}");
                // Next to a cosine of 1, its rounding in f32 moves the angle by 5e-4.
                assert!((exact[0] - found[0]).abs() < 0.02, "{embedding:?}: {found:?}, not {exact:?}");
            }
        }
    }
}

#[test]
fn the_target_logit_falls_all_the_way_to_the_opposite_direction() {
    let margin = Loss::ARCFACE.cosine_margin.unwrap();
    let logits =
        (0..=180).map(|degrees| target_logit(margin, 64.0 * f64::from(degrees).to_radians().cos()).0);
    let logits: Vec<f64> = logits.collect();
    assert!(logits.is_sorted_by(|earlier, later| earlier > later));
    assert!((logits[180] + 64.0 * (1.0 + 0.5 * 0.5_f64.sin())).abs() < 1e-9);
}

#[test]
fn a_margin_is_refused_on_logits_that_are_not_its_cosines() {
    for network in [two_classes(), two_classes().by_cosine(30.0).unwrap()] {
        let weights = network.starting_weights(0);
        let refusal =
            Session::new(&Device::CPU, &network, &job(1, Loss::ARCFACE), &weights, &[]).err().unwrap();
        assert!(refusal.to_string().contains("Network::by_cosine(64)"), "{refusal}");
    }
}

#[test]
fn a_run_learns_and_leaves_unit_rows_in_every_model_that_comes_of_it() {
    let workspace = Workspace::with_faces(&[6; 4]);
    let train = |line: &str| workspace.run(&format!("train faces --device cpu --json {line}")).json();
    let flags = "--input 16x16x1 --batch-size 8 --steps 40 --checkpoint-every 39";
    let result = train(&format!("{flags} --loss arcface --scale 30 --margin 0.3 --out run"));
    assert_eq!(result["accuracy"], 1.0, "{result}");
    train("--init run/checkpoint.safetensors --steps 0 --out rescued");
    train("--init run/model.safetensors --steps 1 --loss cosface --out tuned");
    for (run, scale) in [("run", Some(30.0)), ("rescued", None), ("tuned", Some(64.0))] {
        let model = SavedModel::read(&workspace.path(run).join("model.safetensors")).unwrap();
        assert_eq!(model.network.cosine_scale(), scale);
        let classifier = model.classifier().unwrap();
        assert!(classifier.weight.rows().into_iter().all(|row| (row.dot(&row) - 1.0).abs() < 1e-5), "{run}");
        assert_eq!(model.weights.last().unwrap(), &[0.0; 4], "{run}");
    }

    // A margin in radians means nothing to another loss.
    train("--config run/config.toml --steps 0 --out same");
    train("--config run/config.toml --steps 0 --loss cosface --out other");
    let config = |run: &str| String::from_utf8(workspace.read(&format!("{run}/config.toml"))).unwrap();
    assert!(config("same").contains("margin = 0.3\nscale = 30.0"), "{}", config("same"));
    assert!(config("other").contains("margin = 0.4\nscale = 30.0"), "{}", config("other"));
}

#[test]
fn a_scale_or_a_margin_out_of_range_is_a_usage_error() {
    for (flags, cause) in
        [("--scale 0", "--scale must be above 0"), ("--margin 28.6", "--margin must be from 0 to 1")]
    {
        Workspace::new().train(&format!("--out run --loss arcface {flags}")).assert_ends(2, &[cause]);
    }
}

//! A check has to fail when the executor's result is wrong.

use super::finding::Finding;
use super::inputs::Numbers;
use super::trial::{Sides, Trial};
use super::*;
use crate::backend::reference::Overruled;
use crate::tape::{ImageSet, Layer, Shape, Value, Window};

const BENCH: Bench = Bench { device: &Device::CPU, precision: Precision::F32 };

/// Compares a convolution with MFM, after `tamper` has made the two sides differ.
fn convolution(numbers: Numbers, tamper: impl FnOnce(&mut Sides, Value)) -> [Check; 2] {
    let trial = Trial::new(2, |tape| {
        let input = tape.variable(Shape::new(7, 7, 48));
        let sums = tape.conv(input, Layer::new("layer", 96), Window::centred(3, 1));
        tape.mfm(sums)
    })
    .unwrap();
    let bench = Bench { device: &Device::CPU.exact(), ..BENCH };
    let mut sides =
        Sides::new(bench, &trial.network, &BENCH.job(2, Objective::GivenGradient), numbers).unwrap();
    tamper(&mut sides, trial.network.values().next().unwrap());
    sides.start(&trial.samples, 0).unwrap();
    sides.compare(&trial.samples).unwrap().map(|finding| finding.into_check(String::new()))
}

#[test]
fn one_wrong_element_fails_and_is_named() {
    for (numbers, error) in [(Numbers::Integers, 1e-9), (Numbers::Reals, 1e-5)] {
        assert!(convolution(numbers, |_, _| ()).iter().all(Check::passed));
        let [forward, backward] = convolution(numbers, |sides, input| {
            sides.reference.variables.get_mut(&input).unwrap()[[1, 6, 0, 47]] += error;
        });
        assert!(!forward.passed() && backward.passed());
        assert!(forward.detail.contains("Variable#0[1, 6, 0, 47]"), "{}", forward.detail);
        assert!(forward.detail.contains("(1 of 4704 are wrong)"), "{}", forward.detail);
    }
}

#[test]
fn a_slightly_wrong_gradient_fails() {
    let [forward, backward] = convolution(Numbers::Reals, |sides, _| {
        sides.reference.output_gradient.as_mut().unwrap()[[0, 0, 0, 0]] *= 1.0001;
    });
    assert!(forward.passed() && !backward.passed());
}

#[test]
fn winograds_bounds_are_met_and_would_not_hide_a_wrong_term() {
    let variants = Device::CPU.variants(Precision::F32);
    let (_, device) = variants.iter().find(|(_, device)| !device.is_exact()).unwrap();
    for stride in [1, 2] {
        let trial = Trial::new(2, |tape| {
            let input = tape.variable(Shape::new(9, 9, 16));
            tape.conv(input, Layer::new("layer", 16), Window::centred(3, stride))
        });
        let findings = trial.unwrap().run(Bench { device, ..BENCH }, Numbers::Reals).unwrap();
        // A term is about 0.1 going forward, and 1 going back.
        for check in findings.map(|finding| finding.into_check(String::new())) {
            assert!(check.passed() && check.error > 0.0 && check.bound < 1e-3, "{check:?}");
        }
    }
}

#[test]
fn a_kernel_that_computes_something_else_fails() {
    let record = |rate: f64, padding: usize| {
        let trial = Trial::new(2, |tape| {
            let image = tape.image(Shape::new(6, 6, 1));
            let sums = tape.conv(image, Layer::new("layer", 16), Window { size: 3, stride: 3, padding });
            tape.dropout(sums, rate)
        });
        trial.unwrap()
    };
    let trial = record(0.5, 0);
    let job =
        Job { images: Some(ImageSet::new(2, Shape::new(6, 6, 1))), ..BENCH.job(2, Objective::GivenGradient) };
    for (other, wrong) in [(record(0.5001, 0), "Dropout#2"), (record(0.5, 1), "Conv#1")] {
        let mut sides = Sides::new(BENCH, &trial.network, &job, Numbers::Reals).unwrap();
        sides.reference.network = other.network;
        sides.start(&trial.samples, 0).unwrap();
        let [forward, backward] =
            sides.compare(&trial.samples).unwrap().map(|it| it.into_check(String::new()));
        assert!(!forward.passed() && !backward.passed());
        assert!(forward.detail.starts_with(wrong), "{}", forward.detail);
    }
}

#[test]
fn nan_never_passes_and_is_not_hidden_by_other_errors() {
    for (found, bound) in [(f32::NAN, 1.0), (f32::INFINITY, 1.0), (0.0, f64::NAN), (5.0, f64::INFINITY)] {
        let mut finding = Finding::default();
        finding.elements("tensor", &[3], &[0.9, found, 0.99], &[0.0; 3], [1.0, bound, 1.0]);
        finding.number("later", 0.999, 0.0, 1.0);
        assert!(!finding.into_check(String::new()).passed(), "{found} within {bound}");
    }
    let mut finding = Finding::default();
    finding.relative("tensor", &[1.0, f32::NAN], &[1.0, 1.0], 0.1);
    assert!(!finding.into_check(String::new()).passed());
}

#[test]
fn an_overruled_choice_passes_only_as_a_near_tie() {
    for (gap, bound, passes) in [(0.0, 0.0, false), (0.0, 0.1, true), (0.05, 0.1, true), (0.2, 0.1, false)] {
        let mut finding = Finding::default();
        finding.near_ties("pool", &[Overruled { index: 3, gap }], |_| bound);
        assert_eq!(finding.into_check(String::new()).passed(), passes, "{gap} within {bound}");
    }
}

#[test]
fn a_pattern_selects_checks_and_has_to_match_one() {
    let mut reported = Vec::new();
    let checks = run(&Device::CPU, None, Some("loss/center/back"), &mut |it| reported.push(it.name.clone()));
    assert_eq!(reported, ["f32/loss/center/backward"]);
    assert_eq!(checks.unwrap().len(), 1);
    let error = run(&Device::CPU, None, Some("nothing"), &mut |_| ()).unwrap_err();
    assert!(error.to_string().contains("\"nothing\""), "{error}");
    assert!(run(&Device::CPU, Some(Precision::Bf16), None, &mut |_| ()).is_err());
}

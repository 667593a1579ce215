//! Batch norm, pooling, ReLU, sums, dropout and augmentation.

use anyhow::Result;

use super::Suite;
use super::trial::Trial;
use crate::data::Preprocessing;
use crate::models::normalisation;
use crate::tape::{ImageSet, Layer, Normalisation, Sample, Shape, Window};

/// Batches and maps, from a lone element to more pixels than one block of threads takes.
const SIZES: [(usize, Shape); 7] = [
    (1, Shape::new(1, 1, 16)),
    (5, Shape::new(1, 1, 512)),
    (1, Shape::new(7, 7, 128)),
    (3, Shape::new(14, 14, 64)),
    (2, Shape::new(5, 9, 21)),
    (3, Shape::new(2, 3, 272)),
    (5, Shape::new(31, 29, 48)),
];

pub fn check(suite: &mut Suite) -> Result<()> {
    for (batch, shape) in SIZES {
        norms(suite, batch, shape)?;
        pools(suite, batch, shape)?;
        elementwise(suite, batch, shape)?;
    }
    augmentation(suite)
}

fn norms(suite: &mut Suite, batch: usize, shape: Shape) -> Result<()> {
    for (form, residual, relu) in [
        ("", false, false),
        ("-relu", false, true),
        ("-residual", true, false),
        ("-residual-relu", true, true),
    ] {
        let trial = Trial::new(batch, |tape| {
            let (input, residual) = (tape.variable(shape), residual.then(|| tape.variable(shape)));
            let normed = tape.batch_norm(input, "norm");
            let sum = residual.map_or(normed, |residual| tape.add(normed, residual));
            if relu { tape.relu(sum) } else { sum }
        })?;
        trial.check_rounded(suite, &format!("norm/{batch}x{shape}{form}"))?;
    }
    Ok(())
}

fn pools(suite: &mut Suite, batch: usize, shape: Shape) -> Result<()> {
    for window in [Window::centred(3, 2), Window::HALVING, Window::centred(3, 1)] {
        if window.slide(shape).is_some() {
            let trial = Trial::new(batch, |tape| {
                let input = tape.variable(shape);
                tape.max_pool(input, window)
            })?;
            let name = format!("max-pool/{batch}x{shape}-k{}s{}", window.size, window.stride);
            trial.check_rounded_and_exact(suite, &name)?;

            let trial = Trial::new(batch, |tape| {
                let input = tape.variable(shape);
                tape.max_plus_mean_pool(input, window)
            })?;
            // A ninth is never exact.
            let check =
                if window == Window::HALVING { Trial::check_rounded_and_exact } else { Trial::check_rounded };
            check(&trial, suite, &format!("{name}-plus-mean"))?;
        }
    }
    let trial = Trial::new(batch, |tape| {
        let input = tape.variable(shape);
        tape.average_pool(input)
    })?;
    trial.check_rounded(suite, &format!("average-pool/{batch}x{shape}"))
}

fn elementwise(suite: &mut Suite, batch: usize, shape: Shape) -> Result<()> {
    // The first variable is read twice, so the backward pass has a sum of its own.
    let trial = Trial::new(batch, |tape| {
        let (first, second) = (tape.variable(shape), tape.variable(shape));
        let sum = tape.add(first, second);
        let passed = tape.relu(sum);
        tape.add(passed, first)
    })?;
    trial.check_rounded_and_exact(suite, &format!("add-relu/{batch}x{shape}"))?;

    let trial = Trial::new(batch, |tape| {
        let input = tape.variable(shape);
        let kept = tape.dropout(input, 0.5);
        tape.dropout(kept, 0.3)
    })?;
    Trial { earlier_steps: 2, ..trial }.check_rounded(suite, &format!("dropout/{batch}x{shape}"))
}

/// Each kind of noise, mirrored and not, with shifts that reach past every edge of the stored image. A
/// normalised image meets a layer with padding, which has to stay zero.
fn augmentation(suite: &mut Suite) -> Result<()> {
    const IMAGES: usize = 5;
    const SHIFTS: [(i16, i16); 7] = [(0, 0), (1, -1), (-2, 3), (4, 4), (-5, -6), (0, 40), (-40, 0)];
    for (input, stored, normalised) in [
        (Shape::new(16, 16, 1), Shape::new(18, 18, 1), false),
        (Shape::new(14, 14, 1), Shape::new(14, 14, 1), false),
        (Shape::new(7, 12, 3), Shape::new(10, 17, 3), false),
        (Shape::new(8, 8, 1), Shape::new(9, 9, 1), true),
        (Shape::new(7, 12, 3), Shape::new(10, 17, 3), true),
    ] {
        let (normalisation, window, form) = match normalised {
            true => (normalisation(Preprocessing::Torchvision), Window::centred(7, 2), "-normalised"),
            false => (Normalisation::NONE, Window::POINT, ""),
        };
        let samples: Vec<Sample> = (0..21)
            .map(|index| {
                let (shift_y, shift_x) = SHIFTS[index % SHIFTS.len()];
                let (noise, mirror) = (index as u16 % 3, index as u16 % 2);
                Sample { shift_y, shift_x, noise, mirror, ..Sample::clean(index * 3 % IMAGES, 0) }
            })
            .collect();
        let trial = Trial::new(samples.len(), |tape| {
            let image = tape.normalised_image(input, normalisation);
            tape.conv(image, Layer::new("layer", 16), window)
        })?;
        let images =
            Some(ImageSet { noise_sigma: 0.2, noise_fraction: 0.3, ..ImageSet::new(IMAGES, stored) });
        let name = format!("augment/{input}-from-{stored}{form}");
        Trial { samples, images, earlier_steps: 2, ..trial }.check_rounded(suite, &name)?;
    }
    Ok(())
}

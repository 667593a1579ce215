//! A network whose embedding is a point in the plane, and how such points lie.

use std::collections::BTreeMap;

use anyhow::Result;

use super::interval::mean;
use crate::tape::{Layer, Network, Shape, Tape, Window};

pub fn network(input: Shape, classes: usize, dropout: f64) -> Result<Network> {
    let mut tape = Tape::new();
    let image = tape.image(input);
    let features = [16, 32, 64].into_iter().fold(image, |x, channels| {
        let filter = Layer::new(format!("conv{channels}"), channels).without_bias();
        let sums = tape.conv(x, filter, Window::centred(3, 1));
        let normalised = tape.batch_norm(sums, &format!("norm{channels}"));
        let active = tape.relu(normalised);
        tape.max_pool(active, Window::HALVING)
    });
    let point = tape.linear(features, Layer::new("plane", 2));
    tape.classify(point, dropout, Layer::new("fc", classes))
}

/// Both are relative to the size of the whole cloud, since a loss on distances can shrink that at will.
#[derive(Debug, PartialEq)]
pub struct Layout {
    pub spread: f64,
    pub separation: f64,
}

impl Layout {
    /// `None` for fewer than two classes, or points that all coincide.
    pub fn of(points: &[(usize, [f32; 2])]) -> Option<Self> {
        let mut classes = BTreeMap::<usize, Vec<[f64; 2]>>::new();
        points
            .iter()
            .for_each(|&(class, point)| classes.entry(class).or_default().push(point.map(f64::from)));
        let all: Vec<[f64; 2]> = classes.values().flatten().copied().collect();
        let centres: Vec<[f64; 2]> = classes.values().map(|own| centre(own)).collect();
        let radius = mean(from_centre(&all)).filter(|&square| square > 0.0)?.sqrt();
        let within = mean(classes.values().flat_map(|own| from_centre(own)))?.sqrt();
        let pairs = centres
            .iter()
            .enumerate()
            .flat_map(|(index, a)| centres[..index].iter().map(|b| squared(*a, *b)));
        Some(Self { spread: within / radius, separation: pairs.reduce(f64::min)?.sqrt() / radius })
    }
}

fn centre(points: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|axis| mean(points.iter().map(|point| point[axis])).unwrap_or_default())
}

fn from_centre(points: &[[f64; 2]]) -> impl Iterator<Item = f64> {
    let centre = centre(points);
    points.iter().map(move |&point| squared(point, centre))
}

fn squared(a: [f64; 2], b: [f64; 2]) -> f64 {
    (a[0] - b[0]).powi(2) + (a[1] - b[1]).powi(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_does_not_depend_on_scale() {
        for scale in [1.0, 1024.0] {
            let points = [(0, [-4.0, 3.0]), (0, [-4.0, -3.0]), (7, [4.0, 3.0]), (7, [4.0, -3.0])];
            let points = points.map(|(class, point)| (class, point.map(|part: f32| part * scale)));
            assert_eq!(Layout::of(&points), Some(Layout { spread: 0.6, separation: 1.6 }));
        }
        assert_eq!(Layout::of(&[(0, [1.0; 2]), (1, [1.0; 2])]), None);
    }
}

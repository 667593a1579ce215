//! A mean over seeds, with Student's 95% interval.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// A spread this small a share of the values is rounding, as in (1 − 0.9875) − (0.9875 − 0.975).
const ROUNDING: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub mean: f64,
    /// `None` for one value, and for values without spread: no width would claim a certainty that is not there.
    pub interval: Option<[f64; 2]>,
    pub seeds: usize,
}

impl Estimate {
    /// `None` without values.
    pub fn of(values: &[f64]) -> Option<Self> {
        Self::with_floor(values, 0.0)
    }

    /// The same, with the deviation taken as at least `floor`.
    pub fn with_floor(values: &[f64], floor: f64) -> Option<Self> {
        let (mean, count) = (mean(values.iter().copied())?, values.len() as f64);
        let interval = StudentsT::new(0.0, 1.0, count - 1.0).ok().and_then(|student| {
            let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
            let variance = variance.max(floor * floor);
            let reach = student.inverse_cdf(0.975) * (variance / count).sqrt();
            (variance.sqrt() > ROUNDING * mean.abs()).then_some([mean - reach, mean + reach])
        });
        Some(Self { mean, interval, seeds: values.len() })
    }
}

pub(super) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bounds are those of `scipy.stats.ttest_1samp(values, 0).confidence_interval()`.
    #[test]
    fn intervals_match_scipy() {
        let cases: [(&[f64], [f64; 2]); 4] = [
            (&[1.0, 3.0], [-10.70620473617, 14.70620473617]),
            (&[1.25, 0.0, 2.5], [-1.85517213969, 4.35517213969]),
            (&[-0.5, 0.25, -2.0, -1.0, -0.75], [-1.81539725857, 0.21539725857]),
            (&[1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4], [0.70011423672, 2.45988576328]),
        ];
        for (values, expected) in cases {
            let found = Estimate::of(values).unwrap().interval.unwrap();
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-9), "{found:?}");
        }
    }

    #[test]
    fn a_floor_widens_only_an_interval_that_is_too_narrow() {
        let [_, high] = Estimate::with_floor(&[0.0, 0.0, 0.0, 0.0, 1.25], 1.25).unwrap().interval.unwrap();
        assert!((high - (0.25 + 2.776445105 * 1.25 / 5.0_f64.sqrt())).abs() < 1e-8, "{high}");
        assert_eq!(Estimate::with_floor(&[0.0, 9.0], 1.25), Estimate::of(&[0.0, 9.0]));
    }

    #[test]
    fn one_value_or_no_spread_gives_no_interval() {
        for values in [&[3.0][..], &[0.0; 5], &[1.0 - 0.9875, 0.9875 - 0.975, 0.975 - 0.9625]] {
            assert_eq!(Estimate::of(values).unwrap().interval, None, "{values:?}");
        }
        assert_eq!(Estimate::of(&[]), None);
    }
}

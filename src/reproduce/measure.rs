//! The numbers by which runs are compared.

use serde::Serialize;

use super::interval::mean;
use super::record::{Point, Record};
use super::{Estimate, plane};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Accuracy,
    MeanAccuracy,
    Loss,
    MeanLoss,
    Softmax,
    HoldoutLoss,
    Gap,
    Rise,
    Spread,
    Separation,
    Parameters,
    #[serde(rename = "forward_ms")]
    Forward,
    #[serde(rename = "backward_ms")]
    Backward,
    #[serde(rename = "step_ms")]
    Step,
    Watts,
}

impl Measure {
    /// A short name, and the definition.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Accuracy => ("accuracy", "Top-1 on the clean held-out images, after the last epoch."),
            Self::MeanAccuracy => {
                ("mean accuracy", "The mean over all epochs, which rewards learning early.")
            }
            Self::Loss => ("training loss", "The whole loss, as the mean over the last epoch's steps."),
            Self::MeanLoss => {
                ("mean loss", "The training loss over all epochs, which rewards falling early.")
            }
            Self::Softmax => {
                ("training softmax", "The cross-entropy, as the mean over the last epoch's steps.")
            }
            Self::HoldoutLoss => {
                ("held-out loss", "The held-out images' cross-entropy, after the last epoch.")
            }
            Self::Gap => {
                ("gap", "The held-out loss less the training softmax, over the last quarter of the epochs.")
            }
            Self::Rise => {
                ("rise", "The held-out loss over the last quarter of the epochs, less that over the second.")
            }
            Self::Spread => (
                "spread",
                "The root mean square distance of held-out embeddings from their class's mean, over that from \
                the mean of all.",
            ),
            Self::Separation => (
                "separation",
                "The distance between the two nearest class means, over the root mean square distance of \
                held-out embeddings from the mean of all.",
            ),
            Self::Parameters => ("parameters", "An exact count, with the classifier."),
            Self::Forward => ("forward time", "The median time of the forward pass, an image."),
            Self::Backward => ("backward time", "The same for the backward pass and the update."),
            Self::Step => ("step time", "The same for a whole step."),
            Self::Watts => ("power", "The whole card's mean power while it takes steps."),
        }
    }

    /// Its name in JSON and CSV.
    pub(super) fn key(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }

    /// Why a sound run may lack it.
    pub(super) fn needs(self) -> &'static str {
        match self {
            Self::Watts => "this device does not report its power",
            Self::Forward | Self::Backward | Self::Step => "this device has no clock",
            Self::Gap | Self::Rise => "it takes at least four epochs",
            _ => "the runs give no such value",
        }
    }

    pub(super) fn at(self, point: &Point) -> Option<f64> {
        match self {
            Self::Accuracy | Self::MeanAccuracy => point.accuracy,
            Self::Loss | Self::MeanLoss => point.loss,
            Self::Softmax => point.softmax,
            Self::HoldoutLoss | Self::Rise => point.holdout_loss,
            Self::Gap => Some(point.holdout_loss? - point.softmax?),
            _ => None,
        }
    }

    pub(super) fn of(self, Record { epochs, plane, times, parameters, .. }: &Record) -> Option<f64> {
        let over = |points: &[Point]| mean(points.iter().map(|it| self.at(it)).collect::<Option<Vec<_>>>()?);
        let quarter = |number: usize| {
            over(&epochs[epochs.len() * (number - 1) / 4..epochs.len() * number / 4])
                .filter(|_| epochs.len() >= 4)
        };
        match self {
            Self::Accuracy | Self::Loss | Self::Softmax | Self::HoldoutLoss => self.at(epochs.last()?),
            Self::MeanAccuracy | Self::MeanLoss => over(epochs),
            Self::Gap => quarter(4),
            Self::Rise => Some(quarter(4)? - quarter(2)?),
            Self::Spread => Some(plane::Layout::of(plane)?.spread),
            Self::Separation => Some(plane::Layout::of(plane)?.separation),
            Self::Parameters => Some(*parameters as f64),
            Self::Forward => Some((*times)?.forward),
            Self::Backward => Some((*times)?.backward),
            Self::Step => Some((*times)?.step),
            Self::Watts => (*times)?.watts,
        }
    }

    /// What a value is multiplied by for people to read, and its unit then.
    pub(super) fn unit(self) -> (f64, &'static str) {
        match self {
            Self::Accuracy | Self::MeanAccuracy => (100.0, "%"),
            Self::Forward | Self::Backward | Self::Step => (1.0, " ms"),
            Self::Watts => (1.0, " W"),
            _ => (1.0, ""),
        }
    }

    pub(super) fn show_run(self, run: &Record) -> String {
        self.show(self.of(run).and_then(|value| Estimate::of(&[value])), false)
    }

    /// A value, or a difference with its interval.
    pub fn show(self, estimate: Option<Estimate>, is_difference: bool) -> String {
        let Some(Estimate { mean, interval, .. }) = estimate else { return "unmeasured".into() };
        let (scale, unit) = self.unit();
        let decimals = match self {
            Self::Parameters => 0,
            Self::Accuracy | Self::MeanAccuracy | Self::Watts => 1,
            _ if mean != 0.0 && mean.abs() < 0.01 => 4,
            _ => 3,
        };
        let number = |value: f64| match is_difference {
            true => format!("{:+.decimals$}", value * scale),
            false => format!("{:.decimals$}", value * scale),
        };
        let unit = if is_difference && unit == "%" { " points" } else { unit };
        let interval = interval.map(|[low, high]| match is_difference {
            true => format!(" ({} to {})", number(low), number(high)),
            false => format!(" ± {}", number(high - mean)),
        });
        format!("{}{unit}{}", number(mean), interval.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rise_and_the_gap_take_fixed_quarters() {
        let run = |losses: &[f64]| {
            let point = |&loss| Point { holdout_loss: Some(loss), softmax: Some(0.5), ..Point::default() };
            Record { epochs: losses.iter().map(point).collect(), ..Record::default() }
        };
        let long = run(&[9.0, 9.0, 1.0, 2.0, 0.0, 9.0, 3.0, 5.0]);
        assert_eq!([Measure::Rise, Measure::Gap].map(|it| it.of(&long)), [Some(2.5), Some(3.5)]);
        assert_eq!(Measure::Rise.of(&run(&[1.0, 2.0, 3.0])), None);
    }
}

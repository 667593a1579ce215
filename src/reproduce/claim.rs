//! A paper's claim, and what the runs say of it.

use serde::Serialize;

use super::{Estimate, Measure};

pub struct Claim {
    pub text: String,
    /// The paper's figure.
    pub paper: &'static str,
    pub measure: Measure,
    pub arm: String,
    /// The arm whose value is subtracted, seed by seed.
    pub baseline: Option<String>,
    pub expect: Expect,
    /// An earlier claim, without which this one has nothing to be about.
    pub premise: Option<usize>,
}

/// Stands for the paper's figure where the question is our own.
pub const NOT_ASKED: &str = "not in the paper";

/// Where the paper puts the difference.
#[derive(Clone, Copy, Debug)]
pub enum Expect {
    Higher,
    /// By about this much.
    HigherBy(f64),
    Lower,
    /// No farther from zero than this.
    Within(f64),
    /// The figure belongs to a set that cannot be had.
    Untestable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub enum Verdict {
    Supported,
    Contradicted,
    NotResolved,
    Unmeasured,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Supported => "supported",
            Self::Contradicted => "contradicted",
            Self::NotResolved => "not resolved",
            Self::Unmeasured => "unmeasured",
        }
    }
}

impl From<Verdict> for String {
    fn from(verdict: Verdict) -> Self {
        verdict.name().into()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Judgement {
    pub claim: String,
    pub paper: &'static str,
    pub measure: Measure,
    pub arm: String,
    pub baseline: Option<String>,
    /// Of the arm's value less the baseline's, or of its own value where there is no baseline.
    pub ours: Option<Estimate>,
    pub verdict: Verdict,
    pub reason: &'static str,
}

impl Judgement {
    /// Our figure in words, with its interval.
    pub fn figure(&self) -> String {
        match self.ours {
            None if self.verdict != Verdict::Unmeasured => "no value".into(),
            ours => self.measure.show(ours, self.baseline.is_some()),
        }
    }
}

impl Claim {
    /// `differences` has one for each seed that is done, or `None` where a run lacks the measure.
    pub fn judge(&self, differences: &[Option<f64>], diverged: bool, held_out: usize) -> Judgement {
        // A few counts of images often agree by chance, which would give far too narrow an interval.
        let floor = if self.measure == Measure::Accuracy { 1.0 / held_out as f64 } else { 0.0 };
        // Leaving out the seeds that diverged would flatter the arm that they belong to.
        let ours = differences
            .iter()
            .copied()
            .collect::<Option<Vec<f64>>>()
            .and_then(|all| Estimate::with_floor(&all, floor));
        let (verdict, reason) = match ours {
            Some(ours) => self.expect.weigh(ours, self.measure == Measure::Parameters),
            None if differences.is_empty() => (Verdict::NotResolved, "the runs are still to come"),
            None if diverged => (Verdict::NotResolved, "a run diverged, and has no such value"),
            None => (Verdict::Unmeasured, self.measure.needs()),
        };
        let Self { text, paper, measure, arm, baseline, .. } = self;
        let (claim, arm, baseline) = (text.clone(), arm.clone(), baseline.clone());
        Judgement { claim, paper, measure: *measure, arm, baseline, ours, verdict, reason }
    }
}

impl Expect {
    fn weigh(self, ours: Estimate, is_exact: bool) -> (Verdict, &'static str) {
        use Verdict::{Contradicted, NotResolved, Supported};
        let interval = if is_exact { Some([ours.mean; 2]) } else { ours.interval };
        match (self, interval) {
            (Self::Untestable, _) => (NotResolved, "our figure is from another set"),
            (_, None) if ours.seeds == 1 => (NotResolved, "one seed gives no interval"),
            (_, None) => (NotResolved, "all seeds tie, which gives no interval"),
            (Self::Within(margin), Some([low, high])) if -margin <= low && high <= margin => {
                (Supported, "the difference is within the margin")
            }
            (Self::Within(margin), Some([low, high])) if high < -margin || margin < low => {
                (Contradicted, "the two differ")
            }
            (Self::Within(_), _) => (NotResolved, "the interval reaches past the margin"),
            (Self::Lower, Some([low, high])) => Self::Higher
                .weigh(Estimate { interval: Some([-high, -low]), mean: -ours.mean, ..ours }, is_exact),
            (_, Some([_, high])) if high < 0.0 => {
                (Contradicted, "the interval lies on the other side of zero")
            }
            (Self::HigherBy(gain), Some([low, high])) if high < gain => match low > 0.0 {
                true => (Supported, "there is a gain, but less than the paper's"),
                false => (Contradicted, "the interval falls short of the paper's figure"),
            },
            (_, Some([low, _])) if low > 0.0 => (Supported, "the interval lies on the paper's side of zero"),
            _ => (NotResolved, "the interval includes zero"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Expect::*;
    use super::Verdict::*;
    use super::*;

    #[test]
    fn the_verdict_follows_the_interval() {
        for (expect, interval, verdict) in [
            (Higher, [0.1, 2.0], Supported),
            (Higher, [-0.1, 2.0], NotResolved),
            (Higher, [-2.0, -0.1], Contradicted),
            (Lower, [0.1, 2.0], Contradicted),
            (Lower, [-2.0, 0.1], NotResolved),
            (Lower, [-2.0, -0.1], Supported),
            (HigherBy(1.0), [0.1, 0.5], Supported),
            (HigherBy(1.0), [-0.1, 0.5], Contradicted),
            (HigherBy(1.0), [-0.1, 1.5], NotResolved),
            (HigherBy(1.0), [5.0, 9.0], Supported),
            (Within(1.0), [-0.5, 0.5], Supported),
            (Within(1.0), [0.5, 1.5], NotResolved),
            (Within(1.0), [-3.0, -1.5], Contradicted),
            (Untestable, [5.0, 9.0], NotResolved),
        ] {
            let ours =
                Estimate { mean: (interval[0] + interval[1]) / 2.0, interval: Some(interval), seeds: 3 };
            assert_eq!(expect.weigh(ours, false).0, verdict, "{expect:?} {interval:?}");
        }
    }

    #[test]
    fn too_little_evidence_resolves_nothing() {
        let judge = |measure, differences: &[Option<f64>], diverged| {
            let claim = Claim {
                text: String::new(),
                paper: "",
                measure,
                arm: String::new(),
                baseline: None,
                expect: Higher,
                premise: None,
            };
            claim.judge(differences, diverged, 80).verdict
        };
        assert_eq!(judge(Measure::Loss, &[Some(5.0)], false), NotResolved);
        assert_eq!(judge(Measure::Loss, &[Some(5.0); 3], false), NotResolved);
        assert_eq!(judge(Measure::Loss, &[Some(5.0), Some(5.1), Some(4.9), None], true), NotResolved);
        assert_eq!(judge(Measure::Watts, &[None; 3], false), Unmeasured);
        assert_eq!(judge(Measure::Parameters, &[Some(5.0)], false), Supported);
    }
}

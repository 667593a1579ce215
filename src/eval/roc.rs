//! True accepts against false accepts, over every threshold.

/// The most false accepts that are no more than the share `far` of `pairs`. None can be measured below one.
pub(super) fn allowed_accepts(far: f64, pairs: usize) -> usize {
    // 0.29 × 100 is just below 29 in binary.
    (far * pairs as f64 * (1.0 + 1e-12)) as usize
}

#[derive(Clone, Debug, PartialEq)]
pub struct Roc {
    /// The false and the true accepts after each distinct score, from none to all.
    counts: Vec<(usize, usize)>,
    different: usize,
    same: usize,
}

impl Roc {
    /// From each pair's score, and whether it is of one person. `None` unless both kinds occur.
    pub fn new(pairs: impl IntoIterator<Item = (f64, bool)>) -> Option<Self> {
        let mut pairs: Vec<(f64, bool)> = pairs.into_iter().collect();
        pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut counts, mut different, mut same) = (vec![(0, 0)], 0, 0);
        for tied in pairs.chunk_by(|a, b| a.0 == b.0) {
            let matched = tied.iter().filter(|pair| pair.1).count();
            (different, same) = (different + tied.len() - matched, same + matched);
            counts.push((different, same));
        }
        (different > 0 && same > 0).then_some(Self { counts, different, same })
    }

    /// The false-accept and the true-accept rate at each distinct score.
    pub fn points(&self) -> impl Iterator<Item = (f64, f64)> + Clone {
        let rates = |&(wrong, right): &(usize, usize)| {
            (wrong as f64 / self.different as f64, right as f64 / self.same as f64)
        };
        self.counts.iter().map(rates)
    }

    fn segments(&self) -> impl Iterator<Item = ((f64, f64), (f64, f64))> {
        self.points().zip(self.points().skip(1))
    }

    pub fn area(&self) -> f64 {
        self.segments().map(|(from, to)| (to.0 - from.0) * (from.1 + to.1) / 2.0).sum()
    }

    /// Where the straight lines between the points have as many false accepts as false rejects.
    pub fn equal_error_rate(&self) -> f64 {
        let excess = |(false_rate, true_rate): (f64, f64)| false_rate - (1.0 - true_rate);
        let (from, to) =
            self.segments().find(|&(_, to)| excess(to) >= 0.0).expect("the last point is (1, 1)");
        from.0 + (to.0 - from.0) * excess(from) / (excess(from) - excess(to))
    }

    /// The best rate of a threshold whose false-accept rate is at most `far`. `None` if there are too few pairs of
    /// different people to measure that.
    pub fn true_accepts_at(&self, far: f64) -> Option<f64> {
        let allowed = Some(allowed_accepts(far, self.different)).filter(|&allowed| allowed > 0)?;
        let &(_, right) = self.counts.iter().rfind(|&&(wrong, _)| wrong <= allowed)?;
        Some(right as f64 / self.same as f64)
    }
}

#[test]
fn a_small_curve_has_the_figures_worked_by_hand() {
    let scores = [(0.9, true), (0.8, false), (0.7, true), (0.5, true), (0.5, false), (0.3, true)];
    let roc = Roc::new(scores.into_iter().chain([(0.2, false), (0.1, false)])).unwrap();
    assert_eq!(roc.area(), 11.5 / 16.0);
    assert_eq!(roc.equal_error_rate(), 0.375);
    assert_eq!(
        [0.2, 0.25, 0.49, 0.5].map(|far| roc.true_accepts_at(far)),
        [None, Some(0.5), Some(0.5), Some(1.0)]
    );
    assert_eq!(Roc::new([(0.5, true)]), None);
    assert_eq!(allowed_accepts(0.29, 100), 29);
}

//! A curve that takes the same room however long it grows.

/// With more, the noise of single steps would hide the trend and the other runs.
const MOST_BUCKETS: usize = 128;

/// Neighbouring points share a bucket, and the buckets double in size whenever they run out.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    buckets: Vec<Bucket>,
    doublings: u32,
    last: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
struct Bucket {
    count: u64,
    sums: (f64, f64),
    low: f64,
    high: f64,
}

impl Bucket {
    fn with(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            sums: (self.sums.0 + other.sums.0, self.sums.1 + other.sums.1),
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }

    fn mean(&self) -> (f64, f64) {
        (self.sums.0 / self.count as f64, self.sums.1 / self.count as f64)
    }
}

impl Trace {
    pub fn add(&mut self, x: usize, y: Option<impl Into<f64>>) {
        let Some(y) = y.map(Into::into).filter(|y| y.is_finite()) else { return };
        let point = Bucket { count: 1, sums: (x as f64, y), low: y, high: y };
        match self.buckets.last_mut() {
            Some(open) if open.count < 1 << self.doublings => *open = open.with(point),
            _ => self.buckets.push(point),
        }
        if self.buckets.len() > MOST_BUCKETS {
            self.buckets =
                self.buckets.chunks(2).filter_map(|two| two.iter().copied().reduce(Bucket::with)).collect();
            self.doublings += 1;
        }
        self.last = Some(y);
    }

    pub fn last(&self) -> Option<f64> {
        self.last
    }

    pub fn means(&self) -> impl Iterator<Item = (f64, f64)> {
        self.buckets.iter().map(Bucket::mean)
    }

    /// The least and the greatest value of each bucket, so that no spike is lost.
    pub fn spans(&self) -> impl Iterator<Item = (f64, f64, f64)> {
        self.buckets.iter().map(|bucket| (bucket.mean().0, bucket.low, bucket.high))
    }
}

#[test]
fn a_million_points_keep_their_trend_and_their_spike() {
    let mut trace = Trace::default();
    (1..=1_000_000).for_each(|step| trace.add(step, Some(if step == 77 { -5.0 } else { 2.0 * step as f64 })));
    assert!((MOST_BUCKETS / 2..=MOST_BUCKETS).contains(&trace.means().count()));
    assert!(trace.means().skip(1).all(|(x, y)| y == 2.0 * x));
    assert_eq!((trace.spans().next().unwrap().1, trace.last()), (-5.0, Some(2e6)));
}

//! The threshold for a search, in which a stranger gets a chance with every enrolled image.
//!
//! Against N images the rate for one pair has to be N times smaller, which is soon too small to measure. So the
//! cosines of different people are taken to thin out exponentially beyond the threshold, on the scale of atanh.

use crate::files::Threshold;

/// The share of the highest cosines that shows how they thin out.
const TAIL_SHARE: f64 = 0.1;
/// For a model without a measured tail: its usual length, over the threshold.
const USUAL_TAIL: f64 = 0.1;

fn stretched(cosine: f32) -> f64 {
    f64::from(cosine).clamp(-1.0 + 1e-6, 1.0 - 1e-6).atanh()
}

/// The mean by which the highest of two or more cosines exceed the next. It reorders them.
pub fn tail(cosines: &mut [f32]) -> f32 {
    let count = (cosines.len() as f64 * TAIL_SHARE).ceil() as usize;
    let (above, &mut foot, _) = cosines.select_nth_unstable_by(count, |a, b| b.total_cmp(a));
    (above.iter().map(|&cosine| stretched(cosine) - stretched(foot)).sum::<f64>() / count as f64) as f32
}

impl Threshold {
    /// The cosine that the share [`Self::far`] of strangers reach with any of so many images.
    pub fn for_gallery(&self, images: usize) -> f32 {
        if images < 2 {
            return self.similarity;
        }
        let pair = stretched(self.similarity);
        let tail = self.tail.map_or(USUAL_TAIL * pair.abs(), f64::from);
        ((pair + tail * (images as f64).ln()).tanh() as f32).max(self.similarity)
    }
}

#[test]
fn a_search_keeps_the_rate_where_the_tail_is_exponential() {
    // The cosine that this share of the pairs reach.
    let reached_by = |share: f64| (0.2 - 0.05 * share.ln()).tanh() as f32;
    let mut cosines: Vec<f32> = (0..10_000).map(|place| reached_by((f64::from(place) + 0.5) / 1e4)).collect();
    let (similarity, tail) = (reached_by(0.01), Some(tail(&mut cosines)));
    let threshold = Threshold { similarity, class_similarity: None, far: 0.01, tail };
    for images in [2, 35, 1_000_000] {
        assert!((threshold.for_gallery(images) - reached_by(0.01 / images as f64)).abs() < 1e-3, "{images}");
    }
    let unmeasured = Threshold { tail: None, ..threshold };
    assert!(
        [threshold, unmeasured].iter().all(|it| [0, 1].map(|few| it.for_gallery(few)) == [similarity; 2])
    );
    assert!(unmeasured.for_gallery(35) > similarity + 0.1);
}

//! Five-point alignment: turning, scaling and cutting a photo so that the face lies as a template has it.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use image::{DynamicImage, GenericImageView, ImageBuffer, Pixel};
use serde::{Deserialize, Serialize};

use crate::tape::Shape;

/// x and y of the eyes, the nose and the corners of the mouth, each pair from the picture's left to its right.
/// Whole numbers are the centres of pixels.
pub type Points = [[f64; 2]; 5];

const ARCFACE: Points =
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]];
const LIGHTCNN_EYES: [f64; 2] = [72.0, 48.0];
const LIGHTCNN_EYES_TO_MOUTH: f64 = 48.0;
/// The most samples across one pixel of a crop. Only a face of over 3,000 pixels has more pixels than that.
const MAX_SAMPLES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Template {
    /// 112×112, fitted to all five points
    Arcface,
    /// 144×144, with level eyes 48 pixels above the mouth
    Lightcnn,
}

crate::names::display_as_parsed!(Template);

impl Template {
    /// Whether an image of this width and height may be its crop, as it was cut or as a network takes it.
    pub(crate) fn may_have_cut(self, size: (u32, u32), input: Shape) -> bool {
        [self.size(), (input.width as u32, input.height as u32)].contains(&size)
    }

    /// The width and height of its crops.
    pub fn size(self) -> (u32, u32) {
        match self {
            Self::Arcface => (112, 112),
            Self::Lightcnn => (144, 144),
        }
    }

    pub fn of_size(size: (u32, u32)) -> Option<Self> {
        Self::value_variants().iter().copied().find(|template| template.size() == size)
    }

    /// The crop is grey or RGB, as the photo is, and black where it reaches past the photo.
    pub fn align(self, photo: DynamicImage, points: &Points) -> Result<DynamicImage> {
        let (width, height) = photo.dimensions();
        let [x, y] = mean(points);
        ensure!(
            (0.0..f64::from(width)).contains(&x) && (0.0..f64::from(height)).contains(&y),
            "its landmarks lie around ({x:.0}, {y:.0}), outside its {width}×{height} pixels"
        );
        let to_photo = match self {
            Self::Arcface => Similarity::fit(points, &ARCFACE),
            Self::Lightcnn => Similarity::levelling(points),
        }
        .inverse();
        // The eyes and the mouth are some 40 pixels of the crop apart.
        ensure!(
            (0.05..f64::from(width.max(height)) / 20.0).contains(&to_photo.scale()) && misfit(points) < 0.9,
            "its landmarks are not those of a face in its {width}×{height} pixels"
        );
        Ok(match photo.color().has_color() {
            true => warp::<_, 3>(&photo.into_rgb8(), to_photo, self.size()).into(),
            false => warp::<_, 1>(&photo.into_luma8(), to_photo, self.size()).into(),
        })
    }
}

/// How unlike a frontal face the points are, wherever it lies: from 0, to 1 for no likeness at all.
pub(super) fn misfit(points: &Points) -> f64 {
    let fitted = Similarity::fit(points, &ARCFACE);
    let error = |moved: Points| -> f64 {
        moved.as_flattened().iter().zip(ARCFACE.as_flattened()).map(|(a, b)| (a - b).powi(2)).sum()
    };
    // Points that coincide fit nothing, and `min` passes over their NaN.
    (error(points.map(|point| fitted.apply(point))) / error([mean(&ARCFACE); 5])).sqrt().min(1.0)
}

fn mean(points: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|axis| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64)
}

/// As complex numbers, a point z goes to `turn` · z + `shift`.
#[derive(Clone, Copy, Debug)]
struct Similarity {
    turn: [f64; 2],
    shift: [f64; 2],
}

impl Similarity {
    /// The one with this turn that takes `from` to `to`.
    fn through(turn: [f64; 2], from: [f64; 2], to: [f64; 2]) -> Self {
        let turned = Self { turn, shift: [0.0; 2] }.apply(from);
        Self { turn, shift: [to[0] - turned[0], to[1] - turned[1]] }
    }

    /// By least squares.
    fn fit(from: &Points, to: &Points) -> Self {
        let (centre, target) = (mean(from), mean(to));
        let (mut along, mut across, mut spread) = (0.0, 0.0, 0.0);
        for (from, to) in from.iter().zip(to) {
            let (x, y, u, v) =
                (from[0] - centre[0], from[1] - centre[1], to[0] - target[0], to[1] - target[1]);
            along += x * u + y * v;
            across += x * v - y * u;
            spread += x * x + y * y;
        }
        Self::through([along / spread, across / spread], centre, target)
    }

    fn levelling(points: &Points) -> Self {
        let (eyes, mouth) = (mean(&points[..2]), mean(&points[3..]));
        let (x, y) = (points[1][0] - points[0][0], points[1][1] - points[0][1]);
        // Turning by (x, −y) levels the eyes, and leaves the mouth this far below them.
        let drop = x * (mouth[1] - eyes[1]) - y * (mouth[0] - eyes[0]);
        let scale = LIGHTCNN_EYES_TO_MOUTH / drop.max(0.0);
        Self::through([x * scale, -y * scale], eyes, LIGHTCNN_EYES)
    }

    fn apply(self, [x, y]: [f64; 2]) -> [f64; 2] {
        let [cosine, sine] = self.turn;
        [cosine * x - sine * y + self.shift[0], sine * x + cosine * y + self.shift[1]]
    }

    fn scale(self) -> f64 {
        self.turn[0].hypot(self.turn[1])
    }

    fn inverse(self) -> Self {
        let square = self.scale().powi(2);
        Self::through([self.turn[0] / square, -self.turn[1] / square], self.shift, [0.0; 2])
    }
}

type Picture<P> = ImageBuffer<P, Vec<u8>>;

/// Bilinear. A face that shrinks to half or less gets several samples a pixel, since one would alias.
fn warp<P: Pixel<Subpixel = u8>, const CHANNELS: usize>(
    photo: &Picture<P>,
    to_photo: Similarity,
    (width, height): (u32, u32),
) -> Picture<P> {
    let samples = (to_photo.scale() as usize).clamp(1, MAX_SAMPLES);
    let offsets: Vec<f64> = (0..samples).map(|sample| (sample as f64 + 0.5) / samples as f64 - 0.5).collect();
    let (pixels, columns, rows) = (photo.as_chunks::<CHANNELS>().0, photo.width(), photo.height());
    let mut crop = Picture::<P>::new(width, height);
    for (x, y, pixel) in crop.enumerate_pixels_mut() {
        let mut sums = [0.0_f32; CHANNELS];
        for down in &offsets {
            for across in &offsets {
                // One more, so that the cast rounds down just outside the photo too.
                let [u, v] = to_photo.apply([f64::from(x) + across, f64::from(y) + down]).map(|it| it + 1.0);
                let (right, lower) = (u.max(0.0) as u32, v.max(0.0) as u32);
                let [a, b] = [u - f64::from(right), v - f64::from(lower)].map(|share| share.max(0.0) as f32);
                for (row, share) in [(lower.wrapping_sub(1), 1.0 - b), (lower, b)] {
                    for (column, part) in [(right.wrapping_sub(1), 1.0 - a), (right, a)] {
                        if row < rows && column < columns {
                            let levels = pixels[row as usize * columns as usize + column as usize];
                            sums.iter_mut()
                                .zip(levels)
                                .for_each(|(sum, it)| *sum += share * part * f32::from(it));
                        }
                    }
                }
            }
        }
        *pixel = *P::from_slice(&sums.map(|sum| (sum / (samples * samples) as f32 + 0.5) as u8));
    }
    crop
}

#[cfg(test)]
mod tests {
    use image::{GrayImage, Luma};

    use super::*;

    /// A black photo with a soft dot on each point.
    fn dotted(points: &Points, radius: f64) -> DynamicImage {
        let level = |x: u32, y: u32| {
            let distance = |[u, v]: [f64; 2]| (f64::from(x) - u).hypot(f64::from(y) - v);
            let nearest = points.map(distance).into_iter().fold(f64::MAX, f64::min);
            Luma([(255.0 * (-(nearest / radius).powi(2)).exp()) as u8])
        };
        GrayImage::from_fn(500, 400, level).into()
    }

    /// The centre of brightness within 8 pixels of a point.
    fn dot_near(crop: &DynamicImage, [u, v]: [f64; 2]) -> [f64; 2] {
        let pixels = crop.as_luma8().unwrap().enumerate_pixels();
        let near = pixels.map(|(x, y, level)| [f64::from(x), f64::from(y), f64::from(level.0[0])]);
        let near = near.filter(|[x, y, _]| (x - u).hypot(y - v) < 8.0);
        let [x, y, total] =
            near.fold([0.0; 3], |sum, [x, y, it]| [sum[0] + x * it, sum[1] + y * it, sum[2] + it]);
        [x / total, y / total]
    }

    #[test]
    fn a_turned_and_scaled_face_lands_on_each_template() {
        let level = [[52.0, 48.0], [92.0, 48.0], [75.0, 70.0], [60.0, 94.0], [90.0, 98.0]];
        for (template, expected) in [(Template::Arcface, ARCFACE), (Template::Lightcnn, level)] {
            for (angle, scale) in [(0.0_f64, 1.0), (0.4, 0.7), (-2.0, 3.3)] {
                let turn = [scale * angle.cos(), scale * angle.sin()];
                let placed = Similarity::through(turn, mean(&expected), [240.3, 190.6]);
                let points = expected.map(|point| placed.apply(point));
                let crop = template.align(dotted(&points, 2.5 * scale), &points).unwrap();
                assert_eq!(crop.dimensions(), template.size());
                for point in expected {
                    let [x, y] = dot_near(&crop, point);
                    assert!((x - point[0]).hypot(y - point[1]) < 0.1, "{template} at {angle}: {x}, {y}");
                }
            }
        }
    }

    #[test]
    fn past_the_photo_is_black_and_a_large_face_does_not_alias() {
        let stripes = GrayImage::from_fn(400, 400, |x, _| Luma([if x % 4 == 0 { 240 } else { 0 }]));
        let points = ARCFACE.map(|point| point.map(|it| it * 4.01 - 80.0));
        let crop = Template::Arcface.align(stripes.into(), &points).unwrap().into_luma8();
        assert!((0..18).all(|edge| crop[(edge, 60)].0 == [0] && crop[(60, edge)].0 == [0]));
        assert!((22..112).all(|x| crop[(x, 60)].0[0].abs_diff(60) <= 1));
    }

    #[test]
    fn points_that_are_no_face_are_refused() {
        let mut upside_down = ARCFACE;
        upside_down.swap(0, 1);
        upside_down.swap(3, 4);
        let fractions = ARCFACE.map(|point| point.map(|it| it / 112.0));
        let elsewhere = ARCFACE.map(|point| point.map(|it| it + 500.0));
        for points in [[[0.0; 2]; 5], [[f64::NAN; 2]; 5], upside_down, fractions, elsewhere] {
            for template in Template::value_variants() {
                let error = template.align(GrayImage::new(200, 200).into(), &points).unwrap_err();
                assert!(error.to_string().contains("its landmarks"), "{error}");
            }
        }
    }
}

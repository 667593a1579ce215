//! Bringing a decoded image to the size and channels that a network takes.

use clap::ValueEnum;
use image::DynamicImage;
use serde::{Deserialize, Serialize};

use super::Template;
use super::resize::{Filter, Stretch, resize};
use crate::dispatch::vectorised;
use crate::tape::Shape;

/// How an image is brought to the stored size, and its pixels to the network's range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preprocessing {
    /// All of the image, with pixels from 0 to 1
    #[default]
    Stretch,
    /// The central 87.5%, bilinear, less ImageNet's mean and over its deviation
    Torchvision,
    /// The central 95%, bicubic, less ImageNet's mean and over its deviation
    Timm,
}

impl Preprocessing {
    /// How much of the image's shorter side is kept, if its proportions are.
    pub fn crop_share(self) -> Option<f64> {
        match self {
            Self::Stretch => None,
            Self::Torchvision => Some(0.875),
            Self::Timm => Some(0.95),
        }
    }

    /// The mean and deviation of each channel, on pixels from 0 to 1.
    pub fn normalisation(self) -> Option<([f64; 3], [f64; 3])> {
        (self != Self::Stretch).then_some(([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    }
}

/// Images are resized to `stored`, and the network's `input` is the centre of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Framing {
    pub input: Shape,
    pub stored: Shape,
    pub preprocessing: Preprocessing,
    /// What the faces are aligned to: here if they come with landmarks, and else beforehand.
    pub alignment: Option<Template>,
}

impl Framing {
    /// Stretches images to the input itself, with no margin around it.
    pub fn exact(input: Shape) -> Self {
        Self { input, stored: input, preprocessing: Preprocessing::Stretch, alignment: None }
    }

    /// Its alignment, or else the template whose size the training images had.
    pub(crate) fn template(&self, crop_size: Option<(u32, u32)>) -> Option<Template> {
        self.alignment.or(crop_size.and_then(Template::of_size))
    }

    /// Fills `stored`, which has the stored size, from an image of any size and colour type.
    pub(super) fn fit(&self, image: DynamicImage, stored: &mut [u8]) {
        let (height, width, channels) =
            (image.height() as usize, image.width() as usize, self.stored.channels);
        let pixels = if channels == 1 { grey(image) } else { image.into_rgb8().into_raw() };
        if (height, width) == (self.input.height, self.input.width) {
            return self.repeat_edges(&pixels, stored);
        }
        let sides = [width, height].map(|side| side as f64);
        let kept = self
            .preprocessing
            .crop_share()
            .map_or(sides.map(|side| [0.0, side]), |it| self.centre(it, sides));
        let filter =
            if self.preprocessing == Preprocessing::Timm { Filter::Bicubic } else { Filter::Bilinear };
        let stretch =
            |source, [start, length]: [f64; 2], target| Stretch { source, start, length, target, filter };
        let (across, down) =
            (stretch(width, kept[0], self.stored.width), stretch(height, kept[1], self.stored.height));
        resize(&pixels, channels, down, across, stored);
    }

    /// The start and length on each axis of what torchvision keeps, which resizes to whole pixels and then crops.
    fn centre(&self, share: f64, sides: [f64; 2]) -> [[f64; 2]; 2] {
        let kept = [self.stored.width, self.stored.height].map(|side| side as f64);
        let least = kept.map(|side| (side / share).floor());
        let tight = usize::from(least[0] * sides[1] < least[1] * sides[0]);
        [0, 1].map(|axis| {
            let resized = (least[tight] * sides[axis] / sides[tight]).floor();
            let start = ((resized - kept[axis]) / 2.0).round_ties_even() * sides[axis] / resized;
            [start, (kept[axis] * sides[axis] / resized).min(sides[axis] - start)]
        })
    }

    /// Centres an image of the input's size, so that the network sees it unscaled.
    fn repeat_edges(&self, input: &[u8], stored: &mut [u8]) {
        let Shape { height, width, channels } = self.input;
        let [top, left] = [self.stored.height - height, self.stored.width - width].map(|margin| margin / 2);
        for (y, row) in stored.chunks_exact_mut(self.stored.width * channels).enumerate() {
            let own = &input[y.saturating_sub(top).min(height - 1) * width * channels..][..width * channels];
            let (before, rest) = row.split_at_mut(left * channels);
            let (middle, after) = rest.split_at_mut(own.len());
            middle.copy_from_slice(own);
            for (margin, edge) in [(before, &own[..channels]), (after, &own[own.len() - channels..])] {
                margin.iter_mut().zip(edge.iter().cycle()).for_each(|(level, &edge)| *level = edge);
            }
        }
    }
}

/// The `image` crate's own conversion has BT.709's weights, and face models expect BT.601's.
fn grey(image: DynamicImage) -> Vec<u8> {
    if !image.color().has_color() {
        return image.into_luma8().into_raw();
    }
    let colours = image.into_rgb8();
    let colours = colours.as_chunks().0;
    let mut levels = vec![0; colours.len()];
    // Only with wider vectors than every x86 has does the compiler vectorise this loop.
    vectorised!({
        // Copied as one value, a pixel would be gathered byte by byte, which takes over twice as long.
        for (level, &[red, green, blue]) in levels.iter_mut().zip(colours) {
            *level = bt601(red, green, blue);
        }
    });
    levels
}

#[inline(always)]
pub(super) fn bt601(red: u8, green: u8, blue: u8) -> u8 {
    let (red, green, blue) = (u32::from(red), u32::from(green), u32::from(blue));
    ((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8
}

#[cfg(test)]
mod tests {
    use image::{GrayImage, Rgb, RgbImage};

    use super::*;

    fn fitted(framing: Framing, image: impl Into<DynamicImage>) -> Vec<u8> {
        let mut stored = vec![0; framing.stored.elements()];
        framing.fit(image.into(), &mut stored);
        stored
    }

    #[test]
    fn pure_red_becomes_grey_76_and_stays_red_in_colour() {
        let red = RgbImage::from_pixel(5, 7, Rgb([255, 0, 0]));
        assert_eq!(fitted(Framing::exact(Shape::new(2, 2, 1)), red.clone()), [76; 4]);
        assert_eq!(fitted(Framing::exact(Shape::new(1, 2, 3)), red), [255, 0, 0, 255, 0, 0]);
    }

    #[test]
    fn every_colour_type_of_one_picture_agrees() {
        let picture = DynamicImage::from(GrayImage::from_fn(9, 6, |x, y| [(x * 28 + y) as u8].into()));
        let copies: [DynamicImage; 5] = [
            picture.to_luma_alpha8().into(),
            picture.to_luma16().into(),
            picture.to_rgb8().into(),
            picture.to_rgba8().into(),
            picture.to_rgba16().into(),
        ];
        for framing in [1, 3].map(|channels| Framing::exact(Shape::new(4, 4, channels))) {
            for copy in &copies {
                assert_eq!(
                    fitted(framing, copy.clone()),
                    fitted(framing, picture.clone()),
                    "{:?}",
                    copy.color()
                );
            }
        }
    }

    #[test]
    fn an_image_of_the_inputs_size_is_padded_and_not_scaled() {
        let framing = Framing { stored: Shape::new(4, 5, 1), ..Framing::exact(Shape::new(2, 2, 1)) };
        let stored = fitted(framing, GrayImage::from_raw(2, 2, vec![1, 2, 3, 4]).unwrap());
        assert_eq!(stored, [[1, 1, 2, 2, 2], [1, 1, 2, 2, 2], [3, 3, 4, 4, 4], [3, 3, 4, 4, 4]].concat());
    }

    #[test]
    fn shrinking_is_antialiased() {
        let stripes = GrayImage::from_fn(90, 90, |x, _| [if x % 3 == 0 { 240 } else { 0 }].into());
        let stored = fitted(Framing::exact(Shape::new(10, 10, 1)), stripes);
        assert_eq!(stored[51..59], [80; 8]);
    }
}

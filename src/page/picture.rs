//! A face, held within the page.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::{RgbImage, imageops};
use serde::{Deserialize, Serialize};

use crate::tape::Shape;

/// Larger pictures are shrunk to this many pixels on their longer side.
const LONGEST_SIDE: usize = 144;
const QUALITY: u8 = 88;

/// A JPEG file, in Base64.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Picture(String);

impl Picture {
    /// From rows of grey or RGB bytes.
    pub fn new(pixels: &[u8], shape: Shape) -> Result<Self> {
        let Shape { height, width, channels } = shape;
        ensure!(!pixels.is_empty() && pixels.len() == shape.elements(), "the pixels do not fill the picture");
        Self::of(RgbImage::from_fn(width as u32, height as u32, |x, y| {
            let pixel = &pixels[(y as usize * width + x as usize) * channels..];
            [0, 1, 2].map(|channel| pixel[channel % channels]).into()
        }))
    }

    pub fn of(mut image: RgbImage) -> Result<Self> {
        let (width, height) = (image.width() as usize, image.height() as usize);
        if height.max(width) > LONGEST_SIDE {
            let shrunk = |side: usize| (side * LONGEST_SIDE).div_ceil(height.max(width)) as u32;
            image = imageops::thumbnail(&image, shrunk(width), shrunk(height));
        }
        let mut jpeg = Vec::new();
        JpegEncoder::new_with_quality(&mut jpeg, QUALITY).encode_image(&image)?;
        Ok(Self(BASE64_STANDARD.encode(jpeg)))
    }

    pub(super) fn address(&self) -> String {
        format!("data:image/jpeg;base64,{}", self.0)
    }
}

#[test]
fn a_large_picture_is_shrunk_and_keeps_its_colour() {
    let picture = Picture::new(&[200, 40, 40].repeat(300 * 150), Shape::new(300, 150, 3)).unwrap();
    let jpeg = BASE64_STANDARD.decode(picture.address().split_once(',').unwrap().1).unwrap();
    let image = image::load_from_memory(&jpeg).unwrap().into_rgb8();
    assert_eq!(image.dimensions(), (72, 144));
    assert!(image[(9, 9)][0].abs_diff(200) < 4 && image[(9, 9)][1].abs_diff(40) < 4);
    assert!(Picture::new(&[0; 3], Shape::new(2, 2, 1)).is_err());
}

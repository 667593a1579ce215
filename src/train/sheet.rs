//! A contact sheet of what the network will see.

use anyhow::{Result, anyhow};
use image::{Rgb, RgbImage};

use super::Recipe;
use crate::backend::reference::gather;
use crate::data::{Dataset, Sampler, Split};
use crate::tape::{ImageSet, Sample, Shape};

const ROWS: usize = 16;
const COLUMNS: usize = 12;
/// The pixels between two samples, and their colour, which no grey image has.
const GAP: usize = 2;
const BACKDROP: Rgb<u8> = Rgb([40, 60, 100]);

pub struct ContactSheet {
    pub image: RgbImage,
    /// Who is in each row.
    pub people: Vec<String>,
}

impl ContactSheet {
    /// A row for each of some people from across the set, with their first samples of the first epoch.
    pub fn new(data: &Dataset, recipe: &Recipe) -> Result<Self> {
        let split = Split::new(data, recipe.holdout, recipe.seed);
        let sampler = Sampler::new(data, &split.train, recipe.augment, recipe.batch, recipe.seed)?;
        let (classes, rows) = (data.classes.len(), data.classes.len().min(ROWS));
        let shown: Vec<usize> = (0..rows).map(|row| row * classes / rows).collect();
        let epoch = sampler.epoch(0);

        let input @ Shape { height, width, channels } = data.framing.input;
        let corner = |tile: usize, side: usize| GAP + tile * (side + GAP);
        let mut image =
            RgbImage::from_pixel(corner(COLUMNS, width) as u32, corner(rows, height) as u32, BACKDROP);
        for (row, &person) in shown.iter().enumerate() {
            let own = epoch.iter().filter(|sample| sample.label as usize == person);
            let (mut samples, mut pixels) = (Vec::<Sample>::new(), Vec::new());
            for sample in own.take(COLUMNS) {
                pixels.extend(data.image(sample.image as usize).map_err(|image| anyhow!("{image}"))?);
                samples.push(Sample { image: samples.len() as u32, ..*sample });
            }
            let set = ImageSet { count: samples.len(), ..recipe.image_set(data) };
            let batch = gather(&pixels, &set, input, &samples, recipe.seed, row as u32, 0);
            for (column, y, x) in ndarray::indices((samples.len(), height, width)) {
                let level =
                    |channel: usize| (255.0 * batch[(column, y, x, channel % channels)]).round() as u8;
                let (across, down) = (corner(column, width) + x, corner(row, height) + y);
                image.put_pixel(across as u32, down as u32, Rgb([0, 1, 2].map(level)));
            }
        }
        Ok(Self { image, people: shown.into_iter().map(|person| data.classes[person].clone()).collect() })
    }
}

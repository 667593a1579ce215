//! The built-in networks, each written once on the tape.

mod lightcnn;
mod resnet;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::data::{Framing, Preprocessing, Template};
use crate::tape::{Network, Normalisation, Shape};

/// The sides of an input are multiples of this, so that every pool halves them exactly.
const SIDE_MULTIPLE: usize = 16;
const MAX_SIDE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Model {
    /// ResNet-18 with a 3×3, stride-1 first convolution
    Resnet18New,
    /// ResNet-18 as in torchvision
    Resnet18,
    /// LightCNN-29 with level-wise shortcuts
    Lmrn,
    /// LightCNN-29
    Lightcnn29,
    /// LightCNN-29 v2, whose pools add the mean to the maximum
    Lightcnn29v2,
    /// LightCNN-9
    Lightcnn9,
}

impl Model {
    pub const ALL: [Self; 6] = [
        Self::Resnet18New,
        Self::Resnet18,
        Self::Lmrn,
        Self::Lightcnn29,
        Self::Lightcnn29v2,
        Self::Lightcnn9,
    ];

    pub fn is_resnet(self) -> bool {
        matches!(self, Self::Resnet18New | Self::Resnet18)
    }

    /// A LightCNN without level-wise shortcuts.
    pub fn is_plain_lightcnn(self) -> bool {
        !self.is_resnet() && self != Self::Lmrn
    }
}

crate::names::display_as_parsed!(Model);

/// A model with the settings that decide its parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture {
    pub model: Model,
    /// L-MRN's levels of shortcuts, 1 to 4. The other models ignore it.
    pub levels: u8,
    pub input: Shape,
    pub preprocessing: Preprocessing,
}

impl Architecture {
    /// The model as its paper has it.
    pub fn new(model: Model) -> Self {
        let side = if model.is_resnet() { 64 } else { 128 };
        Self { model, levels: 3, input: Shape::new(side, side, 1), preprocessing: Preprocessing::Stretch }
    }

    /// The size that images are stretched to. The input is the centre of that.
    pub fn stored(&self) -> Shape {
        let Shape { height, width, channels } = self.input;
        if self.model.is_resnet() { self.input } else { Shape::new(height / 8 * 9, width / 8 * 9, channels) }
    }

    /// For images that are not aligned.
    pub fn framing(&self) -> Framing {
        Framing { stored: self.stored(), preprocessing: self.preprocessing, ..Framing::exact(self.input) }
    }

    /// What faces are aligned to, unless something else is asked for.
    pub fn template(&self) -> Template {
        let has_arcfaces_size =
            (self.input.width as u32, self.input.height as u32) == Template::Arcface.size();
        if self.model.is_resnet() || has_arcfaces_size { Template::Arcface } else { Template::Lightcnn }
    }

    pub fn check(&self) -> Result<()> {
        let Shape { height, width, channels } = self.input;
        let fits =
            |side: usize| side.is_multiple_of(SIDE_MULTIPLE) && (SIDE_MULTIPLE..=MAX_SIDE).contains(&side);
        ensure!(
            fits(height) && fits(width) && matches!(channels, 1 | 3),
            "the input {} needs sides that are multiples of {SIDE_MULTIPLE}, up to {MAX_SIDE}, and 1 or 3 channels",
            self.input
        );
        ensure!(
            self.preprocessing == Preprocessing::Stretch || (self.model.is_resnet() && channels == 3),
            "the preprocessing of ImageNet's weights needs a ResNet with three channels"
        );
        ensure!((1..=4).contains(&self.levels), "L-MRN has 1 to 4 levels, not {}", self.levels);
        Ok(())
    }

    pub fn network(&self, classes: usize, dropout: f64) -> Result<Network> {
        use lightcnn::Variant;
        self.check()?;
        let normalisation = normalisation(self.preprocessing);
        let resnet = |stem| resnet::network(self.input, normalisation, stem, classes, dropout);
        match self.model {
            Model::Resnet18New => resnet(resnet::FINE_STEM),
            Model::Resnet18 => resnet(resnet::ORIGINAL_STEM),
            Model::Lmrn => {
                lightcnn::network(self.input, Variant::Lmrn { levels: self.levels }, classes, dropout)
            }
            Model::Lightcnn29 => lightcnn::network(self.input, Variant::TwentyNine, classes, dropout),
            Model::Lightcnn29v2 => lightcnn::network(self.input, Variant::TwentyNineV2, classes, dropout),
            Model::Lightcnn9 => lightcnn::network(self.input, Variant::Nine, classes, dropout),
        }
    }
}

pub(crate) fn normalisation(preprocessing: Preprocessing) -> Normalisation {
    preprocessing
        .normalisation()
        .map_or(Normalisation::NONE, |(mean, deviation)| Normalisation { mean, deviation })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tape::Role;

    #[test]
    fn parameter_counts_are_the_published_ones() {
        let counts = [11_167_680, 11_170_240, 12_627_040, 12_573_280, 10_475_872, 5_480_864];
        for (model, expected) in Model::ALL.into_iter().zip(counts) {
            let network = Architecture::new(model).network(40, 0.5).unwrap();
            let backbone = network.parameters().iter().filter(|parameter| parameter.dimensions[0] != 40);
            let trained = backbone.filter(|parameter| parameter.role != Role::Statistic);
            assert_eq!(trained.map(|parameter| parameter.elements()).sum::<usize>(), expected, "{model}");
        }
    }

    #[test]
    fn impossible_inputs_are_refused() {
        for input in
            [Shape::new(100, 64, 1), Shape::new(64, 64, 2), Shape::new(0, 64, 1), Shape::new(2048, 64, 3)]
        {
            let error = Architecture { input, ..Architecture::new(Model::Lmrn) }.network(2, 0.5).unwrap_err();
            assert!(error.to_string().contains(&input.to_string()), "{error}");
        }
    }
}

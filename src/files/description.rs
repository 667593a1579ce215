//! A model file's metadata: all that it takes to use the weights.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::tensor_file::{self, Metadata, VERSION_KEY};
use crate::data::{Framing, Preprocessing, Template};
use crate::models::{Architecture, Model};
use crate::tape::Shape;

const FORMAT_VERSION: &str = "1";
/// How many times larger than the input the stored image may be, on each side.
const MAX_MARGIN: usize = 16;
const CUSTOM: &str = "custom";
const SCALE_KEY: &str = "cosine_scale";
pub(super) const THRESHOLD_KEY: &str = "threshold";

/// The cosine from which two faces count as one person.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Threshold {
    pub similarity: f32,
    /// The same for a face and the classifier's weights for a person.
    pub class_similarity: Option<f32>,
    /// The share of pairs of different people that it was set to accept.
    pub far: f64,
    /// How slowly those pairs thin out above it, for [`Self::for_gallery`]. An older model does not have it.
    pub tail: Option<f32>,
}

impl Threshold {
    pub fn accepts(&self, similarity: f32) -> bool {
        similarity >= self.similarity
    }
}

pub(crate) struct Description {
    /// `None` for a network that is not built in.
    pub architecture: Option<Architecture>,
    pub framing: Framing,
    pub classes: Vec<String>,
    pub crop_size: Option<(u32, u32)>,
    pub threshold: Option<Threshold>,
    /// Of a classifier by cosine.
    pub cosine_scale: Option<f64>,
}

/// The part of `preprocessing` that is read back. The rest follows from it, and is there for other programs.
#[derive(Deserialize)]
struct Preparation {
    resize: String,
    #[serde(default)]
    name: Preprocessing,
    alignment: Option<Template>,
    crop_size: Option<(u32, u32)>,
}

impl Description {
    /// `None` for a file from another program.
    pub fn read(metadata: &Metadata) -> Result<Option<Self>> {
        ensure!(!metadata.contains_key(tensor_file::GALLERY_KEY), "it is a gallery");
        tensor_file::check_version(metadata, FORMAT_VERSION)?;
        metadata
            .contains_key(VERSION_KEY)
            .then(|| Self::parse(metadata).context("its metadata is damaged"))
            .transpose()
    }

    fn parse(metadata: &Metadata) -> Result<Self> {
        let text = |key: &str| metadata.get(key).with_context(|| format!("it has no {key:?}"));
        fn value<T: DeserializeOwned>(key: &str, text: &str) -> Result<T> {
            serde_json::from_str(text).with_context(|| format!("in {key:?}"))
        }
        let Preparation { resize, name: preprocessing, alignment, crop_size } =
            value("preprocessing", text("preprocessing")?)?;
        let (input, stored): (Shape, Shape) = (text("input")?.parse()?, resize.parse()?);
        let holds = |inner: usize, outer: usize| (inner..=inner.saturating_mul(MAX_MARGIN)).contains(&outer);
        let fits = holds(input.height, stored.height) && holds(input.width, stored.width);
        ensure!(fits && input.channels == stored.channels, "an input of {input} is not cut from {stored}");
        let architecture = match text("model")?.as_str() {
            CUSTOM => None,
            name => {
                let model =
                    Model::from_str(name, false).ok().with_context(|| format!("{name:?} is no model"))?;
                let architecture =
                    Architecture { model, levels: text("levels")?.parse()?, input, preprocessing };
                architecture.check()?;
                ensure!(architecture.stored() == stored, "{model} at {input} does not resize to {stored}");
                Some(architecture)
            }
        };
        let threshold = metadata.get(THRESHOLD_KEY).map(|text| value(THRESHOLD_KEY, text)).transpose()?;
        let cosine_scale = metadata.get(SCALE_KEY).map(|text| value(SCALE_KEY, text)).transpose()?;
        let framing = Framing { input, stored, preprocessing, alignment };
        Ok(Self {
            architecture,
            framing,
            classes: value("classes", text("classes")?)?,
            crop_size,
            threshold,
            cosine_scale,
        })
    }

    pub fn metadata(&self) -> Metadata {
        let Framing { input, stored, preprocessing, alignment } = self.framing;
        let levels =
            self.architecture.filter(|built_in| built_in.model == Model::Lmrn).map_or(1, |lmrn| lmrn.levels);
        let (mean, deviation) = preprocessing.normalisation().unzip();
        let mut preparation = json!({
            "name": preprocessing,
            "alignment": alignment,
            "crop_size": self.crop_size,
            "colour": if input.channels == 1 { "grey-bt601" } else { "rgb" },
            "resize": stored.to_string(),
            "filter": if preprocessing == Preprocessing::Timm { "bicubic-antialiased" } else { "bilinear-antialiased" },
            "crop": "centre",
            "crop_share": preprocessing.crop_share(),
            "divide_by": 255,
            "mean": mean,
            "deviation": deviation,
        });
        preparation.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
        let entries = [
            (VERSION_KEY, FORMAT_VERSION.into()),
            ("model", self.architecture.map_or(CUSTOM.into(), |built_in| built_in.model.to_string())),
            ("levels", levels.to_string()),
            ("input", input.to_string()),
            ("preprocessing", preparation.to_string()),
            ("classes", json!(self.classes).to_string()),
        ];
        let threshold = self.threshold.map(|threshold| (THRESHOLD_KEY, json!(threshold).to_string()));
        let scale = self.cosine_scale.map(|scale| (SCALE_KEY, json!(scale).to_string()));
        entries.into_iter().chain(threshold).chain(scale).map(|(key, value)| (key.into(), value)).collect()
    }
}

//! From images to embeddings, a few batches at a time.

use anyhow::{Result, ensure};
use ndarray::{Array2, ArrayView1};
use rayon::prelude::*;

use crate::backend::{Device, Session};
use crate::data::{Framing, Images, Origin, Progress, Template, Unreadable};
use crate::files::SavedModel;
use crate::tape::{
    ImageSet, Job, Loss, Objective, Optimizer, OptimizerKind, Placement, Precision, Sample, Share,
};
use crate::train::scoring::scale_to_unit_length;

/// The pixels in a batch: enough to keep the device busy, and few enough that one image is still quick.
const BATCH_PIXELS: usize = 1 << 17;
const MIN_USUAL_BATCH: usize = 8;
const MAX_USUAL_BATCH: usize = 32;
/// How many images are decoded while those before them go through the network.
const AHEAD: usize = 256;

/// Which views of an image make its embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Views {
    Plain,
    /// The sum of its own embedding and its mirror image's.
    WithMirror,
}

/// A model that is loaded on a device.
pub struct Embedder {
    session: Session,
    framing: Framing,
    /// The template whose size its training images had, where nothing says that they were aligned to it.
    likely: Option<Template>,
    template: Template,
    crop_size: Option<(u32, u32)>,
    width: usize,
}

/// The images that could be read, in their order.
#[derive(Clone, Debug, PartialEq)]
pub struct Embedded {
    /// Raw: not scaled to unit length.
    pub rows: Array2<f32>,
    /// Each row's position among the images.
    pub indices: Vec<usize>,
    pub origins: Vec<Origin>,
    /// Those of the source itself, such as a list's missing files, come first.
    pub unreadable: Vec<Unreadable>,
    /// Why the images may not suit the model, if there is a reason to think so.
    pub doubt: Option<String>,
}

/// Some images, decoded.
#[derive(Default)]
struct Framed {
    pixels: Vec<u8>,
    origins: Vec<Result<Origin, Unreadable>>,
}

impl Embedder {
    /// The batch depends on the model alone, so an image gets the same bits in any company. `None` is the device's
    /// default precision.
    pub fn new(device: &Device, model: &SavedModel, precision: Option<Precision>) -> Result<Self> {
        let batch = (BATCH_PIXELS / model.framing.input.pixels()).clamp(MIN_USUAL_BATCH, MAX_USUAL_BATCH);
        Self::with_batch(device, model, precision, batch)
    }

    /// A batch of 1 answers soonest for one image. The batch changes how the results are rounded.
    pub fn with_batch(
        device: &Device,
        model: &SavedModel,
        precision: Option<Precision>,
        batch: usize,
    ) -> Result<Self> {
        let network = model.network.backbone();
        let set = ImageSet::new(batch, model.framing.stored);
        let job = Job {
            batch,
            precision: device.precision(precision)?,
            objective: Objective::Inference,
            optimizer: Optimizer::new(OptimizerKind::Sgd),
            images: Some(set),
            seed: 0,
            placement: Placement::Arena,
            share: Share::WHOLE,
        };
        let weights = &model.weights[..network.parameters().len()];
        let session = Session::new(device, &network, &job, weights, &vec![0; batch * set.stored.elements()])?;
        let likely = model.template().filter(|_| model.framing.alignment.is_none());
        let width = model.embedding_width();
        let usual = model.architecture.map_or(Template::Arcface, |built_in| built_in.template());
        Ok(Self {
            session,
            framing: model.framing,
            likely,
            template: model.template().unwrap_or(usual),
            crop_size: model.crop_size,
            width,
        })
    }

    /// What images with landmarks are aligned to.
    pub fn template(&self) -> Template {
        self.template
    }

    /// Replaces the weights by others of the same network, with or without its classifier.
    pub(super) fn set_weights(&mut self, weights: &[Vec<f32>]) -> Result<()> {
        self.session.set_weights(&weights[..self.session.plan().layouts().len()])
    }

    /// Fails where [`Self::embed`] would, and else returns the same with rows of no width. It only decodes.
    pub(super) fn rehearse(&self, images: &Images) -> Result<Embedded> {
        let template = Some(self.template);
        let decode = |index| images.picture(index, template).map(|(_, origin)| origin);
        let mut embedded = self.start(images)?;
        self.sort(images, 0, (0..images.len()).into_par_iter().map(decode).collect(), &mut embedded)?;
        let (rows, doubt) =
            (Array2::zeros((embedded.indices.len(), 0)), self.doubt(images, &embedded.origins));
        Ok(Embedded { rows, doubt, ..embedded })
    }

    /// The result before any image is read.
    fn start(&self, images: &Images) -> Result<Embedded> {
        images.settle(Framing { alignment: Some(self.template), ..self.framing })?;
        let unreadable = images.ignored.unreadable.clone();
        Ok(Embedded {
            rows: Array2::default((0, 0)),
            indices: vec![],
            origins: vec![],
            unreadable,
            doubt: None,
        })
    }

    /// Adds what became of the images from number `first` on.
    fn sort(
        &self,
        images: &Images,
        first: usize,
        results: Vec<Result<Origin, Unreadable>>,
        embedded: &mut Embedded,
    ) -> Result<()> {
        for (index, result) in (first..).zip(results) {
            match result {
                Ok(origin) => {
                    self.check_alignment(images, &origin)?;
                    embedded.indices.push(index);
                    embedded.origins.push(origin);
                }
                Err(image) => embedded.unreadable.push(image),
            }
        }
        Ok(())
    }

    /// Fails on an image that is not aligned, if the model's training images were.
    pub fn embed(&mut self, images: &Images, views: Views, progress: Progress) -> Result<Embedded> {
        let framing = Framing { alignment: Some(self.template), ..self.framing };
        let (size, batch) = (framing.stored.elements(), self.session.plan().job.batch);
        let ahead = AHEAD.next_multiple_of(batch);
        let frame = |start: usize| {
            let indices = start.min(images.len())..images.len().min(start + ahead);
            let mut pixels = vec![0; indices.len() * size];
            let each = pixels.par_chunks_mut(size).zip(indices);
            let origins = each.map(|(stored, index)| images.frame(index, framing, stored)).collect();
            Framed { pixels, origins }
        };
        let mut values = Vec::new();
        values.try_reserve_exact(images.len() * self.width)?;
        let mut embedded = self.start(images)?;
        let mut next = frame(0);
        for start in (0..images.len()).step_by(ahead) {
            let Framed { pixels, origins: results } = std::mem::take(&mut next);
            let first = embedded.indices.len();
            self.sort(images, start, results, &mut embedded)?;
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| next = frame(start + ahead));
                embedded.indices[first..].chunks(batch).try_for_each(|part| {
                    let own = part.iter().map(|index| &pixels[(index - start) * size..][..size]);
                    values.extend(self.run(&own.collect::<Vec<_>>().concat(), views)?);
                    progress(part[part.len() - 1] + 1, images.len());
                    anyhow::Ok(())
                })
            })?;
        }
        let rows = Array2::from_shape_vec((embedded.indices.len(), self.width), values)?;
        for (row, origin) in rows.rows().into_iter().zip(&embedded.origins) {
            ensure!(row.dot(&row).is_finite(), "the model overflows on {:?}", origin.name);
        }
        Ok(Embedded { rows, doubt: self.doubt(images, &embedded.origins), ..embedded })
    }

    /// `pixels` has at most a batch of images.
    fn run(&mut self, pixels: &[u8], views: Views) -> Result<Vec<f32>> {
        self.session.set_images(pixels)?;
        let mut view = |mirror| {
            let images = 0..pixels.len() / self.framing.stored.elements();
            let samples: Vec<Sample> =
                images.map(|image| Sample { mirror, ..Sample::clean(image, 0) }).collect();
            self.session.embed(&samples)
        };
        let mut sums = view(0)?;
        if views == Views::WithMirror {
            sums.iter_mut().zip(view(1)?).for_each(|(sum, mirrored)| *sum += mirrored);
        }
        Ok(sums)
    }

    /// Whether the image's size says that it is no crop of the template.
    fn misfits(&self, images: &Images, origin: &Origin, template: Template) -> bool {
        let fits =
            template.may_have_cut(origin.size, self.framing.input) || self.crop_size == Some(origin.size);
        !(fits || images.are_aligned())
    }

    fn check_alignment(&self, images: &Images, origin: &Origin) -> Result<()> {
        let Some(template) = self.framing.alignment else { return Ok(()) };
        let ((width, height), (side, _)) = (origin.size, template.size());
        ensure!(
            !self.misfits(images, origin, template),
            "the model was trained on faces aligned to {template}'s {side}×{side}, and {:?} is {width}×{height}: \
             give --landmarks to align it, or --aligned if it is such a crop at another size",
            origin.name
        );
        Ok(())
    }

    fn doubt(&self, images: &Images, origins: &[Origin]) -> Option<String> {
        let Some(likely) = self.likely else {
            let is_new = images.has_landmarks() && self.framing.alignment.is_none();
            return is_new.then(|| {
                format!(
                    "the faces are aligned to {}, though the model's training images were not",
                    self.template
                )
            });
        };
        let Origin { name, size: (width, height), .. } =
            origins.iter().find(|it| self.misfits(images, it, likely))?;
        let (side, _) = likely.size();
        Some(format!(
            "the model expects aligned crops of {side}×{side}, and {name:?} is {width}×{height}: \
             unaligned photos need --landmarks"
        ))
    }
}

impl Embedded {
    /// Fails, naming them, if more than `most` images could not be read, or if none could.
    pub fn check_unreadable(&self, most: usize) -> Result<()> {
        Unreadable::check(&self.unreadable, self.indices.len(), most)
    }

    pub fn scale_to_unit_length(&mut self) {
        self.rows.rows_mut().into_iter().for_each(scale_to_unit_length);
    }
}

/// The similarity of two embeddings of any length, from −1 to 1.
pub fn cosine(a: ArrayView1<f32>, b: ArrayView1<f32>) -> f32 {
    let length = |vector: ArrayView1<f32>| f64::from(vector.dot(&vector)).sqrt().max(Loss::SMALLEST_LENGTH);
    (f64::from(a.dot(&b)) / (length(a) * length(b))).clamp(-1.0, 1.0) as f32
}

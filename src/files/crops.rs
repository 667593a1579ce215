//! A folder of aligned faces.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::codecs::pnm::{PnmEncoder, PnmSubtype, SampleEncoding};
use image::{DynamicImage, ImageEncoder, ImageFormat};
use rayon::prelude::*;

use super::whole_file;
use crate::data::{Images, Progress, Template, Unreadable, provenance};

const JPEG_QUALITY: u8 = 95;

/// Makes a new folder with a crop for each image that has landmarks, and returns those that it leaves out. It
/// fails if that is most of them.
///
/// A crop keeps its image's name and format, so that lists and pairs still hold. It is a PNG if `all_png` is set,
/// or if its name does not end as a JPEG's or a PGM's does. Each is marked as its photo's, so that a model
/// which was trained on the one is not taken to be new to the other.
pub fn save_crops(
    images: &Images,
    template: Template,
    all_png: bool,
    folder: &Path,
    progress: Progress,
) -> Result<Vec<Unreadable>> {
    whole_file::create_folder(folder, |draft| {
        let done = AtomicUsize::new(0);
        let save = |index| {
            progress(done.fetch_add(1, Ordering::Relaxed) + 1, images.len());
            let (crop, origin) = match images.picture(index, Some(template)) {
                Ok(aligned) => aligned,
                Err(unreadable) => return Ok(Some(unreadable)),
            };
            let own = ImageFormat::from_path(images.name(index)).ok();
            let own =
                own.filter(|&format| !all_png && matches!(format, ImageFormat::Jpeg | ImageFormat::Pnm));
            let place = images.place(index, own.is_none().then_some("png"));
            draft.write(&place, &encode(&crop, own, origin.checksum)?).map(|()| None)
        };
        let left_out: Vec<Option<Unreadable>> =
            (0..images.len()).into_par_iter().map(save).collect::<Result<_>>()?;
        let saved = left_out.iter().filter(|it| it.is_none()).count();
        let left_out: Vec<_> =
            images.ignored.unreadable.iter().cloned().chain(left_out.into_iter().flatten()).collect();
        Unreadable::check(&left_out, saved, saved).map(|()| left_out)
    })
}

fn encode(crop: &DynamicImage, format: Option<ImageFormat>, photo: u64) -> Result<Vec<u8>> {
    fn marked(crop: &DynamicImage, photo: u64, mut encoder: impl ImageEncoder) -> Result<()> {
        encoder.set_exif_metadata(provenance::exif(photo))?;
        Ok(crop.write_with_encoder(encoder)?)
    }
    let mut bytes = Vec::new();
    match format {
        Some(ImageFormat::Jpeg) => {
            marked(crop, photo, JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY))?
        }
        Some(ImageFormat::Pnm) => {
            // Left to itself this encoder writes PAM, which few programs read.
            let kind = if crop.color().has_color() { PnmSubtype::Pixmap } else { PnmSubtype::Graymap };
            crop.write_with_encoder(PnmEncoder::new(&mut bytes).with_subtype(kind(SampleEncoding::Binary)))?;
            bytes.splice(2..2, format!("\n# {}", provenance::mark(photo)).into_bytes());
        }
        _ => marked(crop, photo, PngEncoder::new(&mut bytes))?,
    }
    Ok(bytes)
}

//! A folder of aligned faces.

use std::io::Cursor;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::pnm::{PnmEncoder, PnmSubtype, SampleEncoding};
use image::{DynamicImage, ImageFormat};
use rayon::prelude::*;

use super::whole_file;
use crate::data::{Images, Progress, Template, Unreadable};

const JPEG_QUALITY: u8 = 95;

/// Makes a new folder with a crop for each image that has landmarks, and returns those that it leaves out. It
/// fails if that is most of them.
///
/// A crop keeps its image's name and format, so that lists and pairs still hold. It is a PNG if `all_png` is set,
/// or if the name's ending stands for no format that can hold it.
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
            let crop = match images.picture(index, Some(template)) {
                Ok((crop, _)) => crop,
                Err(unreadable) => return Ok(Some(unreadable)),
            };
            let own = ImageFormat::from_path(images.name(index)).ok();
            let own =
                own.filter(|&format| !all_png && format.writing_enabled() && format != ImageFormat::Gif);
            let place = images.place(index, own.is_none().then_some("png"));
            draft.write(&place, &encode(&crop, own.unwrap_or(ImageFormat::Png))?).map(|()| None)
        };
        let left_out: Vec<Option<Unreadable>> =
            (0..images.len()).into_par_iter().map(save).collect::<Result<_>>()?;
        let saved = left_out.iter().filter(|it| it.is_none()).count();
        let left_out: Vec<_> =
            images.ignored.unreadable.iter().cloned().chain(left_out.into_iter().flatten()).collect();
        Unreadable::check(&left_out, saved, saved).map(|()| left_out)
    })
}

fn encode(crop: &DynamicImage, format: ImageFormat) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match format {
        ImageFormat::Jpeg => crop.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY)),
        // Left to itself this encoder writes PAM, which few programs read.
        ImageFormat::Pnm => {
            let kind = if crop.color().has_color() { PnmSubtype::Pixmap } else { PnmSubtype::Graymap };
            crop.write_with_encoder(PnmEncoder::new(&mut bytes).with_subtype(kind(SampleEncoding::Binary)))
        }
        format => crop.write_to(Cursor::new(&mut bytes), format),
    }?;
    Ok(bytes)
}

//! `facekiln align`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use facekiln::data::{Images, Template};
use facekiln::files::{save_crops, whole_file};
use serde_json::json;

use super::Global;
use super::data::{note_clutter, note_left_out, with_bar};
use super::output::{print, print_json};

#[derive(Args)]
pub struct Arguments {
    /// A photo, a folder of them, a list of paths, or a zip or tar of one
    data: PathBuf,
    /// A file of five points a face, or a folder of .5pt files
    #[arg(long, value_name = "FILE")]
    landmarks: PathBuf,
    /// A new folder, in which each crop gets its photo's name
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// What to align to
    #[arg(long, ignore_case = true, default_value = "arcface")]
    template: Template,
    /// Saves every crop as a PNG, which loses nothing, and not in its photo's format
    #[arg(long)]
    png: bool,
    /// The folder that a list's paths start from [default: the list's own]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

pub fn run(
    Arguments { data, landmarks, out, template, png, root }: Arguments,
    global: &Global,
) -> Result<()> {
    whole_file::check_new_folder(&out)?;
    let images = Images::unlabelled(&data, root.as_deref())?.with_landmarks(&landmarks)?;
    note_clutter(&images.ignored);
    let left_out = with_bar("aligning", |progress| save_crops(&images, template, png, &out, progress));
    let left_out = left_out.with_context(|| format!("cannot align {data:?}"))?;
    note_left_out(&left_out);

    let (count, (width, height)) =
        (images.len() + images.ignored.unreadable.len() - left_out.len(), template.size());
    if global.json {
        let out = out.to_string_lossy();
        return print_json(
            &json!({ "images": count, "unreadable": left_out.len(), "template": template, "out": out }),
        );
    }
    print(format!("saved {count} crops of {template}'s {width}×{height} in {out:?}"))
}

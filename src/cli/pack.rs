//! `facekiln pack`

use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use facekiln::data::{PackSummary, Packing, Preprocessing, Template, is_pack};
use facekiln::files::whole_file;
use facekiln::models::Model;
use facekiln::tape::Shape;
use facekiln::train::{Flags, Settings, StepFlags};
use indicatif::HumanBytes;
use serde_json::json;

use super::data::{DATA_HELP, note_clutter, note_left_out, with_bar};
use super::output::{print, print_json};
use super::signals::Signals;
use super::{Failure, Global};

const FIT: &str = "To resize the images for one network, as train would";

#[derive(Args)]
pub struct Arguments {
    #[arg(help = DATA_HELP)]
    data: PathBuf,
    /// The pack. It replaces an earlier pack, and no other file
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The folder that a list's paths start from [default: the list's own]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Aligns the photos first, by a file of five points a face or a folder of .5pt files
    #[arg(long, value_name = "FILE")]
    landmarks: Option<PathBuf>,
    /// What to align to [default: by model]
    #[arg(long, ignore_case = true, requires = "landmarks")]
    template: Option<Template>,
    /// The network
    #[arg(long, ignore_case = true, help_heading = FIT)]
    model: Option<Model>,
    /// The network's input
    #[arg(long, value_name = "HxWxC", help_heading = FIT)]
    input: Option<Shape>,
    /// How a ResNet's images are scaled
    #[arg(long, ignore_case = true, help_heading = FIT)]
    preprocessing: Option<Preprocessing>,
}

pub fn run(arguments: Arguments, global: &Global) -> Result<(), Failure> {
    let Arguments { data, out, root, landmarks, template, model, input, preprocessing } = arguments;
    let is_fitted = model.is_some() || input.is_some() || preprocessing.is_some();
    let step = StepFlags { model, input, ..StepFlags::default() };
    let flags = Flags {
        data: Some(data.clone()),
        root,
        landmarks,
        template,
        step,
        preprocessing,
        ..Flags::default()
    };
    let settings = Settings::new(flags).map_err(Failure::Usage)?;
    let packing = match is_fitted {
        true => Packing::For(settings.framing()),
        false => Packing::AnyModel(template.unwrap_or(settings.architecture.template())),
    };
    whole_file::check_writable(&out)?;
    if !is_pack(&out) && out.metadata().is_ok_and(|found| found.len() > 0 || !found.is_file()) {
        Err(anyhow!("{out:?} is already there, and is no pack: give another --out"))?;
    }
    if out.canonicalize().is_ok_and(|out| data.canonicalize().is_ok_and(|data| data == out)) {
        Err(anyhow!("{out:?} is the set itself: give another --out"))?;
    }

    let signals = Signals::default();
    let packed = with_bar("packing", |progress| {
        let images = settings.images()?.context("there is no set to pack")?;
        // Killed outright, it would leave a hidden draft as large as the pack.
        signals.catch()?;
        let go_on = |done| {
            progress(done, images.len());
            ensure!(!signals.stop.load(Ordering::Relaxed), "it was stopped");
            Ok(())
        };
        let mut summary = None;
        let fill = |file: &mut _| images.pack(packing, file, go_on).map(|it| summary = Some(it));
        whole_file::replace_with(&out, fill, || Ok(())).with_context(|| format!("cannot pack {data:?}"))?;
        Ok((summary.context("nothing was packed")?, images.ignored))
    });
    signals.obey();
    let (PackSummary { images, classes, bytes, template, fit, unreadable }, ignored) = packed?;
    note_clutter(&ignored);
    note_left_out(&unreadable);

    if global.json {
        let (unreadable, out) = (unreadable.len(), out.to_string_lossy());
        let summary = json!({ "images": images, "classes": classes, "unreadable": unreadable, "bytes": bytes, "out": out });
        return Ok(print_json(&summary)?);
    }
    let aligned = template.map(|template| format!(" aligned to {template}")).unwrap_or_default();
    let resized = fit.map(|fit| format!(", resized for an input of {}", fit.input)).unwrap_or_default();
    Ok(print(format!(
        "packed {images} images of {classes} people{aligned}{resized}: {} in {out:?}",
        HumanBytes(bytes)
    ))?)
}

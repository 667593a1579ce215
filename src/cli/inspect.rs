//! `facekiln inspect`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use facekiln::data::{Augment, Copies, Dataset, Inspection, Template};
use facekiln::models::Model;
use facekiln::tape::Shape;
use facekiln::train::{ContactSheet, Flags, Settings, StepFlags};
use serde::Serialize;

use super::data::{DATA_HELP, clutter, with_bar};
use super::output::{note, print, print_json};
use super::{Failure, Global, note_idle};

/// How many sizes, and how many groups of duplicates, the text lists. The JSON has them all.
const SIZES_LISTED: usize = 4;
const GROUPS_LISTED: usize = 20;
const SHEET: &str = "As for train";

#[derive(Args)]
pub struct Arguments {
    #[arg(help = DATA_HELP)]
    data: PathBuf,
    /// The folder that a list's paths start from [default: the list's own]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Aligns the photos first, by a file of five points a face or a folder of .5pt files
    #[arg(long, value_name = "FILE")]
    landmarks: Option<PathBuf>,
    /// Draws what the network will see, augmentation included
    #[arg(long, value_name = "FILE.png", value_parser = parse_sheet)]
    sheet: Option<PathBuf>,
    /// The network, which brings its input and augmentation [default: resnet18-new]
    #[arg(long, help_heading = SHEET)]
    model: Option<Model>,
    /// The network's input
    #[arg(long, value_name = "HxWxC", help_heading = SHEET)]
    input: Option<Shape>,
    /// What to align to
    #[arg(long, ignore_case = true, help_heading = SHEET)]
    template: Option<Template>,
    /// none, or any of noise,crop,mirror
    #[arg(long, value_name = "LIST", help_heading = SHEET)]
    augment: Option<Augment>,
    /// The deviation of the Gaussian noise
    #[arg(long, value_name = "SIGMA", help_heading = SHEET)]
    noise_sigma: Option<f64>,
    /// The share of pixels that salt and pepper hits
    #[arg(long, value_name = "SHARE", help_heading = SHEET)]
    noise_fraction: Option<f64>,
    /// Decides which samples the sheet shows
    #[arg(long, value_name = "N", help_heading = SHEET)]
    seed: Option<u64>,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    inspection: Inspection,
    /// Who is in each row of the contact sheet, if one was drawn.
    sheet_rows: Option<Vec<String>>,
}

fn parse_sheet(text: &str) -> Result<PathBuf> {
    ensure!(text.to_lowercase().ends_with(".png"), "the sheet is a PNG file, so end its name in .png");
    Ok(text.into())
}

pub fn run(arguments: Arguments, global: &Global) -> Result<(), Failure> {
    let Arguments {
        data: path,
        root,
        landmarks,
        sheet,
        model,
        input,
        template,
        augment,
        noise_sigma,
        noise_fraction,
        seed,
    } = arguments;
    let step = StepFlags { model, input, ..StepFlags::default() };
    let flags = Flags {
        data: Some(path.clone()),
        root,
        landmarks,
        template,
        step,
        augment,
        noise_sigma,
        noise_fraction,
        seed,
        ..Flags::default()
    };
    let settings = Settings::new(flags).map_err(Failure::Usage)?;
    note_idle(&settings);

    let data = with_bar("decoding", |progress| {
        let images = settings.images()?.context("there is no set to inspect")?;
        let own = images.framing().filter(|_| model.is_none() && input.is_none());
        images
            .survey(own.unwrap_or(settings.framing()), progress)
            .with_context(|| format!("cannot inspect {path:?}"))
    })?;
    let inspection = Inspection::new(&data);
    if !global.json {
        print_inspection(&inspection, &data)?;
    }
    let sheet_rows = draw_sheet(sheet, data.for_training(), &settings, global.json)?;
    if global.json {
        print_json(&Report { inspection, sheet_rows })?;
    }
    Ok(())
}

fn draw_sheet(
    path: Option<PathBuf>,
    data: Dataset,
    settings: &Settings,
    is_quiet: bool,
) -> Result<Option<Vec<String>>> {
    let line = |text: String| if is_quiet { Ok(()) } else { row("sheet", text) };
    let Some(path) = path else {
        return line("--sheet FILE.png draws what the network will see".into()).map(|()| None);
    };
    if data.labels.is_empty() {
        note(format!("there is no image to train on, so {path:?} is not drawn"));
        return Ok(None);
    }
    let ContactSheet { image, people } = ContactSheet::new(&data, &settings.recipe)?;
    image.save(&path).with_context(|| format!("cannot write {path:?}"))?;
    line(format!("{path:?}, with a row each for {}", quoted(&people, ", ")))?;
    Ok(Some(people))
}

fn row(title: &str, text: impl AsRef<str>) -> Result<()> {
    print(format!("{title:<12}{}", text.as_ref()))
}

fn quoted(names: &[String], between: &str) -> String {
    names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(between)
}

fn print_inspection(found: &Inspection, data: &Dataset) -> Result<()> {
    row("read as", found.layout.to_string())?;
    match found.held_out_images {
        0 => row("images", found.images.to_string())?,
        held_out => row("images", format!("{}, of which its own split holds out {held_out}", found.images))?,
    }
    let mut people: Vec<_> = found.people.iter().collect();
    people.sort_by_key(|person| person.images);
    row("people", people.len().to_string())?;
    if let (Some(fewest), Some(most)) = (people.first(), people.last()) {
        let spread = match fewest.images == most.images {
            true => most.images.to_string(),
            false => format!(
                "from {} ({:?}) to {} ({:?}), with a median of {}",
                fewest.images,
                fewest.name,
                most.images,
                most.name,
                people[(people.len() - 1) / 2].images
            ),
        };
        row("a person", spread)?;
        let sizes = found.sizes.iter().take(SIZES_LISTED);
        let mut sizes: Vec<_> =
            sizes.map(|size| format!("{} of {}×{}", size.images, size.width, size.height)).collect();
        sizes.extend(more(found.sizes.len(), SIZES_LISTED));
        row("sizes", sizes.join(", "))?;
    }

    let (within, across) = (found.duplicates_within_people, found.duplicates_across_people);
    row("duplicates", format!("{}: {within} within a person, {across} across people", found.duplicates))?;
    for Copies { images, people, crosses_split } in found.duplicate_groups.iter().take(GROUPS_LISTED) {
        let people = if people.len() > 1 {
            format!(", filed under {}", quoted(people, " and "))
        } else {
            String::new()
        };
        let sides = if *crosses_split { ", on both sides of the split" } else { "" };
        print(format!("  {}{people}{sides}", quoted(images, " = ")))?;
    }
    if let Some(more) = more(found.duplicate_groups.len(), GROUPS_LISTED) {
        print(format!("  {more}"))?;
    }
    row("unreadable", found.unreadable.to_string())?;
    found.unreadable_files.iter().try_for_each(|image| print(format!("  {image}")))?;
    clutter(&data.ignored).map_or(Ok(()), |clutter| row("ignored", clutter))
}

fn more(count: usize, listed: usize) -> Option<String> {
    (count > listed).then(|| format!("and {} more, which --json lists", count - listed))
}

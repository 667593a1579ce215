//! `facekiln eval`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use facekiln::data::Images;
use facekiln::eval::{Identification, Pairs, Roc, Sheet, Trained, Verification, Views};
use facekiln::files::{SavedModel, whole_file};
use facekiln::page::percent;
use serde_json::{Value, json};

use super::data::note_left_out;
use super::faces::{self, Alignment};
use super::output::{note, print, print_json};
use super::{Failure, Global, pages};

/// How many pairs of confused people the terminal and the JSON get.
const CONFUSIONS_PRINTED: usize = 5;
const CONFUSIONS_IN_JSON: usize = 20;

#[derive(Args)]
pub struct Arguments {
    /// A model that train or import saved
    model: PathBuf,
    /// A labelled set of faces, the images of --pairs, or InsightFace's .bin
    #[arg(required_unless_present = "pairs")]
    data: Option<PathBuf>,
    /// Scores these pairs: LFW's pairs.txt, lines of `path path 0|1`, or a .bin
    #[arg(long, value_name = "FILE")]
    pairs: Option<PathBuf>,
    /// The page of charts and mistakes [default: eval-NAME.html beside the model]
    #[arg(long, value_name = "FILE.html")]
    out: Option<PathBuf>,
    /// The folder that the paths start from, where DATA is a list [default: the list's own]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    #[command(flatten)]
    alignment: Alignment,
}

/// A result in each of its forms.
struct Shown {
    json: Value,
    lines: Vec<String>,
    warnings: Vec<String>,
    page: String,
}

struct Test<'a> {
    arguments: &'a Arguments,
    global: &'a Global,
    model: &'a SavedModel,
    trained: Trained,
    subtitle: String,
}

pub fn run(arguments: Arguments, global: &Global) -> Result<(), Failure> {
    let Arguments { model: path, data, pairs, out, root, .. } = &arguments;
    let source = pairs.as_ref().or(data.as_ref()).expect("the parser asks for one");
    let is_packed = Pairs::are_packed_in(source);
    if data.is_none() && !is_packed {
        return Err(Failure::Usage(anyhow!(
            "give the folder of the images that {source:?} names, after the model"
        )));
    }
    out.as_deref().map_or(Ok(()), pages::check_path)?;
    let model = SavedModel::read(path)?;
    let subtitle = format!("{} on {}", path.display(), source.display());
    let test = Test {
        arguments: &arguments,
        global,
        trained: Trained::beside(path, &model)?,
        model: &model,
        subtitle,
    };
    let Shown { mut json, lines, warnings, page } = match data {
        Some(data) if pairs.is_some() && !is_packed => {
            test.verify(Pairs::read(source, data, root.as_deref())?, source)
        }
        _ if is_packed => test.verify(Pairs::unpack(source)?, source),
        _ => test.identify(source),
    }?;

    warnings.iter().for_each(|warning| note(format!("warning: {warning}")));
    let name = source.file_stem().unwrap_or("data".as_ref());
    let saved = match out {
        Some(out) => whole_file::replace(out, page.as_bytes()).map(|()| Some(out.clone()))?,
        None => pages::save_as_free(&path.with_file_name(format!("eval-{}", name.display())), &page)
            .inspect_err(|error| {
                note(format!("warning: there is no page, for which --out names another place: {error:#}"))
            })
            .ok(),
    };
    if global.json {
        json["page"] = json!(saved.map(|path| path.to_string_lossy().into_owned()));
        return Ok(print_json(&json)?);
    }
    Ok(lines.into_iter().chain(saved.map(|path| format!("page      {path:?}"))).try_for_each(print)?)
}

impl Test<'_> {
    fn identify(&self, data: &Path) -> Result<Shown, Failure> {
        let images =
            Images::open(data, self.arguments.root.as_deref()).map_err(|error| match data.is_file() {
                true => anyhow!("{error:#}. A file of pairs goes after --pairs, with its images as DATA"),
                false => error,
            });
        let images = self.arguments.alignment.apply(images?)?;
        let mut embedder = faces::embedder(self.model, self.global)?;
        let cannot_score = || format!("cannot score {data:?}");
        let embedded = faces::embed_set(&mut embedder, &images, Views::Plain).with_context(cannot_score)?;
        let result =
            Identification::new(self.model, &self.trained, &images, &embedded).with_context(cannot_score)?;

        let (count, seen, confusions) = (result.answers.len(), result.overlap.images(), result.confusions());
        let mut lines = vec![
            format!("top-1     {} of {count} images of {} people", percent(result.top(1)), result.people()),
            format!("top-5     {}", percent(result.top(5))),
        ];
        if let (Some(seen @ 1..), Some(unseen)) = (seen, result.unseen_accuracy()) {
            lines.push(format!(
                "unseen    {} of the {} images that were not trained on",
                percent(unseen),
                count - seen
            ));
        }
        let confused = confusions.iter().take(CONFUSIONS_PRINTED);
        lines.extend(
            confused.map(|it| format!("confused  {} of {:?} with {:?}", it.images, it.person, it.named)),
        );
        let json = json!({
            "method": result.method,
            "accuracy": result.top(1),
            "top5": result.top(5),
            "images": count,
            "people": result.people(),
            "unreadable": embedded.unreadable.len(),
            "people_without_class": result.strangers.len(),
            "images_without_class": result.strangers.values().sum::<usize>(),
            "overlap": { "people": result.overlap.people.len(), "images": seen },
            "unseen_accuracy": result.unseen_accuracy(),
            "confused": confusions[..confusions.len().min(CONFUSIONS_IN_JSON)],
        });
        let warnings = result.warnings();
        let on_page = [&warnings[..], embedded.doubt.as_slice()].concat();
        let sheet = Sheet { subtitle: &self.subtitle, warnings: &on_page, template: embedder.template() };
        Ok(Shown { json, lines, page: sheet.identification(&result, &images), warnings })
    }

    fn verify(&self, pairs: Pairs, source: &Path) -> Result<Shown, Failure> {
        let pairs = Pairs { images: self.arguments.alignment.apply(pairs.images)?, ..pairs };
        let mut embedder = faces::embedder(self.model, self.global)?;
        let cannot_score = || format!("cannot score {source:?}");
        let embedded =
            faces::embed(&mut embedder, &pairs.images, Views::WithMirror).with_context(cannot_score)?;
        let result = pairs.verify(&embedded).with_context(cannot_score)?;
        note_left_out(&embedded.unreadable);

        let (overlap, scored) = (pairs.overlap(&self.trained, &embedded), result.scored().count());
        let json = json!({
            "method": "pairs",
            "accuracy": result.accuracy(),
            "deviation": result.deviation(),
            "folds": result.folds.iter().map(|fold| fold.accuracy).collect::<Vec<_>>(),
            "threshold": result.threshold(),
            "eer": result.roc.as_ref().map(Roc::equal_error_rate),
            "auc": result.roc.as_ref().map(Roc::area),
            "true_accepts": result.true_accepts().map(|(far, tar)| json!({ "far": far, "tar": tar })),
            "pairs": scored,
            "skipped_pairs": result.pairs.len() - scored,
            "images": embedded.indices.len(),
            "unreadable": embedded.unreadable.len(),
            "overlap": { "people": overlap.people.len(), "images": overlap.images() },
        });
        let warnings: Vec<String> = result.warnings().into_iter().chain(overlap.warning()).collect();
        let on_page = [&warnings[..], embedded.doubt.as_slice()].concat();
        let sheet = Sheet { subtitle: &self.subtitle, warnings: &on_page, template: embedder.template() };
        Ok(Shown {
            json,
            lines: verification_lines(&result),
            page: sheet.verification(&result, &pairs),
            warnings,
        })
    }
}

fn verification_lines(result: &Verification) -> Vec<String> {
    let (accuracy, deviation) = (percent(result.accuracy()), percent(result.deviation()));
    let (folds, pairs) = (result.folds.len(), result.scored().count());
    let mut lines =
        vec![format!("accuracy  {accuracy} ± {deviation} over {folds} folds of {pairs} pairs in all")];
    let Some(roc) = &result.roc else { return lines };
    lines.push(format!("EER       {}", percent(roc.equal_error_rate())));
    lines.extend(result.true_accepts().map(|(far, rate)| match rate {
        Some(rate) => format!("accepts   {} at a false-accept rate of {far}", percent(rate)),
        None => format!("accepts   unknown at {far}, a rate too small to measure on these pairs"),
    }));
    lines
}

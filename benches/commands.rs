//! Times each command that reads a set or a model, and its library call, on generated faces of three sizes.
//! It prints Markdown, with the better of two runs in milliseconds.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use facekiln::backend::{Device, DeviceChoice};
use facekiln::data::{Framing, Images, Inspection, Packing, Progress, Template, generated_faces};
use facekiln::eval::{
    Embedded, Embedder, Gallery, Identification, Pairs, Strangers, Trained, Views, save_npy,
};
use facekiln::files::{Outputs, SavedModel, export_onnx, save_crops};
use facekiln::models::{Architecture, Model};
use facekiln::tape::Shape;
use facekiln::train::{Length, ModelFile, Recipe, Trainer};

const PEOPLE: [usize; 3] = [40, 1000, 10_000];
const IMAGES_EACH: usize = 10;
const QUIET: Progress = &|_, _| {};
const TRAIN: &str = "train faces --model resnet18 --input 16x16x1 --steps 20";

/// A command's words, and the same through the library. Both write to `out`, if anywhere.
type Case = (&'static str, fn() -> Result<()>);

const CASES: [Case; 11] = [
    ("inspect faces --input 16x16x1", || {
        let found = Inspection::new(&open("faces")?.survey(architecture().framing(), QUIET)?);
        ensure!(found.unreadable == 0);
        Ok(())
    }),
    ("pack faces --input 16x16x1 --out out/pack", || {
        let file = File::create("out/pack")?;
        open("faces")?.pack(Packing::For(architecture().framing()), &file, |_| Ok(()))?;
        Ok(file.sync_all()?)
    }),
    ("align faces --landmarks points.txt --out out/crops", || {
        let images = open("faces")?.with_landmarks("points.txt".as_ref())?;
        save_crops(&images, Template::Arcface, false, "out/crops".as_ref(), QUIET).map(drop)
    }),
    ("train faces --model resnet18 --input 16x16x1 --steps 20 --out out/run", || {
        let data = &open("faces")?.read(architecture().framing(), QUIET)?;
        let network = &architecture().network(data.classes.len(), 0.0)?;
        let recipe = Recipe { length: Length::Steps(20), ..Recipe::default() };
        let outcome =
            &Trainer::new(&Device::open(DeviceChoice::Cpu)?, network, data, &recipe)?.run(|_| Ok(()))?;
        ModelFile { architecture: Some(architecture()), network, data, outcome }.save("out/model".as_ref())
    }),
    ("embed MODEL faces --out out/rows.npy", || {
        save_npy(&embed(&model()?, &open("faces")?, Views::Plain)?, "out/rows.npy".as_ref()).map(drop)
    }),
    ("eval MODEL faces --out out/page.html", || {
        let (model, images) = (model()?, open("faces")?);
        Identification::new(&model, &trained(&model)?, &images, &embed(&model, &images, Views::Plain)?)
            .map(drop)
    }),
    ("eval MODEL faces --pairs pairs.txt --out out/page.html", || {
        let pairs = Pairs::read("pairs.txt".as_ref(), "faces".as_ref(), None)?;
        pairs.verify(&embed(&model()?, &pairs.images, Views::WithMirror)?).map(drop)
    }),
    ("calibrate MODEL others", || {
        let model = model()?;
        let trained = trained(&model)?;
        let strangers = Strangers::choose(open("others")?, &trained, 0.01)?;
        strangers
            .calibrate(&model, &trained, &embed(&model, &strangers.images, Views::Plain)?, 0.01)
            .map(drop)
    }),
    ("enroll MODEL faces --gallery out/gallery", || {
        let (model, images) = (model()?, open("faces")?);
        let names: Vec<&str> = (0..images.len()).map(|index| images.person(index)).collect();
        let rows = embed(&model, &images, Views::Plain)?.rows;
        Gallery::enroll("out/gallery".as_ref(), &model, &names, rows.view()).map(drop)
    }),
    ("identify MODEL others/q0 --gallery gallery", || {
        let model = model()?;
        let rows = embed(&model, &Images::at(&["others/q0"])?, Views::Plain)?.rows;
        Gallery::open("gallery".as_ref(), &model)?.nearest(rows.view()).map(drop)
    }),
    ("export MODEL --out out/model.onnx", || {
        export_onnx(&model()?, Outputs::EmbeddingAndLogits, "out/model.onnx".as_ref())
    }),
];

const MODEL: &str = "run/model.safetensors";

fn architecture() -> Architecture {
    Architecture { input: Shape::new(16, 16, 1), ..Architecture::new(Model::Resnet18) }
}

fn open(set: &str) -> Result<Images> {
    Images::open(set.as_ref(), None)
}

fn model() -> Result<SavedModel> {
    SavedModel::read(MODEL.as_ref())
}

fn trained(model: &SavedModel) -> Result<Trained> {
    Trained::beside(MODEL.as_ref(), model)
}

fn embed(model: &SavedModel, images: &Images, views: Views) -> Result<Embedded> {
    Embedder::new(&Device::open(DeviceChoice::Cpu)?, model, None)?.embed(images, views, QUIET)
}

fn command(line: &str) -> Result<()> {
    let mut program = Command::new(env!("CARGO_BIN_EXE_facekiln"));
    let output = program.args(line.replace("MODEL", MODEL).split(' ')).args(["--device", "cpu"]).output()?;
    ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Fills the current folder. `others` are strangers, and there is a pair for every fifth image.
fn prepare(people: usize) -> Result<()> {
    let (mut points, mut pairs) = (String::new(), String::new());
    for (folder, seed) in [("faces/p", 1), ("others/q", 2)] {
        let faces = generated_faces(people, IMAGES_EACH, Framing::exact(Shape::new(32, 32, 1)), seed);
        for (index, pixels) in faces.images().enumerate() {
            let name = format!("{folder}{}/{}.pgm", index / IMAGES_EACH, index % IMAGES_EACH);
            fs::create_dir_all(Path::new(&name).with_file_name(""))?;
            fs::write(&name, [b"P5 32 32 255\n", pixels].concat())?;
            points += &format!("{name} 11 13 21 13 16 19 12 24 20 24\n");
        }
    }
    for person in 0..people {
        pairs += &format!(
            "p{person}/0.pgm p{person}/1.pgm 1\np{person}/2.pgm p{}/3.pgm 0\n",
            (person + 1) % people
        );
    }
    fs::write("points.txt", points)?;
    fs::write("pairs.txt", pairs)?;
    command(&format!("{TRAIN} --out run"))?;
    command("enroll MODEL faces --gallery gallery")
}

fn milliseconds(work: impl Fn() -> Result<()>) -> Result<u128> {
    let once = || {
        fs::create_dir("out")?;
        let started = Instant::now();
        let elapsed = work().map(|()| started.elapsed().as_millis());
        fs::remove_dir_all("out")?;
        elapsed
    };
    Ok(once()?.min(once()?))
}

fn main() -> Result<()> {
    let mut rows = CASES.map(|(line, _)| format!("| `{line}` |"));
    for people in PEOPLE {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        std::env::set_current_dir(&folder)?;
        prepare(people)?;
        for (row, (line, call)) in rows.iter_mut().zip(CASES) {
            *row += &format!(" {} / {} |", milliseconds(|| command(line))?, milliseconds(call)?);
        }
    }
    let sizes = PEOPLE.map(|people| format!("{} images", people * IMAGES_EACH));
    println!("| Command / library call | {} |\n|---|---|---|---|\n{}", sizes.join(" | "), rows.join("\n"));
    Ok(())
}

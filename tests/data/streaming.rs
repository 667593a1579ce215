//! Sets that are decoded as the steps need them.

use std::sync::Arc;

use facekiln::backend::{Device, DeviceChoice};
use facekiln::data::{Images, Loader, Sampler, Split};
use facekiln::tape::{Layer, Sample, Tape};
use facekiln::train::{Event, Length, Recipe, Trainer, TrainingState};
use image::GrayImage;

use super::common::{Finished, simulate};
use super::*;

const SHAPE: Shape = Shape::new(2, 2, 1);
const TINY: &str = "--input 16x16x1 --steps 5 --batch-size 4 --json";

/// Enough different images for several chunks an epoch.
fn many() -> Images {
    let workspace = Workspace::new();
    let image =
        |key: u64| [&b"P5 2 2 255 "[..], &[(key % 5 * 60) as u8, key as u8, (key >> 8) as u8, 9]].concat();
    let keyed: Vec<_> =
        (0..5000).map(|key| (key, recordio::record(&[(key % 5) as f32], &image(key)))).collect();
    let (file, index) = recordio::records(&keyed);
    workspace.write("train.rec", file);
    workspace.write("train.idx", index);
    Images::open(&workspace.path("train.rec"), None).unwrap()
}

#[test]
fn a_streamed_run_has_the_bits_of_one_in_memory_and_resumes_to_them() {
    let mut tape = Tape::new();
    let image = tape.image(SHAPE);
    let embedding = tape.linear(image, Layer::new("embedding", 8));
    let network = tape.classify(embedding, 0.0, Layer::new("classifier", 5)).unwrap();
    let recipe = Recipe { length: Length::Steps(60), batch: 200, holdout: 450, ..Recipe::default() };
    let (device, framing) = (Device::open(DeviceChoice::Cpu).unwrap(), Framing::exact(SHAPE));
    let train = |data: &Dataset, from: Option<TrainingState>| {
        let mut trainer = Trainer::new(&device, &network, data, &recipe).unwrap();
        from.into_iter().for_each(|state| trainer.restore(state).unwrap());
        let split = trainer.split().clone();
        (trainer.run(|_| Ok(())).unwrap(), split)
    };
    let streamed = many().stream(framing, &|_, _| {}).unwrap();
    let expected = train(&many().read(framing, &|_, _| {}).unwrap(), None);
    assert!(streamed.is_streamed() && streamed.pixels.is_empty());
    assert!(train(&streamed, None) == expected);

    let mut states = Vec::new();
    let stop = false.into();
    let saving =
        facekiln::train::Saving { every: 17.try_into().ok(), period: std::time::Duration::MAX, stop: &stop };
    let trainer = Trainer::new(&device, &network, &streamed, &recipe).unwrap();
    let save = |state, _| {
        states.push(state);
        Ok(())
    };
    assert!(trainer.run_saving(saving, |_: Event| Ok(()), save).unwrap() == expected.0);
    assert_eq!(states.len(), 3);
    assert!(states.into_iter().all(|state| train(&streamed, Some(state)) == expected));
}

/// The spot checks at the start decode every second image of so many, from the first on.
fn with_faults() -> (Workspace, Dataset) {
    let workspace = Workspace::new();
    for number in 0..300_u16 {
        let image = [&b"P5 2 2 255 "[..], &number.to_le_bytes(), &[7, 7]].concat();
        let is_cut = [11, 13, 299].contains(&number);
        let person = ["a", "b", "c"][usize::from(number >= 150) + usize::from(number == 299)];
        workspace.write(&format!("f/{person}/{number:03}.pgm"), &image[..image.len() - usize::from(is_cut)]);
    }
    let copy = GrayImage::from_raw(2, 2, vec![20, 0, 7, 7]).unwrap();
    copy.save_with_format(workspace.path("f/a/031.pgm"), image::ImageFormat::Png).unwrap();
    let data =
        Images::open(&workspace.path("f"), None).unwrap().stream(Framing::exact(SHAPE), &|_, _| {}).unwrap();
    (workspace, data)
}

fn load(loader: &Arc<Loader>, samples: Vec<Sample>) -> Result<Vec<(u32, u32, Vec<u8>)>> {
    let (chunks, mut loaded) = (loader.start(samples, 7)?, Vec::new());
    while let Some(chunk) = chunks.wait()? {
        let each = chunk.samples.iter().zip(chunk.pixels.chunks(4));
        loaded.extend(each.map(|(sample, pixels)| (sample.image, sample.label, pixels.to_vec())));
        chunks.give_back(chunk);
    }
    Ok(loaded)
}

#[test]
fn a_damaged_image_or_a_copy_of_a_held_out_one_is_named_once_and_gives_way_repeatably() {
    let (_workspace, data) = with_faults();
    assert_eq!((data.labels.len(), data.ignored.unreadable.len()), (300, 0));
    let (holdout, train) = (0..300).partition(|index| [12, 13, 20].contains(index));
    let mut split = Split { train, holdout, people_with_too_few: 0 };
    let loader = Arc::new(Loader::new(&data, &mut split).unwrap().unwrap());
    assert_eq!(split.holdout, [12, 20]);

    let samples = Sampler::new(&data, &split.train, Default::default(), 10, 0).unwrap().epoch(0);
    let loaded = load(&loader, samples.clone()).unwrap();
    for (sample, (image, label, pixels)) in samples.iter().zip(&loaded) {
        match sample.image {
            11 => assert_eq!(*image, 14),
            31 => assert_eq!(*image, 32),
            299 => assert!(*image < 299 && split.train.contains(&(*image as usize))),
            own => assert_eq!(*image, own),
        }
        assert_eq!(
            (*label as usize, pixels),
            (data.labels[*image as usize], &data.image(*image as usize).unwrap())
        );
    }
    let named = loader.left_out();
    assert!(named.iter().map(|image| image.path.file_stem().unwrap()).eq(["011", "013", "031", "299"]));
    assert!(named[2].cause.contains("held-out"), "{}", named[2]);
    assert_eq!((load(&loader, samples).unwrap(), loader.left_out()), (loaded, vec![]));
}

#[test]
fn a_file_that_changes_or_goes_stops_the_run() {
    let (workspace, data) = with_faults();
    let loader = Arc::new(Loader::new(&data, &mut Split::new(&data, 0, 0)).unwrap().unwrap());
    workspace.write("f/a/001.pgm", dot(1));
    std::fs::remove_file(workspace.path("f/a/002.pgm")).unwrap();
    for (image, cause) in [(1, "001.pgm\" has changed"), (2, "002.pgm\" can no longer be read")] {
        let error = load(&loader, vec![data.sample(image)]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_thread_count_changes_nothing_and_the_wait_for_input_is_recorded() {
    let (workspace, _) = with_faults();
    let models = [1, 3].map(|threads| {
        let flags = "--device cpu --input 16x16x1 --epochs 1 --batch-size 100 --model lightcnn9 --stream";
        let finished = workspace.run(&format!("train f --out {threads} --threads {threads} {flags}"));
        finished
            .assert_ends(0, &["is streamed", "leaving out \"f/a/011.pgm\"", "leaving out \"f/c/299.pgm\""]);
        workspace.read(&format!("{threads}/model.safetensors"))
    });
    assert!(models[0] == models[1]);
    let timing: serde_json::Value = serde_json::from_slice(&workspace.read("1/timings.jsonl")).unwrap();
    assert!(timing["waiting"].as_f64().unwrap() > 0.0);
    assert!(String::from_utf8(workspace.read("1/report.html")).unwrap().contains("Wait for input"));
    assert!(String::from_utf8(workspace.read("1/config.toml")).unwrap().contains("stream = true"));
    workspace.run("train f --out 1 --resume").assert_ends(0, &["already finished"]);
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn a_gpu_gets_the_same_images_through_pinned_memory() {
    let workspace = Workspace::with_faces(&[3, 3]);
    let models = ["false", "true"].map(|streams| {
        let line =
            format!("train faces --out {streams} --stream={streams} --model lightcnn9 --device cuda {TINY}");
        Finished::from(simulate(&mut workspace.command(&line.replace("--steps 5", "--steps 2")), 80)).json();
        workspace.read(&format!("{streams}/model.safetensors"))
    });
    assert!(models[0] == models[1]);
}

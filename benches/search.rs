//! Searches of a gallery of random faces, from opening its file to the names.
//!
//! `cargo bench --bench search -- 1000000/` runs a part. A million faces take 2.6 GB of disk, and 5 GB of memory
//! to enrol at once.

use criterion::{Criterion, SamplingMode};
use facekiln::eval::Gallery;
use facekiln::files::SavedModel;
use facekiln::models::{Architecture, Model};
use facekiln::random::{Purpose, Random};
use ndarray::Array2;

/// No number is negative, as in a ResNet's embeddings, so all are alike and many come near the best.
fn faces(count: usize, width: usize, seed: u64) -> Array2<f32> {
    let mut random = Random::new(seed, Purpose::Validation, 0);
    Array2::from_shape_simple_fn((count, width), || random.uniform().powi(2) as f32)
}

fn main() {
    let architecture = Architecture::new(Model::Resnet18New);
    let network = architecture.network(2, 0.0).unwrap();
    let model = SavedModel {
        architecture: Some(architecture),
        weights: network.starting_weights(0),
        network,
        framing: architecture.framing(),
        classes: vec!["a".into(), "b".into()],
        steps: 0,
        crop_size: None,
        threshold: None,
    };
    let (folder, width) =
        (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), model.embedding_width());
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("search");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (enrolled, queries) in [(1000, 1), (100_000, 1), (1_000_000, 1), (1_000_000, 100)] {
        let (path, queries) = (folder.path().join(enrolled.to_string()), faces(queries, width, 1));
        group.bench_function(format!("{enrolled}/{}", queries.nrows()), |bencher| {
            if !path.exists() {
                let names: Vec<String> =
                    (0..enrolled).map(|image| format!("person {}", image / 10)).collect();
                Gallery::enroll(&path, &model, &names, faces(enrolled, width, 0).view()).unwrap();
            }
            bencher.iter(|| Gallery::open(&path, &model).unwrap().nearest(queries.view()).unwrap().len());
        });
    }
    group.finish();
    criterion.final_summary();
}

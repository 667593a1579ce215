//! The loader alone: how many samples of an epoch it hands over in a second. It prints one line of JSON.
//!
//! `cargo bench --bench loader -- DATA [train's flags] [--samples N]`

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use facekiln::data::{Loader, Sampler, Split};
use facekiln::train::{Flags, Settings};

/// Three batches of 512, as `lmrn` is fed.
const CHUNK: usize = 1536;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[arg(long, default_value_t = 100_000)]
    samples: usize,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Arguments { flags, samples: most, .. } = Arguments::parse();
    if flags.data.is_none() {
        eprintln!("the loader's benchmark needs a set: cargo bench --bench loader -- DATA");
        return Ok(());
    }
    let (settings, started) = (Settings::new(Flags { stream: Some(true), ..flags })?, Instant::now());
    let (data, recipe) = (settings.dataset()?, settings.recipe);
    let mut split = Split::new(&data, recipe.holdout, recipe.seed);
    let loader = Arc::new(Loader::new(&data, &mut split)?.context("the set is not streamed")?);
    let mut samples = Sampler::new(&data, &split.train, recipe.augment, recipe.batch, recipe.seed)?.epoch(0);
    samples.truncate(most);

    let (opening, count, started) = (started.elapsed().as_secs_f64(), samples.len(), Instant::now());
    let chunks = loader.start(samples, CHUNK)?;
    while let Some(chunk) = chunks.wait()? {
        chunks.give_back(chunk);
    }
    let rate = count as f64 / started.elapsed().as_secs_f64();
    println!(
        "{}",
        serde_json::json!({ "opening_seconds": opening, "samples": count, "images_per_second": rate })
    );
    Ok(())
}

//! Chooses each product's kernel by checking and timing the candidates on the card itself.

mod cache;
mod child;
mod fixture;
mod search;
mod worker;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Choice, Gpu, Kernels, Product};
use crate::backend::Team;
use crate::tape::Plan;
use cache::{Cache, Findings};
use child::Child;
use search::{Layer, Search};
pub use worker::serve_tuner;

/// How a device tunes its kernels.
#[derive(Clone, Debug)]
pub struct Tuner {
    /// The `facekiln` program of this same build, which tries the kernels in a process of its own.
    pub program: PathBuf,
    /// The folder that keeps the choices between runs.
    pub cache: Option<PathBuf>,
    /// An earlier run's choices, which come before the cache.
    pub recorded: Option<Tuned>,
    /// Receives each message for the user.
    pub report: fn(&str),
}

/// The kernels that one job ran on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tuned {
    /// The model of card, and the build of the kernels.
    pub card: String,
    /// By precision and product.
    pub choices: BTreeMap<String, Choice>,
}

impl Tuner {
    /// The hidden command of `program` that calls [`serve_tuner`].
    pub const COMMAND: &str = "try-kernels";

    /// With the cache in `FACEKILN_CACHE` or else the user's cache folder, and messages on standard error.
    pub fn new(program: PathBuf) -> Self {
        let named = |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
        let usual = named("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let cache = named("FACEKILN_CACHE").or(usual.map(|folder| folder.join("facekiln")));
        Self { program, cache, recorded: None, report: |message| eprintln!("{message}") }
    }

    /// Rank 0 chooses for all ranks with its model of card, so that its record repeats the run.
    pub(in crate::backend) fn choose(
        &self,
        gpu: &Gpu,
        plan: &Plan,
    ) -> Result<(HashMap<Product, Choice>, Tuned)> {
        let (team, mut own) = (Team::sharing(Some(gpu), plan.job.share), None);
        let record =
            team.broadcast(|| Ok(serde_json::to_vec(&own.insert(self.choose_alone(gpu, plan)).1)?))?;
        let recorded = Some(serde_json::from_slice(&record)?);
        Ok(own.unwrap_or_else(|| Self { recorded, ..self.clone() }.choose_alone(gpu, plan)))
    }

    /// Always has an answer: what cannot be tuned gets its default among the `mma` kernels.
    fn choose_alone(&self, gpu: &Gpu, plan: &Plan) -> (HashMap<Product, Choice>, Tuned) {
        let (card, layers) = (gpu.model_and_build(), layers(gpu, plan));
        let cache = Cache::new(self.cache.as_deref(), &format!("{card}, driver {}", gpu.driver), self.report);
        let mut findings = cache.read();
        let recorded = self.fitting_records(&card, &layers, &findings);
        let is_open = |layer: &&Layer| {
            !recorded.contains_key(&layer.product) && !findings.passed.contains_key(&layer.cache_key())
        };
        let open: Vec<&Layer> = layers.iter().filter(is_open).collect();
        if !open.is_empty() {
            if let Err(error) = self.tune(gpu, plan, &open, &mut findings) {
                (self.report)(&format!("tuning failed, so this run takes the default kernels: {error:#}"));
            }
            findings = cache.merge(findings);
        }

        let mut tuned = Tuned { card, choices: BTreeMap::new() };
        let mut choices = HashMap::new();
        for layer in &layers {
            let choice = recorded.get(&layer.product).unwrap_or_else(|| findings.best(layer));
            tuned.choices.insert(layer.name.clone(), choice.clone());
            choices.insert(layer.product, choice.clone());
        }
        (choices, tuned)
    }

    /// Even where it fails, the kernels that it dropped stay dropped.
    fn tune(&self, gpu: &Gpu, plan: &Plan, layers: &[&Layer], findings: &mut Findings) -> Result<()> {
        (self.report)(&format!("tuning the kernels of {} passes, once for this card", layers.len()));
        let mut child = Child::new(&self.program, gpu, plan.job.precision)?;
        let search = Search::new(layers, &mut findings.dropped, &self.report);
        let passed = search.run(&mut child)?;
        findings.passed.extend(layers.iter().map(|layer| layer.cache_key()).zip(passed));
        Ok(())
    }

    fn fitting_records(&self, card: &str, layers: &[Layer], findings: &Findings) -> HashMap<Product, Choice> {
        let mut fitting = HashMap::new();
        let Some(recorded) = &self.recorded else { return fitting };
        if recorded.card != card {
            self.ignore_records(card);
            return fitting;
        }
        for layer in layers {
            match recorded.choices.get(&layer.name) {
                Some(choice) if findings.allows(layer, choice) => {
                    fitting.insert(layer.product, choice.clone());
                }
                Some(Choice { kernel, parts }) => (self.report)(&format!(
                    "ignoring the recorded kernel {kernel} in {parts} parts: it cannot run {} here",
                    layer.name
                )),
                None => {}
            }
        }
        fitting
    }

    pub(in crate::backend) fn ignore_records(&self, device: &str) {
        if let Some(Tuned { card, .. }) = &self.recorded {
            (self.report)(&format!(
                "ignoring the recorded kernels: they are for {card}, and this is {device}"
            ));
        }
    }
}

/// Each of the plan's products once, those with the most multiplications in all first.
fn layers(gpu: &Gpu, plan: &Plan) -> Vec<Layer> {
    let precision = plan.job.precision;
    let mut costs: HashMap<Product, usize> = HashMap::new();
    for product in plan.instructions().iter().filter_map(|it| Product::of(it, plan.job.batch)) {
        *costs.entry(product).or_default() += product.shape.sums.elements() * product.shape.depth();
    }
    let layer = |&product: &Product| Layer {
        product,
        name: format!("{precision} {product}"),
        ranked: product.ranked(gpu.card, precision),
        untuned: product.choose(gpu.card, precision, Some(Kernels::Mma)),
    };
    let mut layers: Vec<Layer> = costs.keys().map(layer).collect();
    layers.sort_by_cached_key(|layer| (Reverse(costs[&layer.product]), layer.name.clone()));
    layers
}

impl Layer {
    /// Other candidates make it another question.
    fn cache_key(&self) -> String {
        let candidates: Vec<_> =
            self.ranked.iter().map(|(_, choice)| (&choice.kernel, choice.parts)).collect();
        format!("{} {}", self.name, digest(candidates))
    }
}

impl Findings {
    fn allows(&self, layer: &Layer, choice: &Choice) -> bool {
        let usable = |(family, it): &(Kernels, Choice)| {
            it == choice && (*family == Kernels::Plain || !self.dropped.contains(&it.kernel))
        };
        layer.ranked.iter().any(usable)
    }

    fn best<'a>(&'a self, layer: &'a Layer) -> &'a Choice {
        let mut passed = self.passed.get(&layer.cache_key()).into_iter().flatten();
        let fallback = || layer.default(|kernel| !self.dropped.contains(kernel));
        passed.find(|choice| self.allows(layer, choice)).unwrap_or_else(fallback)
    }
}

/// The same from run to run of one program.
pub(super) fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

//! Named f32 tensors in PyTorch's layouts.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

/// Tensors that are fetched one at a time, so that they need not fit in memory together.
pub trait Tensors {
    /// Each one's name and dimensions.
    fn list(&self) -> Listing;

    fn fetch(&self, name: &str) -> Result<Cow<'_, [f32]>>;

    /// Those that `rename` has a name for.
    fn copy_as(&self, rename: impl Fn(&str) -> Option<&str>) -> Result<NamedTensors> {
        let mut copy = NamedTensors::default();
        for (name, dimensions) in self.list().0 {
            if let Some(new_name) = rename(&name) {
                copy.insert(new_name.into(), &dimensions, self.fetch(&name)?.into_owned());
            }
        }
        Ok(copy)
    }
}

/// Something for each of some tensors, which a reader ticks off.
#[derive(Clone, Debug, PartialEq)]
pub struct Named<T>(pub BTreeMap<String, T>);

/// Their dimensions.
pub type Listing = Named<Vec<usize>>;
pub type NamedTensors = Named<HostTensor>;

#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    pub dimensions: Vec<usize>,
    pub values: Vec<f32>,
}

impl HostTensor {
    fn check(&self, name: &str) -> Result<()> {
        let Self { dimensions, values } = self;
        let is_whole = values.len() == dimensions.iter().product::<usize>();
        ensure!(is_whole, "its tensor {name:?} is not {dimensions:?}");
        Ok(())
    }
}

impl<T> Default for Named<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Named<T> {
    fn remove(&mut self, name: &str, needed: &[usize], dimensions: fn(&T) -> &[usize]) -> Result<T> {
        let found = self.0.remove(name).with_context(|| missing(name))?;
        let own = dimensions(&found);
        ensure!(own == needed, "its tensor {name:?} is {own:?}, where the network needs {needed:?}");
        Ok(found)
    }

    pub(crate) fn get(&self, name: &str) -> Result<&T> {
        self.0.get(name).with_context(|| missing(name))
    }

    /// Fails if any is left.
    pub fn finish(self) -> Result<()> {
        let Some(name) = self.0.keys().next() else { return Ok(()) };
        bail!("the network has no use for its tensor {name:?}")
    }
}

impl<T> Named<(Vec<usize>, T)> {
    pub(crate) fn dimensions(&self) -> Listing {
        Named(self.0.iter().map(|(name, (dimensions, _))| (name.clone(), dimensions.clone())).collect())
    }
}

fn missing(name: &str) -> String {
    format!("it has no tensor {name:?}")
}

impl Listing {
    /// Removes a tensor, which has to be there with these dimensions.
    pub(super) fn tick_off(&mut self, name: &str, dimensions: &[usize]) -> Result<()> {
        self.remove(name, dimensions, |own| own).map(drop)
    }
}

impl NamedTensors {
    pub fn insert(&mut self, name: String, dimensions: &[usize], values: Vec<f32>) {
        self.0.insert(name, HostTensor { dimensions: dimensions.into(), values });
    }

    /// Removes a tensor, which has to be there with these dimensions.
    pub fn take(&mut self, name: &str, dimensions: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.remove(name, dimensions, |tensor| &tensor.dimensions)?;
        tensor.check(name).map(|()| tensor.values)
    }

    /// Like [`Self::take`], for weights.
    pub fn take_finite(&mut self, name: &str, dimensions: &[usize]) -> Result<Vec<f32>> {
        let values = self.take(name, dimensions)?;
        ensure!(all_finite(&values), "its tensor {name:?} is not finite");
        Ok(values)
    }
}

impl Tensors for NamedTensors {
    fn list(&self) -> Listing {
        Named(self.0.iter().map(|(name, tensor)| (name.clone(), tensor.dimensions.clone())).collect())
    }

    fn fetch(&self, name: &str) -> Result<Cow<'_, [f32]>> {
        let tensor = self.get(name)?;
        tensor.check(name).map(|()| Cow::from(&tensor.values))
    }
}

/// It never stops early, which lets it use vector instructions.
fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

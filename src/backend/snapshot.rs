//! All that a session carries from one step to the next, in a form that no device's layout shapes.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::inspect::centre_tensor;
use super::tensors::{Listing, Named, NamedTensors, Tensors};
use super::{NonFinite, Session};
use crate::tape::instruction::{Instruction, Tensor};
use crate::tape::{Buffer, Role, StepState};

const WEIGHTS: &str = "weights.";
const CENTRES: &str = "centres";
const MOVED: &str = "centres_moved";
const CENTRES_AT_ONCE: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot<T = NamedTensors> {
    /// The steps taken, which also key the random numbers.
    pub step: u32,
    /// Improved Adam's shared rate memory.
    pub remembered_rate: f64,
    /// Each parameter as `weights.NAME`, the optimizer's state as `first.NAME` and so on, and the centres.
    pub tensors: T,
}

impl<T: Tensors> Snapshot<T> {
    /// The network's parameters under their own names. For improved Adam they are the look-ahead point.
    pub fn into_weights(self) -> Result<NamedTensors> {
        self.tensors.copy_as(|name| name.strip_prefix(WEIGHTS))
    }

    /// The same, with every tensor in memory.
    pub fn copied(&self) -> Result<Snapshot> {
        let tensors = self.tensors.copy_as(|name| Some(name))?;
        Ok(Snapshot { step: self.step, remembered_rate: self.remembered_rate, tensors })
    }
}

/// Where a tensor lies on the device.
#[derive(Clone, Copy)]
enum Home {
    Weights(usize),
    /// A parameter's share of one of the optimizer's buffers.
    State(usize, Buffer),
    Centres(Tensor),
    Moved(Buffer),
}

/// A session's tensors, which stay on its device until they are fetched.
pub struct LiveTensors<'a> {
    session: RefCell<&'a mut Session>,
    homes: Named<(Vec<usize>, Home)>,
}

impl Tensors for LiveTensors<'_> {
    fn list(&self) -> Listing {
        self.homes.dimensions()
    }

    fn fetch(&self, name: &str) -> Result<Cow<'_, [f32]>> {
        let ((dimensions, home), session) = (self.homes.get(name)?, &mut **self.session.borrow_mut());
        Ok(Cow::Owned(match *home {
            Home::Weights(index) => session.read_parameter(index, session.plan.weights.exact)?,
            Home::State(index, buffer) => session.read_parameter(index, buffer)?,
            Home::Moved(buffer) => session.read::<u8>(buffer)?.into_iter().map(f32::from).collect(),
            Home::Centres(centres) => {
                let mut values = Vec::with_capacity(dimensions.iter().product());
                for (_, piece) in centre_pieces(centres) {
                    values.extend(session.read_tensor(piece, dimensions[1])?);
                }
                values
            }
        }))
    }
}

/// Runs of classes, each with its rows.
fn centre_pieces(Tensor { buffer, shape }: Tensor) -> impl Iterator<Item = (Range<usize>, Tensor)> {
    let classes = buffer.len / shape.channels;
    (0..classes).step_by(CENTRES_AT_ONCE).map(move |first| {
        let end = classes.min(first + CENTRES_AT_ONCE);
        (first..end, Tensor { buffer: buffer.slice(first * shape.channels..end * shape.channels), shape })
    })
}

impl Session {
    /// A copy of [`Self::lend`].
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        self.lend()?.copied()
    }

    /// Fails with [`NonFinite`] where there is nothing sound to go on from.
    pub fn lend(&mut self) -> Result<Snapshot<LiveTensors<'_>>> {
        let StepState { step, failed, .. } = self.state()?;
        ensure!(failed == 0, NonFinite { step: failed as usize });
        for index in 0..self.plan.layouts().len() {
            NonFinite::check_weights(
                &vec![self.read_parameter(index, self.plan.weights.exact)?],
                step as usize,
            )?;
        }
        let homes = Named(
            self.homes().into_iter().map(|(name, dimensions, home)| (name, (dimensions, home))).collect(),
        );
        let remembered_rate = self.remembered_rate;
        Ok(Snapshot { step, remembered_rate, tensors: LiveTensors { session: RefCell::new(self), homes } })
    }

    /// Takes a snapshot of the same network, loss and optimizer, from any device and precision. After a
    /// failure the session may hold a part of it, and is of no more use.
    pub fn restore(
        &mut self,
        Snapshot { step, remembered_rate, tensors }: Snapshot<impl Tensors>,
    ) -> Result<()> {
        let (homes, mut listing) = (self.homes(), tensors.list());
        homes.iter().try_for_each(|(name, dimensions, _)| listing.tick_off(name, dimensions))?;
        listing.finish()?;
        for (name, dimensions, home) in homes {
            let values = tensors.fetch(&name)?;
            match home {
                Home::Weights(index) => self.set_parameter(index, &values)?,
                Home::State(index, buffer) => self.write_parameter(index, &[buffer], &values)?,
                Home::Moved(buffer) => {
                    self.write(buffer, &values.iter().map(|&it| u8::from(it != 0.0)).collect::<Vec<_>>())?
                }
                Home::Centres(centres) => {
                    let width = dimensions[1];
                    for (classes, piece) in centre_pieces(centres) {
                        self.write_tensor(piece, width, &values[classes.start * width..classes.end * width])?;
                    }
                }
            }
        }
        self.remembered_rate = remembered_rate;
        self.write(self.plan.feed.state, &[StepState { step, slot: 0, failed: 0 }])
    }

    /// Each tensor's name, dimensions and home.
    fn homes(&self) -> Vec<(String, Vec<usize>, Home)> {
        let parameters = self.network.parameters().iter().enumerate();
        let mut homes: Vec<_> = (parameters.clone())
            .map(|(index, it)| (format!("{WEIGHTS}{}", it.name), it.dimensions.clone(), Home::Weights(index)))
            .collect();
        for (prefix, buffer) in self.optimizer_state() {
            for (index, it) in parameters.clone().filter(|(_, it)| it.role != Role::Statistic) {
                homes.push((
                    format!("{prefix}.{}", it.name),
                    it.dimensions.clone(),
                    Home::State(index, buffer),
                ));
            }
        }
        if let Some(distances) = self.plan.distances {
            let (classes, width) =
                (self.network.classes(), self.network.shape(self.network.embedding()).channels);
            homes.push((CENTRES.into(), vec![classes, width], Home::Centres(centre_tensor(distances))));
            homes.push((MOVED.into(), vec![classes], Home::Moved(distances.moved)));
        }
        homes
    }

    /// The flat buffers that the optimizer keeps. Checkpoints hold them under these names.
    fn optimizer_state(&self) -> Vec<(&'static str, Buffer)> {
        let updates = self.plan.instructions().iter().filter_map(|instruction| match instruction {
            Instruction::Update(it) => Some([
                ("first", Some(it.first)),
                ("second", it.second),
                ("peak", it.peak),
                ("velocity", it.velocity),
                ("rate_memory", it.rate_memory),
            ]),
            _ => None,
        });
        updates.flatten().filter_map(|(name, buffer)| Some((name, buffer?))).collect()
    }
}

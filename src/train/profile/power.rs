//! A card's mean power, from NVML's counter of energy.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;

use crate::backend::Device;

const POLL: Duration = Duration::from_millis(10);

/// A moment, and the counter's millijoules then.
type Reading = (Instant, u64);

/// The library and its name for the card, unless either is missing.
pub struct Meter(Option<(Nvml, String)>);

impl Meter {
    /// NVML numbers cards in its own order and ignores `CUDA_VISIBLE_DEVICES`, so only the UUID is safe. A MIG
    /// slice has its whole card's UUID, and no counter of its own.
    pub fn open(device: &Device) -> Self {
        let is_slice = device.card_name().is_some_and(|name| name.contains(" MIG "));
        Self(
            device
                .card_uuid()
                .filter(|_| !is_slice)
                .and_then(|uuid| Some((Nvml::init().ok()?, nvml_name(uuid)))),
        )
    }

    pub fn watts_during<T>(&self, work: impl FnOnce() -> T) -> (T, Option<f64>) {
        match self.0.as_ref().and_then(|(nvml, name)| nvml.device_by_uuid(name.as_str()).ok()) {
            Some(card) => poll_during(|| card.total_energy_consumption().ok(), work),
            None => (work(), None),
        }
    }
}

fn nvml_name(uuid: [u8; 16]) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-"))
}

/// Another thread reads the counter, so that the card never waits for a reading.
fn poll_during<T>(read: impl Fn() -> Option<u64> + Send, work: impl FnOnce() -> T) -> (T, Option<f64>) {
    thread::scope(|scope| {
        let (working, ended) = mpsc::channel::<()>();
        let poller = scope.spawn(move || {
            let mut readings = Vec::new();
            while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                let millijoules = read()?;
                readings.push((Instant::now(), millijoules));
            }
            mean_watts(&readings)
        });
        let result = work();
        drop(working);
        (result, poller.join().ok().flatten())
    })
}

/// The counter moves only every 20 to 100 ms, so this goes from its first move to its last.
fn mean_watts(readings: &[Reading]) -> Option<f64> {
    let mut moves = readings.windows(2).filter(|pair| pair[0].1 != pair[1].1).map(|pair| pair[1]);
    let (first, last) = (moves.next()?, moves.next_back()?);
    Some(last.1.checked_sub(first.1)? as f64 / 1e3 / (last.0 - first.0).as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn power_is_taken_between_moves_of_the_counter() {
        let start = Instant::now();
        let watts = |joules: &[u64]| {
            let readings =
                (0..).zip(joules).map(|(second, it)| (start + Duration::from_secs(second), it * 1000));
            mean_watts(&readings.collect::<Vec<_>>())
        };
        assert_eq!(watts(&[0, 0, 900, 900, 900, 1800, 1800, 1800, 2700, 2700]), Some(300.0));
        assert_eq!([watts(&[]), watts(&[5, 5, 5]), watts(&[5, 6, 6]), watts(&[5, 6, 1])], [None; 4]);
    }

    #[test]
    fn a_counter_that_fails_leaves_the_power_unmeasured() {
        let (reading, was_read) = mpsc::channel();
        let fail = move || reading.send(()).ok().and(None);
        assert_eq!(poll_during(fail, || was_read.recv().is_ok()), (true, None));
    }

    #[test]
    fn the_card_is_named_as_nvml_names_it() {
        let uuid = std::array::from_fn(|index| index as u8 * 0x11);
        assert_eq!(nvml_name(uuid), "GPU-00112233-4455-6677-8899-aabbccddeeff");
    }
}

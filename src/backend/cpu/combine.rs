//! What joins the passes of a step. The CPU takes all of them itself, so each one counts.

use rayon::prelude::*;

use super::TASK_ELEMENTS;
use super::memory::Frame;
use crate::tape::instruction::Combine;

pub fn run(it: &Combine, frame: &Frame) {
    let (state, share) = (frame.state(), frame.job().share);
    let (pass, last) = (share.pass(*state), share.passes() - 1);
    match *it {
        Combine::Rewind { values, kept } => {
            let (from, to) = if pass == 0 { (values, kept) } else { (kept, values) };
            frame.write::<f32>(to).copy_from_slice(frame.read(from));
        }
        Combine::Add { values, sums, weight } => {
            let [values, sums] =
                [values, sums].map(|it| frame.write::<f32>(it).par_chunks_mut(TASK_ELEMENTS));
            values.zip(sums).for_each(|(values, sums)| {
                for (value, sum) in values.iter_mut().zip(&mut *sums) {
                    *sum = *value * weight as f32 + if pass == 0 { 0.0 } else { *sum };
                }
                if pass == last {
                    values.copy_from_slice(sums);
                }
            });
        }
        Combine::File { own, all } => {
            frame.write::<f32>(all)[pass * own.len..][..own.len].copy_from_slice(frame.read(own));
        }
        Combine::Next => state.slot += u32::from(pass < last),
    }
}

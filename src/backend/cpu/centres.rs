//! The move of the class centres.

use super::memory::Frame;
use super::scratch::{Needs, Scratch};
use crate::tape::instruction::MoveCentres;

pub fn needs(it: &MoveCentres) -> Needs {
    Needs { wide: it.count(), ..Needs::default() }
}

pub fn write_row(row: &mut [f32], label: u32, length: f64, embedding: &[f32]) {
    let [low, high] = bytemuck::cast(length);
    let header: [f32; MoveCentres::HEADER] = [f32::from_bits(label), 0.0, low, high];
    row[..header.len()].copy_from_slice(&header);
    row[header.len()..].copy_from_slice(embedding);
}

fn feature(row: &[f32], column: usize) -> f64 {
    f64::from(row[MoveCentres::HEADER + column]) / bytemuck::cast::<_, f64>([row[2], row[3]])
}

pub fn run(it: &MoveCentres, frame: &Frame, scratch: &mut Scratch) {
    let rows = frame.read::<f32>(it.rows);
    let (centres, moved) = (frame.write::<f32>(it.centres), frame.write::<u8>(it.moved));
    let row = |index: u32| &rows[index as usize * it.pitch()..][..it.pitch()];
    let order: &mut [[u32; 2]] = bytemuck::cast_slice_mut(&mut scratch.wide[..it.count()]);
    for (index, entry) in (0..).zip(&mut *order) {
        *entry = [row(index)[0].to_bits(), index];
    }
    order.sort_unstable();
    for members in order.chunk_by(|one, other| one[0] == other[0]).filter(|it| it[0][0] != MoveCentres::NONE)
    {
        let (class, share) = (members[0][0] as usize, it.rate / (members.len() + 1) as f64);
        for (column, centre) in centres[class * it.width..][..it.width].iter_mut().enumerate() {
            let old = f64::from(*centre);
            let pull: f64 = members.iter().map(|&[_, index]| feature(row(index), column) - old).sum();
            *centre = (old + share * pull) as f32;
        }
        moved[class] = 1;
    }
}

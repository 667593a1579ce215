//! A kernel launch as plain data, before any memory has an address.

use cudarc::driver::{DeviceRepr, DriverError};

use super::tensor_map::TensorMap;
use crate::tape::instruction::Feed;
use crate::tape::{Buffer, Shape, Share, Window};

/// The block size of every kernel but the convolutions, as in `kernels/prelude.cuh`.
pub const BLOCK: usize = 256;

/// One member of a kernel's struct of arguments.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    Word(u32),
    Null,
    Buffer(Buffer),
    /// This many bytes into memory that holds nothing from one instruction to the next.
    Scratch(usize),
    /// The counters behind `arrives_last` in `kernels/reduce.cuh`, which kernels leave at zero.
    Arrivals,
}

/// Something that stands for one or more members, in the order in which the kernel declares them.
pub trait Argument {
    fn push_to(&self, fields: &mut Vec<Field>);
}

/// The fields of the listed [`Argument`]s.
macro_rules! fields {
    ($($argument:expr),* $(,)?) => {{
        let mut fields = Vec::new();
        $($crate::backend::cuda::launch::Argument::push_to(&$argument, &mut fields);)*
        fields
    }};
}
pub(super) use fields;

macro_rules! arguments {
    ($($kind:ty: |$it:ident| $fields:expr;)*) => {$(
        impl Argument for $kind {
            fn push_to(&self, fields: &mut Vec<Field>) {
                let $it = self;
                fields.extend($fields);
            }
        }
    )*};
}

arguments! {
    Field: |field| [*field];
    Vec<Field>: |nested| nested.iter().copied();
    u32: |word| [Field::Word(*word)];
    usize: |count| [Field::Word(*count as u32)];
    bool: |flag| [Field::Word((*flag).into())];
    f64: |number| [Field::Word((*number as f32).to_bits())];
    [f64; 3]: |numbers| fields![numbers[0], numbers[1], numbers[2]];
    Buffer: |buffer| [Field::Buffer(*buffer)];
    Option<Buffer>: |buffer| [buffer.map_or(Field::Null, Field::Buffer)];
    Shape: |shape| fields![shape.height, shape.width, shape.channels];
    Window: |window| fields![window.size, window.stride, window.padding];
    Share: |share| fields![share.batches, share.passes(), share.first()];
    Feed: |feed| fields![feed.state, feed.samples, feed.rates, feed.losses];
}

/// `Divisor` in `kernels/shape.cuh`: the multiplier and shift of Granlund and Montgomery's division.
pub fn divisor(value: usize) -> Vec<Field> {
    let shift = value.next_power_of_two().ilog2();
    let multiplier = (((1_u64 << shift) - value as u64) << 32) / value as u64 + 1;
    fields![value, multiplier as u32, shift]
}

/// `Raster` in `kernels/shape.cuh`.
pub fn raster(height: usize, width: usize) -> Vec<Field> {
    fields![divisor(width), divisor(height)]
}

/// `Partials` in `kernels/reduce.cuh`.
pub fn partials(offset: usize) -> Vec<Field> {
    vec![Field::Scratch(offset), Field::Arrivals]
}

#[derive(Clone, Debug)]
pub struct Launch {
    /// The stem of the kernel's file name.
    pub module: &'static str,
    pub kernel: String,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    /// They come before the fields. A kernel ignores one that is absent.
    pub tensor_maps: Vec<Option<TensorMap>>,
    pub fields: Vec<Field>,
    pub scratch_bytes: usize,
    pub arrival_counters: usize,
}

impl Launch {
    /// A launch of `blocks` blocks of [`BLOCK`] threads.
    pub fn new(module: &'static str, kernel: impl Into<String>, blocks: usize, fields: Vec<Field>) -> Self {
        Self {
            module,
            kernel: kernel.into(),
            grid: [blocks, 1, 1],
            threads: BLOCK,
            shared_bytes: 0,
            tensor_maps: Vec::new(),
            fields,
            scratch_bytes: 0,
            arrival_counters: 0,
        }
    }

    /// Lays the fields out as C does.
    pub fn pack(&self, address: impl Fn(Field) -> u64) -> Result<PackedArguments, DriverError> {
        let mut words = Vec::new();
        for map in &self.tensor_maps {
            words.extend(map.map_or(Ok([0; 32]), |map| map.encode(address(Field::Buffer(map.buffer))))?);
        }
        for &field in &self.fields {
            if let Field::Word(word) = field {
                words.push(word);
            } else {
                words.resize(words.len().next_multiple_of(2), 0);
                words.extend(bytemuck::cast::<u64, [u32; 2]>(address(field)));
            }
        }
        let mut packed = PackedArguments([0; _]);
        packed.0[..words.len()].copy_from_slice(&words);
        Ok(packed)
    }
}

/// Larger than any kernel's struct. The driver copies only as much as the kernel declares.
#[repr(C, align(64))]
pub struct PackedArguments([u32; 192]);

// SAFETY: it is plain words with a C layout.
unsafe impl DeviceRepr for PackedArguments {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divisors_are_exact_up_to_the_largest_index() {
        for value in (1..300).chain([4608, 65_535, 1 << 20, (1 << 30) + 7]) {
            let [_, Field::Word(multiplier), Field::Word(shift)] = divisor(value)[..] else {
                panic!("three words")
            };
            let last_multiple = i32::MAX as usize / value * value;
            for number in [0, 1, value - 1, value, last_multiple - 1, last_multiple, i32::MAX as usize] {
                let high = ((number as u64 * u64::from(multiplier)) >> 32) as u32;
                assert_eq!(((high + number as u32) >> shift) as usize, number / value, "{number} / {value}");
            }
        }
    }
}

//! Buffers, and their placement in allocations by lifetime.

use std::ops::Range;

/// Every buffer starts at a multiple of this many bytes within its allocation.
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    Bf16,
    /// Pixels, winners and the records of the feed.
    Byte,
}

impl Element {
    pub const fn bytes(self) -> usize {
        match self {
            Element::F32 => 4,
            Element::Bf16 => 2,
            Element::Byte => 1,
        }
    }
}

/// A run of elements in device memory. [`super::Plan::place`] says where it lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    storage: usize,
    start: usize,
    pub len: usize,
    pub element: Element,
}

impl Buffer {
    pub const fn bytes(self) -> usize {
        self.len * self.element.bytes()
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len, "{range:?} is outside a buffer of {}", self.len);
        Self { start: self.start + range.start, len: range.len(), ..self }
    }

    /// Undoes [`Self::slice`], if this was cut from `whole`.
    pub fn range_in(self, whole: Self) -> Option<Range<usize>> {
        let start = self.start.checked_sub(whole.start).filter(|_| self.storage == whole.storage)?;
        Some(start..start + self.len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Tensors that are never alive together share memory.
    Arena,
    /// One allocation a tensor: an overrun cannot hide, and every tensor can be read after a step.
    Separate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub bytes: usize,
    /// Whether it must start as zeros. Otherwise every byte is written before it is read.
    pub zeroed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub allocation: usize,
    /// In bytes.
    pub offset: usize,
}

#[derive(Clone, Debug)]
struct Storage {
    bytes: usize,
    persistent: bool,
    /// The runs of instructions during which it holds something.
    lifetime: Vec<Range<usize>>,
}

/// Hands out buffers while a plan is built.
#[derive(Default)]
pub(crate) struct Storages(Vec<Storage>);

impl Storages {
    /// A buffer that starts as zeros and keeps its contents from step to step.
    pub fn persistent(&mut self, element: Element, len: usize) -> Buffer {
        self.push(element, len, true)
    }

    /// A buffer that lives from the first to the last instruction that uses it.
    pub fn transient(&mut self, element: Element, len: usize) -> Buffer {
        self.push(element, len, false)
    }

    fn push(&mut self, element: Element, len: usize, persistent: bool) -> Buffer {
        self.0.push(Storage { bytes: len * element.bytes(), persistent, lifetime: Vec::new() });
        Buffer { storage: self.0.len() - 1, start: 0, len, element }
    }

    /// Notes a use by an instruction. Uses must be noted in order.
    pub fn mark_use(&mut self, buffer: Buffer, instruction: usize) {
        match self.0[buffer.storage].lifetime.last_mut() {
            Some(run) => run.end = instruction + 1,
            None => self.start_afresh(buffer, instruction),
        }
    }

    /// Notes that an instruction overwrites the buffer, which frees it since its last use.
    pub fn start_afresh(&mut self, buffer: Buffer, instruction: usize) {
        self.0[buffer.storage].lifetime.push(instruction..instruction + 1);
    }

    /// Places the largest tensors first, each at the lowest offset that is free throughout its lifetime.
    pub fn place(self, placement: Placement) -> MemoryMap {
        let mut allocations = Vec::new();
        let mut places = vec![Place { allocation: 0, offset: 0 }; self.0.len()];
        let mut shared = Vec::new();
        for (index, storage) in self.0.iter().enumerate() {
            if storage.persistent || placement == Placement::Separate {
                places[index].allocation = allocations.len();
                allocations.push(Allocation { bytes: storage.bytes, zeroed: storage.persistent });
            } else if !storage.lifetime.is_empty() {
                shared.push((index, storage.bytes.next_multiple_of(ALIGNMENT), &storage.lifetime[..]));
            }
        }
        shared.sort_by_key(|&(_, bytes, _)| std::cmp::Reverse(bytes));
        let mut taken: Vec<(Range<usize>, &[Range<usize>])> = Vec::new();
        for (index, bytes, lifetime) in shared {
            let mut offset = 0;
            let meets = |other: &Range<usize>| {
                lifetime.iter().any(|own| other.start < own.end && own.start < other.end)
            };
            for (span, _) in taken.iter().filter(|(_, other)| other.iter().any(meets)) {
                if offset + bytes <= span.start {
                    break;
                }
                offset = offset.max(span.end);
            }
            places[index] = Place { allocation: allocations.len(), offset };
            let position = taken.partition_point(|(span, _)| span.start < offset);
            taken.insert(position, (offset..offset + bytes, lifetime));
        }
        allocations.extend(
            taken.iter().map(|(span, _)| span.end).max().map(|bytes| Allocation { bytes, zeroed: false }),
        );
        MemoryMap { allocations, places }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct MemoryMap {
    pub allocations: Vec<Allocation>,
    places: Vec<Place>,
}

impl MemoryMap {
    pub fn place(&self, buffer: Buffer) -> Place {
        let place = self.places[buffer.storage];
        Place { offset: place.offset + buffer.start * buffer.element.bytes(), ..place }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{Purpose, Random};

    #[test]
    fn tensors_that_are_alive_together_never_overlap() {
        for seed in 0..50 {
            let mut random = Random::new(seed, Purpose::Validation, 0);
            let mut storages = Storages::default();
            let mut tensors = Vec::new();
            for _ in 0..40 {
                let buffer = storages.transient(Element::Bf16, 1 + random.below(5000));
                let first = random.below(60);
                let last = first + random.below(10);
                storages.mark_use(buffer, first);
                storages.mark_use(buffer, last);
                tensors.push((buffer, first, last));
            }
            let map = storages.place(Placement::Arena);
            let span = |buffer: Buffer| map.place(buffer).offset..map.place(buffer).offset + buffer.bytes();
            for (index, &(one, first, last)) in tensors.iter().enumerate() {
                assert!(
                    span(one).end <= map.allocations[0].bytes && span(one).start.is_multiple_of(ALIGNMENT)
                );
                for &(other, _, _) in
                    tensors[..index].iter().filter(|other| other.1 <= last && first <= other.2)
                {
                    assert!(span(one).end <= span(other).start || span(other).end <= span(one).start);
                }
            }
            assert!(
                map.allocations[0].bytes < tensors.iter().map(|tensor| tensor.0.bytes()).sum::<usize>() / 2
            );
        }
    }
}

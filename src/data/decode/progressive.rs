//! Whether a progressive JPEG's last scan has all of its bits. The decoder makes up the rest from zeros.
//!
//! This steps over the codes of ITU-T T.81, annex G, and keeps no value.

use std::hint::select_unpredictable;
use std::ops::Range;

/// Codes of up to this many bits are found in one step.
const QUICK_BITS: u32 = 8;
/// With a size of zero, this run is 16 zeros. Any other ends the band.
const LONGEST_RUN: u32 = 15;

pub struct Frame {
    pub size: [usize; 2],
    /// Each one's id, and its blocks across and down in a unit of a scan that has several components.
    pub components: Vec<(u8, [usize; 2])>,
}

pub struct Scan<'a> {
    /// Each one's id, and its Huffman table: how many codes each length has, and then their symbols.
    pub components: Vec<(u8, &'a [u8])>,
    /// One bit for each of a block's coefficients that the scan codes.
    pub band: u64,
    pub refines: bool,
    /// The units between two restart markers, or zero.
    pub interval: usize,
    pub coded: &'a [u8],
}

impl Frame {
    /// `None` if the last of the scans runs out of bits.
    pub fn check_last(&self, scans: &[Scan]) -> Option<()> {
        let last = scans.last()?;
        let &(id, _) = last.components.first()?;
        let is_interleaved = last.components.len() > 1;
        let units = self.units(if is_interleaved { [1, 1] } else { self.sampling(id)? })?;
        if last.band == 1 {
            let mut blocks = Vec::new();
            for &(id, table) in &last.components {
                let count = if is_interleaved { self.sampling(id)?.iter().product() } else { 1 };
                blocks.push((count, Codes::new(table)));
            }
            return last.walk(units, |bits, units| skip_means(bits, units.len(), &blocks, last.refines));
        }
        // A refinement has a bit for each coefficient that the earlier scans left other than zero.
        let mut nonzero = vec![0; units];
        for scan in scans.iter().filter(|scan| scan.band != 1) {
            let Some(&(_, table)) = scan.components.first().filter(|own| own.0 == id) else { continue };
            let codes = Codes::new(table);
            scan.walk(units, |bits, blocks| match scan.refines {
                true => skip_details::<true>(bits, &codes, scan.band, &mut nonzero[blocks]),
                false => skip_details::<false>(bits, &codes, scan.band, &mut nonzero[blocks]),
            })?;
        }
        Some(())
    }

    fn sampling(&self, id: u8) -> Option<[usize; 2]> {
        self.components.iter().find(|component| component.0 == id).map(|component| component.1)
    }

    fn units(&self, sampling: [usize; 2]) -> Option<usize> {
        let along = |axis: usize| {
            let most = self.components.iter().map(|component| component.1[axis]).max()?;
            (most > 0).then(|| (self.size[axis] * sampling[axis]).div_ceil(8 * most))
        };
        Some(along(0)? * along(1)?)
    }
}

impl Scan<'_> {
    /// Hands `skip` the bits and the units of each interval.
    fn walk(&self, units: usize, mut skip: impl FnMut(&mut Bits, Range<usize>) -> Option<()>) -> Option<()> {
        let interval = if self.interval == 0 { units.max(1) } else { self.interval };
        let (mut rest, mut bytes) = (self.coded, Vec::with_capacity(self.coded.len() + 8));
        for first in (0..units).step_by(interval) {
            take_interval(&mut rest, &mut bytes);
            let length = 8 * bytes.len();
            bytes.extend([0; 8]);
            let mut bits = Bits { bytes: &bytes, at: 0 };
            skip(&mut bits, first..units.min(first + interval)).filter(|()| bits.at <= length)?;
        }
        Some(())
    }
}

/// Moves the data before the next restart marker into `bytes`, without the zero that follows each 0xFF.
fn take_interval(rest: &mut &[u8], bytes: &mut Vec<u8>) {
    bytes.clear();
    while let Some(at) = memchr::memchr(0xFF, rest) {
        let next = rest.get(at + 1).copied();
        bytes.extend(&rest[..at + usize::from(next == Some(0))]);
        let is_fill = matches!(next, None | Some(0xFF));
        *rest = &rest[at + if is_fill { 1 } else { 2 }..];
        if !is_fill && next != Some(0) {
            return;
        }
    }
    bytes.extend(std::mem::take(rest));
}

/// A block's first coefficient, for each component's count of blocks in each unit.
fn skip_means(bits: &mut Bits, units: usize, blocks: &[(usize, Codes)], refines: bool) -> Option<()> {
    for (count, codes) in (0..units).flat_map(|_| blocks) {
        for _ in 0..*count {
            let (length, size) = if refines { (1, 0) } else { codes.find(bits.peek()?)? };
            bits.at += (length + size) as usize;
        }
    }
    Some(())
}

/// The other coefficients. `nonzero` has a bit for each of those in each block.
fn skip_details<const REFINES: bool>(
    bits: &mut Bits,
    codes: &Codes,
    band: u64,
    nonzero: &mut [u64],
) -> Option<()> {
    let mut ended_blocks = 0;
    for known in nonzero {
        // What is left of the band, and where that starts.
        let (mut ahead, mut next) = (if ended_blocks == 0 { band } else { 0 }, band.trailing_zeros());
        let (old, mut zeros) = (*known & band, ahead & !*known);
        while ahead != 0 {
            let word = bits.peek()?;
            let (length, symbol) = codes.find(word)?;
            let (run, size) = (symbol >> 4, symbol & 15);
            if size == 0 && run < LONGEST_RUN {
                ended_blocks = (1 << run) + ((word << length) >> 1 >> (63 - run));
                bits.at += (length + run) as usize;
                break;
            }
            let reached = if REFINES { without_lowest(zeros, run).trailing_zeros() } else { next + run };
            if reached > 63 {
                return None;
            }
            bits.at += (length + size + (reached - next - run)) as usize;
            *known |= u64::from(size != 0) << reached;
            (ahead, zeros, next) = (ahead & (!1 << reached), zeros & (!1 << reached), reached + 1);
        }
        if ended_blocks > 0 {
            ended_blocks -= 1;
            bits.at += if REFINES { old.unbounded_shr(next).count_ones() as usize } else { 0 };
        }
    }
    Some(())
}

/// Clears the `count` lowest set bits. Short counts, which are the most, take no branch.
fn without_lowest(mut set: u64, count: u32) -> u64 {
    let clear = |set: u64| set & set.wrapping_sub(1);
    for _ in 0..count / 4 {
        set = clear(clear(clear(clear(set))));
    }
    set = select_unpredictable(count & 1 != 0, clear(set), set);
    select_unpredictable(count & 2 != 0, clear(clear(set)), set)
}

struct Bits<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl Bits<'_> {
    /// At least 57 bits, from the top.
    fn peek(&self) -> Option<u64> {
        Some(u64::from_be_bytes(*self.bytes.get(self.at / 8..)?.first_chunk()?) << (self.at % 8))
    }
}

/// A Huffman table. An entry is a code's length and its symbol.
struct Codes {
    quick: [(u8, u8); 1 << QUICK_BITS],
    /// In the order of the codes, each behind the first 16 bits that lie past it.
    all: Vec<(usize, (u8, u8))>,
}

impl Codes {
    fn new(table: &[u8]) -> Self {
        let (counts, symbols) = table.split_at_checked(16).unwrap_or_default();
        let lengths = counts.iter().zip(1..).flat_map(|(&count, length)| (0..count).map(move |_| length));
        let mut codes = Self { quick: [(0, 0); 1 << QUICK_BITS], all: Vec::with_capacity(symbols.len()) };
        let mut start = 0;
        for entry @ (length, _) in lengths.zip(symbols.iter().copied()) {
            let end = start + (1 << (16 - length));
            let quick = codes.quick.get_mut(start >> (16 - QUICK_BITS)..end >> (16 - QUICK_BITS));
            if let Some(quick) = quick.filter(|_| u32::from(length) <= QUICK_BITS) {
                quick.fill(entry);
            }
            codes.all.push((end, entry));
            start = end;
        }
        codes
    }

    /// The length and the symbol of the code at the top of `word`.
    #[inline]
    fn find(&self, word: u64) -> Option<(u32, u32)> {
        let (length, symbol) = match self.quick[(word >> (64 - QUICK_BITS)) as usize] {
            (0, _) => self.all.get(self.all.partition_point(|code| code.0 <= (word >> 48) as usize))?.1,
            entry => entry,
        };
        Some((length.into(), symbol.into()))
    }
}

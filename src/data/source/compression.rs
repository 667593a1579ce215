//! gzip, xz and bzip2, known by their first bytes.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, ensure};
use liblzma::stream::{CONCATENATED, Stream};

use super::store::{MAX_FILE_BYTES, read_up_to};

/// Anything may unpack to this many bytes, and to [`MAX_RATIO`] times its own size on top.
const ALLOWANCE: u64 = 256 << 20;
const MAX_RATIO: u64 = 100;
/// Four times what `xz -9` needs.
const MAX_XZ_MEMORY: u64 = 260 << 20;

/// The most that an archive or a compressed file may unpack to.
#[derive(Clone, Copy)]
pub struct Limit(pub u64);

impl Limit {
    pub fn of(packed_bytes: u64) -> Self {
        Self(packed_bytes.saturating_mul(MAX_RATIO).saturating_add(ALLOWANCE))
    }

    pub fn check(self, unpacked_bytes: u64) -> Result<()> {
        let Self(limit) = self;
        ensure!(unpacked_bytes <= limit, "it unpacks to more than its limit of {limit} bytes");
        Ok(())
    }
}

/// `None` if the stream is not compressed.
pub fn decompressor<'a>(mut packed: impl BufRead + 'a) -> Result<Option<Box<dyn Read + 'a>>> {
    Ok(Some(match packed.fill_buf()? {
        [0x1F, 0x8B, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
        [0xFD, b'7', b'z', b'X', b'Z', ..] => {
            let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY, CONCATENATED)?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(packed, stream))
        }
        _ => return Ok(None),
    }))
}

/// The bytes of one file, whether or not it was compressed.
pub fn unpacked(bytes: Vec<u8>) -> Result<Vec<u8>> {
    let limit = Limit(Limit::of(bytes.len() as u64).0.min(MAX_FILE_BYTES));
    let unpacked = decompressor(&bytes[..])?.map(|stream| read_up_to(stream, limit.0 + 1)).transpose();
    let bytes = unpacked.context("it cannot be unpacked")?.unwrap_or(bytes);
    limit.check(bytes.len() as u64)?;
    Ok(bytes)
}

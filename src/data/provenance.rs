//! The mark by which a saved crop is known as the photo that it was cut from.

const MARK: &str = "facekiln crop of ";
/// The mark stands among a file's first headers.
const HEAD_BYTES: usize = 256;
const DIGITS: usize = 16;

/// Takes the checksum of the photo's file.
pub fn mark(photo: u64) -> String {
    format!("{MARK}{photo:0DIGITS$x}")
}

/// EXIF data with the mark as its one field.
pub fn exif(photo: u64) -> Vec<u8> {
    const IMAGE_DESCRIPTION: u16 = 0x010E;
    const ASCII: u16 = 2;
    /// After the header, the count, the field and the link to no next table.
    const TEXT_AT: u32 = 26;
    let text = mark(photo) + "\0";
    let field = [1, IMAGE_DESCRIPTION, ASCII].map(u16::to_le_bytes);
    let value = [text.len() as u32, TEXT_AT, 0].map(u32::to_le_bytes);
    [b"II*\0\x08\0\0\0", field.as_flattened(), value.as_flattened(), text.as_bytes()].concat()
}

pub fn photo_of(file: &[u8]) -> Option<u64> {
    let start = memchr::memmem::find(&file[..file.len().min(HEAD_BYTES)], MARK.as_bytes())? + MARK.len();
    u64::from_str_radix(str::from_utf8(file.get(start..start + DIGITS)?).ok()?, 16).ok()
}

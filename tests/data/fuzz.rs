//! Seeded mutations of every kind of file that facekiln parses.
#![cfg(target_os = "linux")]

use facekiln::random::Random;
use image::{DynamicImage, ImageFormat, RgbImage};

use super::common::fuzz::{assert_passes_under_limits, count_accepted, fuzz, mutated};
use super::*;

const TOKENS: [&[u8]; 7] = [b"label", b"split", b"test", b"a/1.pgm", b"\xFF\xDA", b"\xFF\xC2", b"\xFF\xD9"];

/// Mends a tar's checksums, so that mutations get past them.
fn resealed(mut tar: Vec<u8>) -> Vec<u8> {
    for block in tar.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

/// Likewise for the index of a pack with three bytes of pixels.
fn resealed_pack(mut pack: Vec<u8>) -> Vec<u8> {
    if let Some((summed, checksum)) = pack.get_mut(19..).and_then(<[u8]>::split_last_chunk_mut) {
        *checksum = xxhash_rust::xxh3::xxh3_64(summed).to_le_bytes();
    }
    pack
}

fn cut_records() -> (Vec<u8>, String) {
    let cut = recordio::record(&[1.0], &[&b"P5 12 1 255 "[..], &recordio::MAGIC.repeat(3)].concat());
    recordio::records(&[recordio::headed(), vec![(6, cut)]].concat())
}

/// The file to write, the path to read, the file's sound bytes, and what packs them once they are mutated.
type Seed = (&'static str, &'static str, Vec<u8>, fn(Vec<u8>) -> Vec<u8>);

fn seeds() -> Vec<Seed> {
    let file = |name, bytes: Vec<u8>| -> Seed { (name, name, bytes, |bytes| bytes) };
    let image = |bytes: Vec<u8>| -> Seed { ("f/a/1.jpg", "f", bytes, |bytes| bytes) };
    let members =
        [("s/train/a/1.pgm", dot(1)), ("s/test/a/1.pgm -> ../../train/a/1.pgm", vec![]), ("s/l.txt", vec![])];
    let digit = |label| format!("{label},{}\n", ["0"; 784].join(","));
    let (records, index) = cut_records();
    let dots = facekiln::data::Images::encoded((1..4).map(|level| (format!("é{level}"), dot(level))));
    let mut seeds = vec![
        file("first.rec", records),
        file("second.idx", index.into()),
        ("pack", "pack", packs::packed(&dots), resealed_pack),
        file("list", "Title\npath label split\na/1.pgm Ann train\n\"a/1.pgm\" 2 test # note\n".into()),
        file(
            "list",
            "\u{feff},file,label,split\r\n0,a\\1.pgm,\"Lee, Ann\",train\r\n,,\r\n1,b.jpg,7,val".into(),
        ),
        file("digits", (digit("label") + &digit("1") + &digit("2")).into()),
        file("digits", (digit("1") + &digit("2")).into()),
        file("images-idx3", idx(&[2, 2, 2], &[7; 8])),
        file("archive", zip(&members)),
        file("archive", liblzma::encode_all(&tar(&members)[..], 0).unwrap()),
        ("archive", "archive", tar(&members), resealed),
        ("archive", "archive", tar(&members), |tar| gzip(&resealed(tar))),
        image(include_bytes!("../fixtures/progressive-restarts.jpg").into()),
        image(include_bytes!("../fixtures/palette.tif").into()),
        image(include_bytes!("../fixtures/grey-alpha.tif").into()),
    ];
    let picture = DynamicImage::from(RgbImage::from_fn(9, 7, |x, y| [x as u8 * 25, y as u8 * 30, 9].into()));
    for format in ["jpg", "png", "ppm", "gif", "bmp", "tif", "webp"] {
        let mut bytes = Cursor::new(Vec::new());
        picture.write_to(&mut bytes, ImageFormat::from_extension(format).unwrap()).unwrap();
        seeds.push(image(bytes.into_inner()));
    }
    seeds
}

#[test]
fn no_reader_panics_hangs_or_takes_2_gb() {
    assert_passes_under_limits("fuzz::read_mutants");
}

#[test]
#[ignore = "the test before runs it, under limits"]
fn read_mutants() {
    let workspace = with_dots(&["a/1.pgm"]);
    workspace.write("labels-idx1", idx(&[2], &[5, 6]));
    workspace.write("first.idx", cut_records().1);
    workspace.write("second.rec", cut_records().0);
    for ((name, source, sound, pack), seed) in seeds().into_iter().zip(0..) {
        workspace.write(name, pack(sound.clone()));
        assert!(!read(&workspace, source).labels.is_empty());
        // A failure that ends the process leaves the file in place.
        eprintln!("seed {seed}, in {:?}", workspace.path(name));
        let read_mutant = |random: &mut Random| {
            workspace.write(name, pack(mutated(&sound, &TOKENS, random)));
            let data = read_from(&workspace, source, None)?.for_training();
            assert!(data.pixels.len() == data.labels.len() && data.classes.is_sorted());
            anyhow::ensure!(!data.labels.is_empty(), "no image is readable");
            Ok(())
        };
        let (label, is_xz) = (format!("seed {seed}"), sound.starts_with(b"\xFD7zXZ"));
        if is_xz { _ = count_accepted(&label, read_mutant) } else { fuzz(&label, read_mutant) }
    }
}

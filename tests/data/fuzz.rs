//! Seeded mutations of every kind of file that facekiln parses. `FACEKILN_FUZZ_ROUNDS` sets how many of each.
#![cfg(target_os = "linux")]

use std::env;

use facekiln::random::{Purpose, Random};
use image::{DynamicImage, ImageFormat, RgbImage};

use super::common::Finished;
use super::*;

const TOKENS: [&[u8]; 24] = [
    b",",
    b";",
    b"\t",
    b" ",
    b"\"",
    b"\n",
    b"\r",
    b"#",
    b"/",
    b"\\",
    b"..",
    b"label",
    b"split",
    b"test",
    b"a/1.pgm",
    b"\xEF\xBB\xBF",
    b"\xC2\xA0",
    b"\0\0\0\0",
    b"\xFF\xFF\xFF\xFF",
    b"\x7F\xFF",
    b"\xFF\xDA",
    b"\xFF\xC2",
    b"\xFF\xD9",
    b"77777777777",
];

fn mutate(bytes: &mut Vec<u8>, random: &mut Random) {
    for _ in 0..=random.below(4) {
        // Headers are at the start, and most of the parsing is theirs.
        let reach = if random.below(3) == 0 { bytes.len().min(160) } else { bytes.len() };
        let at = random.below(reach + 1);
        let (end, token) = (bytes.len().min(at + 1 + random.below(16)), TOKENS[random.below(TOKENS.len())]);
        let (replaced, with) = match random.below(12) {
            0 => (at..bytes.len(), Vec::new()),
            1 => (at..end, Vec::new()),
            2 => (at..at, bytes[at..end].repeat(1 + random.below(64))),
            3..=4 => (at..at, token.to_vec()),
            5..=7 => (at..bytes.len().min(at + token.len()), token.to_vec()),
            8..=9 => (at..bytes.len().min(at + 1), vec![random.below(17) as u8]),
            _ => (at..bytes.len().min(at + 1), vec![random.word() as u8]),
        };
        bytes.splice(replaced, with);
    }
}

/// Mends a tar's checksums, so that mutations get past them.
fn resealed(mut tar: Vec<u8>) -> Vec<u8> {
    for block in tar.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

/// The file to write, the path to read, the file's sound bytes, and what packs them once they are mutated.
type Seed = (&'static str, &'static str, Vec<u8>, fn(Vec<u8>) -> Vec<u8>);

fn seeds() -> Vec<Seed> {
    let file = |name, bytes: Vec<u8>| -> Seed { (name, name, bytes, |bytes| bytes) };
    let image = |bytes: Vec<u8>| -> Seed { ("f/a/1.jpg", "f", bytes, |bytes| bytes) };
    let members =
        [("s/train/a/1.pgm", dot(1)), ("s/test/a/1.pgm -> ../../train/a/1.pgm", vec![]), ("s/l.txt", vec![])];
    let digit = |label| format!("{label},{}\n", ["0"; 784].join(","));
    let mut seeds = vec![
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

fn rounds() -> u64 {
    env::var("FACEKILN_FUZZ_ROUNDS").map_or(1000, |rounds| rounds.parse().unwrap())
}

#[test]
fn no_reader_panics_hangs_or_takes_2_gb() {
    let (workspace, seconds) = (Workspace::new(), 300 + rounds() / 10);
    let mut fuzzing =
        workspace.own_test("fuzz::read_mutants", &format!("ulimit -v 2000000 && ulimit -t {seconds} &&"));
    Finished::from(fuzzing.env("RAYON_NUM_THREADS", "1")).assert_test_passed();
}

#[test]
#[ignore = "the test before runs it, under limits"]
fn read_mutants() {
    let workspace = with_dots(&["a/1.pgm"]);
    workspace.write("labels-idx1", idx(&[2], &[5, 6]));
    for ((name, source, sound, pack), seed) in seeds().into_iter().zip(0..) {
        // A failure that ends the process leaves the file in place.
        eprintln!("seed {seed}, in {:?}", workspace.path(name));
        workspace.write(name, pack(sound.clone()));
        assert!(!read(&workspace, source).labels.is_empty());
        for case in 0..rounds() {
            let mut bytes = sound.clone();
            mutate(&mut bytes, &mut Random::new(seed, Purpose::Sampling, case));
            // Overwriting would make ext4 wait for the disk each time.
            std::fs::remove_file(workspace.path(name)).unwrap();
            workspace.write(name, pack(bytes));
            if let Ok(data) = read_from(&workspace, source, None).map(Dataset::for_training) {
                assert!(data.pixels.len() == data.labels.len() && data.classes.is_sorted(), "case {case}");
            }
        }
    }
}

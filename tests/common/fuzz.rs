//! Seeded mutants of files, read under limits on memory and on processor time. `FACEKILN_FUZZ_ROUNDS` sets how
//! many of each file.

use std::env;

use facekiln::random::{Purpose, Random};

use super::{Finished, Workspace};

/// What tends to upset any parser, of text or of bytes, between bars.
const TOKENS: &[u8] =
    b"0|-1|19|4294967295|77777777777|18446744073709551615|1e999|nan|null|true|\"|'|\\|/|..|#|\
    [|]|[]|{|}|=|,|;| |\t|\n|\r|\xEF\xBB\xBF|\xC2\xA0|\0\0\0\0|\xFF\xFF\xFF\xFF|\x7F\xFF";

fn rounds() -> u64 {
    env::var("FACEKILN_FUZZ_ROUNDS").map_or(1000, |rounds| rounds.parse().unwrap())
}

/// Runs the ignored test of this name, which calls [`fuzz`], in a process of its own.
pub fn assert_passes_under_limits(test: &str) {
    let (workspace, seconds) = (Workspace::new(), 300 + rounds() / 4);
    let mut fuzzing = workspace.own_test(test, &format!("ulimit -v 2000000 && ulimit -t {seconds} &&"));
    // Each thread takes address space for its stack and its heap.
    let finished = Finished::from(fuzzing.env("RAYON_NUM_THREADS", "1"));
    finished.assert_test_passed();
    print!("{}", finished.stdout);
}

/// Both outcomes have to occur, or the mutants would not be reaching the reader.
pub fn fuzz<T>(name: &str, read_mutant: impl FnMut(&mut Random) -> anyhow::Result<T>) {
    assert!((1..rounds()).contains(&count_accepted(name, read_mutant)));
}

/// For a format whose checksums may refuse every mutant.
pub fn count_accepted<T>(name: &str, mut read_mutant: impl FnMut(&mut Random) -> anyhow::Result<T>) -> u64 {
    // First, as a failure may end the process.
    println!("fuzzing {name}");
    let (seed, rounds) = (xxhash_rust::xxh3::xxh3_64(name.as_bytes()), rounds());
    let accepts = |&round: &u64| read_mutant(&mut Random::new(seed, Purpose::Validation, round)).is_ok();
    let accepted = (0..rounds).filter(accepts).count() as u64;
    println!("{accepted} of {rounds} accepted");
    accepted
}

/// Changes a few places: bytes, or whole words, which get past the syntax of a text. `own_tokens` are those
/// that mean something in this format.
pub fn mutated(original: &[u8], own_tokens: &[&[u8]], random: &mut Random) -> Vec<u8> {
    let tokens: Vec<&[u8]> = TOKENS.split(|&byte| byte == b'|').chain(own_tokens.iter().copied()).collect();
    let mut bytes = original.to_vec();
    for _ in 0..=random.word().trailing_ones().min(3) {
        // Headers are at the start, and most of the parsing is theirs.
        let reach = if random.below(4) == 0 { bytes.len().min(160) } else { bytes.len() };
        let (at, token) = (random.below(reach + 1), tokens[random.below(tokens.len())]);
        let next = |count: usize| at..bytes.len().min(at + count);
        let is_word = |byte: &&u8| byte.is_ascii_alphanumeric();
        let word = at - bytes[..at].iter().rev().take_while(is_word).count()
            ..at + bytes[at..].iter().take_while(is_word).count();
        let (replaced, with) = match random.below(18) {
            0 => (at..bytes.len(), Vec::new()),
            1 => (next(1 + random.below(40)), Vec::new()),
            2 => (at..at, bytes[next(1 + random.below(40))].repeat(1 + random.below(64))),
            3..=4 => (at..at, token.to_vec()),
            5..=6 => (next(token.len()), token.to_vec()),
            7..=8 => (next(1), vec![random.below(17) as u8]),
            9..=10 => (next(1), vec![random.word() as u8]),
            11 => (word, token.repeat(5000)),
            _ => (word, token.to_vec()),
        };
        bytes.splice(replaced, with);
    }
    bytes
}

/// Changes the header of a safetensors file and mends its length, or else changes any byte.
pub fn mutated_tensors(file: &[u8], random: &mut Random) -> Vec<u8> {
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    if random.below(8) == 0 {
        let mut bytes = file.to_vec();
        bytes[random.below(file.len()) >> random.below(12)] = random.word() as u8;
        return bytes;
    }
    let header = mutated(header, &[b"0,99999999999", b"F16", b"I64"], random);
    [&(header.len() as u64).to_le_bytes(), &header[..], data].concat()
}

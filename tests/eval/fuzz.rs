//! Mutated files of pairs and of runs, read under limits on memory and on processor time.

use facekiln::eval::Pairs;
use facekiln::report::{self, Run};

use super::common::Workspace;
use super::common::fuzz::{assert_passes_under_limits, fuzz, mutated};
use super::{PICKLES, fixture};

#[test]
#[ignore = "the next test runs it, under limits"]
fn read_mutants() {
    let workspace = Workspace::new();
    let (path, data) = (workspace.path("mutant"), workspace.path("data"));
    let is_sound = |Pairs { images, pairs }| {
        assert!(pairs.iter().flat_map(|pair| pair.images).flatten().all(|image| image < images.len()));
    };
    for name in PICKLES {
        let sound = fixture(name);
        fuzz(name, |random| {
            let opcodes: [&[u8]; 8] = [b"(", b"e", b"t", b"R", b"b", b"h\x01", b"\x85", b"\x8e"];
            workspace.write("mutant", mutated(&sound, &opcodes, random));
            Pairs::unpack(&path).map(is_sound)
        });
    }
    ["a/a_0001.jpg", "a/a_0002.jpg", "b c/b_0001.png"]
        .iter()
        .for_each(|it| workspace.write(&format!("data/{it}"), ""));
    for (name, sound) in [
        ("lfw", "2\t1\na\t1\t2\na\t1\tb\t1\na 2 1\nb 1 a 2\n"),
        ("paths", "a/a_0001.jpg a/a_0002.jpg 1\n\"a/a_0001.jpg\" b c/b_0001.png 0\n"),
        ("table", "n,a,b,same\n0,a/a_0001.jpg,a/a_0002.jpg,True\n1,a/a_0001.jpg,b c/b_0001.png,False\n"),
    ] {
        fuzz(name, |random| {
            workspace.write("mutant", mutated(sound.as_bytes(), &[b".jpg", b" x.png "], random));
            Pairs::read(&path, &data, None).map(is_sound)
        });
    }

    let run = super::reports::resumed();
    let names = ["config.toml", "metrics.jsonl", "timings.jsonl", "misnamed.json"];
    let files = names.map(|name| (format!("run/{name}"), run.read(&format!("run/{name}"))));
    fuzz("run", |random| {
        files
            .iter()
            .for_each(|(name, sound)| workspace.write(name, mutated(sound, &[b"1e308", b"1e-308"], random)));
        Run::read(&workspace.path("run")).map(|run| report::page(&[run]))
    });
}

#[test]
fn no_reader_panics_hangs_or_takes_2_gb() {
    assert_passes_under_limits("fuzz::read_mutants");
}

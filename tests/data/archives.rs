use std::fs;

use super::*;

fn bzip2(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn every_kind(members: &Members) -> [Vec<u8>; 5] {
    let tar = tar(members);
    [zip(members), gzip(&tar), liblzma::encode_all(&tar[..], 0).unwrap(), bzip2(&tar), tar]
}

#[test]
fn an_archive_of_any_source_reads_as_it_does_unpacked() {
    let sources: [&Members; 5] = [
        &[("b/1.pgm", dot(2)), ("a/x/1", dot(1)), ("README", "notes".into()), ("a/._1.pgm", vec![0])],
        &[("train/a/1.pgm", dot(1)), ("test/a/1.pgm", dot(2))],
        &[("a.sad", dot(1)), ("a.wink", dot(2)), ("b.sad", dot(3))],
        &[("img/1.pgm", dot(1)), ("img/2.pgm", dot(2)), ("labels.csv", "img/1.pgm,a\nimg\\2.pgm,b".into())],
        &[("images-idx3", idx(&[2, 1, 1], &[1, 2])), ("labels-idx1", idx(&[2], &[5, 6]))],
    ];
    for members in sources {
        let workspace = Workspace::new();
        members.iter().for_each(|(name, bytes)| workspace.write(&format!("set/{name}"), bytes));
        let unpacked = read(&workspace, "set");
        assert!(unpacked.labels.len() >= 2);
        for wrapper in ["", "./", "data/set/"] {
            let names: Vec<String> = members.iter().map(|(name, _)| format!("{wrapper}{name}")).collect();
            let mut wrapped: Vec<_> =
                names.iter().zip(members).map(|(name, it)| (&**name, it.1.clone())).collect();
            wrapped.push(("__MACOSX/a/._1.pgm", dot(9)));
            for archive in every_kind(&wrapped) {
                workspace.write("archive", archive);
                let data = read(&workspace, "archive");
                assert_eq!(
                    (summary(&data), &data.origins),
                    (summary(&unpacked), &unpacked.origins),
                    "{names:?}"
                );
            }
        }
    }
}

#[test]
fn a_path_or_a_root_may_lead_into_an_archive() {
    let workspace = Workspace::new();
    workspace.write(
        "a.zip",
        zip(&[("x\\a\\1.pgm", dot(1)), ("y/b/1.pgm", dot(2)), ("l.txt", "y/b/1.pgm c".into())]),
    );
    workspace.write("list.txt", "a/1.pgm d");
    assert_eq!(summary(&read(&workspace, "a.zip/x")), "a=1");
    assert_eq!(summary(&read(&workspace, "a.zip/l.txt")), "c=2");
    assert_eq!(summary(&read_from(&workspace, "list.txt", Some("a.zip/x")).unwrap()), "d=1");
    assert_refused(&workspace, "a.zip/z", "no such folder");
}

#[test]
fn nothing_in_an_archive_reaches_outside_it() {
    let workspace = with_dots(&["outside.pgm"]);
    let climbing = [("a/1.pgm", dot(2)), ("a/../../new.pgm", dot(3))];
    for archive in every_kind(&climbing) {
        workspace.write("archive", archive);
        assert_refused(&workspace, "archive", "\"a/../../new.pgm\" leads out");
    }
    workspace.write("archive", tar(&[("/a/1.pgm", dot(2))]));
    assert_eq!(read(&workspace, "archive").pixels, [2]);

    let links =
        ["b/1.pgm == a/1.pgm", "b/2.pgm -> ../a/1.pgm", "b/3.pgm -> ../../outside.pgm", "b/4.pgm -> 4.pgm"];
    let mut members = vec![("a/1.pgm", dot(2)), ("l.txt", "a/1.pgm a\n../outside.pgm b".into())];
    members.extend(links.map(|link| (link, Vec::new())));
    workspace.write("archive", gzip(&tar(&members)));
    for (name, expected, unreadable) in [("archive", "a=2 b=2 b=2", 2), ("archive/l.txt", "a=2", 1)] {
        let data = read(&workspace, name);
        assert_eq!((&*summary(&data), data.ignored.unreadable.len()), (expected, unreadable));
    }
    assert_eq!(fs::read_dir(workspace.path("")).unwrap().count(), 2);
}

#[test]
fn an_archive_that_is_cut_short_is_refused() {
    let workspace = Workspace::new();
    for archive in every_kind(&[("a/1.pgm", dot(1)), ("b/1.pgm", dot(2))]) {
        let end = if archive.len() > 1024 { 1024 } else { archive.len() - 4 };
        workspace.write("archive", &archive[..end]);
        assert_refused(&workspace, "archive", "truncated or damaged");
    }
}

#[test]
fn a_zip_member_with_a_wrong_checksum_is_unreadable() {
    let mut archive = zip(&[("a/1.pgm", dot(1)), ("b/1.pgm", dot(2))]);
    for (signature, checksum) in [(b"PK\x03\x04", 14), (b"PK\x01\x02", 16)] {
        let header = archive.windows(4).position(|bytes| bytes == signature).unwrap();
        archive[header + checksum] ^= 1;
    }
    let workspace = Workspace::new();
    workspace.write("a.zip", archive);
    let data = read(&workspace, "a.zip");
    assert_eq!(
        (&*summary(&data), &data.ignored.unreadable[0].path),
        ("b=2", &workspace.path("a.zip/a/1.pgm"))
    );
}

#[test]
fn an_archive_past_a_limit_is_refused_from_its_headers() {
    let mut header = tar::Header::new_gnu();
    header.set_path("a/1.pgm").unwrap();
    header.set_size(1 << 40);
    header.set_cksum();
    let mut zipped = zip(&[("a/1.pgm", dot(1))]);
    let directory = zipped.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    zipped[directory + 27] = 0xF0;
    let workspace = Workspace::new();
    for (archive, cause) in [
        (gzip(header.as_bytes()), "unpacks to more than its limit"),
        (zipped, "unpacks to more than its limit"),
        (zip(&[(&("a/".repeat(70) + "1.pgm"), dot(1))]), "64 folders deep"),
        (zip(&[(&"a".repeat(5000), dot(1))]), "4096 bytes"),
    ] {
        workspace.write("archive", archive);
        assert_refused(&workspace, "archive", cause);
    }
}

//! RecordIO, in both layouts.

use facekiln::data::Images;
use xxhash_rust::xxh3::xxh3_64;

use super::*;

pub const MAGIC: [u8; 4] = 0xCED7_230A_u32.to_le_bytes();

/// One label goes in the header, and more go after it.
pub fn record(labels: &[f32], image: &[u8]) -> Vec<u8> {
    let (own, more) = if let [only] = labels { (*only, &[][..]) } else { (0.0, labels) };
    let counted = (more.len() as u32).to_le_bytes();
    [&counted[..], &own.to_le_bytes(), &[0; 16], bytemuck::cast_slice(more), image].concat()
}

/// The file and its index, with each payload cut where it holds the magic number, as MXNet cuts it.
pub fn records(keyed: &[(u64, Vec<u8>)]) -> (Vec<u8>, String) {
    let (mut file, mut index) = (Vec::new(), String::new());
    for (key, payload) in keyed {
        index += &format!("{key}\t{}\n", file.len());
        let words: Vec<&[u8]> = payload.chunks(4).collect();
        let parts: Vec<Vec<u8>> = words.split(|word| *word == MAGIC).map(<[_]>::concat).collect();
        for (number, part) in parts.iter().enumerate() {
            let kind = [[2, 3], [1, 0]][usize::from(number == 0)][usize::from(number + 1 == parts.len())];
            file.extend([&MAGIC[..], &(kind << 29 | part.len() as u32).to_le_bytes(), part].concat());
            file.resize(file.len().next_multiple_of(4), 0);
        }
    }
    (file, index)
}

fn write(workspace: &Workspace, name: &str, keyed: &[(u64, Vec<u8>)]) {
    let (file, index) = records(keyed);
    workspace.write(&format!("{name}.rec"), file);
    workspace.write(&format!("{name}.idx"), index);
}

fn flat() -> Vec<(u64, Vec<u8>)> {
    (0..).zip([7.0, 7.0, 10.0]).map(|(key, label)| (key, record(&[label], &dot(key as u8 + 1)))).collect()
}

/// InsightFace's: the header comes late, and an image may have two labels.
pub fn headed() -> Vec<(u64, Vec<u8>)> {
    vec![
        (3, record(&[10.0], &dot(3))),
        (1, record(&[7.0, 1.0], &dot(1))),
        (2, record(&[7.0], &dot(2))),
        (0, record(&[4.0, 6.0], &[])),
        (4, record(&[1.0, 3.0], &[])),
        (5, record(&[3.0, 4.0], &[])),
    ]
}

#[test]
fn both_layouts_give_the_same_set_by_any_path() {
    for keyed in [flat(), headed()] {
        let workspace = Workspace::new();
        write(&workspace, "set/train", &keyed);
        workspace.write("set/preview.pgm", dot(9));
        assert_eq!(Images::unlabelled(&workspace.path("set"), None).unwrap().len(), 3);
        assert_eq!(Images::at(&[workspace.path("set")]).unwrap().len(), 3);
        workspace.write("set/property", "2,1,1");
        workspace.write("set/train.lst", "0\t7\tgone/1.jpg\n1\t10\tgone/2.jpg\n");
        let members = ["set/train.rec", "set/train.idx"].map(|name| (name, workspace.read(name)));
        workspace.write("set.zip", zip(&members));
        for path in ["set", "set/train.rec", "set/train.idx", "set.zip", "set.zip/set/train.rec"] {
            let data = read(&workspace, path);
            assert_eq!(
                (summary(&data).as_str(), data.ignored.unreadable),
                ("10=3 7=1 7=2", vec![]),
                "{path}"
            );
        }
    }
}

#[test]
fn a_payload_that_holds_the_magic_number_stays_whole() {
    let workspace = Workspace::new();
    let image = [&b"P5 16 1 255 "[..], &MAGIC, &MAGIC, &[1, 2, 3, 4], &MAGIC].concat();
    write(&workspace, "train", &[(0, record(&[1.0], &image)), (1, record(&[2.0], &dot(9)))]);
    assert_eq!(workspace.read("train.rec").chunks(4).filter(|word| *word == MAGIC).count(), 5);
    let (picture, origin) =
        Images::open(&workspace.path("train.rec"), None).unwrap().picture(0, None).unwrap();
    assert_eq!((picture.as_bytes(), origin.checksum), (&image[12..], xxh3_64(&image)));
}

#[test]
fn names_sort_as_the_keys_do_and_a_second_file_is_the_split() {
    let workspace = Workspace::new();
    write(&workspace, "set/train", &[10, 9].map(|key| (key, record(&[20.0 - key as f32], &dot(key as u8)))));
    for images in
        [Images::unlabelled(&workspace.path("set"), None), Images::at(&[workspace.path("set/train.rec")])]
    {
        let images = images.unwrap();
        assert!(images.name(0).ends_with("train.rec#09") && images.name(1).ends_with("train.rec#10"));
    }
    write(&workspace, "set/val", &[(0, record(&[10.0], &dot(1)))]);
    assert_eq!(summary(&read(&workspace, "set")), "10=10 10=1* 11=9");
}

#[test]
fn a_damaged_record_is_named_and_the_others_are_read() {
    let workspace = Workspace::new();
    let bad = [record(&[0.5], &dot(4)), record(&[7.0], &[]), vec![9, 0, 0, 0], record(&[7.0], &dot(5))];
    write(&workspace, "train", &flat().into_iter().chain((3..).zip(bad)).collect::<Vec<_>>());
    workspace.write("train.idx", [&workspace.read("train.idx")[..], b"7\t4\n"].concat());

    let data = read(&workspace, "train.rec");
    assert_eq!(summary(&data), "10=3 7=1 7=2 7=5");
    assert_eq!(Images::at(&[workspace.path("train.rec")]).unwrap().ignored.unreadable.len(), 2);
    let causes = [(3, "no whole number"), (5, "too short"), (7, "no record starts"), (4, "empty")];
    assert_eq!(data.ignored.unreadable.len(), causes.len());
    for (image, (key, cause)) in data.ignored.unreadable.iter().zip(causes) {
        assert!(image.path.ends_with(format!("train.rec#{key}")) && image.cause.contains(cause), "{image}");
    }
}

#[test]
fn the_index_may_be_saved_in_any_way_and_its_faults_are_named() {
    let workspace = Workspace::new();
    write(&workspace, "set/train", &flat());
    let index = String::from_utf8(workspace.read("set/train.idx")).unwrap();
    let ends = ["\r\n", "\r", " \n\n"].map(|end| index.replace('\n', end));
    for saved in
        ends.into_iter().chain([format!("\u{feff}{}", index.replace('\t', "  ").trim_end()), index.repeat(2)])
    {
        workspace.write("set/train.idx", &saved);
        assert_eq!(summary(&read(&workspace, "set")), "10=3 7=1 7=2", "{saved:?}");
    }
    for (saved, cause) in
        [("0\t0\n1\tx\n", "line 2"), ("0\t0\n0\t44\n", "two offsets"), ("\n", "it is empty")]
    {
        workspace.write("set/train.idx", saved);
        assert_refused(&workspace, "set", cause);
    }
    std::fs::remove_file(workspace.path("set/train.idx")).unwrap();
    assert_refused(&workspace, "set/train.rec", "cannot read its index");
}

#[test]
fn half_a_copy_does_not_pass_for_the_set() {
    let (workspace, (file, index)) = (Workspace::new(), records(&flat()));
    workspace.write("train.idx", &index);
    for length in [file.len() / 2, file.len() - 8] {
        workspace.write("train.rec", &file[..length]);
        assert_refused(&workspace, "train.rec", "cut short");
    }
    workspace.write("train.rec", file);
    workspace.write("train.idx", index.lines().next().unwrap());
    let data = read(&workspace, "train.rec");
    assert!(summary(&data) == "7=1" && data.ignored.unreadable[0].cause.contains("may be cut short"));
}

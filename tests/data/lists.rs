use super::*;

const IMAGES: [&str; 3] = ["img/a 1.pgm", "img/b.pgm", "img/c.happy"];

#[track_caller]
fn assert_reads(list: impl AsRef<[u8]>, expected: &str) {
    let workspace = with_dots(&IMAGES);
    workspace.write("list", &list);
    let (data, list) = (read(&workspace, "list"), String::from_utf8_lossy(list.as_ref()));
    assert_eq!(summary(&data), expected, "{list}");
    assert_eq!(data.ignored.unreadable, [], "{list}");
    assert_eq!(data.origins[0].name, IMAGES[0], "{list}");
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let clean = "img/a 1.pgm 1\nimg/b.pgm 3\nimg/c.happy 7\n";
    for list in [
        clean,
        "img/c.happy 7\r\n\r\n  img\\b.pgm \t 3 \r\n# a remark\r\n./img/a 1.pgm   1",
        "\u{feff}/img/a 1.pgm 1\r/img/b.pgm 3 # best\r/img/c.happy 7\r",
        "Faces of 2024\npath label\n\"img/a 1.pgm\" 1\nimg/b.pgm 3\nimg/c.happy 7",
        "1 img/a 1.pgm\n3 img/b.pgm\n7 img/c.happy",
        "img/a 1.pgm\t1\nimg/b.pgm\t3\nimg/c.happy\t7",
        "img/a 1.pgm, 1\nimg/b.pgm, \"3\"\nimg/c.happy, 7,,",
        "sep=;\nOur faces;;\n;;\n;Datei;Wer\n;img\\a 1.pgm;1\n;;\n;img\\b.pgm;3\n;img\\c.happy;7",
        ",Person ID,notes,file\n0,1,\"two\nlines\",img/a 1.pgm\n1,3,,img/b.pgm\n2,7,x,img/c.happy",
        "id|path|label\n9|img/a 1.pgm|1\nid|path|label\n8|img/b.pgm|3\n5|img/c.happy|7",
    ] {
        assert_reads(list, "1=1 3=2 7=3");
    }
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_reads(utf16, "1=1 3=2 7=3");
    assert_reads(gzip(clean.as_bytes()), "1=1 3=2 7=3");
}

#[test]
fn a_label_is_a_name() {
    assert_reads("img/a 1.pgm Val Lee\nimg/b.pgm Zoë\n", "Val Lee=1 Zoë=2");
    assert_reads("img/a 1.pgm,Ann\u{a0} Lee\nimg/b.pgm,Nan\n", "Ann Lee=1 Nan=2");
    assert_reads("img/a 1.pgm,\"Lee, Ann\"\nimg/b.pgm,Zoë\n", "Lee, Ann=1 Zoë=2");
    assert_reads("img/a 1.pgm 01\nimg/b.pgm 1\nimg/c.happy 4000000000", "01=1 1=2 4000000000=3");
}

#[test]
fn a_column_or_a_pair_of_lists_gives_the_split() {
    assert_reads("path,split,who\nimg/a 1.pgm,train,a\nimg/b.pgm,Test,a\n", "a=1 a=2*");
    assert_reads("path,label,phase\nimg/a 1.pgm,a,train\nimg/b.pgm,a,val\n", "a=1 a=2*");
    assert_reads("path,name,age\nimg/a 1.pgm,Dev,30\nimg/b.pgm,Val,40\n", "Dev=1 Val=2");
    assert_reads("path label split\nimg/a 1.pgm a train\nimg/b.pgm a val\n", "a=1 a=2*");
    let workspace = with_dots(&IMAGES);
    workspace.write("train.txt", "img/a 1.pgm a\nimg/b.pgm b");
    workspace.write("README.txt", "Photos of a and b");
    assert_eq!(summary(&read(&workspace, "")), "a=1 b=2");
    workspace.write("val_list.csv", "img/c.happy,b");
    assert_eq!(summary(&read(&workspace, "")), "a=1 b=2 b=3*");
    workspace.write("other.txt", "img/b.pgm c");
    assert_refused(&workspace, "", "pass the one that you mean");
}

#[test]
fn a_faulty_list_in_a_folder_is_named_with_its_cause() {
    let (workspace, faulty) = (with_dots(&IMAGES), "img/b.pgm a 10 20");
    let assert_named = |list: &str, expected| {
        let data = read(&workspace, "");
        assert_eq!(summary(&data), expected);
        let [fault] = &data.ignored.unreadable[..] else { panic!("{:?}", data.ignored) };
        assert!(fault.path.ends_with(list) && fault.cause.contains("line 1 has more"), "{fault}");
    };
    workspace.write("val.txt", faulty);
    assert_named("val.txt", "img=1 img=2 img=3");
    workspace.write("train.txt", "img/a 1.pgm a\nimg/b.pgm b");
    assert_named("val.txt", "a=1 b=2");
    workspace.write("val.txt", "img/a 1.pgm a\nimg/b.pgm b");
    workspace.write("train.txt", faulty);
    assert_refused(&workspace, "", "train.txt\": line 1 has more");
}

#[test]
fn a_list_that_could_mean_two_things_is_refused_with_the_line() {
    let workspace = with_dots(&IMAGES);
    let long = format!("img/b.pgm 1\n{} 1", "x".repeat(70_000));
    let lists: [(&[u8], &str); 12] = [
        (b"img/b.pgm\nimg/c.happy\n", "line 1 has a path but no label"),
        (b"\nimg/b.pgm 10 20 30\n", "line 2 has more than a path and a label"),
        (b"img/b.pgm img/b.pgm 1\n", "line 1 has more than a path and a label"),
        (b"img/b.pgm,Bob\n\n\nimg/c.happy,Lee, Ann\n", "line 4 has more than a path and a label"),
        (b"path,label\nimg/b.pgm,Bob\nimg/c.happy,Lee, Ann\n", "line 3 has 3 cells, not 2"),
        (b"path,label,notes\nimg/b.pgm,a,x\nimg/b.pgm,a,\"x\nimg/c.happy,b,y\n", "line 3 opens a quote"),
        (b"path,label,split\nimg/b.pgm,a,train\nimg/c.happy,a,later\n", "line 3 has \"later\""),
        (b"path,label,partition\nimg/b.pgm,a,0\nimg/c.happy,a,2\n", "line 2 has \"0\""),
        (b"img/b.pgm J\xF6rg\nimg/c.happy J\xFCrg\n", "line 1 is not UTF-8"),
        (long.as_bytes(), "line 2 is past the limit"),
        (b"Dear diary\n", "no list of images"),
        (b"", "empty"),
    ];
    for (list, cause) in lists {
        workspace.write("list.csv", list);
        assert_refused(&workspace, "list.csv", cause);
    }
}

#[test]
fn a_line_without_its_image_or_label_is_named() {
    let workspace = with_dots(&IMAGES);
    workspace.write("list", "img/gone.sad,a\nimg/b.pgm,a\nimg/c.happy,#N/A\n,b\nimg/gone.jpg,b\n");
    let data = read(&workspace, "list");
    assert_eq!(summary(&data), "a=2");
    let causes = [(1, "gone.sad"), (3, "has no label"), (4, "has no path"), (5, "--root")];
    assert_eq!(data.ignored.unreadable.len(), causes.len());
    for (found, (line, cause)) in data.ignored.unreadable.iter().zip(causes) {
        assert!(found.line == Some(line) && found.cause.contains(cause), "{found}");
    }
}

#[test]
fn a_list_with_a_root_trains_as_its_folder_does_and_repeats_from_its_config() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let absolute = workspace.path("faces/p0/1.pgm");
    workspace
        .write("lists/all.txt", format!("p1/1.pgm p1\np0/0.pgm p0\np1/0.pgm p1\n{} p0", absolute.display()));
    workspace.train("lists/all.txt --out lost").assert_ends(1, &["lists/p1/1.pgm", "--root"]);
    workspace.train("faces --root faces --out lost").assert_ends(1, &["--root is for a list"]);
    workspace.train("faces --out folder --steps 1").json();
    for (run, line) in [
        ("list", "lists/all.txt --root faces --steps 1"),
        ("again", "--config list/config.toml"),
        ("other", "faces --config list/config.toml"),
    ] {
        workspace.train(&format!("{line} --out {run}")).json();
        assert!(
            workspace.read(&format!("{run}/model.safetensors")) == workspace.read("folder/model.safetensors")
        );
    }
}

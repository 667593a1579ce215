use super::*;

/// Blank at the corners, as digits are, and else of one level.
fn pixels(level: u8) -> Vec<u8> {
    [&[0][..], &[level; 782], &[0]].concat()
}

fn cells(level: u8) -> String {
    pixels(level).iter().map(u8::to_string).collect::<Vec<_>>().join(",")
}

const DIGITS: [(u8, u8); 3] = [(7, 10), (0, 20), (3, 30)];

fn csv(row: impl Fn(u8, String) -> String) -> String {
    DIGITS.map(|(label, level)| row(label, cells(level)) + "\n").concat()
}

#[test]
fn the_label_is_found_at_either_end_and_every_pixel_is_in_its_place() {
    let (first, last) =
        (csv(|label, cells| format!("{label},{cells}")), csv(|label, cells| format!("{cells},{label}")));
    let titles = |title: fn(usize) -> String, count| (0..count).map(title).collect::<Vec<_>>().join(",");
    let named = titles(|index| format!("pixel{index}"), 784);
    let workspace = Workspace::new();
    workspace.write("images-idx3-ubyte", idx(&[3, 28, 28], &DIGITS.map(|digit| pixels(digit.1)).concat()));
    workspace.write("labels-idx1-ubyte", idx(&[3], &DIGITS.map(|digit| digit.0)));
    let assert_digits = |name: &str| {
        let framing = Framing::exact(Shape::new(28, 28, 1));
        let data = read_set(&workspace.path(name), None, framing, &|_, _| {}).unwrap();
        assert_eq!(
            (data.classes, data.ignored.unreadable),
            (["0", "3", "7"].map(String::from).into(), vec![])
        );
        assert!(data.pixels == [20, 30, 10].map(pixels).concat());
    };
    assert_digits("images-idx3-ubyte");
    for text in [
        format!("\u{feff}Digits\r\n\r\n{}", last.replace('\n', "\r\n").replace(',', ";")),
        format!("label,{named}\n{first}"),
        format!("{}\n{last}", titles(|index| index.to_string(), 785)),
        format!(",{named},Class\n{}", csv(|label, cells| format!("5,{cells},{label}"))),
        last.replace(',', ".0 "),
        first,
        last,
    ] {
        workspace.write("digits.csv", text);
        assert_digits("digits.csv");
    }
}

#[test]
fn a_folder_of_downloads_is_read_with_its_split() {
    let workspace = Workspace::new();
    for (name, bytes) in [
        ("train-images-idx3-ubyte", idx(&[2, 1, 1], &[1, 2])),
        ("train-labels-idx1-ubyte", idx(&[2], &[5, 6])),
        ("t10k-images.idx3-ubyte", idx(&[1, 1, 1], &[3])),
        ("t10k-labels.idx1-ubyte", idx(&[1], &[5])),
    ] {
        workspace.write(&format!("both/raw/{name}.gz"), gzip(&bytes));
        workspace.write(&format!("packed/{name}.gz"), gzip(&bytes));
        workspace.write(&format!("both/raw/{name}"), bytes);
    }
    for folder in ["both", "packed"] {
        assert_eq!(summary(&read(&workspace, folder)), "5=3* 5=1 6=2");
    }
    workspace.write("packed/t10k-labels.idx1-ubyte.gz", "");
    assert!(read(&workspace, "packed").ignored.unreadable[0].cause.contains("t10k-labels"));
}

#[test]
fn damage_and_doubt_are_named() {
    let workspace = Workspace::new();
    let sound = csv(|label, cells| format!("{cells},{label}"));
    workspace.write("a.csv", format!("0,0,9\n{sound}{},1\n{}\n", cells(1).replacen('1', "256", 1), cells(1)));
    let data = read(&workspace, "a.csv");
    let faults: Vec<_> =
        data.ignored.unreadable.iter().map(|it| (it.line.unwrap(), &it.cause[..14])).collect();
    assert_eq!(
        (data.labels.len(), faults),
        (3, vec![(1, "it has 3 cells"), (5, "the pixel \"256"), (6, "it has no labe")])
    );

    workspace.write("labels-idx1", idx(&[2], &[5, 6]));
    for (name, bytes, cause) in [
        ("a.csv", csv(|_, cells| cells).into(), "has 784 cells"),
        (
            "a.csv",
            csv(|label, cells| format!("{label}{},{label}", &cells[1..])).into(),
            "first or the last column",
        ),
        ("images-idx3", idx(&[2, 2, 2], &[0; 7]), "promises 8 bytes"),
        ("images-idx3", idx(&[u32::MAX; 3], &[0]), "truncated"),
        ("images-idx3", idx(&[3, 1, 1], &[0; 3]), "has 2 labels"),
        ("other-images-idx3", idx(&[1, 1, 1], &[0]), "other-labels-idx1"),
    ] {
        workspace.write(name, bytes);
        assert_refused(&workspace, name, cause);
    }
}

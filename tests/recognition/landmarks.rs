//! Each kind of landmark file gives each image its own points.

use anyhow::Result;
use facekiln::data::{Images, Template};

use super::common::Workspace;
use super::{FACE, numbers, photo, save};

const NAMES: [&str; 2] = ["ann/1.png", "bob lee/1.png"];

fn with_photos() -> Workspace {
    let workspace = Workspace::new();
    NAMES
        .iter()
        .zip(0..)
        .for_each(|(name, number)| save(&workspace, &format!("photos/{name}"), &photo(number)));
    workspace
}

/// For each photo, how far its points are from [`FACE`], or why it has none.
fn moves(workspace: &Workspace, source: &str) -> Result<Vec<Result<usize, String>>> {
    let open = || Images::unlabelled(&workspace.path("photos"), None);
    let found = open()?.with_landmarks(&workspace.path(source))?;
    let moved = |index| {
        let picture = found.picture(index, Some(Template::Arcface)).map_err(|image| image.cause)?;
        let is_moved_by = |&by: &usize| {
            let given = open().unwrap().with_points([FACE.map(|point| point.map(|it| it + by as f64)); 2]);
            given.picture(index, Some(Template::Arcface)).unwrap() == picture
        };
        Ok((0..3).find(is_moved_by).expect("the points are those of some line"))
    };
    Ok((0..found.len()).map(moved).collect())
}

fn planar(moved: usize, between: &str) -> String {
    let values =
        [0, 1].into_iter().flat_map(|axis| FACE.map(|point| (point[axis] + moved as f64).to_string()));
    values.collect::<Vec<_>>().join(between)
}

#[test]
fn every_table_gives_the_same_points() {
    type Line = fn(&str, usize) -> String;
    let tables: [(&str, Line); 11] = [
        ("", |name, it| format!("{name}\t{}\n", numbers(it, "\t"))),
        ("2\nlefteye_x lefteye_y righteye_x righteye_y\n", |name, it| {
            format!("{name} {}\r\n", numbers(it, "  "))
        }),
        ("image_id,lefteye_x\n", |name, it| format!("\"{name}\",{}\n", numbers(it, ","))),
        ("\u{feff}Faces of 2026\n\n", |name, it| {
            format!("{name};{};;\n", numbers(it, ";").replace('.', ","))
        }),
        ("", |name, it| format!("7,{},{name}\n", numbers(it, ","))),
        ("# MTCNN\n", |name, it| format!("./{name} {}\n", planar(it, " "))),
        ("", |name, it| format!("0\t/their/disk/{name}\t{it}\t80\t70\t170\t190\t{}\n", planar(it, "\t"))),
        ("", |name, it| format!("0\t{name}\t{it}\t{}\n", planar(it, "\t"))),
        ("", |name, it| format!("{name} {} 0.998\n", numbers(it, " "))),
        ("", |name, it| format!("{},80,70,90,120,0.99,{}\n", name.replace('/', "\\"), numbers(it, ","))),
        ("", |name, it| format!("photos/{name} {}\n", numbers(it, " "))),
    ];
    let workspace = with_photos();
    for (header, line) in tables {
        let text = format!("{header}{}{}", line(NAMES[1], 2), line(NAMES[0], 1).trim_end());
        workspace.write("points.txt", &text);
        assert_eq!(moves(&workspace, "points.txt").unwrap(), [Ok(1), Ok(2)], "{text}");
    }
}

#[test]
fn a_folder_of_5pt_files_mirrors_the_photos_or_is_theirs() {
    let workspace = with_photos();
    for folder in ["points", "photos"] {
        workspace.write(&format!("{folder}/ann/1.5pt"), numbers(1, "\n"));
        workspace.write(&format!("{folder}/1.5pt"), numbers(0, " "));
        let found = moves(&workspace, folder).unwrap();
        assert!(found[0] == Ok(1) && found[1].as_ref().unwrap_err().contains("no landmarks"), "{found:?}");
        workspace.write(&format!("{folder}/bob lee/1.png.5pt"), numbers(2, "\t"));
        assert_eq!(moves(&workspace, folder).unwrap(), [Ok(1), Ok(2)]);
    }
}

#[test]
fn an_image_without_points_of_its_own_is_unreadable() {
    let workspace = with_photos();
    save(&workspace, "others/bob lee/1.png", &photo(5));
    let (ann, bob) = (format!("{} {}\n", NAMES[0], numbers(1, " ")), NAMES[1]);
    for (rest, cause) in [
        (String::new(), "no landmarks"),
        (format!("{bob}\n"), "no landmarks"),
        (format!("others/{bob} {}\n", numbers(0, " ")), "no landmarks"),
        (
            format!("{bob} {}\n{bob} {}\n", numbers(0, " "), numbers(2, " ")),
            "two faces for it, in lines 2 and 3",
        ),
        (format!("{bob} 0 0 0 0 0 0 0 0 0 0\n"), "not those of a face"),
        (format!("{bob} {}\n", numbers(300, " ")), "outside its 250×250"),
    ] {
        workspace.write("points.txt", ann.clone() + &rest);
        let found = moves(&workspace, "points.txt").unwrap();
        assert!(found[0] == Ok(1) && found[1].as_ref().unwrap_err().contains(cause), "{rest}: {found:?}");
    }
}

#[test]
fn a_table_that_cannot_be_meant_is_refused_with_the_cause() {
    let (workspace, points) = (with_photos(), numbers(0, " "));
    for (text, cause) in [
        (format!("1.png {points}"), "line 1 fits both"),
        (
            format!("ann/1.png {points}\nbob/1.png 1 2 3 4 5 6 7 8 9"),
            "line 2 has 9 numbers, and line 1 has 10",
        ),
        (format!("ann/1.png {points} {points}"), "line 1 has 20 numbers"),
        (format!("cy/1.png {points}"), "none of the images has landmarks"),
        ("ann/1.png 148 117 105 113 122 137 141 161 106 158".into(), "the picture's left first"),
        ("0\t3\tann/1.png".into(), "ten numbers"),
        (String::new(), "ten numbers"),
    ] {
        workspace.write("points.txt", &text);
        let error = format!("{:#}", moves(&workspace, "points.txt").unwrap_err());
        assert!(error.contains("points.txt") && error.contains(cause), "{text}: {error}");
    }
    assert!(format!("{:#}", moves(&workspace, "nowhere").unwrap_err()).contains("nowhere"));
}

#[test]
fn a_line_never_goes_to_another_file_that_only_ends_alike() {
    let (workspace, points) = (with_photos(), numbers(0, " "));
    save(&workspace, "others/ann/1.png", &photo(5));
    workspace.write("copy/ann/1.png", workspace.read("photos/ann/1.png"));
    let has_points = |images: &str, path: &str| {
        workspace.write("tables/points.txt", format!("{path} {points}"));
        let images = Images::unlabelled(&workspace.path(images), None).unwrap();
        images.with_landmarks(&workspace.path("tables/points.txt")).is_ok()
    };
    let whole = |name| workspace.path(name).display().to_string();
    for images in ["photos", "photos/ann", "photos/ann/1.png"] {
        for path in ["cy/1.png", "others/ann/1.png", &whole("others/ann/1.png")] {
            assert!(!has_points(images, path), "{path} went to {images}");
        }
        for path in ["ann/1.png", "D:\\theirs\\ann\\1.png", &whole("copy/ann/1.png")] {
            assert!(has_points(images, path), "{path} did not go to {images}");
        }
    }
}

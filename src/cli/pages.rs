//! Where a command's page goes.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use facekiln::files::whole_file;
use facekiln::page;

/// A slip in `--out` must not cost a model or a list, so only a page or an empty file is replaced.
pub fn check_path(out: &Path) -> Result<()> {
    let is_html =
        out.extension().is_some_and(|it| it.eq_ignore_ascii_case("html") || it.eq_ignore_ascii_case("htm"));
    let may_go = |old: std::fs::Metadata| old.is_file() && (is_html || old.len() == 0 || page::is_page(out));
    ensure!(
        out.metadata().ok().is_none_or(may_go),
        "{out:?} is there and is no page: give --out a file that ends in .html"
    );
    whole_file::check_writable(out)
}

/// As `stem` with `.html` or `-2.html` and so on: the first name that is free, or that an earlier page has.
pub fn save_as_free(stem: &Path, page: &str) -> Result<PathBuf> {
    let endings = [".html".into()].into_iter().chain((2..100).map(|number| format!("-{number}.html")));
    for ending in endings {
        let mut path = stem.to_owned();
        path.as_mut_os_string().push(ending);
        match path.symlink_metadata() {
            Err(_) => return whole_file::create(&path, page.as_bytes()).map(|()| path),
            Ok(found) if found.is_file() && page::is_page(&path) => {
                return whole_file::replace(&path, page.as_bytes()).map(|()| path);
            }
            Ok(_) => {}
        }
    }
    Err(anyhow!("other files have its names"))
}

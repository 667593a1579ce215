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

/// Under the first name that is free, or that an earlier page has.
pub fn save_beside(model: &Path, source: &Path, page: &str) -> Result<PathBuf> {
    let source = std::path::absolute(source)?;
    let stem = source.file_stem().unwrap_or("data".as_ref()).to_string_lossy();
    let names = [format!("eval-{stem}.html")]
        .into_iter()
        .chain((2..100).map(|number| format!("eval-{stem}-{number}.html")));
    for path in names.map(|name| model.with_file_name(name)) {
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

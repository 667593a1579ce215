//! Printing. Results go to standard output and everything else to standard error.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use serde::Serialize;

static IS_HUSHED: AtomicBool = AtomicBool::new(false);

/// Turns notes and bars off, for a rank that leaves them to rank 0.
pub fn hush() {
    IS_HUSHED.store(true, Ordering::Relaxed);
}

pub fn is_hushed() -> bool {
    IS_HUSHED.load(Ordering::Relaxed)
}

/// A line for the person who is watching. A run goes on if nobody is.
pub fn note(line: impl AsRef<str>) {
    if !is_hushed() {
        tell(line);
    }
}

/// A note that [`hush`] does not stop.
pub fn tell(line: impl AsRef<str>) {
    // In one write, so that the lines of several ranks do not mix.
    _ = io::stderr().write_all((printable(line.as_ref()) + "\n").as_bytes());
}

/// A line of the result. A reader that has left, as `head` does, is no failure.
pub fn print(line: impl AsRef<str>) -> Result<()> {
    match writeln!(io::stdout(), "{}", line.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    // The library escapes only the controls below a space, and terminals obey the others too.
    let mut text = String::new();
    for letter in serde_json::to_string(value)?.chars() {
        match letter.is_control() {
            true => text += &format!("\\u{:04x}", u32::from(letter)),
            false => text.push(letter),
        }
    }
    print(text)
}

/// Messages quote the user's files, whose control characters must not drive the terminal.
fn printable(text: &str) -> String {
    let shown = |letter: char| match letter.is_control() && letter != '\n' {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    text.replace("\r\n", "\n").chars().map(shown).collect()
}

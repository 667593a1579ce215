//! `facekiln completions`

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;

use super::output::{print, print_json};
use super::{Global, help};

#[derive(Args)]
pub struct Arguments {
    /// The shell to write the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(Arguments { shell }: Arguments, global: &Global) -> Result<()> {
    // The generator would offer hidden commands too.
    let whole = help::command();
    let mut shown = Command::new(env!("CARGO_BIN_NAME"))
        .version(env!("CARGO_PKG_VERSION"))
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, env!("CARGO_BIN_NAME"), &mut script);
    let script = String::from_utf8(script)?;
    if global.json { print_json(&script) } else { print(script.trim_end()) }
}

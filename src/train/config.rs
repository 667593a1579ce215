//! Settings as TOML. A key is a flag's name, and its value goes through that flag's own parser.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{CommandFactory, Parser};
use toml::{Table, Value};

use super::{Flags, Settings};
use crate::backend::{Kernels, Tuned};
use crate::tape::Precision;

const MAX_BYTES: u64 = 1 << 20;
const DATA: &str = "data";
const INIT: &str = "init";
const LANDMARKS: &str = "landmarks";
const ROOT: &str = "root";
const VERIFY: &str = "verify";
const VERIFY_IMAGES: &str = "verify-images";
const VERIFY_LANDMARKS: &str = "verify-landmarks";
const TUNED: &str = "tuned";
const BACKSLASHES: &str = r"A path with backslashes goes in single quotes, as in 'faces\train'";
/// What may differ between the parts of one run. The data is known by its content, wherever it lies.
const FREE_TO_CHANGE: &[&str] = &[
    DATA,
    ROOT,
    LANDMARKS,
    VERIFY,
    VERIFY_IMAGES,
    VERIFY_LANDMARKS,
    "verify-every",
    "precision",
    "kernels",
    "checkpoint-every",
    "stream",
];

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Keys {
    #[command(flatten)]
    flags: Flags,
    #[arg(long)]
    precision: Option<Precision>,
    #[arg(long)]
    kernels: Option<Kernels>,
}

impl From<Keys> for Flags {
    fn from(Keys { flags, precision, kernels }: Keys) -> Self {
        Self { precision, kernels, ..flags }
    }
}

impl Flags {
    /// Takes from the TOML file at `path` each setting that these flags leave open.
    pub fn over_file(self, path: &Path) -> Result<Self> {
        let saved = read(path).with_context(|| format!("cannot use the settings in {path:?}"))?;
        let mut merged = Table::try_from(&saved)?;
        if self.epochs.is_some() || self.steps.is_some() {
            merged.retain(|key, _| !matches!(key, "epochs" | "steps" | "min-steps"));
        } else if self.min_steps.is_some() {
            merged.remove("steps");
        }
        // A margin on distances, on angles and on cosines are three things.
        let by_cosine = |flags: &Self| flags.step.loss.filter(|loss| loss.is_by_cosine());
        if self.step.loss.and(saved.step.loss).is_some() && by_cosine(&self) != by_cosine(&saved) {
            merged.remove("margin");
        }
        merged.extend(Table::try_from(&self)?);

        // The file's root and landmarks belong to the file's data.
        let [given, own] =
            [&self.data, &saved.data].map(|data| data.as_ref().map(|it| it.canonicalize().ok()));
        let is_other_data = given.zip(own).is_some_and(|(given, own)| given != own);
        let mut flags = parse(&merged)?;
        // Without them, the template would claim that the other data is aligned already.
        if let (true, Some(landmarks), None, None) =
            (is_other_data, &saved.landmarks, &self.landmarks, self.template)
        {
            bail!("{path:?} aligns its own data by {landmarks:?}: give --landmarks for this data too");
        }
        if self.step.levels.is_none() && flags.step.asks_for_absent_shortcuts() {
            ensure!(
                !saved.step.asks_for_absent_shortcuts(),
                "levels above 1 in {path:?} applies only with --model lmrn"
            );
            // The shortcuts go with the file's model, which a flag has replaced.
            flags.step.levels = Some(1);
        }
        Ok(Self {
            data: self.data.or(saved.data),
            root: self.root.or(saved.root.filter(|_| !is_other_data)),
            landmarks: self.landmarks.or(saved.landmarks.filter(|_| !is_other_data)),
            init: self.init.or(saved.init),
            verify: if self.verify.is_empty() { saved.verify } else { self.verify },
            verify_images: self.verify_images.or(saved.verify_images),
            verify_landmarks: self.verify_landmarks.or(saved.verify_landmarks),
            tuned: self.tuned.or(saved.tuned),
            ..flags
        })
    }

    /// Paths in the text are relative to `folder`.
    pub(super) fn from_toml(text: &str, folder: &Path) -> Result<Self> {
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            let line_so_far = error.span().and_then(|at| text.get(..at.start)?.rsplit('\n').next());
            anyhow!(
                "{error}{}",
                if line_so_far.is_some_and(|it| it.contains('\\')) { BACKSLASHES } else { "" }
            )
        })?;
        let (data, init) = (take_path(&mut table, DATA, folder)?, take_path(&mut table, INIT, folder)?);
        let tuned = table.remove(TUNED).map(Value::try_into).transpose();
        let tuned = tuned.with_context(|| format!("the {TUNED} lines are damaged, and may be deleted"))?;
        let root = take_path(&mut table, ROOT, folder)?;
        let landmarks = take_path(&mut table, LANDMARKS, folder)?;
        let verify_images = take_path(&mut table, VERIFY_IMAGES, folder)?;
        let verify_landmarks = take_path(&mut table, VERIFY_LANDMARKS, folder)?;
        let files = match table.remove(VERIFY) {
            Some(Value::Array(files)) => files,
            one => one.into_iter().collect(),
        };
        let verify = files.into_iter().map(|file| as_path(file, VERIFY, folder)).collect::<Result<_>>()?;
        Ok(Self {
            data,
            root,
            landmarks,
            init,
            tuned,
            verify,
            verify_images,
            verify_landmarks,
            ..parse(&table)?
        })
    }
}

impl Settings {
    /// A file that repeats the run when it is given to `--config`, from any folder.
    pub fn to_toml(&self, tuned: Option<&Tuned>) -> Result<String> {
        let tuned = tuned.map(tuned_lines).transpose()?.unwrap_or_default();
        Ok(format!("{}{}{tuned}", self.paths()?, toml::to_string(&self.flags)?))
    }

    /// Names each setting that makes `now` another run, with both values.
    pub fn changes_to(&self, now: &Self) -> Result<Vec<String>> {
        let table = |settings: &Self| anyhow::Ok(settings.to_toml(None)?.parse::<Table>()?);
        let tables = [table(self)?, table(now)?];
        let keys: BTreeSet<&str> = tables.iter().flat_map(Table::keys).map(String::as_str).collect();
        let change = |key| {
            let [before, now] = tables.each_ref().map(|it| it.get(key).map_or("not set".into(), as_argument));
            (before != now).then(|| format!("--{key} was {before} and is now {now}"))
        };
        Ok(keys.into_iter().filter(|key| !FREE_TO_CHANGE.contains(key)).filter_map(change).collect())
    }

    fn paths(&self) -> Result<Table> {
        let whole =
            |path: &PathBuf| anyhow::Ok(Value::from(path::absolute(path)?.to_string_lossy().as_ref()));
        let Flags { data, root, landmarks, init, verify, verify_images, verify_landmarks, .. } = &self.flags;
        let of_set = [(DATA, data), (ROOT, root), (LANDMARKS, landmarks), (INIT, init)];
        let mut paths = Table::new();
        for (key, path) in
            of_set.into_iter().chain([(VERIFY_IMAGES, verify_images), (VERIFY_LANDMARKS, verify_landmarks)])
        {
            if let Some(path) = path {
                paths.insert(key.into(), whole(path)?);
            }
        }
        if !verify.is_empty() {
            paths.insert(VERIFY.into(), Value::Array(verify.iter().map(whole).collect::<Result<_>>()?));
        }
        Ok(paths)
    }
}

/// As dotted keys, since a table would swallow a setting that someone adds at the end of the file.
fn tuned_lines(Tuned { card, choices }: &Tuned) -> Result<String> {
    let mut lines = format!("\n{TUNED}.card = {}\n", Value::from(card.as_str()));
    for (product, choice) in choices {
        lines +=
            &format!("{TUNED}.choices.{} = {}\n", Value::from(product.as_str()), Value::try_from(choice)?);
    }
    Ok(lines)
}

fn read(path: &Path) -> Result<Flags> {
    Flags::from_toml(&read_config_text(path)?, &path.with_file_name(""))
}

pub(crate) fn read_config_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "the file is past the limit of {MAX_BYTES} bytes");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not UTF-8 text: save it as UTF-8");
    Ok(text.into())
}

fn take_path(table: &mut Table, key: &str, folder: &Path) -> Result<Option<PathBuf>> {
    table.remove(key).map(|value| as_path(value, key, folder)).transpose()
}

fn as_path(value: Value, key: &str, folder: &Path) -> Result<PathBuf> {
    let Value::String(path) = value else { bail!("{key} must be a path in quotes, not {value}") };
    if folder.join(&path).exists() {
        return Ok(folder.join(path));
    }
    ensure!(!path.contains(char::is_control), "{key} is {path:?}, with a control character. {BACKSLASHES}");
    Ok(folder.join(path.replace('\\', "/")))
}

fn parse(table: &Table) -> Result<Flags> {
    let command = Keys::command();
    let known: Vec<&str> = command.get_arguments().filter_map(clap::Arg::get_long).collect();
    let mut arguments = Vec::new();
    for (key, value) in table {
        ensure!(!value.is_table(), "settings go at the top of the file, not under [{key}]");
        let flag = key.replace('_', "-");
        ensure!(known.contains(&&*flag), "{key:?} is no setting. These are: {DATA}, {}", known.join(", "));
        arguments.push(format!("--{flag}={}", as_argument(value)));
    }
    let keys = Keys::try_parse_from(arguments).map_err(|error| {
        // What follows the first paragraph is advice for the command line.
        let message = error.to_string();
        anyhow!("{}", message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
    })?;
    Ok(keys.into())
}

fn as_argument(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Float(number) => number.to_string(),
        Value::Array(items) => items.iter().map(as_argument).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Choice;
    use crate::tape::{Loss, Optimizer, OptimizerKind};
    use crate::train::{Length, Recipe};

    fn flags(line: &str) -> Flags {
        Keys::parse_from(line.split_whitespace()).into()
    }

    fn settings(file: impl AsRef<[u8]>, line: &str) -> Result<Settings> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("mine.toml");
        std::fs::write(&path, file)?;
        Settings::new(flags(line).over_file(&path)?)
    }

    #[test]
    fn saved_settings_read_back_the_same() {
        for line in [
            "",
            "/list.txt --root /faces --model lmrn --levels 4 --input 32x48x3 --steps 0 --seed 9223372036854775807",
            "--init /old --checkpoint-every 5",
            "--epochs 3 --min-steps 50",
            "--warmup 7 --clip 0.5 --accumulate 3 --as-gpus 2",
            "--loss triplet --raw-features --margin 1 --optimizer sgd --momentum 0 --precision f32 --kernels plain",
            "--optimizer improved-adam --decay-rates 0.1,0.2,0.3 --delta 1e-12 --rate-memory per-weight --augment mirror,noise --lr 0.1234567890123",
        ] {
            let original = Settings::new(flags(line)).unwrap();
            assert_eq!(settings(original.to_toml(None).unwrap(), "").unwrap(), original, "{line}");
        }
    }

    #[test]
    fn recorded_kernels_read_back_and_leave_the_end_of_the_file_open() {
        let choices = [("bf16 a.b".to_owned(), Choice { kernel: "tile".into(), parts: 3 })].into();
        let tuned = Tuned { card: "a \"card\"".into(), choices };
        let file = Settings::new(flags("")).unwrap().to_toml(Some(&tuned)).unwrap() + "precision = 'f32'\n";
        let read = settings(&file, "--seed 1").unwrap();
        assert_eq!((read.tuned(), read.recipe.precision), (Some(&tuned), Some(Precision::F32)));
    }

    #[test]
    fn flags_override_the_file_and_retire_what_no_longer_applies() {
        let file =
            Settings::new(flags("--model lmrn --levels 2 --seed 7 --lr 0.5")).unwrap().to_toml(None).unwrap();
        let changed = settings(&file, "--model resnet18 --loss softmax --steps 3 --lr 0.25").unwrap().recipe;
        assert_eq!((changed.length, changed.rate, changed.seed), (Length::Steps(3), 0.25, 7));
        assert!(!changed.loss.uses_embedding());
        assert_eq!(settings("levels = 2", "--model lmrn").unwrap().architecture.levels, 2);
        assert!(settings(&file, "--model resnet18 --levels 2").is_err());
    }

    #[test]
    fn a_length_on_the_command_line_replaces_the_files() {
        let usual = Settings::new(flags("")).unwrap().to_toml(None).unwrap();
        for (file, line, length) in [
            (&*usual, "--epochs 3", Length::Epochs(3)),
            (&usual, "--min-steps 7", Length::AtLeast { epochs: 20, steps: 7 }),
            ("steps = 5", "--min-steps 7", Length::AtLeast { epochs: 20, steps: 7 }),
        ] {
            assert_eq!(settings(file, line).unwrap().recipe.length, length, "{line}");
        }
    }

    #[test]
    fn a_file_saved_under_other_defaults_means_the_same_run() {
        let Settings { recipe, dropout, .. } =
            settings(include_str!("../../tests/fixtures/config-paper-recipe.toml"), "").unwrap();
        let expected = Recipe {
            loss: Loss::JOINT,
            optimizer: Optimizer::new(OptimizerKind::ImprovedAdam),
            rate: 2e-4,
            length: Length::Epochs(10),
            augment: "noise".parse().unwrap(),
            holdout: 3,
            seed: 10,
            ..Recipe::default()
        };
        assert_eq!((recipe, dropout), (expected, 0.5));
    }

    #[test]
    fn a_file_may_be_written_as_people_write_them() {
        let typed =
            "\u{feff}# mine\r\nbatch_size = '4'\r\nlr = 1\r\nsteps = 1e3\r\naugment = ['crop', 'noise']\r\n";
        let expected =
            Settings::new(flags("--batch-size 4 --lr 1 --steps 1000 --augment noise,crop")).unwrap();
        assert_eq!(settings(typed, "").unwrap(), expected);
        let from_powershell: Vec<u8> = typed.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(settings(from_powershell, "").unwrap(), expected);
        assert_eq!(settings(format!("{typed}\r\n \t\r\noptimizer = 'Adam'"), "").unwrap(), expected);
        assert!(format!("{:#}", settings(b"data = 'Jos\xe9'", "").unwrap_err()).contains("save it as UTF-8"));
    }

    #[test]
    fn the_data_path_is_relative_to_the_file() {
        let settings = settings("data = 'faces'", "").unwrap();
        let folder = settings.folder().unwrap();
        assert!(folder.starts_with(std::env::temp_dir()) && folder.ends_with("faces"), "{folder:?}");
    }

    #[test]
    fn a_path_may_have_spaces_and_backslashes() {
        let settings = settings("data = 'my faces\\train'\ninit = \"runs\\\\old\"", "").unwrap();
        assert!(settings.folder().unwrap().ends_with("my faces/train"));
        assert!(settings.init().unwrap().ends_with("runs/old"));
    }

    #[test]
    fn a_faulty_file_is_named_with_the_cause() {
        for (file, cause) in [
            ("learning_rate = 1", "\"learning_rate\" is no setting"),
            ("[train]\nlr = 1", "not under [train]"),
            ("model = lmrn", "line 1"),
            ("model = 'vgg'", "resnet18-new"),
            ("epochs = 1.5", "'1.5' for '--epochs"),
            ("epochs = 1\nsteps = 1", "cannot be used with"),
            ("batch-size = 1\nbatch_size = 2", "multiple times"),
            ("levels = 2", "--model lmrn"),
            ("tuned.card = 3", "the tuned lines are damaged"),
            ("data = 3", "a path in quotes"),
            (r#"data = "faces\train""#, "single quotes"),
            (r#"data = "faces\orl""#, "single quotes"),
            (r#"data = "C:\Users\ann""#, "single quotes"),
            ("My settings\nlr = 1", "line 1"),
        ] {
            let error = format!("{:#}", settings(file, "").unwrap_err());
            assert!(error.contains("mine.toml") && error.contains(cause), "{error}");
        }
    }
}

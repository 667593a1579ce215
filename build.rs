//! Compiles the kernels with nvcc, where there is one. It never looks for a GPU.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

/// Each gets machine code, and PTX for the simulator and for cards newer than Hopper.
const ARCHITECTURES: [&str; 3] = ["75", "80", "90a"];

/// The first with sparse `wgmma`.
const OLDEST_RELEASE: (i32, i32) = (12, 2);

fn main() -> Result<()> {
    println!("cargo::rustc-check-cfg=cfg(has_kernels)");
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    let out = PathBuf::from(env::var_os("OUT_DIR").context("cargo sets OUT_DIR")?);
    let mut modules = String::new();
    if let Some(nvcc) = find_nvcc() {
        let (major, minor) = release(&nvcc)?;
        println!("cargo::rustc-env=FACEKILN_BUILT_WITH={major}.{minor}");
        let sources = sources(Path::new("kernels"))?;
        let log = compile_all(&nvcc, &sources, &out).context(
            "nvcc cannot compile the kernels. If it refuses this C++ compiler, name an older one in NVCC_CCBIN. \
             NVCC=none builds for the CPU alone",
        )?;
        fs::write(out.join("ptxas.log"), log)?;
        for source in &sources {
            modules += &format!("({:?}, include_bytes!({:?})),", module_name(source), fatbin(source, &out));
        }
        println!("cargo::rustc-cfg=has_kernels");
    } else {
        // A missing path makes cargo run this again, so an nvcc that is installed later is found.
        println!("cargo::rerun-if-changed=.cuda");
        println!(
            "cargo::warning=no nvcc of CUDA 12.2 or later was found, so this build runs on the CPU alone: NVCC names one, and `make` installs one"
        );
    }
    let listing = format!("const MODULES: &[(&str, &[u8])] = &[{modules}];\n");
    Ok(fs::write(out.join("kernels.rs"), listing)?)
}

/// One that is named is taken or refused, and `none` asks for none. Of the others, those that are too old are passed over.
fn find_nvcc() -> Option<PathBuf> {
    if let Some(named) = env::var_os("NVCC").filter(|named| !named.is_empty()) {
        return (named != "none").then(|| named.into());
    }
    let home = env::var_os("CUDA_HOME").map(|home| Path::new(&home).join("bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    let usual = ["/usr/local/cuda/bin", ".cuda/bin", ".cuda/nvidia/cu13/bin"].map(PathBuf::from);
    let folders = home.into_iter().chain(env::split_paths(&path)).chain(usual);
    folders.map(|folder| folder.join("nvcc")).find(|nvcc| release(nvcc).is_ok())
}

fn release(nvcc: &Path) -> Result<(i32, i32)> {
    let banner = run(Command::new(nvcc).arg("--version"))?;
    let numbers = banner.split("release ").nth(1).and_then(|rest| rest.split(',').next()?.split_once('.'));
    let release = numbers.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    release
        .filter(|&release| release >= OLDEST_RELEASE)
        .with_context(|| format!("{} is not an nvcc of CUDA 12.2 or later", nvcc.display()))
}

fn sources(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(sources(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "cu") {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

fn module_name(source: &Path) -> String {
    source.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn fatbin(source: &Path, out: &Path) -> PathBuf {
    out.join(module_name(source)).with_extension("fatbin")
}

/// Returns what ptxas reports about each kernel.
fn compile_all(nvcc: &Path, sources: &[PathBuf], out: &Path) -> Result<String> {
    let compile = |source: &Path| {
        let mut command = Command::new(nvcc);
        command.args(["-std=c++17", "-O3", "--fatbin", "-Xfatbin=-compress=false", "-Xptxas=-v"]);
        command.args(
            ARCHITECTURES.map(|arch| format!("-gencode=arch=compute_{arch},code=[sm_{arch},compute_{arch}]")),
        );
        run(command.arg(source).arg("-o").arg(fatbin(source, out)))
    };
    thread::scope(|scope| {
        let workers: Vec<_> = sources.iter().map(|source| scope.spawn(|| compile(source))).collect();
        workers.into_iter().map(|worker| worker.join().expect("running nvcc does not panic")).collect()
    })
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{command:?} failed:\n{printed}");
    Ok(printed)
}

//! Finding NCCL, and the few of its functions that a run needs.
//!
//! The types are cudarc's. Its loader is not used: it never tries `libnccl.so.2`, the only name that most
//! packages install, and it panics over a missing library or function.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use libloading::Library;

const NAME: &str = "libnccl.so.2";
/// 2.14, as NCCL numbers it. Captured and plain calls can be mixed, and errors have a text.
const OLDEST_VERSION: c_int = 21_400;
const MEND: &str =
    "install libnccl2, conda's nccl or pip's nvidia-nccl-cu13, or add its folder to LD_LIBRARY_PATH";

/// An `ncclResult_t`. Not cudarc's enum, since newer releases have more codes.
pub type Code = c_int;

macro_rules! functions {
    ($($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Nccl {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            /// Its version and its file.
            release: String,
        }

        impl Nccl {
            fn bind(library: &'static Library, release: String) -> Result<Self> {
                // SAFETY: each type is that of `nccl.h`, and the library is never unloaded.
                unsafe { Ok(Self { $($field: *library.get($symbol).context(concat!("it lacks ", $symbol))?,)* release }) }
            }
        }
    };
}

functions! {
    unique_id = "ncclGetUniqueId"(*mut ncclUniqueId) -> Code;
    join = "ncclCommInitRank"(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Code;
    destroy = "ncclCommDestroy"(ncclComm_t) -> Code;
    async_error = "ncclCommGetAsyncError"(ncclComm_t, *mut Code) -> Code;
    error_name = "ncclGetErrorString"(Code) -> *const c_char;
    last_error = "ncclGetLastError"(ncclComm_t) -> *const c_char;
    all_reduce = "ncclAllReduce"(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> Code;
    all_gather = "ncclAllGather"(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t) -> Code;
    broadcast = "ncclBroadcast"(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Code;
}

/// The version and the file of the NCCL that a run would load. The error names the mend.
pub fn nccl_release() -> Result<String> {
    Ok(Nccl::get()?.release.clone())
}

impl Nccl {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nccl>> = OnceLock::new();
        LOADED.get_or_init(Self::find).as_ref().map_err(|error| anyhow!("{error:#}: {MEND}"))
    }

    fn find() -> Result<Self> {
        let mut refused = None;
        for path in [NAME, "libnccl.so"].map(PathBuf::from).into_iter().chain(beside_programs()) {
            // SAFETY: NCCL's initialisers have no preconditions.
            match unsafe { Library::new(&path) }.map_err(anyhow::Error::from) {
                Ok(library) => match Self::check(library, &path.to_string_lossy()) {
                    Ok(nccl) => return Ok(nccl),
                    Err(error) => _ = refused.get_or_insert(error.context(format!("cannot use {path:?}"))),
                },
                // The loader's message starts with the file that it misses.
                Err(error)
                    if error
                        .root_cause()
                        .to_string()
                        .contains(&format!("{}: cannot open", path.display())) => {}
                Err(error) => _ = refused.get_or_insert(error.context(format!("cannot load {path:?}"))),
            }
        }
        Err(refused.unwrap_or_else(|| anyhow!("NCCL ({NAME}) was not found")))
    }

    fn check(library: Library, file: &str) -> Result<Self> {
        let mut version = 0;
        // SAFETY: the type is that of `nccl.h`, and the function writes one int.
        unsafe {
            let get = library.get::<unsafe extern "C" fn(*mut c_int) -> Code>("ncclGetVersion");
            get.context("it is no NCCL")?(&mut version);
        }
        ensure!(version >= OLDEST_VERSION, "it is older than NCCL 2.14");
        let release = format!("{}.{}.{} ({file})", version / 10_000, version / 100 % 100, version % 100);
        Self::bind(Box::leak(library.into()), release)
    }

    /// Turns a function's result into NCCL's own words.
    pub fn outcome(&self, code: Code) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both take any argument, and return a string that NCCL keeps.
        let [name, detail] = unsafe {
            [(self.error_name)(code), (self.last_error)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let detail = if detail.trim().is_empty() { "NCCL_DEBUG=WARN says more" } else { detail.trim() };
        bail!("NCCL failed with {name}: {detail}")
    }
}

/// The copies that conda and pip keep beside the programs on the PATH, where the system's loader does not look.
fn beside_programs() -> impl Iterator<Item = PathBuf> {
    let folders: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let libraries = folders.into_iter().filter(|it| it.is_absolute()).map(|it| it.with_file_name("lib"));
    libraries.flat_map(|lib| {
        let mut pythons: Vec<PathBuf> =
            fs::read_dir(&lib).into_iter().flatten().flatten().map(|it| it.path()).collect();
        pythons.sort();
        let packages =
            pythons.into_iter().flat_map(|it| [it.join("site-packages"), it.join("dist-packages")]);
        let folders = [lib].into_iter().chain(packages.map(|it| it.join("nvidia/nccl/lib")));
        folders.map(|folder| folder.join(NAME)).filter(|path| path.exists())
    })
}

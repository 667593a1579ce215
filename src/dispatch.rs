//! Choosing vector instructions when the program runs.

use std::mem::discriminant;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use pulp::{Arch, Simd};

pub const CAP: &str = "FACEKILN_VECTORS";

/// The widest vectors that this CPU has and the environment allows.
pub static ARCH: LazyLock<Arch> = LazyLock::new(|| match std::env::var(CAP).as_deref() {
    #[cfg(target_arch = "x86_64")]
    Ok("avx2") => pulp::x86::V3::try_new().map_or(Arch::Scalar, Arch::V3),
    Ok("none") => Arch::Scalar,
    _ => Arch::new(),
});

/// The name of [`ARCH`], unless it is plain scalars.
pub fn vectors() -> Option<&'static str> {
    match *ARCH {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(_) => Some("AVX-512"),
        #[cfg(target_arch = "x86_64")]
        Arch::V3(_) => Some("AVX2"),
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(_) => Some("Neon"),
        _ => None,
    }
}

pub fn is_capped() -> bool {
    discriminant(&*ARCH) != discriminant(&Arch::new())
}

pub fn check_cap() -> Result<()> {
    let cap = std::env::var_os(CAP).unwrap_or_default();
    ensure!(["", "avx2", "none"].iter().any(|&known| cap == known), "{CAP} is avx2 or none, not {cap:?}");
    Ok(())
}

/// Compiles the block once for each width of vector, and runs the widest that this CPU has. That reaches
/// only into functions that are inlined. With `|simd|` first, the block can name the instructions.
macro_rules! vectorised {
    (|$simd:ident| $body:block) => {
        match *$crate::dispatch::ARCH {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4($simd) => vectorised!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3($simd) => vectorised!($simd, $body),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon($simd) => vectorised!($simd, $body),
            _ => {
                let $simd = pulp::Scalar::new();
                vectorised!($simd, $body)
            }
        }
    };
    ($simd:ident, $body:block) => {
        $crate::dispatch::compiled_for(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
    ($body:block) => {
        vectorised!(|simd| $body)
    };
}
pub(crate) use vectorised;

/// The bound makes the closure a `FnOnce`. Any other kind is called through a shim that is not inlined.
#[inline(always)]
pub fn compiled_for<T>(simd: impl Simd, work: impl FnOnce() -> T) -> T {
    simd.vectorize(work)
}

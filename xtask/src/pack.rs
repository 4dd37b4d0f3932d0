//! The archive that carries the tests and benchmarks to a GPU host with no Rust or LLVM.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use hlofuse_stream_executor::toolkit;

use crate::cargo::{self, Profile};
use crate::gpu::Suite;
use crate::shell::Run;
use crate::{deployment, plugin};

/// The name of the archive and of the one folder in it.
const NAME: &str = "hlofuse-gpu";
const MAX_BYTES: u64 = 60_000_000;
/// Four of the files hold LLVM. One thread, with a dictionary that spans two of them, stores most of it once.
const COMPRESSOR: &str = "xz --threads=1 --lzma2=preset=3,dict=192MiB";
const TOOLKIT_FOLDER: &str = "cuda";
/// The JAX plugin's library.
pub const PLUGIN: &str = "libhlofuse_pjrt.so";

/// The shared libraries that the smallest Ubuntu 24.04 has, and the version of its C library.
const STOCK_LIBRARIES: [&str; 11] = [
    "ld-linux-x86-64.so.2",
    "libc.so.6",
    "libdl.so.2",
    "libffi.so.8", // apt needs it, through GnuTLS
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
    "libstdc++.so.6",
    "libz.so.1",
    "libzstd.so.1",
];
const STOCK_GLIBC_MINOR: u32 = 39;

/// The folder of the unpacked archive, if this program runs from one.
pub fn unpacked_folder() -> Option<PathBuf> {
    let folder = env::current_exe().ok()?.parent()?.to_owned();
    folder.join("bench/peers.py").is_file().then_some(folder)
}

/// The folder that has `bench` and the Python package: the unpacked archive, or else the workspace.
pub fn home() -> PathBuf {
    unpacked_folder().unwrap_or_else(|| cargo::root().to_owned())
}

/// Where a test binary is in the archive.
pub fn suite_path(suite: Suite) -> PathBuf {
    Path::new("suites").join(suite.package())
}

/// Has `command` compile with the archive's libdevice, which is the one that was tested before packing.
pub fn use_packed_toolkit<'a>(command: &'a mut Command, folder: &Path) -> &'a mut Command {
    command.env("HLOFUSE_CUDA_DIR", folder.join(TOOLKIT_FOLDER))
}

/// Builds and writes the archive.
pub fn write(suites: &[Suite]) -> Result<()> {
    // One build for all, since cargo would compile shared dependencies again for each set of features.
    let mut selection = Suite::selection(suites);
    selection.extend(deployment::SELECTION);
    selection.extend(["--package", "xtask", "--bin", "xtask", "--package", "hlofuse-pjrt", "--lib"]);
    let built = cargo::build(Profile::Release, &selection)?;
    let mut files = vec![
        (built.executable("compiler", "hlofuse")?, PathBuf::from("hlofuse")),
        (built.library("pjrt")?, PathBuf::from(PLUGIN)),
        (built.executable("xtask", "xtask")?, PathBuf::from("xtask")),
        (built.executable("stream-executor", deployment::RUNNER)?, PathBuf::from(deployment::RUNNER)),
    ];
    for &suite in suites {
        files.push((built.executable(suite.folder(), "suite")?, suite_path(suite)));
    }
    for (binary, name) in &files {
        let listing =
            Command::new("readelf").args(["--dynamic", "--version-info"]).arg(binary).env("LC_ALL", "C").read()?;
        let needs = beyond_stock(&listing).join(", ");
        ensure!(needs.is_empty(), "{} needs {needs}, which Ubuntu 24.04 lacks", name.display());
    }
    files.push((toolkit::libdevice()?, Path::new(TOOLKIT_FOLDER).join(toolkit::LIBDEVICE)));

    let staging = tempfile::tempdir()?;
    let folder = staging.path().join(NAME);
    for (source, name) in files {
        let destination = folder.join(name);
        fs::create_dir_all(destination.parent().unwrap_or(&folder))?;
        fs::copy(&source, destination).with_context(|| format!("cannot copy {}", source.display()))?;
    }
    let sources = ["bench", "examples", plugin::PACKAGE];
    Command::new("cp").current_dir(cargo::root()).args(["-R", "--parents"]).args(sources).arg(&folder).run()?;

    let output = cargo::root().join(".pack");
    fs::create_dir_all(&output)?;
    let archive = output.join(format!("{NAME}.tar.xz"));
    let mut tar = Command::new("tar");
    tar.current_dir(&staging).args(["--create", "--sort=name", "--use-compress-program", COMPRESSOR]);
    tar.args(["--exclude=__pycache__", "--file"]).arg(&archive).arg(NAME).run()?;
    let bytes = fs::metadata(&archive)?.len();
    let megabytes = bytes as f64 / 1e6;
    ensure!(bytes < MAX_BYTES, "the archive has {megabytes:.1} MB, which is too much; pack fewer --suites");
    println!("Wrote {} ({megabytes:.1} MB). On the GPU host:", archive.display());
    println!("  tar -xf {NAME}.tar.xz && cd {NAME} && ./xtask gpu-test && ./xtask bench");
    Ok(())
}

/// The libraries and C library versions in readelf's listing that a stock host lacks.
fn beyond_stock(listing: &str) -> Vec<&str> {
    let libraries = listing.lines().filter_map(|line| line.split_once("Shared library: [")?.1.strip_suffix(']'));
    let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    let too_new = listing.split_whitespace().filter(|word| minor(word) > Some(STOCK_GLIBC_MINOR));
    libraries.filter(|library| !STOCK_LIBRARIES.contains(library)).chain(too_new).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_shared_llvm_or_a_newer_c_library_is_noticed() {
        let listing = "
 0x0000000000000001 (NEEDED)             Shared library: [libLLVM.so.22.1]
 0x0000000000000001 (NEEDED)             Shared library: [libc.so.6]
  0x0030:   Name: GLIBC_2.2.5  Flags: none  Version: 4
  0x0040:   Name: GLIBC_2.39  Flags: none  Version: 3
  0x0050:   Name: GLIBC_2.41  Flags: none  Version: 2";
        assert_eq!(super::beyond_stock(listing), ["libLLVM.so.22.1", "GLIBC_2.41"]);
    }
}

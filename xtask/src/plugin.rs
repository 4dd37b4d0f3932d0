//! The JAX plugin: its library, its tests and its wheel.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::cargo::{self, Profile};
use crate::setup;
use crate::shell::Run;

/// The folder of the Python package.
pub const PACKAGE: &str = "pjrt/python";
/// Each Python gets the newest JAX that there is for it.
const TEST_PACKAGES: [&str; 3] = ["jax>=0.10.2", "pytest==9.2.0", "tqdm"];
const WHEEL_TOOLS: [&str; 2] = ["auditwheel>=6", "patchelf"];
/// That of Ubuntu 22.04.
const WHEEL_PLATFORM: &str = "manylinux_2_35_x86_64";

/// The options of `plugin-test`.
#[derive(clap::Args, Default)]
pub struct TestOptions {
    /// Run on the GPU, not on the simulator.
    #[arg(long)]
    pub cuda: bool,
    /// A Python that has JAX, pytest and tqdm [default: python3, with those installed under target/]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
    /// Passed on to pytest.
    #[arg(last = true)]
    pub arguments: Vec<String>,
}

/// Builds the shared library and returns its path.
pub fn build(profile: Profile) -> Result<PathBuf> {
    let selection: &[&str] = match profile {
        // With a test selected, dependencies get the features that `cargo test` gave them, and are not compiled again.
        Profile::Dev => &["--workspace", "--lib", "--test", "cli"],
        Profile::Release => &["--workspace", "--lib"],
    };
    cargo::build(profile, selection)?.library("pjrt")
}

/// Runs the Python package's tests on a debug build.
pub fn test(options: &TestOptions) -> Result<()> {
    let library = build(Profile::Dev)?;
    let mut paths = vec![cargo::root().join(PACKAGE)];
    if options.python.is_none() {
        paths.push(install("plugin-tests", &TEST_PACKAGES)?);
    }
    let mut pytest = Command::new(options.python.as_deref().unwrap_or(Path::new("python3")));
    pytest.args(["-m", "pytest", "--quiet", "-p", "no:cacheprovider"]).arg(cargo::root().join("pjrt/tests"));
    pytest.env("PYTHONPATH", env::join_paths(paths)?).env("HLOFUSE_LIBRARY", library);
    pytest.env("HLOFUSE_DEVICE", if options.cuda { "cuda" } else { "host" }).args(&options.arguments).run()
}

/// Builds the package as pip would, and has auditwheel check its symbols and add the libraries that manylinux lacks.
pub fn wheel() -> Result<()> {
    let tools = install("wheel-tools", &WHEEL_TOOLS)?;
    let plain = tempfile::tempdir()?;
    pip("wheel").args(["--no-deps", "--verbose", "--wheel-dir"]).arg(plain.path()).arg(cargo::root()).run()?;

    let wheels = cargo::root().join("target/wheels");
    if wheels.exists() {
        fs::remove_dir_all(&wheels)?;
    }
    let programs = env::var_os("PATH").unwrap_or_default();
    let programs = env::join_paths([tools.join("bin")].into_iter().chain(env::split_paths(&programs)))?;
    let mut repair = Command::new("python3");
    repair.args(["-m", "auditwheel", "repair", "--plat", WHEEL_PLATFORM, "--wheel-dir"]).arg(&wheels);
    for entry in fs::read_dir(&plain)? {
        repair.arg(entry?.path());
    }
    repair.env("PYTHONPATH", tools).env("PATH", programs).run()
}

/// Installs Python packages into a folder under `target`, unless it has them, and returns the folder.
pub fn install(name: &str, packages: &[&str]) -> Result<PathBuf> {
    setup::ensure(setup::Pip::Always)?;
    let folder = cargo::root().join("target").join(name);
    let record = folder.join("installed.txt");
    let wanted = Command::new("python3").arg("--version").read()? + &packages.join("\n");
    if !fs::read_to_string(&record).is_ok_and(|installed| installed == wanted) {
        pip("install").args(["--quiet", "--upgrade", "--no-compile", "--target"]).arg(&folder).args(packages).run()?;
        fs::write(record, wanted)?;
    }
    Ok(folder)
}

fn pip(verb: &str) -> Command {
    let mut command = Command::new("python3");
    command.args(["-m", "pip", verb]).env("PIP_ROOT_USER_ACTION", "ignore");
    command
}

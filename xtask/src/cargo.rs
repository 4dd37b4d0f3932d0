//! Building the workspace.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::shell::Run;
use crate::{pack, setup};

/// The folder of the workspace that this program was built from.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// Installs what a build needs, and returns `cargo <verb>` in the workspace.
pub fn cargo(verb: &str) -> Result<Command> {
    ensure!(
        pack::unpacked_folder().is_none(),
        "this needs hlofuse's sources; the archive has `gpu-test`, `bench` and `fuzz`"
    );
    setup::ensure(setup::Pip::IfNeeded)?;
    Ok(without_setup(verb))
}

/// `cargo <verb>` in the workspace, for what needs no LLVM.
pub fn without_setup(verb: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root()).arg(verb);
    command
}

/// A cargo profile.
#[derive(Clone, Copy, PartialEq)]
pub enum Profile {
    Dev,
    Release,
}

#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    target: Target,
    executable: Option<PathBuf>,
    filenames: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

/// The programs and libraries that a build made.
pub struct Built(Vec<Artifact>);

impl Built {
    /// The binary or test `name` of the package in `folder`.
    pub fn executable(&self, folder: &str, name: &str) -> Result<PathBuf> {
        let executable = self.of(folder).filter(|it| it.target.name == name).find_map(|it| it.executable.clone());
        executable.with_context(|| format!("cargo built no `{name}` in {folder}"))
    }

    /// The shared library of the package in `folder`.
    pub fn library(&self, folder: &str) -> Result<PathBuf> {
        let library = self.of(folder).flat_map(|it| &it.filenames).find(|it| it.extension() == Some("so".as_ref()));
        library.cloned().with_context(|| format!("cargo built no shared library in {folder}"))
    }

    fn of(&self, folder: &str) -> impl Iterator<Item = &Artifact> {
        let manifest = root().join(folder).join("Cargo.toml");
        self.0.iter().filter(move |it| it.manifest_path == manifest)
    }
}

/// Runs `cargo build` with `selection`, its packages and targets.
pub fn build(profile: Profile, selection: &[&str]) -> Result<Built> {
    let mut command = cargo("build")?;
    command.args(selection).args((profile == Profile::Release).then_some("--release"));
    let messages = command.arg("--message-format=json-render-diagnostics").read()?;
    // The other messages are about build scripts.
    Ok(Built(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()))
}

/// Builds the `hlofuse` command and returns its path.
pub fn build_hlofuse(profile: Profile) -> Result<PathBuf> {
    build(profile, &["--package", "hlofuse", "--bin", "hlofuse"])?.executable("compiler", "hlofuse")
}

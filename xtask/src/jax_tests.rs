//! JAX's own tests, through the plugin. `xtask/jax_tests/run.py` does the work, and also runs alone.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::cargo::{self, Profile};
use crate::plugin;
use crate::shell::Run;

/// The tests are those of JAX 0.11, which needs Python 3.12.
const PACKAGES: [&str; 6] = ["jax==0.11.2", "pytest==9.2.0", "pytest-xdist", "absl-py", "hypothesis", "mpmath"];

/// The options of `jax-tests`.
#[derive(clap::Args)]
pub struct Options {
    /// A checkout of jax-ml/jax, at commit cec06d116c.
    path: PathBuf,
    /// Run on the GPU, not on the simulator.
    #[arg(long)]
    cuda: bool,
    /// Compile with --strict.
    #[arg(long)]
    strict: bool,
    /// Also compare the reader with jaxlib's converter on every program of the run.
    #[arg(long)]
    judge: bool,
    /// A Python that has JAX, pytest, pytest-xdist, absl-py, hypothesis and mpmath [default: python3, with those
    /// installed under target/]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Passed on to xtask/jax_tests/run.py, such as `--every 10` or `nn_test.py`.
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut paths = vec![cargo::root().join(plugin::PACKAGE)];
    if options.python.is_none() {
        paths.push(plugin::install("jax-tests-packages", &PACKAGES)?);
    }
    let output = cargo::root().join("target/jax-tests");
    let mut script = Command::new(options.python.as_deref().unwrap_or(Path::new("python3")));
    script.arg(cargo::root().join("xtask/jax_tests/run.py")).arg(&options.path).args(&options.arguments);
    script.arg("--output").arg(&output);
    script.args(options.strict.then_some("--strict")).args(options.judge.then_some("--judge"));
    script.env("PYTHONPATH", std::env::join_paths(paths)?).env("HLOFUSE_LIBRARY", plugin::build(Profile::Release)?);
    let tested = script.env("HLOFUSE_DEVICE", if options.cuda { "cuda" } else { "host" }).run();
    if options.judge {
        let mut judge = cargo::without_setup("run");
        judge.args(["--release", "--package", "hlofuse-stablehlo", "--example", "judge"]);
        judge.arg(output.join("programs")).run()?;
    }
    tested
}

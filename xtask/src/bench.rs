//! Timing hlofuse and its peers on the workloads of `bench/`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use hlofuse_stream_executor::DeviceDescription;
use serde::Deserialize;

use crate::cargo::{self, Profile};
use crate::shell::Run;
use crate::table::{self, PeerTime, Row, Timing};
use crate::{chart, pack, programs};

const PRODUCTS: &str = "products";
const OPERATORS: &str = "operators";
const FURTHER: &str = "further";
/// These run through JAX, and have a table of their own.
const PROGRAMS: &str = "programs";
const FAMILIES: &str = "families";
/// These groups are timed only when they are asked for, and any modules have folders of their own.
const EXTRAS: [&str; 5] = [PRODUCTS, OPERATORS, FURTHER, PROGRAMS, FAMILIES];

/// The groups of the scripts in `bench/`, which only a Python with JAX could read.
const GROUPS: [(&str, &str); 8] = [
    (
        "memory",
        "bias_gelu swiglu adamw softmax softmax_odd softmax_vocab add_rmsnorm layernorm layernorm_bwd cross_entropy \
         rope transpose_add column_sum global_norm argmax quantize_fp8 groupnorm_silu embedding scatter_add",
    ),
    ("matmul", "gemm gemm_bias_gelu gated_mlp int8_weight_gemm attention"),
    ("model", "gpt_block scanned_layers decode_attention mlp_train_step"),
    (PRODUCTS, "gemm_8192 gemm_nt gemm_tn gemm_tt"),
    (
        OPERATORS,
        "attention_train vit_attention_train conv3x3_relu conv_strided_train conv_stem conv_depthwise \
         max_pool_train gemm_fp8 gemm_3072 gemm_f32_weights cumsum_rows cumsum_long argsort_long sort_rows \
         top_k_vocab top_k_router scatter_rows scatter_max dropout rnn_scan relax_while",
    ),
    (
        FURTHER,
        "llama_layer gemma_attention bert_layer swin_block t5_decode qwen_loss mamba_mixer convnext_block dlrm \
         adafactor",
    ),
    (PROGRAMS, programs::NAMES),
    (FAMILIES, programs::FAMILIES),
];

/// The options of `bench`.
#[derive(clap::Args)]
pub struct Options {
    /// Workloads, or the groups memory, matmul, model, products, operators, further, programs and families.
    /// The default is the first three.
    #[arg(value_name = "NAME|GROUP")]
    only: Vec<String>,
    /// Whom to time beside hlofuse. Whole programs have XLA, with and without cuDNN attention, and three have torch.
    #[arg(long, value_delimiter = ',', default_value = "xla,torch", value_parser = ["xla", "torch", "torch-eager", "torch-max", "none"])]
    peers: Vec<String>,
    /// Compare tuned times, and print a second table of compile times and untuned times.
    #[arg(long)]
    tune: bool,
    /// Keep each workload's tuning cache in DIR/NAME, so that what was timed can be run again. DIR must be new.
    #[arg(long, value_name = "DIR", requires = "tune")]
    keep: Option<PathBuf>,
    /// Draw the times over the floor in this SVG file.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Write each JSON line of `hlofuse bench` to this file. With --tune they list every candidate's time.
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// A Python that has JAX and PyTorch for CUDA; for whole programs also flax, optax, equinox, diffrax,
    /// transformers and torchvision.
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Passed on to `hlofuse bench`, such as --strict.
    #[arg(last = true)]
    flags: Vec<String>,
}

/// Runs `bench`. Each time is printed as it comes, and a workload that fails does not stop the others.
pub fn run(options: &Options) -> Result<()> {
    let (whole, rows): (Vec<_>, Vec<_>) =
        select(&options.only)?.into_iter().partition(|row| [PROGRAMS, FAMILIES].contains(&row.group));
    ensure!(whole.is_empty() || !options.tune, "whole programs are timed untuned");
    let gpu = DeviceDescription::of_gpu(0).context("the benchmarks need a GPU")?;
    let bench = pack::home().join("bench");
    let mut failures = Vec::new();
    if !rows.is_empty() {
        time_modules(rows, options, &bench, &gpu, &mut failures)?;
    }
    if !whole.is_empty() {
        let names = Vec::from_iter(whole.iter().map(|row| row.name));
        let table = programs::time(&names, (&options.python, &bench), &options.peers, &options.flags, &mut failures)?;
        println!("\n{}. Times are wall milliseconds; a ratio under 1 means that hlofuse is faster.\n", gpu.name);
        print!("{table}");
    }
    ensure!(failures.is_empty(), "some times are missing or wrong:\n{}", failures.join("\n"));
    Ok(())
}

fn time_modules(
    mut rows: Vec<Row>,
    options: &Options,
    bench: &Path,
    gpu: &DeviceDescription,
    failures: &mut Vec<String>,
) -> Result<()> {
    let unpacked = pack::unpacked_folder();
    let hlofuse = match &unpacked {
        Some(folder) => folder.join("hlofuse"),
        None => cargo::build_hlofuse(Profile::Release)?,
    };

    let mut log = options.log.as_ref().map(File::create).transpose().context("cannot write the log")?;
    let mut time = |module: &Path, flags: &[&OsStr]| {
        let mut command = Command::new(&hlofuse);
        if let Some(folder) = &unpacked {
            pack::use_packed_toolkit(&mut command, folder);
        }
        let output = command.arg("bench").arg(module).arg("--json").args(flags).args(&options.flags).read()?;
        log.iter_mut()
            .try_for_each(|log| write!(log, "{} {output}", module.file_stem().unwrap_or_default().display()))?;
        serde_json::from_str::<Timing>(&output).with_context(|| format!("hlofuse printed {output:?}"))
    };
    let [no_cache, tune, cache_dir] = ["--no-cache", "--tune", "--cache-dir"].map(OsStr::new);
    if options.tune {
        // As for the peers, the first compilation of all is not counted: it reads the tools from disk.
        time(&bench.with_file_name("examples").join("softmax.hlo"), &[no_cache])?;
    }

    let temporary = tempfile::tempdir()?;
    if let Some(folder) = &options.keep {
        fs::create_dir(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let caches = options.keep.as_deref().unwrap_or(temporary.path());
    for row in &mut rows {
        let (module, cache) = (module_path(bench, row), caches.join(row.name));
        let mut time = |flags: &[&OsStr]| {
            let timing =
                time(&module, flags).map_err(|error| failures.push(format!("{}: {error:#}", row.name))).ok()?;
            eprintln!("{} {:?}: {:.1} us, compiled in {:.3} s", row.name, flags[0], timing.device_us, timing.compile_s);
            Some(timing)
        };
        row.ours = time(&[no_cache]);
        if options.tune {
            row.tuned = time(&[tune, cache_dir, cache.as_ref()]);
            row.warm = time(&[cache_dir, cache.as_ref()]).filter(|timing| timing.cached);
        }
    }
    let peers: Vec<&str> = options.peers.iter().map(String::as_str).filter(|&peer| peer != "none").collect();
    for peer in &peers {
        if let Err(error) = time_peer(&options.python, bench, peer, &mut rows) {
            failures.push(format!("{peer}: {error:#}"));
        }
    }
    println!("\n{}. Times are device microseconds; a ratio under 1 means that hlofuse is faster.\n", gpu.name);
    print!("{}", table::render(&rows, &peers));
    if options.tune {
        println!("\nCompile times in seconds, their ratios to XLA's, and what tuning gains in device microseconds.\n");
        print!("{}", table::render_tuning(&rows));
    }
    if let Some(path) = &options.chart {
        fs::write(path, chart::render(&rows)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn select(only: &[String]) -> Result<Vec<Row>> {
    let all = || GROUPS.iter().flat_map(|&(group, names)| names.split(' ').map(move |name| Row::new(name, group)));
    let names = |word: &String, row: &Row| word == row.name || word == row.group;
    for word in only {
        let known = GROUPS.map(|(group, names)| format!("\n  {group}: {names}")).concat();
        ensure!(all().any(|row| names(word, &row)), "`{word}` is no workload or group. They are:{known}");
    }
    let is_default = |row: &Row| only.is_empty() && !EXTRAS.contains(&row.group);
    Ok(all().filter(|row| is_default(row) || only.iter().any(|word| names(word, row))).collect())
}

fn module_path(bench: &Path, row: &Row) -> PathBuf {
    bench
        .join("hlo")
        .join(if EXTRAS.contains(&row.group) { row.group } else { "big" })
        .join(format!("{}.hlo", row.name))
}

/// One line of `peers.py`.
#[derive(Deserialize)]
struct PeerLine {
    workload: String,
    device_us: f64,
    compile_s: f64,
    floor_us: f64,
}

fn time_peer(python: &Path, bench: &Path, peer: &str, rows: &mut [Row]) -> Result<()> {
    let mut command = Command::new(python);
    command.arg(bench.join("peers.py")).arg(peer).args(rows.iter().map(|row| row.name)).stdout(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {}", python.display()))?;
    for line in BufReader::new(child.stdout.take().context("no pipe")?).lines().map_while(Result::ok) {
        eprintln!("{line}");
        // The peers' libraries may print too.
        let Ok(PeerLine { workload, device_us, compile_s, floor_us }) = serde_json::from_str(&line) else { continue };
        if let Some(row) = rows.iter_mut().find(|row| row.name == workload) {
            row.floor_us = Some(floor_us);
            row.peers.push(PeerTime { peer: peer.into(), device_us, compile_s });
        }
    }
    let status = child.wait()?;
    ensure!(status.success(), "peers.py failed ({status})");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(only: &[&str]) -> Result<Vec<Row>> {
        select(&only.iter().map(|word| word.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn names_and_groups_select_workloads() {
        let names: Vec<_> = selected(&["products", "rope", "gemm_nt"]).unwrap().iter().map(|row| row.name).collect();
        assert_eq!(names, ["rope", "gemm_8192", "gemm_nt", "gemm_tn", "gemm_tt"]);
        assert_eq!(selected(&[]).unwrap().len(), 28);
        assert!(selected(&["sofmax"]).is_err_and(|error| error.to_string().contains("`sofmax` is no workload")));
    }

    #[test]
    fn the_groups_match_the_script_and_the_modules() {
        let bench = cargo::root().join("bench");
        let script = ["workloads.py", "operators.py", "further.py"]
            .map(|file| fs::read_to_string(bench.join(file)).unwrap())
            .concat();
        let script = script.replace("Workload(\n        ", "Workload(");
        let mut rows = selected(&GROUPS.map(|(group, _)| group)).unwrap();
        rows.retain(|row| ![PROGRAMS, FAMILIES].contains(&row.group));
        assert_eq!(rows.len(), script.matches("\": Workload(").count() + script.matches("\": product(").count());
        for row in rows {
            let maker = if row.group == PRODUCTS { "product(".into() } else { format!("Workload(\"{}\"", row.group) };
            assert!(script.contains(&format!("\"{}\": {maker}", row.name)), "{} is not in {}", row.name, row.group);
            assert!(module_path(&bench, &row).is_file(), "{} has no module", row.name);
        }
    }
}

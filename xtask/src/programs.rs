//! Timing whole programs through `jax.jit`, on hlofuse and on XLA, with their results compared.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::cargo::Profile;
use crate::shell::Run;
use crate::table::{align, geometric_mean, number};
use crate::{pack, plugin};

/// The programs of `bench/models.py`.
pub const NAMES: &str = "gpt2_train llama_train llama_prefill llama_generate moe_grad resnet50_train vit_infer \
                         unet_denoise lstm_grad ode_ensemble gp_grad spectral_flow";
/// Those of `bench/families.py`.
pub const FAMILIES: &str = "t5_train mamba_train graph_attention_train recommender_train radiance_field_train \
                            policy_update hamiltonian_sampling molecular_dynamics";
/// Those that `bench/torch_steps.py` has in PyTorch.
const IN_TORCH: [&str; 3] = ["gpt2_train", "resnet50_train", "vit_infer"];
/// Those that call `jax.nn.dot_product_attention`, which XLA can give to cuDNN.
const WITH_LIBRARY_ATTENTION: [&str; 2] = ["llama_train", "unet_denoise"];

/// In place of JAX's platforms.
const TORCH: &str = "torch";

/// How far a result may be from XLA's, relative to its norm.
const TOLERANCE: f64 = 2e-2;
/// Where rounding errors grow or tokens are sampled, it may be this many times as far as XLA's on the CPU is.
const NOISE_FACTOR: f64 = 3.0;

/// What `time_program.py` prints. `torch_steps.py` prints only the times.
#[derive(Deserialize)]
struct Measured {
    wall_us: Option<f64>,
    compile_s: f64,
    #[serde(default)]
    peak_mib: f64,
    /// Of each result. `None` is not finite.
    #[serde(default)]
    samples: Vec<Vec<Option<f64>>>,
}

struct Row {
    name: &'static str,
    ours: Option<Measured>,
    xla: Option<Measured>,
    cudnn: Option<Measured>,
    torch: Option<Measured>,
    /// How many of our results are too far from XLA's.
    wrong: Option<usize>,
}

/// Times each program in a process of its own, and gives the table. What fails or disagrees goes into `failures`.
pub fn time(
    names: &[&'static str],
    (python, bench): (&Path, &Path),
    peers: &[String],
    flags: &[String],
    failures: &mut Vec<String>,
) -> Result<String> {
    let library = match pack::unpacked_folder() {
        Some(folder) => folder.join(pack::PLUGIN),
        None => plugin::build(Profile::Release)?,
    };
    let [has_xla, has_torch] = ["xla", "torch"].map(|wanted| peers.iter().any(|peer| peer == wanted));
    let measure = |name: &str, platforms: &str, arguments: &[&str]| -> Result<Measured> {
        let script = if platforms == TORCH { "torch_steps.py" } else { "time_program.py" };
        let mut command = Command::new(python);
        command.arg(bench.join(script)).arg(name).args(arguments).env("JAX_PLATFORMS", platforms);
        command.env("HLOFUSE_FLAGS", format!("--no-cache {}", flags.join(" ")));
        command.env("HLOFUSE_LIBRARY", &library).env("PYTHONPATH", pack::home().join(plugin::PACKAGE));
        // The peers' libraries may print too.
        let output = command.read()?;
        serde_json::from_str(output.lines().last().unwrap_or_default())
            .with_context(|| format!("{script} printed no result"))
    };

    let mut rows = Vec::new();
    for &name in names {
        let mut on = |platforms: &str, arguments: &[&str]| {
            let side = format!("{name} on {platforms} {}", arguments.join(" "));
            let measured = measure(name, platforms, arguments);
            let measured = measured.map_err(|error| failures.push(format!("{side}: {error:#}"))).ok()?;
            eprintln!("{side}: {} us, compiled in {:.1} s", number(measured.wall_us, 0), measured.compile_s);
            Some(measured)
        };
        let ours = on("hlofuse,cpu", &[]);
        let xla = has_xla.then(|| on("cuda,cpu", &[])).flatten();
        let cudnn = (has_xla && WITH_LIBRARY_ATTENTION.contains(&name)).then(|| on("cuda,cpu", &["--cudnn"])).flatten();
        let torch = (has_torch && IN_TORCH.contains(&name)).then(|| on(TORCH, &[])).flatten();
        let wrong = ours.as_ref().zip(xla.as_ref()).map(|(ours, xla)| match count_wrong(ours, xla, None) {
            0 => 0,
            _ => count_wrong(ours, xla, on("cpu", &["--untimed"]).as_ref()),
        });
        wrong.inspect(|count| eprintln!("{name}: {count} wrong results"));
        failures.extend(wrong.filter(|&it| it > 0).map(|it| format!("{name}: {it} results are too far from XLA's")));
        rows.push(Row { name, ours, xla, cudnn, torch, wrong });
    }
    Ok(render(&rows))
}

/// The norm of the difference over that of `want`. It is infinite unless the same elements are finite.
fn distance(got: Option<&Vec<Option<f64>>>, want: &[Option<f64>]) -> f64 {
    let Some(got) = got.filter(|got| got.iter().map(Option::is_some).eq(want.iter().map(Option::is_some))) else {
        return f64::INFINITY;
    };
    let error: f64 = got.iter().flatten().zip(want.iter().flatten()).map(|(a, b)| (a - b).powi(2)).sum();
    let norm: f64 = want.iter().flatten().map(|value| value.powi(2)).sum();
    (error / norm.max(f64::MIN_POSITIVE)).sqrt()
}

fn count_wrong(ours: &Measured, xla: &Measured, on_cpu: Option<&Measured>) -> usize {
    let is_wrong = |&(at, want): &(usize, &Vec<Option<f64>>)| {
        let noise = on_cpu.map(|it| distance(it.samples.get(at), want)).filter(|noise| noise.is_finite());
        distance(ours.samples.get(at), want) > TOLERANCE.max(NOISE_FACTOR * noise.unwrap_or(0.0))
    };
    xla.samples.iter().enumerate().filter(is_wrong).count()
}

fn render(rows: &[Row]) -> String {
    let milliseconds = |side: &Option<Measured>| Some(side.as_ref()?.wall_us? / 1e3);
    // A wrong result has no speed.
    let ratios = |row: &Row| {
        let (ours, xla) = (milliseconds(&row.ours).filter(|_| row.wrong == Some(0)), milliseconds(&row.xla));
        let best = [&row.xla, &row.cudnn, &row.torch].into_iter().filter_map(milliseconds).reduce(f64::min);
        [xla, best].map(|peer| Some(ours? / peer?))
    };
    let header = "program,hlofuse,xla,with cuDNN,torch,/ xla,/ best,wrong results,compile s,xla's,peak MiB,xla's";
    let mut lines = vec![Vec::from_iter(header.split(',').map(String::from))];
    for row in rows {
        let mut line = vec![row.name.to_owned()];
        line.extend([&row.ours, &row.xla, &row.cudnn, &row.torch].map(|side| number(milliseconds(side), 2)));
        line.extend(ratios(row).map(|ratio| number(ratio, 3)));
        line.push(row.wrong.map_or("unchecked".into(), |count| count.to_string()));
        line.extend([&row.ours, &row.xla].map(|side| number(side.as_ref().map(|it| it.compile_s), 1)));
        line.extend([&row.ours, &row.xla].map(|side| number(side.as_ref().map(|it| it.peak_mib), 0)));
        lines.push(line);
    }
    let mut means = vec![String::new(); lines[0].len()];
    means[0] = format!("geometric mean ({})", rows.len());
    for peer in 0..2 {
        means[5 + peer] = geometric_mean(&Vec::from_iter(rows.iter().map(|row| ratios(row)[peer])));
    }
    lines.push(means);
    align(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(wall_us: f64, results: &[Option<f64>]) -> Measured {
        let samples = results.iter().map(|&result| vec![result]).collect();
        Measured { wall_us: Some(wall_us), compile_s: 1.0, peak_mib: 8.0, samples }
    }

    #[test]
    fn noise_excuses_only_the_results_that_have_it() {
        let xla = measured(1.0, &[Some(1.0); 4]);
        let ours = measured(1.0, &[Some(1.01), Some(1.1), Some(1.1), None]);
        let on_cpu = measured(1.0, &[Some(1.0), Some(0.95), Some(1.0), None]);
        assert_eq!([None, Some(&on_cpu)].map(|noise| count_wrong(&ours, &xla, noise)), [3, 2]);
    }

    #[test]
    fn a_wrong_result_is_left_out_of_the_mean() {
        let row = |name, wrong| {
            let [ours, xla, cudnn] = [1e3, 4e3, 2e3].map(|time| Some(measured(time, &[])));
            Row { name, ours, xla, cudnn, torch: None, wrong: Some(wrong) }
        };
        let table = render(&[row("a", 0), row("b", 1)]).replace(' ', "");
        assert!(
            table.contains("|a|1.00|4.00|2.00|-|0.250|0.500|0|") && table.contains("|b|1.00|4.00|2.00|-|-|-|1|"),
            "{table}"
        );
        assert!(table.contains("|0.250(1only)|0.500(1only)|"), "{table}");
    }

    #[test]
    fn the_names_are_those_of_the_scripts() {
        for (script, names) in [("bench/models.py", NAMES), ("bench/families.py", FAMILIES)] {
            let script = std::fs::read_to_string(crate::cargo::root().join(script)).unwrap();
            let defined =
                script.lines().filter_map(|line| line.strip_prefix("def ")?.strip_suffix("(small: bool) -> Program:"));
            assert!(defined.eq(names.split(' ')));
        }
    }
}

//! Measures the cost model against a GPU: `sweep COUNT FILE...` times up to COUNT schedules of each kernel, and prints
//! the JSON lines that `hlofuse_tiling::calibration` reads.
//!
//! The candidates are the model's best and a spread of its next ones. Each is launched straight after the kernel that it
//! stands for, on the same buffers. Only times are taken; results are not checked.

use std::collections::{HashMap, HashSet};
use std::error::Error;

use hlofuse::run;
use hlofuse_hlo_ir::{Builder, ComputationId, Module, Op};
use hlofuse_stream_executor::program::{Code, CudaModule, Launch, LoopControl, Thunk, ThunkKind};
use hlofuse_stream_executor::{Device, DeviceDescription, Program};
use hlofuse_tiling::calibration::{TimedKernel, Trial};
use hlofuse_triton_emitter::{KernelOptions, Numerics, Role, TiledFusion, load_dialects, triton_wrapper};
use rayon::prelude::*;

type Outcome<T> = Result<T, Box<dyn Error>>;

/// Candidates predicted to take longer than this many times the best are left out.
const SLOWEST: f64 = 1.6;
/// So are kernels that are mostly their launch, and all but so many of a program, those that take longest first.
const LEAST_US: f64 = 8.0;
const KERNELS_OF_A_PROGRAM: usize = 24;

/// A program with candidates among its thunks, and the entries of those that stand for each kernel.
struct Sweep {
    module: Module,
    program: Program,
    kernels: Vec<(TimedKernel, Vec<String>)>,
}

fn main() -> Outcome<()> {
    let mut arguments = std::env::args().skip(1);
    let count = arguments.next().ok_or("usage: sweep COUNT FILE...")?.parse()?;
    let (device, mut seen) = (Device::cuda(0)?, HashSet::new());
    let sweeps = arguments.map(|path| Sweep::new(&path, device.description(), count, &mut seen));
    let sweeps = sweeps.collect::<Outcome<Vec<_>>>()?;
    eprintln!("Timing {} kernels.", seen.len());
    sweeps.into_iter().try_for_each(|sweep| sweep.time(&device))
}

/// A module whose entry is `body`, without the names and places that tell equal fusions apart.
fn anonymous(module: &Module, body: ComputationId) -> String {
    let (mut plain, mut copies) = (Module::new("kernel"), HashMap::new());
    for id in module.post_order([body]) {
        let mut builder = Builder::new("f");
        for (at, original) in module[id].iter() {
            let mut copy = original.clone().named(format!("v{}", at.index()));
            copy.op.remap_computations(|callee| copies[&callee]);
            copy.metadata = None;
            builder.push(copy);
        }
        let copy = builder.finish(module[id].root());
        copies.insert(id, if id == body { plain.add_entry(copy) } else { plain.add_computation(copy) });
    }
    plain.to_string()
}

/// Puts what `follow` gives behind each launch, but not where a changed state could keep a loop from ending.
fn insert(thunks: &mut Vec<Thunk>, follow: &mut dyn FnMut(&Thunk, &Launch) -> Vec<Thunk>) {
    for mut thunk in std::mem::take(thunks) {
        let mut following = Vec::new();
        match &mut thunk.kind {
            ThunkKind::While { control: LoopControl::TripCount(_), body } => insert(body, follow),
            ThunkKind::Launch(launch) => {
                let launch = launch.clone();
                following = follow(&thunk, &launch);
            }
            _ => {}
        }
        thunks.extend([thunk].into_iter().chain(following));
    }
}

impl Sweep {
    fn new(path: &str, device: &DeviceDescription, count: usize, seen: &mut HashSet<String>) -> Outcome<Self> {
        let module: Module = std::fs::read_to_string(path)?.parse()?;
        let source = path.rsplit("hlo/").next().unwrap_or(path).trim_end_matches(".hlo");
        let compilation = hlofuse::compile(&module, device, &hlofuse::Options::default())?;
        let (fused, mut program) = (compilation.fused(), compilation.program().clone());
        let mut reports = Vec::from_iter(compilation.kernels().iter().filter(|it| it.predicted_us > LEAST_US));
        reports.sort_by(|a, b| (b.predicted_us * b.launches as f64).total_cmp(&(a.predicted_us * a.launches as f64)));
        let bodies = reports.iter().filter_map(|report| {
            let fusion = fused.computations().find_map(|(_, it)| Some(&it[it.find(&report.name)?]))?;
            let Op::Fusion { body, .. } = fusion.op else { return None };
            let hlo = anonymous(fused, body);
            // The same kernel of another layer may have its operands in another order.
            seen.insert(format!("{} {}", report.predicted_us, report.schedule)).then_some((&report.name, body, hlo))
        });

        let mut kernels = Vec::new();
        for (name, body, hlo) in Vec::from_iter(bodies.take(KERNELS_OF_A_PROGRAM)) {
            let Ok(fusion) = TiledFusion::new(fused, body, None, device, Numerics::default()) else { continue };
            // Its scratch depends on the tile, and must be cleared before each launch.
            if fusion.chain_bytes().is_some() {
                continue;
            }
            let (mut launches, mut trials) = (Vec::new(), Vec::new());
            let compiled = candidates(&fusion, count).into_par_iter().enumerate().map_init(
                load_dialects,
                |context, (rank, fusion)| {
                    let mut options = KernelOptions::default();
                    options.role = Role::Online;
                    let kernel =
                        triton_wrapper(context, &format!("candidate_{}_{rank}", kernels.len()), &fusion, &options)
                            .ok()?;
                    Some((kernel.ptx().ok()?, kernel, fusion))
                },
            );
            for (ptx, kernel, fusion) in compiled.flatten().collect::<Vec<_>>() {
                let Code::Cuda(modules) = &mut program.code else { return Err("not a CUDA program".into()) };
                modules.push(CudaModule::new(ptx));
                launches.push((
                    program.add_kernel(kernel.launch_settings()),
                    kernel.grid.unwrap_or(fusion.blocks()),
                    kernel.entry,
                ));
                trials.push(Trial { schedule: fusion.schedule().clone(), measured_us: 0.0, spill_bytes: 0 });
            }
            let mut is_placed = false;
            insert(&mut program.thunks, &mut |thunk, launch| {
                let is_first = thunk.name == *name && thunk.offsets.is_none() && !is_placed;
                is_placed |= is_first;
                let launch =
                    |(id, grid, entry): &(_, _, String)| Thunk::launch(entry, *id, *grid, launch.arguments.clone());
                launches.iter().filter(|_| is_first).map(launch).collect()
            });
            let kernel = TimedKernel { source: format!("{source}: {name}"), hlo, trials };
            kernels.extend(is_placed.then(|| (kernel, launches.into_iter().map(|launch| launch.2).collect())));
        }
        hlofuse::assemble(&mut program)?;
        Ok(Self { module, program, kernels })
    }

    fn time(self, device: &Device) -> Outcome<()> {
        let mut executable = device.load(&self.program)?;
        run::set_arguments(&mut executable, &run::random_arguments(&self.module, 0)?)?;
        let times = executable.measure()?.operations;
        for (mut kernel, entries) in self.kernels {
            let measured = kernel.trials.into_iter().zip(entries).filter_map(|(trial, entry)| {
                let time = times.iter().find(|time| time.name == entry)?;
                let used = executable.kernel_resources().iter().find(|used| used.entry == entry)?;
                Some(Trial {
                    measured_us: (100.0 * time.device_us / time.count).round() / 100.0,
                    spill_bytes: used.spill_bytes,
                    ..trial
                })
            });
            kernel.trials = measured.collect();
            println!("{}", serde_json::to_string(&kernel)?);
        }
        Ok(())
    }
}

/// The chosen schedule, and others at ranks that grow as squares.
fn candidates<'a>(fusion: &TiledFusion<'a>, count: usize) -> Vec<TiledFusion<'a>> {
    // A candidate takes the same arguments.
    let is_plausible = |other: &TiledFusion| {
        other.estimate().time_us <= SLOWEST * fusion.estimate().time_us
            && other.status_bytes() == fusion.status_bytes()
            && other.schedule() != fusion.schedule()
    };
    let others = Vec::from_iter(fusion.ranked(count * count).filter(is_plausible));
    let mut ranks =
        Vec::from_iter((0..count - 1).map(|at| at.max(at * at * others.len() / ((count - 1) * (count - 1)))));
    ranks.dedup();
    [fusion].into_iter().chain(ranks.into_iter().filter_map(|rank| others.get(rank))).cloned().collect()
}

//! What a compilation tells about itself.

mod joined;
mod kind;
mod peak;
mod routine;
mod timeline;

use hlofuse_custom_fusion::{StepSummary, computed};
use hlofuse_fusion_analysis::{EmitterKind, Form, FusionAnalysis};
use hlofuse_hlo_ir::{Op, Site};
use hlofuse_stream_executor::DeviceDescription;
use hlofuse_tiling::buffers::{KernelStep, Plan, StepKind};
use hlofuse_tiling::fusion::{Boundary, Fused};
use hlofuse_tiling::{Schedule, library_product_us};
use serde::{Deserialize, Serialize};

use crate::kernels::Kernels;
use crate::work::arithmetic;
pub use kind::Kind;
pub use peak::PeakValues;
use timeline::{Entry, timeline};

/// One launch, call or copy of a program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KernelReport {
    /// The name of its step in the program.
    pub name: String,
    /// The name of its code, which equal fusions share; empty for a copy or a call.
    pub kernel: String,
    /// What it computes, if that is known.
    pub form: Option<Form>,
    /// What XLA would call it.
    pub kind: Kind,
    /// Why it is of that kind, in words.
    pub reason: String,
    /// Why a generated kernel's results go to memory.
    pub boundary: Option<Boundary>,
    /// The names of the instructions that it computes.
    pub instructions: Vec<String>,
    /// The place in the user's program that its weightiest instruction came from.
    pub source: Option<String>,
    /// The framework's name for that instruction, such as `jit(step)/attention/mul`.
    pub op_name: Option<String>,
    /// A generated kernel's schedule.
    pub tiling: Option<Schedule>,
    /// That, or the library's product, in words.
    pub schedule: String,
    /// The blocks of its grid.
    pub blocks: u32,
    /// The threads of a block.
    pub threads: u32,
    /// The shared memory of a block.
    pub shared_bytes: u32,
    /// The registers of a thread, as predicted.
    pub registers: u32,
    /// The bytes to and from device memory, as predicted.
    pub memory_bytes: u64,
    /// The time of one launch, as predicted.
    pub predicted_us: f64,
    /// Its arithmetic. A multiply-add counts as two, and moving data as none.
    pub operations: u64,
    /// The positions, in the same list, of the earlier steps whose results it reads.
    pub reads: Vec<usize>,
    /// How often it runs in one call. A loop whose trip count is not known counts once, and so does each branch.
    pub launches: u64,
    /// Whether it is in such a loop or in a branch.
    pub launches_depend_on_data: bool,
    /// The device memory in use while it runs: arguments, results, constants and the temporaries that are alive.
    pub live_bytes: u64,
    #[serde(skip)]
    pub(crate) site: Option<Site>,
}

impl KernelReport {
    /// The predicted time of all its launches in one call.
    pub fn total_predicted_us(&self) -> f64 {
        self.predicted_us * self.launches as f64
    }
}

/// The intermediate forms of one distinct kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelIr {
    /// Letters, digits and underscores, unique in the program.
    pub name: String,
    /// Triton IR, as stock Triton takes it.
    pub ttir: String,
    /// LLVM IR.
    pub llvm: String,
    /// PTX; `None` for the host platform.
    pub ptx: Option<String>,
}

pub(crate) fn describe(fused: &Fused, plan: &Plan, kernels: &Kernels, device: &DeviceDescription) -> Vec<KernelReport> {
    let module = &fused.module;
    let report = |Entry { step, launches, depends_on_data, reads, live_bytes }| {
        let instruction = step.site.get(module);
        let report = match &step.kind {
            StepKind::Kernel(launch) => {
                let mut report = match kernels.custom.summary(step.site) {
                    Some(summary) => describe_custom(summary, device),
                    None => describe_kernel(fused, launch, kernels, device).expect("a step is custom or generated"),
                };
                if instruction.op == Op::ReplicaId {
                    report.kind = Kind::Copy;
                }
                KernelReport { name: step.name.clone(), site: Some(step.site), ..report }
            }
            StepKind::Copy { source, reason, .. } => KernelReport {
                name: format!("{}.copy", step.name),
                form: Some(Form::Movement),
                kind: Kind::Copy,
                reason: reason.to_string(),
                memory_bytes: 2 * source.size,
                predicted_us: transfer_us(2 * source.size, device),
                ..KernelReport::default()
            },
            StepKind::Joined(steps) => joined::describe(module, step, steps, kernels),
            _ => unreachable!("a timeline holds launches and copies"),
        };
        let centre = match (&instruction.op, &step.kind) {
            (&Op::Fusion { body, .. }, StepKind::Kernel(_)) => {
                Form::centre_of(&module[body]).map(|id| &module[body][id])
            }
            _ => None,
        };
        let instruction = centre.filter(|centre| centre.metadata.is_some()).unwrap_or(instruction);
        KernelReport {
            source: module.source_location(instruction).map(|place| place.to_string()),
            op_name: instruction.metadata.as_ref().map(|it| it.op_name.clone()).filter(|name| !name.is_empty()),
            reads,
            launches,
            launches_depend_on_data: depends_on_data,
            live_bytes,
            ..report
        }
    };
    timeline(plan, module).into_iter().map(report).collect()
}

fn transfer_us(bytes: u64, device: &DeviceDescription) -> f64 {
    1e6 * bytes as f64 / device.memory_bandwidth as f64
}

fn describe_custom(summary: StepSummary, device: &DeviceDescription) -> KernelReport {
    let moving = transfer_us(summary.bytes, device);
    let multiplying = summary.gemm.map_or(0.0, |gemm| library_product_us(gemm, device));
    let solving = summary.routine.map_or(0.0, |(routine, first)| routine::routine_us(routine, first, moving, device));
    let mut report = KernelReport {
        form: summary.form,
        kind: summary.kind.map_or(Kind::Library, Kind::Fusion),
        reason: summary.reason,
        instructions: summary.instructions,
        schedule: summary.gemm.map(ToString::to_string).unwrap_or_default(),
        memory_bytes: summary.bytes,
        operations: summary.gemm.map_or(0, |it| [it.batch, it.m, it.n, it.k].into_iter().fold(2, u64::saturating_mul)),
        predicted_us: moving.max(multiplying).max(solving),
        ..KernelReport::default()
    };
    if let Some(kernel) = summary.kernel {
        report.kernel.clone_from(&kernel.settings.entry);
        (report.blocks, report.threads) = (kernel.blocks, kernel.settings.threads_per_block);
        report.shared_bytes = kernel.settings.shared_bytes;
    }
    report
}

fn describe_kernel(
    fused: &Fused,
    launch: &KernelStep,
    kernels: &Kernels,
    device: &DeviceDescription,
) -> Option<KernelReport> {
    let (module, generated) = (&fused.module, kernels.of(launch)?);
    let fusion = &generated.fusion;
    let body = launch.fusion.get(module).op.called_computations()[0];
    let schedule = fusion.schedule().display(fusion.tiled());
    let analysis =
        FusionAnalysis::of_instruction(module, &module[launch.fusion.computation], launch.fusion.instruction, device);
    let (form, kind) = (Form::of(&module[body]), analysis.kind());
    let why = analysis.kind_reason();
    let reason = match kernels.custom.refusal(launch.fusion) {
        Some(refusal) => refusal,
        None if let Some(why) = fused.unfused_attention(launch.fusion.computation, body) => {
            format!("its softmax's scores go to memory: {why}")
        }
        None if form.multiplies_matrices() => format!("XLA has no kind for matrix products; those aside, {why}"),
        None if form >= Form::Reduction && kind == EmitterKind::Loop => {
            format!("XLA goes by the operations next to the results: {why}")
        }
        None => why.to_string(),
    };
    Some(KernelReport {
        kernel: generated.name.clone(),
        form: Some(form),
        kind: Kind::Fusion(kind),
        reason,
        boundary: Some(fused.boundary(body).clone()),
        tiling: Some(fusion.schedule().clone()),
        instructions: computed(&module[body]),
        schedule: match (generated.kernel.mma, &generated.exchange) {
            (Some(path), _) if generated.repair.is_some() => format!("{schedule}, with a repair kernel, by {path}"),
            (Some(path), _) => format!("{schedule}, by {path}"),
            (_, Some(exchange)) => format!("{schedule}, {exchange}"),
            _ if fusion.chain_bytes().is_some() => format!("{schedule}, with look-back"),
            _ => schedule.to_string(),
        },
        blocks: generated.blocks,
        threads: generated.kernel.threads_per_block,
        shared_bytes: generated.kernel.shared_bytes,
        registers: fusion.estimate().registers,
        memory_bytes: fusion.estimate().memory_bytes as u64,
        predicted_us: fusion.estimate().time_us,
        operations: arithmetic(fusion.tiled()),
        ..KernelReport::default()
    })
}

//! Plans the buffers, and decides which steps share a launch: copies that follow each other, and small loops.

mod work;

use hlofuse_hlo_ir::{Op, Site, sequenced_computations};
use hlofuse_stream_executor::DeviceDescription;
use hlofuse_stream_executor::program::{
    self, ALLOCATION_ALIGNMENT, AllocationId, BufferSlice, FillPattern, KernelId, LaunchArgument, Thunk, ThunkKind,
};
use hlofuse_tiling::buffers::{self, Joined, KernelEffects, LoopForm, Plan, Step, StepKind};
use hlofuse_tiling::fusion::{Fused, MAX_KERNEL_ARRAYS};
use hlofuse_tiling::persistent::{self, Persistent, Task, Teamwork, Work};
use hlofuse_triton_emitter::{self as emitter, Kernel, TiledFusion};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::fusions::Fusions;
use crate::{Error, LoopKernels, Options};
pub(crate) use work::Totals;
use work::{Key, Translator};

/// A loop becomes one kernel if that takes at most this share of the time of its launches.
const WORTH_A_LOOP_KERNEL: f64 = 0.85;
/// A larger copy gains nothing from company.
const MAX_JOINED_BYTES: u64 = 16 << 20;
const MAX_JOINED_COPIES: usize = 64;

/// The kernel of some joined steps, and of all that are like them.
pub(crate) struct Distinct<'a> {
    /// Where it is first needed.
    pub site: Site,
    pub work: Work,
    /// By stage.
    pub fusions: Vec<&'a TiledFusion<'a>>,
    pub schedule: Persistent,
    /// What the steps would take one by one.
    pub apart: Totals,
}

#[derive(Default)]
pub(crate) struct JoinedKernels<'a> {
    pub distinct: Vec<Distinct<'a>>,
    /// By the number of the joined steps.
    kernels: Vec<usize>,
}

/// The fusions' effects, and how each loop will run.
struct Effects<'a> {
    fusions: &'a Fusions<'a>,
    forms: FxHashMap<Site, LoopForm>,
}

impl KernelEffects for Effects<'_> {
    fn can_call(&self, call: Site) -> bool {
        self.fusions.can_call(call)
    }

    fn updates(&self, fusion: Site, output: usize) -> Option<usize> {
        self.fusions.updates(fusion, output)
    }

    fn reads(&self, fusion: Site, operand: usize) -> bool {
        self.fusions.reads(fusion, operand)
    }

    fn may_overwrite(&self, fusion: Site, output: usize, operand: usize) -> bool {
        self.fusions.may_overwrite(fusion, output, operand)
    }

    fn loop_form(&self, site: Site) -> LoopForm {
        self.forms[&site]
    }
}

/// The form of each loop, if all small ones become kernels.
fn hopeful_forms(fused: &Fused, fusions: &Fusions, options: &Options) -> FxHashMap<Site, LoopForm> {
    let module = &fused.module;
    let (mut forms, mut numbered) = (FxHashMap::default(), FxHashSet::default());
    let sequenced = FxHashSet::from_iter(sequenced_computations(module));
    for computation in module.post_order([module.entry_id()]).into_iter().filter(|id| sequenced.contains(id)) {
        for (instruction, it) in module[computation].iter() {
            let site = Site { computation, instruction };
            let is_numbered = fusions.custom.follows_loops(site)
                || it.op.called_computations().iter().any(|id| numbered.contains(id));
            numbered.extend(is_numbered.then_some(computation));
            let Op::While { body, .. } = it.op else { continue };
            let form = match fused.small_loops.contains(&body) && options.loop_kernels != LoopKernels::Never {
                _ if is_numbered => LoopForm::NumberedSteps,
                true => LoopForm::Kernel,
                false => LoopForm::Steps,
            };
            forms.insert(site, form);
        }
    }
    forms
}

/// The plan with its steps joined, and their kernels.
pub(crate) fn plan<'a>(
    fused: &Fused,
    fusions: &'a Fusions<'a>,
    device: &DeviceDescription,
    options: &Options,
) -> Result<(Plan, JoinedKernels<'a>), Error> {
    let mut effects = Effects { fusions, forms: hopeful_forms(fused, fusions, options) };
    let mut joiner = Joiner { translator: Translator::new(fusions), device, options, scheduled: FxHashMap::default() };
    // A loop that turns out not to be worth a kernel wants other buffers.
    loop {
        let (mut plan, mut declined) = (buffers::plan(&fused.module, &effects)?, Vec::new());
        let (mut joined, mut numbers) = (JoinedKernels::default(), FxHashMap::default());
        let in_loops = plan.all_steps().filter(|step| matches!(step.kind, StepKind::While(_))).flat_map(Step::nested);
        let repeated = FxHashSet::from_iter(in_loops.flat_map(Step::walk).map(|step| step.site));
        plan.join(|steps| {
            let is_hopeful =
                matches!(steps[0].kind, StepKind::While(_)) && effects.forms[&steps[0].site] == LoopForm::Kernel;
            let count = if is_hopeful { 1 } else { copies_to_join(steps, repeated.contains(&steps[0].site)) };
            let Some((key, distinct)) = joiner.kernel(&steps[..count]) else {
                declined.extend(is_hopeful.then_some(steps[0].site));
                return 0;
            };
            let number = *numbers.entry(key).or_insert(joined.distinct.len());
            joined.distinct.extend((number == joined.distinct.len()).then_some(distinct));
            joined.kernels.push(number);
            count
        });
        if declined.is_empty() {
            return Ok((plan, joined));
        }
        effects.forms.extend(declined.into_iter().map(|site| (site, LoopForm::Steps)));
    }
}

/// How many of the first steps are copies that share a launch. In a loop even one is a kernel, which can start early.
fn copies_to_join(steps: &[Step], is_repeated: bool) -> usize {
    let mut earlier: Vec<(BufferSlice, BufferSlice)> = Vec::new();
    let overlap = |a: BufferSlice, b: BufferSlice| {
        a.allocation == b.allocation && a.offset < b.offset + b.size && b.offset < a.offset + a.size
    };
    let (mut largest, mut are_ordered) = (0, false);
    for step in steps.iter().take(MAX_JOINED_COPIES) {
        let StepKind::Copy { source, destination, .. } = step.kind else { break };
        let pairs = earlier.iter().flat_map(|&(from, to)| [(to, source), (from, destination), (to, destination)]);
        let mut clashes = pairs.filter(|&(a, b)| overlap(a, b)).peekable();
        (largest, are_ordered) = (source.size.max(largest), are_ordered || clashes.peek().is_some());
        // Only the threads of one block can wait for each other, and a kernel's buffers are the same or apart.
        let limit = if are_ordered { Persistent::COPIED_BY_A_BLOCK } else { MAX_JOINED_BYTES };
        if largest > limit || clashes.any(|(a, b)| a != b) {
            break;
        }
        earlier.push((source, destination));
    }
    if earlier.len() > 1 || is_repeated { earlier.len() } else { 0 }
}

struct Joiner<'a, 'b> {
    translator: Translator<'a>,
    device: &'b DeviceDescription,
    options: &'b Options,
    scheduled: FxHashMap<Key, Option<Persistent>>,
}

impl<'a> Joiner<'a, '_> {
    /// The kernel of a loop or of copies, unless they cannot be one or are better off apart.
    fn kernel(&mut self, steps: &[Step]) -> Option<(Key, Distinct<'a>)> {
        let site = steps.first()?.site;
        let (key, work, fusions, apart) = self.translator.translate(steps)?;
        let (module, device) = (self.translator.fusions.module, self.device);
        let schedule = self.scheduled.entry(key.clone()).or_insert_with(|| {
            let copy = |task: &Task| if let Task::Copy(transfer) = task { Some(*transfer) } else { None };
            if let Some(copies) = work.tasks.iter().map(copy).collect::<Option<Vec<_>>>() {
                return Some(Persistent::of_copies(work.sizes.clone(), &copies, device));
            }
            let (mut teamworks, limit_us) = match self.options.loop_kernels {
                LoopKernels::Always(teamwork) => (vec![teamwork], f64::INFINITY),
                _ => (
                    vec![Teamwork::Independent, Teamwork::Cluster, Teamwork::Grid],
                    WORTH_A_LOOP_KERNEL * apart.time_us,
                ),
            };
            // A grid needs the whole GPU, on which another rank's kernel may be waiting for this rank.
            teamworks.retain(|&teamwork| teamwork != Teamwork::Grid || !module.depends_on_ranks());
            let schedule = persistent::schedule(module, &work, device, &teamworks).filter(|it| it.time_us <= limit_us);
            schedule.filter(|schedule| emitter::persistent::arguments(schedule).len() <= MAX_KERNEL_ARRAYS)
        });
        Some((key, Distinct { site, work, fusions, schedule: schedule.clone()?, apart }))
    }
}

impl Distinct<'_> {
    pub fn settings(&self, kernel: &Kernel) -> program::Kernel {
        let mut settings = kernel.launch_settings();
        settings.is_cooperative = self.schedule.teamwork == Teamwork::Grid;
        settings
    }
}

impl JoinedKernels<'_> {
    /// The position in [`distinct`](Self::distinct) of the kernel of `steps`.
    pub fn kernel_of(&self, steps: &Joined) -> usize {
        self.kernels[steps.number]
    }

    /// The thunks of `steps`, in a program that lists these kernels from `first` on. A grid's barrier makes the arena grow.
    pub fn thunks(
        &self,
        name: &str,
        steps: &Joined,
        first: u32,
        (arena, bytes): (AllocationId, &mut u64),
    ) -> Vec<Thunk> {
        let number = self.kernel_of(steps);
        let (schedule, slices) = (&self.distinct[number].schedule, Joined::slices_of(&steps.steps));
        let written = FxHashSet::from_iter(steps.accesses().1);
        let argument = |slice| {
            if written.contains(&slice) { LaunchArgument::Written(slice) } else { LaunchArgument::ReadOnly(slice) }
        };
        let mut arguments =
            Vec::from_iter(emitter::persistent::arguments(schedule).iter().map(|id| argument(slices[id.0])));
        let mut thunks = Vec::new();
        if schedule.teamwork == Teamwork::Grid {
            let destination =
                BufferSlice { allocation: arena, offset: bytes.next_multiple_of(ALLOCATION_ALIGNMENT), size: 4 };
            *bytes = destination.offset + destination.size;
            arguments.push(LaunchArgument::Written(destination));
            thunks.push(Thunk::new(
                format!("{name}.barrier"),
                ThunkKind::Fill { destination, pattern: FillPattern::U32(0) },
            ));
        }
        thunks.push(Thunk::launch(name, KernelId(first + number as u32), schedule.blocks, arguments));
        thunks
    }
}

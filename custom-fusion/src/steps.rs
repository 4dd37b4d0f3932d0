//! The steps of a fused module that are not generated kernels: what they do to their buffers, and their thunks.

use hlofuse_dense::Routine;
use hlofuse_fusion_analysis::{EmitterKind, Form};
use hlofuse_hlo_ir::{ArrayShape, Computation, Module, Op, Site, sequenced_computations};
use hlofuse_stream_executor::program::{
    BufferSlice, Collective, CustomCall, ElementType, Gemm, GemmConfig, KernelId, Leaf, Thunk, ThunkKind,
};
use hlofuse_tiling::buffers::{KernelEffects, KernelStep};
use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use crate::counters::Counters;
use crate::hero::Hero;
use crate::memcpy::Memcpy;
use crate::seal::Sealed;
use crate::slices::Addresses;
use crate::window::{Obstacle, Window, place};
use crate::{Calls, CustomKernel};

enum Step {
    Call(Call),
    /// A custom kernel, by its number.
    Kernel(usize),
    Memcpy(Memcpy),
    /// A `replica-id`.
    Rank,
}

/// A custom call or a collective, alone or in a dynamic-slice fusion.
struct Call {
    hero: Hero,
    /// The call itself.
    site: Site,
    /// With an entry for every array.
    addresses: Addresses,
}

impl Call {
    fn written(&self, result: usize) -> Option<&Window> {
        self.addresses.results[result].as_ref().map(|(window, _)| window)
    }

    /// The result whose buffer the call gets for this operand.
    fn overwriter(&self, operand: usize) -> Option<usize> {
        (0..self.addresses.results.len()).find(|&result| self.hero.aliased_operand(result) == Some(operand))
    }
}

/// What a step is, for a report.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepSummary<'a> {
    /// The kind of its fusion, if it is in one.
    pub kind: Option<EmitterKind>,
    /// What it computes, if that is known.
    pub form: Option<Form>,
    /// What runs it, and what became of the slices around it.
    pub reason: String,
    /// The names of the instructions that it computes.
    pub instructions: Vec<String>,
    /// The product that the library computes, if it is one.
    pub gemm: Option<&'a GemmConfig>,
    /// The routine that a library runs, if it is one, and its first operand.
    pub routine: Option<(Routine, &'a ArrayShape)>,
    /// The kernel that it launches, if it is one.
    pub kernel: Option<&'a CustomKernel>,
    /// The bytes of its operands and results, but for a workspace.
    pub bytes: u64,
}

/// The steps of a fused module that need no generated kernel. Its [`KernelEffects`] speak only for those.
pub struct CustomSteps<'a> {
    module: &'a Module,
    steps: FxHashMap<Site, Step>,
    sealed: IndexMap<String, Sealed>,
    /// The fusions that ask to be copies and cannot.
    obstacles: FxHashMap<Site, Obstacle>,
}

impl<'a> CustomSteps<'a> {
    pub(crate) fn new(module: &'a Module, calls: Calls) -> Self {
        let counters = Counters::new(module);
        let (mut steps, mut obstacles) = (FxHashMap::default(), FxHashMap::default());
        for computation in sequenced_computations(module) {
            for (instruction, it) in module[computation].iter() {
                let site = Site { computation, instruction };
                let step = match &it.op {
                    Op::CustomCall(call) => match calls.sealed.get_index_of(&call.target) {
                        Some(number) => Some(Step::Kernel(number)),
                        None => Self::call(module, &calls, site),
                    },
                    Op::Collective(_) => Self::call(module, &calls, site),
                    Op::ReplicaId => Some(Step::Rank),
                    &Op::Fusion { body, .. } => match Memcpy::of(module, &counters, site, body) {
                        Some(Ok(copy)) => Some(Step::Memcpy(copy)),
                        Some(Err(obstacle)) => {
                            obstacles.insert(site, obstacle);
                            None
                        }
                        None => calls.addresses.fused.get(&body).and_then(|&(instruction, _)| {
                            Self::call(module, &calls, Site { computation: body, instruction })
                        }),
                    },
                    _ => None,
                };
                steps.extend(step.map(|step| (site, step)));
            }
        }
        Self { module, steps, sealed: calls.sealed, obstacles }
    }

    fn call(module: &Module, calls: &Calls, site: Site) -> Option<Step> {
        let hero = calls.hero(module, site)?;
        let mut addresses = match calls.addresses.fused.get(&site.computation) {
            Some((_, addresses)) => addresses.clone(),
            None => {
                let (operands, results) = arrays(module, site);
                let notes = calls.addresses.notes.get(&(site.computation, site.get(module).name.clone()));
                let notes = notes.cloned().unwrap_or_default();
                Addresses { operands: vec![None; operands.len()], results: vec![None; results.len()], notes }
            }
        };
        addresses
            .notes
            .extend(calls.refusals.get(&site.get(module).name).map(|why| format!("it is in no kernel, since {why}")));
        Some(Step::Call(Call { hero, site, addresses }))
    }

    /// Whether the instruction at `site` is one of these steps.
    pub fn contains(&self, site: Site) -> bool {
        self.steps.contains_key(&site)
    }

    /// Whether the slices of the step at `site` move with the iterations of loops around it.
    pub fn follows_loops(&self, site: Site) -> bool {
        match self.steps.get(&site) {
            Some(Step::Memcpy(_)) => true,
            Some(Step::Call(Call { addresses, .. })) => {
                addresses.operands.iter().any(Option::is_some) || addresses.results.iter().any(Option::is_some)
            }
            _ => false,
        }
    }

    /// The custom kernels, in the order in which a program must list them.
    pub fn kernels(&self) -> impl Iterator<Item = &CustomKernel> {
        self.sealed.values().map(|sealed| &sealed.kernel)
    }

    /// Why the fusion at `site`, which asks to be a copy, is a generated kernel.
    pub fn refusal(&self, site: Site) -> Option<String> {
        self.obstacles.get(&site).map(|obstacle| format!("a generated kernel moves the slice, since {obstacle}"))
    }

    /// The thunk of `step`, if it is one of these. The program lists the [`kernels`](Self::kernels) from `first` on.
    pub fn thunk(&self, name: &str, step: &KernelStep, first: KernelId) -> Option<Thunk> {
        let (kind, offsets) = match self.steps.get(&step.fusion)? {
            &Step::Kernel(number) => {
                return Some(step.launch(name, KernelId(first.0 + number as u32), self.sealed[number].kernel.blocks));
            }
            Step::Memcpy(Memcpy { source, updated, window }) => {
                let (read, written) = if updated.is_some() { (None, Some(window)) } else { (Some(window), None) };
                let (slices, offsets) = place(&[(step.operands[*source], read), (step.outputs[0], written)]);
                (ThunkKind::Copy { source: slices[0], destination: slices[1] }, offsets)
            }
            Step::Rank => (ThunkKind::Rank { destination: step.outputs[0] }, None),
            Step::Call(call) => {
                let result = |result: usize| (step.outputs[result], call.written(result));
                let operands = call.addresses.operands.iter().enumerate().map(|(operand, window)| {
                    call.overwriter(operand).map_or((step.operands[operand], window.as_ref()), result)
                });
                let mut buffers: Vec<_> = operands.chain((0..step.outputs.len()).map(result)).collect();
                if matches!(&call.hero, Hero::Gemm(product) if product.swaps_factors) {
                    buffers.swap(0, 1);
                }
                let (mut operands, offsets) = place(&buffers);
                let results = operands.split_off(call.addresses.operands.len());
                (self.call_thunk(call, operands, results), offsets)
            }
        };
        let mut thunk = Thunk::new(name, kind);
        thunk.offsets = offsets;
        Some(thunk)
    }

    fn call_thunk(&self, call: &Call, operands: Vec<BufferSlice>, results: Vec<BufferSlice>) -> ThunkKind {
        if let Hero::Gemm(product) = &call.hero {
            return ThunkKind::Gemm(Gemm::new(product.config.clone(), operands, results));
        }
        if let Hero::Collective(kind, groups) = &call.hero {
            return ThunkKind::Collective(Collective::new(kind.clone(), groups.clone(), operands[0], results[0]));
        }
        let leaf = |(shape, slice): (&ArrayShape, BufferSlice)| {
            let element = ElementType::from_name(shape.element_type().name()).expect("programs know every HLO type");
            let dims = shape.dims().iter().map(|&dim| dim as u64).collect();
            Leaf::new(element, dims, shape.layout().minor_to_major.to_vec(), slice)
        };
        let shapes = arrays(self.module, call.site);
        let [operands, results] = [(shapes.0, operands), (shapes.1, results)]
            .map(|(shapes, slices)| shapes.into_iter().zip(slices).map(leaf).collect());
        let attributes = call.site.get(self.module).backend_config.as_ref().map(|config| config.bytes().to_vec());
        ThunkKind::CustomCall(CustomCall::new(self.target(call), attributes.unwrap_or_default(), operands, results))
    }

    fn target(&self, call: &Call) -> &str {
        match &call.site.get(self.module).op {
            Op::CustomCall(call) => &call.target,
            op => op.opcode(),
        }
    }

    /// What the instruction at `site` is, if it is one of these steps.
    pub fn summary(&self, site: Site) -> Option<StepSummary<'_>> {
        let instruction = site.get(self.module);
        let bytes = |site: Site| -> u64 {
            let (operands, results) = arrays(self.module, site);
            operands.into_iter().chain(results).map(ArrayShape::byte_size).sum()
        };
        let (kind, instructions) = match instruction.op {
            Op::Fusion { body, .. } => (Some(EmitterKind::CustomFusion), computed(&self.module[body])),
            _ => (None, vec![instruction.name.clone()]),
        };
        let summary = StepSummary { kind, instructions, ..StepSummary::default() };
        Some(match self.steps.get(&site)? {
            &Step::Kernel(number) => {
                let Sealed { config, kernel, instructions } = &self.sealed[number];
                StepSummary {
                    kind: Some(EmitterKind::CustomFusion),
                    form: None,
                    reason: format!("it is kernel {} of the provider `{}`", config.kernel_index, config.name),
                    instructions: instructions.clone(),
                    kernel: Some(kernel),
                    bytes: bytes(site),
                    ..summary
                }
            }
            Step::Memcpy(Memcpy { updated, window, .. }) => {
                let way = if updated.is_some() { "writes a slice in place" } else { "reads a slice" };
                let reason = format!("one copy {way}, {window}");
                let (kind, form) = (Some(EmitterKind::DynamicMemcpy), Some(Form::Movement));
                StepSummary { kind, form, reason, bytes: 2 * window.size(), ..summary }
            }
            Step::Rank => StepSummary {
                form: Some(Form::Movement),
                reason: "the runner writes the rank".into(),
                bytes: 4,
                ..summary
            },
            Step::Call(call) => {
                let is_handler = matches!(call.hero, Hero::Handler { .. });
                let routine = is_handler.then(|| Routine::of_target(self.target(call))).flatten();
                let (runner, gemm) = match &call.hero {
                    Hero::Gemm(product) => ("cuBLASLt computes it".into(), Some(&product.config)),
                    Hero::Collective(kind, _) => {
                        (format!("{kind}, by NCCL between GPUs and by the runner on one device"), None)
                    }
                    Hero::Handler { .. } if let Some(routine) = routine => (
                        format!("{} computes it as `{routine}`, or on the simulator a model does", routine.library()),
                        None,
                    ),
                    Hero::Handler { .. } => (format!("the handler of `{}` computes it", self.target(call)), None),
                };
                let reason = [&[runner], &call.addresses.notes[..]].concat().join("; ");
                let gemm_call = self.module[call.site.computation].gemm_call(call.site.get(self.module));
                let workspace = gemm_call.and_then(|it| it.workspace).map_or(0, |array| array.byte_size());
                let form = match call.hero {
                    Hero::Gemm(_) => Some(Form::Gemm),
                    Hero::Collective(..) => Some(Form::Collective),
                    _ => None,
                };
                let routine = routine.zip(arrays(self.module, call.site).0.first().copied());
                StepSummary { form, reason, gemm, routine, bytes: bytes(call.site) - workspace, ..summary }
            }
        })
    }
}

impl KernelEffects for CustomSteps<'_> {
    fn can_call(&self, call: Site) -> bool {
        self.contains(call)
    }

    fn updates(&self, site: Site, output: usize) -> Option<usize> {
        match self.steps.get(&site)? {
            Step::Kernel(_) | Step::Rank => None,
            Step::Memcpy(copy) => copy.updated,
            Step::Call(call) => {
                call.addresses.results[output].as_ref().map(|&(_, array)| array).or(call.hero.aliased_operand(output))
            }
        }
    }

    fn reads(&self, site: Site, operand: usize) -> bool {
        match self.steps.get(&site) {
            Some(Step::Memcpy(copy)) => operand == copy.source,
            Some(Step::Call(call)) => operand < call.addresses.operands.len() && call.overwriter(operand).is_none(),
            _ => true,
        }
    }

    fn may_overwrite(&self, site: Site, output: usize, operand: usize) -> bool {
        let Some(Step::Call(call)) = self.steps.get(&site) else { return false };
        let read = call.addresses.operands.get(operand);
        read.is_some_and(|read| call.hero.may_overwrite(output, call.written(output), operand, read.as_ref()))
    }
}

/// The arrays of an instruction's operands and of its result.
fn arrays(module: &Module, site: Site) -> (Vec<&ArrayShape>, Vec<&ArrayShape>) {
    let instruction = site.get(module);
    let operands = instruction.operands.iter().flat_map(|&id| module[site.computation][id].shape.leaves());
    (operands.collect(), instruction.shape.leaves())
}

/// The names of the instructions of a fusion's body that do something.
pub fn computed(body: &Computation) -> Vec<String> {
    let working =
        body.iter().filter(|(_, it)| !matches!(it.op, Op::Parameter { .. } | Op::Tuple | Op::GetTupleElement { .. }));
    working.map(|(_, instruction)| instruction.name.clone()).collect()
}

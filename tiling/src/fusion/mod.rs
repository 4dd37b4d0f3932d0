//! The fusion pass: decides which instructions share a kernel, by asking the cost model.
//!
//! [`fuse_in`] lists the rewrites that come first. Then:
//!
//! 1. Each chain of dots, such as attention, becomes a group, and instructions that plainly belong with their users are grouped without asking.
//! 2. *Priority fusion* moves producers into all their users, the greatest predicted gain first. What stays is stored
//!    before it is widened, and so are the terms of a reduction whose one block would be slow to compute them.
//! 3. Groups that feed each other or read the same array are merged into kernels with several outputs.
//! 4. A sum of floats that is left in several groups is stored by one and loaded by the others.
//! 5. Large arrays that live across the peak of memory are computed again, or combined, where that is nearly free.
//! 6. Small groups that follow each other and share nothing are merged, to save their launches.
//!
//! Fusions that the module already has are left as they are, but for the marks of [`hlofuse_hlo_ir::numerics`]. No kernel holds an `opt-barrier`, so none spans one.

mod chains;
mod complex;
mod convolution;
mod donated;
mod exchange;
mod groups;
mod invert;
mod length;
mod materialize;
mod narrow;
mod operands;
mod orient;
mod outer;
mod overrides;
mod peak;
mod pitch;
mod price;
mod priority;
mod rescale;
mod revisited;
mod seed;
mod segments;
mod siblings;
mod small;
mod small_loops;
mod split;
mod state;
mod sums;
mod terms;
mod writer;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use hlofuse_hlo_ir::numerics::{self, Numerics};
use hlofuse_hlo_ir::passes::PassManager;
use hlofuse_hlo_ir::{Builder, Computation, ComputationId, InstrId, Instruction, Module, Op};
use hlofuse_stream_executor::DeviceDescription;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use chains::Chains;
pub use chains::Unfused;
pub use hlofuse_hlo_ir::sequenced_computations;
pub use operands::MAX_KERNEL_ARRAYS;
use overrides::Overrides;
pub use overrides::{Override, Unmet};
use price::{Pricer, Prices};
use revisited::Revisited;

/// What the fusion pass may do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FusionOptions {
    /// What the arithmetic must keep to.
    pub numerics: Numerics,
    /// Where the cost model is overruled, by instruction name.
    pub overrides: BTreeMap<String, Override>,
}

/// Why a fusion's result goes to memory rather than into the kernels that use it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Boundary {
    /// It is a result of its computation.
    Result,
    /// Something that is not a new fusion needs it in memory.
    UsedBy {
        /// That instruction's opcode.
        opcode: Cow<'static, str>,
    },
    /// It is updated in place, or is the result of a scatter.
    InPlace,
    /// The model predicts that fusing would lose.
    Slower {
        /// By how much.
        microseconds: f64,
    },
    /// It would have to be computed again in too many kernels.
    ManyUsers,
    /// It makes partial results, in a pass over an array that other kernels may share.
    SharedPass,
    /// The fused kernel would have too much code or too many arguments.
    TooLarge,
    /// It is long work for a scalar, which every thread or block of the fused kernel would repeat.
    ScalarWork,
    /// A large product in the fused kernel could not be multiplied a tile at a time.
    TensorCores,
    /// The fused kernel would send the same elements to the other ranks more than once.
    RepeatedExchange,
    /// It is a sum of floats that would be taken twice, in orders that may give different bits.
    RepeatedSum,
    /// The fused kernel could not be tiled, for this reason.
    Untileable(String),
    /// No kernel can compute it.
    Unfusible {
        /// Its opcode.
        opcode: Cow<'static, str>,
    },
    /// An [`Override::Store`] is in the way.
    Requested,
    /// The module came with this fusion.
    Given,
}

impl fmt::Display for Boundary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Result => f.write_str("it is a result"),
            Self::UsedBy { opcode } => write!(f, "a `{opcode}` needs it in memory"),
            Self::InPlace => f.write_str("the array is updated in place"),
            Self::Slower { microseconds } => {
                write!(f, "fusing it into its users is predicted to lose {microseconds:.1} us")
            }
            Self::ManyUsers => f.write_str("too many kernels use it"),
            Self::SharedPass => f.write_str("it makes partial results from an array that is read elsewhere too"),
            Self::TooLarge => f.write_str("fusing it into its users would make too large a kernel"),
            Self::ScalarWork => f.write_str("every block of its users would repeat its long work for a scalar"),
            Self::TensorCores => f.write_str("fusing it into its users would take a product off the tensor cores"),
            Self::RepeatedExchange => f.write_str("fusing it into its users would repeat an all-reduce"),
            Self::RepeatedSum => f.write_str("fusing it into its users would take a sum twice, in different orders"),
            Self::Untileable(error) => write!(f, "fused into its users, {error}"),
            Self::Unfusible { opcode } => write!(f, "no kernel computes a `{opcode}`"),
            Self::Requested => f.write_str("fusing was forbidden"),
            Self::Given => f.write_str("the module came with this fusion"),
        }
    }
}

/// A module after fusion.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fused {
    /// Every operation that a kernel can hold is inside a fusion.
    pub module: Module,
    /// The [overrides](FusionOptions::overrides) that were not met.
    pub unmet: Vec<Unmet>,
    /// The computations of the loops whose iterations are small enough for each to become one kernel.
    pub small_loops: FxHashSet<ComputationId>,
    boundaries: FxHashMap<ComputationId, Boundary>,
    /// By the names of a computation and of a dot, which another computation may have too.
    unfused: FxHashMap<[String; 2], Unfused>,
}

impl Fused {
    /// If the fusion in `caller` with this body has the first dot of an attention but not the rest, why.
    pub fn unfused_attention(&self, caller: ComputationId, body: ComputationId) -> Option<&Unfused> {
        let mut dots = self.module[body].iter().filter(|(_, it)| matches!(it.op, Op::Dot(_)));
        dots.find_map(|(_, dot)| self.unfused.get(&[self.module[caller].name().to_owned(), dot.name.clone()]))
    }

    /// Why the fusion with this body ends where it does.
    pub fn boundary(&self, body: ComputationId) -> &Boundary {
        self.boundaries.get(&body).unwrap_or(&Boundary::Given)
    }
}

/// Fuses the entry of a verified module that has no calls, and the loops and branches below it.
pub fn fuse(module: &Module, device: &DeviceDescription, options: &FusionOptions) -> Fused {
    fuse_in(PassManager::new(module), device, options)
}

/// [`fuse`], as the end of a longer pipeline.
pub fn fuse_in(mut passes: PassManager, device: &DeviceDescription, options: &FusionOptions) -> Fused {
    let small_loops = small_loops::computations_of_small_loops(passes.module());
    let alternating = state::alternating_bodies(passes.module(), &small_loops);
    let mut rewriter = Rewriter { passes: &mut passes, attention: FxHashMap::default() };
    rewriter.run("divide-concatenations", |_, computation, _| operands::divide_concatenations(computation, device));
    rewriter
        .run("invert-scatters", |module, computation, _| invert::invert_scatters(module, computation, device, options));
    rewriter.run("orient-dots", |_, computation, _| orient::orient_dots(computation));
    rewriter.run("multiply-outer-products", |_, computation, _| outer::multiply_outer_products(computation));
    rewriter.run("orient-broadcasts", |_, computation, _| orient::orient_broadcasts(computation));
    rewriter.run("unroll-depthwise", |_, computation, _| convolution::unroll_depthwise(computation));
    rewriter.run("shape-convolutions", |module, computation, _| {
        convolution::shape_convolutions(module, computation, device)
    });
    rewriter.run("split-complex-dots", |_, computation, _| complex::split_complex_dots(computation));
    rewriter.run("bound-segments", |module, computation, _| segments::bound_segments(module, computation));
    rewriter.run("recompute-weights", |module, computation, _| {
        chains::recompute_weights(module, computation, device, options)
    });
    rewriter.run("find-attention", |module, computation, attention| {
        let (rewritten, found) = chains::find(module, computation, device, options);
        *attention = found;
        if let Cow::Owned(rewritten) = rewritten { Some(rewritten) } else { None }
    });
    rewriter.run("online-softmax", |module, computation, attention| {
        let revisited = (!options.numerics.strict).then(|| Revisited::new(computation, device))?;
        rescale::rescale_sums(module, computation, &revisited, attention)
    });
    rewriter
        .run("pad-dot-operands", |_, computation, attention| Some(pitch::align_rows(computation, attention, device)));
    rewriter.run("split-reductions", |module, computation, attention| {
        Some(split::split_reductions(module, computation, &Revisited::new(computation, device), attention, device))
    });

    let (mut prices, mut boundaries, mut unmet) = (Prices::default(), FxHashMap::default(), Vec::new());
    let mut unfused = FxHashMap::default();
    let mut unknown: BTreeSet<&str> = options.overrides.keys().map(String::as_str).collect();
    rewriter.run("fuse", |module, computation, attention| {
        let computation = seed::expose_tuple_results(computation, attention);
        let overrides = Overrides::within(&computation, &options.overrides);
        let mut groups = seed::seed(&computation, std::mem::take(&mut attention.groups), &overrides);
        groups.state = state::State::of(module, &computation, &alternating);
        let mut pricer = Pricer::new(module, &computation, device, options, &overrides, &mut prices);
        priority::fuse_producers(&mut groups, &mut pricer);
        narrow::store_narrow(&mut groups, &mut pricer);
        terms::store_slow_terms(&mut groups, &mut pricer);
        siblings::merge_neighbours(&mut groups, &mut pricer);
        sums::compute_once(module, &mut groups, &mut pricer);
        peak::lower_peak(&mut groups, &mut pricer, device);
        donated::update_in_place(&mut groups, &mut pricer);
        small::merge_small(&mut groups, &mut pricer);
        unmet.extend(overrides.unmet(&groups));
        unfused.extend(attention.unfused.drain(..).map(|(dot, why)| ([computation.name().to_owned(), dot], why)));
        for name in overrides.names(&computation) {
            unknown.remove(name);
        }
        Some(materialize::materialize(module, &mut boundaries, &groups, device))
    });
    unmet.extend(unknown.into_iter().map(|name| Unmet::Unknown(name.into())));

    passes.edit("mark-numerics", |module| {
        numerics::mark_fusions(module);
        true
    });
    Fused { module: passes.finish(), unmet, small_loops, boundaries, unfused }
}

/// Runs passes that rewrite one sequenced computation at a time.
struct Rewriter<'a, 'm> {
    passes: &'a mut PassManager<'m>,
    /// What `find-attention` found. The later passes leave those instructions alone, and keep their ids up to date.
    attention: FxHashMap<ComputationId, Chains>,
}

impl Rewriter<'_, '_> {
    /// `rewrite` may add computations to the module. It gives `None` if it has nothing to do.
    fn run(
        &mut self,
        name: &'static str,
        mut rewrite: impl FnMut(&mut Module, &Computation, &mut Chains) -> Option<Computation>,
    ) {
        self.passes.edit(name, |module| {
            let mut is_changed = false;
            for id in sequenced_computations(module) {
                let original = module[id].clone();
                let attention = self.attention.entry(id).or_default();
                if let Some(rewritten) = rewrite(module, &original, attention).filter(|it| *it != original) {
                    module.replace_computation(id, rewritten);
                    is_changed = true;
                }
            }
            is_changed
        });
    }
}

/// A copy of `computation` in which `replace` gives the value of each instruction, whose operands are already new.
fn rebuilt(
    computation: &Computation,
    mut replace: impl FnMut(&mut Builder, InstrId, Instruction) -> InstrId,
) -> Computation {
    let mut builder = Builder::new(computation.name());
    let mut values: Vec<InstrId> = Vec::with_capacity(computation.len());
    for (id, instruction) in computation.iter() {
        let instruction = instruction.remapped(|operand| values[operand.index()]);
        values.push(replace(&mut builder, id, instruction));
    }
    builder.finish(values[computation.root().index()])
}

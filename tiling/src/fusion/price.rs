//! What a group would cost as one kernel. Models repeat themselves, so equal groups are priced once.

use std::hash::{BuildHasher, Hash, Hasher};

use hlofuse_fusion_analysis::is_view;
use hlofuse_hlo_ir::{Computation, InstrId, Module, Op};
use hlofuse_stream_executor::DeviceDescription;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};

use super::groups::{Change, GroupId, Groups, Members};
use super::overrides::Overrides;
use super::{Boundary, FusionOptions, exchange, length, sums};
use crate::graph::{Combiner, Node, TileGraph};
use crate::{Candidate, CostModel, Region, TiledComputation, TilingError, TilingOptions};

/// The most inputs and outputs of a merged kernel.
const MAX_ARGUMENTS: usize = 96;
/// The most instructions of a merged kernel.
const MAX_INSTRUCTIONS: usize = 400;
/// The most of one that reduces nothing, which is quick to price. One Threefry hash alone takes about 170.
const MAX_ELEMENTWISE_INSTRUCTIONS: usize = 800;
/// How many times over, on average, a merged kernel may compute its instructions at different positions.
const MAX_DUPLICATION: usize = 2;
/// What a small kernel may have beyond that.
const SPARE_NODES: usize = 32;

/// Beyond both of these, multiplying element by element takes longer than a launch and than moving the data.
const MANY_MULTIPLICATIONS: f64 = 1e8;
const MULTIPLICATIONS_PER_BYTE: f64 = 16.0;

/// Prices by the hash of a group's structure. A collision could only misjudge a fusion, not change a result.
pub(super) type Prices = FxHashMap<u64, Result<f64, Boundary>>;

pub(super) struct Pricer<'a> {
    module: &'a Module,
    computation: &'a Computation,
    device: &'a DeviceDescription,
    options: &'a FusionOptions,
    pub overrides: &'a Overrides,
    prices: &'a mut Prices,
    shape_hashes: Vec<u64>,
    op_hashes: Vec<u64>,
}

impl<'a> Pricer<'a> {
    pub fn new(
        module: &'a Module,
        computation: &'a Computation,
        device: &'a DeviceDescription,
        options: &'a FusionOptions,
        overrides: &'a Overrides,
        prices: &'a mut Prices,
    ) -> Self {
        let shape_hashes = computation.iter().map(|(_, it)| FxBuildHasher.hash_one(&it.shape)).collect();
        // Neither the value of a constant nor the number of a parameter changes a price.
        let op_hash = |(_, it): (_, &hlofuse_hlo_ir::Instruction)| match it.operands.is_empty() {
            true => FxBuildHasher.hash_one(it.op.opcode()),
            false => FxBuildHasher.hash_one(&it.op),
        };
        let op_hashes = computation.iter().map(op_hash).collect();
        Self { module, computation, device, options, overrides, prices, shape_hashes, op_hashes }
    }

    /// The time of a group as it is. One that cannot be tiled is refused later, by name, and is free till then.
    pub fn time_of(&mut self, groups: &mut Groups, id: GroupId) -> f64 {
        let time_us = groups[id].time_us.unwrap_or_else(|| self.price(&groups[id].members, false).unwrap_or(0.0));
        groups[id].time_us = Some(time_us);
        time_us
    }

    /// Whether the group's kernel could write `output` over `input`.
    pub fn may_overwrite(&self, members: &Members, output: InstrId, input: InstrId) -> bool {
        let region = Region::between(self.module, self.computation, members.inputs.clone(), &members.outputs);
        let places = members.outputs.binary_search(&output).ok().zip(members.inputs.binary_search(&input).ok());
        let tiled = TiledComputation::new(&region, &TilingOptions::new(self.options.numerics));
        places.zip(tiled.ok()).is_none_or(|((output, input), tiled)| tiled.may_overwrite(output, input))
    }

    pub fn can_tile(&mut self, members: &Members) -> bool {
        self.price(members, false).is_ok()
    }

    /// The time of a kernel that merging would make, or why it must not be made.
    pub fn time_of_merged(&mut self, members: &Members) -> Result<f64, Boundary> {
        let is_plain = |&id: &InstrId| match self.computation[id].op {
            Op::Constant(_) | Op::Iota { .. } | Op::Broadcast { .. } | Op::Reshape | Op::Slice { .. } => true,
            _ => self.computation.is_elementwise(id),
        };
        let count = members.inside.len();
        let is_long =
            count > MAX_ELEMENTWISE_INSTRUCTIONS || (count > MAX_INSTRUCTIONS && !members.inside.iter().all(is_plain));
        if members.inputs.len() + members.outputs.len() > MAX_ARGUMENTS || is_long {
            return Err(Boundary::TooLarge);
        }
        if members.updated(self.computation).any(|array| members.inputs.binary_search(&array).is_err()) {
            return Err(Boundary::InPlace);
        }
        if self.overrides.forbids(self.computation, members) {
            return Err(Boundary::Requested);
        }
        self.price(members, true)
    }

    /// Makes the change if all its kernels can be made, and they lose less than `allowance_us`.
    pub fn apply(&mut self, groups: &mut Groups, change: Change, allowance_us: f64) -> bool {
        let times = change.iter().map(|(_, members)| self.time_of_merged(members));
        let Ok(times) = times.collect::<Result<Vec<f64>, Boundary>>() else { return false };
        let before_us: f64 = change.iter().map(|(id, _)| self.time_of(groups, *id)).sum();
        if times.iter().sum::<f64>() - before_us >= allowance_us {
            return false;
        }
        let mut former = Vec::new();
        for ((id, members), time_us) in change.into_iter().zip(times) {
            former.extend(match members.outputs.is_empty() {
                true => groups.remove(id),
                false => groups.replace(id, members, Some(time_us)),
            });
        }
        groups.prune(former);
        true
    }

    fn price(&mut self, members: &Members, is_limited: bool) -> Result<f64, Boundary> {
        if members.inside.iter().all(|&id| is_view(self.computation, id)) {
            return Ok(0.0);
        }
        let key = self.hash(members, is_limited);
        if let Some(price) = self.prices.get(&key) {
            return price.clone();
        }
        let max_nodes = if is_limited {
            MAX_DUPLICATION * (members.inside.len() + members.inputs.len()) + SPARE_NODES
        } else {
            usize::MAX
        };
        let mut options = TilingOptions::new(self.options.numerics);
        options.max_tiles = options.max_tiles.min(max_nodes.saturating_mul(2));
        let region = Region::between(self.module, self.computation, members.inputs.clone(), &members.outputs);
        let price = match TiledComputation::new(&region, &options) {
            Ok(tiled) if tiled.node_count() > max_nodes => Err(Boundary::TooLarge),
            Ok(tiled) if is_limited && reads_what_it_updates(&tiled) => Err(Boundary::InPlace),
            Ok(tiled) if is_limited && loses_tensor_cores(&tiled) => Err(Boundary::TensorCores),
            Ok(tiled) if is_limited && let Some(why) = length::excess(&tiled) => Err(why),
            Ok(tiled) if is_limited && let Some(why) = exchange::obstacle(&tiled, self.computation) => Err(why),
            Ok(tiled) if is_limited && sums::takes_a_sum_twice(self.module, self.computation, &tiled) => {
                Err(Boundary::RepeatedSum)
            }
            Ok(tiled) => {
                let Candidate { schedule, estimate } = CostModel::new(self.module, &tiled, self.device).quick();
                match schedule.verify(&tiled, self.device) {
                    Err(_) if is_limited => Err(Boundary::TooLarge),
                    _ => Ok(estimate.time_us + exchange::added_us(&tiled, estimate, self.device)),
                }
            }
            Err(TilingError::TooLarge { .. }) => Err(Boundary::TooLarge),
            // It names an instruction of this group alone, so it is not kept.
            Err(error) => return Err(Boundary::Untileable(error.to_string())),
        };
        self.prices.insert(key, price.clone());
        price
    }

    fn hash(&self, members: &Members, is_limited: bool) -> u64 {
        let mut hasher = FxHasher::default();
        let mut inputs_met: Vec<InstrId> = Vec::new();
        is_limited.hash(&mut hasher);
        for id in &members.inside {
            (self.op_hashes[id.index()], self.shape_hashes[id.index()], members.outputs.contains(id)).hash(&mut hasher);
            for operand in &self.computation[*id].operands {
                let place = members.inside.binary_search(operand).map_err(|_| {
                    let met = inputs_met.iter().position(|input| input == operand).unwrap_or(inputs_met.len());
                    inputs_met.extend((met == inputs_met.len()).then_some(*operand));
                    (met, self.shape_hashes[operand.index()])
                });
                place.hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

/// Whether the kernel would need a copy of an array that it updates.
fn reads_what_it_updates(tiled: &TiledComputation) -> bool {
    (0..tiled.outputs().len())
        .any(|output| tiled.updated_input(output).is_some_and(|it| !tiled.may_overwrite(output, it)))
}

/// Whether the kernel would do much multiplying element by element. No saving of traffic makes up for that.
fn loses_tensor_cores(tiled: &TiledComputation) -> bool {
    let multiplications = |part: &TileGraph| {
        let products =
            part.ids().filter(|&id| matches!(part.node(id), Node::Reduce { combiner: Combiner::Products(_), .. }));
        products.map(|id| part.indexer().volume(part.axes(id) | part.node(id).reduced_axes()) as f64).sum::<f64>()
    };
    let work: f64 = tiled.parts().iter().map(multiplications).sum();
    let bytes: f64 = tiled.inputs().iter().flatten().chain(tiled.outputs()).map(|array| array.byte_size() as f64).sum();
    work > MANY_MULTIPLICATIONS.max(MULTIPLICATIONS_PER_BYTE * bytes) && tiled.dots().is_err()
}

/// A predicted gain as a key of a priority queue. Equal gains are told apart by what follows them in the key.
pub(super) fn priority(gain_us: f64) -> u64 {
    (gain_us * 1e3) as u64
}

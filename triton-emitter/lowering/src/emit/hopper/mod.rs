//! Writes the kernel that a [`Pipeline`] describes: its set-up, and the branch between producers and consumers.

mod consumer;
mod multiply;
mod producer;
mod ring;
mod rounds;
mod staging;
mod tile;

use hlofuse_stream_executor::mma::{PRODUCER_REGISTERS, WARPGROUP_WARPS};

use super::{Emitter, Registers, Source};
use crate::analysis::Interval;
use crate::code::{Code, Val, built};
use crate::hopper::{Pipeline, WARP_THREADS};
use crate::layout::Layout;
use crate::target::{Entry, HopperTarget, Target};
use crate::tt::BinaryOp::{AddI, DivUI, SubI};
use crate::tt::IntPredicate::{Eq, Slt, Ult};
use crate::tt::ir::Op;
pub(super) use tile::ArrivedTile;

/// What both roles know.
struct Roles<'a, 'c> {
    source: Source<'a>,
    pipeline: &'a Pipeline<'a>,
    code: &'a Code<'c>,
    target: &'a dyn Target<'c>,
    hopper: &'a dyn HopperTarget<'c>,
    entry: Entry<'c>,
    /// The warp's number in the block.
    warp: Val<'c>,
}

/// Fills the kernel that `target` has begun, and returns the bytes of scratch that each team needs.
pub(crate) fn emit_pipeline<'c>(
    source: Source<'_>,
    pipeline: &Pipeline<'_>,
    code: &Code<'c>,
    (target, hopper): (&dyn Target<'c>, &dyn HopperTarget<'c>),
    entry: Entry<'c>,
) -> u32 {
    let warp = hopper.uniform(code, code.with(DivUI, entry.thread_id, WARP_THREADS.into()));
    let warp = code.within(warp, Interval::new(0, i64::from(pipeline.threads() / WARP_THREADS) - 1));
    let roles = Roles { source, pipeline, code, target, hopper, entry, warp };

    let first_producer = i64::from(pipeline.groups() * WARPGROUP_WARPS);
    let is_first_producer = code.compare_with(Eq, warp, first_producer);
    roles.in_one_lane(is_first_producer, || {
        (0..pipeline.tensor_maps().len()).for_each(|map| hopper.prefetch_map(code, map));
        roles.initialise_mbarriers();
    });
    hopper.publish_mbarriers(code, pipeline.cluster_size > 1);
    target.await_earlier_kernels(code);

    let (consumers, producers) = (code.new_block(), code.new_block());
    code.branch(code.compare_with(Ult, warp, first_producer), consumers, producers);
    code.enter(producers);
    if pipeline.moves_registers() {
        hopper.set_registers(code, PRODUCER_REGISTERS, false);
    }
    // Rings have warps of their own as far as there are any, so that none waits for another's stage.
    let warps = pipeline.producer_warps() as usize;
    for number in 0..warps.min(pipeline.rings.len()) {
        let rings: Vec<usize> = (0..pipeline.rings.len()).filter(|&ring| ring.min(warps - 1) == number).collect();
        roles.in_one_lane(code.compare_with(Eq, warp, first_producer + number as i64), || roles.produce(&rings));
    }
    built(code.builder.build_return(None));

    code.enter(consumers);
    if pipeline.moves_registers() {
        hopper.set_registers(code, pipeline.team.roles.consumer_registers(pipeline.team.groups), true);
    }
    let scratch_bytes = roles.consume();
    built(code.builder.build_return(None));
    scratch_bytes
}

impl<'a, 'c> Roles<'a, 'c> {
    /// Runs `body` in one lane of each warp in which `condition` holds.
    fn in_one_lane(&self, condition: Val<'c>, body: impl FnOnce()) {
        let code = self.code;
        only_if(code, condition, || only_if(code, self.hopper.elect(code), body));
    }

    /// Runs `body` for the program ids from `first` on, `stride` apart, with an emitter for each. It carries values.
    fn for_each_tile(
        &self,
        (first, stride): (Val<'c>, u32),
        thread_id: Val<'c>,
        initial: &[Val<'c>],
        body: impl FnOnce(Emitter<'a, 'c>, &[Val<'c>]) -> Registers<'c>,
    ) -> Registers<'c> {
        let code = self.code;
        let exists = |id| code.compare_with(Ult, id, self.pipeline.tiles.into());
        code.when(exists(first), initial, || {
            let last = repeat(code, &[&[first], initial].concat(), |carried| {
                let entry = Entry { thread_id, block_id: carried[0], parameters: self.entry.parameters.clone() };
                let next = body(Emitter::new(self.source, code, self.target, entry), &carried[1..]);
                let id = code.with(AddI, carried[0], stride.into());
                ([vec![id], next].concat(), exists(id))
            });
            last[1..].to_vec()
        })
    }

    fn int(&self, value: u32) -> Val<'c> {
        self.code.int(32, value.into())
    }
}

impl<'c> Emitter<'_, 'c> {
    /// How often the loop `op` runs.
    fn trips(&self, op: &Op) -> Val<'c> {
        let code = self.code;
        let [lower, upper, step] = [0, 1, 2].map(|i| self.scalar(op.operands[i]));
        let later = code.integer(DivUI, code.with(SubI, code.integer(SubI, upper, lower), 1), step);
        code.select(code.compare(Slt, lower, upper), code.with(AddI, later, 1), code.int(code.width(step), 0))
    }

    /// Defines the counter of the loop `op`, and returns its next value.
    fn count(&mut self, op: &Op, counter: Val<'c>) -> Val<'c> {
        let (code, [lower, upper, step]) = (self.code, [0, 1, 2].map(|i| self.scalar(op.operands[i])));
        let range = Interval::counter(code.range(lower), code.range(upper), code.range(step));
        self.redefine(op.regions[0].arguments[0], Layout::SCALAR, vec![code.within(counter, range)]);
        code.add(counter, step)
    }

    fn redefine(&mut self, value: crate::tt::Value, layout: Layout, registers: Registers<'c>) {
        self.values[value.index()].clear();
        self.define(value, layout, registers);
    }
}

fn only_if<'c>(code: &Code<'c>, condition: Val<'c>, body: impl FnOnce()) {
    code.when(condition, &[], || {
        body();
        Vec::new()
    });
}

/// A loop that runs at least once. `body` gives the next values and whether to go on; the last values are returned.
fn repeat<'c>(
    code: &Code<'c>,
    initial: &[Val<'c>],
    body: impl FnOnce(&[Val<'c>]) -> (Registers<'c>, Val<'c>),
) -> Registers<'c> {
    let (after, top) = (code.new_block(), code.new_block());
    let before = code.jump(top);
    code.enter(top);
    let phis: Vec<_> = initial.iter().map(|&value| code.phi(value, before)).collect();
    let (next, again) = body(&phis.iter().map(|phi| phi.as_basic_value()).collect::<Vec<_>>());
    let bottom = code.branch(again, top, after);
    phis.iter().zip(&next).for_each(|(phi, value)| phi.add_incoming(&[(value, bottom)]));
    code.enter(after);
    next
}

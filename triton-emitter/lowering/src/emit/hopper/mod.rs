//! Writes the kernel that a [`Pipeline`] describes: its set-up, and the branch between producer and consumers.

mod chain;
mod consumer;
mod producer;
mod ring;
mod staging;

use std::ops::Range;

use super::{Emitter, Registers, Source};
use crate::analysis::Interval;
use crate::code::{Code, Val, built};
use crate::hopper::{CONSUMER_REGISTERS, GROUP_THREADS, PRODUCER_REGISTERS, Pipeline, Tensor, WARP_THREADS};
use crate::target::{Entry, HopperTarget, Target};
use crate::tt::BinaryOp::{AddI, DivUI, SubI};
use crate::tt::IntPredicate::{Eq, Slt, Ult};
use ring::Ring;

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

    let producer_warp = i64::from(pipeline.groups() * GROUP_THREADS / WARP_THREADS);
    let is_producer = code.compare_with(Eq, warp, producer_warp);
    roles.in_one_lane(is_producer, || {
        (0..pipeline.tensor_maps().len()).for_each(|map| hopper.prefetch_map(code, map));
        roles.fillings().iter().for_each(|operands| roles.ring_of(operands.start).initialise());
    });
    hopper.publish_mbarriers(code, pipeline.cluster_size > 1);
    target.await_earlier_kernels(code);

    let (consumers, producers) = (code.new_block(), code.new_block());
    code.branch(code.compare_with(Ult, warp, producer_warp), consumers, producers);
    code.enter(producers);
    if pipeline.moves_registers() {
        hopper.set_registers(code, PRODUCER_REGISTERS, false);
    }
    for (number, operands) in (0..).zip(roles.fillings()) {
        let is_ours = if number == 0 { is_producer } else { code.compare_with(Eq, warp, producer_warp + number) };
        roles.in_one_lane(is_ours, || roles.produce(operands));
    }
    built(code.builder.build_return(None));

    code.enter(consumers);
    if pipeline.moves_registers() {
        hopper.set_registers(code, CONSUMER_REGISTERS, true);
    }
    let scratch_bytes = roles.consume();
    built(code.builder.build_return(None));
    scratch_bytes
}

impl<'a, 'c> Roles<'a, 'c> {
    /// The operands of each ring. Each has a producer warp.
    fn fillings(&self) -> Vec<Range<usize>> {
        let count = self.pipeline.slots.len();
        let together = if self.pipeline.products.chain.is_some() { 1 } else { count };
        (0..count).step_by(together).map(|first| first..first + together).collect()
    }

    /// The ring whose first operand is `operand`.
    fn ring_of(&self, operand: usize) -> Ring<'a, 'c> {
        let Self { pipeline, code, hopper, .. } = *self;
        let start = pipeline.mbarriers_start() + pipeline.mbarrier_bytes / pipeline.slots.len() as u32 * operand as u32;
        Ring { pipeline, code, hopper, stages: pipeline.slots[operand].stages, start }
    }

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

    /// How often the loop runs for the emitter's tile.
    fn trips(&self, emitter: &Emitter<'_, 'c>) -> Val<'c> {
        let (code, k_loop) = (self.code, self.pipeline.products.k_loop());
        let [lower, upper, step] = [0, 1, 2].map(|i| emitter.scalar(k_loop.operands[i]));
        let later = code.integer(DivUI, code.with(SubI, code.integer(SubI, upper, lower), 1), step);
        code.select(code.compare(Slt, lower, upper), code.with(AddI, later, 1), code.int(code.width(step), 0))
    }

    /// TMA's coordinates of the element that is `position` along and across memory from the tile's first.
    fn coordinates(&self, emitter: &Emitter<'_, 'c>, tensor: &Tensor, position: [Val<'c>; 2]) -> Registers<'c> {
        let mut coordinates: Vec<_> =
            tensor.offsets().map(|offset| self.code.signed(emitter.scalar(offset), 32)).collect();
        coordinates.iter_mut().zip(position).for_each(|(first, step)| *first = self.code.add(*first, step));
        coordinates
    }

    fn int(&self, value: u32) -> Val<'c> {
        self.code.int(32, value.into())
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

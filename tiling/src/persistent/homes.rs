//! Which buffers move into shared memory, and which stages every block computes for itself.

use hlofuse_stream_executor::DeviceDescription;

use super::tiles::{Division, Footprint, Tiled};
use super::{BufferId, Deal, Home, Persistent, Repeat, Task, Teamwork, Transfer, Work};
use crate::TiledComputation;
use crate::graph::Write;

pub(super) const ALIGNMENT: u64 = 16;
/// The rest of an SM's memory is its L1 cache, which keeps the weights.
const MAX_SHARED_BYTES: u64 = 32 << 10;
/// Every block may keep all of an array of up to this size.
const MAX_REPLICATED_BYTES: u64 = 32;

/// One access of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Touch {
    pub buffer: BufferId,
    pub is_write: bool,
    pub footprint: Footprint,
}

/// An equal share of `size` bytes for each of `blocks`, in whole vectors.
pub(super) fn even_share(size: u64, blocks: u64) -> u64 {
    size.div_ceil(blocks).next_multiple_of(ALIGNMENT)
}

fn touches((tiled, arguments): &(TiledComputation, Vec<BufferId>), tiles: &Tiled) -> Vec<Touch> {
    let (part, inputs) = (&tiled.parts()[0], tiled.inputs());
    let bits = |array: Option<&hlofuse_hlo_ir::ArrayShape>| array.map_or(0, |array| array.element_type().bits());
    let loads = part.loads().map(|(input, offset)| (input, offset, bits(inputs[input].as_ref()), false));
    let targets = part.stores().iter().flat_map(|store| &store.targets);
    let stores = targets.map(|it| (inputs.len() + it.output, it.offset, bits(tiled.outputs().get(it.output)), true));
    let touch = |(argument, offset, bits, is_write): (usize, _, _, _)| Touch {
        buffer: arguments[argument],
        is_write,
        footprint: tiles.footprint(part, offset, bits),
    };
    loads.chain(stores).map(touch).collect()
}

/// The outputs that are not simply replaced, and so need global memory's atomics.
fn combined((tiled, arguments): &(TiledComputation, Vec<BufferId>)) -> impl Iterator<Item = BufferId> {
    let targets =
        tiled.parts()[0].stores().iter().flat_map(|store| store.targets.iter().map(|it| (store.write, it.output)));
    let is_special = |&(write, output): &(Write, usize)| {
        write != Write::Replace || tiled.outputs()[output].element_type().bits() < 8
    };
    targets.filter(is_special).map(|(_, output)| arguments[tiled.inputs().len() + output])
}

/// What a buffer's accesses allow, the most first.
#[derive(Clone, Copy, PartialEq)]
enum Fitness {
    Replicable,
    Divisible,
    Neither,
}

/// The schedule without barriers, and the accesses of each stage.
pub(super) fn place(
    work: &Work,
    tiled: &[Tiled],
    division: Division,
    warps: u32,
    device: &DeviceDescription,
) -> (Persistent, Vec<Vec<Touch>>) {
    let (count, blocks) = (work.sizes.len(), u64::from(division.blocks()));
    let is_alone = blocks == 1 && !matches!(division, Division::Grid(_));
    let mut touches = Vec::from_iter(work.stages.iter().zip(tiled).map(|(stage, tiles)| touches(stage, tiles)));
    let (mut copies, mut swaps, mut tested) = (Vec::new(), Vec::new(), Vec::new());
    for task in Task::walk(&work.tasks) {
        match task {
            Task::Copy(transfer) => copies.push(*transfer),
            Task::Loop { repeat, swaps: own, .. } => {
                swaps.extend(own);
                tested.extend(if let Repeat::While(_, predicate) = repeat { Some(*predicate) } else { None });
            }
            Task::Case { selector, .. } => tested.push(*selector),
            Task::Stage(_) | Task::Barrier(_) => {}
        }
    }
    copies.extend(&swaps);
    let mut is_written = vec![false; count];
    let stored = touches.iter().flatten().filter(|touch| touch.is_write).map(|touch| touch.buffer);
    stored.chain(copies.iter().map(|copy| copy.to)).for_each(|buffer| is_written[buffer.0] = true);

    // A copy follows the rows of the stages around it.
    let mut shares: Vec<Option<u64>> = vec![None; count];
    for touch in touches.iter().flatten() {
        if let Footprint::Banded { period, share } = touch.footprint
            && period == work.sizes[touch.buffer.0]
        {
            shares[touch.buffer.0].get_or_insert(share);
        }
    }
    for copy in copies.iter().chain(copies.iter().rev()) {
        let share = shares[copy.to.0].or(shares[copy.from.0]);
        [copy.from, copy.to].iter().for_each(|end| shares[end.0] = shares[end.0].or(share));
    }
    if !matches!(division, Division::Grid(_)) {
        shares.iter_mut().zip(&work.sizes).for_each(|(share, &size)| *share = share.or(Some(even_share(size, blocks))));
    }

    // The smallest buffers get the room. One that is only read stays in the cache anyway, unless barriers empty that.
    let is_tiny = |id: usize| work.sizes[id] <= MAX_REPLICATED_BYTES;
    let mut by_size = Vec::from_iter((0..count).filter(|&id| work.sizes[id] > 0 && (is_written[id] || is_tiny(id))));
    by_size.sort_by_key(|&id| work.sizes[id]);
    let bytes = |id: usize| {
        if is_tiny(id) { Some(work.sizes[id]) } else { shares[id] }.map(|it| it.next_multiple_of(ALIGNMENT))
    };
    let (mut fitness, mut room) =
        (vec![Fitness::Neither; count], MAX_SHARED_BYTES.min(device.default_shared_bytes_per_block.into()));
    for id in by_size {
        if let Some(left) = bytes(id).and_then(|bytes| room.checked_sub(bytes)) {
            (fitness[id], room) =
                (if is_tiny(id) || is_alone { Fitness::Replicable } else { Fitness::Divisible }, left);
        }
    }
    work.stages.iter().flat_map(combined).for_each(|buffer| fitness[buffer.0] = Fitness::Neither);
    let everywhere = tested.iter().map(|&buffer| Touch { buffer, is_write: false, footprint: Footprint::Anywhere });
    for Touch { buffer, footprint, .. } in touches.iter().flatten().copied().chain(everywhere) {
        let own = shares[buffer.0].map(|share| Footprint::Banded { period: work.sizes[buffer.0], share });
        if fitness[buffer.0] == Fitness::Divisible && Some(footprint) != own {
            fitness[buffer.0] = Fitness::Neither;
        }
    }

    let is_replicated = |stage: usize, fitness: &[Fitness]| {
        let mut written = touches[stage].iter().filter(|touch| touch.is_write);
        !is_alone && tiled[stage].count == 1 && written.all(|touch| fitness[touch.buffer.0] == Fitness::Replicable)
    };
    loop {
        let mut unfit = Vec::new();
        for stage in (0..tiled.len()).filter(|&stage| !is_alone && !is_replicated(stage, &fitness)) {
            let written = touches[stage].iter().filter(|touch| touch.is_write).map(|touch| touch.buffer);
            unfit.extend(written.filter(|buffer| fitness[buffer.0] == Fitness::Replicable));
        }
        let disagrees = |it: &&Transfer| shares[it.from.0] != shares[it.to.0];
        let ends = copies.iter().filter(disagrees).flat_map(|copy| [copy.from, copy.to]);
        unfit.extend(ends.filter(|end| fitness[end.0] == Fitness::Divisible));
        let unequal = swaps.iter().filter(|swap| fitness[swap.from.0] != fitness[swap.to.0]);
        unfit.extend(unequal.flat_map(|swap| [swap.from, swap.to]));
        if unfit.is_empty() {
            break;
        }
        unfit.into_iter().for_each(|buffer| fitness[buffer.0] = Fitness::Neither);
    }
    let deal = |stage: usize| if is_replicated(stage, &fitness) { Deal::Replicated } else { tiled[stage].deal };
    let stages = Vec::from_iter((0..tiled.len()).map(|stage| (tiled[stage].schedule.clone(), deal(stage))));
    for (touches, _) in touches.iter_mut().zip(&stages).filter(|(_, stage)| stage.1 == Deal::Replicated) {
        touches.iter_mut().for_each(|touch| touch.footprint = Footprint::Anywhere);
    }

    let (mut homes, mut shared_bytes) = (Vec::new(), 0);
    for (id, fitness) in fitness.into_iter().enumerate() {
        homes.push(match fitness {
            Fitness::Replicable => Home::Replicated(shared_bytes),
            Fitness::Divisible => Home::Divided(shared_bytes),
            Fitness::Neither => Home::Global,
        });
        shared_bytes += bytes(id).filter(|_| fitness != Fitness::Neither).unwrap_or(0) as u32;
    }
    let (blocks, teamwork, sizes) = (blocks as u32, Teamwork::Independent, work.sizes.clone());
    let (originals, tasks, time_us) = Default::default();
    let mut plan = Persistent {
        blocks,
        warps,
        teamwork,
        stages,
        homes,
        originals,
        sizes,
        shares,
        first_blocks: vec![0; count],
        shared_bytes,
        tasks,
        time_us,
    };
    surround(&mut plan, work, &is_written);
    (plan, touches)
}

/// Puts the work between the copies into shared memory and those out of it.
fn surround(plan: &mut Persistent, work: &Work, is_written: &[bool]) {
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for own in (0..work.sizes.len()).map(BufferId) {
        let (is_needed, is_result) = (!is_written[own.0] || work.initial.contains(&own), work.results.contains(&own));
        if plan.homes[own.0] == Home::Global || !(is_needed || is_result) {
            continue;
        }
        let original = BufferId(plan.homes.len());
        plan.originals.push(own);
        plan.homes.push(Home::Global);
        plan.sizes.push(plan.sizes[own.0]);
        plan.shares.push(plan.shares[own.0]);
        plan.first_blocks.push(0);
        before.extend(is_needed.then_some(Task::Copy(Transfer { from: original, to: own })));
        after.extend(is_result.then_some(Task::Copy(Transfer { from: own, to: original })));
    }
    plan.tasks = [before, work.tasks.clone(), after].concat();
}

//! Kernels with several outputs: a producer whose result must also be stored, and siblings that read the same array.

use std::collections::BinaryHeap;

use hlofuse_hlo_ir::{Computation, InstrId, Op};
use rustc_hash::FxHashSet;

use super::groups::{GroupId, Groups, Members};
use super::price::{Pricer, priority};
use crate::cost::LAUNCH_US;

/// How many of the other readers of an array, on each side, a group is tried with.
const NEIGHBOURS: usize = 2;

/// Groups with more than this between them stay apart: the search would be long, and so would a buffer's life.
const MAX_BETWEEN: usize = 64;

/// An array this large is not written in two layouts at once: with its operands still alive, that sets the peak of memory.
const HUGE_BYTES: u64 = 256 << 20;

/// Two groups as one.
struct Merge {
    members: Members,
    time_us: f64,
    gain_us: f64,
    /// The groups between the two that must come before the merged one, and after it.
    before: Vec<GroupId>,
    after: Vec<GroupId>,
}

pub(super) fn merge_neighbours(groups: &mut Groups, pricer: &mut Pricer) {
    let mut queue = BinaryHeap::new();
    let offer = |queue: &mut BinaryHeap<_>, groups: &mut Groups, pricer: &mut Pricer, id: GroupId| {
        for other in neighbours(groups, id) {
            queue.extend(merge(groups, pricer, id, other).map(|merge| (priority(merge.gain_us), id, other)));
        }
    };
    for id in groups.ids() {
        offer(&mut queue, groups, pricer, id);
    }
    while let Some((_, kept, gone)) = queue.pop() {
        let Some(merge) = merge(groups, pricer, kept, gone) else { continue };
        let sequence: Vec<GroupId> = [&merge.before[..], &[kept, gone], &merge.after[..]].concat();
        let mut places: Vec<usize> = sequence.iter().map(|&id| groups[id].order).collect();
        places.sort_unstable();
        sequence.into_iter().zip(places).for_each(|(id, place)| groups[id].order = place);
        if groups[gone].members.outputs.last() == merge.members.outputs.last() {
            groups[kept].boundary = groups[gone].boundary.take();
        }
        let mut former = groups.remove(gone);
        former.extend(groups.replace(kept, merge.members, Some(merge.time_us)));
        groups.prune(former);
        offer(&mut queue, groups, pricer, kept);
        for consumer in groups.consumers(kept).take(2 * NEIGHBOURS).collect::<Vec<_>>() {
            offer(&mut queue, groups, pricer, consumer);
        }
    }
}

/// An update of an array that others have yet to read stays alone, since whatever else its kernel read could force a
/// copy of it. So does a scatter whose updates may collide.
pub(super) fn may_merge(groups: &Groups, id: GroupId) -> bool {
    let is_plain =
        |it: &InstrId| !matches!(&groups.computation[*it].op, Op::Scatter(scatter) if !scatter.unique_indices);
    let is_own = |array: InstrId| {
        let readers = groups.readers(array);
        groups.state.next(array).is_some()
            && readers.len() <= 2 * NEIGHBOURS
            && readers.iter().all(|&reader| reader == id || follows(groups, id, reader))
    };
    groups.contains(id)
        && groups[id].is_kernel
        && groups[id].members.inside.iter().all(is_plain)
        && groups[id].members.updated(groups.computation).all(is_own)
}

fn elements(groups: &Groups, value: InstrId) -> i64 {
    groups.computation[value].shape.as_array().map_or(0, |array| array.element_count())
}

fn neighbours(groups: &Groups, id: GroupId) -> Vec<GroupId> {
    if !may_merge(groups, id) {
        return Vec::new();
    }
    let members = &groups[id].members;
    let mut found: Vec<GroupId> = groups.producers(id).chain(groups.consumers(id).take(2 * NEIGHBOURS)).collect();
    // Sharing a scalar saves no traffic, and an optimiser has one that all its updates share.
    let is_worth_sharing =
        |&&input: &&InstrId| elements(groups, input) > 1 || groups.readers(input).len() <= 4 * NEIGHBOURS;
    for readers in members.inputs.iter().filter(is_worth_sharing).map(|&input| groups.readers(input)) {
        found.extend(readers.range(..id).rev().take(NEIGHBOURS).chain(readers.range(id..).skip(1).take(NEIGHBOURS)));
    }
    // What finishes the several partials of one kernel need not have a launch each.
    for producer in groups.producers(id).filter(|&producer| groups[producer].members.outputs.len() > 1) {
        found.extend(groups.consumers(producer).filter(|&other| other != id).take(2 * NEIGHBOURS));
    }
    // A loop's counter reads nothing that its neighbours do, but need not have a launch to itself.
    if replaced_state(groups, id).any(|state| !groups.state.is_entry || elements(groups, state) == 1) {
        let results = groups.readers(members.outputs[0]).iter().flat_map(|&tuple| groups.producers(tuple));
        found.extend(results.filter(|&other| other != id).take(2 * NEIGHBOURS));
    }
    found.sort_unstable();
    found.dedup();
    found
}

/// The state that a group reads and computes the next values of.
pub(super) fn replaced_state<'a>(groups: &'a Groups, id: GroupId) -> impl Iterator<Item = InstrId> + 'a {
    let members = &groups[id].members;
    let is_replaced = |&input: &InstrId| groups.state.next(input).is_some_and(|next| members.outputs.contains(&next));
    members.inputs.iter().copied().filter(is_replaced)
}

/// Whether joining `partner` would take a copy of state that `id` replaces, or of an array that it updates.
fn forces_copy(groups: &Groups, id: GroupId, partner: GroupId) -> bool {
    let is_update = |&output: &InstrId| {
        groups[id].members.updated(groups.computation).any(|array| groups.state.next(array) == Some(output))
    };
    if groups[id].members.outputs.iter().any(|it| is_update(it) && groups.readers(*it).contains(&partner)) {
        return true;
    }
    let later = groups[partner].order.max(groups[id].order);
    let is_in_step = |state: InstrId| {
        groups[partner].members.outputs.iter().all(|&it| elements(groups, it) == elements(groups, state))
    };
    !groups.state.alternates
        && replaced_state(groups, id).any(|state| {
            let mut others = groups.readers(state).iter().filter(|&&reader| reader != id);
            match groups.state.is_entry {
                true => {
                    others.any(
                        |&reader| if reader == partner { !is_in_step(state) } else { follows(groups, reader, partner) },
                    )
                }
                false => others.any(|&reader| groups[reader].order > later),
            }
        })
}

/// Whether `later` needs a result of `earlier`, or that would take long to find out.
pub(super) fn follows(groups: &Groups, later: GroupId, earlier: GroupId) -> bool {
    let reads_it = groups.producers(later).any(|producer| producer == earlier);
    groups[earlier].order < groups[later].order
        && (reads_it || between(groups, earlier, later, |id| groups.consumers(id)).is_none())
}

fn stores_huge_array_twice(computation: &Computation, members: &Members) -> bool {
    let source = |&id: &InstrId| {
        let is_moved = matches!(computation[id].op, Op::Copy | Op::Transpose { .. } | Op::Reshape);
        is_moved.then(|| computation[id].operands[0])
    };
    let huge = members.outputs.iter().filter(|&&id| computation[id].shape.byte_size() >= HUGE_BYTES);
    let mut seen = FxHashSet::default();
    !huge.map(|&id| std::iter::successors(Some(id), source).last()).all(|value| seen.insert(value))
}

fn merge(groups: &mut Groups, pricer: &mut Pricer, a: GroupId, b: GroupId) -> Option<Merge> {
    if !may_merge(groups, a) || !may_merge(groups, b) || forces_copy(groups, a, b) || forces_copy(groups, b, a) {
        return None;
    }
    let (first, second) = if groups[a].order < groups[b].order { (a, b) } else { (b, a) };
    let after = between(groups, first, second, |id| groups.consumers(id))?;
    let before = between(groups, second, first, |id| groups.producers(id))?;
    let is_needed = |&output: &InstrId| {
        output == groups.computation.root() || groups.readers(output).iter().any(|&reader| reader != second)
    };
    let outputs = groups[first].members.outputs.iter().copied().filter(is_needed);
    let members = groups.joined(first, second, outputs.chain(groups[second].members.outputs.iter().copied()).collect());
    let apart = [pricer.time_of(groups, a), pricer.time_of(groups, b)];
    // A view is no kernel, and merging would make it one.
    if apart.contains(&0.0) || stores_huge_array_twice(groups.computation, &members) {
        return None;
    }
    let time_us = pricer.time_of_merged(&members).ok()?;
    // Replacing loop state that the partner reads takes a copy, which is a little cheaper than a kernel.
    let copies = |id, partner| replaced_state(groups, id).any(|state| groups.readers(state).contains(&partner));
    let may_copy = !groups.state.alternates && !groups.state.is_entry;
    let copy_us = if may_copy && (copies(a, b) || copies(b, a)) { LAUNCH_US / 2.0 } else { 0.0 };
    let gain_us = apart[0] + apart[1] - time_us - copy_us;
    (gain_us > 0.0).then_some(Merge { members, time_us, gain_us, before, after })
}

/// The groups that `next` reaches from `from` and that lie before `to`, in order. `None` if one of them leads to `to`,
/// which merging would turn into a cycle, or if there are too many.
fn between<I: Iterator<Item = GroupId>>(
    groups: &Groups,
    from: GroupId,
    to: GroupId,
    next: impl Fn(GroupId) -> I,
) -> Option<Vec<GroupId>> {
    let (start, end) = (groups[from].order, groups[to].order);
    let window = start.min(end)..start.max(end);
    let mut found = vec![from];
    let mut visited = 0;
    while let Some(&id) = found.get(visited) {
        for (count, other) in next(id).enumerate() {
            if (other == to && id != from) || found.len() > MAX_BETWEEN || count > 4 * MAX_BETWEEN {
                return None;
            }
            if other != to && window.contains(&groups[other].order) && !found.contains(&other) {
                found.push(other);
            }
        }
        visited += 1;
    }
    found.remove(0);
    found.sort_by_key(|&id| groups[id].order);
    Some(found)
}

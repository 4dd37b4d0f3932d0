//! Gives each sum of floats one value.
//!
//! Its bits depend on the order of its terms, which follows the tile. So where fusion has copied a sum into several
//! kernels, one of them stores it and the others load it. This comes last, since most copies end up in one kernel anyway.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hlofuse_hlo_ir::{BinaryOp, Computation, InstrId, Instruction, Module, Op};
use rustc_hash::FxHashMap;

use super::Boundary;
use super::groups::{GroupId, Groups, Members};
use super::price::Pricer;
use super::siblings::may_merge;
use crate::TiledComputation;
use crate::graph::Node;

/// Whether the order in which the instruction combines its elements can change its result.
fn depends_on_order(module: &Module, instruction: &Instruction) -> bool {
    use BinaryOp::{Add, Divide, Multiply, Subtract};
    let is_float = |it: &Instruction| it.shape.as_array().is_some_and(|it| it.element_type().component().is_float());
    let rounds = |it: &Instruction| matches!(it.op, Op::Binary(Add | Subtract | Multiply | Divide)) && is_float(it);
    match instruction.op {
        Op::Dot(_) | Op::Convolution(_) => is_float(instruction),
        Op::Reduce { reducer, .. } | Op::ReduceWindow { reducer, .. } => module[reducer].iter().any(|it| rounds(it.1)),
        Op::Scan(scan) => module[scan.body].iter().any(|it| rounds(it.1)),
        _ => false,
    }
}

/// Whether a kernel would take one sum in two ways: in two parts, or along different axes.
pub(super) fn takes_a_sum_twice(module: &Module, computation: &Computation, tiled: &TiledComputation) -> bool {
    let mut ways = FxHashMap::default();
    tiled.parts().iter().enumerate().any(|(number, part)| {
        part.ids().any(|id| {
            let axes = match part.node(id) {
                Node::Reduce { axes, .. } => *axes,
                Node::Scan(scan) => scan.axis.into(),
                _ => return false,
            };
            let way = (number, part.axes(id), axes);
            *ways.entry(part.origin(id)).or_insert(way) != way
                && depends_on_order(module, &computation[part.origin(id)])
        })
    })
}

/// Leaves each sum in one group.
pub(super) fn compute_once(module: &Module, groups: &mut Groups, pricer: &mut Pricer) {
    let computation = groups.computation;
    let mut holders: BTreeMap<InstrId, Vec<GroupId>> = BTreeMap::new();
    let note = |holders: &mut BTreeMap<_, Vec<_>>, groups: &Groups, group: GroupId, before: usize| {
        let inside = groups[group].members.inside.iter().filter(|id| id.index() < before);
        let sums = inside.filter(|&&id| depends_on_order(module, &computation[id]));
        sums.for_each(|&sum| holders.entry(sum).or_default().push(group));
    };
    for group in groups.ids() {
        note(&mut holders, groups, group, computation.len());
    }
    let (known, mut changed) = (groups.ids(), Vec::new());
    // Later sums come first, since a group that loads one may no longer need those before it.
    while let Some((sum, mut sharers)) = holders.pop_last() {
        keep_holders(groups, sum, &mut sharers);
        if sharers.len() > 1 {
            let new = share(groups, Some(pricer), sum, &sharers);
            new.into_iter().for_each(|new| note(&mut holders, groups, new, sum.index()));
            changed.extend(sharers.into_iter().chain(new));
        }
    }
    // A sum that is now taken whole may read a sort or a scan as no tile can. Then that is stored too.
    while let Some(group) = changed.pop() {
        if groups.contains(group)
            && let Some(line) = inner_line(computation, &groups[group].members)
            && !pricer.can_tile(&groups[group].members)
        {
            let mut sharers = groups.ids();
            keep_holders(groups, line, &mut sharers);
            changed.extend(share(groups, None, line, &sharers).into_iter().chain(sharers));
        }
    }
    if groups.ids().last() > known.last() {
        groups.restore_order();
    }
}

/// The last sort or scan whose results the group itself goes on with.
fn inner_line(computation: &Computation, members: &Members) -> Option<InstrId> {
    let is_used = |&line: &InstrId| {
        let own = results(computation, line);
        members.inside.iter().any(|&id| computation[id].operands.iter().any(|operand| own.contains(operand)))
    };
    let lines = members.inside.iter().filter(|&&id| matches!(computation[id].op, Op::Sort { .. } | Op::Scan(_)));
    lines.copied().rfind(is_used)
}

/// The results of a variadic operation follow it.
fn results(computation: &Computation, id: InstrId) -> Vec<InstrId> {
    match computation[id].shape.as_tuple() {
        Some(elements) => (1..=elements.len()).map(|n| InstrId::new(id.index() + n)).collect(),
        None => vec![id],
    }
}

/// Leaves the groups that compute `id`, the earliest first.
fn keep_holders(groups: &Groups, id: InstrId, candidates: &mut Vec<GroupId>) {
    candidates.retain(|&group| groups.contains(group) && holds(groups, group, id));
    // A new group has the order of the one that it was cut from, and precedes it.
    candidates.sort_by_key(|&group| (groups[group].order, Reverse(group)));
}

fn holds(groups: &Groups, group: GroupId, id: InstrId) -> bool {
    groups[group].members.inside.binary_search(&id).is_ok()
}

/// Has a new group store `sum` for all `sharers`, and returns it. If a `pricer` prefers that, the first of them stores it.
fn share(groups: &mut Groups, pricer: Option<&mut Pricer>, sum: InstrId, sharers: &[GroupId]) -> Option<GroupId> {
    let computation = groups.computation;
    let mut results = results(computation, sum);
    results.retain(|&id| sharers.iter().any(|&group| holds(groups, group, id)));
    let loading = |members: &Members| {
        let outputs = members.outputs.iter().copied().filter(|id| !results.contains(id)).collect();
        Members::behind(computation, outputs, |id| results.contains(&id) || members.inputs.binary_search(&id).is_ok())
    };
    let first = sharers[0];
    let old = groups[first].members.clone();
    let computing = |outputs| Members::behind(computation, outputs, |id| old.inputs.binary_search(&id).is_ok());
    let together = computing([&old.outputs[..], &results].concat());
    let (alone, rest) = (computing(results.clone()), loading(&old));

    let is_faster_together = |pricer: &mut Pricer| {
        let mut time = |members: &Members| pricer.time_of_merged(members).unwrap_or(f64::INFINITY);
        together.outputs == old.outputs || (may_merge(groups, first) && time(&together) < time(&alone) + time(&rest))
    };
    let stays_together = rest.outputs.is_empty() || pricer.is_some_and(is_faster_together);
    let mut former = Vec::new();
    for &group in &sharers[1..] {
        let members = loading(&groups[group].members);
        former.extend(if members.outputs.is_empty() {
            groups.remove(group)
        } else {
            groups.replace(group, members, None)
        });
    }
    former.extend(groups.replace(first, if stays_together { together } else { rest }, None));
    let new = (!stays_together).then(|| {
        let new = groups.add(alone, true);
        groups[new].order = groups[first].order;
        groups[new].boundary = Some(Boundary::RepeatedSum);
        new
    });
    groups.prune(former);
    new
}

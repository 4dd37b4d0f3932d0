//! Lets small donated state, such as a step count or a norm's running mean, be replaced where it lies.
//!
//! A kernel that spreads the old value over its threads cannot also overwrite it, nor can one that runs before another
//! reader. So the last elementwise steps to the next value get a kernel of their own, which can wait.

use hlofuse_hlo_ir::{InstrId, Op};
use rustc_hash::FxHashSet;

use super::groups::{GroupId, Groups, Members};
use super::price::Pricer;
use super::siblings::{follows, replaced_state};

/// For longer state, one more pass over it costs more than the copy.
const SMALL_ELEMENTS: i64 = 1 << 16;

pub(super) fn update_in_place(groups: &mut Groups, pricer: &mut Pricer) {
    let computation = groups.computation;
    let is_small =
        |id: &InstrId| computation[*id].shape.as_array().is_some_and(|it| it.element_count() <= SMALL_ELEMENTS);
    for id in groups.ids() {
        if !groups.state.is_entry || !groups.contains(id) || !groups[id].is_kernel {
            continue;
        }
        for old in Vec::from_iter(replaced_state(groups, id).filter(is_small)) {
            let next = groups.state.next(old).expect("it is state");
            if groups[id].members.outputs == [next] {
                continue;
            }
            let is_read_later = groups.readers(old).iter().any(|&reader| follows(groups, reader, id));
            if (is_read_later || !pricer.may_overwrite(&groups[id].members, next, old))
                && peel(groups, pricer, id, [old, next]).is_some()
            {
                groups.restore_order();
            }
        }
    }
}

/// Moves the steps from `old` to `next` out of the group. Other kernels that need `next` compute it themselves.
fn peel(groups: &mut Groups, pricer: &mut Pricer, id: GroupId, [old, next]: [InstrId; 2]) -> Option<()> {
    let (computation, members) = (groups.computation, groups[id].members.clone());
    let is_input = |id: InstrId| members.inputs.binary_search(&id).is_ok();
    let mut needs_old = FxHashSet::from_iter([old]);
    for &id in &members.inside {
        if computation[id].operands.iter().any(|operand| needs_old.contains(operand)) {
            needs_old.insert(id);
        }
    }
    let is_free = |id: InstrId| matches!(computation[id].op, Op::Constant(_) | Op::Broadcast { .. });
    let is_stored = |id: InstrId| members.outputs.contains(&id);
    let is_loaded = |id: InstrId| is_input(id) || (!is_free(id) && (is_stored(id) || !needs_old.contains(&id)));
    let tail = Members::behind(computation, vec![next], is_loaded);
    if !tail.inside.iter().all(|&id| is_free(id) || computation.is_elementwise(id)) || !needs_old.contains(&next) {
        return None;
    }
    let handed_on = tail.inputs.iter().copied().filter(|&id| !is_input(id));
    let outputs = Vec::from_iter(members.outputs.iter().copied().filter(|&id| id != next).chain(handed_on));
    let rest = Members::behind(computation, outputs, is_input);
    // Another group may already store a value that both compute.
    let is_new = |id: &InstrId| is_stored(*id) || groups.readers(*id).is_empty();
    if !rest.outputs.iter().all(is_new) || pricer.time_of_merged(&rest).is_err() {
        return None;
    }

    let readers = groups.readers(next).iter().copied().filter(|&reader| groups[reader].is_kernel);
    let mut changed = Vec::new();
    for reader in readers.filter(|reader| groups.readers(old).contains(reader) || tail.inputs == [old]) {
        let own = &groups[reader].members;
        let is_input = |id: InstrId| id != next && (own.inputs.contains(&id) || tail.inputs.contains(&id));
        let members = Members::behind(computation, own.outputs.clone(), is_input);
        pricer.time_of_merged(&members).ok()?;
        changed.push((reader, members));
    }
    let mut former = groups.replace(id, rest, None);
    changed.into_iter().for_each(|(reader, members)| former.extend(groups.replace(reader, members, None)));
    // It runs when the first reader needs it, which is mostly the root.
    let (new, first) = (groups.add(tail, true), groups.readers(next).iter().map(|&it| groups[it].order).min());
    groups[new].order = first.unwrap_or(usize::MAX);
    groups.prune(former);
    Some(())
}

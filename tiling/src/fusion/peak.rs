//! Lowers the peak of memory where that takes next to no time.
//!
//! The other steps weigh time alone, and so may keep a large array across the peak to save a microsecond. This one has
//! the kernels after the peak compute such an array again, or a kernel before it combine several into one.

use hlofuse_fusion_analysis::is_view;
use hlofuse_hlo_ir::{InstrId, Op};
use hlofuse_stream_executor::DeviceDescription;

use super::Override;
use super::groups::{Change, GroupId, Groups, Members};
use super::price::Pricer;
use super::siblings::may_merge;

/// A tenth of the peak is worth a tenth of this share of the kernels' time.
const TIME_FOR_MEMORY: f64 = 0.05;
/// An array under this share of L2 is not worth a change, and may live longer for one.
const LARGE_SHARE: f64 = 0.08;
/// The peak moves as it falls. It is sought this often.
const ROUNDS: usize = 4;
/// The most instructions that are computed again for one array.
const MAX_RECOMPUTED: usize = 32;

/// A change after which fewer bytes are kept across the peak.
struct Saving {
    change: Change,
    bytes: u64,
}

struct Peak {
    /// It is reached after the groups of up to this order.
    order: usize,
    /// What saving one byte of it may cost.
    us_per_byte: f64,
    large_bytes: u64,
}

pub(super) fn lower_peak(groups: &mut Groups, pricer: &mut Pricer, device: &DeviceDescription) {
    let large_bytes = (LARGE_SHARE * device.l2_bytes as f64).ceil() as u64;
    for _ in 0..ROUNDS {
        let Some(peak) = Peak::find(groups, pricer, large_bytes) else { return };
        let mut is_lower = false;
        for value in groups.computation.ids() {
            let saving = peak.recompute(groups, value);
            is_lower |= peak.apply(groups, pricer, saving);
        }
        for late in groups.ids() {
            let saving = peak.combine_early(groups, pricer, late);
            is_lower |= peak.apply(groups, pricer, saving);
        }
        if !is_lower {
            return;
        }
    }
}

fn bytes(groups: &Groups, value: InstrId) -> u64 {
    groups.computation[value].shape.as_array().map_or(0, |array| array.byte_size())
}

/// Whether the value is an argument, and so in memory throughout.
fn is_given(groups: &Groups, value: InstrId) -> bool {
    let instruction = &groups.computation[value];
    match instruction.op {
        Op::GetTupleElement { .. } => is_given(groups, instruction.operands[0]),
        ref op => matches!(op, Op::Parameter { .. }),
    }
}

fn is_only_view(groups: &Groups, id: GroupId) -> bool {
    groups[id].is_kernel && groups[id].members.inside.iter().all(|&member| is_view(groups.computation, member))
}

/// The order of the last group that reads a value, or a view of it.
fn last_use(groups: &Groups, value: InstrId) -> Option<usize> {
    let of_reader = |&reader: &GroupId| match groups[reader].members.outputs[..] {
        [view] if is_only_view(groups, reader) => last_use(groups, view),
        _ => Some(groups[reader].order),
    };
    groups.readers(value).iter().filter_map(of_reader).max()
}

/// Whether the cost model knows the group well enough to trade with, and it may take on more work.
fn is_flexible(groups: &Groups, id: GroupId) -> bool {
    let is_special = |&id: &_| matches!(groups.computation[id].op, Op::Dot(_) | Op::Convolution(_) | Op::Collective(_));
    may_merge(groups, id) && !is_only_view(groups, id) && !groups[id].members.inside.iter().any(is_special)
}

/// Whether any number of kernels may compute the instruction, and get the same bits.
fn is_repeatable(groups: &Groups, id: InstrId) -> bool {
    use Op::{Broadcast, Constant, Iota, Reshape, Slice, Transpose};
    let op = &groups.computation[id].op;
    matches!(op, Constant(_) | Iota { .. } | Broadcast { .. } | Reshape | Slice { .. } | Transpose { .. })
        || groups.computation.is_elementwise(id)
}

impl Peak {
    fn find(groups: &mut Groups, pricer: &mut Pricer, large_bytes: u64) -> Option<Self> {
        let (mut given, mut changes) = (0, Vec::new());
        for id in groups.ids().into_iter().filter(|&id| !is_only_view(groups, id)) {
            for &value in groups[id].members.outputs.iter().filter(|&&value| !groups.state.is_next(value)) {
                let size = bytes(groups, value) as i64;
                if is_given(groups, value) {
                    given += size;
                } else if let Some(end) = last_use(groups, value) {
                    changes.extend([(groups[id].order, size), (end, -size)]);
                }
            }
        }
        changes.sort_unstable();
        let live = changes.into_iter().scan(0, |live, (order, change)| {
            *live += change;
            Some((*live, order))
        });
        let (most, order) = live.max().filter(|&(most, _)| most >= 2 * large_bytes as i64)?;
        let kernels = Vec::from_iter(groups.ids().into_iter().filter(|&id| groups[id].is_kernel));
        let time_us: f64 = kernels.into_iter().map(|id| pricer.time_of(groups, id)).sum();
        Some(Self { order, large_bytes, us_per_byte: TIME_FOR_MEMORY * time_us / (given + most) as f64 })
    }

    fn late_readers(&self, groups: &Groups, value: InstrId) -> Vec<GroupId> {
        groups.readers(value).iter().copied().filter(|&reader| groups[reader].order > self.order).collect()
    }

    /// The group that stores `value`, if that is a large temporary that only kernels after the peak keep alive.
    fn early_producer(&self, groups: &Groups, value: InstrId) -> Option<GroupId> {
        let producer = groups.producer(value).filter(|&it| groups[it].order <= self.order)?;
        let is_direct = |&reader: &GroupId| match groups[reader].is_kernel {
            true => !is_only_view(groups, reader),
            false => {
                groups[reader].order <= self.order
                    && groups.computation[groups[reader].members.outputs[0]].op != Op::Tuple
            }
        };
        let is_temporary = !is_given(groups, value) && groups.readers(value).iter().all(is_direct);
        (bytes(groups, value) >= self.large_bytes && is_temporary).then_some(producer)
    }

    /// Whether a kernel after the peak can read `value` without raising the peak, or forcing a copy.
    fn is_at_hand(&self, groups: &Groups, value: InstrId) -> bool {
        let only_reads = |&reader: &GroupId| {
            groups[reader].is_kernel && groups[reader].members.updated(groups.computation).all(|array| array != value)
        };
        let is_free = || {
            is_given(groups, value)
                || bytes(groups, value) < self.large_bytes
                || !self.late_readers(groups, value).is_empty()
        };
        groups.producer(value).is_some_and(|producer| groups[producer].order <= self.order)
            && groups.state.next(value).is_none()
            && groups.readers(value).iter().all(only_reads)
            && is_free()
    }

    /// Has the kernels after the peak compute `value` for themselves.
    fn recompute(&self, groups: &Groups, value: InstrId) -> Option<Saving> {
        let (computation, producer) = (groups.computation, self.early_producer(groups, value)?);
        let (late, old) = (self.late_readers(groups, value), &groups[producer].members);
        if late.is_empty() || !groups[producer].is_kernel || !late.iter().all(|&reader| is_flexible(groups, reader)) {
            return None;
        }
        let is_source = |id| {
            id != value && (old.inputs.contains(&id) || (old.outputs.contains(&id) && self.is_at_hand(groups, id)))
        };
        let again = Members::behind(computation, vec![value], is_source);
        if again.inside.len() > MAX_RECOMPUTED
            || !again.inside.iter().all(|&id| is_repeatable(groups, id))
            || !again.inputs.iter().all(|&id| self.is_at_hand(groups, id))
        {
            return None;
        }
        let computing = |&reader: &GroupId| {
            let own = &groups[reader].members;
            let is_input = |id| id != value && (own.inputs.contains(&id) || again.inputs.contains(&id));
            (reader, Members::behind(computation, own.outputs.clone(), is_input))
        };
        let mut changed = Vec::from_iter(late.iter().map(computing));
        if late.len() == groups.readers(value).len() {
            let outputs = old.outputs.iter().copied().filter(|&id| id != value).collect();
            changed.push((producer, Members::behind(computation, outputs, |id| old.inputs.contains(&id))));
        }
        let longer_lived = again.inputs.iter().map(|&id| bytes(groups, id)).filter(|&size| size < self.large_bytes);
        Some(Saving { change: changed, bytes: bytes(groups, value).checked_sub(longer_lived.sum())? })
    }

    /// Has a kernel before the peak store what `late` would compute from several arrays, which can then be freed.
    fn combine_early(&self, groups: &Groups, pricer: &Pricer, late: GroupId) -> Option<Saving> {
        if !groups.contains(late) || groups[late].order <= self.order || !is_flexible(groups, late) {
            return None;
        }
        let (computation, old) = (groups.computation, &groups[late].members);
        let is_kept_for_it =
            |&id: &InstrId| self.early_producer(groups, id).is_some() && self.late_readers(groups, id) == [late];
        let kept = Vec::from_iter(old.inputs.iter().copied().filter(is_kept_for_it));
        if kept.len() < 2 {
            return None;
        }
        let storing = |&value: &InstrId| {
            let rest = Members::behind(computation, old.outputs.clone(), |id| id == value || old.inputs.contains(&id));
            let freed = Vec::from_iter(kept.iter().copied().filter(|id| !rest.inputs.contains(id)));
            let freed_bytes: u64 = freed.iter().map(|&id| bytes(groups, id)).sum();
            let saved_bytes = freed_bytes.checked_sub(bytes(groups, value)).filter(|&it| it >= self.large_bytes)?;
            let moved = Members::behind(computation, vec![value], |id| old.inputs.contains(&id));
            // The last kernel that has those arrays in hand anyway.
            let holders = freed.iter().flat_map(|&id| groups.readers(id).iter().copied().chain(groups.producer(id)));
            let early = holders.filter(|&id| id != late).max_by_key(|&id| groups[id].order)?;
            let own = &groups[early].members;
            let is_ready = |&id: &InstrId| {
                groups.producer(id).is_some_and(|it| it == early || groups[it].order < groups[early].order)
            };
            let is_input = |id| own.inputs.contains(&id) || (moved.inputs.contains(&id) && !own.inside.contains(&id));
            (is_flexible(groups, early)
                && moved.inputs.iter().all(is_ready)
                && moved.inside.iter().all(|&id| is_repeatable(groups, id)))
            .then(|| Members::behind(computation, [&own.outputs[..], &[value]].concat(), is_input))
            .map(|members| Saving { change: vec![(early, members), (late, rest)], bytes: saved_bytes })
        };
        let may_be_stored = |&&id: &&InstrId| {
            computation.is_elementwise(id)
                && groups.producer(id).is_none()
                && !pricer.overrides.says(computation, id, Override::Fuse)
        };
        old.inside.iter().filter(may_be_stored).filter_map(storing).max_by_key(|saving| saving.bytes)
    }

    /// Makes the change if it is worth its time.
    fn apply(&self, groups: &mut Groups, pricer: &mut Pricer, saving: Option<Saving>) -> bool {
        saving.is_some_and(|Saving { change, bytes }| pricer.apply(groups, change, self.us_per_byte * bytes as f64))
    }
}

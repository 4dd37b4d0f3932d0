//! Stores a value before it is widened rather than after.
//!
//! Priority fusion moves a producer into the conversion that follows it. If the two then stay a kernel, the conversion
//! belongs with the readers.

use hlofuse_hlo_ir::{InstrId, Op};

use super::Override;
use super::groups::{Change, Groups, Members};
use super::price::Pricer;

pub(super) fn store_narrow(groups: &mut Groups, pricer: &mut Pricer) {
    for wide in groups.computation.ids() {
        if let Some(change) = widening_by_readers(groups, pricer, wide) {
            pricer.apply(groups, change, 0.0);
        }
    }
}

fn widening_by_readers(groups: &Groups, pricer: &Pricer, wide: InstrId) -> Option<Change> {
    let (computation, producer) = (groups.computation, groups.producer(wide)?);
    let (Op::Convert, &[narrow]) = (&computation[wide].op, &computation[wide].operands[..]) else { return None };
    let (old, readers) = (&groups[producer].members, groups.readers(wide));
    if computation[narrow].shape.byte_size() >= computation[wide].shape.byte_size()
        || groups.producer(narrow).is_some()
        || pricer.overrides.says(computation, narrow, Override::Fuse)
        || groups.is_result(producer)
        || !readers.iter().all(|&reader| groups[reader].is_kernel)
    {
        return None;
    }
    let outputs = old.outputs.iter().map(|&id| if id == wide { narrow } else { id }).collect();
    let mut change = vec![(producer, Members::behind(computation, outputs, |id| old.inputs.contains(&id)))];
    for &reader in readers {
        let own = &groups[reader].members;
        let is_input = |id| id == narrow || (id != wide && own.inputs.contains(&id));
        change.push((reader, Members::behind(computation, own.outputs.clone(), is_input)));
    }
    Some(change)
}

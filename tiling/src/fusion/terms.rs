//! Gives the terms of a reduction to one element a kernel of their own, if its one block would be slow to compute them.

use hlofuse_hlo_ir::{InstrId, Op};

use super::groups::{GroupId, Groups, Members};
use super::price::Pricer;
use super::{Boundary, Override};

/// Fewer take one block less time than a launch.
const MANY_TERMS: i64 = 1 << 12;

pub(super) fn store_slow_terms(groups: &mut Groups, pricer: &mut Pricer) {
    let computation = groups.computation;
    let elements = |id: InstrId| computation[id].shape.as_array().map_or(0, |array| array.element_count());
    let terms_of = |&id: &InstrId| {
        let is_whole = matches!(computation[id].op, Op::Reduce { .. }) && elements(id) == 1;
        is_whole.then(|| computation[id].operands[0]).filter(|&terms| elements(terms) >= MANY_TERMS)
    };
    let mut is_changed = false;
    for id in groups.ids() {
        if let Some(terms) = groups[id].members.inside.iter().find_map(terms_of) {
            is_changed |= cut(groups, pricer, id, terms).is_some();
        }
    }
    if is_changed {
        groups.restore_order();
    }
}

fn cut(groups: &mut Groups, pricer: &mut Pricer, id: GroupId, terms: InstrId) -> Option<()> {
    let (computation, old) = (groups.computation, &groups[id].members);
    if groups.producer(terms).is_some() || pricer.overrides.says(computation, terms, Override::Fuse) {
        return None;
    }
    let alone = Members::behind(computation, vec![terms], |id| old.inputs.contains(&id));
    let rest = Members::behind(computation, old.outputs.clone(), |id| id == terms || old.inputs.contains(&id));
    let (alone_us, rest_us) = (pricer.time_of_merged(&alone).ok()?, pricer.time_of_merged(&rest).ok()?);
    let microseconds = Some(pricer.time_of(groups, id) - alone_us - rest_us).filter(|&gain| gain > 0.0)?;
    groups.replace(id, rest, Some(rest_us));
    let new = groups.add(alone, true);
    (groups[new].order, groups[new].boundary) = (groups[id].order, Some(Boundary::Slower { microseconds }));
    Some(())
}

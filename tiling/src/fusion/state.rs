//! The state that a computation replaces: a loop's, or the entry's donated parameters.

use hlofuse_hlo_ir::{Computation, ComputationId, InstrId, Module, Op, passes};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(super) struct State {
    /// Whether a next value that cannot take the old one's place goes into a second buffer, and needs no copy.
    pub alternates: bool,
    pub is_entry: bool,
    /// For each old value, the next.
    next: FxHashMap<InstrId, InstrId>,
    replacements: FxHashSet<InstrId>,
}

/// The names of the bodies of counted loops, and of `small` ones.
pub(super) fn alternating_bodies(module: &Module, small: &FxHashSet<ComputationId>) -> FxHashSet<String> {
    let bodies = module.computations().flat_map(|(_, computation)| {
        computation.iter().filter_map(move |(id, instruction)| {
            let Op::While { body, .. } = instruction.op else { return None };
            (small.contains(&body) || passes::trip_count(module, computation, id).is_some()).then_some(body)
        })
    });
    bodies.map(|body| module[body].name().to_owned()).collect()
}

impl State {
    /// `computation` is what has become of the one of that name in `module`.
    pub fn of(module: &Module, computation: &Computation, alternating: &FxHashSet<String>) -> Self {
        let (root, is_entry) = (&computation[computation.root()], computation.name() == module.entry().name());
        let result = |index: &[usize]| match index {
            [] => Some(computation.root()),
            &[index] if root.op == Op::Tuple => root.operands.get(index).copied(),
            _ => None,
        };
        // Each parameter, or element of one, with where it is.
        let olds = computation.iter().filter_map(|(id, instruction)| match instruction.op {
            Op::Parameter { number } => Some((id, (number, None))),
            Op::GetTupleElement { index } => match computation[instruction.operands[0]].op {
                Op::Parameter { number } => Some((id, (number, Some(index)))),
                _ => None,
            },
            _ => None,
        });
        let aliases = module.input_output_alias.iter().filter(|alias| is_entry && alias.parameter_index.len() <= 1);
        let donated: FxHashMap<_, _> =
            aliases.map(|it| ((it.parameter, it.parameter_index.first().copied()), &it.output_index[..])).collect();
        let next = olds.filter_map(|(id, place)| match is_entry {
            true => Some((id, result(donated.get(&place)?)?)),
            false => Some((id, result(&[place.1.filter(|_| computation.parameters().len() == 1)?])?)),
        });
        let next: FxHashMap<_, _> = next.collect();
        let replacements = next.iter().filter(|(old, next)| old != next).map(|(_, &next)| next).collect();
        Self { alternates: alternating.contains(computation.name()), is_entry, next, replacements }
    }

    /// What replaces `old`, if that is state.
    pub fn next(&self, old: InstrId) -> Option<InstrId> {
        self.next.get(&old).copied()
    }

    /// Whether `value` takes the place of some state.
    pub fn is_next(&self, value: InstrId) -> bool {
        self.replacements.contains(&value)
    }
}

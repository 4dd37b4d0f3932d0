//! The graph of future kernels while fusion runs.
//!
//! A group is known by its outputs and inputs: it computes whatever lies between them. So one instruction may be
//! computed by several groups, and merging two groups that both compute it leaves one copy.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use hlofuse_hlo_ir::{Computation, InstrId, Op};
use rustc_hash::FxHashSet;

use super::Boundary;
use super::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct GroupId(pub usize);

/// The instructions of one kernel, each list ascending.
#[derive(Clone, Debug, Default)]
pub(super) struct Members {
    pub outputs: Vec<InstrId>,
    pub inputs: Vec<InstrId>,
    pub inside: Vec<InstrId>,
}

impl Members {
    /// What `outputs` need, as far back as the instructions that `is_input` accepts.
    pub fn behind(computation: &Computation, mut outputs: Vec<InstrId>, is_input: impl Fn(InstrId) -> bool) -> Self {
        outputs.sort_unstable();
        outputs.dedup();
        let mut members = Self { inside: outputs.clone(), outputs, inputs: Vec::new() };
        let mut seen: FxHashSet<InstrId> = members.inside.iter().copied().collect();
        let mut next = 0;
        while let Some(&id) = members.inside.get(next) {
            for &operand in computation[id].operands.iter().filter(|&&operand| seen.insert(operand)) {
                if is_input(operand) { &mut members.inputs } else { &mut members.inside }.push(operand);
            }
            next += 1;
        }
        members.inputs.sort_unstable();
        members.inside.sort_unstable();
        members
    }

    /// The arrays that the kernel's updates and scatters start from, which must stay in memory.
    pub fn updated<'a>(&'a self, computation: &'a Computation) -> impl Iterator<Item = InstrId> + 'a {
        self.inside.iter().flat_map(|&id| updated_operands(computation, id)).copied()
    }
}

/// New members for some groups. One that is left with no outputs goes.
pub(super) type Change = Vec<(GroupId, Members)>;

/// The operands that an instruction changes in place.
pub(super) fn updated_operands(computation: &Computation, id: InstrId) -> &[InstrId] {
    let operands = &computation[id].operands;
    match computation[id].op {
        Op::DynamicUpdateSlice => &operands[..1],
        Op::Scatter(_) => &operands[..operands.len() / 2],
        _ => &[],
    }
}

#[derive(Clone, Debug)]
pub(super) struct Group {
    pub members: Members,
    /// False for a lone instruction that no new kernel can hold, such as a loop or a parameter.
    pub is_kernel: bool,
    /// Groups come after the producers of their inputs in this order.
    pub order: usize,
    pub time_us: Option<f64>,
    pub boundary: Option<Boundary>,
}

pub(super) struct Groups<'a> {
    pub computation: &'a Computation,
    pub state: State,
    groups: Vec<Option<Group>>,
    producers: Vec<Option<GroupId>>,
    readers: Vec<BTreeSet<GroupId>>,
}

impl<'a> Groups<'a> {
    pub fn new(computation: &'a Computation) -> Self {
        let count = computation.len();
        Self {
            computation,
            state: State::default(),
            groups: Vec::new(),
            producers: vec![None; count],
            readers: vec![BTreeSet::new(); count],
        }
    }

    pub fn add(&mut self, members: Members, is_kernel: bool) -> GroupId {
        let (id, order) = (GroupId(self.groups.len()), members.outputs[0].index());
        self.groups.push(Some(Group { members: Members::default(), is_kernel, order, time_us: None, boundary: None }));
        self.replace(id, members, None);
        id
    }

    /// Moves each group behind its producers, which one with outputs far apart may not be.
    pub fn restore_order(&mut self) {
        let mut pending = self.ids();
        pending.sort_by_key(|&id| std::cmp::Reverse(self[id].order));
        let (mut is_placed, mut next) = (vec![false; self.groups.len()], 0);
        while let Some(&id) = pending.last() {
            let missing: Vec<GroupId> = self.producers(id).filter(|producer| !is_placed[producer.0]).collect();
            if missing.is_empty() {
                pending.pop();
                if !std::mem::replace(&mut is_placed[id.0], true) {
                    (self[id].order, next) = (next, next + 1);
                }
            }
            pending.extend(missing);
        }
    }

    /// The groups that are still there.
    pub fn ids(&self) -> Vec<GroupId> {
        (0..self.groups.len()).map(GroupId).filter(|&id| self.contains(id)).collect()
    }

    pub fn contains(&self, id: GroupId) -> bool {
        self.groups[id.0].is_some()
    }

    /// The groups that load `value`.
    pub fn readers(&self, value: InstrId) -> &BTreeSet<GroupId> {
        &self.readers[value.index()]
    }

    /// The group that stores `value`.
    pub fn producer(&self, value: InstrId) -> Option<GroupId> {
        self.producers[value.index()]
    }

    /// The groups that read an output of `id`, once for each such output.
    pub fn consumers(&self, id: GroupId) -> impl Iterator<Item = GroupId> {
        self[id].members.outputs.iter().flat_map(|&output| self.readers(output)).copied()
    }

    /// The groups that `id` reads from, once for each input.
    pub fn producers(&self, id: GroupId) -> impl Iterator<Item = GroupId> {
        self[id].members.inputs.iter().filter_map(|&input| self.producer(input))
    }

    /// What `outputs` need when `first` and `second` are one kernel.
    pub fn joined(&self, first: GroupId, second: GroupId, outputs: Vec<InstrId>) -> Members {
        let sides = [&self[first].members, &self[second].members];
        let is_input = |id: InstrId| {
            sides.iter().any(|side| side.inputs.binary_search(&id).is_ok())
                && sides.iter().all(|side| side.outputs.binary_search(&id).is_err())
        };
        Members::behind(self.computation, outputs, is_input)
    }

    /// Gives a group other instructions. Returns the groups that it read from before.
    pub fn replace(&mut self, id: GroupId, members: Members, time_us: Option<f64>) -> Vec<GroupId> {
        let former = self.unlink(id);
        for input in &members.inputs {
            self.readers[input.index()].insert(id);
        }
        members.outputs.iter().for_each(|output| self.producers[output.index()] = Some(id));
        (self[id].members, self[id].time_us) = (members, time_us);
        former
    }

    pub fn remove(&mut self, id: GroupId) -> Vec<GroupId> {
        let former = self.unlink(id);
        self.groups[id.0] = None;
        former
    }

    /// Removes those of `candidates` that nothing needs any more, and then what only they needed.
    pub fn prune(&mut self, mut candidates: Vec<GroupId>) {
        while let Some(id) = candidates.pop() {
            if self.contains(id) && self[id].is_kernel && !self.is_result(id) && self.consumers(id).next().is_none() {
                candidates.extend(self.remove(id));
            }
        }
    }

    pub fn is_result(&self, id: GroupId) -> bool {
        self[id].members.outputs.contains(&self.computation.root())
    }

    fn unlink(&mut self, id: GroupId) -> Vec<GroupId> {
        let former = self.producers(id).collect();
        let members = std::mem::take(&mut self[id].members);
        for input in &members.inputs {
            self.readers[input.index()].remove(&id);
        }
        members.outputs.iter().for_each(|output| self.producers[output.index()] = None);
        former
    }
}

impl Index<GroupId> for Groups<'_> {
    type Output = Group;
    fn index(&self, id: GroupId) -> &Group {
        self.groups[id.0].as_ref().expect("a removed group is not looked at")
    }
}

impl IndexMut<GroupId> for Groups<'_> {
    fn index_mut(&mut self, id: GroupId) -> &mut Group {
        self.groups[id.0].as_mut().expect("a removed group is not looked at")
    }
}

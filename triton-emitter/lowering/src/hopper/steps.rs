//! The consumers' program: when they take a stage, start a dot, wait for it, and give the stage back.
//!
//! Dots start as soon as their operands are ready, and are waited for only when their sums are needed. The planner
//! follows which groups of them are in flight, since `wgmma` can only wait for all but the latest few.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Team;
use super::overlap::{CarriedDot, Overlap, dependents};
use super::rings::{Ring, Slot};
use super::rounds::Rounds;
use super::stores::{StagedStore, with_early_loads};
use super::team::is_pipelined;
use crate::tt::Value;
use crate::tt::ir::{Block, Op, OpKind, backward_slice};

/// One of a ring's stages that the consumers hold: 0 for the latest, or 1 for the one before.
pub(crate) type Age = usize;

/// One start of a dot.
#[derive(Clone)]
pub(crate) struct Issue {
    pub dot: usize,
    pub accumulator: Value,
    pub result: Value,
    /// Of the left and the right operand's stage.
    pub ages: [Age; 2],
}

pub(crate) enum Step<'f> {
    /// Operations that need nothing of Hopper's.
    Ordinary(Block),
    Stores(Vec<usize>),
    Rounds(Box<Rounds>),
    /// Waits until the next stage of a ring is full.
    Acquire(usize),
    Release(usize, Age),
    /// Packs a dot's left operand into words.
    Pack(usize),
    /// Starts dots as one group.
    Multiply(Vec<Issue>),
    /// Waits for all but `pending` groups. The `finished` dots' registers are free then, and `held` values are computed.
    Wait {
        pending: u32,
        finished: Vec<(usize, Option<Value>)>,
        held: Vec<Value>,
    },
    /// Waits again for the latest stage of a ring. Waiting is a loop, which the assembler moves no code across.
    Poll(usize),
    /// Two warpgroups take turns to start their dots, so that one has the tensor cores while the other does the rest.
    TakeTurn,
    PassTurn,
    Loop(Loop<'f>),
}

pub(crate) struct Loop<'f> {
    pub op: &'f Op,
    /// The first iteration, if it differs from the others.
    pub first: Option<Vec<Step<'f>>>,
    pub steady: Vec<Step<'f>>,
    /// What an iteration hands on. For a deferred dot that is its accumulator, and its packed operand goes along.
    pub yields: Vec<Value>,
    pub deferred: Vec<usize>,
    /// Turns what the last iteration hands on, as the body's arguments, into the loop's results.
    pub last: Vec<Step<'f>>,
}

/// A stage, by its ring and by how many that ring had given out with it.
type Lease = (usize, u32);

/// Dots in flight.
struct Group {
    /// Each with the value that has its sums, unless a later dot adds to them.
    dots: Vec<(usize, Option<Value>)>,
    stages: Vec<Lease>,
    /// The stages to give back when it ends.
    releases: Vec<Lease>,
}

/// One run of a block's operations.
#[derive(Default)]
struct Scope {
    /// For each of the block's rings, the operations that have yet to use it.
    users: FxHashMap<usize, usize>,
    leases: FxHashMap<usize, u32>,
}

pub(super) struct Planner<'a, 'f> {
    team: &'a Team<'f>,
    rings: &'a [Ring],
    slots: &'a [Slot],
    stores: &'a [StagedStore<'f>],
    stages: u32,
    acquired: Vec<u32>,
    in_flight: VecDeque<Group>,
    steps: Vec<Step<'f>>,
}

impl<'a, 'f> Planner<'a, 'f> {
    /// The steps for one tile of the grid.
    pub fn plan(
        team: &'a Team<'f>,
        (rings, slots): (&'a [Ring], &'a [Slot]),
        stores: &'a [StagedStore<'f>],
        stages: u32,
    ) -> Vec<Step<'f>> {
        let (acquired, in_flight, steps) = (vec![0; rings.len()], VecDeque::new(), Vec::new());
        let mut planner = Self { team, rings, slots, stores, stages, acquired, in_flight, steps };
        let ops = with_early_loads(team);
        let mut scope = planner.scope(&team.function.body);
        planner.run(&ops, &mut scope);
        planner.wait_until(0, Vec::new());
        if team.roles.teams > 1 {
            planner.take_turns_by_tile();
        }
        planner.steps
    }

    /// A team may take stages only in its turn. Otherwise it could wait laps ahead, where a parity would mislead it.
    fn take_turns_by_tile(&mut self) {
        let takes_stages = |step: &Step| matches!(step, Step::Acquire(_) | Step::Loop(_));
        let Some(last) = self.steps.iter().rposition(takes_stages) else { return };
        match &mut self.steps[last] {
            Step::Loop(inner) => {
                let after = inner.last.iter().rposition(takes_stages).map_or(0, |at| at + 1);
                inner.last.insert(after, Step::PassTurn);
            }
            _ => self.steps.insert(last + 1, Step::PassTurn),
        }
        self.steps.insert(self.steps.iter().position(takes_stages).unwrap_or(0), Step::TakeTurn);
    }

    fn rings_of(&self, op: &Op) -> Vec<usize> {
        let mut rings: Vec<usize> = self.team.used_tiles(op).into_iter().map(|tile| self.slots[tile].ring).collect();
        rings.sort_unstable();
        rings.dedup();
        rings
    }

    fn scope(&self, block: &Block) -> Scope {
        let own = block.ops.iter().filter(|op| op.is_tma_load()).map(|op| self.team.tile_of[&op.results[0]]);
        let mut users: FxHashMap<usize, usize> = own.map(|tile| (self.slots[tile].ring, 0)).collect();
        for ring in block.ops.iter().flat_map(|op| self.rings_of(op)) {
            users.entry(ring).and_modify(|count| *count += 1);
        }
        Scope { users, ..Scope::default() }
    }

    /// Takes a stage of each of the scope's rings that `op` needs.
    fn acquire(&mut self, op: &Op, scope: &mut Scope) {
        for ring in self.rings_of(op) {
            if scope.users.contains_key(&ring) && !scope.leases.contains_key(&ring) {
                self.acquired[ring] += 1;
                scope.leases.insert(ring, self.acquired[ring]);
                self.steps.push(Step::Acquire(ring));
            }
        }
    }

    /// Gives back the stages that `op` was the last to need, as soon as no dot reads them.
    fn finish(&mut self, op: &Op, scope: &mut Scope) {
        for ring in self.rings_of(op) {
            let Some(users) = scope.users.get_mut(&ring) else { continue };
            *users -= 1;
            let lease = (ring, scope.leases[&ring]);
            match self.in_flight.iter_mut().rfind(|group| group.stages.contains(&lease)) {
                _ if *users > 0 => {}
                Some(group) => group.releases.push(lease),
                None => self.release(lease),
            }
        }
    }

    fn release(&mut self, (ring, number): Lease) {
        self.steps.push(Step::Release(ring, (self.acquired[ring] - number) as Age));
    }

    fn wait_until(&mut self, pending: usize, held: Vec<Value>) {
        let done: Vec<Group> = self.in_flight.drain(..self.in_flight.len().saturating_sub(pending)).collect();
        if !done.is_empty() {
            let finished = done.iter().flat_map(|group| &group.dots).copied().collect();
            self.steps.push(Step::Wait { pending: pending as u32, finished, held });
            done.into_iter().flat_map(|group| group.releases).for_each(|lease| self.release(lease));
        }
    }

    /// Waits for those of `values` that dots are still writing.
    fn settle(&mut self, values: &[Value]) {
        let writes = |group: &Group| group.dots.iter().any(|dot| dot.1.is_some_and(|sums| values.contains(&sums)));
        if let Some(at) = self.in_flight.iter().rposition(writes) {
            self.wait_until(self.in_flight.len() - at - 1, Vec::new());
        }
    }

    /// Starts dots, each as `(dot, accumulator, result)`, on the stages of `scope`.
    fn multiply(&mut self, dots: &[(usize, Value, Value)], scope: &mut Scope) {
        let team = self.team;
        let is_promoted = dots.iter().any(|&(dot, ..)| team.dots[dot].is_promoted());
        dots.iter().for_each(|&(dot, ..)| self.acquire(team.dots[dot].op, scope));
        if is_promoted {
            self.wait_until(0, Vec::new());
        }
        self.in_flight.push_back(Group { dots: Vec::new(), stages: Vec::new(), releases: Vec::new() });
        let mut issues = Vec::new();
        for &(number, accumulator, result) in dots {
            let dot = &team.dots[number];
            let lease = |tile: usize| {
                let ring = self.slots[tile].ring;
                (ring, scope.leases.get(&ring).copied().unwrap_or(self.acquired[ring]))
            };
            let leases = [dot.left.unwrap_or(dot.right), dot.right].map(|operand| lease(operand.tile));
            let ages = leases.map(|(ring, number)| (self.acquired[ring] - number) as Age);
            issues.push(Issue { dot: number, accumulator, result, ages });
            let earlier = self.in_flight.iter_mut().flat_map(|group| &mut group.dots);
            earlier.filter(|earlier| earlier.1 == Some(accumulator)).for_each(|earlier| earlier.1 = None);
            let group = self.in_flight.back_mut().expect("it was just added");
            group.dots.push((number, Some(result)));
            group.stages.extend(leases);
        }
        self.steps.push(Step::Multiply(issues));
        if is_promoted {
            self.in_flight.clear();
        }
        dots.iter().for_each(|&(dot, ..)| self.finish(team.dots[dot].op, scope));
    }

    /// Starts the dot `op`, and with it the `others` if they only add to carried sums.
    fn start(&mut self, ops: &[&'f Op], scope: &mut Scope) {
        let team = self.team;
        let dots: Vec<_> = ops.iter().filter_map(|op| Some((team.dot(op)?, op.operands[2], op.results[0]))).collect();
        for &(dot, accumulator, _) in &dots {
            let in_registers = team.dots[dot].left.is_none();
            let looked_at = (team.analysis.uses(accumulator) > 1).then_some(accumulator);
            self.settle(&Vec::from_iter(
                in_registers.then_some(team.dots[dot].op.operands[0]).into_iter().chain(looked_at),
            ));
            self.steps.extend(in_registers.then_some(Step::Pack(dot)));
        }
        self.multiply(&dots, scope);
    }

    /// Whether `op` is a dot that needs none of the values that are `missing`.
    fn is_ready(&self, op: &Op, missing: &FxHashSet<Value>) -> bool {
        self.team.dot(op).is_some_and(|dot| {
            let has_left = self.team.dots[dot].left.is_some() || !missing.contains(&op.operands[0]);
            has_left && !missing.contains(&op.operands[2])
        })
    }

    fn run(&mut self, ops: &[&'f Op], scope: &mut Scope) {
        let team = self.team;
        let mut left: VecDeque<&Op> = ops.iter().copied().filter(|op| !team.is_silent(op)).collect();
        let mut missing: FxHashSet<Value> = left.iter().flat_map(|op| &op.results).copied().collect();
        while !left.is_empty() {
            // A dot overtakes the arithmetic before it, but no loop: its sums would only take up registers.
            let mut near = left.iter().take_while(|op| op.is_dot() || !is_pipelined(op));
            let is_first_dot = self.in_flight.is_empty() && scope.leases.is_empty();
            let next = near.position(|op| self.is_ready(op, &missing)).filter(|_| !is_first_dot).unwrap_or(0);
            let op = left.remove(next).expect("it was just found");
            match op.kind {
                OpKind::Dot(_) => self.start(&[op], scope),
                _ => self.other(op, scope),
            }
            for result in &op.results {
                missing.remove(result);
            }
        }
    }

    /// Plans an operation that is no dot.
    fn other(&mut self, op: &'f Op, scope: &mut Scope) {
        self.settle(&op.inputs().collect::<Vec<_>>());
        self.acquire(op, scope);
        match (self.stores.iter().position(|store| store.op.id == op.id), self.steps.last_mut()) {
            (Some(store), _) => {
                // Nothing waits for a store, so an earlier one can stay behind until now.
                let last = self.steps.iter().rposition(|step| !matches!(step, Step::Ordinary(_)));
                let earlier = match last.map(|at| (at, &self.steps[at])) {
                    Some((at, Step::Stores(stores))) => (stores.clone(), self.steps.remove(at)).0,
                    _ => Vec::new(),
                };
                self.steps.push(Step::Stores([earlier, vec![store]].concat()));
            }
            _ if is_pipelined(op) => {
                self.wait_until(0, Vec::new());
                let planned = self.repeat(op);
                self.steps.push(Step::Loop(planned));
            }
            (_, Some(Step::Ordinary(block))) => block.ops.push(op.clone()),
            _ => self.steps.push(Step::Ordinary(Block { ops: vec![op.clone()], ..Block::default() })),
        }
        self.finish(op, scope);
    }

    /// The steps that `plan` adds.
    fn recorded(&mut self, plan: impl FnOnce(&mut Self)) -> Vec<Step<'f>> {
        let outside = std::mem::take(&mut self.steps);
        plan(self);
        std::mem::replace(&mut self.steps, outside)
    }

    fn repeat(&mut self, op: &'f Op) -> Loop<'f> {
        let body = &op.regions[0];
        let mut planned = Loop {
            op,
            first: None,
            steady: Vec::new(),
            yields: body.yields.to_vec(),
            deferred: Vec::new(),
            last: Vec::new(),
        };
        match Overlap::of(self.team, op, self.stages) {
            Overlap::None => {
                planned.steady = self.recorded(|planner| {
                    let mut scope = planner.scope(body);
                    let ops = planner.dots_first(body, &[]);
                    planner.run(&ops, &mut scope);
                    planner.wait_until(0, Vec::new());
                });
            }
            Overlap::InFlight => {
                planned.first = Some(self.recorded(|planner| planner.in_flight_iteration(body)));
                planned.steady = self.recorded(|planner| planner.in_flight_iteration(body));
                planned.last = self.recorded(|planner| planner.wait_until(0, Vec::new()));
            }
            Overlap::Deferred(deferred) => {
                let mut before = None;
                planned.first =
                    Some(self.recorded(|planner| planner.deferring_iteration(body, &deferred, &mut before)));
                planned.steady = self.recorded(|planner| planner.deferring_iteration(body, &deferred, &mut before));
                planned.last = self.recorded(|planner| {
                    planner.start_deferred(body, &deferred, &mut before.take().unwrap_or_default());
                    planner.wait_until(0, Vec::new());
                });
                for &CarriedDot { dot, slot } in &deferred {
                    planned.yields[slot] = self.team.dots[dot].op.operands[2];
                    planned.deferred.push(dot);
                }
            }
        }
        planned
    }

    /// The body without the `deferred` dots: those dots that can start at once, the loads that they hide, and the rest.
    fn dots_first(&self, body: &'f Block, deferred: &[CarriedDot]) -> Vec<&'f Op> {
        let team = self.team;
        let is_own = |op: &&Op| !team.is_silent(op) && deferred.iter().all(|late| team.dots[late.dot].op.id != op.id);
        let ops: Vec<&Op> = body.ops.iter().filter(is_own).collect();
        let missing: FxHashSet<Value> = ops.iter().flat_map(|op| &op.results).copied().collect();
        let near = ops.iter().copied().take_while(|op| op.is_dot() || !is_pipelined(op));
        let (mut order, rest): (Vec<&Op>, Vec<&Op>) = near.partition(|op| self.is_ready(op, &missing));

        let multiplied = dependents(body, ops.iter().filter(|op| op.is_dot()).map(|op| op.results[0]));
        let is_early = |op: &&&Op| {
            op.kind.is_load() && team.analysis.is_read_only(op.operands[0]) && !multiplied.contains(&op.results[0])
        };
        let mut loaded = rest.iter().filter(is_early).map(|op| op.results[0]).collect();
        order.extend(backward_slice(rest.into_iter(), &mut loaded));
        let others: Vec<&Op> = ops.into_iter().filter(|op| order.iter().all(|own| own.id != op.id)).collect();
        [order, others].concat()
    }

    fn in_flight_iteration(&mut self, body: &'f Block) {
        let mut scope = self.scope(body);
        let (dots, others): (Vec<&Op>, Vec<&Op>) = body.ops.iter().partition(|op| op.is_dot());
        self.run(&others, &mut scope);
        self.start(&dots, &mut scope);
        self.wait_until(1, Vec::new());
        for sums in self.in_flight.iter_mut().flat_map(|group| &mut group.dots).filter_map(|dot| dot.1.as_mut()) {
            let slot = body.yields.iter().position(|next| next == sums).expect("the sums are carried");
            *sums = body.arguments[slot + 1];
        }
    }

    fn start_deferred(&mut self, body: &Block, deferred: &[CarriedDot], scope: &mut Scope) {
        let carried = |late: &CarriedDot| (late.dot, body.arguments[late.slot + 1], body.arguments[late.slot + 1]);
        self.multiply(&deferred.iter().map(carried).collect::<Vec<_>>(), scope);
    }

    /// `before` is the scope of the iteration before, if there is one, and becomes this one's.
    fn deferring_iteration(&mut self, body: &'f Block, deferred: &[CarriedDot], before: &mut Option<Scope>) {
        let (team, mut scope) = (self.team, self.scope(body));
        let ops = self.dots_first(body, deferred);
        let missing: FxHashSet<Value> = ops.iter().flat_map(|op| &op.results).copied().collect();
        let (leading, ops) = ops.split_at(ops.iter().take_while(|op| self.is_ready(op, &missing)).count());
        let takes_turns = before.is_some() && team.groups > 1 && !leading.is_empty();

        if let Some(before) = before {
            deferred.iter().for_each(|late| self.acquire(team.dots[late.dot].op, before));
        }
        leading.iter().for_each(|op| self.acquire(op, &mut scope));
        self.steps.extend(takes_turns.then_some(Step::TakeTurn));
        leading.iter().for_each(|&op| self.start(&[op], &mut scope));
        if let Some(before) = before {
            self.start_deferred(body, deferred, before);
        }
        self.steps.extend(takes_turns.then_some(Step::PassTurn));

        let summed = dependents(body, deferred.iter().map(|late| body.arguments[late.slot + 1]));
        let (rescaling, scoring): (Vec<&Op>, Vec<&Op>) =
            ops.iter().partition(|op| op.inputs().any(|value| summed.contains(&value)));
        self.run(&scoring, &mut scope);
        if before.is_some() {
            let ring = self.slots[team.dots[deferred[0].dot].right.tile].ring;
            // A stage that was given back may be full again, and then the wait would never end.
            let is_held = self.in_flight.iter().any(|group| group.releases.contains(&(ring, self.acquired[ring])));
            self.steps.extend((is_held && self.rings[ring].fills != Some(1)).then_some(Step::Poll(ring)));
        }
        self.wait_until(
            0,
            body.yields.iter().copied().filter(|next| missing.contains(next) && !summed.contains(next)).collect(),
        );
        self.run(&rescaling, &mut scope);
        self.steps.extend(deferred.iter().map(|late| Step::Pack(late.dot)));
        *before = Some(scope);
    }
}

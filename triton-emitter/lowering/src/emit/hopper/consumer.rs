//! The warpgroups that multiply and do the ordinary work, step by step as the pipeline has planned it.

use hlofuse_stream_executor::mma::WARPGROUP_WARPS;
use rustc_hash::FxHashMap;

use super::ring::Cursor;
use super::{ArrivedTile, Emitter, Registers, Roles, repeat};
use crate::code::Val;
use crate::emit::exchange::Scope;
use crate::hopper::{Loop, Step, WARP_THREADS};
use crate::tt::BinaryOp::{AddI, DivUI, MulI, RemUI, SubI, XorI};
use crate::tt::IntPredicate::{Eq, Ne};
use crate::tt::Value;

/// Named barriers: one for each warpgroup, and one for a team of two.
const FIRST_GROUP_BARRIER: i64 = 1;
const PAIR_BARRIER: u32 = 3;

/// Who a consumer thread is.
pub(super) struct Member<'c> {
    /// Its warpgroup's number in the block, and in its team.
    pub group: Val<'c>,
    pub group_in_team: Val<'c>,
    pub group_barrier: Val<'c>,
    pub lane: Val<'c>,
}

/// Where a consumer is in a ring.
#[derive(Clone, Copy)]
pub(super) struct Progress<'c> {
    next: Cursor<'c>,
    /// The stages that it took last, by their age, and the lap of the latest.
    pub taken: [Val<'c>; 2],
    latest_lap: Val<'c>,
}

/// A consumer at work on one tile of the grid.
pub(super) struct Consumer<'r, 'a, 'c> {
    pub roles: &'r Roles<'a, 'c>,
    pub member: &'r Member<'c>,
    pub emitter: Emitter<'a, 'c>,
    pub rings: Vec<Progress<'c>>,
    /// The parity of its next turn.
    turn: Val<'c>,
    /// By dot, the words of a left operand in registers.
    pub words: FxHashMap<usize, Registers<'c>>,
    /// How many pieces it has staged since it last waited for all.
    pub pieces: u32,
}

impl<'a, 'c> Roles<'a, 'c> {
    /// Returns the bytes of scratch that the ordinary code needs.
    pub(super) fn consume(&self) -> u32 {
        let (code, pipeline, team) = (self.code, self.pipeline, self.pipeline.team);
        let part = |value, size: u32, count: u32| match count {
            1 => self.int(0),
            _ => code.with(RemUI, code.with(DivUI, value, size.into()), count.into()),
        };
        let group = part(self.warp, WARPGROUP_WARPS, pipeline.groups());
        let member = Member {
            group,
            group_in_team: part(group, 1, team.groups),
            group_barrier: code.with(AddI, group, FIRST_GROUP_BARRIER),
            lane: part(self.entry.thread_id, 1, WARP_THREADS),
        };
        let own_team = part(group, 1, team.roles.teams);
        let scope = Scope {
            target: self.hopper,
            barrier: if team.groups == 1 { member.group_barrier } else { self.int(PAIR_BARRIER) },
            threads: team.threads(),
            start: code.with(
                AddI,
                code.with(MulI, own_team, pipeline.scratch_bytes.into()),
                pipeline.scratch_start().into(),
            ),
        };

        // The stages that the other team takes between two tiles of this one.
        let skipped = |ring: usize| (team.roles.teams - 1) * pipeline.rings[ring].fills.unwrap_or(0);
        let mut initial = vec![code.with(XorI, group, 1)];
        for ring in 0..pipeline.rings.len() {
            let (first, second) = (self.first_stage(), self.advanced(ring, self.first_stage(), skipped(ring)));
            let pairs = [(first.stage, second.stage), (first.lap, second.lap)];
            initial.extend(pairs.map(|(first, second)| code.select(code.compare_with(Eq, own_team, 0), first, second)));
        }
        let first_tile = code.add(self.entry.block_id, code.with(MulI, own_team, pipeline.grid.into()));
        let tiles = (first_tile, team.roles.teams * pipeline.grid);

        let mut scratch_bytes = 0;
        self.for_each_tile(tiles, part(self.entry.thread_id, 1, team.threads()), &initial, |mut emitter, carried| {
            emitter.scope = Some(scope);
            let progress = |at: &[Val<'c>]| Progress {
                next: Cursor { stage: at[0], lap: at[1] },
                taken: [self.int(0); 2],
                latest_lap: self.int(0),
            };
            let (rings, words) = (carried[1..].chunks(2).map(progress).collect(), FxHashMap::default());
            let mut consumer =
                Consumer { roles: self, member: &member, emitter, rings, turn: carried[0], words, pieces: 0 };
            consumer.run(&pipeline.steps);
            consumer.free_scratch();
            scratch_bytes = consumer.emitter.shared.size();
            let next = consumer.rings.iter().enumerate().map(|(ring, at)| self.advanced(ring, at.next, skipped(ring)));
            [consumer.turn].into_iter().chain(next.flat_map(|at| [at.stage, at.lap])).collect()
        });
        // Shared memory must outlive the last stores.
        if !pipeline.stores.is_empty() {
            self.hopper.wait_for_stores(code, 0);
        }
        scratch_bytes
    }
}

impl<'c> Consumer<'_, '_, 'c> {
    fn run(&mut self, steps: &[Step<'_>]) {
        let (roles @ Roles { code, hopper, .. }, member) = (self.roles, self.member);
        for step in steps {
            match step {
                Step::Ordinary(block) => self.emitter.block(block),
                Step::Stores(stores) => self.store(stores),
                Step::Rounds(rounds) => self.rounds(rounds),
                Step::Acquire(ring) => self.acquire(*ring),
                Step::Release(ring, age) => roles.release(*ring, self.rings[*ring].taken[*age], member.lane),
                Step::Pack(dot) => self.pack(*dot),
                Step::Multiply(issues) => self.multiply(issues),
                Step::Wait { pending, finished, held } => self.wait(*pending, finished, held),
                Step::Poll(ring) => {
                    let Progress { taken, latest_lap, .. } = self.rings[*ring];
                    roles.wait_until_full(*ring, Cursor { stage: taken[0], lap: latest_lap });
                }
                Step::TakeTurn => {
                    hopper.wait(code, roles.turn(member.group), self.turn);
                    self.turn = code.with(XorI, self.turn, 1);
                }
                Step::PassTurn => {
                    let other = roles.turn(code.with(XorI, member.group, 1));
                    hopper.arrive(code, other, None, code.compare_with(Eq, member.lane, 0));
                }
                Step::Loop(planned) => self.repeat(planned),
            }
        }
    }

    fn acquire(&mut self, ring: usize) {
        let (roles @ Roles { code, pipeline, .. }, Progress { next, taken, .. }) = (self.roles, self.rings[ring]);
        roles.wait_until_full(ring, next);
        self.rings[ring] =
            Progress { next: roles.advanced(ring, next, 1), taken: [next.stage, taken[0]], latest_lap: next.lap };
        if pipeline.rings[ring].is_read {
            let stage = code.with(MulI, next.stage, pipeline.rings[ring].stage_bytes.into());
            for (&value, &tile) in pipeline.team.tile_of.iter().filter(|(_, tile)| pipeline.slots[**tile].ring == ring)
            {
                let (tensor, slot) = (&pipeline.team.tiles[tile].tensor, &pipeline.slots[tile]);
                self.emitter.arrived_tiles.insert(value, ArrivedTile { tensor, slot, stage });
            }
        }
    }

    /// Lets the next run of the ordinary code write its scratch.
    fn free_scratch(&mut self) {
        if self.emitter.shared.size() > 0 {
            self.emitter.barrier();
        }
    }

    /// All that changes as the steps run, apart from the kernel's own values.
    fn state(&self, deferred: &[usize]) -> Registers<'c> {
        let rings =
            self.rings.iter().flat_map(|at| [at.next.stage, at.next.lap, at.taken[0], at.taken[1], at.latest_lap]);
        rings.chain([self.turn]).chain(deferred.iter().flat_map(|dot| &self.words[dot]).copied()).collect()
    }

    /// The inverse of [`state`](Self::state). Returns the rest of `values`.
    fn restore<'v>(&mut self, deferred: &[usize], values: &'v [Val<'c>]) -> &'v [Val<'c>] {
        let mut values = values.iter();
        let mut take = || *values.next().expect("the state is whole");
        for at in &mut self.rings {
            *at = Progress { next: Cursor { stage: take(), lap: take() }, taken: [take(), take()], latest_lap: take() };
        }
        self.turn = take();
        for dot in deferred {
            self.words.entry(*dot).and_modify(|words| words.fill_with(&mut take));
        }
        values.as_slice()
    }

    /// The registers of `values`, in the layouts of the loop's results.
    fn gather(&mut self, planned: &Loop<'_>, values: &[Value]) -> Registers<'c> {
        let layouts = planned.op.results.iter().map(|&result| self.emitter.plan.home(result));
        values.iter().zip(layouts).flat_map(|(&value, layout)| self.emitter.get(value, layout)).collect()
    }

    /// Runs `steps` with the body's arguments in `carried`, and returns the registers of `yields`.
    fn run_body(
        &mut self,
        planned: &Loop<'_>,
        steps: &[Step<'_>],
        carried: &[Val<'c>],
        yields: &[Value],
    ) -> Registers<'c> {
        let outside = self.emitter.values.clone();
        self.emitter.scatter(&planned.op.regions[0].arguments[1..], carried);
        self.pieces = 0;
        self.run(steps);
        let next = self.gather(planned, yields);
        self.emitter.values = outside;
        next
    }

    /// `at` is the counter, the iterations left, and the carried values. Returns the next, and whether to go on.
    fn iterate(&mut self, planned: &Loop<'_>, steps: &[Step<'_>], at: &[Val<'c>]) -> (Registers<'c>, Val<'c>) {
        let code = self.roles.code;
        let (counter, left) = (self.emitter.count(planned.op, at[0]), code.with(SubI, at[1], 1));
        let next = self.run_body(planned, steps, &at[2..], &planned.yields);
        self.free_scratch();
        ([self.state(&planned.deferred), vec![counter, left], next].concat(), code.compare_with(Ne, left, 0))
    }

    fn repeat(&mut self, planned: &Loop<'_>) {
        let (code, op, deferred) = (self.roles.code, planned.op, &planned.deferred[..]);
        let (lower, trips) = (self.emitter.scalar(op.operands[0]), self.emitter.trips(op));
        let initial = self.gather(planned, &op.operands[3..]);
        self.free_scratch();
        let skipped = [self.state(&[]), initial.clone()].concat();
        let results = code.when(code.compare_with(Ne, trips, 0), &skipped, || {
            let start = [vec![lower, trips], initial].concat();
            let (state, again) = match &planned.first {
                Some(first) => self.iterate(planned, first, &start),
                None => ([self.state(deferred), start].concat(), code.boolean(true)),
            };
            let state = code.when(again, &state, || {
                repeat(code, &state, |state| {
                    let at = self.restore(deferred, state);
                    self.iterate(planned, &planned.steady, at)
                })
            });
            let at = self.restore(deferred, &state);
            let results = self.run_body(planned, &planned.last, &at[2..], &op.regions[0].arguments[1..]);
            [self.state(&[]), results].concat()
        });
        let results = self.restore(&[], &results);
        self.emitter.scatter(&op.results, results);
        self.pieces = 0;
    }
}

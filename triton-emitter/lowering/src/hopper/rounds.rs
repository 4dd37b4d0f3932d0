//! A long epilogue as a loop over the pieces of its tile.
//!
//! Written out for each register, one with several results or with tiles to load gets interleaved by the assembler until
//! it spills. Registers cannot be indexed, so each round starts with a branch that picks those of its piece.

use rustc_hash::FxHashSet;

use super::team::is_pipelined;
use super::{StagedStore, Step, Team};
use crate::layout::Layout;
use crate::tt::ir::{Block, Op, OpKind, backward_slice};
use crate::tt::{CastOp, Value};

/// From this many instructions on, picking the registers is a small part of the work.
const LONG_EPILOGUE: f64 = 1400.0;

pub(crate) struct Rounds {
    /// What runs once, before the rounds.
    pub before: Block,
    /// The sums that it rounds to 16 bits. All stay in registers until the last round, so they wait in pairs.
    pub narrowed: Vec<Value>,
    /// What gives the `inputs`. Each round's branch has a copy, of which it needs only its own piece.
    pub picking: Block,
    pub inputs: Vec<Value>,
    /// Elementwise operations that lead only to the stores.
    pub body: Block,
    pub stores: Vec<usize>,
    pub layout: Layout,
    /// The first row and column of each round, and its width.
    pub corners: Vec<[u32; 2]>,
    pub columns: u32,
}

/// Replaces the last stores of `steps` and the arithmetic before them by rounds, if that is long.
pub(super) fn roll_epilogue(team: &Team<'_>, stores: &[StagedStore<'_>], steps: &mut Vec<Step<'_>>) {
    let Some((Step::Stores(numbers), earlier)) = steps.split_last() else { return };
    let blocks =
        earlier.iter().rev().map_while(|step| if let Step::Ordinary(block) = step { Some(block) } else { None });
    let blocks = Vec::from_iter(blocks);
    let ops = Vec::from_iter(blocks.iter().rev().flat_map(|block| &block.ops));
    if let Some(rounds) = Rounds::of(team, &ops, stores, numbers) {
        steps.truncate(earlier.len() - blocks.len());
        steps.push(Step::Rounds(Box::new(rounds)));
    }
}

/// Whether `op` is all that uses some sums, and rounds them to 16 bits.
fn narrows_sums(team: &Team<'_>, op: &Op) -> bool {
    let reshaped =
        |value: &Value| team.definitions.get(value).filter(|it| it.kind == OpKind::Reshape).map(|it| it.operands[0]);
    let sources = || std::iter::successors(Some(op.operands[0]), reshaped);
    op.kind == OpKind::Cast(CastOp::TruncF)
        && team.function.ty(op.results[0]).element().bits() == 16
        && sources().all(|value| team.analysis.uses(value) == 1)
        && sources().last().and_then(|sums| team.definitions.get(&sums)).is_some_and(|it| is_pipelined(it))
}

impl Rounds {
    fn of(team: &Team<'_>, ops: &[&Op], all: &[StagedStore<'_>], numbers: &[usize]) -> Option<Self> {
        let stores = Vec::from_iter(numbers.iter().map(|&number| &all[number]));
        let widest = stores.iter().max_by_key(|store| store.columns)?;
        let (layout, columns, corners) = (widest.layout, widest.columns, widest.pieces.clone());
        let covers_the_same = |store: &&StagedStore| {
            store.layout == layout && store.pieces.len() == corners.len() * (columns / store.columns) as usize
        };
        if corners.len() < 2 || !stores.iter().all(covers_the_same) {
            return None;
        }

        let addresses = stores.iter().flat_map(|store| store.op.inputs().filter(|&it| it != store.op.accessed()));
        let mut needed_once: FxHashSet<Value> = addresses.collect();
        let narrowed = Vec::from_iter(ops.iter().filter(|op| narrows_sums(team, op)).map(|op| op.results[0]));
        needed_once.extend(&narrowed);
        let (mut needed_whole, mut body, mut rest) = (needed_once.clone(), Vec::new(), Vec::new());
        for &op in ops.iter().rev() {
            let is_in_place = op.kind.is_elementwise() || op.kind == OpKind::Reshape;
            if is_in_place && team.plan.layouts(op.results[0]) == [layout] && !needed_whole.contains(&op.results[0]) {
                body.insert(0, op);
            } else {
                needed_whole.extend(op.inputs());
                rest.insert(0, op);
            }
        }
        let instructions: f64 = body.iter().map(|op| op.kind.instructions()).sum();
        let loads_a_tile =
            |op: &&Op| op.kind.is_load() && team.function.index_bits(op.results[0]) == layout.index_bits();
        let is_crowded = stores.len() > 1 || rest.iter().any(loads_a_tile);
        if !is_crowded || instructions * (layout.register_count() as f64) < LONG_EPILOGUE {
            return None;
        }

        let may_repeat =
            |op: &Op| op.kind.is_pure() || (op.kind.is_load() && team.analysis.is_read_only(op.operands[0]));
        needed_once.extend(rest.iter().filter(|op| !may_repeat(op)).flat_map(|op| op.inputs()));
        let once = backward_slice(rest.iter().copied(), &mut needed_once);
        let (before, picking) = rest.iter().partition(|op| !may_repeat(op) || once.iter().any(|it| it.id == op.id));

        let mut known: FxHashSet<Value> = body.iter().map(|op| op.results[0]).collect();
        let used = body.iter().flat_map(|op| op.inputs()).chain(stores.iter().map(|store| store.op.accessed()));
        let inputs = used.filter(|&value| known.insert(value)).collect();
        let [before, picking, body] = [before, picking, body]
            .map(|ops: Vec<&Op>| Block { ops: ops.into_iter().cloned().collect(), ..Block::default() });
        Some(Self { before, narrowed, picking, inputs, body, stores: numbers.to_vec(), layout, corners, columns })
    }
}

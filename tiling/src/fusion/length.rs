//! Limits on the code that fusion puts into a kernel where it is repeated most.
//!
//! Random numbers are the usual case. Deriving a key is a hundred scalar operations with constants of their own, so a
//! kernel that held them would be like no other. Drawing is as many again, for each of the hundred or so elements that a
//! thread of a matrix product holds.

use rustc_hash::FxHashSet;

use super::Boundary;
use crate::TiledComputation;
use crate::graph::{Node, TileGraph};

/// A part with fewer positions has few threads to repeat its scalar arithmetic.
const MANY_POSITIONS: i64 = 1 << 14;
/// The most scalar operations that each of many threads repeats.
const MAX_SCALAR_OPERATIONS: usize = 40;
/// The most operations on tiles around a matrix product.
const MAX_OPERATIONS_BESIDE_PRODUCT: usize = 80;
/// A block goes through unrelated reductions one after another, and each has an axis to search. The norms of an optimiser's
/// tensors are better off side by side, as parts of a kernel.
const MAX_UNRELATED_REDUCTIONS: usize = 2;
/// Every block takes a reduction to a scalar for itself. Up to this length, that is one wait for memory.
const MAX_REPEATED_TERMS: i64 = 1 << 13;

/// Why the kernel's code would be too long, if it would.
pub(super) fn excess(tiled: &TiledComputation) -> Option<Boundary> {
    tiled.parts().iter().find_map(|part| {
        if unrelated_reductions(part) > MAX_UNRELATED_REDUCTIONS {
            return Some(Boundary::TooLarge);
        }
        if part.indexer().volume(part.indexer().all_axes()) < MANY_POSITIONS {
            return None;
        }
        let (scalar, on_tiles) = operations(part);
        if scalar > MAX_SCALAR_OPERATIONS || repeated_terms(part) > MAX_REPEATED_TERMS {
            return Some(Boundary::ScalarWork);
        }
        (on_tiles > MAX_OPERATIONS_BESIDE_PRODUCT && !part.dots().is_empty()).then_some(Boundary::TooLarge)
    })
}

/// Along how many different sets of axes the part reduces to a scalar.
fn unrelated_reductions(part: &TileGraph) -> usize {
    let to_scalars = part.ids().filter(|&id| part.axes(id).is_empty()).map(|id| part.node(id).reduced_axes());
    FxHashSet::from_iter(to_scalars.filter(|axes| !axes.is_empty())).len()
}

/// The length of the longest reduction to a scalar, if the part has many blocks.
fn repeated_terms(part: &TileGraph) -> i64 {
    let (indexer, to_scalars) = (part.indexer(), part.ids().filter(|&id| part.axes(id).is_empty()));
    let longest = to_scalars.map(|id| indexer.volume(part.node(id).reduced_axes())).max().unwrap_or(0);
    if indexer.volume(indexer.all_axes() - part.local_axes()) < MANY_POSITIONS { 0 } else { longest }
}

/// The arithmetic on scalars, and that on tiles.
fn operations(part: &TileGraph) -> (usize, usize) {
    let all =
        || part.ids().filter(|&id| matches!(part.node(id), Node::Map { op, .. } if *op != hlofuse_hlo_ir::Op::Convert));
    let scalar = all().filter(|&id| part.axes(id).is_empty()).count();
    (scalar, all().count() - scalar)
}

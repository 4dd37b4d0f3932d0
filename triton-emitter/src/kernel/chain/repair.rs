//! Decides which tiles the repair kernel computes again.
//!
//! Where tiles are skipped, a tile relies on others of its batch to have seen the values, so one unsound row condemns
//! the batch. What the online kernel never read is looked through here.

use hlofuse_lowering::tt::BinaryOp::{AddI, AndI, DivUI, MaxSI, MaximumF, MinSI, MulI, OrI, RemUI, SubI};
use hlofuse_lowering::tt::FloatPredicate::Ugt;
use hlofuse_lowering::tt::IntPredicate::{Eq, Ne, Sgt, Slt};
use hlofuse_lowering::tt::{FastMath, ScalarType, UnaryOp, Value};
use hlofuse_tiling::graph::{Chain, NodeId, Skipping};
use hlofuse_tiling::indexing::{AxisId, AxisSet};
use hlofuse_tiling::{Coverage, DotNest};

use super::plain::WARPS;
use super::{Plain, Status};
use crate::kernel::Part;
use crate::{Error, Role};

/// The statuses that a block reads at once.
const STATUS_TILE: i64 = 16 * 32 * WARPS as i64;

/// A part of a node, of which no element may be larger than `bound`.
struct Scan {
    node: NodeId,
    bound: f64,
    /// The rows or the keys.
    axis: AxisId,
    /// The first position along that axis, and the one after the last.
    range: [Value; 2],
    /// The first and last of some positions that may be left out.
    known: Option<[Value; 2]>,
}

impl<'a> Part<'a> {
    /// Records the kernel that takes several passes. In the role [`Role::Whole`] it computes every tile.
    pub(super) fn repair(&mut self, nest: &'a DotNest<'a>, passes: &'a Plain) -> Result<(), Error> {
        let (chain, block) = (self.fusion.repaired_chain().expect("only a chain takes plain passes"), self.frame.tile);
        self.enter(nest);
        let of_batch = self.tile.count(self.graph, chain.rows);
        let of_block = (passes.tiles - 1) / i64::from(passes.blocks) + 1;
        let first = self.with_constant(MulI, block, of_block);
        let end = self.with_constant(AddI, first, of_block);
        let end = self.with_constant(MinSI, end, passes.tiles);
        let mut has_work = self.builder.cmpi(Slt, first, end);
        if passes.role == Role::Repair && chain.mask.factor_bound.is_none() && chain.mask.vanishing.is_empty() {
            let worst = self.worst_status(chain, [first, end]);
            let is_doubted = self.compare(Ne, worst, Status::Sound as i64);
            has_work = self.builder.binary(AndI, has_work, is_doubted);
        }
        self.builder.begin_if(has_work);

        let [zero, one] = [0, 1].map(|value| self.builder.int(ScalarType::I32, value));
        let rounded_up = self.with_constant(AddI, end, of_batch - 1);
        let batches = [first, rounded_up].map(|tile| self.with_constant(DivUI, tile, of_batch));
        let (batch, _) = self.builder.begin_for(batches[0], batches[1], one, &[]);
        let origin = self.with_constant(MulI, batch, of_batch);
        let next = self.with_constant(AddI, origin, of_batch);
        let tiles = [self.builder.binary(MaxSI, first, origin), self.builder.binary(MinSI, end, next)];
        self.start_in_batch(chain, batch, zero);
        let is_due = match passes.role {
            Role::Repair => self.is_unsound(chain, passes, tiles, origin)?,
            _ => self.builder.int(ScalarType::I1, 1),
        };
        self.builder.begin_if(is_due);
        let (tile, _) = self.builder.begin_for(tiles[0], tiles[1], one, &[]);
        let row = self.with_constant(RemUI, tile, of_batch);
        self.start_in_batch(chain, batch, row);
        self.steps(&nest.steps)?;
        self.builder.end_for(&[]);
        self.builder.end_if(&[]);

        self.builder.end_for(&[]);
        self.builder.end_if(&[]);
        Ok(())
    }

    /// Whether the online kernel may have been wrong in a range of tiles of the current batch, whose first is `origin`.
    fn is_unsound(
        &mut self,
        chain: &Chain,
        passes: &'a Plain,
        tiles: [Value; 2],
        origin: Value,
    ) -> Result<Value, Error> {
        let (rows, keys, dots) = (chain.rows, chain.keys, &self.nest().dots);
        let worst = self.worst_status(chain, tiles);
        let mut is_unsound = self.compare(Eq, worst, Status::Unsound as i64);
        if chain.mask.skipping == Skipping::Never {
            return Ok(is_unsound);
        }
        let indexer = self.graph.indexer();
        let own_rows = tiles.map(|tile| {
            let within = self.builder.binary(SubI, tile, origin);
            let row = self.with_constant(MulI, within, self.tile.size(rows));
            self.with_constant(MinSI, row, indexer.extent(rows))
        });
        let [zero, all] = [0, indexer.extent(keys)].map(|key| self.builder.int(ScalarType::I32, key));

        // The last tile of rows has visited the most keys, under a causal mask.
        self.tile = &self.fusion.schedule().tiles[0];
        let last_tile = (self.tile.count(self.graph, rows) - 1) * self.tile.size(rows);
        let last_tile = self.builder.int(ScalarType::I32, last_tile);
        let known = Some(self.visited_from(chain, last_tile)?);
        self.computed.fill(None);

        self.tile = &passes.scan_tile;
        let has_unseen = self.compare(Eq, worst, Status::FactorsUnseen as i64);
        let range = [zero, self.builder.select(has_unseen, all, zero)];
        let over_keys = dots.iter().filter(|own| own.dot.contracted.contains(keys));
        let finite = |node| Scan { node, bound: f32::MAX.into(), axis: keys, range, known };
        let mut scans: Vec<Scan> = over_keys.map(|own| finite(own.dot.factors[1])).collect();
        let bounded = chain.mask.factor_bound.into_iter().flat_map(|(product, bound)| {
            self.nest().dot(product).expect("the product is of the chain").dot.factors.map(|node| (node, bound))
        });
        for (node, bound) in bounded.chain(chain.mask.vanishing.iter().map(|&node| (node, 0.0))) {
            let (axis, range) =
                if self.graph.axes(node).contains(keys) { (keys, [zero, all]) } else { (rows, own_rows) };
            scans.push(Scan { node, bound, axis, range, known: None });
        }
        for scan in scans {
            let largest = self.largest(chain, &scan)?;
            let is_too_large = self.compare_real(Ugt, largest, scan.bound);
            is_unsound = self.builder.binary(OrI, is_unsound, is_too_large);
        }
        self.tile = &passes.schedule.tiles[0];
        Ok(is_unsound)
    }

    /// The worst status of the rows that a range of tiles relies on.
    fn worst_status(&mut self, chain: &Chain, [first, end]: [Value; 2]) -> Value {
        let (height, rows) = (self.tile.size(chain.rows), self.graph.indexer().extent(chain.rows));
        let (of_batch, last) = (self.tile.count(self.graph, chain.rows), self.with_constant(AddI, end, -1));
        let [lower, upper] = [(first, 0), (last, 1)].map(|(tile, side)| {
            let [batch, within] = [DivUI, RemUI].map(|op| self.with_constant(op, tile, of_batch));
            let row = if chain.mask.skipping == Skipping::Never {
                let edge = self.with_constant(AddI, within, side);
                let row = self.with_constant(MulI, edge, height);
                self.with_constant(MinSI, row, rows)
            } else {
                self.builder.int(ScalarType::I32, side * rows)
            };
            self.status_offset(chain, batch, row)
        });
        let (sound, step) =
            (self.builder.int(ScalarType::I32, Status::Sound as i64), self.builder.int(ScalarType::I64, STATUS_TILE));
        let initial = self.builder.broadcast(sound, &[STATUS_TILE]);
        let (start, worst) = self.builder.begin_for(lower, upper, step, &[initial]);
        let within = self.builder.range(1, 0, STATUS_TILE);
        let left = self.builder.binary(SubI, upper, start);
        let left = self.with_constant(MinSI, left, STATUS_TILE);
        let left = self.resized(left, ScalarType::I32);
        let (first, exists) = (self.status_pointer(start), self.builder.cmpi(Slt, within, left));
        let pointers = self.builder.add_ptr(first, within);
        let statuses = self.builder.load(pointers, Some(exists), None);
        let statuses = self.resized(statuses, ScalarType::I32);
        let worst = self.builder.binary(MaxSI, worst[0], statuses);
        let worst = self.builder.end_for(&[worst])[0];
        self.reduced_along(MaxSI, worst, 0)
    }

    /// The greatest absolute value in the tiles that a scan touches, or NaN if there is one.
    fn largest(&mut self, chain: &Chain, scan: &Scan) -> Result<Value, Error> {
        let (node, axis, outside) = (scan.node, scan.axis, self.starts.clone());
        let others = self.graph.axes(node) - AxisSet::from_iter([chain.rows, chain.keys]);
        let looped: Vec<AxisId> = (others & self.tile.axes(self.graph, Coverage::Looped)).iter().collect();
        let initial = self.filled(0.0, axis.into());
        let initial = self.begin_flat_loop(&looped, &[initial]);
        let length = self.tile.size(axis);
        let first = self.with_constant(DivUI, scan.range[0], length);
        let (first, step) = (self.with_constant(MulI, first, length), self.builder.int(ScalarType::I32, length));
        let (start, so_far) = self.builder.begin_for(first, scan.range[1], step, &initial);
        self.starts[axis.index()] = start;
        let is_new = match scan.known {
            None => self.builder.int(ScalarType::I1, 1),
            Some([first, last]) => {
                let end = self.with_constant(AddI, start, length - 1);
                let sides = [self.builder.cmpi(Slt, start, first), self.builder.cmpi(Sgt, end, last)];
                self.builder.binary(OrI, sides[0], sides[1])
            }
        };
        self.builder.begin_if(is_new);
        let (span, tile) = (others | axis.into(), self.demand(node)?);
        let tile = self.math().carried(tile)[0];
        let sizes = self.builder.unary(UnaryOp::AbsF, tile, FastMath::NONE);
        let sizes = self.padded_with(sizes, span & self.tiled(), 0.0);
        let sizes = self.builder.broadcast(sizes, &self.shape(span));
        let largest = self.along(MaximumF, sizes, others);
        let largest = self.builder.binary(MaximumF, so_far[0], largest);
        self.builder.begin_else(&[largest]);
        let largest = self.builder.end_if(&so_far);
        let largest = self.builder.end_for(&largest);
        let largest = self.builder.end_for(&largest)[0];
        self.starts = outside;
        self.computed.fill(None);
        let largest = self.builder.reshape(largest, &[length]);
        Ok(self.reduced_along(MaximumF, largest, 0))
    }
}

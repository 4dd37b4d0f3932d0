//! The shared memory and the registers of a nest, and from those the roles of a `wgmma` kernel's warps.

use hlofuse_stream_executor::DeviceDescription;
use hlofuse_stream_executor::mma::{
    EQUAL_REGISTERS, HALF_SM_COLUMNS, Mma, PARTIAL_COLUMNS, STORE_PIECE_BYTES, TILE_ALIGNMENT, WARPGROUP_WARPS,
    WORKING_REGISTERS, WarpSpecialization,
};

use super::{DotNest, LEAST_SIDES, require};
use crate::graph::{Multiplier, TileGraph};
use crate::indexing::AxisId;
use crate::{Constraint, Schedule, Step, Tile, TiledComputation};

/// Room for the mbarriers and for small exchanges between threads.
const SMALL_SHARED_BYTES: u32 = TILE_ALIGNMENT;

/// The registers of a thread that hold tiles.
#[derive(Clone, Copy, Default)]
pub(crate) struct TileRegisters {
    /// Sums that last from one iteration to the next, or to the end.
    pub results: u32,
    /// Sums that become a factor.
    pub scores: u32,
    /// Packed left factors.
    pub operands: u32,
}

impl DotNest<'_> {
    pub(crate) fn tile_registers(&self, warps: u32) -> TileRegisters {
        // In a chain, warps for which no rows are left repeat the others.
        let is_chain = self.dots.iter().any(|dot| dot.is_intermediate);
        let warps = if is_chain { warps.min((self.dots[0].sizes[0] / LEAST_SIDES[0]) as u32) } else { warps };
        let of_thread = |rows: i64, columns: i64| (rows * columns / i64::from(32 * warps)).min(1 << 20) as u32;
        let (mut registers, mut partial) = (TileRegisters::default(), 0);
        for dot in &self.dots {
            let ([m, n, k], multiplier) = (dot.sizes, dot.dot.multiplier);
            let sums = of_thread(m, n) * if matches!(multiplier, Multiplier::F64 | Multiplier::F32) { 2 } else { 1 };
            *if dot.is_intermediate { &mut registers.scores } else { &mut registers.results } += sums;
            if dot.has_left_in_registers || (is_chain && self.mma != Mma::Wgmma) {
                registers.operands += of_thread(m, k) * multiplier.bits() / 32;
            }
            if multiplier == Multiplier::Fp8 && self.mma == Mma::Wgmma {
                partial = partial.max(n.min(PARTIAL_COLUMNS.into()) as u32 / 2);
            }
        }
        TileRegisters { results: registers.results + partial + of_thread(self.summed_elements, 1), ..registers }
    }

    /// Works out what depends on the stages and the cluster.
    pub(crate) fn allocate(
        &mut self,
        tiled: &TiledComputation,
        schedule: &Schedule,
        device: &DeviceDescription,
    ) -> Result<(), Constraint> {
        let (graph, tile, product) = (&tiled.parts()[0], &schedule.tiles[0], schedule.product.expect("a nest has one"));
        let bytes = |is_looped: bool| {
            self.staged.iter().filter(|it| it.is_looped == is_looped).map(|it| it.bytes).fold(0, u32::saturating_add)
        };
        let (looped, outer, tiles) = (bytes(true), bytes(false), self.tile_registers(schedule.num_warps));
        let fit = |needed: u32, available: u32| {
            if needed <= available { Ok(()) } else { Err(Constraint::SharedMemory { needed, available }) }
        };
        if self.mma != Mma::Wgmma {
            require(product.cluster == 1, "only the blocks of a `wgmma` kernel share their operands in a cluster")?;
            let stages = product.stages.min(self.most_trips(graph, tile).saturating_add(1));
            self.ring_bytes = looped.saturating_mul(stages);
            self.registers = WORKING_REGISTERS + tiles.results + tiles.scores + tiles.operands;
            return fit(self.ring_bytes.max(outer), device.max_shared_bytes_per_block);
        }

        let (cluster, row_tiles) =
            (i64::from(product.cluster), self.sides()[0].iter().map(|axis| tile.count(graph, axis)));
        let fills_clusters = product.band % cluster == 0
            && row_tiles.product::<i64>() % cluster == 0
            && device.sm_count >= product.cluster;
        require(fills_clusters, "its tiles and its bands must fill whole clusters")?;
        let (groups, has_more_tiles) =
            (schedule.num_warps / WARPGROUP_WARPS, tile.blocks(graph) > device.sm_count.into());
        let is_chain = tiles.scores + tiles.operands > 0;
        let mut roles = WarpSpecialization::default();
        roles.outer_stages = if looped == 0 { product.stages } else { 1 };
        let rings = |roles: &WarpSpecialization| {
            looped.saturating_mul(product.stages).saturating_add(outer.saturating_mul(roles.outer_stages))
        };
        let has_room = |roles: &WarpSpecialization| {
            rings(roles).saturating_add(SMALL_SHARED_BYTES + groups * roles.teams * STORE_PIECE_BYTES)
                <= roles.shared_limit(device)
        };
        self.registers = WORKING_REGISTERS + tiles.results + tiles.scores.max(tiles.operands);
        self.registers += if is_chain { self.read_registers(graph, tile, schedule.num_warps) } else { 0 };
        // An epilogue takes as many registers again as the sums.
        roles.moves_registers = is_chain || 2 * tiles.results + WORKING_REGISTERS > EQUAL_REGISTERS;

        // A lone warpgroup leaves the tensor cores idle in its epilogue, unless a second one has a tile too.
        if groups == 1 && has_more_tiles {
            let (mut blocks, mut teams) = (roles, roles);
            (blocks.blocks_per_sm, teams.teams) = (2, 2);
            let is_narrow = self.dots.iter().all(|dot| dot.sizes[1] <= HALF_SM_COLUMNS.into());
            let fits_twice = is_narrow && has_room(&blocks) && self.registers <= blocks.consumer_registers(groups);
            if fits_twice && (is_chain || !roles.moves_registers) {
                roles = blocks;
            } else if !is_chain && rings(&teams).saturating_add(SMALL_SHARED_BYTES) <= teams.shared_limit(device) {
                roles = teams;
            }
        }
        // The next tile's resident operands then arrive while this one's are in use.
        let mut double = roles;
        double.outer_stages = roles.outer_stages.max(2);
        if has_more_tiles && outer > 0 && has_room(&double) {
            roles = double;
        }

        let (available, deferring) =
            (roles.consumer_registers(groups), self.registers + tiles.scores.min(tiles.operands));
        require(self.registers <= available, "its sums do not fit a thread's registers")?;
        if tiles.operands > 0 && looped > 0 && deferring <= available && product.stages > 1 {
            (roles.defers_dots, self.registers) = (true, deferring);
        }
        // The other team's dots hide an epilogue's loads.
        roles.spare_registers = if is_chain || roles.teams > 1 {
            0
        } else {
            available.min(EQUAL_REGISTERS + 64) - self.registers.min(EQUAL_REGISTERS + 64)
        };
        (self.ring_bytes, self.roles) = (rings(&roles), Some(roles));
        fit(self.ring_bytes.saturating_add(SMALL_SHARED_BYTES), roles.shared_limit(device))
    }

    /// The registers of the arrays that are as large as the scores, such as a bias or dropout's mask.
    fn read_registers(&self, graph: &TileGraph, tile: &Tile, warps: u32) -> u32 {
        let scores = self.dots[0].axes[0] | self.dots[0].axes[1];
        // A register holds two floats. Predicates take one each, and more while they are compared.
        let halves = |load| if graph.element_type(load).bits() <= 8 { 3 } else { 1 };
        let loads = self.staged.iter().map(|staged| staged.load).filter(|&load| scores.is_subset(graph.axes(load)));
        loads.map(halves).sum::<u32>() * (tile.elements(scores) / i64::from(64 * warps)).min(1 << 20) as u32
    }

    /// The iterations of the longest loop, with those of the loops that it is one with.
    pub(crate) fn most_trips(&self, graph: &TileGraph, tile: &Tile) -> u32 {
        let trips = |step: &Step| self.loop_axes(step).0.iter().map(|&axis| tile.count(graph, axis)).product::<i64>();
        Step::walk(&self.steps).into_iter().map(trips).max().unwrap_or(1).min(u32::MAX.into()) as u32
    }

    /// The axes of a loop and of those directly inside it, with the innermost body. They run as one loop, so that the
    /// copies of the next steps stay in flight across their ends.
    pub fn loop_axes<'s>(&self, mut step: &'s Step) -> (Vec<AxisId>, &'s [Step]) {
        let (mut axes, mut innermost) = (Vec::new(), &[][..]);
        while let Step::Loop { axis, body, .. } = step {
            let is_bounded = self.masking(*axis).is_some();
            if is_bounded && !axes.is_empty() {
                break;
            }
            axes.push(*axis);
            innermost = body;
            match &body[..] {
                [only] if !is_bounded => step = only,
                _ => break,
            }
        }
        (axes, innermost)
    }
}

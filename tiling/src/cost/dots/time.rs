//! From what a nest's scopes use to the time of its kernel.

use hlofuse_stream_executor::mma::{Mma, STORE_PIECE_BYTES, WARPGROUP_WARPS};

use super::DotModel;
use super::usage::{Scope, Usage};
use crate::cost::time::{cycles_per_us, memory_cycles, smooth_max};
use crate::cost::{Estimate, LAUNCH_US};
use crate::graph::{Chain, Node};
use crate::{DotNest, Schedule, Tile};

/// What `mma.sync` takes for fragments and addresses, for each register of its sums. Past this depth it loads more ahead.
const FRAGMENT_REGISTERS: f64 = 0.35;
const FRAGMENT_DEPTH: f64 = 32.0;
/// An assembler that is given no limit and runs out of registers starts again with 32, and spills the rest.
const SCARCE_REGISTERS: f64 = 200.0;
/// With more rounds of tiles than this, long and short ones even out.
const MAX_COUNTED_ROUNDS: i64 = 32;

/// How a kernel shares an SM.
#[derive(Clone, Copy)]
struct Occupancy {
    /// The tiles that the SM works on at once.
    together: f64,
    /// The steps whose operands are on their way.
    in_flight: f64,
    registers: f64,
}

/// The cycles of one tile.
#[derive(Clone, Copy, Default)]
struct TileCycles {
    loops: f64,
    /// Those of `loops` that a mask can shorten.
    bounded: f64,
    epilogue: f64,
    /// What the tile's own warps spend on arithmetic that none of its dots overlaps, and on waiting for memory.
    exposed: f64,
}

impl DotModel<'_> {
    pub(super) fn time(&self, nest: &DotNest<'_>, scopes: &[Scope], schedule: &Schedule) -> Estimate {
        let calibration = self.calibration;
        let (device, tile, is_wgmma) = (self.device, &schedule.tiles[0], nest.mma == Mma::Wgmma);
        let product = schedule.product.expect("a nest has one");
        let (tiles, sms) = (tile.blocks(self.part) as f64, f64::from(device.sm_count));
        let per_sm = (tiles / sms).ceil();
        let occupancy = self.occupancy(nest, scopes, schedule, per_sm);
        let cycles = self.tile_cycles(nest, scopes, schedule, &occupancy);

        // Tiles overlap each other, but not their own prologues and epilogues.
        let of_tile = |visited: f64| {
            let loops = cycles.loops - (1.0 - visited) * cycles.bounded;
            let waiting = if product.cluster > 1 { calibration.cluster_wait * cycles.epilogue } else { 0.0 };
            match occupancy.together > 1.0 {
                true => {
                    smooth_max(&[loops, cycles.epilogue]).max((loops + cycles.exposed) / occupancy.together) + waiting
                }
                false => loops + cycles.epilogue + if is_wgmma { 0.0 } else { calibration.memory_cycles },
            }
        };
        let busy = match nest.chain.and_then(|chain| nest.bounding(chain.keys)) {
            Some(chain) if cycles.bounded > 0.0 => self.longest_worker(chain, schedule, occupancy.together, of_tile),
            _ => per_sm * of_tile(1.0),
        } + if occupancy.together > 1.0 { cycles.epilogue } else { 0.0 };
        let spilling = (occupancy.registers / f64::from(device.max_registers_per_thread)).max(1.0).powi(4);

        let staged = scopes.iter().skip(1).map(|scope| scope.usage.staged_bytes).fold(0.0, f64::max);
        let requested = occupancy.in_flight * staged * tiles.min(sms);
        let crowding = if is_wgmma {
            0.0
        } else {
            calibration.crowding_cost * (requested / calibration.enough_in_flight - 1.0).clamp(0.0, 1.0)
        };
        let idle = crowding + 1.0 + calibration.idle_cost * (1.0 - tiles / (per_sm * sms));
        let memory_bytes = self.memory_bytes + self.evicted_bytes(scopes, schedule);
        let memory = memory_cycles(device, calibration, memory_bytes)
            * (1.0 + calibration.row_jump_bytes / self.run_bytes(nest, tile))
            * idle;

        let start = if is_wgmma { calibration.wgmma_start_cycles } else { 0.0 } + calibration.memory_cycles;
        let launches = if nest.chain.is_some_and(Chain::needs_repair) { 2.0 } else { 1.0 };
        let time_us = (smooth_max(&[busy * spilling, memory]) + start) / cycles_per_us(device) + launches * LAUNCH_US;
        let blocks_per_sm = (!is_wgmma && occupancy.registers > SCARCE_REGISTERS).then_some(1);
        Estimate { time_us, memory_bytes, registers: occupancy.registers as u32, blocks_per_sm }
    }

    fn occupancy(&self, nest: &DotNest<'_>, scopes: &[Scope], schedule: &Schedule, per_sm: f64) -> Occupancy {
        let (device, stages) = (self.device, f64::from(schedule.product.map_or(1, |product| product.stages)));
        if let Some(roles) = nest.roles {
            // `wgmma` gives a stage back only when the next one's dots have started.
            let (together, in_flight) = (f64::from(roles.teams * roles.blocks_per_sm), (stages - 2.0).max(0.5));
            let in_flight =
                if scopes.iter().any(|scope| scope.usage.is_dependent) { (stages - 0.5).max(0.5) } else { in_flight };
            return Occupancy { together, in_flight, registers: nest.registers.into() };
        }
        let threads = f64::from(schedule.num_warps * device.warp_size);
        let gathered = scopes.iter().map(|scope| scope.usage.gathered).fold(0.0, f64::max) / threads;
        let tiles = nest.tile_registers(schedule.num_warps);
        let depth = (nest.dots[0].sizes[2] as f64 / FRAGMENT_DEPTH).clamp(1.0, 2.0);
        let fragments =
            if tiles.scores > 0 { 4.0 } else { 10.0 + FRAGMENT_REGISTERS * depth * f64::from(tiles.results) };
        let registers = f64::from(nest.registers) + fragments + gathered;
        let shared = f64::from(nest.ring_bytes).max(scopes[0].usage.staged_bytes) + 4096.0;
        let room = (f64::from(device.shared_bytes_per_sm) / shared)
            .min(f64::from(device.registers_per_sm) / (registers * threads));
        let together = room.floor().clamp(1.0, per_sm);
        Occupancy { together, in_flight: (stages.max(2.0) - 1.0) * together, registers }
    }

    fn tile_cycles(
        &self,
        nest: &DotNest<'_>,
        scopes: &[Scope],
        schedule: &Schedule,
        occupancy: &Occupancy,
    ) -> TileCycles {
        let calibration = self.calibration;
        let (device, is_wgmma, warps) = (self.device, nest.mma == Mma::Wgmma, f64::from(schedule.num_warps));
        let (Occupancy { together, in_flight, .. }, threads) = (*occupancy, warps * f64::from(device.warp_size));
        let cluster = f64::from(schedule.product.map_or(1, |product| product.cluster));
        let arithmetic = |usage: &Usage| {
            let issuing =
                usage.slots / f64::from(device.warp_size) / calibration.issues_per_cycle.min(together * warps / 2.0);
            issuing.max(usage.special / calibration.special_per_cycle)
        };
        let multiplying =
            |usage: &Usage| [usage.tensor_cycles, usage.shared_bytes / calibration.shared_bytes_per_cycle];
        let filling = |usage: &Usage| {
            (usage.staged_bytes - usage.right_bytes * (1.0 - 1.0 / cluster)) / calibration.fill_bytes_per_cycle
                + usage.short_rows * calibration.short_row_cycles
        };

        let mut cycles = TileCycles::default();
        for Scope { usage, trips, is_bounded } in &scopes[1..] {
            let [tensor, shared] = multiplying(usage);
            let loading = filling(usage) + usage.direct_bytes / calibration.fill_bytes_per_cycle;
            let has_prologue = self.dots.chain.is_none() && nest.dots.iter().any(|dot| dot.has_left_in_registers);
            let mut limits = match (self.dots.chain.is_some(), is_wgmma) {
                (false, true) if has_prologue => {
                    vec![tensor + arithmetic(usage) + calibration.wgmma_prologue_cycles / together, shared, loading]
                }
                (false, false) => {
                    let own = tensor
                        + calibration.warp_prologue_factor * usage.computed
                            / f64::from(device.warp_size)
                            / calibration.issues_per_cycle;
                    vec![
                        own * if in_flight <= 1.0 { calibration.two_stage_factor } else { 1.0 },
                        shared,
                        loading,
                        arithmetic(usage),
                    ]
                }
                _ => vec![tensor, shared, loading, arithmetic(usage)],
            };
            limits.extend((usage.staged_bytes > 0.0).then_some(calibration.memory_cycles / in_flight));
            let mut syncing = if is_wgmma {
                calibration.step_barrier_cycles / 4.0
            } else {
                2.0 * calibration.step_barrier_cycles / together
            };
            if usage.is_dependent {
                // One warp's own path. A deferred dot runs beside its arithmetic.
                let waited =
                    if nest.roles.is_some_and(|roles| roles.defers_dots) { 0.5 } else { 1.0 } * tensor.max(shared);
                let own = (arithmetic(usage) + waited) / (warps / f64::from(WARPGROUP_WARPS)).max(1.0);
                let fetching = if usage.direct_bytes > 0.0 { calibration.memory_cycles / 2.0 } else { 0.0 };
                limits.push((own + calibration.dependent_step_cycles + fetching) / together);
                syncing = calibration.dependent_step_cycles / 4.0 / together;
            } else {
                cycles.exposed += trips * calibration.lone_cycles_per_slot * usage.slots / threads;
            }
            cycles.exposed += if usage.gathered > 0.0 { trips * calibration.memory_cycles } else { 0.0 };
            let all = trips * (smooth_max(&limits) + syncing);
            cycles.loops += all;
            cycles.bounded += if *is_bounded { all } else { 0.0 };
        }

        let outer = &scopes[0].usage;
        let [tensor, shared] = multiplying(outer);
        if tensor > 0.0 {
            cycles.loops +=
                smooth_max(&[tensor, shared, filling(outer), calibration.memory_cycles / in_flight.max(1.0)]);
        }
        // Without room to stage them, `wgmma`'s results leave in the accumulators' layout.
        let pieces = f64::from(
            schedule.num_warps / WARPGROUP_WARPS * nest.roles.map_or(0, |roles| roles.teams) * STORE_PIECE_BYTES,
        );
        let is_cramped =
            nest.roles.is_some_and(|roles| f64::from(nest.ring_bytes) + pieces > roles.shared_limit(device).into());
        let storing = outer.direct_bytes / calibration.fill_bytes_per_cycle
            * if is_cramped { calibration.direct_store_factor } else { calibration.staged_store_factor };
        let is_chain = nest.dots.iter().any(|dot| dot.is_intermediate);
        let filling_up = if is_chain { calibration.dependent_tile_cycles } else { 0.0 };
        let available = nest.roles.map_or(device.max_registers_per_thread, |roles| {
            roles.consumer_registers(schedule.num_warps / WARPGROUP_WARPS)
        });
        let spilled = f64::from(nest.registers) + outer.loaded_bytes / 4.0 / threads - f64::from(available);
        let spilling = if is_chain { 0.0 } else { calibration.spill_cycles * spilled.max(0.0) * warps };
        cycles.epilogue = arithmetic(outer).max(storing) + filling_up / together + spilling;
        cycles.exposed += filling_up
            + spilling
            + calibration.lone_cycles_per_slot * outer.slots / threads
            + if is_wgmma { 0.0 } else { 2.0 * calibration.memory_cycles };
        cycles
    }

    /// The share of the keys' tiles that tile `number` of the rows visits. A limit that needs more than that holds.
    fn visited(&self, chain: &Chain, tile: &Tile, number: i64) -> f64 {
        let ([height, length], last_key) =
            ([chain.rows, chain.keys].map(|axis| tile.size(axis)), self.part.indexer().extent(chain.keys) - 1);
        let (mut first, mut last) = (0, last_key);
        for sum in chain
            .mask
            .limits
            .iter()
            .map(|limit| &limit.sum)
            .filter(|sum| sum.atoms.is_empty() && sum.scalars.is_empty())
        {
            let [a, b] = [0, height - 1].map(|row| -sum.key * (sum.constant + sum.row * (number * height + row)));
            if sum.key > 0 { first = first.max(a.min(b)) } else { last = last.min(a.max(b)) }
        }
        if first > last { 1.0 } else { (last / length - first / length + 1) as f64 / (last_key / length + 1) as f64 }
    }

    /// The cycles of the busiest block, when a mask makes some tiles longer than others.
    fn longest_worker(&self, chain: &Chain, schedule: &Schedule, together: f64, of_tile: impl Fn(f64) -> f64) -> f64 {
        let (tile, workers) = (&schedule.tiles[0], i64::from(self.device.sm_count) * together as i64);
        let (rows, tiles) = (tile.count(self.part, chain.rows), tile.blocks(self.part));
        let samples = rows.min(MAX_COUNTED_ROUNDS * workers);
        let lengths: Vec<f64> =
            (0..samples).map(|sample| of_tile(self.visited(chain, tile, sample * rows / samples))).collect();
        if tiles > MAX_COUNTED_ROUNDS * workers {
            return lengths.iter().sum::<f64>() / samples as f64 * ((tiles - 1) / workers + 1) as f64 * together;
        }
        let (batches, mut loads) = (tiles / rows, vec![0.0; workers as usize]);
        let band = schedule.product.map_or(1, |product| product.band).min(batches);
        for tile in 0..tiles {
            let (number, within) = (tile / (band * rows), tile % (band * rows));
            let up = within / band.min(batches - number * band);
            let is_reversed = (number % 2 == 0) == chain.lengthens_with_rows();
            loads[(tile % workers) as usize] += lengths[if is_reversed { rows - 1 - up } else { up } as usize];
        }
        loads.into_iter().fold(0.0, f64::max) * together
    }

    /// The keys of a chain's band that L2 cannot hold come from memory again for each round.
    fn evicted_bytes(&self, scopes: &[Scope], schedule: &Schedule) -> f64 {
        let (Some(chain), Some(product), tile) = (&self.dots.chain, schedule.product, &schedule.tiles[0]) else {
            return 0.0;
        };
        let (rows, tiles) = (tile.count(self.part, chain.rows), tile.blocks(self.part));
        let of_batch: f64 = scopes[1..].iter().map(|scope| scope.trips * scope.usage.right_bytes).sum();
        let band = product.band.min(tiles / rows);
        let evicted = (band as f64 * of_batch / (self.device.l2_bytes as f64 / 2.0) - 1.0).clamp(0.0, 1.0);
        evicted
            * (tiles / rows) as f64
            * of_batch
            * ((band * rows - 1) / i64::from(self.device.sm_count)) as f64
            * self.visited(chain, tile, rows / 2)
    }

    /// How many neighbouring bytes a tile takes of the largest factor.
    fn run_bytes(&self, nest: &DotNest<'_>, tile: &Tile) -> f64 {
        let (part, indexer) = (self.part, self.part.indexer());
        let bits = |load| i64::from(part.element_type(load).bits());
        let largest = nest
            .staged
            .iter()
            .map(|staged| staged.load)
            .max_by_key(|&load| indexer.volume(part.axes(load)).saturating_mul(bits(load)));
        let run = largest.and_then(|load| {
            let Node::Load { offset, .. } = part.node(load) else { return None };
            let along =
                part.axes(load).iter().find(|&axis| tile.size(axis) > 1 && indexer.stride(*offset, axis) == 1)?;
            Some((tile.size(along) * bits(load)) as f64 / 8.0)
        });
        run.unwrap_or(128.0)
    }
}

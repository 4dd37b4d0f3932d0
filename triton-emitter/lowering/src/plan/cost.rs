//! What a layout costs one block, in rough cycles of an SM's memory pipeline. Only the ranking matters.

use super::classes::{Class, Edge, Site};
use crate::analysis::Pattern;
use crate::layout::{LANE_BITS, Layout, Reduction, Swizzle, coordinate, union};

/// The L1 cache looks up one line at a time, and moves data in sectors.
const LINE_BYTES: u64 = 128;
const SECTOR_BYTES: u64 = 32;
/// A sector that is read again comes from L1, but each one written goes to L2, even if only a part of it changes.
const SECTOR_READ: f64 = 0.25;
const SECTOR_WRITE: f64 = 1.0;
/// Less than a word for each thread still takes a register and a place in the queues while it is in flight.
const NARROW_ACCESS: f64 = 4.0;
const ARITHMETIC: f64 = 0.25;
const SHUFFLE: f64 = 2.0;
const BARRIER: f64 = 24.0;
/// What waiting for the other blocks of a cluster costs a warp, and sending a word to one of them.
const CLUSTER_WAIT: f64 = 100.0;
const SEND: f64 = 0.25;

/// A thread can hold all of an axis up to this long.
const SHORT_AXIS: i64 = 32;

/// The index bits and the extent of each short axis that its tile overhangs.
pub(super) fn short_axes(class: &Class) -> impl Iterator<Item = (u32, i64)> {
    class.sites.iter().flat_map(|site| &site.pattern.overhangs).copied().filter(|&(_, extent)| extent < SHORT_AXIS)
}

fn vector_bytes(pattern: &Pattern, layout: &Layout) -> u64 {
    u64::from(pattern.element_bytes) << layout.held(&pattern.vector).len()
}

/// About how many aligned pieces of `unit` bytes one instruction of a warp touches.
fn touched(pattern: &Pattern, layout: &Layout, unit: u64) -> f64 {
    let mut distances: [u64; LANE_BITS] = std::array::from_fn(|lane| pattern.distance(layout.threads[lane]));
    distances.sort_unstable();
    let (mut span, mut copies) = (vector_bytes(pattern, layout), 1);
    for distance in distances {
        if distance <= span.max(unit) { span += distance } else { copies *= 2 }
    }
    (copies * span.div_ceil(unit)) as f64
}

/// Whether a warp touches at most twice the lines that its bytes would fill.
pub(super) fn is_coalesced(pattern: &Pattern, layout: &Layout) -> bool {
    touched(pattern, layout, LINE_BYTES)
        <= 2.0 * (vector_bytes(pattern, layout) << LANE_BITS).div_ceil(LINE_BYTES) as f64
}

/// Whether one instruction of a warp uses all of each sector that it touches, or touches only one.
pub(super) fn fills_sectors(pattern: &Pattern, layout: &Layout) -> bool {
    let moving = layout.lanes().iter().filter(|&&basis| pattern.distance(basis) != 0).count();
    touched(pattern, layout, SECTOR_BYTES) <= (vector_bytes(pattern, layout) << moving).div_ceil(SECTOR_BYTES) as f64
}

pub(super) struct Model {
    pub thread_bits: usize,
    /// The thread bits of one block of a cluster.
    pub local_bits: usize,
}

impl Model {
    fn warps(&self) -> f64 {
        f64::from(1 << (self.thread_bits - LANE_BITS))
    }

    /// The share of the registers that do not lie past the end of a short axis, whose code is never written.
    pub fn live(&self, class: &Class, layout: &Layout) -> f64 {
        let held = short_axes(class).filter(|&(axis, _)| axis & !layout.registers == 0);
        held.map(|(axis, extent)| extent as f64 / f64::from(1 << axis.count_ones())).fold(1.0, f64::min)
    }

    pub fn arithmetic(&self, operations: f64, layout: &Layout) -> f64 {
        self.warps() * ARITHMETIC * operations * layout.register_count() as f64
    }

    /// One run of an access that is made in `layout`. One to a small array is cheap, because it hits the cache.
    pub fn access(&self, site: &Site, layout: &Layout) -> f64 {
        let pattern = &site.pattern;
        let vector = layout.held(&pattern.vector);
        let mut instructions = f64::from(1 << (layout.registers & !union(vector) & !pattern.repeats).count_ones());
        for &(axis, extent) in &pattern.overhangs {
            let along = Layout { registers: layout.registers & axis & !union(vector), ..*layout };
            let live = along.elements().filter(|&element| coordinate(element, axis) < extent.max(1)).count();
            instructions *= live as f64 / along.register_count() as f64;
        }

        let sector = if site.writes { SECTOR_WRITE } else { SECTOR_READ };
        let is_narrow = vector_bytes(pattern, layout) < 4 && vector.len() < pattern.vector.len();
        let issue = if is_narrow { NARROW_ACCESS } else { 1.0 };
        let each = issue + touched(pattern, layout, LINE_BYTES) + sector * touched(pattern, layout, SECTOR_BYTES);
        site.share * self.warps() * instructions * each
    }

    /// Moving tensors with elements of these sizes through shared memory.
    pub fn exchange(&self, from: &Layout, to: &Layout, element_bytes: &[u32]) -> f64 {
        if from == to {
            return 0.0;
        }
        if from.threads[self.local_bits..] != to.threads[self.local_bits..] {
            let words =
                (element_bytes.len() as u64) << (from.index_bits() as usize + self.thread_bits - self.local_bits);
            return self.warps() * (CLUSTER_WAIT + to.register_count() as f64) + SEND * words as f64;
        }
        let traffic = element_bytes.iter().map(|&bytes| {
            let vector = Swizzle::vector(from, to, bytes).len();
            let instructions = (from.register_count() + to.register_count()) >> vector;
            instructions as f64 * f64::from(1 + (bytes << vector).div_ceil(4))
        });
        self.warps() * (BARRIER + traffic.sum::<f64>())
    }

    pub fn edge(&self, edge: &Edge, large: &Layout, small: &Layout) -> f64 {
        let Some(combiner) = edge.combiner else {
            return edge.trips * self.exchange(small, &edge.map.project(large), &edge.element_bytes);
        };
        let words: u32 = edge.element_bytes.iter().map(|bytes| bytes.div_ceil(4)).sum();
        let within_warps = |layout: &Layout, axis: u32| {
            let rounds = (union(layout.lanes()) & axis).count_ones();
            let shuffled = f64::from(rounds << (layout.registers & !axis).count_ones());
            self.arithmetic(combiner as f64, layout)
                + self.warps() * shuffled * (SHUFFLE * f64::from(words) + ARITHMETIC * combiner as f64)
        };
        let steps = Reduction::new(large, &edge.map, small);
        let exchange = self.exchange(&steps.partials, &steps.gathered, &edge.element_bytes);
        edge.trips * (within_warps(large, edge.map.dropped()) + exchange + within_warps(&steps.gathered, steps.axis))
    }
}

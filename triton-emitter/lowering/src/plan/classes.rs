//! Finds the values that share a layout, and everything that has an opinion on it.

use super::Dictated;
use crate::analysis::{Analysis, Pattern, Widening, width};
use crate::layout::{BitMap, Layout};
use crate::product::Products;
use crate::tt::Value;
use crate::tt::ir::{Block, Function, Op, OpKind};

/// The most iterations that a loop counts for, and the guess when its bounds are not known.
const MAX_TRIPS: i64 = 64;
/// The least that an access to a small array counts for, beside one to the kernel's largest.
const MIN_SHARE: f64 = 1.0 / 16.0;
/// From this share on, an access is a large part of the traffic.
pub(super) const STREAMED_SHARE: f64 = 0.25;

/// A memory access.
pub(super) struct Site {
    pub op: usize,
    pub pattern: Pattern,
    pub writes: bool,
    /// Whether its addresses and its mask can be had in any layout.
    pub is_movable: bool,
    /// How often it runs.
    pub trips: f64,
    /// Its array's size as a share of the kernel's largest.
    pub share: f64,
}

#[derive(Default)]
pub(super) struct Class {
    pub index_bits: u32,
    /// The layout that it must have.
    pub fixed: Option<Layout>,
    pub sites: Vec<Site>,
    /// Elementwise operations, each counted as often as it runs.
    pub work: f64,
    /// The same in instructions, of which functions and divisions take several.
    pub instructions: f64,
    /// Indices into the graph's edges.
    pub edges: Vec<usize>,
}

/// A broadcast, a transpose or a reduction.
pub(super) struct Edge {
    pub large: usize,
    pub small: usize,
    pub map: BitMap,
    /// For a reduction, the operations in its combiner.
    pub combiner: Option<usize>,
    /// The size of an element of each tensor that crosses.
    pub element_bytes: Vec<u32>,
    pub trips: f64,
}

/// Its nodes are the function's values, then its operations.
pub(super) struct Graph {
    pub free: Vec<bool>,
    pub classes: Vec<Class>,
    pub edges: Vec<Edge>,
    /// A union-find forest.
    parents: Vec<usize>,
    /// By root.
    class_of: Vec<Option<usize>>,
}

impl Graph {
    pub fn new(
        function: &Function,
        analysis: &Analysis<'_>,
        dictated: Dictated,
        products: &Products<'_>,
        widening: Widening,
    ) -> Self {
        let values = function.types.len();
        let nodes = values + function.op_count;
        let free = (0..values as u32).map(|value| function.index_bits(Value(value)) == 0).collect();
        let (parents, class_of) = ((0..nodes).collect(), vec![None; nodes]);
        let mut graph = Self { free, classes: Vec::new(), edges: Vec::new(), parents, class_of };

        let mut ops = Vec::new();
        flatten(&function.body, analysis, 1.0, &mut ops);
        let demands: Vec<_> = ops.iter().flat_map(|(op, _)| products.demands(op)).collect();
        let sums = ops.iter().filter_map(|(op, _)| Some((*op.results.first()?, products.tiling(op)?.layouts[2])));
        let dictated: Vec<_> = ops.iter().flat_map(|(op, _)| dictated(op)).chain(sums).chain(demands).collect();
        ops.retain(|(op, _)| {
            let is_staged = products.staged(op).is_some() || op.is_tma_load();
            if is_staged {
                graph.free[op.results[0].index()] = true;
            }
            !is_staged
        });
        ops.iter().for_each(|(op, _)| graph.tie(op));
        for node in 0..nodes {
            graph.parents[node] = graph.root(node);
        }
        ops.iter().for_each(|&(op, trips)| graph.describe(function, analysis, widening, op, trips));
        for (value, layout) in dictated {
            if !graph.free[value.index()] {
                let class = graph.class(value.index(), layout.index_bits());
                graph.classes[class].fixed.get_or_insert(layout);
            }
        }

        let sites = graph.classes.iter().flat_map(|class| &class.sites);
        let largest = sites.filter_map(|site| site.pattern.footprint).fold(1.0, f64::max);
        for site in graph.classes.iter_mut().flat_map(|class| &mut class.sites) {
            site.share = site.pattern.footprint.map_or(1.0, |bytes| (bytes / largest).max(MIN_SHARE));
        }
        graph
    }

    pub fn class_of_value(&self, value: Value) -> Option<usize> {
        self.class_of[self.parents[value.index()]]
    }

    pub fn class_of_op(&self, op: usize) -> Option<usize> {
        self.class_of[self.parents[self.free.len() + op]]
    }

    fn is_free(&self, values: &[Value]) -> bool {
        values.iter().all(|value| self.free[value.index()])
    }

    fn root(&mut self, mut node: usize) -> usize {
        while self.parents[node] != node {
            self.parents[node] = self.parents[self.parents[node]];
            node = self.parents[node];
        }
        node
    }

    fn join<'a>(&mut self, node: usize, values: impl IntoIterator<Item = &'a Value>) {
        for value in values {
            if !self.free[value.index()] {
                let root = self.root(node);
                let other = self.root(value.index());
                self.parents[root] = other;
            }
        }
    }

    fn tie(&mut self, op: &Op) {
        let node = self.free.len() + op.id;
        match op.kind {
            _ if op.kind.is_pure() && self.is_free(&op.operands) => self.free[op.results[0].index()] = true,
            OpKind::Broadcast | OpKind::Trans(_) => self.join(node, &op.results),
            OpKind::Dot(_) => self.join(node, [&op.operands[2], &op.results[0]]),
            OpKind::Reduce(_) | OpKind::Sort(_) => {
                self.join(node, &op.operands);
                self.join(op.results[0].index(), &op.results);
            }
            OpKind::For | OpKind::If => {
                for (i, result) in op.results.iter().enumerate() {
                    let inner =
                        op.regions.iter().flat_map(|region| [region.yields.get(i), region.arguments.get(i + 1)]);
                    self.join(result.index(), inner.chain([op.operands.get(i + 3)]).flatten());
                }
            }
            _ => self.join(node, op.operands.iter().chain(&op.results)),
        }
    }

    fn class(&mut self, node: usize, index_bits: u32) -> usize {
        *self.class_of[self.parents[node]].get_or_insert_with(|| {
            self.classes.push(Class { index_bits, ..Class::default() });
            self.classes.len() - 1
        })
    }

    fn describe(&mut self, function: &Function, analysis: &Analysis<'_>, widening: Widening, op: &Op, trips: f64) {
        if op.kind.is_pure() && self.is_free(&op.results) {
            return;
        }
        let node = self.free.len() + op.id;
        let results: Vec<_> =
            op.results.iter().map(|&result| self.class(result.index(), function.index_bits(result))).collect();
        let sides = match op.kind {
            OpKind::Broadcast | OpKind::Trans(_) => {
                Some((results[0], self.class(op.operands[0].index(), function.index_bits(op.operands[0]))))
            }
            OpKind::Reduce(_) => Some((self.class(node, function.index_bits(op.operands[0])), results[0])),
            _ => None,
        };
        if let Some((large, small)) = sides {
            let element_bytes = op.operands.iter().map(|&operand| width(function.ty(operand)).div_ceil(8)).collect();
            let (map, combiner) = (BitMap::of(function, op), op.regions.first().map(|region| region.ops.len()));
            [large, small].iter().for_each(|&class| self.classes[class].edges.push(self.edges.len()));
            self.edges.push(Edge { large, small, map, combiner, element_bytes, trips });
        } else if matches!(op.kind, OpKind::Sort(_) | OpKind::AtomicBins(..)) {
            let class = self.class(node, function.index_bits(op.operands[op.operands.len() - 1]));
            self.classes[class].work += trips;
        } else if op.kind.is_elementwise() {
            self.classes[results[0]].work += trips;
            self.classes[results[0]].instructions += trips * op.kind.instructions();
        } else if op.kind.is_access() {
            let writes = !op.kind.is_load();
            let is_movable =
                op.operands.iter().enumerate().all(|(i, value)| self.free[value.index()] || (writes && i == 1));
            let class = self.class(node, function.index_bits(op.accessed()));
            let pattern = analysis.widened_pattern(op, widening);
            let site = Site { op: op.id, pattern, writes, is_movable, trips, share: 1.0 };
            self.classes[class].sites.push(site);
        }
    }
}

/// Lists the operations with how often each runs. A loop or a branch comes after what it holds.
fn flatten<'f>(block: &'f Block, analysis: &Analysis<'_>, trips: f64, ops: &mut Vec<(&'f Op, f64)>) {
    for op in &block.ops {
        let inner = match op.kind {
            OpKind::For => {
                let [lower, upper, step] = [0, 1, 2].map(|i| analysis.range(op.operands[i]));
                trips * (upper.max.saturating_sub(lower.min) / step.min.max(1)).clamp(1, MAX_TRIPS) as f64
            }
            _ => trips,
        };
        op.regions.iter().for_each(|region| flatten(region, analysis, inner, ops));
        ops.push((op, trips));
    }
}

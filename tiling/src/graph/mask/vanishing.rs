//! Masks of dots whose weights are computed outright, as in attention's gradients.
//!
//! There a masked weight is 0 because a selection says so, or is some function of the row or of the key alone, such as
//! `exp(fill - maximum)`. The latter is nearly always 0 too, and so few values that a kernel can check them all.

use hlofuse_hlo_ir::{BinaryOp, Op};
use rustc_hash::FxHashMap;

use super::{Bounds, FACTOR_BOUND_EXPONENTS, Limit, MAX_DEPTH, Mask, Search, Skipping};
use crate::graph::{Dot, Node, NodeId, Nodes, TileGraph};
use crate::indexing::{AxisId, AxisSet};

/// What a node comes to where a limit fails.
#[derive(Clone)]
enum Masked {
    /// This node, which does not vary along both the rows and the keys.
    Value(NodeId),
    /// 0, provided that each of these nodes is.
    Zero(Vec<NodeId>),
    Unknown,
}

impl Mask {
    /// `dots` have their rows on the left.
    pub(in crate::graph) fn of_weights(graph: &mut TileGraph, dots: &[Dot], axes @ [_, keys]: [AxisId; 2]) -> Self {
        let over_keys: Vec<&Dot> = dots.iter().filter(|dot| dot.contracted.contains(keys)).collect();
        let (mut search, tile) = (Search::new(graph, axes), AxisSet::from_iter(axes));
        let mut conditions = Vec::new();
        for id in graph.behind(over_keys.iter().map(|dot| dot.factors[0])) {
            let Node::Map { op: Op::Select, operands } = graph.node(id) else { continue };
            // The branch that is not a whole tile is the fill.
            if let Some(fill) = [2, 1].into_iter().find(|&side| !tile.is_subset(graph.axes(operands[side]))) {
                search.condition(operands[0], fill == 2, MAX_DEPTH);
                conditions.push(operands[0]);
            }
        }
        let masks_by_data = |&condition: &NodeId| {
            let mut own = Search::new(graph, axes);
            [true, false].into_iter().for_each(|value| own.condition(condition, value, MAX_DEPTH));
            !own.limits.is_empty() && graph.behind([condition]).iter().any(|&id| own.may_empty_rows(id))
        };
        // Data can mask a whole row, whose weights then all count: too often to leave that to a repair.
        let may_empty_rows = conditions.iter().any(masks_by_data);
        let mut limits: Vec<Limit> = Vec::new();
        for limit in search.limits {
            limits.extend((limits.iter().all(|known| known.node != limit.node)).then_some(limit));
        }

        let is_only_multiplied = graph
            .ids()
            .all(|id| !graph.node(id).reduced_axes().contains(keys) || over_keys.iter().any(|dot| dot.reduce == id))
            && graph.stores.iter().all(|store| !store.axes.contains(keys));
        let mut mask =
            Self { limits, skipping: Skipping::Never, floor: None, factor_bound: None, vanishing: Vec::new() };
        if !is_only_multiplied {
            return mask;
        }
        // The statuses speak for one range of keys in each tile.
        let is_fixed = |limit: &&Limit| {
            let (atoms, scalars) = (limit.sum.atoms.iter(), limit.sum.scalars.iter());
            let axes =
                atoms.map(|term| graph.indexer().atom_axes(term.0)).chain(scalars.map(|term| graph.axes(term.0)));
            !axes.collect::<AxisSet>().intersects(graph.local_axes())
        };
        let fixed = Vec::from_iter(mask.limits.iter().filter(is_fixed).cloned());
        // The slope of a soft cap multiplies a masked gradient, which stays 0 only while the score is no NaN.
        let scoring = dots.iter().filter(|dot| !dot.contracted.contains(keys));
        let bounds = scoring.map(|dot| Some((dot.reduce, 2f64.powi(*FACTOR_BOUND_EXPONENTS.end()))));
        for given in [None].into_iter().chain(bounds) {
            let mut decisive = Vec::new();
            for limit in &fixed {
                let mut masking = Masking { graph, limit, axes, given, known: FxHashMap::default() };
                let premises: Option<Vec<_>> = over_keys.iter().map(|dot| masking.zero(dot.factors[0])).collect();
                if let Some(premises) = premises.map(|it| it.concat()).filter(|all| all.is_empty() || !may_empty_rows) {
                    mask.vanishing.extend(premises);
                    decisive.push(limit.clone());
                }
            }
            if decisive.is_empty() {
                continue;
            }
            (mask.limits, mask.skipping, mask.factor_bound) = (decisive, Skipping::Always, given);
            mask.vanishing.sort_unstable();
            mask.vanishing.dedup();
            break;
        }
        mask
    }
}

struct Masking<'a> {
    graph: &'a mut TileGraph,
    limit: &'a Limit,
    axes: [AxisId; 2],
    given: Option<(NodeId, f64)>,
    known: FxHashMap<NodeId, Masked>,
}

impl Masking<'_> {
    fn is_narrow(&self, axes: AxisSet) -> bool {
        !AxisSet::from_iter(self.axes).is_subset(axes)
    }

    /// The nodes that must be 0 for `id` to be.
    fn zero(&mut self, id: NodeId) -> Option<Vec<NodeId>> {
        match self.masked(id) {
            Masked::Zero(premises) => Some(premises),
            Masked::Value(value) if let Some(constant) = self.graph.float_constant(value) => {
                (constant == 0.0).then(Vec::new)
            }
            Masked::Value(value) => {
                let is_at_hand = |&id: &NodeId| !matches!(self.graph.node(id), Node::Reduced { .. });
                (self.graph.element_type(value).is_float()
                    && self.graph.element_type(value).bits() <= 32
                    && self.graph.behind([value]).iter().all(is_at_hand))
                .then(|| vec![value])
            }
            Masked::Unknown => None,
        }
    }

    fn masked(&mut self, id: NodeId) -> Masked {
        if self.is_narrow(self.graph.axes(id)) {
            return Masked::Value(id);
        }
        let found = self.known.get(&id).cloned().unwrap_or_else(|| crate::graph::deeper(|| self.derive(id)));
        self.known.insert(id, found.clone());
        found
    }

    /// Whether `condition` can have `value` only where the limit holds.
    fn needs_limit(&self, condition: NodeId, value: bool) -> bool {
        let mut search = Search::new(self.graph, self.axes);
        search.condition(condition, value, MAX_DEPTH);
        search.limits.iter().any(|own| own.sum == self.limit.sum)
    }

    fn derive(&mut self, id: NodeId) -> Masked {
        let Node::Map { op, operands } = self.graph.node(id).clone() else { return Masked::Unknown };
        let ty = self.graph.element_type(id);
        let is_zero = |this: &mut Self, id: NodeId| this.zero(id).is_some_and(|premises| premises.is_empty());
        let is_bounded =
            |this: &Self, id: NodeId| Bounds { graph: this.graph, given: this.given }.magnitude(id).is_some();
        // The operand whose zero makes the result zero.
        let scaled = match (&op, &operands[..]) {
            (Op::Select, &[condition, _, b]) if self.needs_limit(condition, true) => return self.masked(b),
            (Op::Select, &[condition, a, _]) if self.needs_limit(condition, false) => return self.masked(a),
            (Op::Select, &[_, a, b]) if is_zero(self, b) => Some(a),
            (Op::Select, &[_, a, b]) if is_zero(self, a) => Some(b),
            (Op::Convert, &[a]) if ty.has_zero() => Some(a),
            (Op::Binary(BinaryOp::Multiply), &[a, b]) if is_bounded(self, b) => Some(a),
            (Op::Binary(BinaryOp::Multiply), &[a, b]) if is_bounded(self, a) => Some(b),
            (Op::Binary(BinaryOp::Divide), &[a, b]) if self.graph.float_constant(b).is_some_and(|b| b.abs() > 0.0) => {
                Some(a)
            }
            _ => None,
        };
        if scaled.is_some_and(|operand| is_zero(self, operand)) {
            return Masked::Zero(Vec::new());
        }
        let value =
            |&operand: &NodeId| if let Masked::Value(value) = self.masked(operand) { Some(value) } else { None };
        let values: Option<Nodes> = operands.iter().map(value).collect();
        match values.filter(|values| self.is_narrow(values.iter().map(|&value| self.graph.axes(value)).collect())) {
            Some(values) => Masked::Value(self.graph.map(op, &values, ty, self.graph.origin(id))),
            None => scaled.and_then(|operand| self.zero(operand)).map_or(Masked::Unknown, Masked::Zero),
        }
    }
}

//! Which keys of a row are masked, as far as comparisons of positions decide that.
//!
//! A mask replaces a score by a constant so low that its weight is 0, or adds such a constant. Where its condition
//! includes a comparison that is linear in the key and the row, as a causal mask or a window does, a few scalars tell
//! whether that holds in the whole of a tile, or nowhere in it.
//!
//! Leaving out a tile is right only if all its weights are 0. What cannot be proved of that here is left to the kernels,
//! as [`Mask::floor`], [`Mask::factor_bound`] and [`Mask::vanishing`].

mod bounds;
mod vanishing;

use std::ops::RangeInclusive;

use hlofuse_hlo_ir::{BinaryOp, Direction, ElementType, Op, UnaryOp};

use super::{Node, NodeId, OnlineSoftmax, TileGraph};
use crate::indexing::{Atom, AxisId, AxisSet};
pub(super) use bounds::Bounds;

/// Scores from here down are masks. It takes in `-1e9`, however that is rounded.
const MASKED_SCORE: f64 = -5e8;
/// While each scalar of a [`Limit`] is within this of 0, no sum in it overflows an `i32`.
pub const TAME_SCALAR: i64 = 1 << 24;
const MAX_MAGNITUDE: i64 = 1 << 29;
/// How deep the search goes into a score, a condition or a position.
const MAX_DEPTH: u32 = 8;
/// The powers of two that may be a [`Mask::factor_bound`]. Ordinary queries and keys could pass a lower one.
const FACTOR_BOUND_EXPONENTS: RangeInclusive<i32> = 8..=32;

/// The masks of a [`Chain`](super::Chain)'s scores.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mask {
    /// A score is masked wherever one of these fails.
    pub limits: Vec<Limit>,
    /// Whether keys that fail a limit may be left out.
    pub skipping: Skipping,
    /// Under a finite mask, they may be only if each row's greatest score turns out to be above this.
    pub floor: Option<f64>,
    /// Where a masked score still depends on this product, they may be only if no element of its factors is larger.
    pub factor_bound: Option<(NodeId, f64)>,
    /// They may be only if these are 0 everywhere. Each is what a weight comes to where it is masked.
    pub vanishing: Vec<NodeId>,
}

/// When masked keys can be left out. If a whole row is masked by a finite constant, they all count equally.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skipping {
    /// The masks are minus infinity, or make the weights 0.
    Always,
    /// Nothing else masks, so a row for which some key passes every limit has a live score.
    BesideLiveKeys,
    /// Nothing limits the keys, something else may mask the rest of a row, or a masked key may have a weight.
    Never,
}

/// A condition `sum >= 0`, in which the key has the factor 1 or -1.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limit {
    /// The comparison.
    pub node: NodeId,
    /// Its value where the limit holds.
    pub value: bool,
    /// The sum.
    pub sum: Linear,
}

/// A sum of multiples of the key, the row, and what is the same in a whole tile.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Linear {
    /// The factor of the key.
    pub key: i64,
    /// The factor of the row.
    pub row: i64,
    /// Other positions, with their factors.
    pub atoms: Vec<(Atom, i64)>,
    /// Integers that are known at run time, with their factors.
    pub scalars: Vec<(NodeId, i64)>,
    /// The rest.
    pub constant: i64,
    /// A bound on the terms' absolute values together.
    magnitude: i64,
}

impl Linear {
    fn constant(constant: i64) -> Self {
        Self { constant, magnitude: constant.saturating_abs(), ..Self::default() }
    }

    fn plus(mut self, other: Self, factor: i64) -> Option<Self> {
        self.magnitude = self.magnitude.saturating_add(other.magnitude.saturating_mul(factor.saturating_abs()));
        if self.magnitude > MAX_MAGNITUDE {
            return None;
        }
        self.key += other.key * factor;
        self.row += other.row * factor;
        self.constant += other.constant * factor;
        self.atoms.extend(other.atoms.into_iter().map(|(atom, own)| (atom, own * factor)));
        self.scalars.extend(other.scalars.into_iter().map(|(node, own)| (node, own * factor)));
        Some(self)
    }
}

impl Mask {
    pub(super) fn of_softmax(graph: &TileGraph, softmax: &OnlineSoftmax, axes: [AxisId; 2]) -> Self {
        let (product, score, sums) = (softmax.scoring.reduce, softmax.score, &softmax.sums);
        let mut search = Search::new(graph, axes);
        search.score(score, MAX_DEPTH);
        let factor_bounds = FACTOR_BOUND_EXPONENTS.rev().map(|exponent| Some(2f64.powi(exponent)));
        let factor_bound = std::iter::once(None)
            .chain(factor_bounds)
            .find(|bound| search.stays_masked(bound.map(|bound| (product, bound))));
        let has_no_weight = factor_bound.is_some() && sums.iter().all(|sum| sum.keeps_zeros(graph));

        let may_mask = |&id: &NodeId| match graph.node(id) {
            Node::Load { .. } => search.may_empty_rows(id),
            node => !search.masks.contains(&id) && node.operands().iter().any(|&it| search.fill(it).is_some()),
        };
        // Checking the factors reads the keys that are left out. That pays where other rows need them anyway.
        let moves = search.limits.iter().any(|limit| limit.sum.row != 0);
        let is_worth = !search.limits.is_empty() && (moves || factor_bound == Some(None));
        let skipping = if !is_worth || !has_no_weight {
            Skipping::Never
        } else if search.highest_fill.is_infinite() {
            Skipping::Always
        } else if search.is_whole && !graph.behind([score]).iter().any(may_mask) {
            Skipping::BesideLiveKeys
        } else {
            Skipping::Never
        };
        let floor = (skipping == Skipping::BesideLiveKeys).then_some(search.highest_fill / 2.0);
        let factor_bound = factor_bound.flatten().filter(|_| skipping != Skipping::Never).map(|bound| (product, bound));
        Self { limits: search.limits, skipping, floor, factor_bound, vanishing: Vec::new() }
    }

    /// Whether a key passes every limit if each of the predicates has its value.
    pub fn follows_from(&self, graph: &TileGraph, predicates: &[(NodeId, bool)], axes: [AxisId; 2]) -> bool {
        let mut search = Search::new(graph, axes);
        predicates.iter().for_each(|&(predicate, value)| search.condition(predicate, value, MAX_DEPTH));
        self.limits.iter().all(|limit| search.limits.iter().any(|own| own.sum == limit.sum))
    }
}

/// Whether a mask is still one after it is converted to `ty`.
fn has_wide_range(ty: ElementType) -> bool {
    matches!(ty, ElementType::BF16 | ElementType::F32 | ElementType::F64)
}

struct Search<'a> {
    graph: &'a TileGraph,
    rows: AxisId,
    keys: AxisId,
    limits: Vec<Limit>,
    /// The selections that were found to mask.
    masks: Vec<NodeId>,
    /// The highest constant of those that have limits.
    highest_fill: f64,
    /// The terms that are added to a score after it is masked.
    added: Vec<NodeId>,
    /// Whether the limits are the whole of their conditions, but for comparisons of segment ids.
    is_whole: bool,
    /// What those ids are computed from. A row is in its own segment, so they leave it a key.
    segment_ids: Vec<NodeId>,
}

impl<'a> Search<'a> {
    fn new(graph: &'a TileGraph, [rows, keys]: [AxisId; 2]) -> Self {
        let (limits, masks, added, segment_ids) = Default::default();
        Self { graph, rows, keys, limits, masks, highest_fill: f64::NEG_INFINITY, added, is_whole: true, segment_ids }
    }

    /// Whether masked scores stay far below the floor, given this bound on the first product's factors.
    fn stays_masked(&self, given: Option<(NodeId, f64)>) -> bool {
        let bounds = Bounds { graph: self.graph, given };
        let added: Option<f64> = self.added.iter().map(|&term| bounds.ceiling(term)).sum();
        added.is_some_and(|added| added <= -self.highest_fill.max(f32::MIN.into()) / 4.0)
    }

    fn is_uniform(&self, id: NodeId) -> bool {
        !self.graph.axes(id).intersects([self.rows, self.keys].into_iter().collect())
    }

    /// Whether this is a load by which a mask could leave a row no key.
    fn may_empty_rows(&self, id: NodeId) -> bool {
        matches!(self.graph.node(id), Node::Load { .. }) && !self.is_uniform(id) && !self.segment_ids.contains(&id)
    }

    /// Whether the two are one array of integers, at the row and at the key.
    fn are_segment_ids(&self, pair: [NodeId; 2]) -> bool {
        let graph = self.graph;
        let [a, b] = pair.map(|id| [self.rows, self.keys].map(|axis| graph.axes(id).contains(axis)));
        graph.origin(pair[0]) == graph.origin(pair[1])
            && graph.element_type(pair[0]).is_integer()
            && a[0] != a[1]
            && a == [b[1], b[0]]
    }

    fn fill(&self, id: NodeId) -> Option<f64> {
        self.graph.float_constant(id).filter(|&value| value <= MASKED_SCORE)
    }

    /// Visits a node that takes the score down with it if it is masked.
    fn score(&mut self, id: NodeId, depth: u32) {
        let (Node::Map { op, operands }, Some(depth)) = (self.graph.node(id), depth.checked_sub(1)) else { return };
        match (op, &operands[..]) {
            (Op::Convert, &[inner]) if has_wide_range(self.graph.element_type(id)) => self.score(inner, depth),
            (Op::Binary(BinaryOp::Add), &[a, b]) => {
                for (term, other) in [(a, b), (b, a)] {
                    let known = self.limits.len();
                    self.score(term, depth);
                    self.added.extend((self.limits.len() > known).then_some(other));
                }
            }
            (Op::Select, &[condition, a, b]) => {
                let (live, fill, value) = match (self.fill(a), self.fill(b)) {
                    (None, Some(fill)) => (a, fill, true),
                    (Some(fill), None) => (b, fill, false),
                    _ => return,
                };
                let known = self.limits.len();
                self.masks.push(id);
                self.condition(condition, value, MAX_DEPTH);
                self.score(live, depth);
                // A finite mask also overrides an infinite one inside it.
                if self.limits.len() > known {
                    self.highest_fill = self.highest_fill.max(fill);
                }
            }
            _ => {}
        }
    }

    /// Visits a predicate that must have `value` for the score to be live.
    fn condition(&mut self, id: NodeId, value: bool, depth: u32) {
        let constant = |id: NodeId| match self.graph.node(id) {
            Node::Constant(literal) => Some(literal.get_i64(0) != 0),
            _ => None,
        };
        let (Node::Map { op, operands }, Some(depth)) = (self.graph.node(id), depth.checked_sub(1)) else {
            return self.is_whole &= constant(id) == Some(value);
        };
        let needed: Vec<(NodeId, bool)> = match (op, &operands[..]) {
            (Op::Unary(UnaryOp::Not), &[a]) => vec![(a, !value)],
            (Op::Binary(BinaryOp::And), &[a, b]) if value => vec![(a, true), (b, true)],
            (Op::Binary(BinaryOp::Or), &[a, b]) if !value => vec![(a, false), (b, false)],
            (Op::Select, &[c, a, b]) if constant(b) == Some(!value) => vec![(c, true), (a, value)],
            (Op::Select, &[c, a, b]) if constant(a) == Some(!value) => vec![(c, false), (b, value)],
            (&Op::Compare { direction, .. }, &[a, b])
                if direction == if value { Direction::Eq } else { Direction::Ne } && self.are_segment_ids([a, b]) =>
            {
                return self.segment_ids.extend(self.graph.behind([a, b]));
            }
            (&Op::Compare { direction, .. }, &[a, b]) => match (self.as_number(a), self.is_zero(b), direction) {
                (Some(inner), true, Direction::Ne | Direction::Gt) => vec![(inner, value)],
                (Some(inner), true, Direction::Eq) => vec![(inner, !value)],
                _ => match self.limit(direction, [a, b], value) {
                    Some(sum) => return self.limits.push(Limit { node: id, value, sum }),
                    None => Vec::new(),
                },
            },
            _ => Vec::new(),
        };
        self.is_whole &= !needed.is_empty();
        needed.into_iter().for_each(|(id, value)| self.condition(id, value, depth));
    }

    /// The predicate of which `id` is the number 0 or 1.
    fn as_number(&self, id: NodeId) -> Option<NodeId> {
        let (graph, narrow) = (self.graph, self.graph.before_widening(id));
        let predicate = match graph.node(narrow) {
            _ if graph.element_type(narrow) == ElementType::Pred => Some(narrow),
            Node::Map { op: Op::Convert, operands } if graph.element_type(operands[0]) == ElementType::Pred => {
                Some(operands[0])
            }
            Node::Map { op: Op::Select, operands } => {
                (graph.float_constant(operands[1]) == Some(1.0) && self.is_zero(operands[2])).then_some(operands[0])
            }
            _ => None,
        };
        predicate.filter(|_| graph.element_type(id).bits() >= 16)
    }

    fn is_zero(&self, id: NodeId) -> bool {
        matches!(self.graph.node(id), Node::Constant(literal) if literal.element(0).iter().all(|&byte| byte == 0))
    }

    /// What is not negative where the comparison has `value`.
    fn limit(&self, direction: Direction, [a, b]: [NodeId; 2], value: bool) -> Option<Linear> {
        let (greater, less, is_strict) = match (direction, value) {
            (Direction::Ge, true) | (Direction::Lt, false) => (a, b, false),
            (Direction::Gt, true) | (Direction::Le, false) => (a, b, true),
            (Direction::Le, true) | (Direction::Gt, false) => (b, a, false),
            (Direction::Lt, true) | (Direction::Ge, false) => (b, a, true),
            _ => return None,
        };
        let difference = self.linear(greater, MAX_DEPTH)?.plus(self.linear(less, MAX_DEPTH)?, -1)?;
        difference.plus(Linear::constant(is_strict.into()), -1).filter(|sum| sum.key.abs() == 1)
    }

    fn linear(&self, id: NodeId, depth: u32) -> Option<Linear> {
        let (indexer, depth) = (self.graph.indexer(), depth.checked_sub(1)?);
        if !matches!(self.graph.element_type(id), ElementType::S32 | ElementType::S64) {
            return None;
        }
        let integer =
            |id: NodeId| if let Node::Constant(it) = self.graph.node(id) { Some(it.get_i64(0)) } else { None };
        let scaled = |id: NodeId, factor: i64| Linear::default().plus(self.linear(id, depth)?, factor);
        match self.graph.node(id) {
            Node::Constant(literal) => Some(Linear::constant(literal.get_i64(0))),
            &Node::Position(expr) if indexer.symbols(expr).is_empty() => {
                let tile: AxisSet = [self.rows, self.keys].into_iter().collect();
                let atoms = indexer.terms(expr).iter().filter(|term| !indexer.atom_axes(term.0).intersects(tile));
                (!indexer.irregular_axes(expr).intersects(tile)).then(|| Linear {
                    key: indexer.stride(expr, self.keys),
                    row: indexer.stride(expr, self.rows),
                    atoms: atoms.copied().collect(),
                    scalars: Vec::new(),
                    constant: indexer.offset(expr),
                    magnitude: indexer.magnitude(expr),
                })
            }
            _ if self.is_uniform(id) => {
                Some(Linear { scalars: vec![(id, 1)], magnitude: TAME_SCALAR, ..Linear::default() })
            }
            Node::Map { op, operands } => match (op, &operands[..]) {
                (Op::Convert, &[a]) => scaled(a, 1),
                (Op::Unary(UnaryOp::Negate), &[a]) => scaled(a, -1),
                (Op::Binary(BinaryOp::Add), &[a, b]) => scaled(a, 1)?.plus(self.linear(b, depth)?, 1),
                (Op::Binary(BinaryOp::Subtract), &[a, b]) => scaled(a, 1)?.plus(self.linear(b, depth)?, -1),
                (Op::Binary(BinaryOp::Multiply), &[a, b]) => match integer(a) {
                    Some(factor) => scaled(b, factor),
                    None => scaled(a, integer(b)?),
                },
                _ => None,
            },
            _ => None,
        }
    }
}

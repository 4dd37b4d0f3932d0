//! When a part's store may replace what the part loads.
//!
//! Values that elementwise operations connect lie in the same threads. So if the store is computed from the load, the
//! thread that replaces an element has read it, and no other needs it. The components of a complex number are loaded
//! and stored apart, so each must be computed from itself.

use hlofuse_hlo_ir::{BinaryOp, Op, UnaryOp};

use super::{Node, NodeId, Store, TileGraph};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Dependence {
    None,
    /// Simplifying the kernel might remove it, as from `x & 0`.
    Apparent,
    Sure,
}

/// That of a node's real component, and of its imaginary one.
type Dependences = [Dependence; 2];

const INDEPENDENT: Dependences = [Dependence::None; 2];

impl TileGraph {
    /// Whether every thread that needs an element of `input` has read it when `store` replaces it. The store must have
    /// the loads' offset and as many components.
    pub(crate) fn is_read_before_replaced(&self, input: usize, store: &Store) -> bool {
        let (value, is_only_store) = (store.targets[0].value, self.stores.len() == 1);
        if is_only_store && self.components(value) == 1 {
            return true;
        }
        (0..self.components(value)).all(|component| {
            let found = self.dependences_on(input, component);
            let (same, other) = (found[value.index()][component], found[value.index()][1 - component]);
            (is_only_store && other == Dependence::None)
                || (same == Dependence::Sure && self.stays_in_its_thread(input, store, &found))
        })
    }

    /// Whether `input` has one load, and nothing spreads what is loaded to other threads or blocks.
    fn stays_in_its_thread(&self, input: usize, store: &Store, found: &[Dependences]) -> bool {
        let is_dependent = |id: &NodeId| found[id.index()] != INDEPENDENT;
        let is_elementwise = |id| matches!(self.node(id), Node::Load { .. } | Node::Map { .. } | Node::Choose { .. });
        let needs_it = |other: &&Store| self.store_operands(other).iter().any(is_dependent);
        self.loads().filter(|load| load.0 == input).count() == 1
            && self.ids().filter(is_dependent).all(|id| is_elementwise(id) && self.axes(id) == store.axes)
            && self.indexer.all_axes() - self.local_axes() == store.axes
            && self.stores.iter().filter(needs_it).all(|other| other.axes == store.axes)
    }

    fn components(&self, id: NodeId) -> usize {
        if self.element_type(id).is_complex() { 2 } else { 1 }
    }

    /// How each node depends on one component of `input`.
    fn dependences_on(&self, input: usize, component: usize) -> Vec<Dependences> {
        let mut found = Vec::with_capacity(self.ids().len());
        for id in self.ids() {
            let mut own = INDEPENDENT;
            match self.node(id) {
                Node::Load { input: loaded, .. } if *loaded == input => own[component] = Dependence::Sure,
                _ => (0..self.components(id)).for_each(|at| own[at] = self.dependence(id, at, &found)),
            }
            found.push(own);
        }
        found
    }

    fn dependence(&self, id: NodeId, component: usize, found: &[Dependences]) -> Dependence {
        let of = |operand: &NodeId| self.passed_on(id, component, *operand, found[operand.index()]);
        let strongest = self.operands(id).iter().map(of).max().unwrap_or(Dependence::None);
        let is_constant = |id: &NodeId| matches!(self.node(*id), Node::Constant(_));
        let is_kept = match self.node(id) {
            Node::Map { op: Op::Select, operands } => {
                let is_data = matches!(self.node(operands[0]), Node::Load { .. }) && operands[1] != operands[2];
                is_data || operands[1..].iter().all(|operand| of(operand) == Dependence::Sure)
            }
            Node::Map { operands, .. } if self.element_type(id).component().is_float() => operands
                .iter()
                .all(|operand| self.element_type(*operand).component().is_float() || of(operand) == Dependence::None),
            Node::Map { op: Op::Binary(BinaryOp::Add), operands } => operands.iter().any(is_constant),
            _ => false,
        };
        if is_kept { strongest } else { strongest.min(Dependence::Apparent) }
    }

    /// What one component of `id` inherits from an operand with these `dependences`.
    fn passed_on(&self, id: NodeId, component: usize, operand: NodeId, dependences: Dependences) -> Dependence {
        let ([real, imaginary], same, other) = (dependences, dependences[component], dependences[1 - component]);
        match self.node(id) {
            Node::Map { op: Op::Unary(UnaryOp::Imag), .. } => imaginary,
            Node::Map { op: Op::Binary(BinaryOp::Complex), operands } if operands[component] == operand => real,
            Node::Map { op: Op::Binary(BinaryOp::Complex), .. } => Dependence::None,
            Node::Map { op: Op::Select, operands } if operands[0] == operand => real,
            Node::Map {
                op: Op::Unary(UnaryOp::Real | UnaryOp::Negate) | Op::Convert | Op::Copy | Op::Select, ..
            }
            | Node::Map { op: Op::Binary(BinaryOp::Add | BinaryOp::Subtract), .. }
            | Node::Choose { .. } => same,
            _ => same.max(other.min(Dependence::Apparent)),
        }
    }
}

//! How large the values of a chain can be at positions where no kernel computes them.

use hlofuse_hlo_ir::{BinaryOp, Op, UnaryOp};

use crate::graph::{Node, NodeId, TileGraph};

/// How deep the search goes into a value.
const MAX_DEPTH: u32 = 8;

/// Bounds on nodes. A node that has one is never NaN.
#[derive(Clone, Copy)]
pub(in crate::graph) struct Bounds<'a> {
    pub graph: &'a TileGraph,
    /// A product, and a bound on its factors' absolute values that is taken as given.
    pub given: Option<(NodeId, f64)>,
}

impl Bounds<'_> {
    /// A finite bound on the absolute value.
    pub fn magnitude(self, id: NodeId) -> Option<f64> {
        self.magnitude_within(id, MAX_DEPTH)
    }

    /// A finite bound from above, of at least 0. The value may be minus infinity, as a mask is.
    pub fn ceiling(self, id: NodeId) -> Option<f64> {
        self.ceiling_within(id, MAX_DEPTH)
    }

    fn ceiling_within(self, id: NodeId, depth: u32) -> Option<f64> {
        if self.graph.float_constant(id).is_some_and(|value| value <= 0.0) {
            return Some(0.0);
        }
        let depth = depth.checked_sub(1)?;
        let of = |operand| self.ceiling_within(operand, depth);
        let bound = match self.graph.node(id) {
            Node::Map { op, operands } if self.graph.element_type(id).is_float() => match (op, &operands[..]) {
                (Op::Convert, &[a]) => of(a)?,
                (Op::Select, &[_, a, b]) => of(a)?.max(of(b)?),
                (Op::Binary(BinaryOp::Add), &[a, b]) => of(a)? + of(b)?,
                _ => self.magnitude(id)?,
            },
            _ => self.magnitude(id)?,
        };
        self.in_range(id, bound).filter(|_| self.graph.element_type(id).bits() >= 16 || self.magnitude(id).is_some())
    }

    fn magnitude_within(self, id: NodeId, depth: u32) -> Option<f64> {
        use {BinaryOp::*, UnaryOp::*};
        let ty = self.graph.element_type(id);
        if !ty.component().is_float() {
            return Some(2f64.powi(ty.bits() as i32));
        }
        if let Some(value) = self.graph.float_constant(id) {
            return value.is_finite().then_some(value.abs());
        }
        let depth = depth.checked_sub(1)?;
        let of = |operand| self.magnitude_within(operand, depth);
        let bound = match self.graph.node(id) {
            &Node::Reduced { reduce, .. } => {
                let depth = self.graph.indexer().volume(self.graph.node(reduce).reduced_axes());
                depth as f64 * self.given.filter(|given| given.0 == reduce)?.1.powi(2)
            }
            Node::Map { op, operands } => match (op, &operands[..]) {
                (Op::Convert | Op::Unary(Abs | Negate), &[a]) => of(a)?,
                (Op::Unary(Tanh), &[a]) => of(a)?.min(1.0),
                (Op::Select, &[_, a, b]) | (Op::Binary(Maximum | Minimum), &[a, b]) => of(a)?.max(of(b)?),
                (Op::Binary(Add | Subtract), &[a, b]) => of(a)? + of(b)?,
                (Op::Binary(Multiply), &[a, b]) => of(a)? * of(b)?,
                (Op::Binary(Divide), &[a, b]) => of(a)? / self.graph.float_constant(b)?.abs(),
                _ => return None,
            },
            _ => return None,
        };
        self.in_range(id, bound)
    }

    /// The bound, if it leaves room for rounding in the node's type.
    fn in_range(self, id: NodeId, bound: f64) -> Option<f64> {
        let ty = self.graph.element_type(id);
        let fits = match ty.float_format() {
            Some(format) => format.sign_mask() != 0 && bound <= format.max_finite() / 2.0,
            None => !ty.is_complex(),
        };
        fits.then_some(bound)
    }
}

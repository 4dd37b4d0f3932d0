//! Finds the exponentials whose last bits nothing looks at, which can do with three instructions rather than eight.

use hlofuse_hlo_ir::{BinaryOp, ElementType, Op, UnaryOp};
use hlofuse_tiling::graph::{Combiner, Node, NodeId, TileGraph};
use rustc_hash::FxHashSet;

fn is_half(ty: ElementType) -> bool {
    matches!(ty, ElementType::F16 | ElementType::BF16)
}

/// Those that are only summed, or only go through plain arithmetic on their way to a 16-bit float.
pub(super) fn coarse_exponentials(graph: &TileGraph) -> FxHashSet<NodeId> {
    use BinaryOp::{Add, Divide, Multiply, Subtract};
    let is_exponential = |id| matches!(graph.node(id), Node::Map { op: Op::Unary(UnaryOp::Exp), .. });
    // By node, whether something needs all the bits of an `f32`.
    let mut is_needed = vec![false; graph.ids().len()];
    graph.stores().iter().flat_map(|store| &store.targets).for_each(|target| is_needed[target.value.index()] = true);
    let mut found = FxHashSet::default();
    for id in graph.ids().rev() {
        let ty = graph.element_type(id);
        let is_coarse = is_half(ty) || (ty == ElementType::F32 && !is_needed[id.index()]);
        found.extend((is_coarse && is_exponential(id)).then_some(id));
        let needed: Vec<NodeId> = match graph.node(id) {
            Node::Map { op: Op::Convert | Op::Binary(Add | Subtract | Multiply | Divide), .. } if is_coarse => continue,
            // Nothing cancels among exponentials, so their sum is as good as its worst term.
            Node::Reduce { combiner: Combiner::Binary(Add), inputs, inits, .. } if is_exponential(inputs[0]) => {
                inits.to_vec()
            }
            Node::Reduce { inputs, inits, .. } => [&inputs[..], inits].concat(),
            Node::Map { operands, .. } => operands.to_vec(),
            Node::Choose { inside, outside, .. } => vec![*inside, *outside],
            _ => continue,
        };
        needed.into_iter().for_each(|operand| is_needed[operand.index()] = true);
    }
    found
}

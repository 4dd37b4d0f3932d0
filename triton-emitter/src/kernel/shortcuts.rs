//! Finds the functions that can take a shorter sequence of instructions, because of what is done with their results.

use hlofuse_hlo_ir::{BinaryOp, ElementType, Op, UnaryOp};
use hlofuse_tiling::graph::{Combiner, Node, NodeId, TileGraph};
use rustc_hash::{FxHashMap, FxHashSet};

/// How a node is computed instead, and from which other.
#[derive(Clone, Copy)]
pub(super) enum Shortcut {
    /// An exponential whose last bits nothing looks at.
    CoarseExp(NodeId),
    /// `1 + tanh(x)`, as in a GELU, needs no care for small results of `tanh`.
    OnePlusTanh(NodeId),
}

/// A cluster's warps move in step, so memory hides little of their arithmetic. Elsewhere only activations gain.
pub(super) fn find(graph: &TileGraph, is_cluster: bool) -> FxHashMap<NodeId, Shortcut> {
    let operand_of = |id, function| match graph.node(id) {
        Node::Map { op: Op::Unary(op), operands } if *op == function => {
            Some(operands[0]).filter(|&operand| graph.element_type(operand) == graph.element_type(id))
        }
        _ => None,
    };
    let coarse = coarse_exponentials(graph);
    let exponential =
        |id| Some((id, Shortcut::CoarseExp(operand_of(id, UnaryOp::Exp).filter(|_| coarse.contains(&id))?)));
    let mut found = FxHashMap::from_iter(coarse.iter().filter(|_| is_cluster).filter_map(|&id| exponential(id)));
    for (sum, term) in graph.ids().filter_map(|id| Some((id, added_to_one(graph, id)?))) {
        found.extend(exponential(term));
        found.extend(operand_of(term, UnaryOp::Tanh).map(|operand| (sum, Shortcut::OnePlusTanh(operand))));
    }
    found
}

/// The other term, if the node adds 1 to a float that is computed as an `f32`.
fn added_to_one(graph: &TileGraph, id: NodeId) -> Option<NodeId> {
    let ty = graph.element_type(id);
    let is_one = |term| matches!(graph.node(term), Node::Constant(value) if value.get_f64(0) == 1.0);
    match graph.node(id) {
        Node::Map { op: Op::Binary(BinaryOp::Add), operands } if is_half(ty) || ty == ElementType::F32 => {
            let side = (0..2).find(|&side| graph.element_type(operands[side]) == ty && is_one(operands[1 - side]))?;
            Some(operands[side])
        }
        _ => None,
    }
}

fn is_half(ty: ElementType) -> bool {
    matches!(ty, ElementType::F16 | ElementType::BF16)
}

/// Those that are only summed, or only go through plain arithmetic on their way to a 16-bit float.
fn coarse_exponentials(graph: &TileGraph) -> FxHashSet<NodeId> {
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

//! Roughly how many issue slots one element of an operation takes.

use hlofuse_hlo_ir::{BinaryOp, ElementType, Module, Op, UnaryOp};

use crate::graph::{Combiner, Node, NodeId, TileGraph};

/// The slots of a node, apart from what it loads or reduces.
pub(crate) fn of_node(part: &TileGraph, id: NodeId) -> f64 {
    match part.node(id) {
        Node::Map { op: Op::Binary(BinaryOp::Divide | BinaryOp::Remainder), operands }
            if part.element_type(id).is_integer() && matches!(part.node(operands[1]), Node::Constant(_)) =>
        {
            6.0 * of_operation(&Op::Binary(BinaryOp::Multiply), part.element_type(id))
        }
        // With its two shifts, which have been counted, it is one instruction.
        Node::Map { op: Op::Binary(BinaryOp::Or), operands } if is_rotation(part, id, operands) => -1.0,
        Node::Map { op, operands } => {
            let types = operands.iter().chain([&id]).map(|&node| part.element_type(node));
            of_operation(op, types.max_by_key(|ty| ty.bits()).unwrap_or(ElementType::F32))
        }
        Node::Choose { guards, .. } => 1.0 + guards.len() as f64,
        Node::Position(_) | Node::Start { .. } => 2.0,
        Node::Load { .. } | Node::Constant(_) | Node::Reduce { .. } | Node::Reduced { .. } => 0.0,
        Node::Scan(_) | Node::Sort(_) => 0.0,
    }
}

/// Whether `halves` are one word shifted up and down, as in random numbers and hashes.
fn is_rotation(part: &TileGraph, id: NodeId, halves: &[NodeId]) -> bool {
    let shifted = |wanted: BinaryOp| {
        halves.iter().find_map(|&half| match part.node(half) {
            Node::Map { op: Op::Binary(op), operands } if *op == wanted => Some(operands[0]),
            _ => None,
        })
    };
    let [up, down] = [BinaryOp::ShiftLeft, BinaryOp::ShiftRightLogical].map(shifted);
    part.element_type(id).bits() == 32 && up.is_some() && up == down
}

/// The slots of an elementwise operation whose widest operand or result has type `ty`.
fn of_operation(op: &Op, ty: ElementType) -> f64 {
    use UnaryOp::*;
    let slots = match op {
        Op::Unary(Abs | Negate | Real | Imag) | Op::BitcastConvert => 0.25,
        Op::Unary(Exp | Exp2 | Rsqrt | Sqrt | Log) => 5.0,
        Op::Unary(Tanh | Logistic) => 12.0,
        Op::Unary(Not | Sign | IsFinite | Clz | Popcnt | Floor | Ceil | RoundNearestAfz | RoundNearestEven) => 2.0,
        Op::Unary(_) => 30.0,
        Op::Binary(BinaryOp::Divide) if ty.is_float() => 5.0,
        Op::Binary(BinaryOp::Divide | BinaryOp::Remainder) => 20.0,
        Op::Binary(BinaryOp::Power | BinaryOp::Atan2) => 60.0,
        Op::Binary(BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply) => 0.75,
        Op::Clamp => 2.0,
        Op::ReducePrecision { .. } => 8.0,
        _ => 1.0,
    };
    let width = if ty.component().bits() == 64 { 3.0 } else { 1.0 };
    slots * width * if ty.is_complex() { 4.0 } else { 1.0 }
}

/// The slots of combining two sets of values.
pub(crate) fn of_combiner(module: &Module, combiner: Combiner) -> f64 {
    let Combiner::Computation(id) = combiner else { return 1.0 };
    let arithmetic = module[id].iter().filter(|(_, instruction)| instruction.op.is_elementwise());
    let slots = arithmetic.filter_map(|(_, step)| Some(of_operation(&step.op, step.shape.as_array()?.element_type())));
    slots.sum::<f64>().max(1.0)
}

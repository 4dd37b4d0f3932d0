//! Lets attention skip the tiles that lie between segments, where several sequences are packed into one.
//!
//! Two positions with the same id are no further apart than the longest segment is long. Once the mask says so, it is a
//! sliding window whose width is known at run time, and chains skip tiles by it. That holds for any ids, sorted or not.

use hlofuse_hlo_ir::{BinaryOp, Computation, Direction, ElementType, InstrId, Instruction, Module, Op, UnaryOp};

use super::rebuilt;
use super::split::binary_reducer;
use super::writer::Writer;

/// A shorter sequence has too few tiles to pay for finding the width.
const LEAST_LENGTH: i64 = 256;

pub(super) fn bound_segments(module: &mut Module, computation: &Computation) -> Option<Computation> {
    computation.ids().find(|&id| compared_positions(computation, id).is_some())?;
    let greatest = module.add_computation(binary_reducer(BinaryOp::Maximum, ElementType::S32));
    Some(rebuilt(computation, |builder, id, original| {
        let Some(pair) = compared_positions(computation, id) else { return builder.push(original) };
        let (mut w, mask) = (Writer { builder, original: &original }, original.shape.leaves()[0]);
        let (same, numbers) =
            (w.push(original.op.clone(), mask.clone(), &original.operands), mask.with_element_type(ElementType::S32));
        let [a, b] = pair.map(|dim| w.push(Op::Iota { dim }, numbers.clone(), &[]));
        let (ahead, behind) = (w.binary(BinaryOp::Subtract, a, b), w.binary(BinaryOp::Subtract, b, a));
        let (apart, zeros) =
            (w.push(Op::Unary(UnaryOp::Abs), numbers.clone(), &[ahead]), w.filled(ElementType::S32, mask.dims(), 0));
        let spans = w.push(Op::Select, numbers.clone(), &[same, apart, zeros]);
        let longest = w.sum(spans, pair, greatest);
        let width = w.broadcast(longest, mask.dims(), (0..mask.rank()).filter(|dim| !pair.contains(dim)));
        [ahead, behind].into_iter().fold(same, |so_far, distance| {
            let is_near =
                w.push(Op::Compare { direction: Direction::Le, total_order: false }, mask.clone(), &[distance, width]);
            w.binary(BinaryOp::And, so_far, is_near)
        })
    }))
}

/// The two dimensions, ascending, if the instruction tests every pair of one array's integers and a dot has such pairs too.
fn compared_positions(computation: &Computation, id: InstrId) -> Option<[usize; 2]> {
    let (Op::Compare { direction: Direction::Eq, .. }, &[a, b]) = (&computation[id].op, &computation[id].operands[..])
    else {
        return None;
    };
    let (Op::Broadcast { dims: left }, Op::Broadcast { dims: right }) = (&computation[a].op, &computation[b].op) else {
        return None;
    };
    let mut differing = left.iter().zip(right).filter(|(left, right)| left != right);
    let (&first, &second) = differing.next().filter(|_| differing.next().is_none())?;
    let array = computation[a].shape.as_array()?;
    let length = array.dims()[first];
    let has_pairs = |dot: &Instruction| {
        matches!(dot.op, Op::Dot(_)) && dot.shape.leaves()[0].dims().iter().filter(|&&size| size == length).count() > 1
    };
    let is_mask = computation[a].operands == computation[b].operands
        && array.element_type().is_integer()
        && (LEAST_LENGTH..=i32::MAX.into()).contains(&length);
    (is_mask && computation.iter().any(|(_, it)| has_pairs(it))).then_some([first.min(second), first.max(second)])
}

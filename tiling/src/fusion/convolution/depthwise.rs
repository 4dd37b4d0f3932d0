//! A depthwise convolution with a small window, or one of a single channel, is a stencil: a weighted sum of shifted arrays.
//!
//! Written out, its loads are all in flight at once and meet in L1, and it fuses like any elementwise work.

use hlofuse_hlo_ir::{
    ArrayShape, BinaryOp, Computation, Convolution, Dims, ElementType, InstrId, Op, PadDim, SliceDim,
};

use crate::fusion::rebuilt;
use crate::fusion::writer::Writer;

const MAX_TAPS: i64 = 27;
/// The weights of a single channel are scalars, which take no vector registers.
const MAX_SCALAR_TAPS: i64 = 49;
/// From this many results on, a further launch is a small part of the time.
const LARGE_RESULT: i64 = 1 << 22;

pub(in crate::fusion) fn unroll_depthwise(computation: &Computation) -> Option<Computation> {
    computation.ids().find(|&id| is_stencil(computation, id))?;
    Some(rebuilt(computation, |builder, id, original| match &original.op {
        Op::Convolution(convolution) if is_stencil(computation, id) => {
            stencil(Writer { builder, original: &original }, convolution)
        }
        _ => builder.push(original),
    }))
}

fn is_stencil(computation: &Computation, id: InstrId) -> bool {
    use ElementType::{BF16, F16, F32};
    let Op::Convolution(convolution) = &computation[id].op else { return false };
    let arrays =
        [computation[id].operands[0], computation[id].operands[1], id].map(|id| computation[id].shape.leaves()[0]);
    let (groups, dims) = (convolution.feature_group_count, &convolution.dims);
    convolution.batch_group_count == 1
        && [arrays[0].dims()[dims.input_feature], arrays[2].dims()[dims.output_feature]] == [groups; 2]
        && arrays[1].element_count() / groups <= if groups == 1 { MAX_SCALAR_TAPS } else { MAX_TAPS }
        && arrays.iter().all(|array| matches!(array.element_type(), BF16 | F16 | F32) && array.element_count() > 0)
}

fn stencil(mut w: Writer, convolution: &Convolution) -> InstrId {
    let (dims, window, result) = (&convolution.dims, &convolution.window, w.original.shape.leaves()[0]);
    let mut order = vec![0; result.rank()];
    let roles = [(dims.output_batch, dims.input_batch), (dims.output_feature, dims.input_feature)];
    for (output, input) in
        roles.into_iter().chain(dims.output_spatial.iter().copied().zip(dims.input_spatial.iter().copied()))
    {
        order[output] = input;
    }
    let (input, mut kernel) = (w.transposed(w.original.operands[0], order), w.original.operands[1]);
    let is_worth_a_copy = result.element_count() >= LARGE_RESULT && convolution.feature_group_count > 1;
    if is_worth_a_copy && w.is_minor(input, dims.output_feature) && !w.is_minor(kernel, dims.kernel_output_feature) {
        // Threads then load each tap's weights as vectors. Tap by tap, fusion would find it no loss to undo the copy.
        let turned = w.with_minor(kernel, dims.kernel_output_feature);
        kernel = w.push(Op::OptBarrier, w.array(turned), &[turned]);
    }
    let (zero, mut sum) = (w.filled(w.array(input).element_type(), &[], 0), None);
    for number in 0..window.iter().map(|dim| dim.size).product() {
        let (mut rest, mut weights) = (number, kernel);
        let mut padding = vec![PadDim::default(); result.rank()];
        let mut slices = Vec::from_iter(result.dims().iter().map(|&limit| SliceDim { start: 0, limit, stride: 1 }));
        for ((dim, &axis), &of_kernel) in window.iter().zip(&dims.output_spatial).zip(&dims.kernel_spatial).rev() {
            let tap = rest % dim.size;
            rest /= dim.size;
            let own = if dim.reversed { dim.size - 1 - tap } else { tap };
            weights = w.slice(weights, of_kernel, own..own + 1);
            let (limit, low) =
                ((result.dims()[axis] - 1) * dim.stride + 1, dim.padding_low - tap * dim.window_dilation);
            let high = limit - low - ((w.dims(input)[axis] - 1) * dim.base_dilation + 1);
            padding[axis] = PadDim { low, high, interior: dim.base_dilation - 1 };
            slices[axis] = SliceDim { start: 0, limit, stride: dim.stride };
        }
        let (reach, ty) = (Dims::from_iter(slices.iter().map(|dim| dim.limit)), w.array(input).element_type());
        let shifted = w.push(Op::Pad { dims: padding }, ArrayShape::new(ty, reach), &[input, zero]);
        let shifted = w.push(Op::Slice { dims: slices }, result.with_element_type(ty), &[shifted]);
        let shifted = w.converted(shifted, ElementType::F32);
        let weights = w.reshape(weights, &[convolution.feature_group_count]);
        let weights = w.converted(weights, ElementType::F32);
        let weights = w.broadcast(weights, result.dims(), [dims.output_feature]);
        let term = w.binary(BinaryOp::Multiply, shifted, weights);
        // A sum starts at +0.
        let so_far = sum.unwrap_or_else(|| w.filled(ElementType::F32, result.dims(), 0));
        sum = Some(w.binary(BinaryOp::Add, term, so_far));
    }
    w.converted(sum.expect("a window has a tap"), result.element_type())
}

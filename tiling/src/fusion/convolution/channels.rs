//! Gives a convolution rows of channels that can be copied in bulk: whole units of 16 bytes, and not too few.

use hlofuse_hlo_ir::{Axes, BinaryOp, ElementType, Gather, InstrId, Op, Shape, WindowDim};

use super::{Conv, Convolver};
use crate::schedule::padded;

const UNIT_BITS: i64 = 128;
/// With fewer bits of channels than one matrix instruction takes, neighbouring pixels are taken in, up to this many.
const LEAST_BITS: i64 = 256;
/// The widest row of a tile.
const ROW_BITS: i64 = 1024;
const MOST_CHANNELS: i64 = 256;

impl Convolver<'_> {
    fn bits(&self, value: InstrId) -> i64 {
        self.w.array(value).element_type().bits().into()
    }

    /// The elements that `dim` lacks for a whole number of units.
    pub(super) fn missing(&self, value: InstrId, dim: usize) -> i64 {
        (-self.w.dims(value)[dim]).rem_euclid(UNIT_BITS / self.bits(value))
    }

    /// The result by way of another convolution, if this one's channels need that.
    pub(super) fn with_aligned_channels(&mut self, conv: &Conv) -> Option<InstrId> {
        let (last, is_gradient) = (conv.last(), conv.is_weight_gradient());
        let (dim, row) = (if is_gradient { 0 } else { last }, conv.window[last - 2]);
        let channels = self.w.dims(conv.input)[dim];
        // Along a row of the image, the short index must go from each pixel to the next.
        let (short, step) =
            if is_gradient { (conv.sizes[last - 2], row.stride) } else { (row.size, row.window_dilation) };
        let is_few = channels * self.bits(conv.input) < LEAST_BITS && short * channels <= MOST_CHANNELS;
        if is_few && short > 1 && step == 1 && row.base_dilation == 1 {
            return Some(if is_gradient { self.gradient_of_pixel_runs(conv) } else { self.of_pixel_runs(conv) });
        }

        let (mut missing, outputs) =
            (self.missing(conv.input, dim), if is_gradient { self.missing(conv.kernel, last) } else { 0 });
        if missing + outputs == 0 {
            return None;
        }
        // They are copied anyway, and TMA is slow to fill rows that end before their tile does.
        if missing > 0 && channels * self.bits(conv.input) < ROW_BITS {
            missing = missing.max(padded(channels) - channels);
        }
        let input = self.w.padded(conv.input, dim, [0, missing]);
        if !is_gradient {
            let kernel = self.w.padded(conv.kernel, last - 1, [0, missing]);
            return Some(self.convolve(Conv { input, kernel, ..conv.clone() }));
        }
        let kernel = self.w.padded(conv.kernel, last, [0, outputs]);
        let result = self.convolve(Conv { input, kernel, ..conv.clone() });
        let result = self.w.slice(result, 0, 0..channels);
        Some(self.w.slice(result, last, 0..self.w.dims(conv.kernel)[last]))
    }

    /// Images whose rows hold `count` runs of `length` pixels, `step` pixels apart, as their pixels' channels.
    fn pixel_runs(&mut self, images: InstrId, padding: i64, [count, step, length]: [i64; 3]) -> InstrId {
        let dims = self.w.dims(images);
        let (row, width, channels) = (dims.len() - 2, dims[dims.len() - 2], dims[dims.len() - 1]);
        let reach = (count - 1) * step + length;
        let padded = self.w.padded(images, row, [padding, reach - padding - width]);
        let flat = self.w.regrouped(padded, row..row + 2, &[reach * channels]);
        if step == length {
            return self.w.regrouped(flat, row..row + 1, &[count, length * channels]);
        }
        let numbers = self.w.push(Op::Iota { dim: 0 }, Shape::array(ElementType::S32, [count]), &[]);
        let stride = self.w.filled(ElementType::S32, &[count], step * channels);
        let starts = self.w.binary(BinaryOp::Multiply, numbers, stride);
        let gather = Gather {
            offset_dims: (0..row).chain([row + 1]).collect(),
            start_index_map: Axes::from_slice(&[row]),
            index_vector_dim: 1,
            slice_sizes: dims[..row].iter().copied().chain([length * channels]).collect(),
            ..Gather::default()
        };
        let shape =
            Shape::array(self.w.array(images).element_type(), [&dims[..row], &[count, length * channels]].concat());
        self.w.push(Op::Gather(gather.into()), shape, &[flat, starts])
    }

    /// The taps along a row become channels.
    fn of_pixel_runs(&mut self, conv: &Conv) -> InstrId {
        let (last, mut window) = (conv.last(), conv.window.clone());
        let row = std::mem::take(&mut window[last - 2]);
        let input = self.pixel_runs(conv.input, row.padding_low, [conv.sizes[last - 2], row.stride, row.size]);
        let kernel = self.w.regrouped(conv.kernel, last - 2..last, &[1, self.w.dims(input)[last]]);
        self.convolve(Conv { input, kernel, window, ..conv.clone() })
    }

    /// The result's positions along a row become channels.
    fn gradient_of_pixel_runs(&mut self, conv: &Conv) -> InstrId {
        let (last, mut window, mut sizes) = (conv.last(), conv.window.clone(), conv.sizes.clone());
        let (row, taps) = (window[last - 2], std::mem::replace(&mut sizes[last - 2], 1));
        window[last - 2] = WindowDim { size: row.size, ..WindowDim::default() };
        let swapped = || [last].into_iter().chain(1..last).chain([0]);
        let images = self.w.transposed(conv.input, swapped());
        let runs = self.pixel_runs(images, row.padding_low, [row.size, row.window_dilation, taps]);
        let input = self.w.transposed(runs, swapped());
        let result = self.convolve(Conv { input, window, sizes, ..conv.clone() });
        let result = self.w.regrouped(result, last - 1..last, &[]);
        let result = self.w.regrouped(result, 0..1, &[taps, self.w.dims(conv.input)[0]]);
        self.w.transposed(result, (1..last).chain([0, last]))
    }
}

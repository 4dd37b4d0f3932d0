//! The attributes that variants of [`Op`](crate::Op) hold.

use crate::keyword::keywords;
use crate::{Attribute, Axes, ComputationId, Dims, OtherOpcode, Shape};

keywords! {
    /// The relation that a comparison tests.
    pub enum Direction {
        Eq = "EQ",
        Ne = "NE",
        Ge = "GE",
        Gt = "GT",
        Le = "LE",
        Lt = "LT",
    }
}

keywords! {
    /// XLA's coarse class of a fusion.
    pub enum FusionKind {
        Loop = "kLoop",
        Input = "kInput",
        Output = "kOutput",
        Custom = "kCustom",
    }
}

keywords! {
    /// How exactly a dot or convolution must treat an operand.
    #[derive(Default)]
    pub enum Precision {
        #[default]
        Default = "default",
        High = "high",
        Highest = "highest",
    }
}

keywords! {
    /// A dot's operand types and accumulator type, stated outright.
    #[non_exhaustive]
    pub enum DotAlgorithm {
        AnyF8AnyF8F32 = "dot_any_f8_any_f8_f32",
        AnyF8AnyF8F32FastAccum = "dot_any_f8_any_f8_f32_fast_accum",
        F16F16F16 = "dot_f16_f16_f16",
        F16F16F32 = "dot_f16_f16_f32",
        Bf16Bf16Bf16 = "dot_bf16_bf16_bf16",
        Bf16Bf16F32 = "dot_bf16_bf16_f32",
        Bf16Bf16F32X3 = "dot_bf16_bf16_f32_x3",
        Bf16Bf16F32X6 = "dot_bf16_bf16_f32_x6",
        Tf32Tf32F32 = "dot_tf32_tf32_f32",
        Tf32Tf32F32X3 = "dot_tf32_tf32_f32_x3",
        F32F32F32 = "dot_f32_f32_f32",
        F64F64F64 = "dot_f64_f64_f64",
        Bf16Bf16F32X9 = "dot_bf16_bf16_f32_x9",
        Bf16Bf16Fp8X3 = "dot_bf16_bf16_fp8x3",
        Bf16Bf16Fp8X4 = "dot_bf16_bf16_fp8x4",
    }
}

keywords! {
    /// What an `rng` draws from.
    pub enum Distribution {
        Uniform = "rng_uniform",
        Normal = "rng_normal",
    }
}

keywords! {
    /// The generator of an `rng-bit-generator`. As on XLA's GPUs, the default is Philox.
    pub enum RngAlgorithm {
        Default = "rng_default",
        ThreeFry = "rng_three_fry",
        Philox = "rng_philox",
    }
}

/// The indices `start`, `start + stride`, ... below `limit` of one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SliceDim {
    /// The first index.
    pub start: i64,
    /// The end, exclusive.
    pub limit: i64,
    /// The step, at least 1.
    pub stride: i64,
}

/// The padding of one dimension.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PadDim {
    /// Elements added before the first; negative removes.
    pub low: i64,
    /// Elements added after the last; negative removes.
    pub high: i64,
    /// Elements added between neighbours.
    pub interior: i64,
}

/// One dimension of a sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowDim {
    /// The elements the window covers.
    pub size: i64,
    /// The step between windows.
    pub stride: i64,
    /// Padding before the dilated input.
    pub padding_low: i64,
    /// Padding after the dilated input.
    pub padding_high: i64,
    /// `lhs_dilate`: the spacing given to the input's elements.
    pub base_dilation: i64,
    /// `rhs_dilate`: the spacing of the window's elements.
    pub window_dilation: i64,
    /// `rhs_reversal`: whether a convolution's kernel is read backwards.
    pub reversed: bool,
}

impl Default for WindowDim {
    /// A window of one element that visits every element.
    fn default() -> Self {
        Self {
            size: 1,
            stride: 1,
            padding_low: 0,
            padding_high: 0,
            base_dilation: 1,
            window_dilation: 1,
            reversed: false,
        }
    }
}

/// The attributes of `dot` and `scaled-dot`. The result has the batch, then the left, then the right free dimensions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dot {
    /// The left operand's batch dimensions.
    pub lhs_batch: Axes,
    /// The left operand's contracted dimensions.
    pub lhs_contracting: Axes,
    /// The right operand's batch dimensions, paired with `lhs_batch`.
    pub rhs_batch: Axes,
    /// The right operand's contracted dimensions, paired with `lhs_contracting`.
    pub rhs_contracting: Axes,
    /// The precision of each operand.
    pub precision: [Precision; 2],
    /// The algorithm, if one is demanded.
    pub algorithm: Option<DotAlgorithm>,
}

impl Dot {
    /// The dot of operands in which contracted dimension number `position` has become two: blocks, which are one more
    /// batch dimension, and the elements of a block.
    pub fn with_depth_in_blocks(&self, position: usize) -> Self {
        let mut blocked = self.clone();
        let Self { lhs_batch, lhs_contracting, rhs_batch, rhs_contracting, .. } = &mut blocked;
        for (batch, contracting) in [(lhs_batch, lhs_contracting), (rhs_batch, rhs_contracting)] {
            let dim = contracting[position];
            batch.iter_mut().chain(contracting).filter(|other| **other >= dim).for_each(|other| *other += 1);
            batch.push(dim);
        }
        blocked
    }

    /// The dimensions of a left operand of this rank that are neither batch nor contracted, ascending.
    pub fn lhs_free(&self, rank: usize) -> Axes {
        (0..rank).filter(|axis| !self.lhs_batch.contains(axis) && !self.lhs_contracting.contains(axis)).collect()
    }

    /// The dimensions of a right operand of this rank that are neither batch nor contracted, ascending.
    pub fn rhs_free(&self, rank: usize) -> Axes {
        (0..rank).filter(|axis| !self.rhs_batch.contains(axis) && !self.rhs_contracting.contains(axis)).collect()
    }

    /// Whether `f32` operands of these dimensions are rounded to TF32 unless numerics are strict: at default precision,
    /// and only where tensor cores can gain from it. The shape alone decides, so that no schedule changes the accuracy.
    pub fn suits_tf32(&self, lhs: &[i64], rhs: &[i64]) -> bool {
        let size = |dims: &[i64], axes: &[usize]| axes.iter().map(|&axis| dims[axis]).fold(1, i64::saturating_mul);
        let m = size(lhs, &self.lhs_free(lhs.len()));
        let n = size(rhs, &self.rhs_free(rhs.len()));
        let k = size(lhs, &self.lhs_contracting);
        suits_tf32(self.precision, [m, n, k])
    }
}

/// The attributes of `ragged-dot`: a dot in which one dimension of the left operand is cut into groups, whose sizes
/// are data. A negative size counts as 0, and what lies beyond the last group as zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RaggedDot {
    /// The dimensions and precision of the product.
    pub dot: Dot,
    /// The left operand's dimension that is cut.
    pub lhs_ragged: usize,
    /// For [`Ragged::Rows`], the right operand's dimension that has an entry for each group.
    pub rhs_group: Option<usize>,
}

/// The role of a ragged dimension in its dot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ragged {
    /// It is free, and each group meets its own right operand.
    Rows,
    /// It is contracted, and the result has a first dimension for the groups.
    Depth,
    /// It is a batch dimension, and the groups change nothing.
    Batch,
}

impl RaggedDot {
    /// The role of the ragged dimension.
    pub fn kind(&self) -> Ragged {
        match [&self.dot.lhs_batch, &self.dot.lhs_contracting].map(|axes| axes.contains(&self.lhs_ragged)) {
            [true, _] => Ragged::Batch,
            [_, true] => Ragged::Depth,
            _ => Ragged::Rows,
        }
    }

    /// The dimensions of a left operand of this rank along which the groups' sizes may vary: those of the batch, and
    /// those of the ragged one's role that come before it.
    pub fn leading(&self, rank: usize) -> Axes {
        let peers =
            if self.kind() == Ragged::Depth { self.dot.lhs_contracting.clone() } else { self.dot.lhs_free(rank) };
        self.dot.lhs_batch.iter().copied().chain(peers).take_while(|&axis| axis != self.lhs_ragged).collect()
    }
}

fn suits_tf32(precision: [Precision; 2], [m, n, k]: [i64; 3]) -> bool {
    precision == [Precision::Default; 2] && m.min(n) >= 4 && m.max(n) >= 16 && k >= 8
}

/// The role of each dimension of a convolution's input, kernel and output.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ConvolutionDims {
    /// The input's `b`.
    pub input_batch: usize,
    /// The input's `f`.
    pub input_feature: usize,
    /// The input's `0`, `1`, ...
    pub input_spatial: Axes,
    /// The kernel's `i`.
    pub kernel_input_feature: usize,
    /// The kernel's `o`.
    pub kernel_output_feature: usize,
    /// The kernel's `0`, `1`, ...
    pub kernel_spatial: Axes,
    /// The output's `b`.
    pub output_batch: usize,
    /// The output's `f`.
    pub output_feature: usize,
    /// The output's `0`, `1`, ...
    pub output_spatial: Axes,
}

/// The attributes of `convolution`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// The window, one entry for each spatial dimension.
    pub window: Vec<WindowDim>,
    /// The roles of the dimensions.
    pub dims: ConvolutionDims,
    /// The groups that the features are split into.
    pub feature_group_count: i64,
    /// The groups that the batch is split into.
    pub batch_group_count: i64,
    /// The precision of each operand.
    pub precision: [Precision; 2],
}

impl Convolution {
    /// As [`Dot::suits_tf32`], for the matrix product of one group, given the dimensions of the kernel and the result.
    pub fn suits_tf32(&self, kernel: &[i64], result: &[i64]) -> bool {
        let beside = |dims: &[i64], feature: usize| {
            dims.iter().enumerate().filter(|dim| dim.0 != feature).fold(1i64, |size, dim| size.saturating_mul(*dim.1))
        };
        let n = result[self.dims.output_feature] / (self.feature_group_count * self.batch_group_count).max(1);
        let (m, k) = (beside(result, self.dims.output_feature), beside(kernel, self.dims.kernel_output_feature));
        suits_tf32(self.precision, [m, n, k])
    }
}

/// The attributes of `gather`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Gather {
    /// The result's dimensions that index into a slice.
    pub offset_dims: Axes,
    /// The operand's dimensions whose slice has size 1 and is dropped.
    pub collapsed_slice_dims: Axes,
    /// The operand's dimension that each component of an index vector addresses.
    pub start_index_map: Axes,
    /// The operand's batch dimensions.
    pub operand_batching_dims: Axes,
    /// The indices' batch dimensions, paired with `operand_batching_dims`.
    pub start_indices_batching_dims: Axes,
    /// The indices' dimension that holds index vectors; their rank means an implicit last one of size 1.
    pub index_vector_dim: usize,
    /// The size of a slice in each dimension of the operand.
    pub slice_sizes: Dims,
    /// A promise that the indices ascend.
    pub indices_are_sorted: bool,
}

/// The attributes of `scatter`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    /// The updates' dimensions that index into a window.
    pub update_window_dims: Axes,
    /// The operand's dimensions whose window has size 1 and is absent from the updates.
    pub inserted_window_dims: Axes,
    /// The operand's dimension that each component of an index vector addresses.
    pub scatter_dims_to_operand_dims: Axes,
    /// The operand's batch dimensions.
    pub input_batching_dims: Axes,
    /// The indices' batch dimensions, paired with `input_batching_dims`.
    pub scatter_indices_batching_dims: Axes,
    /// The indices' dimension that holds index vectors; their rank means an implicit last one of size 1.
    pub index_vector_dim: usize,
    /// A promise that the indices ascend.
    pub indices_are_sorted: bool,
    /// A promise that no element is updated twice.
    pub unique_indices: bool,
    /// Takes the current values, then the updates, and gives the new values.
    pub combiner: ComputationId,
}

impl Scatter {
    /// The dimensions of updates of this rank: those that pick an index vector, and then those of its window.
    pub(crate) fn update_dims_by_window(&self, rank: usize) -> Axes {
        let picking = (0..rank).filter(|dim| !self.update_window_dims.contains(dim));
        picking.chain(self.update_window_dims.iter().copied()).collect()
    }
}

/// A part of an instruction's result that shares its buffer with a part of an operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OperandAlias {
    /// The tuple indices into the result.
    pub output_index: Axes,
    /// The operand's position.
    pub operand: usize,
    /// The tuple indices into the operand.
    pub operand_index: Axes,
}

/// The attributes of `custom-call`. Its arguments for the callee are in the instruction's backend config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct CustomCall {
    /// The name of the function.
    pub target: String,
    /// Whether the call must run even if its result is unused.
    pub has_side_effect: bool,
    /// The shape, with layout, that each operand must arrive in.
    pub operand_layouts: Option<Vec<Shape>>,
    /// The results that overwrite operands.
    pub aliases: Vec<OperandAlias>,
    /// The computations handed to the callee.
    pub called: Vec<ComputationId>,
    /// The remaining attributes, such as `api_version` and `window`.
    pub attributes: Vec<Attribute>,
}

impl CustomCall {
    /// A call of `target` with no other attribute.
    pub fn new(target: impl Into<String>) -> Self {
        Self { target: target.into(), ..Self::default() }
    }
}

/// An operation that is only carried along, so that a compiler can refuse it by name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct OtherOp {
    /// Which operation.
    pub opcode: OtherOpcode,
    /// Its attributes but `to_apply`.
    pub attributes: Vec<Attribute>,
    /// Its `to_apply`.
    pub called: Option<ComputationId>,
}

impl OtherOp {
    /// An operation that calls no computation. `attributes` are in the order of their names.
    pub fn new(opcode: OtherOpcode, attributes: Vec<Attribute>) -> Self {
        Self { opcode, attributes, called: None }
    }
}

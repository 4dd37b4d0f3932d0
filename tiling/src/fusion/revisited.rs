//! Reductions whose results go back to every element that they came from, as in a softmax or a norm.
//!
//! Splitting such a reduction reads its input twice. It is better left whole while a cluster can hold it.

use hlofuse_hlo_ir::{ArrayShape, Axes, Computation, Op};
use hlofuse_stream_executor::DeviceDescription;
use rustc_hash::{FxHashMap, FxHashSet};

/// The most elements that one block holds at once. Up to here, a block is quicker than a second launch.
pub(super) const BLOCK_ELEMENTS: i64 = 1 << 15;

/// The shapes of a computation's revisited reductions. Any other reduction of such a shape can share their kernel.
pub(super) struct Revisited {
    /// The dimensions of the input, and those of them that are reduced.
    shapes: FxHashSet<(Vec<i64>, Axes)>,
    cluster: i64,
}

impl Revisited {
    pub fn new(computation: &Computation, device: &DeviceDescription) -> Self {
        let elements = |id| computation[id].shape.leaves().first().map_or(0, |array| array.element_count());
        // By instruction, the most elements that each of its own is spread over.
        let (mut reach, mut found) = (vec![0; computation.len()], FxHashMap::default());
        for (id, instruction) in computation.iter().rev() {
            let own = if let Op::Broadcast { .. } = instruction.op { elements(id) } else { 0 }.max(reach[id.index()]);
            for &operand in &instruction.operands {
                if matches!(instruction.op, Op::Broadcast { .. }) || elements(operand) == elements(id) {
                    reach[operand.index()] = own.max(reach[operand.index()]);
                }
            }
            if let Op::Reduce { dims, .. } = &instruction.op
                && let Some(input) = computation[instruction.operands[0]].shape.as_array()
                && own >= input.element_count()
            {
                found.insert((instruction.operands[0], shape_of(input, dims.iter().copied())), input);
            }
        }
        let mut shapes = FxHashSet::default();
        for ((operand, shape @ (_, reduced)), input) in &found {
            // No kernel holds both the rows and the columns of one array, so there the columns give way.
            let is_of_rows = input.layout().minor_to_major.first().is_none_or(|minor| reduced.contains(minor));
            if is_of_rows || !found.contains_key(&(*operand, shape_across(input, reduced))) {
                shapes.insert(shape.clone());
            }
        }
        Self { shapes, cluster: device.max_cluster_size.into() }
    }

    /// The most elements of this reduction's input that a kernel holds at once.
    pub fn capacity(&self, input: &ArrayShape, reduced: &[usize]) -> i64 {
        BLOCK_ELEMENTS * if self.shapes.contains(&shape_of(input, reduced.iter().copied())) { self.cluster } else { 1 }
    }

    /// Whether this reduction runs across the rows of a revisited one, so that its kernel's blocks hold whole rows.
    pub fn is_across_rows(&self, input: &ArrayShape, reduced: &[usize]) -> bool {
        self.shapes.contains(&shape_across(input, reduced))
    }
}

fn shape_of(input: &ArrayShape, reduced: impl Iterator<Item = usize>) -> (Vec<i64>, Axes) {
    let mut reduced: Axes = reduced.collect();
    reduced.sort_unstable();
    (input.dims().to_vec(), reduced)
}

/// The shape of the reduction of the other dimensions.
fn shape_across(input: &ArrayShape, reduced: &[usize]) -> (Vec<i64>, Axes) {
    shape_of(input, (0..input.rank()).filter(|dim| !reduced.contains(dim)))
}

//! A ragged dot as a grouped GEMM: one batched dot over *tiles* of rows, none of which is for two groups.
//!
//! With groups of 5, 0 and 2 rows and tiles of 4, the tiles start at rows 0, 4 and 5, for groups 0, 0 and 2. How many
//! there are depends on the data, but each group wastes less than one, so `rows / height + groups` are enough. Each
//! tile's rows, and its group's matrix, are gathers that fuse into the dot as offsets. So the work grows with the rows,
//! and not with the rows times the groups.
//!
//! A last gather brings the tiles' rows back into order, which is free if it fuses into a user. A result that goes to
//! memory as it is would take a further pass for that, so there each tile scatters its own rows.

use super::ops::index_type;
use super::tensor::Tensor;
use crate::{
    ArrayShape, Axes, BinaryOp, Computation, ComputationId, Dot, ElementType, Gather, InstrId, Instruction, Op, Ragged,
    RaggedDot, Scatter, Shape,
};

/// The rows of a tensor-core tile, and the fewest that one instruction takes.
const FULL_TILE: i64 = 128;
const LEAST_TILE: i64 = 16;
/// Up to this many groups, it takes less time to try each partial product for each group than to scatter them.
const MAX_MASKED_SUMS: i64 = 32;

/// `x` with its axes in the order of `runs`, and each run made one dimension.
fn regrouped<'s, const N: usize>(x: Tensor<'s>, runs: [&[usize]; N]) -> Tensor<'s> {
    let dims = x.dims();
    x.transpose(&runs.concat()).reshape(&runs.map(|run| run.iter().map(|&axis| dims[axis]).product()))
}

/// Where groups and tiles lie. Arrays are `[list, item, group]`, where each list of group sizes has its own rows.
struct Tiles<'s> {
    rows: i64,
    height: i64,
    count: i64,
    /// By group: its rows, and its tiles.
    starts: Tensor<'s>,
    ends: Tensor<'s>,
    first_tiles: Tensor<'s>,
    end_tiles: Tensor<'s>,
}

/// What each tile holds, as `[list, tile, 1]`. One that is left over has no rows.
struct Contents<'s> {
    group: Tensor<'s>,
    /// The rows that are its own.
    start: Tensor<'s>,
    end: Tensor<'s>,
    /// The first row that it reads, which is earlier at the array's end.
    origin: Tensor<'s>,
}

impl<'s> Tiles<'s> {
    fn new(sizes: Tensor<'s>, rows: i64, height: i64) -> Self {
        let (sheet, lists, groups) = (sizes.sheet, sizes.size(0), sizes.size(2));
        let count = (rows + groups.min(rows) * (height - 1)) / height;
        let ty = index_type((rows + height).saturating_mul(groups.saturating_add(2)).saturating_mul(lists));
        let limit = sizes.ty().integer_range().map_or(rows, |(_, most)| most.min(rows.into()) as i64);
        let sizes = sizes.max(0).min(limit).cast(ty);
        let is_earlier = sheet.iota(ty, 3, 2, groups).lt(sheet.iota(ty, 3, 1, groups));
        let before = |counts: Tensor<'s>| counts.only(is_earlier).sum(2).transpose(&[0, 2, 1]);
        let starts = before(sizes).min(rows);
        let ends = (starts + sizes).min(rows);
        let tiles = (ends - starts + (height - 1)) / height;
        let first_tiles = before(tiles);
        Self { rows, height, count, starts, ends, first_tiles, end_tiles: first_tiles + tiles }
    }

    fn iota(&self, axis: usize, size: i64) -> Tensor<'s> {
        self.starts.sheet.iota(self.starts.ty(), 3, axis, size)
    }

    fn contents(&self) -> Contents<'s> {
        let tile = self.iota(1, self.count);
        let is_own = tile.ge(self.first_tiles) & tile.lt(self.end_tiles);
        let of_group = |values: Tensor<'s>| values.only(is_own).sum(2);
        let start = of_group(self.starts + (tile - self.first_tiles) * self.height);
        Contents {
            group: of_group(self.iota(2, self.starts.size(2))),
            start,
            end: of_group(self.ends),
            origin: start.min(self.rows - self.height),
        }
    }

    /// The number of each list, as `[list, 1, 1]`.
    fn lists(&self) -> Tensor<'s> {
        self.iota(0, self.starts.size(0))
    }

    /// From `[list * row, ..]` to `[list * tile, row, ..]`, given the first row of each tile.
    fn cut(&self, x: Tensor<'s>, origins: Tensor<'s>) -> Tensor<'s> {
        slices(x, self.lists() * self.rows + origins, self.height)
    }

    /// For each of `rows`, as `[list, row, 1]`: what `values` has for its group, or 0 if it is in none.
    fn of_rows(&self, rows: Tensor<'s>, values: Tensor<'s>) -> Tensor<'s> {
        values.only(rows.ge(self.starts) & rows.lt(self.ends)).sum(2)
    }

    /// `[list * row, column]` with zeros for the rows beyond the last group.
    fn without_rest(&self, result: Tensor<'s>) -> Tensor<'s> {
        let groups = self.ends.size(2);
        let is_in_a_group = self.iota(1, self.rows).lt(self.ends.slice(2, groups - 1..groups));
        result.only(is_in_a_group.reshape(&[result.size(0), 1]))
    }

    /// The result, from tiles of one group each. `multiply` takes their first rows and groups, and gives their rows.
    fn gathered(&self, multiply: impl Fn(Tensor<'s>, Tensor<'s>) -> Tensor<'s>) -> Tensor<'s> {
        let contents = self.contents();
        let products = multiply(contents.origin, contents.group);
        let row = self.iota(1, self.rows);
        let [start, first_tile] = [self.starts, self.first_tiles].map(|values| self.of_rows(row, values));
        let tile = (row - start) / self.height;
        let origin = (start + tile * self.height).min(self.rows - self.height);
        let place = (self.lists() * self.count + first_tile + tile) * self.height + row - origin;
        self.without_rest(slices(products, place, 1).reshape(&[place.size(0) * self.rows, products.size(1)]))
    }

    /// The same, with each tile writing its own rows. The last group's tiles go on to the end, with zeros.
    fn scattered(&self, multiply: impl Fn(Tensor<'s>, Tensor<'s>) -> Tensor<'s>) -> Tensor<'s> {
        let (sheet, lists, groups) = (self.starts.sheet, self.starts.size(0), self.starts.size(2));
        let ends = self.ends.unless(self.iota(2, groups).eq(groups - 1), self.rows);
        let end_tiles = self.first_tiles + (ends - self.starts + (self.height - 1)) / self.height;
        let contents = Self { ends, end_tiles, ..*self }.contents();
        let products = multiply(contents.origin, contents.group);
        let row = contents.origin + self.iota(2, self.height);
        let is_in_a_group = row.lt(self.ends.slice(2, groups - 1..groups)).reshape(&[products.size(0), 1]);
        let targets = (self.lists() * self.rows + row).unless(row.lt(contents.start) | row.ge(contents.end), -1);
        let overwrite = Scatter { unique_indices: true, ..by_rows(2, sheet.overwriter(products.ty())) };
        let shape = Shape::array(products.ty(), [lists * self.rows, products.size(1)]);
        let operands =
            [sheet.unwritten(shape.clone()), targets.reshape(&[products.size(0)]), products.only(is_in_a_group)];
        sheet.add(Op::Scatter(overwrite.into()), shape, &operands)
    }
}

/// `[start, height, ..]`: the slices of the first dimension at each of `starts`.
fn slices<'s>(x: Tensor<'s>, starts: Tensor<'s>, height: i64) -> Tensor<'s> {
    let mut slice_sizes = x.dims();
    slice_sizes[0] = height;
    let offset_dims = (1..=slice_sizes.len()).collect();
    let gather =
        Gather { offset_dims, start_index_map: [0][..].into(), index_vector_dim: 1, slice_sizes, ..Gather::default() };
    x.sheet.apply(Op::Gather(gather.into()), &[x, starts.reshape(&[starts.dims().iter().product()])])
}

/// A scatter of whole slices along the first dimension of an array of `rank`.
fn by_rows(rank: usize, combiner: ComputationId) -> Scatter {
    Scatter {
        update_window_dims: (1..rank).collect(),
        inserted_window_dims: [0][..].into(),
        scatter_dims_to_operand_dims: [0][..].into(),
        input_batching_dims: Axes::new(),
        scatter_indices_batching_dims: Axes::new(),
        index_vector_dim: 1,
        indices_are_sorted: false,
        unique_indices: false,
        combiner,
    }
}

/// Where the result of a ragged dot goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Destination {
    /// Only to operations that a gather fuses into.
    Kernels,
    Memory,
}

impl Destination {
    pub(super) fn of(computation: &Computation, instruction: &Instruction) -> Self {
        let is_it = |id: InstrId| std::ptr::eq(&computation[id], instruction);
        let mut users = computation.iter().filter(|(_, user)| user.operands.iter().copied().any(is_it));
        let fuses = |op: &Op| op.is_elementwise() || matches!(op, Op::Gather(_) | Op::Scatter(_) | Op::Reduce { .. });
        if !is_it(computation.root()) && users.all(|(_, user)| fuses(&user.op)) { Self::Kernels } else { Self::Memory }
    }
}

/// A dot with one batch dimension, which comes first, and the precision of `like`.
fn batched(like: &Dot, lhs_contracting: &[usize], rhs_contracting: &[usize]) -> Op {
    let (lhs_contracting, rhs_contracting) = (lhs_contracting.into(), rhs_contracting.into());
    let batch = Axes::from(&[0][..]);
    Op::Dot(Dot { lhs_batch: batch.clone(), rhs_batch: batch, lhs_contracting, rhs_contracting, ..like.clone() }.into())
}

pub(super) fn expand<'s>(
    ragged: &RaggedDot,
    [lhs, rhs, sizes]: [Tensor<'s>; 3],
    shape: &ArrayShape,
    destination: Destination,
) -> Tensor<'s> {
    let (sheet, dot, ty) = (lhs.sheet, &ragged.dot, shape.element_type());
    if [lhs, rhs].iter().any(|it| it.dims().contains(&0)) || shape.element_count() == 0 {
        return sheet.filled(ty, shape.dims(), 0.0);
    }
    if ragged.kind() == Ragged::Batch {
        return sheet.add(Op::Dot(dot.clone().into()), shape.clone(), &[lhs, rhs]);
    }
    let dims = lhs.dims();
    let (leading, groups) = (ragged.leading(dims.len()), sizes.size(sizes.dims().len() - 1));
    let lists: i64 = leading.iter().map(|&axis| dims[axis]).product();
    let sizes =
        sizes.reshape(&[if sizes.dims().len() == 1 { 1 } else { lists }, 1, groups]).broadcast(&[lists, 1, groups]);
    let product = match ragged.rhs_group {
        Some(group_axis) => ragged_rows(ragged, group_axis, [lhs, rhs, sizes], ty, destination),
        None => ragged_depth(ragged, [lhs, rhs, sizes], ty),
    };
    product.reshape(shape.dims())
}

/// Each row is multiplied by its group's matrix.
fn ragged_rows<'s>(
    ragged: &RaggedDot,
    group_axis: usize,
    [lhs, rhs, sizes]: [Tensor<'s>; 3],
    ty: ElementType,
    destination: Destination,
) -> Tensor<'s> {
    let (dot, rank) = (&ragged.dot, lhs.dims().len());
    let (lists, rows, groups) = (sizes.size(0), lhs.size(ragged.lhs_ragged), sizes.size(2));
    let height = ((rows / groups) as u64).next_power_of_two() as i64;
    let tiles = Tiles::new(sizes, rows, height.clamp(LEAST_TILE, FULL_TILE).min(rows));

    let through_rows = [&ragged.leading(rank)[..], &[ragged.lhs_ragged]].concat();
    let after_rows = Vec::from_iter(dot.lhs_free(rank).into_iter().filter(|&axis| axis > ragged.lhs_ragged));
    let columns = Vec::from_iter(dot.rhs_free(rhs.dims().len()).into_iter().filter(|&axis| axis != group_axis));
    let lhs = regrouped(lhs, [&through_rows, &after_rows, &dot.lhs_contracting]);
    let matrices = regrouped(rhs, [&[&dot.rhs_batch[..], &[group_axis]].concat(), &dot.rhs_contracting, &columns]);
    let lists_per_batch = lists / (matrices.size(0) / groups);
    let multiply = |origins: Tensor<'s>, group: Tensor<'s>| {
        let left = tiles.cut(lhs, origins);
        let right = slices(matrices, tiles.lists() / lists_per_batch * groups + group, 1);
        let right = right.reshape(&[left.size(0), matrices.size(1), matrices.size(2)]);
        let dims = [left.size(0), tiles.height, left.size(2), right.size(2)];
        let products = lhs.sheet.add(batched(dot, &[3], &[1]), Shape::array(ty, dims), &[left, right]);
        products.reshape(&[dims[0] * dims[1], dims[2] * dims[3]])
    };
    match destination {
        Destination::Memory => tiles.scattered(multiply),
        Destination::Kernels => tiles.gathered(multiply),
    }
}

/// Each group has a product of its own, which sums over its rows. This is the gradient of the groups' matrices.
fn ragged_depth<'s>(ragged: &RaggedDot, [lhs, rhs, sizes]: [Tensor<'s>; 3], ty: ElementType) -> Tensor<'s> {
    let (sheet, dot) = (lhs.sheet, &ragged.dot);
    let (lists, rows, groups) = (sizes.size(0), lhs.size(ragged.lhs_ragged), sizes.size(2));
    // Each tile writes a whole partial product, so they are as long as an average group: under two for each group.
    let tiles =
        Tiles::new(sizes, rows, (((rows / groups) as u64).max(1).next_multiple_of(LEAST_TILE as u64) as i64).min(rows));
    let contents = tiles.contents();
    let row = contents.origin + tiles.iota(2, tiles.height);
    let is_own = row.ge(contents.start) & row.lt(contents.end.min(contents.start + tiles.height));
    let is_own = is_own.reshape(&[lists * tiles.count, tiles.height, 1, 1]);

    // Both factors are masked, since zero times another group's infinity would be NaN.
    let past_rows = 1 + dot.lhs_contracting.iter().take_while(|&&axis| axis != ragged.lhs_ragged).count();
    let factor = |x: Tensor<'s>, batch: &[usize], contracting: &[usize], free: Axes| {
        let (through_rows, after_rows) = contracting.split_at(past_rows);
        tiles.cut(regrouped(x, [&[batch, through_rows].concat(), after_rows, &free]), contents.origin).only(is_own)
    };
    let left = factor(lhs, &dot.lhs_batch, &dot.lhs_contracting, dot.lhs_free(lhs.dims().len()));
    let right = factor(rhs, &dot.rhs_batch, &dot.rhs_contracting, dot.rhs_free(rhs.dims().len()));
    let sum_type = if ty.is_float() && ty.bits() < 32 { ElementType::F32 } else { ty };
    let dims = [left.size(0), left.size(3), right.size(3)];
    let partials = sheet.add(batched(dot, &[1, 2], &[1, 2]), Shape::array(sum_type, dims), &[left, right]);

    let batch: i64 = dot.lhs_batch.iter().map(|&axis| lhs.size(axis)).product();
    let targets = contents.group * batch + tiles.lists() / (lists / batch);
    sum_by_target(partials, targets, groups * batch).cast(ty)
}

/// `count` sums, of which each of the `partials` goes into the one that its target names.
fn sum_by_target<'s>(partials: Tensor<'s>, targets: Tensor<'s>, count: i64) -> Tensor<'s> {
    let (sheet, sum_type, mut dims) = (partials.sheet, partials.ty(), partials.dims());
    if count <= MAX_MASKED_SUMS {
        let is_own = targets.reshape(&[1, dims[0], 1]).eq(sheet.iota(targets.ty(), 3, 0, count));
        return partials.reshape(&[1, dims[0], dims[1] * dims[2]]).only(is_own).sum(1);
    }
    let targets = targets.reshape(&[dims[0]]);
    dims[0] = count;
    let scatter = by_rows(3, sheet.reducer(BinaryOp::Add, sum_type));
    let zeros = sheet.filled(sum_type, &dims, 0.0);
    sheet.add(Op::Scatter(scatter.into()), Shape::array(sum_type, dims), &[zeros, targets, partials])
}

//! Pushes an index from an instruction back to the region's inputs.

use hlofuse_hlo_ir::numerics::Liberties;
use hlofuse_hlo_ir::passes::ReducerKind;
use hlofuse_hlo_ir::{BinaryOp, ComputationId, ElementType, InstrId, Literal, Op};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::multiplier::accumulator_type;
use super::{Combiner, Multiplier, Node, NodeId, Nodes, TileGraph, deeper};
use crate::indexing::{
    AxisId, AxisSet, Expr, Guard, Index, IndexingMap, Interval, inner_extents, operand_index, start_positions,
};
use crate::region::Leaf;
use crate::{Region, TilingError, TilingOptions};

/// Builds a [`TileGraph`] on demand.
pub(super) struct Propagator<'a, 'm> {
    pub region: &'a Region<'m>,
    pub graph: TileGraph,
    known: FxHashMap<(Leaf, Index), NodeId>,
    limit: usize,
    strict: bool,
    /// Reductions of the same extent in the same place share an axis, so that they share their inputs' nodes too.
    inner_axes: Vec<(InnerPlace, AxisId)>,
}

/// An extent, and how many dimensions follow it.
type InnerPlace = (i64, usize);

impl<'a, 'm> Propagator<'a, 'm> {
    pub fn new(region: &'a Region<'m>, options: &TilingOptions) -> Self {
        let (graph, known, inner_axes) = Default::default();
        Self { region, graph, known, limit: options.max_tiles, strict: options.numerics.strict, inner_axes }
    }

    /// The node for element `index` of `leaf`.
    pub fn element(&mut self, leaf: impl Into<Leaf>, index: &[Expr]) -> Result<NodeId, TilingError> {
        let key = (leaf.into(), Index::from_slice(index));
        if let Some(&node) = self.known.get(&key) {
            return Ok(node);
        }
        if self.known.len() >= self.limit {
            return Err(self.too_large(key.0.instruction, self.limit, "tiles"));
        }
        let node = deeper(|| self.derive(key.0, index))?;
        self.known.insert(key, node);
        Ok(node)
    }

    pub fn new_axis(&mut self, extent: i64, id: InstrId) -> Result<AxisId, TilingError> {
        self.graph.indexer.new_axis(extent).ok_or_else(|| self.too_large(id, u128::BITS as usize, "axes"))
    }

    fn too_large(&self, id: InstrId, limit: usize, what: &'static str) -> TilingError {
        TilingError::TooLarge { instruction: self.region.computation[id].name.clone(), limit, what }
    }

    fn derive(&mut self, leaf: Leaf, index: &[Expr]) -> Result<NodeId, TilingError> {
        let (region, id) = (self.region, leaf.instruction);
        let instruction = &region.computation[id];
        let operands = &instruction.operands;
        let array = region.array(leaf)?;
        let ty = array.element_type();
        if array.element_count() == 0 {
            return Ok(self.graph.zero(ty, id));
        }
        if let Some(input) = region.input_number(id) {
            region.array_of(id)?;
            let offset = self.graph.indexer.linearize(index, &array.strides());
            let guards = index.iter().zip(array.dims()).map(|(&expr, &extent)| Guard { expr, extent }).collect();
            return Ok(self.graph.load(input, offset, guards, ty, id));
        }
        let node = match &instruction.op {
            Op::Constant(Literal::Array(literal)) if literal.len() == 1 || literal.is_splat() => {
                let mut scalar = hlofuse_hlo_ir::ArrayLiteral::zeros(ty, []);
                scalar.copy_element(0, literal, 0);
                self.graph.constant(scalar, id)
            }
            Op::Iota { dim } => self.graph.add(Node::Position(index[*dim]), ty, id),
            Op::GetTupleElement { index: position } => match region.computation[operands[0]].op {
                Op::Tuple => self.element(region.computation[operands[0]].operands[*position], index)?,
                _ => self.element(Leaf { instruction: operands[0], position: *position }, index)?,
            },
            Op::Bitcast | Op::BitcastConvert => self.bitcast(id, index)?,
            op if op.is_elementwise() && op.called_computations().is_empty() => {
                let values = (0..operands.len()).map(|operand| self.operand(id, operand, index, &[]));
                let values: Nodes = values.collect::<Result<_, _>>()?;
                match op {
                    Op::Copy | Op::Convert => self.graph.map(Op::Convert, &values, ty, id),
                    op => self.graph.add_with(
                        Node::Map { op: op.clone(), operands: values },
                        ty,
                        region.liberties(id),
                        id,
                    ),
                }
            }
            Op::Broadcast { .. } | Op::Reshape | Op::Transpose { .. } | Op::Reverse { .. } | Op::Slice { .. } => {
                self.operand(id, 0, index, &[])?
            }
            Op::DynamicSlice { sizes } => {
                let starts = self.slice_starts(id, 1, sizes)?;
                self.operand(id, 0, index, &starts)?
            }
            Op::DynamicUpdateSlice => {
                let starts = self.slice_starts(id, 2, region.array_of(operands[1])?.dims())?;
                self.operand_or(id, 1, index, &starts, |this| this.operand(id, 0, index, &starts))?
            }
            Op::Pad { .. } => self.operand_or(id, 0, index, &[], |this| this.element(operands[1], &[]))?,
            Op::Concatenate { .. } => self.concatenation(id, 0, index)?,
            Op::Gather(gather) => {
                let (source, indices) = (region.array_of(operands[0])?, region.array_of(operands[1])?);
                let indexer = &mut self.graph.indexer;
                let positions = start_positions(indexer, indices, gather.index_vector_dim, &gather.offset_dims, index);
                let mut starts = Index::new();
                for (position, &dim) in positions.iter().zip(&gather.start_index_map) {
                    let value = self.element(operands[1], position)?;
                    let high = source.dims()[dim] - gather.slice_sizes[dim];
                    starts.push(self.graph.start(value, Interval { low: 0, high }, id));
                }
                self.operand(id, 0, index, &starts)?
            }
            Op::Reduce { reducer, .. } | Op::ReduceWindow { reducer, .. } => self.reduction(leaf, *reducer, index)?,
            Op::Scan(scan) => self.scan(leaf, scan, index)?,
            Op::Sort { dim, comparator, .. } => self.sort(leaf, (*dim, *comparator), index)?,
            op if op.is_fusible_all_reduce() => self.all_reduce(leaf, index)?,
            Op::Dot(_) | Op::Convolution(_) => self.product(id, ty, index)?,
            Op::Constant(_) => return Err(region.unsupported(id, "a constant of several values must be an operand")),
            Op::Scatter(_) => return Err(region.unsupported(id, "nothing in its fusion may read a scatter's result")),
            op => return Err(region.unsupported(id, format!("a kernel cannot hold `{}`", op.opcode()))),
        };
        // Inside a fusion, XLA lets data movement change the precision of floats.
        Ok(self.graph.map(Op::Convert, &[node], ty, id))
    }

    fn indexing_map(
        &mut self,
        id: InstrId,
        operand: usize,
        index: &[Expr],
        inner: &[Expr],
    ) -> Result<IndexingMap, TilingError> {
        operand_index(&mut self.graph.indexer, self.region.computation, id, operand, index, inner)
            .ok_or_else(|| self.region.unsupported(id, format!("operand {operand} has no indexing map")))
    }

    /// The element of an operand that is read everywhere.
    pub fn operand(
        &mut self,
        id: InstrId,
        operand: usize,
        index: &[Expr],
        inner: &[Expr],
    ) -> Result<NodeId, TilingError> {
        let map = self.indexing_map(id, operand, index, inner)?;
        self.element(self.region.computation[id].operands[operand], &map.index)
    }

    /// The element of an operand where its guards hold, and `otherwise` elsewhere.
    fn operand_or(
        &mut self,
        id: InstrId,
        operand: usize,
        index: &[Expr],
        inner: &[Expr],
        otherwise: impl FnOnce(&mut Self) -> Result<NodeId, TilingError>,
    ) -> Result<NodeId, TilingError> {
        let map = self.indexing_map(id, operand, index, inner)?;
        let Some(guards) = self.graph.undecided(map.guards) else { return otherwise(self) };
        let inside = self.element(self.region.computation[id].operands[operand], &map.index)?;
        if guards.is_empty() {
            return Ok(inside);
        }
        let outside = deeper(|| otherwise(self))?;
        let ty = self.graph.element_type(outside);
        let inside = self.graph.map(Op::Convert, &[inside], ty, id);
        Ok(self.graph.add(Node::Choose { guards, inside, outside }, ty, id))
    }

    fn concatenation(&mut self, id: InstrId, first: usize, index: &[Expr]) -> Result<NodeId, TilingError> {
        if first + 1 == self.region.computation[id].operands.len() {
            let last = self.operand(id, first, index, &[])?;
            return Ok(self.graph.map(Op::Convert, &[last], self.region.array_of(id)?.element_type(), id));
        }
        self.operand_or(id, first, index, &[], |this| this.concatenation(id, first + 1, index))
    }

    /// The clamped starts of a slice of `sizes` in operand 0, from the operands that begin at `first`.
    pub fn slice_starts(&mut self, id: InstrId, first: usize, sizes: &[i64]) -> Result<Index, TilingError> {
        let operands = &self.region.computation[id].operands;
        let whole = self.region.array_of(operands[0])?;
        let start = |(dim, (&extent, &size)): (usize, (&i64, &i64))| {
            // An older form holds all the starts in one vector.
            let value = match self.region.array_of(operands[first])?.is_scalar() {
                true => self.element(operands[first + dim], &[])?,
                false => {
                    let position = self.graph.indexer.constant(dim as i64);
                    self.element(operands[first], &[position])?
                }
            };
            Ok(self.graph.start(value, Interval { low: 0, high: extent - size }, id))
        };
        whole.dims().iter().zip(sizes).enumerate().map(start).collect()
    }

    /// A position for each inner extent of `id`, on axes that `index` does not use. `None` if one is empty.
    fn inner_index(&mut self, id: InstrId, index: &[Expr]) -> Result<Option<(Index, AxisSet)>, TilingError> {
        let computation = self.region.computation;
        let extents = inner_extents(computation, id);
        if extents.contains(&0) {
            return Ok(None);
        }
        let taken: AxisSet = index.iter().map(|&at| self.graph.indexer.axes(at)).collect();
        let (mut inner, mut axes) = (Index::new(), AxisSet::EMPTY);
        for (position, &extent) in extents.iter().enumerate() {
            if extent == 1 {
                inner.push(self.graph.indexer.constant(0));
                continue;
            }
            let following = match &computation[id].op {
                Op::Reduce { dims, .. } => index.len() + dims.len() - dims[position],
                _ => extents.len() - position,
            };
            let place = (extent, following);
            let shared = self.inner_axes.iter().find(|(at, axis)| *at == place && !(taken | axes).contains(*axis));
            let axis = match shared {
                Some(&(_, axis)) => axis,
                None => {
                    let axis = self.new_axis(extent, id)?;
                    self.inner_axes.push((place, axis));
                    axis
                }
            };
            axes |= axis.into();
            inner.push(self.graph.indexer.axis(axis));
        }
        Ok(Some((inner, axes)))
    }

    pub fn combiner(&self, reducer: ComputationId) -> Combiner {
        match ReducerKind::of(&self.region.module[reducer]).binary_op() {
            Some(op) => Combiner::Binary(op),
            None => Combiner::Computation(reducer),
        }
    }

    fn reduction(&mut self, leaf: Leaf, reducer: ComputationId, index: &[Expr]) -> Result<NodeId, TilingError> {
        let id = leaf.instruction;
        let operands = &self.region.computation[id].operands;
        let count = operands.len() / 2;
        let inits: Nodes = operands[count..].iter().map(|&init| self.element(init, &[])).collect::<Result<_, _>>()?;
        let Some((inner, axes)) = self.inner_index(id, index)? else { return Ok(inits[leaf.position]) };
        let mut inputs = Nodes::new();
        for (operand, &init) in inits.iter().enumerate() {
            // The init value counts once, so a window's padding is the identity, where there is one.
            let identity = ReducerKind::of(&self.region.module[reducer]).identity(self.graph.element_type(init));
            let padding = |this: &mut Self| Ok(identity.map_or(init, |value| this.graph.constant(value, id)));
            let input = self.operand_or(id, operand, index, &inner, padding)?;
            inputs.push(self.graph.map(Op::Convert, &[input], self.graph.element_type(init), id));
        }
        Ok(self.reduce(self.combiner(reducer), axes, inputs, inits, leaf))
    }

    /// A dot or a convolution, as a sum of products.
    fn product(&mut self, id: InstrId, result: ElementType, index: &[Expr]) -> Result<NodeId, TilingError> {
        let instruction = &self.region.computation[id];
        let Some((inner, axes)) = self.inner_index(id, index)? else { return Ok(self.graph.zero(result, id)) };
        let mut factors = [NodeId(0); 2];
        for (operand, factor) in factors.iter_mut().enumerate() {
            let own = self.region.array_of(instruction.operands[operand])?.element_type();
            let padding = self.graph.zero(if own.has_zero() { own } else { ElementType::F32 }, id);
            *factor = self.operand_or(id, operand, index, &inner, |_| Ok(padding))?;
        }
        let ty = accumulator_type(result, factors.map(|factor| self.graph.element_type(factor)));
        let narrowest = factors.map(|factor| self.graph.before_widening(factor));
        let types = narrowest.map(|factor| self.graph.element_type(factor));
        let dims = |operand: usize| self.region.array_of(instruction.operands[operand]).map(|array| array.dims());
        let may_round = !self.strict
            && match &instruction.op {
                Op::Dot(dot) => dot.suits_tf32(dims(0)?, dims(1)?),
                Op::Convolution(convolution) => convolution.suits_tf32(dims(1)?, self.region.array_of(id)?.dims()),
                _ => false,
            };
        let multiplier = Multiplier::of(&instruction.op, types, ty, self.strict, may_round);
        if let Some(multiplier) = multiplier {
            factors = narrowest.map(|factor| {
                let input = multiplier.input_type().unwrap_or(self.graph.element_type(factor));
                self.graph.map(Op::Convert, &[factor], input, id)
            });
        }
        let factors = factors.map(|factor| self.graph.map(Op::Convert, &[factor], ty, id));
        let (times, plus) = match ty {
            ElementType::Pred => (BinaryOp::And, BinaryOp::Or),
            _ => (BinaryOp::Multiply, BinaryOp::Add),
        };
        let term = Node::Map { op: Op::Binary(times), operands: factors[..].into() };
        let term = self.graph.add_with(term, ty, Liberties::PRIVATE, id);
        let zero = self.graph.zero(ty, id);
        let combiner = multiplier.map_or(Combiner::Binary(plus), Combiner::Products);
        Ok(self.reduce(combiner, axes, smallvec![term], smallvec![zero], id.into()))
    }

    fn reduce(&mut self, combiner: Combiner, axes: AxisSet, inputs: Nodes, inits: Nodes, leaf: Leaf) -> NodeId {
        let Leaf { instruction: id, position } = leaf;
        let [first, wanted] = [0, position].map(|at| self.graph.element_type(inits[at]));
        let reduce = self.graph.add(Node::Reduce { combiner, axes, inputs, inits }, first, id);
        self.graph.add_with(Node::Reduced { reduce, position }, wanted, self.region.liberties(id), id)
    }
}

//! Stores of types under 8 bits, several elements of which share a byte.

use hlofuse_lowering::tt::{AtomicOp, BinaryOp, CastOp, IntPredicate, ScalarType, Value};
use hlofuse_tiling::indexing::{Atom, AxisId};

use super::Place;
use crate::kernel::Part;

impl Part<'_> {
    pub(super) fn store_packed(&mut self, place: Place, value: Value) {
        match (self.axis_of_whole_bytes(place), self.axis_of_runs(place)) {
            (Some(axis), _) => self.store_bytes(place, axis, value),
            (None, Some(axis)) => self.store_runs(place, axis, value),
            (None, None) => self.store_fields(place, value),
        }
    }

    /// The axis along which the tile has at least a word of neighbours.
    fn axis_of_runs(&self, place: Place) -> Option<AxisId> {
        let indexer = self.graph.indexer();
        let axis = place.axes.iter().find(|&axis| indexer.stride(place.offset, axis) == 1)?;
        let is_regular = !indexer.irregular_axes(place.offset).contains(axis) && self.shift(axis).is_none();
        let is_tiled = self.dimensions.contains(&axis) && self.tile.size(axis) >= i64::from(32 / place.ty.bits());
        (is_regular && is_tiled).then_some(axis)
    }

    /// The axis along which the tile's elements fill their bytes, so that no other tile has a part in them.
    fn axis_of_whole_bytes(&self, place: Place) -> Option<AxisId> {
        let (indexer, per_byte) = (self.graph.indexer(), i64::from(8 / place.ty.bits()));
        let axis = place.axes.iter().find(|&axis| indexer.stride(place.offset, axis) == 1)?;
        let others = indexer.terms(place.offset).iter().filter(|term| term.0 != Atom::Axis(axis));
        let is_aligned = others.map(|term| term.1).chain([indexer.offset(place.offset)]).all(|n| n % per_byte == 0);
        let tiled = self.fusion.tiled();
        let is_all = indexer.extent(axis) == tiled.outputs()[place.argument - tiled.inputs().len()].element_count();
        let is_regular = !indexer.irregular_axes(place.offset).contains(axis)
            && place.guards.iter().all(|guard| !indexer.axes(guard.expr).contains(axis))
            && self.shift(axis).is_none();
        let is_tiled = self.dimensions.contains(&axis) && self.tile.size(axis) >= per_byte;
        (is_aligned && is_regular && is_tiled && (is_all || indexer.extent(axis) % per_byte == 0)).then_some(axis)
    }

    /// The lowering joins the bytes into words and vectors.
    fn store_bytes(&mut self, place: Place, axis: AxisId, mut value: Value) {
        let (indexer, per_byte) = (self.graph.indexer(), i64::from(8 / place.ty.bits()));
        if indexer.extent(axis) % per_byte != 0 {
            let (inside, zero) = (self.mask(axis.into(), &[]), self.builder.int(ScalarType::I8, 0));
            value = inside.map_or(value, |inside| self.builder.select(inside, value, zero));
        }
        let (mut shape, dimension) = (self.shape(place.axes), self.dimension(axis));
        let (value, count) = (self.builder.broadcast(value, &shape), shape[dimension] / per_byte);
        shape.splice(dimension..=dimension, [count, per_byte]);
        let fields = self.builder.reshape(value, &shape);
        let within = self.builder.range(shape.len(), dimension + 1, per_byte);
        let shifts = self.with_constant(BinaryOp::MulI, within, place.ty.bits().into());
        let shifts = self.resized(shifts, ScalarType::I8);
        let fields = self.builder.binary(BinaryOp::ShlI, fields, shifts);
        let (left, right) = self.builder.begin_reduce(&[fields], dimension + 1);
        let both = self.builder.binary(BinaryOp::OrI, left[0], right[0]);
        let bytes = self.builder.end_reduce(&[both])[0];

        let ty = self.offset_type(place);
        let first = self.with_constant(BinaryOp::DivUI, self.starts[axis.index()], per_byte);
        let steps = self.builder.range(self.dimensions.len(), dimension, count);
        let [first, steps] = [first, steps].map(|value| self.resized(value, ty));
        let along = self.builder.binary(BinaryOp::AddI, first, steps);
        let others = indexer.terms(place.offset).iter().filter(|term| term.0 != Atom::Axis(axis));
        let others: Vec<_> = others.map(|&(atom, factor)| (atom, factor / per_byte)).collect();
        let row = self.sum(indexer.offset(place.offset) / per_byte, &others, ty, &mut Vec::new());
        let offset = self.builder.binary(BinaryOp::AddI, row, along);
        let mut mask = self.compare(IntPredicate::Slt, along, (indexer.extent(axis) + per_byte - 1) / per_byte);
        if let Some(rows) = self.mask(place.axes - axis.into(), place.guards) {
            mask = self.builder.binary(BinaryOp::AndI, mask, rows);
        }
        let pointers = self.advanced(place, 0, offset);
        self.builder.store(pointers, bytes, Some(mask));
    }

    /// Joins a word's worth of neighbours, which may start anywhere in one word and end in the next.
    fn store_runs(&mut self, place: Place, axis: AxisId, value: Value) {
        let (width, per_word) = (i64::from(place.ty.bits()), i64::from(32 / place.ty.bits()));
        let [none, mut field] = [0, (1 << width) - 1].map(|bits| self.builder.int(ScalarType::I32, bits));
        if let Some(mask) = self.mask(place.axes, place.guards) {
            field = self.builder.select(mask, field, none);
        }
        let value = self.builder.cast(CastOp::ExtUI, value, ScalarType::I32);
        let value = self.builder.binary(BinaryOp::AndI, value, field);

        let (tile, dimension) = (self.shape(place.axes), self.dimension(axis));
        let mut shape = tile.clone();
        shape.splice(dimension..=dimension, [tile[dimension] / per_word, per_word]);
        let [field, value] = [field, value].map(|it| {
            let whole = self.builder.broadcast(it, &tile);
            self.builder.reshape(whole, &shape)
        });
        let within = self.builder.range(shape.len(), dimension + 1, per_word);
        let shifts = self.with_constant(BinaryOp::MulI, within, width);
        let [field, value] = [field, value].map(|bits| self.builder.binary(BinaryOp::ShlI, bits, shifts));
        let (left, right) = self.builder.begin_reduce(&[field, value], dimension + 1);
        let joined = [0, 1].map(|at| self.builder.binary(BinaryOp::OrI, left[at], right[at]));
        let joined = self.builder.end_reduce(&joined);

        let (indexer, ty) = (self.graph.indexer(), self.offset_type(place));
        let others =
            Vec::from_iter(indexer.terms(place.offset).iter().copied().filter(|term| term.0 != Atom::Axis(axis)));
        let row = self.sum(indexer.offset(place.offset), &others, ty, &mut Vec::new());
        let steps = self.builder.range(tile.len(), dimension, shape[dimension]);
        let [first, steps] = [self.starts[axis.index()], steps].map(|value| self.resized(value, ty));
        let first = self.builder.binary(BinaryOp::AddI, row, first);
        // A run whose first elements are masked may start before the array, so this rounds down.
        let index = self.with_constant(BinaryOp::ShrSI, first, per_word.ilog2().into());
        let index = self.builder.binary(BinaryOp::AddI, index, steps);
        let start = self.with_constant(BinaryOp::AndI, first, per_word - 1);
        let start = self.resized(start, ScalarType::I32);
        let up = self.with_constant(BinaryOp::MulI, start, width);
        let down = self.with_constant(BinaryOp::XorI, up, 31);
        let low = [0, 1].map(|at| self.builder.binary(BinaryOp::ShlI, joined[at], up));
        let high = [0, 1].map(|at| {
            let halved = self.with_constant(BinaryOp::ShrUI, joined[at], 1);
            self.builder.binary(BinaryOp::ShrUI, halved, down)
        });
        let words = self.builder.cast(CastOp::Bitcast, self.frame.arguments[place.argument], ScalarType::I32);
        for (word, [field, value]) in (0..).zip([low, high]) {
            let index = self.with_constant(BinaryOp::AddI, index, word);
            let (pointers, is_touched) = (self.builder.add_ptr(words, index), self.compare(IntPredicate::Ne, field, 0));
            self.replace_bits(pointers, [field, value], Some(is_touched));
        }
    }

    fn store_fields(&mut self, place: Place, value: Value) {
        let (pointers, shift) = self.packed(place, ScalarType::I32);
        let (mask, shape) = (self.mask(place.axes, place.guards), self.shape(place.axes));
        let ones = self.builder.int(ScalarType::I32, (1 << place.ty.bits()) - 1);
        let value = self.builder.cast(CastOp::ExtUI, value, ScalarType::I32);
        let bits = [ones, value].map(|bits| {
            let placed = self.builder.binary(BinaryOp::ShlI, bits, shift);
            self.builder.broadcast(placed, &shape)
        });
        self.replace_bits(pointers, bits, mask);
    }

    /// Other threads own the rest of each word, so a field's zeros are cleared and its ones set atomically.
    /// The two must touch different bits: different threads may do them, in either order.
    fn replace_bits(&mut self, words: Value, [field, value]: [Value; 2], mask: Option<Value>) {
        let zeros = self.builder.binary(BinaryOp::XorI, field, value);
        let others = self.with_constant(BinaryOp::XorI, zeros, -1);
        self.builder.atomic_rmw(AtomicOp::And, words, others, mask);
        self.builder.atomic_rmw(AtomicOp::Or, words, value, mask);
    }
}

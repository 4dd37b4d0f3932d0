//! Loads and stores. A strided box is a structured access; anything else goes through a tensor of pointers.

mod atomic;
mod packed;

use hlofuse_hlo_ir::ElementType;
use hlofuse_lowering::tt::{BinaryOp, CastOp, IntPredicate, ScalarType, Value, View};
use hlofuse_tiling::graph::{Combiner, Store, Target, Write};
use hlofuse_tiling::indexing::{Atom, AxisSet, Expr, Guard};
use hlofuse_tiling::{Coverage, Window};
use smallvec::SmallVec;

use super::{Elements, Part};
use crate::element::{Element, Unsupported};

/// The elements of one argument that a tile touches.
#[derive(Clone, Copy)]
struct Place<'a> {
    argument: usize,
    ty: ElementType,
    offset: Expr,
    guards: &'a [Guard],
    axes: AxisSet,
}

impl Place<'_> {
    /// How many values of the storage type make an element.
    fn components(&self) -> i64 {
        if self.ty.is_complex() { 2 } else { 1 }
    }
}

/// Where one component of a tile is.
enum Address {
    Boxed { base: Value, view: View, starts: Vec<Value>, tile: Vec<i64> },
    Scattered { pointers: Value, mask: Option<Value> },
}

impl Part<'_> {
    pub(super) fn load(
        &mut self,
        argument: usize,
        ty: ElementType,
        offset: Expr,
        guards: &[Guard],
        axes: AxisSet,
    ) -> Element {
        let place = Place { argument, ty, offset, guards, axes };
        let load = |component| match self.address(place, component) {
            Address::Boxed { base, view, starts, tile } => {
                let loaded = self.builder.extract(base, &view, &starts, &tile);
                self.builder.reshape(loaded, &self.shape(axes))
            }
            Address::Scattered { pointers, mask } => self.builder.load(pointers, mask, None),
        };
        let parts: SmallVec<[Value; 2]> = if ty.bits() >= 8 {
            (0..place.components()).map(load).collect()
        } else {
            let (pointers, shift) = self.packed(place, ScalarType::I8);
            let mask = self.mask(axes, guards);
            let byte = self.builder.load(pointers, mask, None);
            [self.builder.binary(BinaryOp::ShrUI, byte, shift)].into_iter().collect()
        };
        self.math().loaded(ty, &parts)
    }

    pub(super) fn store(&mut self, store: &Store) -> Result<(), Unsupported> {
        if store.targets.iter().any(|target| self.frame.fenced_outputs.contains(&target.output)) {
            self.builder.barrier();
        }
        // Every block along these axes has the same values, and the first one writes them.
        let mut is_first = None;
        for axis in (self.tile.axes(self.graph, Coverage::Grid) - store.axes).iter() {
            let here = self.compare(IntPredicate::Eq, self.starts[axis.index()], 0);
            is_first = Some(is_first.map_or(here, |all| self.builder.binary(BinaryOp::AndI, all, here)));
        }
        if let Some(condition) = is_first {
            self.builder.begin_if(condition);
        }

        let tiled = self.fusion.tiled();
        let place = |target: &Target| Place {
            argument: tiled.inputs().len() + target.output,
            ty: tiled.outputs()[target.output].element_type(),
            offset: target.offset,
            guards: &store.guards,
            axes: store.axes,
        };
        let places: SmallVec<[Place; 2]> = store.targets.iter().map(place).collect();
        let mut values: Elements = store.targets.iter().map(|target| self.element(target.value)).collect();
        if let Write::Combine(combiner) | Write::InTurn { combiner, .. } = store.write {
            let load = |at: &Place| self.load(at.argument, at.ty, at.offset, at.guards, at.axes);
            let old: Elements = places.iter().map(load).collect();
            values = self.combine(combiner, &old, &values)?;
            // A computation may move a value to another array or component, whose elements other threads hold.
            if matches!(combiner, Combiner::Computation(_)) && (places.len() > 1 || places[0].ty.is_complex()) {
                self.builder.barrier();
            }
        }
        for (&place, value) in places.iter().zip(values) {
            let parts = self.math().stored(value);
            match store.write {
                Write::Atomic(op) => self.store_atomically((store, place), op, &parts)?,
                _ if place.ty.bits() < 8 => self.store_packed(place, parts[0]),
                _ => (0..).zip(parts).for_each(|(component, part)| self.store_plainly(place, component, part)),
            }
        }
        if let Write::InTurn { .. } = store.write {
            self.builder.barrier();
        }
        if is_first.is_some() {
            self.builder.end_if(&[]);
        }
        Ok(())
    }

    fn store_plainly(&mut self, place: Place, component: i64, value: Value) {
        let value = self.builder.broadcast(value, &self.shape(place.axes));
        match self.address(place, component) {
            Address::Boxed { base, view, starts, tile } => {
                let value = self.builder.reshape(value, &tile);
                self.builder.insert(base, &view, &starts, value);
            }
            Address::Scattered { pointers, mask } => self.builder.store(pointers, value, mask),
        }
    }

    /// The `word`s that hold the elements of a type under 8 bits, and each element's first bit there.
    fn packed(&mut self, place: Place, word: ScalarType) -> (Value, Value) {
        let per_word = i64::from(word.bits() / place.ty.bits());
        let offset = self.expr(place.offset, self.index_type(place.offset));
        let [index, within] = [BinaryOp::DivUI, BinaryOp::RemUI].map(|op| self.with_constant(op, offset, per_word));
        let within = self.resized(within, word);
        let words = self.builder.cast(CastOp::Bitcast, self.frame.arguments[place.argument], word);
        (self.builder.add_ptr(words, index), self.with_constant(BinaryOp::MulI, within, place.ty.bits().into()))
    }

    fn advanced(&mut self, place: Place, component: i64, offset: Value) -> Value {
        let offset = self.with_constant(BinaryOp::MulI, offset, place.components());
        let offset = self.with_constant(BinaryOp::AddI, offset, component);
        self.builder.add_ptr(self.frame.arguments[place.argument], offset)
    }

    fn offset_type(&self, place: Place) -> ScalarType {
        let magnitude = self.graph.indexer().magnitude(place.offset);
        super::index::type_for(magnitude.saturating_mul(place.components()))
    }

    fn pointers(&mut self, place: Place, component: i64) -> Value {
        let offset = self.expr(place.offset, self.offset_type(place));
        self.advanced(place, component, offset)
    }

    fn address(&mut self, place: Place, component: i64) -> Address {
        let is_row = place.guards.is_empty() && Window::suits(place.ty);
        let is_row = is_row && place.axes == self.graph.indexer().axes(place.offset);
        if let Some((pointers, mask)) = is_row.then(|| self.in_window(place.argument, place.offset)).flatten() {
            return Address::Scattered { pointers, mask: Some(mask) };
        }
        self.boxed(place, component).unwrap_or_else(|| Address::Scattered {
            pointers: self.pointers(place, component),
            mask: self.mask(place.axes, place.guards),
        })
    }

    fn boxed(&mut self, place: Place, component: i64) -> Option<Address> {
        let tile = self.graph.symbolic_tile(place.offset, place.guards);
        let spanned = place.axes & self.tiled();
        let is_strided = spanned.iter().all(|axis| !tile.pinned.contains(axis) && tile.strides[axis.index()] != 0);
        if spanned.is_empty() || !is_strided || !place.guards.is_empty() {
            return None;
        }
        let mut outer = tile.irregular;
        let untiled = (place.axes - spanned).iter().map(|axis| (Atom::Axis(axis), tile.strides[axis.index()]));
        outer.extend(untiled.filter(|term| term.1 != 0));
        let (mut shape, mut strides, mut starts, mut ragged) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // A tensor map is made once for the whole array, so a product's view takes in what differs between blocks.
        if self.nest.is_some() {
            outer.sort_by_key(|term| std::cmp::Reverse(term.1));
            for (atom, stride) in outer.drain(..) {
                shape.push(self.graph.indexer().atom_range(atom).high + 1);
                strides.push(stride * place.components());
                starts.push(self.sum(0, &[(atom, 1)], self.offset_type(place), &mut Vec::new()));
            }
        }
        let base = self.sum(tile.constant, &outer, self.offset_type(place), &mut Vec::new());
        // A start that comes out of a reduction is a tensor of one element.
        if !starts.iter().chain([&base]).all(|&start| self.builder.type_of(start).is_scalar()) {
            return None;
        }
        let is_at_start = outer.is_empty() && tile.constant == 0 && component == 0;
        let base =
            if is_at_start { self.frame.arguments[place.argument] } else { self.advanced(place, component, base) };

        let mut sizes = vec![1; shape.len()];
        for axis in self.dimensions.clone() {
            let (stride, zero) =
                (tile.strides[axis.index()] * place.components(), self.builder.int(ScalarType::I32, 0));
            let (is_spanned, size) = (spanned.contains(axis), self.tile.size(axis));
            let (mut extent, mut start) =
                if is_spanned { (self.graph.indexer().extent(axis), self.start(axis)) } else { (1, zero) };
            // Such a tile is a dimension of its own, so that its padding lies outside the view.
            if is_spanned && self.is_trimmed(axis) {
                shape.push(extent / size);
                strides.push(stride * size);
                starts.push(self.with_constant(BinaryOp::DivUI, start, size));
                sizes.push(1);
                (extent, start) = (size, zero);
            }
            ragged.extend((is_spanned && self.is_ragged(axis)).then_some(shape.len()));
            shape.push(extent);
            strides.push(stride);
            starts.push(start);
            sizes.push(if is_spanned { self.tile.padded(axis) } else { 1 });
        }
        Some(Address::Boxed { base, view: View::new(&shape, &strides, &ragged), starts, tile: sizes })
    }
}

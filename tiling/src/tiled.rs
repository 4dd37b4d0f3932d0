//! A fusion as tile graphs, and how it treats its buffers.

use std::fmt;

use hlofuse_hlo_ir::ArrayShape;
use hlofuse_hlo_ir::numerics::Numerics;

use crate::graph::{Chain, Declined, Dots, TileGraph, Write, propagate};
use crate::{Region, TilingError};

/// How to build a [`TiledComputation`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TilingOptions {
    /// What the arithmetic must keep to.
    pub numerics: Numerics,
    /// Keep the outputs' dimensions apart and whole, so that sizes given for them mean what they say.
    pub keep_dimensions: bool,
    /// Give up once instructions are needed at this many positions in all.
    pub max_tiles: usize,
}

impl TilingOptions {
    /// The usual options, under these numerics.
    pub fn new(numerics: Numerics) -> Self {
        Self { numerics, keep_dimensions: false, max_tiles: 20_000 }
    }
}

impl Default for TilingOptions {
    fn default() -> Self {
        Self::new(Numerics::default())
    }
}

/// What one kernel computes, before tile sizes are chosen.
///
/// Outputs that have nothing in common are separate *parts*, and each part gets its own range of the grid.
#[derive(Clone, Debug)]
pub struct TiledComputation {
    parts: Vec<TileGraph>,
    inputs: Vec<Option<ArrayShape>>,
    outputs: Vec<ArrayShape>,
    updates: Vec<Option<usize>>,
    is_strict: bool,
    dots: Result<Dots, Declined>,
}

fn dots_of(parts: &mut [TileGraph], is_strict: bool) -> Result<Dots, Declined> {
    if let [part] = parts { Dots::of(part, is_strict) } else { Err(Declined::SeveralParts) }
}

impl TiledComputation {
    /// Propagates tiles from the outputs of `region` to its inputs.
    pub fn new(region: &Region, options: &TilingOptions) -> Result<Self, TilingError> {
        let (graph, updates) = propagate(region, options)?;
        if let Some(id) = graph.misplaced_line() {
            return Err(region.unsupported(id, "a scan or a sort shares no kernel with a product or an all-reduce"));
        }
        let graph = graph.aligned();
        let mut parts = if options.keep_dimensions {
            graph.into_parts()
        } else {
            graph.cut_at_seams(region.computation).into_parts().into_iter().map(TileGraph::collapsed).collect()
        };
        let inputs = region.inputs.iter().map(|&input| region.computation[input].shape.as_array().cloned()).collect();
        let outputs = region.outputs.iter().map(|&leaf| region.array(leaf).cloned()).collect::<Result<_, _>>()?;
        let is_strict = options.numerics.strict;
        let dots = dots_of(&mut parts, is_strict);
        Ok(Self { parts, inputs, outputs, updates, is_strict, dots })
    }

    /// The parts. There are none if nothing is written.
    pub fn parts(&self) -> &[TileGraph] {
        &self.parts
    }

    /// The dots of the one part, or why they cannot be multiplied a tile at a time.
    pub fn dots(&self) -> Result<&Dots, Declined> {
        self.dots.as_ref().map_err(|&why| why)
    }

    /// Set if the sums of one of those dots become a factor of another.
    pub fn chain(&self) -> Option<&Chain> {
        self.dots().ok()?.chain.as_ref()
    }

    /// The shape of each input; `None` for a token or a tuple, which is never read.
    pub fn inputs(&self) -> &[Option<ArrayShape>] {
        &self.inputs
    }

    /// The shape of each output.
    pub fn outputs(&self) -> &[ArrayShape] {
        &self.outputs
    }

    /// The input whose value `output` must hold when the kernel starts, because the kernel writes only part of it.
    pub fn updated_input(&self, output: usize) -> Option<usize> {
        self.updates[output]
    }

    /// Whether the kernel loads from `input` at all.
    pub fn reads(&self, input: usize) -> bool {
        self.parts.iter().flat_map(TileGraph::loads).any(|load| load.0 == input)
    }

    /// Whether the kernel is still right, under every schedule, when `output` and `input` are one buffer.
    ///
    /// That takes each element to be read only by the thread that replaces it, on the way to that store. A repair kernel
    /// reads the inputs again after the results have been stored.
    pub fn may_overwrite(&self, output: usize, input: usize) -> bool {
        if !self.reads(input) {
            return true;
        }
        let writes =
            |part: &TileGraph| part.stores().iter().flat_map(|store| &store.targets).any(|it| it.output == output);
        let mut involved = self.parts.iter().filter(|part| writes(part) || part.loads().any(|load| load.0 == input));
        let (Some(part), None, Some(source)) = (involved.next(), involved.next(), &self.inputs[input]) else {
            return false;
        };
        let mut stores = part.stores().iter().filter(|store| store.targets.iter().any(|it| it.output == output));
        let (Some(store), None) = (stores.next(), stores.next()) else { return false };
        let (ty, offset) = (self.outputs[output].element_type(), store.targets[0].offset);
        store.write == Write::Replace
            && !part.local_axes().intersects(store.axes)
            && ty.bits() >= 8
            && (source.element_type().bits(), source.element_type().is_complex()) == (ty.bits(), ty.is_complex())
            && part.indexer().axes(offset) == store.axes
            && part.loads().all(|load| load.0 != input || load.1 == offset)
            && part.is_read_before_replaced(input, store)
            && !self.chain().is_some_and(Chain::needs_repair)
    }

    /// The same work, with each part's plain scalars as a part of their own.
    pub fn with_scalars_apart(&self) -> Self {
        self.with_parts(self.parts.iter().flat_map(TileGraph::split_off_scalars).collect())
    }

    /// One of the parts, as a kernel with the same arguments.
    pub fn part(&self, index: usize) -> Self {
        self.with_parts(vec![self.parts[index].clone()])
    }

    fn with_parts(&self, mut parts: Vec<TileGraph>) -> Self {
        let (inputs, outputs, updates) = (self.inputs.clone(), self.outputs.clone(), self.updates.clone());
        let (is_strict, dots) = (self.is_strict, dots_of(&mut parts, self.is_strict));
        Self { parts, inputs, outputs, updates, is_strict, dots }
    }

    pub(crate) fn node_count(&self) -> usize {
        self.parts.iter().map(|part| part.ids().len()).sum()
    }
}

impl fmt::Display for TiledComputation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parts.iter().try_for_each(|part| part.fmt(f))
    }
}

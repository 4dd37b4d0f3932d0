//! The few operations that differ between a GPU and the host platform. All other code is the same for both.

mod cluster;
mod header;
mod hopper;
mod host;
mod libdevice;
mod machine;
mod matrix;
mod nvptx;

pub(crate) use cluster::ClusterTarget;
pub(crate) use header::with_lowest_header;
pub(crate) use hopper::{HopperTarget, Left, Transfer, Wgmma};
pub(crate) use host::{Host, HostHopper};
pub(crate) use machine::Machine;
pub(crate) use matrix::{MIN_COPY_BYTES, MatrixTarget};
pub(crate) use nvptx::{Nvptx, NvptxHopper};

use crate::code::{Code, Val};
use crate::tt::{AtomicOp, BinaryOp, ScalarType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Global,
    /// Global memory that does not change while the kernel runs.
    ReadOnly,
    Shared,
}

/// One access of one thread, aligned to its whole size.
#[derive(Clone, Copy)]
pub(crate) struct Place<'c> {
    pub space: Space,
    /// An `i64` address, or an `i32` offset into shared memory.
    pub base: Val<'c>,
    /// Bytes to add, which the instruction does for free.
    pub offset: i32,
    /// Where this is false nothing is touched, and a load gives zeros.
    pub predicate: Val<'c>,
}

/// The GPU's approximate `f32` instructions, each good to 2 ulp.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Approximation {
    /// Gives 0 for a subnormal result.
    Exp2Flushing,
    /// Reads a subnormal operand as 0, and gives 0 for a subnormal result.
    ReciprocalFlushing,
    Rsqrt,
    Sqrt,
    /// Clamps to `[0, 1]` exactly, and gives 0 for NaN.
    Saturate,
}

/// Some bytes of a 32-bit word.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Field<'c> {
    pub word: Val<'c>,
    pub first_byte: u32,
}

/// What a thread knows when it starts.
pub(crate) struct Entry<'c> {
    pub thread_id: Val<'c>,
    pub block_id: Val<'c>,
    pub parameters: Vec<Val<'c>>,
}

pub(crate) trait Target<'c>: ClusterTarget<'c> + MatrixTarget<'c> {
    /// Loads `count` integers of `width` bits.
    fn load(&self, code: &Code<'c>, place: Place<'c>, width: u32, count: usize) -> Vec<Val<'c>>;

    /// Stores integers of one width.
    fn store(&self, code: &Code<'c>, place: Place<'c>, words: &[Val<'c>]);

    /// Does an atomic operation on the bits of a value, if there is an instruction for it, and gives the old bits.
    fn atomic(&self, _: &Code<'c>, _: AtomicOp, _: ScalarType, _: Place<'c>, _bits: Val<'c>) -> Option<Val<'c>> {
        None
    }

    /// Adds the floats in some 32-bit words to memory, each atomically. `false` if that is left to the caller.
    fn add_vector(&self, code: &Code<'c>, ty: ScalarType, place: Place<'c>, words: &[Val<'c>]) -> bool;

    /// Gives the old bits.
    fn compare_and_swap(&self, code: &Code<'c>, place: Place<'c>, expected: Val<'c>, new: Val<'c>) -> Val<'c>;

    fn barrier(&self, code: &Code<'c>);

    /// A barrier of all `blocks` blocks of a cooperative launch, whose own threads have just met. Their accesses before
    /// it are ordered ahead of those after the block's next barrier. `counter` is an `i32` that starts as 0.
    fn grid_barrier(&self, code: &Code<'c>, counter: Place<'c>, ids: [Val<'c>; 2], blocks: Val<'c>);

    /// Waits for the kernels before this one, where it may have been started early. No global access may precede it.
    fn await_earlier_kernels(&self, _: &Code<'c>) {}

    /// Stores an `i32`. Whoever acquires it, on any device, sees all that happened before.
    fn release(&self, code: &Code<'c>, place: Place<'c>, word: Val<'c>) {
        self.store(code, place, &[word]);
    }

    /// Loads an `i32` that another device may be releasing.
    fn acquire(&self, code: &Code<'c>, place: Place<'c>) -> Val<'c> {
        self.load(code, place, 32, 1)[0]
    }

    /// Loads an `i64` that another block may be setting, with no order among other accesses.
    fn observe(&self, code: &Code<'c>, place: Place<'c>) -> Val<'c> {
        self.load(code, place, 64, 1)[0]
    }

    /// An `i32` that counts about milliseconds, and wraps. A loop that polls must read it, to let others run.
    fn clock(&self, code: &Code<'c>) -> Val<'c>;

    /// The sum of two `i32`, kept off the unit that shifts and XORs. The assembler would join two additions into one there.
    fn add_by_multiplying(&self, code: &Code<'c>, a: Val<'c>, b: Val<'c>) -> Val<'c> {
        code.add(a, b)
    }

    /// The `i32` that the lane whose number differs by `mask` passes.
    fn shuffle(&self, code: &Code<'c>, word: Val<'c>, mask: u32) -> Val<'c>;

    fn approximate(&self, code: &Code<'c>, op: Approximation, value: Val<'c>) -> Val<'c>;

    /// Rounds two `f32` into the low two fields of an `i32`, if there is an instruction for it.
    fn narrow_pair(&self, _: &Code<'c>, _: ScalarType, _low: Val<'c>, _high: Val<'c>) -> Option<Val<'c>> {
        None
    }

    /// Turns the bits of a narrow float into an `f32`, if there is an instruction for it.
    fn widen(&self, _: &Code<'c>, _: ScalarType, _bits: Val<'c>) -> Option<Val<'c>> {
        None
    }

    /// A word that starts with `bytes` bytes of `low` and as many of `high`. The rest of it is unspecified.
    fn join(&self, code: &Code<'c>, low: Field<'c>, high: Field<'c>, bytes: u32) -> Val<'c> {
        let [low, high] =
            [low, high].map(|field| code.with(BinaryOp::ShrUI, field.word, (8 * field.first_byte).into()));
        code.or(
            code.with(BinaryOp::AndI, low, (1 << (8 * bytes)) - 1),
            code.with(BinaryOp::ShlI, high, (8 * bytes).into()),
        )
    }

    /// Calls the function that libdevice names `symbol`.
    fn library(&self, code: &Code<'c>, symbol: &str, result: ScalarType, arguments: &[Val<'c>]) -> Val<'c>;

    /// Whether to call longer sequences rather than repeat them, because compile time matters more than speed.
    fn prefers_calls(&self) -> bool;
}

//! NVIDIA GPUs. Memory accesses are inline PTX, which is the only way to give them a predicate, and which keeps LLVM
//! from splitting or reordering them.

mod cluster;
mod hopper;
mod matrix;

use inkwell::AddressSpace;
use inkwell::attributes::AttributeLoc;
use inkwell::module::Linkage;
use inkwell::values::InstructionOpcode as Opcode;

use hlofuse_stream_executor::ComputeCapability;

pub(crate) use hopper::NvptxHopper;

use super::{Approximation, Entry, Field, Place, Space, Target};
use crate::code::{Code, Ty, Val, built};
use crate::tt::{AtomicOp, BinaryOp, Parameter, ScalarType};

const PTX_KERNEL_CONVENTION: u32 = 71;
const GLOBAL: u16 = 1;
const SHARED: u16 = 3;
const FIRST_WITH_FP8: ComputeCapability = ComputeCapability { major: 8, minor: 9 };

pub(crate) struct Nvptx {
    capability: ComputeCapability,
}

/// Whether an instruction does more than compute its results.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    None,
    Memory,
    /// It involves other threads.
    Collective,
}

impl Nvptx {
    /// Whether kernels have programmatic dependent launch.
    pub fn starts_early(capability: ComputeCapability) -> bool {
        capability >= ComputeCapability::SM_90
    }

    /// Begins the kernel `name`, which takes `tensor_maps` more arguments after its parameters.
    pub fn begin<'c>(
        code: &Code<'c>,
        capability: ComputeCapability,
        name: &str,
        (parameters, tensor_maps): (&[Parameter], usize),
        annotations: &[(String, u32)],
    ) -> (Self, Entry<'c>) {
        let types = parameters.iter().map(|parameter| match parameter {
            Parameter::Pointer(..) => code.context.ptr_type(GLOBAL.into()).into(),
            Parameter::I32 => code.int_type(32).into(),
        });
        let types =
            types.chain(std::iter::repeat_n(code.context.ptr_type(AddressSpace::default()).into(), tensor_maps));
        let kernel =
            code.module.add_function(name, code.context.void_type().fn_type(&types.collect::<Vec<_>>(), false), None);
        kernel.set_call_conventions(PTX_KERNEL_CONVENTION);
        for (key, value) in annotations {
            let attribute = code.context.create_string_attribute(&format!("nvvm.{key}"), &value.to_string());
            kernel.add_attribute(AttributeLoc::Function, attribute);
        }
        code.begin_function(kernel);

        let register = |name| code.call(&format!("llvm.nvvm.read.ptx.sreg.{name}.x"), code.int_type(32), &[]);
        let integer = |value: Val<'c>| {
            if value.is_pointer_value() { code.cast(Opcode::PtrToInt, value, code.int_type(64)) } else { value }
        };
        let parameters = kernel.get_param_iter().take(parameters.len()).map(integer).collect();
        (Self { capability }, Entry { thread_id: register("tid"), block_id: register("ctaid"), parameters })
    }
}

/// One line of PTX, in which `$i` are the results and then the operands.
fn assemble<'c>(
    code: &Code<'c>,
    text: String,
    results: &[Ty<'c>],
    operands: &[Val<'c>],
    effect: Effect,
) -> Vec<Val<'c>> {
    assemble_in_place(code, text, results, (operands, &[]), effect)
}

/// A collective instruction that updates the registers `$0..` that hold `tied`. The operands follow them.
fn assemble_tied<'c>(code: &Code<'c>, text: String, tied: &[Val<'c>], operands: &[Val<'c>]) -> Vec<Val<'c>> {
    let results: Vec<_> = tied.iter().map(|value| value.get_type()).collect();
    assemble_in_place(code, text, &results, (operands, tied), Effect::Collective)
}

/// The first results start out as the values of `tied`.
fn assemble_in_place<'c>(
    code: &Code<'c>,
    text: String,
    results: &[Ty<'c>],
    (operands, tied): (&[Val<'c>], &[Val<'c>]),
    effect: Effect,
) -> Vec<Val<'c>> {
    let letter = |ty: Ty<'c>| match code.width_of(ty) {
        1 => "b",
        16 => "h",
        32 if ty.is_float_type() => "f",
        32 => "r",
        _ if ty.is_float_type() => "d",
        _ => "l",
    };
    // A masked access clears its results before it reads its operands, so they must not share a register.
    let outputs = results.iter().map(|&ty| format!("=&{}", letter(ty)));
    let inputs = operands.iter().map(|value| letter(value.get_type()).into());
    let constraints: Vec<_> = outputs.chain(inputs).chain((0..tied.len()).map(|result| result.to_string())).collect();
    let operands = &[operands, tied].concat();
    let result = if results.len() > 1 {
        Some(code.context.struct_type(results, false).into())
    } else {
        results.first().copied()
    };
    let ty = code.function_type(result, operands);
    let assembly =
        code.context.create_inline_asm(ty, text, constraints.join(","), effect != Effect::None, false, None, false);
    let call = code.call_through(ty, assembly.into(), operands);
    match effect {
        Effect::None => code.mark_pure(call),
        Effect::Memory => {}
        Effect::Collective => call.add_attribute(AttributeLoc::Function, code.attribute("convergent")),
    }
    match call.try_as_basic_value().basic() {
        Some(Val::StructValue(all)) => {
            (0..results.len() as u32).map(|i| built(code.builder.build_extract_value(all, i, ""))).collect()
        }
        one => one.into_iter().collect(),
    }
}

fn pure<'c>(code: &Code<'c>, instruction: &str, result: Ty<'c>, operands: &[Val<'c>]) -> Val<'c> {
    let sources: String = (1..=operands.len()).map(|i| format!(", ${i}")).collect();
    assemble(code, format!("{instruction} $0{sources};"), &[result], operands, Effect::None)[0]
}

/// `$first`, or a vector of `count` operands from there.
fn list(first: usize, count: usize) -> String {
    let operands = (first..first + count).map(|i| format!("${i}")).collect::<Vec<_>>().join(", ");
    if count > 1 { format!("{{{operands}}}") } else { operands }
}

/// `ld.global.v4.b32` and its kin.
fn mnemonic(verb: &str, space: Space, width: u32, count: usize) -> String {
    let space = match space {
        Space::Global => "global",
        Space::ReadOnly => "global.nc",
        Space::Shared => "shared",
    };
    if count > 1 { format!("{verb}.{space}.v{count}.b{width}") } else { format!("{verb}.{space}.b{width}") }
}

/// A memory instruction with `results` results of `width` bits, to which `text` gives the address as it is written.
fn access<'c>(
    code: &Code<'c>,
    place: Place<'c>,
    (results, width): (usize, u32),
    values: &[Val<'c>],
    text: impl FnOnce(&str) -> String,
) -> Vec<Val<'c>> {
    // PTX has no 8-bit registers.
    let register_width = width.max(16);
    let mut operands: Vec<_> = values.iter().map(|&value| code.unsigned(value, register_width)).collect();
    operands.push(if place.space == Space::Shared { code.add(shared_base(code), place.base) } else { place.base });
    let mut line = text(&format!("[${}+{}]", results + values.len(), place.offset));
    if code.known(place.predicate).is_none() {
        let zeros: String = (0..results).map(|i| format!("mov.b{register_width} ${i}, 0; ")).collect();
        line = format!("{zeros}@${} {line}", results + operands.len());
        operands.push(place.predicate);
    }
    let loaded = assemble(code, line, &vec![code.int_type(register_width); results], &operands, Effect::Memory);
    loaded.into_iter().map(|value| code.unsigned(value, width)).collect()
}

fn shared_base<'c>(code: &Code<'c>) -> Val<'c> {
    const NAME: &str = "$shared";
    let memory = code.module.get_global(NAME).unwrap_or_else(|| {
        let memory =
            code.module.add_global(code.context.i8_type().array_type(0), Some(AddressSpace::from(SHARED)), NAME);
        memory.set_linkage(Linkage::External);
        memory.set_alignment(128);
        memory
    });
    code.cast(Opcode::PtrToInt, memory.as_pointer_value().into(), code.int_type(32))
}

impl<'c> Target<'c> for Nvptx {
    fn load(&self, code: &Code<'c>, place: Place<'c>, width: u32, count: usize) -> Vec<Val<'c>> {
        // The assembler may move a load of constant memory to before the wait for the kernel that writes it.
        let is_awaited = place.space == Space::ReadOnly && Self::starts_early(self.capability);
        let instruction = mnemonic("ld", if is_awaited { Space::Global } else { place.space }, width, count);
        let text = |address: &str| format!("{instruction} {}, {address};", list(0, count));
        let words = access(code, place, (count, width), &[], text);
        if place.space == Space::ReadOnly {
            code.mark_constant_load(count);
        }
        words
    }

    fn store(&self, code: &Code<'c>, place: Place<'c>, words: &[Val<'c>]) {
        let width = code.width(words[0]);
        let instruction = mnemonic("st", place.space, width, words.len());
        access(code, place, (0, width), words, |address| format!("{instruction} {address}, {};", list(0, words.len())));
    }

    fn atomic(
        &self,
        code: &Code<'c>,
        op: AtomicOp,
        ty: ScalarType,
        place: Place<'c>,
        bits: Val<'c>,
    ) -> Option<Val<'c>> {
        let width = ty.bits();
        let operation = match op {
            AtomicOp::And | AtomicOp::Or | AtomicOp::Xor => format!("{}.b{width}", op.name()),
            AtomicOp::Add => format!("add.u{width}"),
            AtomicOp::Max | AtomicOp::Min => format!("{}.s{width}", op.name()),
            AtomicOp::UMax | AtomicOp::UMin => format!("{}.u{width}", &op.name()[1..]),
            AtomicOp::FAdd if ty == ScalarType::BF16 && self.capability < ComputeCapability::SM_90 => return None,
            AtomicOp::FAdd if width == 16 => format!("add.noftz.{}", ty.name()),
            AtomicOp::FAdd => format!("add.{}", ty.name()),
        };
        let space = if place.space == Space::Shared { "cta.shared" } else { "gpu.global" };
        let text = |address: &str| format!("atom.relaxed.{space}.{operation} $0, {address}, $1;");
        Some(access(code, place, (1, width), &[bits], text)[0])
    }

    fn add_vector(&self, code: &Code<'c>, ty: ScalarType, place: Place<'c>, words: &[Val<'c>]) -> bool {
        let vector = if words.len() > 1 { format!(".v{}", words.len()) } else { String::new() };
        let types = if ty.bits() == 16 { format!(".noftz{vector}.{}x2", ty.name()) } else { format!("{vector}.f32") };
        let text = |address: &str| format!("red.relaxed.gpu.global.add{types} {address}, {};", list(0, words.len()));
        access(code, place, (0, 32), words, text);
        true
    }

    fn compare_and_swap(&self, code: &Code<'c>, place: Place<'c>, expected: Val<'c>, new: Val<'c>) -> Val<'c> {
        let width = code.width(new);
        let text = |address: &str| format!("atom.relaxed.gpu.global.cas.b{width} $0, {address}, $1, $2;");
        access(code, place, (1, width), &[expected, new], text)[0]
    }

    fn barrier(&self, code: &Code<'c>) {
        assemble(code, "bar.sync 0;".into(), &[], &[], Effect::Collective);
    }

    /// The blocks add 2^31 between them, which flips the counter's top bit and leaves the others as they were.
    fn grid_barrier(&self, code: &Code<'c>, counter: Place<'c>, [thread, block]: [Val<'c>; 2], blocks: Val<'c>) {
        let text = "{ .reg .pred holds; .reg .b32 share, before, now; setp.ne.u32 holds, $1, 0; @holds bra passed; \
                    setp.eq.u32 holds, $2, 0; sub.u32 share, 0x80000001, $3; selp.b32 share, share, 1, holds; \
                    atom.release.gpu.global.add.u32 before, [$0], share; \
                    again: ld.acquire.gpu.global.b32 now, [$0]; xor.b32 now, now, before; setp.ge.s32 holds, now, 0; \
                    @holds bra again; passed: }";
        assemble(code, text.into(), &[], &[counter.base, thread, block, blocks], Effect::Collective);
    }

    /// The next kernel is let in when the last block ends. With `launch_dependents` here, its waiting blocks take room from
    /// these, and that measures slower.
    fn await_earlier_kernels(&self, code: &Code<'c>) {
        if Self::starts_early(self.capability) {
            assemble(code, "griddepcontrol.wait;".into(), &[], &[], Effect::Memory);
        }
    }

    fn release(&self, code: &Code<'c>, place: Place<'c>, word: Val<'c>) {
        access(code, place, (0, 32), &[word], |address| format!("st.release.sys.global.b32 {address}, $0;"));
    }

    fn acquire(&self, code: &Code<'c>, place: Place<'c>) -> Val<'c> {
        access(code, place, (1, 32), &[], |address| format!("ld.acquire.sys.global.b32 $0, {address};"))[0]
    }

    fn observe(&self, code: &Code<'c>, place: Place<'c>) -> Val<'c> {
        access(code, place, (1, 64), &[], |address| format!("ld.relaxed.gpu.global.b64 $0, {address};"))[0]
    }

    fn clock(&self, code: &Code<'c>) -> Val<'c> {
        let nanoseconds = assemble(code, "mov.u64 $0, %globaltimer;".into(), &[code.int_type(64)], &[], Effect::Memory);
        code.unsigned(code.with(BinaryOp::ShrUI, nanoseconds[0], 20), 32)
    }

    fn shuffle(&self, code: &Code<'c>, word: Val<'c>, mask: u32) -> Val<'c> {
        let text = format!("shfl.sync.bfly.b32 $0, $1, {mask}, 31, -1;");
        assemble(code, text, &[word.get_type()], &[word], Effect::Collective)[0]
    }

    fn add_by_multiplying(&self, code: &Code<'c>, a: Val<'c>, b: Val<'c>) -> Val<'c> {
        // Grids have one dimension, so this is a 1 that the assembler cannot fold.
        let one = code.call("llvm.nvvm.read.ptx.sreg.nctaid.z", code.int_type(32), &[]);
        pure(code, "mad.lo.u32", a.get_type(), &[a, one, b])
    }

    fn approximate(&self, code: &Code<'c>, op: Approximation, value: Val<'c>) -> Val<'c> {
        let instruction = match op {
            Approximation::Exp2Flushing => "ex2.approx.ftz.f32",
            Approximation::ReciprocalFlushing => "rcp.approx.ftz.f32",
            Approximation::Rsqrt => "rsqrt.approx.f32",
            Approximation::Sqrt => "sqrt.approx.f32",
            Approximation::Saturate => "cvt.sat.f32.f32",
        };
        pure(code, instruction, value.get_type(), &[value])
    }

    fn narrow_pair(&self, code: &Code<'c>, ty: ScalarType, low: Val<'c>, high: Val<'c>) -> Option<Val<'c>> {
        let format = match ty {
            ScalarType::F16 | ScalarType::BF16 => ty.name(),
            ScalarType::F8E4M3FN if self.capability >= FIRST_WITH_FP8 => "satfinite.e4m3",
            ScalarType::F8E5M2 if self.capability >= FIRST_WITH_FP8 => "satfinite.e5m2",
            _ => return None,
        };
        Some(
            code.unsigned(
                pure(code, &format!("cvt.rn.{format}x2.f32"), code.int_type(2 * ty.bits()), &[high, low]),
                32,
            ),
        )
    }

    fn widen(&self, code: &Code<'c>, ty: ScalarType, bits: Val<'c>) -> Option<Val<'c>> {
        let bits = code.unsigned(bits, 16);
        let half = match ty {
            ScalarType::F16 => bits,
            ScalarType::F8E5M2 => code.with(BinaryOp::ShlI, bits, 8),
            ScalarType::F8E4M3FN if self.capability >= FIRST_WITH_FP8 => {
                code.unsigned(pure(code, "cvt.rn.f16x2.e4m3x2", code.int_type(32), &[bits]), 16)
            }
            _ => return None,
        };
        Some(code.cast(
            Opcode::FPExt,
            code.bitcast(half, code.context.f16_type().into()),
            code.context.f32_type().into(),
        ))
    }

    fn join(&self, code: &Code<'c>, low: Field<'c>, high: Field<'c>, bytes: u32) -> Val<'c> {
        let sources = (0..bytes).map(|i| low.first_byte + i).chain((0..bytes).map(|i| 4 + high.first_byte + i));
        let selector = sources.rev().fold(0, |selector, source| selector << 4 | source);
        code.call("llvm.nvvm.prmt", code.int_type(32), &[low.word, high.word, code.int(32, selector.into())])
    }

    fn library(&self, code: &Code<'c>, symbol: &str, result: ScalarType, arguments: &[Val<'c>]) -> Val<'c> {
        code.call(symbol, code.scalar_type(result), arguments)
    }

    fn prefers_calls(&self) -> bool {
        false
    }
}

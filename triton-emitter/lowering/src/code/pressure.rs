//! Orders a thread's arithmetic so that few values are live at once.
//!
//! Code is written one tensor operation at a time, which keeps whole tensors live between operations. The assembler
//! undoes that only in part, and a kernel that fills its registers with a row then spills. So each instruction is put
//! off until something with an effect needs it, unless it is the last use of a value, and so frees a register.

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::values::{BasicValue, CallSiteValue, InstructionOpcode as Opcode, InstructionValue};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Code;

/// In a block of this many instructions, the assembler no longer finds an order that fits the registers.
const LONG_BLOCK: usize = 5000;

struct Node {
    is_movable: bool,
    is_placed: bool,
    /// Those in the same block, each once.
    operands: SmallVec<[usize; 3]>,
    users: SmallVec<[usize; 3]>,
    /// The users that are still to be placed; one more if another block uses it.
    waiting: usize,
}

impl<'c> Code<'c> {
    /// Reorders every block of the module if registers are scarce, and else only the very long ones. Whatever has an
    /// effect keeps its order.
    pub fn shorten_lives(&self, are_registers_scarce: bool) {
        for block in self.module.get_functions().flat_map(|function| function.get_basic_blocks()) {
            let instructions: Vec<_> = block.get_instructions().filter(|it| it.get_opcode() != Opcode::Phi).collect();
            if !are_registers_scarce && instructions.len() < LONG_BLOCK {
                continue;
            }
            let order = order(graph(&instructions));
            self.builder.position_at_end(block);
            for instruction in order.into_iter().map(|at| instructions[at]) {
                instruction.remove_from_basic_block();
                self.builder.insert_instruction(&instruction, None);
            }
        }
    }
}

fn is_movable(instruction: InstructionValue<'_>) -> bool {
    use Opcode::*;
    match instruction.get_opcode() {
        Call => CallSiteValue::try_from(instruction).is_ok_and(|call| {
            let memory = call.get_enum_attribute(AttributeLoc::Function, Attribute::get_named_enum_kind_id("memory"));
            memory.is_some_and(|effects| effects.get_enum_value() == 0)
        }),
        Add | Sub | Mul | And | Or | Xor | Shl | LShr | AShr | FAdd | FSub | FMul | FDiv | FNeg | ICmp | FCmp => true,
        Select | BitCast | Trunc | ZExt | SExt | FPExt | FPTrunc | SIToFP | UIToFP | FPToSI | FPToUI => true,
        ExtractValue | Freeze => true,
        _ => false,
    }
}

fn graph<'c>(instructions: &[InstructionValue<'c>]) -> Vec<Node> {
    let place: FxHashMap<InstructionValue<'c>, usize> = instructions.iter().copied().zip(0..).collect();
    let mut nodes: Vec<Node> = Vec::with_capacity(instructions.len());
    let mut uses = vec![0; instructions.len()];
    for (at, &instruction) in instructions.iter().enumerate() {
        let mut operands = SmallVec::new();
        let values = instruction.get_operands().flatten().filter_map(|operand| operand.value()?.as_instruction_value());
        for &operand in values.filter_map(|value| place.get(&value)) {
            uses[operand] += 1;
            if !operands.contains(&operand) {
                operands.push(operand);
                nodes[operand].users.push(at);
            }
        }
        let (is_movable, users) = (is_movable(instruction), SmallVec::new());
        nodes.push(Node { is_movable, is_placed: false, operands, users, waiting: 0 });
    }
    for ((node, instruction), local) in nodes.iter_mut().zip(instructions).zip(uses) {
        let all = std::iter::successors(instruction.get_first_use(), |it| it.get_next_use()).count();
        node.waiting = node.users.len() + usize::from(all > local);
    }
    nodes
}

/// The last node is the block's terminator, which stays last.
fn order(mut nodes: Vec<Node>) -> Vec<usize> {
    let (mut order, last) = (Vec::with_capacity(nodes.len()), nodes.len() - 1);
    let effects = (0..last).filter(|&at| !nodes[at].is_movable);
    let for_other_blocks = (0..last).filter(|&at| nodes[at].users.is_empty());
    let mut pending: Vec<usize> = effects.chain(for_other_blocks).chain([last]).rev().collect();
    while let Some(&at) = pending.last() {
        if let Some(&operand) = nodes[at].operands.iter().find(|&&operand| !nodes[operand].is_placed) {
            pending.push(operand);
            continue;
        }
        pending.pop();
        if std::mem::replace(&mut nodes[at].is_placed, true) {
            continue;
        }
        order.push(at);
        let mut touched = nodes[at].users.clone();
        for operand in nodes[at].operands.clone() {
            nodes[operand].waiting -= 1;
            if nodes[operand].waiting == 1 {
                touched.extend(nodes[operand].users.iter().copied());
            }
        }
        let frees_a_register = |&user: &usize| {
            let mut operands = nodes[user].operands.iter().map(|&operand| &nodes[operand]);
            let is_ready = nodes[user].is_movable && operands.clone().all(|operand| operand.is_placed);
            is_ready && operands.any(|operand| operand.waiting == 1)
        };
        pending.extend(touched.into_iter().rev().filter(frees_a_register));
    }
    order
}

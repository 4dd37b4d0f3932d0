//! The kernel of a whole loop, or of several copies, from its [`Persistent`] schedule.

use hlofuse_lowering::tt::{self, Access, BinaryOp, Builder, CastOp, IntPredicate, Parameter, ScalarType, Value};
use hlofuse_lowering::{self as lowering, Kernel};
use hlofuse_stream_executor::DeviceDescription;
use hlofuse_tiling::persistent::{BufferId, Deal, Home, Persistent, Reach, Repeat, Task, Teamwork, Transfer, Work};

use crate::{Error, Frame, TiledFusion, kernel_parameters, record_tile};

/// The widest access of a thread.
const VECTOR_BYTES: i64 = 16;

/// The buffers that the kernel takes, in order. After them a cooperative grid takes an `i32` in global memory that is 0,
/// and its number of blocks.
pub fn arguments(plan: &Persistent) -> Vec<BufferId> {
    (0..plan.homes.len()).filter_map(|buffer| plan.argument(BufferId(buffer))).collect()
}

/// The Triton IR of `work`. `fusions` has the fusion of each stage.
pub fn create_triton_module<'c>(
    context: &'c tt::Context,
    name: &str,
    (work, fusions): (&Work, &[&TiledFusion]),
    plan: &Persistent,
) -> Result<tt::Module<'c>, Error> {
    let mut parameters = vec![Parameter::Pointer(ScalarType::I8, Access::Aliased); arguments(plan).len()];
    if plan.teamwork == Teamwork::Grid {
        parameters.extend([Parameter::Pointer(ScalarType::I32, Access::Written), Parameter::I32]);
    }
    let mut builder = Builder::new(name, &parameters);
    let mut parameters = builder.parameters().to_vec().into_iter();
    let (block, shared) = (builder.program_id(), builder.shared_memory(plan.shared_bytes));
    let pointer = |(buffer, home): (usize, &Home)| match *home {
        Home::Global => parameters.next().expect("each has a parameter"),
        Home::Replicated(offset) => {
            let offset = builder.int(ScalarType::I32, offset.into());
            builder.add_ptr(shared, offset)
        }
        // The pointer is to where the whole array would start.
        Home::Divided(offset) => {
            let share = plan.shares[buffer].expect("a divided buffer has shares") as i64;
            let [offset, share] = [offset.into(), share].map(|number| builder.int(ScalarType::I32, number));
            let skipped = builder.binary(BinaryOp::MulI, block, share);
            let offset = builder.binary(BinaryOp::SubI, offset, skipped);
            builder.add_ptr(shared, offset)
        }
    };
    let pointers = plan.homes.iter().enumerate().map(pointer).collect();
    let counter = parameters.next();
    let blocks = parameters.next().unwrap_or_else(|| builder.int(ScalarType::I32, plan.blocks.into()));
    let mut recorder = Recorder { builder, work, fusions, plan, pointers, block, blocks, counter };
    recorder.sequence(&plan.tasks)?;
    let mut module = recorder.builder.finish(context)?;
    module.canonicalize()?;
    Ok(module)
}

/// Lowers what [`create_triton_module`] made.
pub fn compile_triton_to_llvm(
    module: &tt::Module,
    plan: &Persistent,
    device: &DeviceDescription,
) -> Result<Kernel, Error> {
    let mut options = lowering::Options::default();
    (options.num_warps, options.grid_size) = (plan.warps, Some(plan.blocks));
    let mut kernel = lowering::lower(module, device, &options)?;
    kernel.grid = Some(plan.blocks);
    kernel.cluster_size = if plan.teamwork == Teamwork::Cluster { plan.blocks } else { 1 };
    Ok(kernel)
}

struct Recorder<'a> {
    builder: Builder,
    work: &'a Work,
    fusions: &'a [&'a TiledFusion<'a>],
    plan: &'a Persistent,
    /// By buffer, in the roles that they have here.
    pointers: Vec<Value>,
    block: Value,
    blocks: Value,
    /// Of a grid's barriers.
    counter: Option<Value>,
}

impl Recorder<'_> {
    fn int(&mut self, value: i64) -> Value {
        self.builder.int(ScalarType::I32, value)
    }

    fn with(&mut self, op: BinaryOp, value: Value, constant: i64) -> Value {
        let constant = self.builder.int(self.builder.type_of(value).element(), constant);
        self.builder.binary(op, value, constant)
    }

    fn compare(&mut self, predicate: IntPredicate, value: Value, constant: i64) -> Value {
        let constant = self.builder.int(self.builder.type_of(value).element(), constant);
        self.builder.cmpi(predicate, value, constant)
    }

    fn pointer(&mut self, buffer: BufferId, ty: ScalarType) -> Value {
        self.builder.cast(CastOp::Bitcast, self.pointers[buffer.0], ty)
    }

    fn scalar(&mut self, buffer: BufferId) -> Value {
        let pointer =
            self.pointer(buffer, if self.plan.sizes[buffer.0] == 1 { ScalarType::I8 } else { ScalarType::I32 });
        self.builder.load(pointer, None, None)
    }

    fn sequence(&mut self, tasks: &[Task]) -> Result<(), Error> {
        for task in tasks {
            match task {
                Task::Stage(stage) => self.stage(*stage)?,
                Task::Copy(transfer) => self.copy(*transfer),
                Task::Loop { repeat, body, swaps, restore } => self.repeat(repeat, body, swaps, restore)?,
                Task::Case { selector, branches } => self.choose(*selector, branches)?,
                Task::Barrier(Reach::Block) => self.builder.barrier(),
                Task::Barrier(Reach::Blocks) => match self.counter {
                    Some(counter) => self.builder.grid_barrier(counter, self.blocks),
                    None => self.builder.cluster_barrier(),
                },
            }
        }
        Ok(())
    }

    fn stage(&mut self, stage: usize) -> Result<(), Error> {
        let ((tiled, buffers), (schedule, deal)) = (&self.work.stages[stage], &self.plan.stages[stage]);
        let fusion = self.fusions[stage].restricted(tiled.clone(), schedule.clone());
        let pointer = |(&buffer, parameter): (&BufferId, Parameter)| match parameter {
            Parameter::Pointer(ty, _) => self.pointer(buffer, ty),
            _ => unreachable!("a fusion takes pointers"),
        };
        let arguments = buffers.iter().zip(kernel_parameters(&fusion, &[])).map(pointer).collect();
        let (count, blocks) = (i64::from(fusion.blocks()), i64::from(self.plan.blocks));
        let (tile, is_loop) = match *deal {
            Deal::Replicated => (self.int(0), false),
            Deal::Runs(1) if count == blocks => (self.block, false),
            Deal::Runs(run) => {
                let first = self.with(BinaryOp::MulI, self.block, run);
                let end = self.with(BinaryOp::AddI, first, run);
                let (end, step) = (self.with(BinaryOp::MinSI, end, count), self.int(1));
                (self.builder.begin_for(first, end, step, &[]).0, true)
            }
            Deal::InTurn => {
                let (end, step) = (self.int(count), self.with(BinaryOp::MaxSI, self.blocks, 1));
                (self.builder.begin_for(self.block, end, step, &[]).0, true)
            }
        };
        let mut frame = Frame::new(arguments, tile);
        let (inputs, outputs) = buffers.split_at(tiled.inputs().len());
        let is_loaded =
            |buffer: &BufferId| (0..inputs.len()).any(|input| inputs[input] == *buffer && tiled.reads(input));
        let is_fenced = |&at: &usize| self.plan.homes[outputs[at].0] != Home::Global && is_loaded(&outputs[at]);
        frame.fenced_outputs = (0..outputs.len()).filter(is_fenced).collect();
        record_tile(&mut self.builder, &fusion, &frame)?;
        if is_loop {
            self.builder.end_for(&[]);
        }
        Ok(())
    }

    fn copy(&mut self, transfer: Transfer) {
        let (size, share) = (self.plan.sizes[transfer.to.0] as i64, self.plan.share_of(transfer).map(|it| it as i64));
        let word = if (size | share.unwrap_or(0)) % 4 == 0 { ScalarType::I32 } else { ScalarType::I8 };
        let width = i64::from(word.bits() / 8);
        let (words, vector) = (size / width, VECTOR_BYTES / width);
        let own = match share {
            Some(share) => self.int(share / width),
            None => {
                let vectors = self.int(words / vector);
                let each = self.builder.binary(BinaryOp::DivUI, vectors, self.blocks);
                let each = self.with(BinaryOp::AddI, each, 1);
                self.with(BinaryOp::MulI, each, vector)
            }
        };
        let is_replicated = matches!(self.plan.homes[transfer.to.0], Home::Replicated(_));
        let mut place = self.block;
        if let (first @ 1.., Some(share)) = (self.plan.first_blocks[transfer.to.0], share) {
            // Read without its sign, the place of an earlier block is past the end too.
            place = self.with(BinaryOp::SubI, place, first.into());
            place = self.with(BinaryOp::MinUI, place, (size - 1) / share.max(1) + 1);
        }
        let start = if is_replicated { self.int(0) } else { self.builder.binary(BinaryOp::MulI, place, own) };
        let end = self.builder.binary(BinaryOp::AddI, start, own);
        let end = self.with(BinaryOp::MinSI, end, words);

        let most = share.map_or(words, |share| words.min(share / width));
        let length = (32 * i64::from(self.plan.warps) * vector).min((most as u64).next_power_of_two() as i64);
        let step = self.int(length);
        let (first, _) = self.builder.begin_for(start, end, step, &[]);
        let within = self.builder.range(1, 0, length);
        let positions = self.builder.binary(BinaryOp::AddI, first, within);
        let mask = Some(self.builder.cmpi(IntPredicate::Slt, positions, end));
        let [from, to] = [transfer.from, transfer.to].map(|buffer| {
            let pointer = self.pointer(buffer, word);
            self.builder.add_ptr(pointer, positions)
        });
        let values = self.builder.load(from, mask, None);
        self.builder.store(to, values, mask);
        self.builder.end_for(&[]);
    }

    fn repeat(&mut self, repeat: &Repeat, body: &[Task], swaps: &[Transfer], restore: &[Task]) -> Result<(), Error> {
        let count =
            if let Repeat::Times(count) = repeat { i64::try_from(*count).unwrap_or(i64::MAX) } else { i64::MAX };
        let ty = if count < 1 << 30 { ScalarType::I32 } else { ScalarType::I64 };
        let [first, end, step] = [0, count, 1].map(|bound| self.builder.int(ty, bound));
        let outside = self.pointers.clone();
        let (iteration, _) = self.builder.begin_for(first, end, step, &[]);
        let is_odd = self.exchange_roles(iteration, swaps);
        if let Repeat::While(condition, predicate) = repeat {
            self.sequence(condition)?;
            let predicate = self.scalar(*predicate);
            let [goes_on, ends] = [IntPredicate::Ne, IntPredicate::Eq].map(|it| self.compare(it, predicate, 0));
            let is_misplaced = self.builder.binary(BinaryOp::AndI, ends, is_odd);
            self.when(is_misplaced, restore)?;
            self.builder.continue_if(goes_on);
        }
        self.sequence(body)?;
        self.builder.end_for(&[]);
        self.pointers.clone_from(&outside);
        if matches!(repeat, Repeat::Times(count) if count % 2 == 1) {
            swaps.iter().for_each(|swap| self.pointers.swap(swap.from.0, swap.to.0));
            self.sequence(restore)?;
            self.pointers = outside;
        }
        Ok(())
    }

    /// Gives the pointers the roles that they have in `iteration`, and says whether those are exchanged.
    fn exchange_roles(&mut self, iteration: Value, swaps: &[Transfer]) -> Value {
        let parity = self.with(BinaryOp::AndI, iteration, 1);
        let is_odd = self.compare(IntPredicate::Ne, parity, 0);
        for swap in swaps {
            let [from, to] = [swap.from, swap.to].map(|buffer| self.pointers[buffer.0]);
            self.pointers[swap.from.0] = self.builder.select(is_odd, to, from);
            self.pointers[swap.to.0] = self.builder.select(is_odd, from, to);
        }
        is_odd
    }

    fn when(&mut self, condition: Value, tasks: &[Task]) -> Result<(), Error> {
        self.builder.begin_if(condition);
        self.sequence(tasks)?;
        self.builder.end_if(&[]);
        Ok(())
    }

    fn choose(&mut self, selector: BufferId, branches: &[Vec<Task>]) -> Result<(), Error> {
        let value = self.scalar(selector);
        // Read without its sign, a negative index is past the end too.
        let picked = if self.plan.sizes[selector.0] == 1 {
            let is_false = self.compare(IntPredicate::Eq, value, 0);
            self.builder.cast(CastOp::ExtUI, is_false, ScalarType::I32)
        } else {
            self.with(BinaryOp::MinUI, value, branches.len() as i64 - 1)
        };
        for (index, branch) in (0..).zip(branches) {
            let is_picked = self.compare(IntPredicate::Eq, picked, index);
            self.when(is_picked, branch)?;
        }
        Ok(())
    }
}

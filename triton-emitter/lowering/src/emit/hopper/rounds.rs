//! Writes the loop that [`Rounds`] describes.

use hlofuse_stream_executor::mma::WGMMA_ROWS;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::consumer::Consumer;
use super::staging::piece_bits;
use super::{Registers, repeat};
use crate::code::Val;
use crate::hopper::{Rounds, columns_of};
use crate::tt::BinaryOp::{AddI, DivUI, MulI, RemUI};
use crate::tt::IntPredicate::{Eq, Ult};
use crate::tt::Value;
use crate::tt::ir::OpKind;

/// The registers of the round with this corner.
fn registers_of(rounds: &Rounds, [row, column]: [u32; 2]) -> Vec<usize> {
    let (layout, first) = (&rounds.layout, row * columns_of(&rounds.layout) + column);
    let within = piece_bits(layout, rounds.columns);
    layout.elements().filter(|element| element & !within == first).map(|element| layout.register_of(element)).collect()
}

impl<'c> Consumer<'_, '_, 'c> {
    pub(super) fn rounds(&mut self, rounds: &Rounds) {
        let (code, pipeline) = (self.roles.code, self.roles.pipeline);
        let stores = Vec::from_iter(rounds.stores.iter().map(|&number| (&pipeline.stores[number], number)));
        let of_round = |at: usize| {
            stores[at]
                .0
                .pieces
                .iter()
                .filter(|&&[row, column]| row == 0 && column < rounds.columns)
                .map(move |it| (it[1], at))
        };
        let mut pieces = Vec::from_iter((0..stores.len()).flat_map(of_round));
        pieces.sort_unstable();
        let of_row = rounds.corners.iter().filter(|corner| corner[0] == 0).count() as i64;

        self.emitter.block(&rounds.before);
        for value in &rounds.narrowed {
            for (_, registers) in &mut self.emitter.values[value.index()] {
                let (scalars, ty) = (&self.emitter.scalars, registers[0].get_type());
                *registers = scalars.pack(registers).into_iter().flat_map(|word| scalars.unpack(word, ty)).collect();
            }
        }
        self.roles.hopper.wait_for_stores(code, 0);
        repeat(code, &[self.roles.int(0)], |carried| {
            let round = carried[0];
            let mut values = self.picked(rounds, round);
            code.mark_epilogue();
            for op in &rounds.body.ops {
                let mut operands = Vec::from_iter(op.operands.iter().map(|operand| values[operand].clone()));
                let result = match op.kind {
                    OpKind::Reshape => operands.remove(0),
                    _ => self.emitter.elementwise(op, &operands, operands[0].len()),
                };
                values.insert(op.results[0], result);
            }
            let row = code.with(MulI, code.with(DivUI, round, of_row), (pipeline.team.groups * WGMMA_ROWS).into());
            let left = code.with(MulI, code.with(RemUI, round, of_row), rounds.columns.into());
            let earlier = code.with(MulI, round, pieces.len() as i64);
            for (count, &(column, at)) in (0..).zip(&pieces) {
                let (store, number) = stores[at];
                // Each round is written as the first would be.
                let own = &values[&store.op.accessed()];
                let mut registers = vec![own[0]; rounds.layout.register_count()];
                registers_of(rounds, [0, 0]).into_iter().zip(own).for_each(|(at, &value)| registers[at] = value);
                self.await_buffers(pipeline.buffers - 1);
                let buffer = self.buffer(code.with(AddI, earlier, count));
                self.write(store, &registers, column, buffer);
                self.send(number, buffer, [row, code.with(AddI, left, column.into())]);
            }
            let next = code.with(AddI, round, 1);
            (vec![next], code.compare_with(Ult, next, rounds.corners.len() as i64))
        });
    }

    /// The registers of each input that belong to `round`.
    fn picked(&mut self, rounds: &Rounds, round: Val<'c>) -> FxHashMap<Value, Registers<'c>> {
        let (code, outside) = (self.roles.code, self.emitter.values.clone());
        let (after, mut arms) = (code.new_block(), Vec::new());
        // 16-bit values cross in pairs.
        let is_paired =
            |this: &Self, input: &Value| code.width_of(code.register_type(this.emitter.function.ty(*input))) == 16;
        for (number, &corner) in (0..).zip(&rounds.corners) {
            let next = (number + 1 < rounds.corners.len() as i64).then(|| {
                let (next, own) = (code.new_block(), code.new_block());
                code.branch(code.compare_with(Eq, round, number), own, next);
                code.enter(own);
                next
            });
            self.emitter.block(&rounds.picking);
            let words = rounds.inputs.iter().map(|input| {
                let all = self.emitter.get(*input, rounds.layout);
                let own = Vec::from_iter(registers_of(rounds, corner).into_iter().map(|at| all[at]));
                if is_paired(self, input) { self.emitter.scalars.pack(&own) } else { own }
            });
            arms.push((Vec::from_iter(words), code.jump(after)));
            self.emitter.values.clone_from(&outside);
            code.enter(next.unwrap_or(after));
        }

        let mut distinct = IndexSet::<Registers<'c>, FxBuildHasher>::default();
        let places = Vec::from_iter((0..rounds.inputs.len()).map(|input| {
            let choices = |word: usize| arms.iter().map(|(words, _)| words[input][word]).collect();
            Vec::from_iter((0..arms[0].0[input].len()).map(|word| distinct.insert_full(choices(word)).0))
        }));
        let merged = Vec::from_iter(distinct.iter().map(|choices| {
            if choices.iter().all(|&choice| choice == choices[0]) {
                return choices[0];
            }
            let phi = code.phi(choices[0], arms[0].1);
            choices.iter().zip(&arms).skip(1).for_each(|(choice, arm)| phi.add_incoming(&[(choice, arm.1)]));
            phi.as_basic_value()
        }));
        let unpacked = |(input, places): (&Value, Vec<usize>)| {
            let ty = code.register_type(self.emitter.function.ty(*input));
            let values =
                |word: Val<'c>| if word.get_type() == ty { vec![word] } else { self.emitter.scalars.unpack(word, ty) };
            (*input, places.into_iter().flat_map(|place| values(merged[place])).collect())
        };
        rounds.inputs.iter().zip(places).map(unpacked).collect()
    }
}

//! Stores through shared memory. A warpgroup writes a piece into one of its buffers, and one of its threads hands
//! that to TMA. It waits only when it comes back to a buffer, so the last pieces leave during the next tile.

use hlofuse_stream_executor::mma::{WARPGROUP_WARPS, WGMMA_ROWS};

use super::Roles;
use super::consumer::Consumer;
use crate::code::Val;
use crate::hopper::{GROUP_THREADS, StagedStore, columns_of};
use crate::layout::{Layout, bits_of, union};
use crate::target::Transfer;
use crate::tt::BinaryOp::{AddI, MulI, RemUI};
use crate::tt::IntPredicate::Eq;

/// `stmatrix` moves four 8 by 8 matrices: 16 rows of this many columns.
const MATRIX_COLUMNS: u32 = 16;

/// The index bits in which a thread's elements of a piece of so many columns differ.
pub(super) fn piece_bits(layout: &Layout, columns: u32) -> u32 {
    union(&Vec::from_iter(bits_of(layout.registers).filter(|&bit| bit < columns || bit == 8 * columns_of(layout))))
}

impl<'c> Consumer<'_, '_, 'c> {
    /// Makes the stores side by side, a piece of each at a time, so that what their values share is soon done with.
    pub(super) fn store(&mut self, numbers: &[usize]) {
        let (roles, Roles { code, pipeline, .. }) = (self.roles, self.roles);
        let stores = Vec::from_iter(numbers.iter().map(|&number| (&pipeline.stores[number], number)));
        let registers =
            Vec::from_iter(stores.iter().map(|(store, _)| self.emitter.get(store.op.accessed(), store.layout)));
        let of_store = |at: usize| stores[at].0.pieces.iter().map(move |&piece| (piece, at));
        let mut pieces: Vec<([u32; 2], usize)> = (0..stores.len()).flat_map(of_store).collect();
        pieces.sort_unstable();
        code.mark_epilogue();
        for ([row, column], at) in pieces {
            if self.pieces == 0 || self.pieces >= pipeline.buffers {
                self.await_buffers(if self.pieces == 0 { 0 } else { pipeline.buffers - 1 });
            }
            let ((store, number), buffer) = (stores[at], self.buffer(roles.int(self.pieces)));
            self.pieces += 1;
            self.write(store, &registers[at], row * columns_of(&store.layout) + column, buffer);
            self.send(number, buffer, [row, column].map(|at| roles.int(at)));
        }
    }

    /// Waits until TMA has read all but the latest `pending` buffers. Threads that issued no store wait for the one that did.
    pub(super) fn await_buffers(&self, pending: u32) {
        self.roles.hopper.wait_for_stores(self.roles.code, pending);
        self.roles.hopper.named_barrier(self.roles.code, self.member.group_barrier, GROUP_THREADS);
    }

    /// The address of the buffer that follows so many pieces.
    pub(super) fn buffer(&self, pieces: Val<'c>) -> Val<'c> {
        let Roles { code, pipeline, .. } = *self.roles;
        let first = code.with(MulI, self.member.group, pipeline.buffers.into());
        let number = code.add(first, code.with(RemUI, pieces, pipeline.buffers.into()));
        code.with(AddI, code.with(MulI, number, pipeline.buffer_bytes.into()), pipeline.staging_start().into())
    }

    /// Hands a buffer to TMA, as the piece of store `number` that the first warpgroup has at this row and column.
    pub(super) fn send(&self, number: usize, buffer: Val<'c>, [row, column]: [Val<'c>; 2]) {
        let (roles, Roles { code, pipeline, hopper, .. }) = (self.roles, self.roles);
        let (store, group_row) =
            (&pipeline.stores[number], code.with(MulI, self.member.group_in_team, WGMMA_ROWS.into()));
        let is_leader = code.compare_with(Eq, code.with(RemUI, roles.warp, WARPGROUP_WARPS.into()), 0);
        hopper.fence_shared_writes(code);
        hopper.named_barrier(code, self.member.group_barrier, GROUP_THREADS);
        let piece = store.place([code.add(group_row, row), column]);
        let transfer = |first: [u32; 2]| {
            let place = [0, 1].map(|d| code.with(AddI, piece[d], first[d].into()));
            let coordinates = roles.coordinates(&self.emitter, &store.tensor, place);
            let shared = code.with(AddI, buffer, store.image.offset(first).into());
            Transfer { map: pipeline.slots.len() + number, coordinates, shared }
        };
        hopper.tma_store(code, &Vec::from_iter(store.image.boxes().into_iter().map(transfer)), is_leader);
    }

    /// Writes the piece whose first element is `first`.
    pub(super) fn write(&self, store: &StagedStore<'_>, registers: &[Val<'c>], first: u32, buffer: Val<'c>) {
        let (Roles { code, hopper, .. }, StagedStore { layout, image, is_transposed, .. }) = (self.roles, store);
        let (row, by_matrices) = (columns_of(layout), image.element_bytes == 2 && store.columns >= MATRIX_COLUMNS);

        // The elements that one instruction takes from each thread, and the one whose address each thread gives.
        let mut threads = layout.threads[..GROUP_THREADS.ilog2() as usize].to_vec();
        let vector = match (by_matrices, is_transposed) {
            (true, _) => {
                let line = if *is_transposed { 1 } else { row };
                threads[..5].copy_from_slice(&[line, 2 * line, 4 * line, 8 * row, 8]);
                vec![1, 8 * row, 8]
            }
            (false, false) => vec![1],
            (false, true) => vec![],
        };
        let offset = |element: u32| image.offset(store.place([element / row, element % row]));
        let place = self.emitter.image_places(image, &threads.into_iter().map(offset).collect::<Vec<_>>(), buffer);

        let within = piece_bits(layout, store.columns);
        for (element, members) in
            layout.vectors(&vector, 0).into_iter().filter(|(element, _)| element & !within == first)
        {
            let (place, values) =
                (place(offset(element & within)), members.iter().map(|&register| registers[register]));
            if by_matrices {
                let words = self.emitter.scalars.pack(&values.collect::<Vec<_>>());
                hopper.store_matrices(code, code.with(AddI, place.base, place.offset.into()), &words, *is_transposed);
            } else {
                self.emitter.write(place, values);
            }
        }
    }
}

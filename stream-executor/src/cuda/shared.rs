//! Ranks that share a GPU. They have one stream and one graph, and each rank's memory follows the one before.
//!
//! Between two meetings the ranks' kernels are independent steps. A joint launch is a single grid that holds them all,
//! since separate kernels that wait for each other need not both be resident.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::driver::{Context, During};
use super::function::Function;
use super::graph::Step;
use super::{Company, Loaded, combine};
use crate::backend::{Backend, Session};
use crate::program::{
    ALLOCATION_ALIGNMENT, Arrival, BufferSlice, Collective, CollectiveKind, CudaModule, FillPattern, Launch, Reduction,
    Thunk, ThunkKind,
};
use crate::walk::{Meeting, Walk};
use crate::{DeviceDescription, Error, Handlers, Program};

pub(super) struct Sharing {
    ranks: u32,
    /// How many each rank has.
    allocations: u32,
    /// From one rank's memory to the next's.
    stride: u64,
    /// By the size of the group too.
    combiners: HashMap<(Reduction, usize), Function>,
}

impl Loaded {
    pub(crate) fn shared(
        context: Context,
        device: &DeviceDescription,
        (program, modules): (&Program, &[CudaModule]),
        handlers: &Handlers,
        ranks: u32,
    ) -> Result<Self, Error> {
        let mut loaded = Self::uncaptured(context, device, &program.for_each_of(ranks), modules, handlers, None)?;
        let mut combiners = HashMap::new();
        for thunk in program.all_thunks() {
            let ThunkKind::Collective(Collective { kind, groups, .. }) = &thunk.kind else { continue };
            let (&CollectiveKind::AllReduce(reduction) | &CollectiveKind::ReduceScatter(reduction)) = kind else {
                continue;
            };
            for group in groups {
                if let Entry::Vacant(entry) = combiners.entry((reduction, group.len())) {
                    let (kernel, ptx) = combine::kernel(reduction, group.len());
                    entry.insert(Function::load(context, device, &kernel, ptx.as_bytes())?.0);
                }
            }
        }
        loaded.has_foreign_kernels |= !combiners.is_empty();
        let (allocations, stride) = (program.allocations.len() as u32, program.memory_bytes());
        loaded.company = Company::Sharing(Sharing { ranks, allocations, stride, combiners });
        loaded.capture(&program.thunks)?;
        Ok(loaded)
    }

    fn sharing(&self) -> &Sharing {
        let Company::Sharing(sharing) = &self.company else { unreachable!("only ranks that share a GPU come here") };
        sharing
    }

    /// Queues one run of every rank. Control flow may take them different ways, so groups meet as they are complete.
    pub(super) fn queue_together(&mut self, thunks: &[Thunk]) -> Result<(), Error> {
        let &Sharing { ranks, allocations, .. } = self.sharing();
        let mut walks: Vec<_> = (0..ranks).map(|rank| Walk::new(thunks, rank, rank * allocations)).collect();
        let mut places: Vec<_> = walks.iter_mut().map(|walk| walk.advance(self)).collect::<Result<_, _>>()?;
        loop {
            let mut meetings = places.iter().flatten().map(|meeting| (meeting, meeting.complete_groups(&places)));
            let Some((meeting, groups)) = meetings.find(|(_, groups)| !groups.is_empty()) else { break };
            match meeting.kind.as_ref() {
                ThunkKind::JointLaunch(joint) => {
                    self.launch_together(meeting.name(), &joint.launch, &groups.concat())?
                }
                ThunkKind::Collective(collective) => groups.iter().try_for_each(|it| self.exchange(collective, it))?,
                _ => unreachable!("nothing else is a meeting"),
            }
            for rank in groups.concat() {
                places[rank as usize] = walks[rank as usize].advance(self)?;
            }
        }
        // As on GPUs of their own, those who are there wait in vain, and their kernel says for whom.
        if let Some(meeting) = places.iter().flatten().next()
            && let ThunkKind::JointLaunch(joint) = meeting.kind.as_ref()
        {
            let present = Vec::from_iter((0..ranks).filter(|&rank| places[rank as usize].as_ref() == Some(meeting)));
            self.launch_together(meeting.name(), &joint.launch, &present)?;
        }
        Meeting::stalled(&places).map_or(Ok(()), Err)
    }

    fn launch_together(&mut self, name: &str, launch: &Launch, present: &[u32]) -> Result<(), Error> {
        let &Sharing { ranks, stride, .. } = self.sharing();
        let present = present.iter().fold(0, |bits, rank| bits | 1 << rank);
        self.launch_jointly(name, launch, 0..ranks, [stride / ALLOCATION_ALIGNMENT, present])
    }

    fn exchange(&mut self, collective: &Collective, group: &[u32]) -> Result<(), Error> {
        let allocations = self.sharing().allocations;
        let of = |rank: u32, slice: BufferSlice| slice.renumbered(rank * allocations);
        for (position, &receiver) in group.iter().enumerate().filter(|_| collective.destination.size > 0) {
            for arrival in collective.arrivals(group, position) {
                match arrival {
                    Arrival::Copy { sender, source, destination } => {
                        self.copy(of(sender, source), of(receiver, destination))?
                    }
                    Arrival::Zeros(destination) => self.fill(of(receiver, destination), FillPattern::U8(0))?,
                    Arrival::Reduce { destination, .. }
                        if position > 0 && matches!(collective.kind, CollectiveKind::AllReduce(_)) =>
                    {
                        self.copy(of(group[0], destination), of(receiver, destination))?;
                    }
                    Arrival::Reduce { reduction, source, destination } => {
                        let sources = group.iter().map(|&member| of(member, source));
                        self.combine(reduction, &sources.collect::<Vec<_>>(), of(receiver, destination))?;
                    }
                }
            }
        }
        Ok(())
    }

    fn combine(
        &mut self,
        reduction: Reduction,
        sources: &[BufferSlice],
        destination: BufferSlice,
    ) -> Result<(), Error> {
        let count = destination.size / reduction.element_bytes();
        let addresses = sources.iter().map(|&source| self.device_address(source));
        let arguments: Vec<u64> = [self.device_address(destination), count].into_iter().chain(addresses).collect();
        let grid = count.div_ceil(combine::THREADS.into()) as u32;
        self.in_its_place(Step::Exclusive, |this, start| {
            let function = &this.sharing().combiners[&(reduction, sources.len())];
            // SAFETY: the stream is live, the kernel was made for these arguments, and the slices are verified.
            unsafe { function.launch(this.stream.get(), start, grid, &arguments, &[]) }
                .during("combine the ranks' arrays")
        })
    }
}

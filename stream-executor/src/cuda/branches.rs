//! Which earlier steps a step of a graph must wait for, going by the memory that each reads and writes.
//!
//! Steps are dealt to a few branches, each of which runs in order. So all that precedes a step is told by one number
//! for each branch, and the work is linear in the steps.

use std::collections::BTreeMap;

use crate::program::{AllocationId, LaunchArgument};

const BRANCHES: usize = 4;

/// A set of steps that has all that precede any of them: for each branch its last step, counted from 1.
#[derive(Clone, Copy, Default)]
struct Past([usize; BRANCHES]);

impl Past {
    fn with(self, other: Self) -> Self {
        Self(std::array::from_fn(|branch| self.0[branch].max(other.0[branch])))
    }
}

/// The steps that have reached some bytes.
#[derive(Clone, Copy, Default)]
struct Users {
    writers: Past,
    all: Past,
}

type Address = (AllocationId, u64);

#[derive(Default)]
pub(super) struct Branches {
    /// Of each step, itself included.
    pasts: Vec<Past>,
    everything: Past,
    /// Of the last step that may have reached any memory.
    fence: Past,
    /// An entry holds until the next one.
    users: BTreeMap<Address, Users>,
}

impl Branches {
    /// Adds a step, and gives the fewest steps, counted from 0, that it must directly follow. Without `arguments` it
    /// runs alone.
    pub fn add(&mut self, arguments: Option<&[LaunchArgument]>) -> Vec<usize> {
        let mut past = if arguments.is_some() { self.fence } else { self.everything };
        for argument in arguments.unwrap_or_default() {
            for users in self.users_of(argument) {
                past = past.with(if argument.is_written() { users.all } else { users.writers });
            }
        }
        // Best is a branch whose last step is waited for anyway, or else the one that has been quiet for longest.
        let Past(ends) = self.everything;
        let free = (0..BRANCHES).filter(|&branch| past.0[branch] == ends[branch]).max_by_key(|&branch| ends[branch]);
        let branch = free.or((0..BRANCHES).min_by_key(|&branch| ends[branch])).expect("there are branches");
        past = past.with(self.past_of(ends[branch]));

        let is_implied = |branch: usize| {
            (0..BRANCHES).any(|other| other != branch && self.past_of(past.0[other]).0[branch] == past.0[branch])
        };
        let direct = (0..BRANCHES).filter(|&it| !is_implied(it)).filter_map(|it| past.0[it].checked_sub(1)).collect();

        past.0[branch] = self.pasts.len() + 1;
        self.pasts.push(past);
        self.everything = self.everything.with(past);
        if arguments.is_none() {
            self.fence = past;
        }
        for argument in arguments.unwrap_or_default() {
            for users in self.users_of(argument) {
                users.all = users.all.with(past);
                if argument.is_written() {
                    users.writers = past;
                }
            }
        }
        direct
    }

    fn past_of(&self, step: usize) -> Past {
        step.checked_sub(1).map_or_else(Past::default, |index| self.pasts[index])
    }

    fn users_of(&mut self, argument: &LaunchArgument) -> impl Iterator<Item = &mut Users> {
        let slice = argument.slice();
        let [start, end] = [slice.offset, slice.offset + slice.size].map(|offset| (slice.allocation, offset));
        // No slice covers an allocation's last entry, so nothing carries over into the next allocation.
        for cut in [end, start] {
            let users = self.users.range(..=cut).next_back().map(|(_, &users)| users).unwrap_or_default();
            self.users.insert(cut, users);
        }
        self.users.range_mut(start..end).map(|(_, users)| users)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::program::BufferSlice;
    use crate::program::LaunchArgument::{ReadOnly, Written};

    fn bytes(allocation: u32, offset: u64, size: u64) -> BufferSlice {
        BufferSlice { allocation: AllocationId(allocation), offset, size }
    }

    #[test]
    fn steps_that_only_read_the_same_memory_fork_and_their_reader_joins_them() {
        let (mut branches, [input, left, right]) = (Branches::default(), [0, 8, 16].map(|at| bytes(0, at, 8)));
        assert_eq!(branches.add(Some(&[Written(input)])), [0; 0]);
        assert_eq!(branches.add(Some(&[ReadOnly(input), Written(left)])), [0]);
        assert_eq!(branches.add(Some(&[ReadOnly(input), Written(right)])), [0]);
        let mut joined = branches.add(Some(&[ReadOnly(bytes(0, 0, 24)), Written(bytes(1, 0, 8))]));
        joined.sort();
        assert_eq!(joined, [1, 2]);
        assert_eq!(branches.add(Some(&[Written(bytes(2, 0, 8))])), [0; 0]);
    }

    fn argument() -> impl Strategy<Value = LaunchArgument> {
        (0..3_u32, 0..24_u64, 0..6_u64, 0..3).prop_map(|(allocation, offset, size, kind)| {
            (if kind == 0 { Written } else { ReadOnly })(bytes(allocation, offset, size))
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn steps_that_conflict_are_in_order_and_no_edge_is_spare(
            steps in prop::collection::vec(prop::option::weighted(0.95, prop::collection::vec(argument(), 0..4)), 1..64)
        ) {
            let (mut branches, mut ancestors) = (Branches::default(), Vec::<u64>::new());
            for (index, step) in steps.iter().enumerate() {
                let direct = branches.add(step.as_deref());
                let indirect = direct.iter().fold(0, |all, &it| all | ancestors[it]);
                prop_assert!(direct.iter().all(|it| indirect >> it & 1 == 0));
                ancestors.push(direct.iter().fold(indirect, |all, it| all | 1 << it));
                for (earlier, other) in steps[..index].iter().enumerate() {
                    let clash = |a: &LaunchArgument, b: &LaunchArgument| {
                        (a.is_written() || b.is_written()) && a.slice().overlaps(b.slice())
                    };
                    let both = step.as_ref().zip(other.as_ref());
                    if both.is_none_or(|(own, other)| own.iter().any(|a| other.iter().any(|b| clash(a, b)))) {
                        prop_assert!(ancestors[index] >> earlier & 1 == 1, "{index} may overtake {earlier}");
                    }
                }
            }
        }
    }
}

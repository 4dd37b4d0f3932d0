//! Constraints, loop nests and the cost model's choices.

use hlofuse_stream_executor::DeviceDescription;
use hlofuse_tiling::{Constraint, CostModel, Coverage, Schedule, Step, Tile};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{module, sinkhorn, softmax, tiled};

#[test]
fn a_row_is_resident_while_it_fits_and_looped_beyond() {
    for (columns, is_looped) in [(4096, false), (1 << 20, true)] {
        let module = softmax(8192, columns);
        let tiled = tiled(&module);
        let best = CostModel::new(&module, &tiled, &DeviceDescription::h100()).best();
        let looped = best.schedule.tiles[0].axes(&tiled.parts()[0], Coverage::Looped);
        assert_eq!(!looped.is_empty(), is_looped, "{}", best.schedule.display(&tiled));
    }
}

#[test]
fn independent_reductions_share_a_loop_and_dependent_ones_do_not() {
    let loops = |module| {
        let tiled = tiled(&module);
        let part = &tiled.parts()[0];
        let carried = |step| if let Step::Loop { carried, .. } = step { Some(carried.len()) } else { None };
        part.steps(part.local_axes()).unwrap().into_iter().filter_map(carried).collect::<Vec<_>>()
    };
    assert_eq!(loops(softmax(4, 100)), [1, 1, 0]);
    let both = module(
        "x = f32[4,100] parameter(0)  zero = f32[] constant(0)
         a = f32[4] reduce(x, zero), dimensions={1}, to_apply=sum
         b = f32[4] reduce(x, zero), dimensions={1}, to_apply=max
         ROOT y = f32[4] divide(a, b)",
    );
    assert_eq!(loops(both), [2]);
}

#[test]
fn a_stencil_takes_several_rows_so_that_they_share_their_loads() {
    let module = module(
        "x = f32[8194,8192] parameter(0)
         above = f32[8192,8192] slice(x), slice={[0:8192], [0:8192]}
         here = f32[8192,8192] slice(x), slice={[1:8193], [0:8192]}
         below = f32[8192,8192] slice(x), slice={[2:8194], [0:8192]}
         around = f32[8192,8192] add(above, below)
         squares = f32[8192,8192] multiply(here, around)
         w = f32[8192] parameter(1)  weights = f32[8192,8192] broadcast(w), dimensions={0}
         ROOT y = f32[8192,8192] multiply(squares, weights)",
    );
    let tiled = tiled(&module);
    let best = CostModel::new(&module, &tiled, &DeviceDescription::h100()).best();
    assert!(best.schedule.tiles[0].sizes()[0] > 1, "{}", best.schedule.display(&tiled));
}

#[test]
fn tiles_that_cannot_work_say_why() {
    let module = softmax(3000, 4096);
    let (tiled, device) = (tiled(&module), DeviceDescription::h100());
    let complete = |sizes: &[i64], warps| CostModel::new(&module, &tiled, &device).completing(&[sizes.to_vec()], warps);
    assert_eq!(complete(&[2, 4096], 4).unwrap().schedule, Schedule::new(vec![Tile::new(&[2, 4096])], 4));
    assert_eq!(complete(&[3, 4096], 4), Err(Constraint::Size { size: 3, extent: 3000 }));
    assert_eq!(complete(&[2], 4), Err(Constraint::Rank { expected: 2, found: 1 }));
    assert_eq!(complete(&[2, 4096], 3), Err(Constraint::Warps { warps: 3, limit: 32 }));
    assert!(matches!(complete(&[1024, 4096], 4), Err(Constraint::Elements { elements: 4_194_304, .. })));
}

#[test]
fn a_loop_inside_one_over_its_own_axis_is_priced_and_a_third_refused() {
    let device = DeviceDescription::h100();
    let predicted_us = |side, turns| {
        let module = sinkhorn(1024, side, turns);
        let tiled = tiled(&module);
        CostModel::new(&module, &tiled, &device).completing(&[vec![1, 8, 8]], 1).map(|it| it.estimate.time_us)
    };
    // Each column's sum needs the sums of all rows, so the work grows with the cube of the side.
    let growth = predicted_us(512, 2).unwrap() / predicted_us(128, 2).unwrap();
    assert!(growth > 50.0, "{growth}");
    assert_eq!(predicted_us(128, 40), Err(Constraint::Nesting));
    assert!(predicted_us(8, 40).is_ok());
}

#[test]
fn alternating_reductions_keep_an_axis_resident() {
    for side in [4, 128, 2048] {
        let (module, device) = (sinkhorn(64, side, 40), DeviceDescription::h100());
        let tiled = tiled(&module);
        let best = CostModel::new(&module, &tiled, &device).best().schedule;
        assert_eq!(best.verify(&tiled, &device), Ok(()), "{side}");
        assert!(best.tiles[0].axes(&tiled.parts()[0], Coverage::Looped).iter().count() < 2, "{side}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    /// Counts by brute force, for a concatenation of a transpose and a slice in a permuted layout.
    #[test]
    fn every_output_element_is_written_once(a in 1..9i64, b in 1..9i64, c in 1..9i64, is_row_major: bool) {
        let layout = if is_row_major { "{1,0}" } else { "{0,1}" };
        let module = module(&format!(
            "x = f32[{b},{a}] parameter(0)  y = f32[{a},9] parameter(1)
             t = f32[{a},{b}] transpose(x), dimensions={{1,0}}
             s = f32[{a},{c}] slice(y), slice={{[0:{a}], [0:{c}]}}
             ROOT z = f32[{a},{}]{layout} concatenate(t, s), dimensions={{1}}", b + c));
        let tiled = tiled(&module);
        let mut writes = vec![0; (a * (b + c)) as usize];
        for (part, store) in tiled.parts().iter().flat_map(|part| part.stores().iter().map(move |store| (part, store))) {
            let indexer = part.indexer();
            for flat in 0..indexer.volume(store.axes) {
                let position = |axis| {
                    let faster: i64 = store.axes.iter().filter(|&other| other > axis).map(|other| indexer.extent(other)).product();
                    flat / faster % indexer.extent(axis)
                };
                writes[indexer.evaluate(store.targets[0].offset, &position, &|_| 0) as usize] += 1;
            }
        }
        prop_assert!(writes.iter().all(|&count| count == 1), "{tiled}");
    }

    #[test]
    fn ranked_schedules_meet_the_constraints(rows in 1..1i64 << 22, columns in 2..1i64 << 18) {
        let module = softmax(rows, columns);
        let (tiled, device) = (tiled(&module), DeviceDescription::a100());
        let ranked = CostModel::new(&module, &tiled, &device).ranked(5);
        prop_assert!(!ranked.is_empty() && ranked.is_sorted_by_key(|candidate| candidate.estimate.time_us));
        for candidate in ranked {
            prop_assert_eq!(candidate.schedule.verify(&tiled, &device), Ok(()));
        }
    }
}

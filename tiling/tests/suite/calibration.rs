//! The cost model against the committed timings of an H100.

use hlofuse_stream_executor::DeviceDescription;
use hlofuse_tiling::calibration::{Calibration, Timings};

#[test]
fn the_cost_model_ranks_schedules_as_they_were_measured() {
    let device = DeviceDescription::h100();
    let calibration = Calibration::of(&device);
    let timings = Timings::parse(include_str!("../../calibration/sm_90.jsonl"), device).unwrap();
    assert!(timings.outdated < 0.05, "{} of the schedules no longer fit: measure again", timings.outdated);
    let [held_out, fitted] = timings.partition(|source| source.contains("further/"));
    for (kernels, timings) in [("fitted", fitted), ("held out", held_out)] {
        let score = timings.score(calibration);
        assert!(score.error < 1.25 && score.regret < 1.05, "{kernels}: {score:.3?}");
    }
}

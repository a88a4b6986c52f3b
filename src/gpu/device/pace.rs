//! Cuts steps into parts that end well before the device's watchdog's 2 seconds.
//!
//! A part is a range of one step's workgroups, which share nothing. So the pace changes no result.

use crate::gpu::dispatch::Work;
use crate::gpu::hardware::Hardware;
use std::ops::Range;
use web_time::Duration;

/// An eighth of a second at 140 GFLOP/s, and half a second at 35. Smaller jobs need no timing.
pub const UNTIMED: u64 = 1 << 33;
/// How long a submission should take, and how long one may take so as to fill the device.
const USUAL: Duration = Duration::from_millis(125);
const LONGEST: Duration = Duration::from_millis(500);

/// How many multiply-adds the device is given at once.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub usual: u64,
    most: u64,
}

impl Pace {
    pub fn untimed(hardware: &Hardware) -> Self {
        Self { usual: UNTIMED, most: hardware.most_work_when_full }
    }

    pub fn at(multiply_adds_a_second: f64) -> Self {
        let within = |time: Duration| ((multiply_adds_a_second * time.as_secs_f64()) as u64).max(1);
        Self { usual: within(USUAL), most: within(LONGEST) }
    }

    /// The workgroups of each part of a step. A part leaves the device partly idle only if a full
    /// one would take too long.
    pub fn parts(self, hardware: &Hardware, groups: u32, work: Work) -> Vec<Range<u32>> {
        let groups = u64::from(groups);
        let while_full = work.total.div_ceil(self.usual).min(groups / hardware.full_groups());
        let in_time = groups.div_ceil((self.most / work.heaviest.max(1)).max(1));
        let count = if work.total <= self.usual { 1 } else { while_full.max(in_time).max(1) };
        let edge = |part: u64| (groups * part / count) as u32;
        (0..count).map(|part| edge(part)..edge(part + 1)).collect()
    }
}

//! Leaves work undone and reports success, which is how a failed Metal job looks through wgpu.
//!
//! `POSING_DRIVER_DROPS` names a file that is read at every submission, and holds one of:
//!
//! | text | drops |
//! | --- | --- |
//! | nothing | nothing |
//! | `all` | every submission |
//! | `submission N` | the Nth from now that holds a command buffer, counted from 1 |
//! | `buffer N` | the Nth command buffer from now |
//!
//! The driver counts N down in the file, so 0 there shows that it has dropped one.

use ash::vk;
use std::sync::{Mutex, OnceLock};
use std::{env, fs, slice};

pub static SUBMIT: OnceLock<vk::PFN_vkQueueSubmit> = OnceLock::new();

/// Those of one submission's command buffers that are to run.
fn survivors(buffers: &[vk::CommandBuffer]) -> Vec<vk::CommandBuffer> {
    static ONE_DEVICE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_DEVICE_AT_A_TIME.lock();
    let mut kept = buffers.to_vec();
    let Some(path) = env::var_os("POSING_DRIVER_DROPS") else { return kept };
    let order = fs::read_to_string(&path).expect("cannot read the file in POSING_DRIVER_DROPS");
    let count_down = |unit: &str, count: &str, passing: usize| {
        let count: usize = count.parse().expect("the count of what to drop is not a number");
        let left = count.saturating_sub(passing);
        fs::write(&path, format!("{unit} {left}")).expect("cannot write POSING_DRIVER_DROPS");
        (1..=passing).contains(&count).then(|| count - 1)
    };
    match order.split_whitespace().collect::<Vec<_>>()[..] {
        [] => {}
        ["all"] => kept.clear(),
        ["submission", count] => {
            if count_down("submission", count, 1).is_some() {
                kept.clear();
            }
        }
        ["buffer", count] => {
            if let Some(index) = count_down("buffer", count, buffers.len()) {
                kept.remove(index);
            }
        }
        _ => panic!("cannot drop {order:?}: expected `all`, `submission N` or `buffer N`"),
    }
    kept
}

pub unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    submissions: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    // SAFETY: Vulkan requires each pointer to lead to as many items as its count says. The shorter
    // list outlives the call, which reads it before it returns.
    unsafe {
        // wgpu makes one submission a call.
        if count != 1 || (*submissions).command_buffer_count == 0 {
            return SUBMIT.wait()(queue, count, submissions, fence);
        }
        let whole = *submissions;
        let length = whole.command_buffer_count as usize;
        let kept = survivors(slice::from_raw_parts(whole.p_command_buffers, length));
        SUBMIT.wait()(queue, 1, &whole.command_buffers(&kept), fence)
    }
}

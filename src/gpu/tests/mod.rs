//! Tests that look inside the backend: at its shaders' text, and at schedules for absent devices.

mod alone;
mod compilers;
mod pace;
mod reversed_threads;
mod samples;
mod trials;

use super::shader::Shader;

/// The shader as the test on this thread wants it.
pub fn rewritten(shader: &Shader, wgsl: String) -> String {
    reversed_threads::rewrite(shader, trials::with_planted_fault(wgsl))
}
